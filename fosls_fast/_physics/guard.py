"""Keeps nonlinear data within the range of u on which they make sense.

A first guess or a ripple may stray where u^2.5, say, is undefined. Held constant beyond its range,
the function gives a problem that is defined everywhere, and is the user's wherever u stays inside.
"""

from __future__ import annotations

import copy
import dataclasses
import math
from typing import Any

import numpy as np
import torch

from .._problems.conductivity import FieldAligned, eigenpairs
from .._problems.data import At, Nonlinear, evaluate
from .._problems.problems import Problem
from .scales import Scales


def guarded(problem: Problem, scales: Scales) -> tuple[Problem, tuple[float, float]]:
    """The problem with its nonlinear data held constant outside a range of u, and that range."""
    if not problem.nonlinear:
        return problem, (-math.inf, math.inf)
    low, high = _limit(problem, scales, scales.least, -1), _limit(problem, scales, scales.most, 1)
    return held_within(problem, low, high), (low, high)


def held_within(problem: Problem, low: float, high: float) -> Problem:
    """The problem with its nonlinear data held constant for u below `low` and above `high`."""

    def held(datum: Any) -> Any:
        if isinstance(datum, FieldAligned):
            return FieldAligned(datum.direction, held(datum.parallel), held(datum.perpendicular))
        if isinstance(datum, Nonlinear):
            return Nonlinear(lambda *at: datum.function(*at[:-1], at[-1].clip(low, high)))
        return datum

    problem = copy.copy(problem)
    problem.media = [
        dataclasses.replace(m, conductivity=held(m.conductivity), source=held(m.source))
        for m in problem.media
    ]
    return problem


def _limit(problem: Problem, scales: Scales, given: float, way: int) -> float:
    """Just short of the first u, going one way from the offset, at which any datum is invalid."""
    inside = {
        region: torch.from_numpy(problem.layout.quadrature(*problem.domain.bounds, region, 2)[0])
        for region in problem.layout.present
    }

    def valid(values: np.ndarray) -> bool:
        try:
            for region, points in inside.items():
                x, u = points.repeat(len(values), 1), torch.from_numpy(values.repeat(len(points)))
                at = At(x, None if problem.duration is None else u * 0 + problem.duration / 2, u)
                with np.errstate(all="ignore"):
                    eigenpairs(problem.media[region].conductivity, at)
                    evaluate(problem.media[region].source, "source", at)
        except ValueError:
            return False
        return True

    size = max(scales.spread, abs(scales.offset), scales.heating / scales.weakest) or 1.0
    tries = scales.offset + way * size * np.r_[0, np.geomspace(1e-9, 1e4, 400)]
    if valid(tries):
        return way * math.inf
    good, bad = 0, len(tries) - 1
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if valid(tries[: middle + 1]) else (good, middle)
    last, first = tries[good], tries[bad]
    for _ in range(30):
        middle = (last + first) / 2
        last, first = (middle, first) if valid(np.array([middle])) else (last, middle)
    return float(last - way * max(0.01 * way * (last - given), 1e-6 * abs(last - scales.offset)))
