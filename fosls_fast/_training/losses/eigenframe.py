"""The weighted first-order loss in the eigenframe of Λ, as Xie, Zhai, Liu and Yong write it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..._kernels import Jet
from ..._physics import classical
from ..._problems.conductivity import Conductivity
from ..._problems.data import At, datum, evaluate, number
from ..._problems.problems import Diffusion
from ..terms import lasting
from .custom import Residual
from .frames import continuous
from .model import Part
from .posed import Equation, ProblemLoss


class EigenframeLoss(ProblemLoss):
    """For a network (x, y) -> (u, τ, φ), with nothing scaled:

        mean ζ² [(f + div(τ q1 + φ q2))² + (τ - Λ∇u·q1)² + (φ - Λ∇u·q2)²] + ω_D mean (u - g)²

    q1 is the direction of a `FieldAligned`, or else the eigenvector of the larger eigenvalue,
    and q2 is q1 turned anticlockwise. The terms are "balance", "tau", "phi" (each with its ζ²)
    and "boundary"; a side that is not Dirichlet adds the square of its own condition there.
    At strong anisotropy this loss can be small while u is wrong; `FoslsLoss` is the remedy.

    The sign of q1 is made continuous. Where no choice of signs can do that, the functional is the
    same, but the network gives (u, σ_x, σ_y) for σ = τ q1 + φ q2, and `cartesian` is true.

    With materials, the network gives the three for each connected piece, and the term "interface",
    of weight ω_D, is the mean square of the jumps in u and in the normal flux.

    Args:
        points, boundary_points: a count, a `Grid`, or points [N, 2].
        zeta: ζ, a number or a function of x; let it decay towards a jump in Λ.
        boundary_weight: ω_D.
        residuals: more terms by name, as `Residual`s of u in the user's units.
        backend: "auto", "fused" or "reference".
        distributed: whether to split the points over the ranks of `torch.distributed`.
    """

    kinds = (Diffusion,)

    @lasting()
    def __init__(
        self,
        problem: Diffusion,
        points: Any = 4096,
        boundary_points: Any = None,
        *,
        zeta: Any = 1.0,
        boundary_weight: float = 1.0,
        residuals: Mapping[str, Residual] | None = None,
        seed: int = 0,
        backend: str = "auto",
        distributed: bool = True,
    ) -> None:
        super().__init__(problem, residuals, seed, backend, distributed)
        if problem.dimension != 2:
            raise ValueError(
                f"problem has dimension {problem.dimension}, but the eigenframe form is for the "
                "plane; use FoslsLoss"
            )
        self.zeta = datum(zeta, "zeta", positive=True)
        weight = number(boundary_weight, "boundary_weight", positive=True)
        trials = self._as_written({"boundary": weight, "interface": weight})
        parts = self._parted(self._measure(self._scales.weakest), trials, 3)
        laws = [
            continuous(part.medium.conductivity, self._subdomains, k, self._scales.offset)
            for k, part in enumerate(parts)
        ]
        self.cartesian = any(law is None for law in laws)
        if not self.cartesian:
            parts = [
                replace(part, medium=replace(part.medium, conductivity=law))  # type: ignore[arg-type]
                for part, law in zip(parts, laws, strict=True)
            ]
        self._begin(parts, points, boundary_points)

    def _equation(self, part: Part) -> Equation:
        def rows(at: At, jet: Jet) -> Tensor:
            plain = classical.eigenframe(part.medium, self.problem.domain, at, jet, self.cartesian)
            return evaluate(self.zeta, "zeta", at)[:, None] * plain

        return Equation(("balance", "tau", "phi"), rows)

    def _flux(self, part: Part, at: At, jet: Jet) -> Tensor:
        law = self._law(part)
        return jet.value[:, 1:] if law is None else classical.eigenframe_flux(law, at, jet.value)

    def _law(self, part: Part) -> Conductivity | None:
        return None if self.cartesian else part.medium.conductivity
