"""The second-order loss for the heat equation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..._kernels import Jet
from ..._physics import classical
from ..._physics.given import Ansatz, given_trial
from ..._problems.data import At, as_float64
from ..._problems.problems import Heat
from ..terms import lasting
from .custom import Residual
from .model import Part
from .posed import Equation, ProblemLoss

CONTRAST = 1.001  # at a jump in Λ, a second-order residual means nothing
MAX_ANISOTROPY = 1e6  # beyond it, the rows across the field are lost among those along it


class HeatLoss(ProblemLoss):
    """The mean square of c u_t - div(Λ∇u) - s for a `Heat` problem and a network that gives u.

    By default u = G + D·net with the library's own G and D, and rows are scaled. The term "pde"
    is joined by "initial" and "boundary" only for the conditions that could not be built in.
    With materials, the network gives u for each connected piece, and "interface" joins them.

    Args:
        points, boundary_points: a count, a `Grid`, or points whose last column is time.
            Boundary points at t = 0 serve for the initial condition.
        ansatz: the user's own G and D, as an `Ansatz`.
        weights: (p1, p2, p3), positive and summing to 1, for the plain penalty form
            p1·pde + p2·initial + p3·boundary: u = net(x, t), and nothing is scaled.
        residuals: more terms by name, as `Residual`s of u in the user's units.
        backend: "auto", "fused" or "reference".
        distributed: whether to split the points over the ranks of `torch.distributed`.
    """

    kinds = (Heat,)
    problem: Heat

    @lasting()
    def __init__(
        self,
        problem: Heat,
        points: Any = 4096,
        boundary_points: Any = None,
        *,
        ansatz: Ansatz | None = None,
        weights: Any = None,
        residuals: Mapping[str, Residual] | None = None,
        seed: int = 0,
        backend: str = "auto",
        distributed: bool = True,
    ) -> None:
        super().__init__(problem, residuals, seed, backend, distributed)
        self._require_smooth(CONTRAST, ", or use FoslsLoss")
        if (anisotropy := self._scales.anisotropy) > MAX_ANISOTROPY * 1.001:
            raise ValueError(
                f"the conductivity has anisotropy {anisotropy:.0e}, and a second-order "
                f"loss is of no use beyond {MAX_ANISOTROPY:.0e}; use FoslsLoss or solve"
            )
        units = self._measure()
        if weights is not None:
            if ansatz is not None:
                raise ValueError("ansatz and weights choose different forms; give only one")
            trials = self._as_written(_penalties(weights))
        elif ansatz is not None:
            if problem.materials:
                raise ValueError("problem has materials, whose kinks no ansatz holds; leave it out")
            trials = [given_trial(self.problem, units[0], ansatz)]
        else:
            trials = self._built_in(units, fluxes=0)
        self._begin(self._parted(units, trials, 1), points, boundary_points)

    def _equation(self, part: Part) -> Equation:
        def rows(at: At, jet: Jet) -> Tensor:
            size = part.reach(at) ** 2 / part.units.flux_scale(at.x) if self.scaled else 1.0
            return size * classical.heat(part.medium, self.problem.domain, at, jet)

        return Equation(("pde",), rows, classical.space_pairs(self.problem.dimension))


def _penalties(weights: Any) -> dict[str, float]:
    p = as_float64(weights, "weights")
    if p.shape != (3,) or not (p > 0).all() or not abs(p.sum() - 1) < 1e-6:
        raise ValueError(
            "weights must be three positive numbers that sum to 1, for the equation, the initial "
            f"condition and the boundary, got {p.tolist()}"
        )
    return dict(
        zip(("pde", "initial", "boundary", "interface"), p[[0, 1, 2, 2]].tolist(), strict=True)
    )
