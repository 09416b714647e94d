"""Transients: windows of time, each with its own partition and one factorisation.

A window spans a fixed ratio of times, so its partition need resolve only the layers of that age,
and a horizon of many decay times costs a few more windows.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import weakref

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._lsq.frontal import least_squares
from ..._lsq.slabs import Slabs
from ..._results.patchwork import History, Window
from .check import Check, Snapshots
from .evolution import Evolution
from .operator import Operator, rough_ridge
from .resources import Exhausted
from .schedule import Schedule
from .stage import Attempt, Setting, Stage
from .system import Part, System

RATIO = 50  # of a window's last time to its first


class Timeline:
    """The stages of a linear transient, earliest first."""

    def __init__(self, setting: Setting, schedule: Schedule) -> None:
        self.setting, self.schedule = setting, schedule
        span = schedule.duration / schedule.earliest
        count = math.ceil(math.log(span, RATIO))
        ends = [schedule.duration / span ** (i / count) for i in range(count, -1, -1)]
        self.stages: list[Stage] = [Span(self, *pair) for pair in zip(ends, ends[1:], strict=False)]
        self._first.first = True

    @property
    def _first(self) -> Span:
        assert isinstance(self.stages[0], Span)
        return self.stages[0]

    def extend(self) -> None:
        """Give the times before the first window a window of their own."""
        old = self._first
        if old.start < 1e-9 * self.schedule.earliest:
            raise Exhausted("the first instants are too sharp to resolve")
        new = Span(self, old.start / RATIO, old.start)
        new.partition, new.size = old.partition.copy(), old.size
        # As exactly as the old one from the outset, or their mismatch would be blamed on that.
        new.attempt, new.error = old.attempt, old.error
        old.first, new.first = False, True
        self.stages.insert(0, new)
        new.advance()
        old.advance()

    def field(self) -> History:
        windows = tuple(stage.attempt.field for stage in self.stages)
        ends = torch.stack([window.slabs.edges[-1] for window in windows])
        return History(windows, ends, self.setting.base.scales.offset)


class Span(Stage):
    """The times from `start` to `end`, and those before if it is the `first`.

    Each span evolves from t = 0 itself, so errors do not pass from one to the next.
    """

    def __init__(self, timeline: Timeline, start: float, end: float) -> None:
        self.timeline, self.start, self.end, self.first = timeline, start, end, False
        base, partition, resources, tol = timeline.setting
        shift = 2 / math.sqrt(start * end)
        base = dataclasses.replace(base, shift=shift, ridge=rough_ridge(tol), time=end)
        super().__init__(Setting(base, partition.copy(), resources, tol))

    def measures(self, slabs: Slabs) -> tuple[Tensor, Tensor]:
        """The weights of the slabs' nodes in the even and the logarithmic measure."""
        even, log = self.timeline.schedule.measures(slabs)
        return even * ((slabs.nodes > self.start) | self.first), log * (slabs.nodes > self.start)

    def revisit(self, operator: Operator, t: Tensor | None) -> Window:
        assert t is not None
        # Windows end at rounded times, hence the slack.
        if not (((t > 0.999 * self.start) | self.first) & (t < 1.001 * self.end)).any():
            return self.attempt.field
        if self.first and t.min() < self.start:  # the first instants need the twin
            return self._attempt(operator).field
        return self._evolve(self.system(operator), self.attempt.field.slabs)

    def _attempt(self, operator: Operator) -> Attempt:
        systems = self.system(operator), self.system(operator, coarser=1)
        order = 3 + math.ceil(-math.log(self.tol) / 1.7)
        doublings = math.ceil(math.log2(self.end / self.start))
        steps = torch.arange(-3, doublings, dtype=torch.float64) / doublings
        edges = torch.cat(
            [self.start * (self.end / self.start) ** steps, self.timeline.schedule.edges]
        )
        edges = torch.cat([edges[edges < self.end], edges.new_tensor([self.end])]).unique()
        coarse = self._evolve(systems[1], Slabs(edges, order - 1))
        systems[1].release()
        windows = self._evolve(systems[0], Slabs(edges, order)), coarse
        fits = [[self._fit(operator, part) for part in system.parts] for system in systems]
        edges = windows[0].slabs.edges
        edges = edges[edges >= (0 if self.first else self.start)]
        sample = self.timeline.schedule.sample(edges, self.start)
        times = sample.nodes.flatten()
        solution, twin = map(functools.partial(self._snapshots, times), systems, windows, fits)
        even, log = (pad(weights.flatten(), (0, 1)) for weights in self.measures(sample))
        early = pad(times < self.start, (0, 1))
        attempt = Attempt(windows[0], solution, Check.of(solution, twin), even, log, early)
        return self._bridged(attempt, sample, fits[0]) if self.first else attempt

    def _bridged(self, attempt: Attempt, sample: Slabs, fit: list[Tensor]) -> Attempt:
        """The first instants as a line from the initial data, for as long as the twins disagree.

        No partition resolves a quench down to t = 0, and there the patches ring without bound.
        """
        check, window, parts = attempt.check, attempt.field, attempt.solution.system.parts
        size = self.size or math.sqrt(check.variance.max())
        allowed = max(10 * self.tol * size, 3 * math.sqrt(check.gap[~attempt.early].max())) ** 2
        changes = [
            part.interior.w @ (part.sampler() @ (weights - start)).square()
            for part, weights, start in zip(parts, attempt.solution.weights, fit, strict=True)
        ]
        change = torch.stack(changes).sum(0) / self.problem.layout.volume
        # A layer that grows as √t strays from the line by a fifth of its change, so ringing that
        # is less than that stays.
        bad = attempt.early & (check.gap > allowed + change / 150)
        at_zero = zip(parts, window.weights(sample.edges[:1]), fit, strict=True)
        miss = sum(p.interior.w @ (p.sampler() @ (w - f))[:, 0].square() for p, w, f in at_zero)
        bad[0] |= miss / self.problem.layout.volume > (self.tol * size) ** 2
        if not bad.any():
            return attempt
        end = sample.edges[1 + int(bad.nonzero().max()) // sample.order]
        kept = int((window.slabs.edges < end).sum())
        slabs = Slabs(pad(window.slabs.edges[kept:], (1, 0)), window.slabs.order)
        end = slabs.edges[1]
        last = window.slabs.interpolate(window.amplitudes, end[None] * (1 + 1e-12))
        share = slabs.nodes[0, :, None] / end
        line = torch.cat([share * last, 1 - share], 1)[None]
        amplitudes = torch.cat([line, pad(window.amplitudes[kept:], (0, 1))])
        shapes = tuple(torch.cat(pair, 1) for pair in zip(window.shapes, fit, strict=True))
        bridged = pad(sample.nodes.flatten() < end, (0, 1))
        gap = check.gap.masked_fill(bridged, change[int(bridged.sum())] / 100)  # doubled later
        return attempt._replace(
            field=Window(window.mosaic, shapes, slabs, amplitudes),
            check=dataclasses.replace(check, gap=gap),
        )

    def _fit(self, operator: Operator, part: Part) -> Tensor:
        """The weights [size, 1] whose sines come closest to the initial data and their flux."""

        def fit(flux: bool) -> Tensor:
            block, sines = part.interior, dataclasses.replace(part.patch, modes=())
            root, count = (block.w / block.w.sum()).sqrt()[:, None], len(sines.phases)
            u = least_squares(
                part.sampler()[:, :count] * root, operator.initial(block.x)[:, None] * root
            )
            if part.tie:
                u = part.tie.weights(u)
            elif flux:
                rows = sines.matrix(block.x, block.a[:, 1 : sines.outputs])
                u = torch.cat([u, least_squares(rows[:, count:], -rows[:, :count] @ u)])
            return pad(u, (0, 0, 0, part.patch.size - len(u)))

        return self.resources.cached((part.interior, "fit", self.first), fit, self.first)

    @property
    def least_factor(self) -> float:
        """What the times before the window leave wrong does not fall with its own residual.

        The window before shows how much that is, beside the gap to the twin.
        """
        gap = math.sqrt(self.attempt.check.gap[0]) + 1e-300
        return max(super().least_factor, min(2 * self._jump(self.attempt) / gap, 4.0))

    def drift(self, attempt: Attempt) -> float:
        """How far the window starts from where the one before ends, beyond what twins explain.

        Under the wrong flux scale both twins lose their heat before the window begins.
        """
        # The earlier window counts for less in the even measure, so it may rightly be this far off.
        allowed = math.sqrt(RATIO) * self.tol * self.size + 3 * math.sqrt(attempt.check.gap[0])
        return max(self._jump(attempt) - allowed, 0.0)

    def _jump(self, attempt: Attempt) -> float:
        """The RMS jump in u from the window before, less what that one may be wrong by."""
        if self.first:
            return 0.0
        stages = self.timeline.stages
        before = stages[stages.index(self) - 1].attempt

        def measure() -> float:
            parts = attempt.solution.system.parts
            x, w = (torch.cat([getattr(p.interior, k) for p in parts]) for k in ("x", "w"))
            t = w.new_full((len(w),), self.start)
            jump = w @ (attempt.field(x, t) - before.field(x, t))[:, 0].square() / w.sum()
            return (jump.sqrt() - 3 * before.check.gap[-3:].max().sqrt()).item()

        key = weakref.ref(attempt.check), weakref.ref(before.check)
        return self.resources.cached(key, measure)

    def attend(self, weights: Tensor) -> Tensor:
        """What the patches miss of the initial data counts at all times."""
        return torch.cat([weights[:-1], weights.sum()[None]])

    def _evolve(self, system: System, slabs: Slabs) -> Window:
        def attention(slabs: Slabs) -> Tensor:
            return torch.maximum(*self.measures(slabs))

        accuracy = 0.03 * max(self.tol, 0.01 * self.error)  # no finer than the partition deserves
        evolution = Evolution(system, slabs, self.start, accuracy)
        return evolution.run(attention, self.size)

    def _snapshots(
        self, times: Tensor, system: System, window: Window, fit: list[Tensor]
    ) -> Snapshots:
        """The window at `times` and, last, the part of the initial data that `fit` leaves.

        The later residual cannot show that part: a wrong start also evolves by the equation.
        """
        shift, rates = system.operator.shift, window.weights(times, True)
        return Snapshots(
            system,
            [pad(weights, (0, 1)) for weights in window.weights(times)],
            times,
            [torch.cat([rate, shift * w], 1) for rate, w in zip(rates, fit, strict=True)],
            lambda x: pad(shift * system.operator.initial(x)[:, None], (len(times), 0)),
            # A residual acts only for as long as it lasts, which after a sudden change is briefly.
            pad((10 * shift * window.slabs.width_at(times)).clamp(max=1), (0, 1), value=1),
        )
