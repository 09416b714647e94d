"""All that the losses take from the solver."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from .._front.solver import assess, flux_scale
from .._front.solver.corners import Corners
from .._physics.inputs import Fans
from .._problems.problems import Problem

__all__ = ["assess", "dirichlet_jumps", "flux_scale"]


def dirichlet_jumps(problem: Problem, u: float) -> tuple[Fans, set[str]]:
    """The points of a plane at which Dirichlet data jump, and the sides with such a jump in any
    dimension. Nonlinear coefficients are read at `u`."""
    corners = Corners(problem, partial(_uniform, u))
    found = corners.all if problem.dimension == 2 else []
    fans = {tuple(corner.site.point.tolist()) for corner in found if (0, 1) in corner.terms}
    return tuple(sorted(fans)), corners.jumps


def _uniform(u: float, x: Tensor) -> Tensor:
    return x.new_full((len(x),), u)
