"""A nearby problem, solved with the partitions and scales that were found for another.

With the patches fixed, u changes smoothly with the problem, so differences give its derivatives;
and with no refinement, twin or check, each costs one factorisation.
"""

from __future__ import annotations

import copy
import dataclasses

from torch import Tensor

from ..._problems.problems import Heat, Problem
from ..._results.field import Field
from .adapt import Solver
from .guard import guarded
from .march import March
from .resources import Resources
from .singularities import Singularities
from .steady import Steady, equilibrium, field
from .transient import Span


def revisit(solver: Solver, problem: Problem, resources: Resources, t: Tensor | None) -> Field:
    """The field of a problem with the same layout and duration, good only at the times t."""
    (problem, _), windows, singularities = guarded(problem, solver.stages[0].scales), [], None
    for stage in map(copy.copy, solver.stages):
        operator = dataclasses.replace(stage.attempt.solution.system.operator, problem=problem)
        singularities = singularities or Singularities(problem, operator.u)
        if singularities.dormant and not stage.singularities.dormant:
            singularities = singularities.awake()
        stage.problem, stage.resources, stage.singularities = problem, resources, singularities
        if isinstance(stage, Steady):
            if problem.nonlinear:
                return field(stage._iterate(operator)[0])
            return field(equilibrium(stage.system(operator)))
        assert isinstance(problem, Heat) and t is not None
        if isinstance(stage, March):
            stage.heat = problem
            return stage._attempt(operator).field
        assert isinstance(stage, Span)
        stage.timeline = copy.copy(stage.timeline)
        stage.timeline.problem, window = problem, stage.attempt.field
        # Windows end at rounded times, hence the slack.
        if (((t > 0.999 * stage.start) | stage.first) & (t < 1.001 * stage.end)).any():
            if stage.first and t.min() < stage.start:  # the first instants need the twin
                window = stage._attempt(operator).field
            else:
                window = stage._evolve(stage.system(operator), window.slabs)
        windows.append(window)
    assert solver.timeline is not None
    return dataclasses.replace(solver.timeline.field(), windows=tuple(windows))
