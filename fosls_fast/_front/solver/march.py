"""Transients whose operator changes with u or with time, by implicit steps.

Each step of the fourth-order backward difference formula is one shifted steady problem,
linearised about the extrapolated solution. The steps follow a fixed smooth grid rather than a
local error control, which would mistake the fitting error of each step for an error in time.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math

import numpy as np
import torch
from torch import Tensor

from ..._lsq.slabs import Slabs
from ..._results.patchwork import History, Patchwork, Window
from .check import Check, Snapshots
from .evolution import MOST_SHAPES
from .operator import Operator, State
from .refine import refine
from .resources import Diverged
from .schedule import Schedule
from .stage import Attempt, Setting, Stage
from .steady import Blend
from .system import System

ORDER = 4


class March(Stage):
    """The whole duration on one partition. The twin takes longer steps as well."""

    def __init__(self, setting: Setting, schedule: Schedule) -> None:
        base, partition, self.schedule = setting.base, setting.partition, schedule
        self.density, self.before = 5.0, math.inf  # steps for each factor e of time; the last error
        end = self.schedule.duration
        state = functools.partial(_at_rest, base)
        base = dataclasses.replace(base, shift=1 / end, time=0.0, state=state, ridge=1e-13)
        self.offset = base.scales.offset
        self.origin, self.end = schedule.earliest, end  # steps grow in proportion to origin + t
        if base.problem.dimension == 1:  # a step costs by the cell there, not by the sine
            partition.levels = dict.fromkeys(partition.levels, 3)
        super().__init__(setting._replace(base=base))

    @property
    def least_factor(self) -> float:
        """The error in time is about a third of the gap, since 0.7^-ORDER ≈ 4."""
        return 0.6

    def advance(self) -> None:
        self.density = max(self.density, 1.25 * max(self.tol, 0.03 * self.error) ** (-1 / ORDER))
        if not self.size:
            self._resolve_start()
        super().advance()

    def retune(self, attention: Tensor, reduction: float, flux: bool) -> bool:
        """Shorten the steps, if the twins differ by far more than their residuals explain."""
        check = self.attempt.check
        explained = check.gain**2 * (check.twin_residual @ attention @ check.fineness**2)
        stalled, self.before = 0.6 * self.before < self.error < 0.03, self.error
        if (steps := bool(check.gap @ attention > 30 * explained)) or stalled:
            self.density *= min(max((0.7 * reduction) ** (-1 / ORDER), 1.2), 2.0)
            self.origin /= 3
        return (steps and not stalled) or super().retune(attention, reduction, flux)

    def revisit(self, operator: Operator, t: Tensor | None) -> History:
        return self._history(self._march(operator, 0))

    def _resolve_start(self) -> None:
        """Fit the partition and the first steps to the sharpest layers, on a few cheap steps."""
        self.end, error = 3 * self.schedule.earliest, math.inf
        for _ in range(10):
            super().advance()
            check, log = self.attempt.check, self.attempt.log
            size = max(self.scales.spread, math.sqrt(check.variance.max()), 1e-100)
            last, error = error, math.sqrt(check.gap @ log) / size
            if error < self.tol or 0.7 * last < error < 0.003:  # what is left is the long steps'
                break
            refine(self, log, self.tol / error, 0.75)
            self.origin = max(self.origin / 2, 10 * self.tol * self.schedule.earliest)
        self.end, self.undecided = self.schedule.duration, True

    def _attempt(self, operator: Operator) -> Attempt:
        windows = [self._march(operator, coarser) for coarser in (0, 1)]
        sample = self.schedule.sample(windows[0].slabs.edges, self.schedule.earliest)
        times = sample.nodes.flatten()
        solution, twin = (
            Snapshots(self.system(operator, i), w.weights(times), times, w.weights(times, True))
            for i, w in enumerate(windows)
        )
        solution, twin = (dataclasses.replace(s, exact=True) for s in (solution, twin))
        even, log = (weights.flatten() for weights in self.schedule.measures(sample))
        check, early = Check.of(solution, twin), times < self.schedule.earliest
        return Attempt(self._history(windows[0]), solution, check, even, log, early)

    def _history(self, window: Window) -> History:
        ends = window.slabs.edges.new_tensor([self.schedule.duration])
        return History((window,), ends, self.offset)

    def _march(self, operator: Operator, coarser: int) -> Window:
        times = self.schedule.steps(self.density * 0.7**coarser, self.origin, self.end)
        system = self.system(operator, coarser)
        x = [part.interior.x for part in system.parts]
        samplers = [part.sampler() for part in system.parts]
        values = [torch.cat([operator.initial(points) for points in x])]
        size = self.size or max(values[0].std().item(), self.scales.spread)
        steps: list[list[Tensor]] = []
        for k in range(1, len(times)):
            first = max(k - ORDER, 0)
            slopes = torch.from_numpy(_lagrange(times[first : k + 1], times[k], rate=True))
            memory, shift = -slopes[:-1] @ torch.stack(values[first:]), slopes[-1].item()
            guess: State = functools.partial(_at_rest, operator)
            if steps:
                known = times[k - (3 if k > ORDER else 1) : k]
                shares = torch.from_numpy(_lagrange(known, times[k]))[:, None]
                cells = zip(*steps[-len(known) :], strict=True)
                guess = self._state(system, [torch.cat(cell, 1) @ shares for cell in cells])
            step = dataclasses.replace(operator, shift=shift, time=times[k])
            for _ in range(8 if self.problem.nonlinear else 1):
                system = self.system(dataclasses.replace(step, state=guess), coarser)
                weights = system.solve(_targets(system, memory))
                u = torch.cat([s @ w for s, w in zip(samplers, weights, strict=True)])[:, 0]
                change = (u - guess(torch.cat(x))[:, 0, 0]).square().mean().sqrt()
                guess = self._state(system, weights)
                if change**2 <= 0.03 * self.density**-ORDER * max(size, u.std().item()) ** 2:
                    break
            steps.append(weights)
            values.append(u)
        return _window(system, times, steps, self.tol)

    def _state(self, system: System, weights: list[Tensor]) -> State:
        return Blend(((1.0, Patchwork(system.mosaic, tuple(weights), self.offset)),))


def _at_rest(operator: Operator, x: Tensor) -> Tensor:
    """The initial data as a state, with no slope or flux."""
    jets = x.new_zeros(len(x), 1 + x.shape[1], 1 + x.shape[1])
    jets[:, 0, 0] = operator.initial(x)
    return jets


def _targets(system: System, memory: Tensor) -> list[list[Tensor]]:
    """The data of a step in which u_t = shift·u - memory."""
    targets = [[block.target(None) for block in part.blocks] for part in system.parts]
    pieces = memory.split([len(part.interior.x) for part in system.parts])
    for part, target, piece in zip(system.parts, targets, pieces, strict=True):
        target[0][:, 0, 0] += part.interior.rate * piece
    return targets


def _lagrange(nodes: np.ndarray, t: float, rate: bool = False) -> np.ndarray:
    """The weights of values at `nodes` that give their polynomial at t, or its derivative."""
    unit = abs(nodes - t).max() or 1.0
    powers = ((nodes - t) / unit) ** np.arange(len(nodes))[:, None]
    return np.linalg.solve(powers, np.eye(len(nodes))[int(rate)]) / unit**rate


def _window(system: System, times: np.ndarray, steps: list[list[Tensor]], tol: float) -> Window:
    """The steps' weights as a few shapes, with amplitudes interpolated between the steps."""
    weights = [torch.cat(cell, 1) for cell in zip(*steps, strict=True)]
    values = torch.cat(
        [
            p.patch.jets(p.interior.x, w, False)[:, 0]
            for p, w in zip(system.parts, weights, strict=True)
        ]
    )
    if not values.isfinite().all():
        raise Diverged("the solution blows up")
    u, flux = values[:, 0], values[:, 1:].flatten(0, 1)
    values = torch.cat([part / part.norm().clamp(min=1e-300) for part in (u, flux)])
    _, sizes, right = torch.linalg.svd(values, full_matrices=False)
    right = right[: min(max(int((sizes > 1e-5 * tol).sum()), 1), MOST_SHAPES)].T
    slabs, known = Slabs(torch.from_numpy(times), ORDER + 1), times[1:]
    amplitudes = right.new_empty(*slabs.nodes.shape, right.shape[1])
    for k, j in itertools.product(*map(range, slabs.nodes.shape)):
        # The first steps are of low order, and may start from a jump: join them with lines.
        count = ORDER + 1 if k >= ORDER else 2
        first = min(max(k - count // 2, 0), len(known) - count)
        shares = _lagrange(known[first : first + count], slabs.nodes[k, j].item())
        amplitudes[k, j] = torch.from_numpy(shares) @ right[first : first + count]
    return Window(system.mosaic, tuple(w @ right for w in weights), slabs, amplitudes)
