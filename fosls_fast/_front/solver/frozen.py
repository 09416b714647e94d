"""A nearby problem, solved with the partitions and scales that were found for another.

With the patches fixed, u changes smoothly with the problem, so differences give its derivatives;
and with no refinement, twin or check, each costs one factorisation.
"""

from __future__ import annotations

import copy
import dataclasses

from torch import Tensor

from ..._problems.problems import Problem
from ..._results.field import Field
from .adapt import Solver
from .guard import guarded
from .resources import Resources
from .singularities import Singularities


def revisit(solver: Solver, problem: Problem, resources: Resources, t: Tensor | None) -> Field:
    """The field of a problem with the same layout and duration, good only at the times t."""
    (problem, _), fields, singularities = guarded(problem, solver.stages[0].scales), [], None
    for stage in map(copy.copy, solver.stages):
        operator = dataclasses.replace(stage.attempt.solution.system.operator, problem=problem)
        singularities = singularities or Singularities(problem, operator.u)
        if singularities.dormant and not stage.singularities.dormant:
            singularities = singularities.awake()
        stage.problem, stage.resources, stage.singularities = problem, resources, singularities
        fields.append(stage.revisit(operator, t))
    if solver.timeline is None:
        return fields[0]
    return dataclasses.replace(solver.timeline.field(), windows=tuple(fields))
