"""All that the losses take from the solver."""

from __future__ import annotations

import numpy as np

from .._physics.corners import Corners
from .._physics.inputs import Fans
from .._physics.survey import Survey
from .._problems.problems import Problem
from .._solver.assessment import assess, flux_scale

__all__ = ["assess", "dirichlet_jumps", "flux_scale"]


def dirichlet_jumps(problem: Problem, u: float) -> tuple[Fans, set[str]]:
    """The points of a plane at which Dirichlet data jump, and the sides with such a jump in any
    dimension. Nonlinear coefficients are read at `u`."""
    planar = problem.dimension == 2
    breaks = Survey.of(problem, 1e-4).corners if planar else np.empty((0, problem.dimension))
    corners = Corners(problem, u, breaks)
    fans = corners.lo[corners.least == 0].tolist() if planar else []
    return tuple(sorted(map(tuple, fans))), corners.jumps
