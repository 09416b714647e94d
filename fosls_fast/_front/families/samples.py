"""A direct solve, kept with a rule on which an approximation of it can be judged."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ..._lsq.slabs import Slabs
from ..._physics.scales import Scales
from ..._problems.problems import Problem
from ..._results.patchwork import History, Mosaic, Patchwork
from ..._results.solution import Solution
from ..solver.schedule import earliest_time

POINTS = (64, 900, 3000)  # at least, in a rule in 1, 2 and 3 dimensions


class Sample:
    """The solution at some `values` of the parameters, less the family's `offset`.

    Its rule follows its own partition and slabs, so it sees whatever the solver resolved. Errors
    count as in `solve`: for `Heat`, with t spread evenly and logarithmically from `earliest`.
    """

    def __init__(
        self, values: np.ndarray, problem: Problem, solution: Solution, offset: float
    ) -> None:
        assert isinstance(solution.field, Patchwork | History)
        self.values, self.field, self.duration = values, solution.field, problem.duration
        self.offset = offset
        self.earliest = self.duration and earliest_time(self.duration, Scales.of(problem))
        self.times, edges = torch.zeros(1, dtype=torch.float64), None
        if isinstance(self.field, History):
            starts, windows = [0.0, *self.field.ends.tolist()], self.field.windows
            own = [w.slabs.edges[w.slabs.edges >= s] for w, s in zip(windows, starts, strict=False)]
            edges = torch.cat([*own, self.times + (self.earliest or 0)]).unique()
            self.times = Slabs(edges, 2).nodes.flatten()
        self.slabs = None if edges is None else Slabs(edges, 2)
        w, u = self.rule()[1:]
        mean, measures = w @ u, self._measures(self.slabs)
        variance = w @ (u - mean).square()
        spread = (measures @ mean / measures.sum(1))[:, None] - mean
        self.sizes = (measures * (variance + spread**2)).sum(1).sqrt()
        self.level = math.sqrt(measures[-1] @ (variance + (mean + offset) ** 2))
        self.excess = math.sqrt(measures[-1] @ (variance + mean**2))  # over the offset
        self.constant = bool(self.sizes.max() <= 1e-11 * self.level)
        self._miss = solution.error_estimate * self.sizes

    @property
    def error(self) -> float:
        """The solver's own, relative to `sizes` even if those have been raised."""
        return (self._miss / self.sizes).max().item()

    @property
    def rounded(self) -> bool:
        """Whether the solver's error is down to the rounding of u."""
        return self._miss.max().item() < 1e-13 * self.level

    def rule(self) -> tuple[Tensor, Tensor, Tensor]:
        """Points [P, d], weights [P] that sum to 1, and u there at `times`, [P, m]."""
        field = self.field
        mosaics = (
            [w.mosaic for w in field.windows] if isinstance(field, History) else [field.mosaic]
        )
        x, w = _gauss(max(mosaics, key=lambda mosaic: len(mosaic.patches)))
        return x, w, self.u(x, self.times)

    def u(self, x: Tensor, times: Tensor) -> Tensor:
        """[len(x), len(times)] for ascending times."""
        if not isinstance(self.field, History):
            u = self.field.mosaic.jets(x, self.field.weights)[:, 0, 0]
            return u + (self.field.offset - self.offset)
        which, parts = torch.bucketize(times, self.field.ends[:-1]), []
        for i in which.unique().tolist():
            window = self.field.windows[i]
            parts.append(window.mosaic.jets(x, window.weights(times[which == i]))[:, 0, 0])
        return torch.cat(parts, 1) + (self.field.offset - self.offset)

    def attention(self, slabs: Slabs | None) -> Tensor:
        """Turns mean squares in space, at the nodes of slabs, into a squared relative error."""
        return (self._measures(slabs) / self.sizes[:, None] ** 2).amax(0)

    def _measures(self, slabs: Slabs | None) -> Tensor:
        if slabs is None or self.duration is None or self.earliest is None:
            return torch.ones(1, 1, dtype=torch.float64)
        t, w = slabs.nodes.flatten(), slabs.weights.flatten()
        log = w / t * (t > self.earliest)
        return torch.stack([w / self.duration, log / log.sum()])


def _gauss(mosaic: Mosaic) -> tuple[Tensor, Tensor]:
    """Of odd order, so that no point is one that a patch was fitted at."""
    pieces, d = mosaic.pieces(), mosaic.layout.domain.dimension
    n = max(round((POINTS[d - 1] / len(pieces)) ** (1 / d)), (15, 9, 7)[d - 1]) | 1
    rules = [mosaic.layout.quadrature(*piece, n) for piece in pieces]
    x, w = (torch.from_numpy(np.concatenate(part)) for part in zip(*rules, strict=True))
    return x, w / w.sum()
