"""The weighted first-order loss in the eigenframe of Λ, as Xie, Zhai, Liu and Yong write it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._kernels import Jet
from ..._physics import classical
from ..._problems.conductivity import Conductivity
from ..._problems.data import At, datum, evaluate, number
from ..._problems.problems import Diffusion
from ..terms import Term
from .frames import continuous
from .posed import ProblemLoss


class EigenframeLoss(ProblemLoss):
    """For a network (x, y) -> (u, τ, φ), with nothing scaled:

        mean ζ² [(f + div(τ q1 + φ q2))² + (τ - Λ∇u·q1)² + (φ - Λ∇u·q2)²] + ω_D mean (u - g)²

    q1 is the direction of a `FieldAligned`, or else the eigenvector of the larger eigenvalue,
    and q2 is q1 turned anticlockwise. The terms are "balance", "tau", "phi" (each with its ζ²)
    and "boundary"; a side that is not Dirichlet adds the square of its own condition there.
    At strong anisotropy this loss can be small while u is wrong; `FoslsLoss` is the remedy.

    The sign of q1 is made continuous. Where no choice of signs can do that, the functional is the
    same, but the network gives (u, σ_x, σ_y) for σ = τ q1 + φ q2, and `cartesian` is true.

    Args:
        points, boundary_points: a count, a `Grid`, or points [N, 2].
        zeta: ζ, a number or a function of x; let it decay towards a jump in Λ.
        boundary_weight: ω_D.
        backend: "auto", "fused" or "reference".
        distributed: whether to split the points over the ranks of `torch.distributed`.
    """

    kinds, outputs = (Diffusion,), 3

    def __init__(
        self,
        problem: Diffusion,
        points: Any = 4096,
        boundary_points: Any = None,
        *,
        zeta: Any = 1.0,
        boundary_weight: float = 1.0,
        seed: int = 0,
        backend: str = "auto",
        distributed: bool = True,
    ) -> None:
        super().__init__(problem, seed, backend, distributed)
        if problem.dimension != 2:
            raise ValueError(
                f"problem has dimension {problem.dimension}, but the eigenframe form is for the "
                "plane; use FoslsLoss"
            )
        self.zeta = datum(zeta, "zeta", positive=True)
        medium, x = problem.media[0], torch.from_numpy(problem.layout.sample(2048, 0))
        law = continuous(medium.conductivity, problem.domain, x, self._scales.offset)
        self.cartesian = law is None
        self._medium = medium if law is None else replace(medium, conductivity=law)
        self.units = self._units(self._scales.weakest)
        self._as_written({"boundary": number(boundary_weight, "boundary_weight", positive=True)})
        self._begin(points, boundary_points)

    def _interior(self, points: Tensor) -> list[Term]:
        def residual(at: At, jet: Jet, block: slice) -> Tensor:
            zeta = evaluate(self.zeta, "zeta", at)
            return zeta[:, None] * classical.eigenframe(
                self._medium, self.problem.domain, at, jet, self.cartesian
            )

        return [self._term(("balance", "tau", "phi"), points, residual, self._linear_inside)]

    def _flux(self, at: At, jet: Jet) -> Tensor:
        law = self._law()
        return jet.value[:, 1:] if law is None else classical.eigenframe_flux(law, at, jet.value)

    def _law(self) -> Conductivity | None:
        return None if self.cartesian else self._medium.conductivity
