"""The survey of one problem: every datum that is a function, in space and time."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._problems.conductivity import FieldAligned
from ..._problems.data import At, Nonlinear, call, require, varies
from ..._problems.geometry.records import Array
from ..._problems.measured import Gridded, Measured
from ..._problems.problems import Heat, Problem
from ..guard import guarded
from ..scales import Scales
from . import charts
from .charts import Chart
from .separation import FEW_SHAPES, Cross, mix, separate
from .subdivision import SMALLEST, subdivide
from .tracks import Tracks

# By the dimension of a region or wall: samples in space, and times at each of them.
SAMPLES = (1, 1 << 13, 1 << 14, 1 << 16)
TIMES_EACH = (1 << 14, 16, 16, 8)
TIMES = 1 << 14
ORDERS = (0, 32, 24, 12)  # Gauss points an axis, with which smooth data pass on one box
ORDER_IN_TIME = 7
VISIBLE = 2.0**-10  # a box with this share of the volume shows the least feature that is promised
MOST_SHAPES = 96  # of data that count as a few shapes times signals
BATCH = 1 << 15  # points at one call of a function
ACCURACY = 0.03  # of tol, for what each box may miss
NEGLIGIBLE = 1e-5  # data that move u by this share of its given values count as no larger


class Datum(NamedTuple):
    """A function of the problem, with the regions or else the sides on which it holds."""

    value: Any
    name: str
    timed: bool
    regions: list[int]
    sides: list[str]
    dimension: int

    @property
    def stepwise(self) -> bool:
        """Whether it is constant on each box of a grid, and for all time."""
        grid = self.value
        steady = isinstance(grid, Gridded) and not grid.time and len(grid.lo) == self.dimension
        return steady and bool(self.regions) and grid.stepwise

    def __call__(self, x: Array, t: Array | None, u: float) -> Array:
        """Its values [N]; for vectors and matrices, a mix of the entries in which none cancel."""
        points = torch.from_numpy(x)
        at = At(points, None if t is None else torch.from_numpy(t), points.new_full((len(x),), u))
        result = call(self.value, self.name, at)
        if result.shape[:1] != (len(x),) or result.numel() > len(x) * x.shape[1] ** 2:
            return np.zeros(
                len(x)
            )  # a constant, or a wrong shape, which is refused where it is used
        entries = result.numpy().reshape(len(x), -1)
        values = entries @ mix(entries.shape[1]) if entries.shape[1] > 1 else entries[:, 0]
        if not (finite := np.isfinite(values)).all():
            require(torch.from_numpy(finite), f"{self.name} is not finite", at._replace(u=None))
        # A poor conductor matters as much as a good one.
        return np.log(values) if self.name in POSITIVE and values.min() > 0 else values

    def mixed(self, x: Array, t: Array | None, u: float) -> Array:
        """The `mix` [n] of its values at points [r or 1, n or 1, d] and times [r or 1, n or 1]."""
        if t is None:
            return self(x[0], None, u)
        t = np.broadcast_to(t, np.broadcast_shapes(x.shape[:2], t.shape))
        x, (count, n) = np.broadcast_to(x, (*t.shape, self.dimension)), t.shape
        total, weights, step = np.zeros(n), mix(count), 1 + BATCH // (n + 1)
        for some in (slice(k, k + step) for k in range(0, count * bool(n), step)):
            values = self(np.array(x[some]).reshape(-1, self.dimension), t[some].flatten(), u)
            total += weights[some] @ values.reshape(-1, n)
        return total


POSITIVE = ("conductivity", "parallel", "perpendicular", "capacity")


@dataclass(frozen=True, eq=False)
class Survey:
    """What a mesh and a grid of times must follow, to see all of the data within a span of time."""

    boxes: Array  # [K, 2, d], on each of which the data are smooth; those on walls are flat
    breaks: Array  # [V, 2, d]: points of walls at which data jump or kink; edges where u jumps
    tracks: Tracks  # of the features that move
    times: Array  # the edges of slabs on which the data are polynomials in time
    jumps: Array  # those of them at which data switch
    snapshots: Array  # times at which the data show every pattern that they take in space
    separable: bool  # whether they are a few such patterns times signals
    changing: frozenset[str]  # the names of the data that change in time

    @classmethod
    def of(
        cls,
        problem: Problem,
        tol: float,
        scales: Scales | None = None,
        span: tuple[float, float] | None = None,
        watch: Callable[[], None] = lambda: None,
    ) -> Survey:
        """Survey a problem for a relative error of `tol`.

        If `scales` are given, the problem must be `guarded`. `span` is by default the whole
        duration. `watch` is called often, and may raise.
        """
        span = span or (0.0, problem.duration or 0.0)
        if scales is None:
            problem = guarded(problem, scales := Scales.of(problem))[0]
        surveyor = _Surveyor(problem, ACCURACY * tol, scales, span, watch)
        for datum in data_of(problem):
            try:
                if datum.name != "initial" or not span[0]:
                    surveyor.add(datum)
            except OverflowError as error:
                raise ValueError(f"{datum.name} is too rough for tol = {tol:g}: {error}") from None
        return surveyor.result()


def data_of(problem: Problem) -> Iterator[Datum]:
    """Each function of a problem once, wherever it is used."""
    places: dict[tuple[int, str], tuple[list[int], list[str]]] = defaultdict(lambda: ([], []))
    values = {}

    def note(value: Any, name: str, place: int | str) -> None:
        if varies(value):
            values[id(value), name] = value
            places[id(value), name][isinstance(place, str)].append(place)  # type: ignore[arg-type]

    for region, medium in enumerate(problem.media):
        law = medium.conductivity
        own = vars(law) if isinstance(law, FieldAligned) else {"conductivity": law}
        own = own | {"capacity": medium.capacity, "source": medium.source}
        for name, value in (own | {"initial": getattr(problem, "initial", 0.0)}).items():
            if varies(value) and region in problem.layout.present:
                note(value, name, region)
    for side, condition in problem.boundary.items():
        for name, value in vars(condition).items():
            note(value, f"{type(condition).__name__}'s {name}", side)
    for (key, name), (regions, sides) in places.items():
        value = values[key, name]
        timed = bool(sides) or name == "source" or isinstance(value, Nonlinear)
        yield Datum(
            value, name, timed and isinstance(problem, Heat), regions, sides, problem.dimension
        )


class _Surveyor:
    """Gathers the findings for one datum after another."""

    def __init__(
        self,
        problem: Problem,
        accuracy: float,
        scales: Scales,
        span: tuple[float, float],
        watch: Callable[[], None],
    ) -> None:
        self.problem, self.accuracy, self.watch = problem, accuracy, watch
        # Off the given values, at which a term such as h(t)·(u - ambient) would vanish.
        self.u = scales.most + 0.1 * (scales.spread or abs(scales.offset) or 1.0)
        flux = NEGLIGIBLE * scales.spread * scales.weakest / scales.length
        self.least = {"source": flux / scales.length, "Neumann's g": flux}
        self.least |= dict.fromkeys(["Dirichlet's g", "initial"], NEGLIGIBLE * scales.spread)
        self.start, self.end = span
        d = problem.dimension
        self.boxes, self.breaks = [np.empty((0, 2, d))], [np.empty((0, 2, d))]
        self.tracks = list[Tracks]()
        self.jumps = [self._within(np.array(problem.events))]
        self.times, self.snapshots = [np.array(span), self.jumps[0]], [np.empty(0)]
        self.separable, self.changing = True, set[str]()

    def result(self) -> Survey:
        times, jumps, snapshots = (
            np.unique(np.concatenate(found)) for found in (self.times, self.jumps, self.snapshots)
        )
        # Two data that switch together are found to do so a rounding apart.
        apart = np.diff(times) > SMALLEST * (self.end - self.start)
        times = np.r_[
            self.start,
            times[1:-1][apart[:-1] & (times[1:-1] < self.end - SMALLEST * (self.end - self.start))],
            self.end,
        ]
        jumps = np.unique(times[np.searchsorted(times, jumps, "right") - 1])
        tracks = Tracks.joined(self.tracks, self.problem.dimension)
        places = np.concatenate(self.boxes), np.concatenate(self.breaks), tracks
        return Survey(*places, times, jumps, snapshots, self.separable, frozenset(self.changing))

    def add(self, datum: Datum) -> None:
        layout = self.problem.layout
        if datum.stepwise:
            self.boxes.append(datum.value.steps())
            return
        places = [*charts.walls(layout, datum.sides)] or [charts.interior(layout, datum.regions)]
        total = sum(chart.measure for chart in places)
        nodes, moments = _nodes(datum, self.problem.dimension)
        samples = []  # points of each chart, and the phases of their times; nodes have none
        for chart in places:
            even = chart.sample(max(int(SAMPLES[chart.m] * chart.measure / total), 16))
            if len(given := _over(chart, nodes)):
                even = np.vstack([even, np.c_[given, np.nan * given[:, 0]]])
            samples.append(even)
        cross, start = self._separate(datum, places, samples, moments) if datum.timed else None, 0
        for chart, own in zip(places, samples, strict=True):
            if chart.m and len(own) and (cross is None or len(cross.rows)):
                part = cross and cross.part(start, start + len(own))
                self._in_space(datum, chart, own[:, :-1], part, chart.measure / total)
            start += len(own)

    def _within(self, times: Array) -> Array:
        return times[(times > self.start) & (times < self.end)]

    def _separate(
        self, datum: Datum, places: list[Chart], samples: list[Array], moments: Array
    ) -> Cross:
        """Cross the even samples and every place and time that is known to matter; cut the span."""
        assert self.problem.duration is not None
        x = np.vstack([c.place(own[:, :-1])[0] for c, own in zip(places, samples, strict=True)])
        phases, length = np.concatenate([own[:, -1] for own in samples]), self.end - self.start
        each = max(round(TIMES_EACH[places[0].m] * length / self.problem.duration), 2)
        t = self.start + length * (np.arange(TIMES) + 0.5) / TIMES
        even, nodes = np.flatnonzero(~np.isnan(phases)), np.flatnonzero(np.isnan(phases))
        j = ((phases[even, None] + np.arange(each)) * (TIMES / each)).astype(np.intp)
        events = np.r_[self.start, self.jumps[0], self.end]
        known = np.r_[self._within(moments), (events[1:] + events[:-1]) / 2]
        if not len(nodes):  # an array is read whole
            nodes = even[:: 1 + len(x) * len(known) // (1 << 20)]
        every = np.broadcast_to(TIMES + np.arange(len(known)), (len(nodes), len(known)))

        def function(x: Array, t: Array) -> Array:
            self.watch()
            return datum(x, t, self.u)

        blocks, least = [(even, j), (nodes, every)], self.least.get(datum.name, 0.0)
        cross = separate(function, x, np.r_[t, known], blocks, self.accuracy, least, MOST_SHAPES)
        self.snapshots.append(cross.times)
        self.separable &= cross.complete
        if not cross.steady:
            self.changing.add(datum.name)
            self._in_time(datum, x[cross.rows], cross.history[:TIMES], moments)
        return cross

    def _in_time(self, datum: Datum, points: Array, values: Array, moments: Array) -> None:
        """Cut the span by the histories at some points, whose mix has these even `values`."""
        length = self.end - self.start

        def history(unit: Array) -> Array:
            return datum.mixed(points[:, None], self.start + length * unit.T, self.u)

        knots = datum.value.knots[-1] if len(moments) and datum.value.knots else moments
        known = self._within(np.r_[knots, self.jumps[0]])
        # Early times count in a logarithmic measure too.
        even, early = (np.arange(TIMES) + 0.5) / TIMES, np.geomspace(1e-9, 1 / 64, 512)
        found = subdivide(
            history,
            np.r_[even, early][:, None],
            np.r_[values, history(early[:, None])],
            self.accuracy,
            ORDER_IN_TIME,
            least=self.least.get(datum.name, 0.0),
            edges=np.unique(np.r_[0, (known - self.start) / length, 1]),
            watch=self.watch,
        )
        self.times.append(self.start + length * found.lo[:, 0])
        self.jumps.append(self.start + length * found.breaks[found.jumps > 0])
        if len(moments) and datum.value.method in ("nearest", "cells"):
            self.jumps.append(self._within(knots))

    def _in_space(
        self, datum: Datum, chart: Chart, samples: Array, cross: Cross | None, share: float
    ) -> None:
        """Cut a chart by a datum or, if that has been crossed, by the mix of its snapshots."""

        def pattern(unit: Array) -> Array:
            (x, inside), found = chart.place(unit), np.full(len(unit), np.nan)
            if inside.any():
                some = slice(None) if inside.all() else inside
                found[some] = datum.mixed(x[None, some], cross and cross.times[:, None], self.u)
            return found

        values = pattern(samples) if cross is None else cross.snapshot
        some, size = slice(1, None, 1 + len(samples) // 32), abs(values).max()
        if abs(values[some] - pattern(samples[some])).max(initial=0) > 1e-5 * size:
            raise ValueError(
                f"{datum.name} gives a point another value among other points; it must treat each "
                "on its own, with no random numbers and no mean, maximum or sum over the points"
            )
        covered = None
        if cross is not None and (own := cross.rows >= 0).sum() > FEW_SHAPES:
            through = chart, samples[cross.rows[own]], cross.times[own]
            self.tracks.append(Tracks.through(lambda x, t: datum(x, t, self.u), *through))
            covered = functools.partial(self.tracks[-1].cover, chart)
        found = subdivide(
            pattern,
            samples,
            values,
            self.accuracy,
            ORDERS[chart.m],
            least=self.least.get(datum.name, 0.0),
            visible=min(VISIBLE / share, 1.0),
            covered=covered,
            watch=self.watch,
        )
        if len(found.lo) > 1:
            self.boxes.append(chart.extent(found.lo, found.hi))
        if datum.sides and chart.m == 1:
            ends = np.array([[SMALLEST], [1 - SMALLEST]])
            closed = np.ptp(chart.place(ends)[0], axis=0).max() < 1e-6 * chart.measure
            seam = [0.0] * bool(closed and np.ptp(pattern(ends)) > 1e-6 * np.ptp(values))
            points = chart.place(np.r_[found.breaks, seam][:, None])[0]
            self.breaks.append(np.stack([points, points], 1))
        elif datum.name == "Dirichlet's g" and chart.axes is not None and len(found.lo) > 1:
            self.breaks.append(chart.extent(*_jump_edges(pattern, found.lo, found.hi)))


def _jump_edges(function: Callable[[Array], Array], lo: Array, hi: Array) -> tuple[Array, Array]:
    """The edges of boxes in the unit square along the whole of which a function jumps."""
    ends = np.concatenate([np.stack([lo, hi], 1)] * 4)
    across, rows = np.arange(4).repeat(len(lo)) % 2, np.arange(4 * len(lo))
    ends[rows, :, across] = ends[rows, rows // (2 * len(lo)), across][:, None]
    inner = abs(ends[rows, 0, across] - 0.5) < 0.5 - 1e-6
    ends, step = ends[inner], np.eye(2)[across[inner]]
    along = ends[:, :1] + np.array([[1e-3], [0.5], [1 - 1e-3]]) * (ends[:, 1:] - ends[:, :1])
    x = along + np.array([1e-9, -1e-9, 1e-7, -1e-7])[:, None, None, None] * step[:, None]
    near, far = abs(np.diff(function(x.reshape(-1, 2)).reshape(2, 2, -1, 3), axis=1))[:, 0]
    jumping = np.unique(ends[(near > 0.9 * far).all(1)], axis=0)
    return jumping[:, 0], jumping[:, 1]


def _nodes(datum: Datum, d: int) -> tuple[Array, Array]:
    """The points [N, d] and the times at which measured values stand."""
    data, nowhere, never = datum.value, np.empty((0, d)), np.empty(0)
    if not isinstance(data, Measured):
        return nowhere, never
    timed = data.time or len(data.lo) > d
    if len(data.lo) - timed not in (0, d):
        return nowhere, never  # it is refused when it is called
    if data.axes is None:
        assert data.sites is not None
        if timed:  # not every site at every time, which could be the square of the data
            return nowhere, np.unique(data.sites[:, -1])
        return data.sites, never
    space = data.axes[: len(data.axes) - timed]
    points = np.stack(np.meshgrid(*space, indexing="ij"), -1).reshape(-1, d) if space else nowhere
    return points, data.axes[-1] if timed else never


def _over(chart: Chart, nodes: Array) -> Array:
    """The points of a chart that lie over or beside these nodes."""
    if not len(nodes) or not chart.m:
        return np.empty((0, chart.m))
    if chart.axes is None:  # a curve: as many points as any line of the array has, twice over
        count = 2 * max(len(np.unique(column)) for column in nodes.T)
        return chart.sample(min(count**chart.m, 1 << 20))[:, :-1]
    unit = np.unique(chart.unit(nodes), axis=0) if chart.m < nodes.shape[1] else chart.unit(nodes)
    unit = unit[(abs(unit - 0.5) < 0.5 + 1e-6).all(1)].clip(1e-9, 1 - 1e-9)
    return unit[chart.place(unit)[1]]
