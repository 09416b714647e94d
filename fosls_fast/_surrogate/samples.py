"""A direct solve, kept with a rule on which an approximation of it can be judged."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .._physics.scales import Scales
from .._problems.problems import Problem
from .._results.polynomials import Polynomials
from .._results.solution import Solution
from .._solver.times import earliest_time
from .._spaces.quadrature import Quadrature
from .._spaces.slabs import Slabs
from .._spaces.space import Space
from .._spaces.table import evaluate

MOST_SLABS, MOST_SWITCHES = 512, 32  # of a solution's, that it is judged on and after


class Sample:
    """A solution at some values of the parameters. Its u is counted from the family's `offset`.

    Its rule follows its own cells and slabs, so it sees whatever the solver resolved. Errors
    count as in `solve`: for `Heat`, with t spread evenly and logarithmically from `earliest`.
    """

    def __init__(
        self, values: np.ndarray, problem: Problem, solution: Solution, offset: float
    ) -> None:
        assert isinstance(solution.field, Polynomials)
        self.values, self.field, self.duration = values, solution.field, problem.duration
        self.offset, self.slabs = offset, None
        self.earliest = self.duration and earliest_time(self.duration, Scales.of(problem))
        self.times = torch.zeros(1, dtype=torch.float64)
        if self.duration and self.earliest:
            own = np.concatenate([w.amplitudes.edges for w in self.field.windows if w.amplitudes])
            own = np.unique(own[own >= self.earliest])
            count = 2 + round(math.log2(self.duration / self.earliest))
            edges = [
                np.zeros(1),
                np.geomspace(self.earliest, self.duration, count),
                np.linspace(0, self.duration, 9),
            ]
            edges.append(own[:: 1 + len(own) // MOST_SLABS])
            if (
                len(own) <= MOST_SWITCHES
            ):  # modes may change far faster than the data after a switch
                edges.append(
                    (
                        own[:, None] + np.geomspace(1e-4, 1, 7) * (self.duration - own[:, None])
                    ).ravel()
                )
            self.slabs = Slabs(
                torch.from_numpy(np.unique(np.concatenate(edges).clip(0, self.duration))), 2
            )
            self.times = self.slabs.nodes.flatten()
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
        x, w = self._points
        return x, w, self.u(x, self.times)

    @cached_property
    def _points(self) -> tuple[Tensor, Tensor]:
        space = max((window.shapes.space for window in self.field.windows), key=lambda s: s.size)
        cells = Quadrature(
            Space(space.mesh, space.degrees), space.degrees + 1, (), lambda: None
        ).cells
        return torch.from_numpy(cells.x), torch.from_numpy(cells.w / cells.w.sum())

    def u(self, x: Tensor, times: Tensor) -> Tensor:
        """[len(x), len(times)]."""
        u, t = np.empty((len(x), len(times))), None if self.duration is None else times.numpy()
        for window, index in self.field.during(t, 1):
            shapes = evaluate(window.shapes.space, window.shapes.u, x.numpy())
            u[:, index] = (
                shapes
                if window.amplitudes is None
                else shapes @ window.amplitudes(times.numpy()[index]).T
            )
        return torch.from_numpy(u + (self.field.offset - self.offset))

    def attention(self, slabs: Slabs | None) -> Tensor:
        """Turns mean squares in space, at the nodes of slabs, into a squared relative error."""
        return (self._measures(slabs) / self.sizes[:, None] ** 2).amax(0)

    def _measures(self, slabs: Slabs | None) -> Tensor:
        if slabs is None or self.duration is None or self.earliest is None:
            return torch.ones(1, 1, dtype=torch.float64)
        t, w = slabs.nodes.flatten(), slabs.weights.flatten()
        log = w / t * (t > self.earliest)
        return torch.stack([w / self.duration, log / log.sum()])
