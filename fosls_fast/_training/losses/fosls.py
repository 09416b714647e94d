"""The scaled first-order loss."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._front import solver
from ..._kernels import Jet
from ..._physics import residuals
from ..._problems.data import At, number
from ..._problems.problems import Diffusion, Heat, Problem
from ..terms import Term
from .posed import ProblemLoss

CONTRAST = 30  # the largest jump in Λ that is accepted; the network rounds it off


class FoslsLoss(ProblemLoss):
    """First-order system least squares for `Diffusion` or `Heat`, with nothing to tune.

    The network gives u and the Cartesian components of σ = Λ∇u, and every row is scaled to an
    error in u, at any anisotropy and in any units. The terms are "balance", "constitutive" and,
    where they are not built in, "boundary" and "initial".

    Args:
        points, boundary_points: a count, a `Grid`, or points whose last column is time.
        flux_scale: the conductivity S at which the flux is S·∇u; by default, found by trial.
        backend: "auto", "fused" or "reference".
        distributed: whether to split the points over the ranks of `torch.distributed`.
    """

    kinds = (Diffusion, Heat)

    def __init__(
        self,
        problem: Problem,
        points: Any = 4096,
        boundary_points: Any = None,
        *,
        flux_scale: float | None = None,
        seed: int = 0,
        backend: str = "auto",
        distributed: bool = True,
    ) -> None:
        super().__init__(problem, seed, backend, distributed)
        self._require_smooth(CONTRAST, "give the two parts as materials to solve")
        if flux_scale is not None:
            self.units = self._units(number(flux_scale, "flux_scale", positive=True), local=False)
        else:  # an isotropic Λ leaves nothing to try, and setting a trial up takes long
            isotropic = self._scales.anisotropy == 1
            self.units = self._units(None if isotropic else solver.flux_scale(self.problem))
        self.flux_scale = self.units.conductivity
        self._build_in(fluxes=problem.dimension)
        self.outputs = 1 + problem.dimension
        self._begin(points, boundary_points)

    def _interior(self, points: Tensor) -> list[Term]:
        medium, units = self.problem.media[0], self.units

        def residual(at: At, jet: Jet, block: slice) -> Tensor:
            return residuals.interior(medium, at, jet, self._reach(at), units.flux_scale(at.x))

        names = ("balance", *["constitutive"] * self.problem.dimension)
        return [self._term(names, points, residual, self._linear_inside)]

    def _flux(self, at: At, jet: Jet) -> Tensor:
        return jet.value[:, 1:]

    def _law(self) -> None:
        return None
