"""The times of a transient that matter: how errors are weighted, and where the data are busy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._lsq.slabs import Slabs
from ..._physics.scales import Scales
from ..._problems.conditions import Robin
from ..._problems.conductivity import Conductivity, eigenpairs, is_nonlinear
from ..._problems.data import At, evaluate, varies
from ..._problems.problems import Heat

SCAN = 8192  # times at which the data are searched for pulses
Course = Callable[[Tensor], Tensor]  # times [m] to a datum at a few points, [m, q]


def earliest_time(duration: float, scales: Scales, slower: float = 1.0) -> float:
    """A thousandth of the duration or of the decay time across the domain, whichever is shorter."""
    return 1e-3 * min(duration, slower * scales.diffusion_time / math.pi**2)


class Schedule:
    """Errors count with t spread evenly, and spread logarithmically from `earliest`.

    `edges` cut the duration into slabs on which a dense scan finds the data smooth, so that no
    pulse is missed. `steady_operator` is false if a Robin coefficient changes with time.
    """

    def __init__(self, problem: Heat, scales: Scales) -> None:
        self.duration, self.earliest = (
            problem.duration,
            earliest_time(problem.duration, scales),
        )
        times = (torch.arange(SCAN, dtype=torch.float64) + 0.5) / SCAN * self.duration
        self._courses = list(_courses(problem, scales))
        scans = [(is_h, course(times)) for is_h, course in self._courses]
        scans = [(is_h, v / v.abs().max().clamp(min=1e-300)) for is_h, v in scans]
        # For each datum, the times of the scan after which it leaps.
        self._leaps = [times[:-1][_leaps(values)] for _, values in scans]
        self.steady_operator = all((v == v[0]).all() for is_h, v in scans if is_h)
        edges, pending = [0], [(0, SCAN)] if scans else []
        samples = torch.cat([values for _, values in scans] or [torch.empty(0)], -1)
        while pending:
            lo, hi = pending.pop()
            quartics = np.polynomial.legendre.legvander(np.linspace(-1, 1, hi - lo), 4)
            basis, piece = torch.linalg.qr(torch.from_numpy(quartics)).Q, samples[lo:hi]
            if hi - lo > 8 and (piece - basis @ (basis.T @ piece)).abs().max() > 0.03:
                edges.append(middle := (lo + hi) // 2)
                pending += [(lo, middle), (middle, hi)]
        self.edges = torch.tensor(sorted(edges), dtype=torch.float64) * (self.duration / SCAN)

    def measures(self, slabs: Slabs) -> tuple[Tensor, Tensor]:
        """The weights of the slabs' nodes in the even and the logarithmic measure."""
        t, w = slabs.nodes, slabs.weights
        log = w / t / math.log(self.duration / self.earliest) * (t > self.earliest)
        return w / self.duration, log

    def sample(self, edges: Tensor, start: float) -> Slabs:
        """A few times at which to check a solution, as dense as the `edges` it was found on."""
        kept = torch.linspace(0, len(edges) - 1, min(len(edges), 32)).round().long()
        return Slabs(torch.cat([edges[kept], edges.new_tensor([start])]).unique(), 2)

    @cached_property
    def jumps(self) -> np.ndarray:
        """The times at which a datum is switched, found by halving the scan's intervals."""
        found = [torch.empty(0, dtype=torch.float64)]
        for (_, course), t in zip(self._courses, self._leaps, strict=True):
            for k in range(1, 24) if len(t) else ():
                step = self.duration / SCAN / 2**k
                before, middle, after = (course(t + i * step) for i in range(3))
                later = (after - middle).norm(dim=1) > (middle - before).norm(dim=1)
                t = t + step * later.double()
            found.append(t)
        return torch.cat(found).unique().numpy()

    def steps(self, density: float, origin: float, end: float) -> np.ndarray:
        """Times from 0 to `end`: `density` for each factor e in origin + t, more for busy data.

        The step across a jump is of first order, so it shrinks as the error of the others does.
        """
        edges = np.append(self.edges.numpy(), self.duration)
        starts, stops = np.append(edges[:-1], self.jumps), np.append(edges[1:], self.jumps)
        widths = np.minimum(stops - starts, self.duration / 3)
        widths[len(edges) - 1 :] = self.duration * max(0.03 / density**3, 1e-9)
        times = [0.0]
        while times[-1] < end:
            away = np.maximum(starts - times[-1], times[-1] - stops).clip(0)
            times.append(times[-1] + min(origin + times[-1], (widths + away).min()) / density)
        grid = np.interp(end, times[-2:], [len(times) - 2, len(times) - 1])
        return np.interp(np.linspace(0, grid, len(times)), np.arange(len(times)), times)


def _leaps(values: Tensor) -> Tensor:
    """Which steps between the rows of `values`, at most 1 in size, dwarf those beside them."""
    steps = pad(values.diff(dim=0).abs().amax(1), (1, 1))
    return steps[1:-1] > 0.01 + 10 * torch.maximum(steps[:-2], steps[2:])


def _courses(problem: Heat, scales: Scales) -> Iterator[tuple[bool, Course]]:
    """Each datum that may change in time, at a few points, and whether it is Robin's h."""
    layout = problem.layout

    # Off the given values, at which a term such as h(t)·(u - ambient) would vanish.
    u = scales.most + 0.1 * (scales.spread or abs(scales.offset) or 1.0)

    def scan(datum: Callable[[At], Tensor], points: np.ndarray) -> Course:
        x = torch.tensor(np.unique(points, axis=0))

        def course(times: Tensor) -> Tensor:
            t = times.repeat_interleave(len(x))
            at = At(x.repeat(len(times), 1), t, torch.full_like(t, u))
            return datum(at).reshape(len(times), -1)

        return course

    for region in layout.present:
        medium, data = problem.media[region], []
        if varies(medium.source):
            data.append(partial(evaluate, medium.source, "source"))
        if is_nonlinear(medium.conductivity):  # no other kind sees the time
            data.append(partial(_conductivities, medium.conductivity))
        for datum in data:
            inside, _ = layout.quadrature(*problem.domain.bounds, region, 4)
            yield False, scan(datum, inside[:: len(inside) // 16 + 1])
    for facet in layout.sample_boundary(8 * len(problem.boundary), 0):
        condition = problem.boundary[str(facet.side)]
        for name, value in vars(condition).items():
            if varies(value):
                datum = partial(evaluate, value, f"{type(condition).__name__}'s {name}")
                yield isinstance(condition, Robin) and name == "h", scan(datum, facet.x)


def _conductivities(conductivity: Conductivity, at: At) -> Tensor:
    return eigenpairs(conductivity, at).values
