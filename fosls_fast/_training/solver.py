"""All that the losses take from the solver."""

from __future__ import annotations

import numpy as np

from .._physics.corners import Corners
from .._physics.inputs import Fans
from .._physics.survey import Survey
from .._physics.units import located
from .._problems.points import Sampler
from .._problems.problems import Problem
from .._results.solution import NotConverged
from .._solver import solve
from .._solver.assessment import ROUGH, assess, flux_scale

__all__ = ["assess", "dirichlet_jumps", "flux_scale", "mean_and_spread"]

PATIENCE = 5.0  # seconds for the solve that shows the size of u


def dirichlet_jumps(problem: Problem, u: float) -> tuple[Fans, set[str]]:
    """The points of a plane at which Dirichlet data jump, and the sides with such a jump in any
    dimension. Nonlinear coefficients are read at `u`."""
    planar = problem.dimension == 2
    breaks = Survey.of(problem, 1e-4).breaks if planar else np.empty((0, 2, problem.dimension))
    corners = Corners(problem, u, breaks)
    fans = corners.lo[corners.least == 0].tolist() if planar else []
    return tuple(sorted(map(tuple, fans))), corners.jumps


def mean_and_spread(problem: Problem) -> tuple[float, float] | None:
    """The mean of a rough solution and its RMS about that, over space and time; None if there is
    no such solution, or if it is constant."""
    try:
        solution = solve(problem, ROUGH, max_seconds=PATIENCE)
    except NotConverged as failure:
        if (solution := failure.solution) is None:
            return None
    points = Sampler(problem.layout, problem.duration).interior(4096, 0)
    u = solution.field.u(*located(problem, points)[:2])
    return (u.mean().item(), u.std().item()) if u.std() > 0 else None
