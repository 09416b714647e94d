"""What the data do along each parameter. That takes no solve, so it can be looked at closely."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from .._physics.scales import Scales
from .._physics.survey import breaks, data_of, mix
from .._problems.conductivity import parts
from .._problems.data import varies
from .._problems.geometry.records import Array
from .._problems.problems import Problem
from .._results.surrogate import Parameter

VALUES = 257  # along a parameter, in each of its coordinates
POINTS = 256  # at which a function is averaged
MOST_BREAKS = 8  # more than these are an edge that moves across the points, which u does not feel
MOST_VISITS = 16
ROUGH = (
    1e-3  # a fourth difference, over the variation, that marks a feature under a tenth of the range
)


class Scan:
    """Summarises the data of a family of problems on one geometry as a few numbers."""

    def __init__(self, make: Callable[[Array], Problem], first: Problem) -> None:
        self.make, layout, scales = make, first.layout, Scales.of(first)
        self.u, self.duration = scales.most + 0.1 * scales.spread, first.duration
        self.x = layout.sample(POINTS)
        self.regions = layout.region(self.x)
        self.walls = {
            f.side: f.x for f in layout.sample_boundary(POINTS // 4 + len(first.boundary))
        }

    def features(
        self, coordinates: Sequence[Parameter], j: int, base: Array
    ) -> tuple[list[float], list[Array]]:
        """Where the data break along parameter j from `base`, and values to be solved for.

        The search is even in each of these `coordinates` of the parameter.
        """
        kinks, visits = [], []
        for coordinate in dict.fromkeys(coordinates):

            def at(share: float, coordinate: Parameter = coordinate) -> Array:
                return np.where(np.arange(len(base)) == j, coordinate.value(share), base)

            def table(shares: Array) -> list[Array]:
                return [self._summary(self.make(at(share))) for share in shares.tolist()]

            even = table(shares := (np.arange(VALUES) + 0.5) / VALUES)
            if (
                len({len(row) for row in even}) > 1
            ):  # the data change in kind, which solves will show
                continue
            spread = np.ptp(even, axis=0)
            weights = mix(len(spread)) / np.where(spread > 1e-12 * abs(even[0]), spread, np.inf)
            course = np.array(even) @ weights

            def profile(shares: Array, weights: Array = weights) -> Array:
                return np.array(table(shares)) @ weights

            found = breaks(profile, course, MOST_BREAKS)
            kinks += [coordinate.value(share) for share in found or ()]
            rough = abs(np.diff(course, 4))
            worst = np.argsort(-rough)[:MOST_VISITS]
            visits += [at(shares[i + 2]) for i in worst[rough[worst] > ROUGH]]
        return kinks, visits

    def _summary(self, problem: Problem) -> Array:
        """Every constant of a problem, and the mean of every function."""
        given = [v for m in problem.media for v in (*parts(m.conductivity), m.capacity, m.source)]
        given += [v for condition in problem.boundary.values() for v in vars(condition).values()]
        given.append(getattr(problem, "initial", 0.0))
        numbers = [
            torch.as_tensor(v, dtype=torch.float64).flatten().numpy()
            for v in given
            if not varies(v)
        ]
        for datum in data_of(problem):
            x = np.concatenate(
                [self.x[np.isin(self.regions, datum.regions)], *map(self.walls.get, datum.sides)]
            )  # type: ignore[list-item]
            t = (mix(len(x)) - 1) * self.duration if datum.timed and self.duration else None
            try:
                numbers.append(
                    np.array([datum(x, t, self.u) @ mix(len(x))[::-1] if len(x) else 0.0])
                )
            except ValueError:  # it has no value at this u, which solves need not reach
                numbers.append(np.zeros(1))
        return np.concatenate(numbers)
