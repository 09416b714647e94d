"""A problem's coefficients and data as arrays at points.

u is counted from the offset, and conductivities in units of the largest, so that no square of
either leaves the range of float64.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .._physics.residuals import capacity, misfit
from .._physics.scales import Scales
from .._problems.conditions import Dirichlet, Periodic, Radiation
from .._problems.conductivity import eigenpairs, is_nonlinear, is_uniform
from .._problems.data import At, Nonlinear, evaluate, varies
from .._problems.geometry.records import Array, Indices
from .._problems.geometry.rules import groups
from .._problems.problems import Problem

CONSTANT, VARYING, NONLINEAR = range(3)


class Coefficient:
    """A datum for each region or side. `read` gives one's rows of numbers, [rows, P], at points."""

    def __init__(
        self,
        data: Sequence[Any],
        kind: Callable[[Any], int],
        read: Callable[[Any, At], Array],
        rows: int,
        origin: At,
        offset: float,
    ) -> None:
        self.data, self.read, self.offset = data, read, offset
        self.kinds = np.array([*map(kind, data)])
        firsts: dict[Any, int] = {}
        keys = [datum if isinstance(datum, float) else id(datum) for datum in data]
        self.same = np.array([firsts.setdefault(key, i) for i, key in enumerate(keys)])
        self.constants = np.zeros((rows, len(data)))
        for i in firsts.values():
            if self.kinds[i] == CONSTANT:
                self.constants[:, i] = read(data[i], origin)[:, 0]
        self.constants, self.kind = self.constants[:, self.same], int(self.kinds.max())


class Sampled:
    """A coefficient at points, where the region or side is `which` [P]. `x()` places them."""

    def __init__(self, coefficient: Coefficient, which: Indices, x: Callable[[], Array]) -> None:
        self.coefficient, self.kind, self._which = coefficient, coefficient.kind, which
        self._functions = np.where(coefficient.kinds == CONSTANT, -1, coefficient.same)
        self._x = x() if self.kind else np.empty(0)
        self._places = self._group(which)

    def __call__(self, t: Any = None, u: Any = 0.0, points: Indices | None = None) -> Array:
        """[rows, P] at these points or all. t and u are one number, or one for each."""
        own = self.coefficient
        which = self._which if points is None else self._which[points]
        values = own.constants.take(which, 1)
        for i, index in self._places if points is None else self._group(which):
            x = self._x[index if points is None else points[index]]
            at = [part[index] if isinstance(part, np.ndarray) else part for part in (t, u)]
            values[:, index] = own.read(own.data[i], _at(x, at[0], at[1] + own.offset))
        return values

    def _group(self, which: Indices) -> list[tuple[int, Any]]:
        """Each distinct function, with its points."""
        if not self.kind or not len(which):
            return []
        if (self._functions == self._functions[0]).all():
            return [(self._functions[0], slice(None))]
        some = np.flatnonzero(self._functions[which] >= 0)
        return [(i, some[index]) for i, index in groups(self._functions[which[some]])]


class Coefficients:
    """Those of a problem. Unless Λ is `isotropic`, its d eigenvectors follow its eigenvalues.

    If they are `stepwise`, none varies within a cell.
    """

    def __init__(self, problem: Problem, scales: Scales, isotropic: bool, stepwise: bool) -> None:
        self.problem, self.offset, self.unit = problem, scales.offset, scales.strongest
        media, d, self.isotropic = problem.media, problem.dimension, isotropic
        conditions = [problem.boundary[side] for side in problem.domain.sides]
        self.fixed = np.array([isinstance(condition, Dirichlet) for condition in conditions])
        t = None if problem.duration is None else 0.0
        where = _at(problem.domain.bounds[0][None].copy(), t, self.offset), self.offset
        laws, rows = [medium.conductivity for medium in media], 1 if isotropic else d + d * d
        self.law = Coefficient(laws, _law_kind, self._law, rows, *where)
        self.uniform = (self.law.kinds == CONSTANT) | stepwise  # Λ on each cell, by region
        self.source = Coefficient([m.source for m in media], _kind, self._source, 1, *where)
        self.walls = Coefficient(conditions, _wall_kind, self._wall, 3, *where)
        if t is not None:
            capacities = [medium.capacity for medium in media]
            self.capacity = Coefficient(capacities, _kind, self._capacity, 1, *where)

    def _law(self, law: Any, at: At) -> Array:
        if isinstance(law, float) and self.isotropic:
            return np.array([[law / self.unit]])
        values, vectors = map(np.asarray, eigenpairs(law, at))
        if self.isotropic:
            return values.T[:1] / self.unit
        n, d = at.x.shape
        vectors = np.broadcast_to(vectors, (n, d, d)).reshape(n, -1)
        return np.vstack([np.broadcast_to(values, (n, d)).T / self.unit, vectors.T])

    def _source(self, source: Any, at: At) -> Array:
        values = evaluate(source, "source", at).numpy() if varies(source) else np.array([source])
        return values[None] / self.unit

    def _capacity(self, datum: Any, at: At) -> Array:
        medium = next(medium for medium in self.problem.media if medium.capacity is datum)
        return capacity(medium, at.x).numpy()[None] / self.unit

    def _wall(self, condition: Any, at: At) -> Array:
        """g, q and h, for u = g or else an inflow of q - h u."""
        assert at.u is not None
        if isinstance(condition, Periodic):
            return np.zeros((3, 1))
        residual, h = misfit(condition, at, at.u, torch.zeros_like(at.u))
        own, lacking = at.u.numpy() - self.offset, residual.numpy()
        rows = np.zeros((3, len(own)))
        if h is None:
            rows[0] = own - lacking
        else:
            rows[2] = np.asarray(h) / self.unit
            rows[1] = (np.asarray(h) * own - lacking) / self.unit
        return rows


def _kind(datum: Any) -> int:
    return NONLINEAR if isinstance(datum, Nonlinear) else int(varies(datum))


def _law_kind(law: Any) -> int:
    return NONLINEAR if is_nonlinear(law) else int(not is_uniform(law))


def _wall_kind(condition: Any) -> int:
    if isinstance(condition, Radiation):
        return NONLINEAR
    return max(map(_kind, vars(condition).values()), default=CONSTANT)


def _at(x: Array, t: Any, u: Any) -> At:
    times = None if t is None else torch.from_numpy(np.full(len(x), t))
    return At(torch.from_numpy(x), times, torch.from_numpy(np.full(len(x), u)))
