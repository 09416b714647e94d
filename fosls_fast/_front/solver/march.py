"""Transients whose operator changes with u or with time, by implicit steps.

Each step of the fourth-order backward difference formula is one shifted steady problem,
linearised about the extrapolated solution. The steps follow a fixed smooth grid rather than a
local error control, which would mistake the fitting error of each step for an error in time.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._lsq.slabs import Slabs
from ..._results.patchwork import History, Window
from .check import Check, Snapshots
from .evolution import MOST_SHAPES
from .operator import Operator, rough_ridge
from .refine import refine
from .schedule import Schedule
from .stage import Attempt, Setting, Stage
from .stepper import Stepper
from .system import System

ORDER = 4


class March(Stage):
    """The whole duration on one partition. The twin takes longer steps as well."""

    def __init__(self, setting: Setting, schedule: Schedule) -> None:
        base, partition, self.schedule = setting.base, setting.partition, schedule
        self.density, self.before = 5.0, math.inf  # steps for each factor e of time; the last gap
        end = self.schedule.duration
        base = dataclasses.replace(
            base, shift=1 / end, time=0.0, state=base.at_rest, ridge=rough_ridge(setting.tol)
        )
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
        gap = math.sqrt(check.gap @ attention)
        stalled, self.before = 0.6 * self.before < gap < 0.1, gap
        if (steps := bool(gap**2 > 30 * explained)) or stalled:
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
        # A residual acts only for as long as it lasts, which after a sudden change is briefly.
        age, gain = self.density * windows[0].slabs.width_at(times), max(check.gain, 1)
        lasting = (3 * age / min(gain * self.scales.diffusion_time / 9, self.end)).clamp(max=1)
        check.residual.leak.mul_(lasting)
        for squares in check.residual.squares, check.twin_residual:
            squares.mul_(lasting.clamp(min=1 / gain).square())
        return Attempt(self._history(windows[0]), solution, check, even, log, early)

    def _history(self, window: Window) -> History:
        ends = window.slabs.edges.new_tensor([self.schedule.duration])
        return History((window,), ends, self.offset)

    def _march(self, operator: Operator, coarser: int) -> Window:
        times = self.schedule.steps(self.density * 0.7**coarser, self.origin, self.end)
        stepper = Stepper(lambda step: self.system(step, coarser), operator)
        slopes = [
            _lagrange(times[max(k - ORDER, 0) : k + 1], times[k], rate=True)
            for k in range(1, len(times))
        ]
        shifts = [slope[-1].item() for slope in slopes]
        values = [stepper.jets(None)[:, 0, 0]]  # of u, at the last few steps
        size = self.size or max(values[0].std().item(), self.scales.spread)
        states: list[Tensor] = []
        for k, slope in enumerate(slopes):
            memory, guess = -torch.from_numpy(slope[:-1]) @ torch.stack(values), None
            if states:  # the first steps may start from a jump, which extrapolation would repeat
                count = 1 if k < ORDER else min(k - 1, ORDER + 1, stepper.calm + 1)
                shares = _lagrange(times[k + 1 - count : k + 1], times[k + 1])
                guess = torch.from_numpy(shares) @ torch.stack(states[-count:])
            enough = 0.1 * self.density ** -(ORDER + 1) * max(size, values[-1].std().item())
            # Data that switch as a step ends come too late for it.
            time = times[k + 1] * (1 - 1e-14)
            state, u = stepper.step(guess, time, shifts[k : k + 200], memory, enough)
            states.append(state)
            values = [*values[1 - ORDER :], u]
        weights = torch.stack(states, 1).split(stepper.sizes)
        return _window(stepper.system, times, weights, self.schedule.earliest, self.tol)


def _lagrange(nodes: np.ndarray, t: Any, rate: bool = False) -> np.ndarray:
    """The weights [..., n] of values at `nodes` that give their polynomial or its slope at t."""
    offsets = nodes - np.asarray(t)[..., None]
    unit = abs(offsets).max(-1, keepdims=True).clip(1e-300)
    powers = (offsets / unit)[..., None, :] ** np.arange(len(nodes))[:, None]
    return np.linalg.solve(powers, np.eye(len(nodes))[int(rate)]) / unit**rate


def _window(
    system: System, times: np.ndarray, weights: Sequence[Tensor], earliest: float, tol: float
) -> Window:
    """The steps' weights as a few shapes, with amplitudes interpolated between the steps."""
    values = torch.cat(
        [
            p.patch.jets(p.interior.x, w, False)[:, 0]
            for p, w in zip(system.parts, weights, strict=True)
        ]
    )
    # The first steps' weights may be huge, and their rounding must not reach the later shapes.
    early = int((times[1:] < earliest / 2).sum())
    parts = [part for part in values.tensor_split([early], 2) if part.numel()]
    right = torch.block_diag(*(_amplitudes(part, tol) for part in parts))
    slabs, known = Slabs(torch.from_numpy(times), ORDER + 1), times[1:]
    amplitudes = right.new_empty(*slabs.nodes.shape, right.shape[1])
    for k, nodes in enumerate(slabs.nodes.numpy()):
        # The first steps are of low order, and may start from a jump: join them with lines.
        count = ORDER + 1 if k >= ORDER else 2
        first = min(max(k - count // 2, 0), len(known) - count)
        shares = _lagrange(known[first : first + count], nodes)
        amplitudes[k] = torch.from_numpy(shares) @ right[first : first + count]
    return Window(system.mosaic, tuple(w @ right for w in weights), slabs, amplitudes)


def _amplitudes(values: Tensor, tol: float) -> Tensor:
    """Orthonormal columns [m, k] that span the course of u and σ, [N, 1 + d, m], over m steps."""
    u, flux = values[:, 0], values[:, 1:].flatten(0, 1)
    values = torch.cat([part / part.norm().clamp(min=1e-300) for part in (u, flux)])
    _, sizes, right = torch.linalg.svd(values, full_matrices=False)
    return right[: min(max(int((sizes > 1e-5 * tol).sum()), 1), MOST_SHAPES)].T
