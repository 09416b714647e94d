"""A nearby problem, solved with the partitions and scales that were found for another.

With the patches fixed, u changes smoothly with the problem, so differences give its derivatives;
and with no refinement, twin or check, each costs one factorisation.
"""

from __future__ import annotations

import copy
import dataclasses

from ..._problems.problems import Heat, Problem
from ..._results.field import Field
from ..._results.patchwork import History
from .adapt import Solver
from .resources import Resources
from .singularities import Singularities
from .steady import Steady, equilibrium, field
from .transient import Span


def revisit(solver: Solver, problem: Problem, resources: Resources) -> Field | None:
    """The field of a problem with the same layout and duration; None if the stages cannot."""
    fields, singularities = [], None
    for stage in map(copy.copy, solver.stages):
        operator = dataclasses.replace(stage.attempt.solution.system.operator, problem=problem)
        singularities = singularities or Singularities(problem, operator.u)
        stage.problem, stage.resources, stage.singularities = problem, resources, singularities
        if isinstance(stage, Steady):
            if problem.nonlinear:
                return field(stage._iterate(operator)[0])
            return field(equilibrium(stage.system(operator)))
        if problem.nonlinear or not (isinstance(stage, Span) and isinstance(problem, Heat)):
            return None
        stage.timeline = copy.copy(stage.timeline)
        stage.timeline.problem = problem
        fields.append(stage._evolve(stage.system(operator), stage.attempt.field.slabs)[0])
    assert solver.timeline is not None
    history: History = solver.timeline.field()
    return dataclasses.replace(history, windows=tuple(fields))
