"""The scaled first-order loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..._kernels import Jet
from ..._physics.residuals import interior
from ..._problems.data import At, number
from ..._problems.problems import Diffusion, Heat, Problem
from .. import solver
from ..terms import lasting
from .custom import Residual
from .model import Part
from .posed import Equation, ProblemLoss

CONTRAST = 30  # the largest jump in Λ that is accepted; the network rounds it off


class FoslsLoss(ProblemLoss):
    """First-order system least squares for `Diffusion` or `Heat`, with nothing to tune.

    The network gives u and the Cartesian components of σ = Λ∇u, and every row is scaled to an
    error in u, at any anisotropy and in any units. The terms are "balance", "constitutive" and,
    where they are not built in, "boundary" and "initial". With materials, the network gives u
    and σ for each connected piece, and the term "interface" joins them.

    Args:
        points, boundary_points: a count, a `Grid`, or points whose last column is time.
        flux_scale: the conductivity S at which the flux is S·∇u; by default, found by trial.
        residuals: more terms by name, as `Residual`s of u in the user's units.
        backend: "auto", "fused" or "reference".
        distributed: whether to split the points over the ranks of `torch.distributed`.
    """

    kinds = (Diffusion, Heat)

    @lasting()
    def __init__(
        self,
        problem: Problem,
        points: Any = 4096,
        boundary_points: Any = None,
        *,
        flux_scale: float | None = None,
        residuals: Mapping[str, Residual] | None = None,
        seed: int = 0,
        backend: str = "auto",
        distributed: bool = True,
    ) -> None:
        super().__init__(problem, residuals, seed, backend, distributed)
        self._require_smooth(CONTRAST)
        if flux_scale is not None:
            units = self._measure(number(flux_scale, "flux_scale", positive=True), local=False)
        else:  # an isotropic Λ leaves nothing to try, and setting a trial up takes long
            isotropic = self._scales.anisotropy == 1
            units = self._measure(None if isotropic else solver.flux_scale(self.problem))
        self.flux_scale, d = units[0].conductivity, problem.dimension
        self._begin(self._parted(units, self._built_in(units, d), 1 + d), points, boundary_points)

    def _equation(self, part: Part) -> Equation:
        def rows(at: At, jet: Jet) -> Tensor:
            return interior(part.medium, at, jet, part.reach(at), part.units.flux_scale(at.x))

        return Equation(("balance", *["constitutive"] * self.problem.dimension), rows)

    def _flux(self, part: Part, at: At, jet: Jet) -> Tensor:
        return jet.value[:, 1:]

    def _law(self, part: Part) -> None:
        return None
