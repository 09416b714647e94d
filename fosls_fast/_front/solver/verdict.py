"""Turns the evidence of all stages into error estimates in the measure that `tol` means."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .schedule import earliest_time
from .stage import Stage

TINY = 1e-300
SAFETY = 2.5  # on the error that the twins imply, which is about unbiased
FLOOR = 0.3  # of the error that the residual makes within its own cell


class Share(NamedTuple):
    """One stage's part of the relative errors, and the weight [m] of each of its snapshots."""

    error: float
    flux_error: float
    residual: float
    attention: Tensor
    slack: float  # how far below the residual the rows leave the flux undetermined


class Verdict:
    """The estimates for a whole problem. `early` is the error before the first stage's times."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        attempts, scales = [stage.attempt for stage in stages], stages[0].scales
        even, log, early = (
            torch.cat([getattr(a, name) for a in attempts]) for name in ("even", "log", "early")
        )
        mean, variance, flux, gap = (
            torch.cat([getattr(a.check, name) for a in attempts])
            for name in ("mean", "variance", "flux", "gap")
        )
        level = math.sqrt(log @ ((mean + scales.offset) ** 2 + variance))
        noise = 1e-14 * level + 1e-11 * math.sqrt(log @ mean**2)
        sizes = [math.sqrt(w @ (variance + (mean - w @ mean / w.sum()) ** 2)) for w in (even, log)]
        self.constant = max(sizes) <= noise  # then the error is measured against the constant
        sizes = [max(level, 1e-100) if self.constant else max(size, noise) for size in sizes]
        self.size = min(sizes)
        attention = torch.maximum(even / sizes[0] ** 2, log / sizes[1] ** 2)
        usual = gap[: len(attempts[0].even)][~attempts[0].early].max()
        self.early = 2 * math.sqrt(attention * early @ (gap - 9 * usual).clamp(min=0))
        # A flux that vanishes is measured against a small part of what u could drive.
        counted = [_flux_weights(stage) for stage in stages]
        flux_size = math.sqrt(torch.cat(counted) @ flux)
        flux_size = max(flux_size, 1e-4 * scales.weakest * self.size / scales.length)
        late = (attention * ~early).split([len(a.even) for a in attempts])
        self.shares = [
            _share(stage, stage.attend(weights), flux_weights / flux_size**2)
            for stage, weights, flux_weights in zip(stages, late, counted, strict=True)
        ]
        self.rounding = 2e-16 * level / self.size
        self.error = math.hypot(self.early, self.rounding, *(share.error for share in self.shares))
        self.flux_error = math.hypot(*(share.flux_error for share in self.shares))
        lost, moved = (
            torch.cat([getattr(a.check.residual, name) for a in attempts]).abs() @ even.mul(~early)
            for name in ("imbalance", "moved")
        )
        volume = stages[0].problem.layout.volume
        self.imbalance = lost.item() / max(moved.item(), flux_size * volume / scales.length)


def _flux_weights(stage: Stage) -> Tensor:
    """The flux counts in the logarithmic measure, but not in the flash of conduction along a field.

    Then it is k times the slope of the initial data along the field, which rounding decides.
    """
    attempt, scales, duration = stage.attempt, stage.scales, stage.problem.duration
    if duration is None or attempt.solution.times is None:
        return attempt.log
    start = earliest_time(duration, scales, slower=scales.anisotropy)
    times = attempt.solution.times
    return attempt.log * pad(times >= start, (0, len(attempt.log) - len(times)))


def _share(stage: Stage, attention: Tensor, flux_attention: Tensor) -> Share:
    attempt, scales = stage.attempt, stage.scales
    check, operator = attempt.check, attempt.solution.system.operator
    by_cell = check.residual.squares @ attention
    residual = math.sqrt(by_cell.sum())
    # Errors fall from twin to solution at least as the residual does, by this ratio; so the
    # solution's error is that part of the gap between them, summed as a geometric series.
    before = check.twin_residual @ attention @ check.fineness
    ratio = min(math.sqrt(by_cell @ check.fineness / (before + TINY)), 0.75)
    factor = max(SAFETY * ratio / (1 - ratio), stage.least_factor)
    gap = math.sqrt(check.gap @ attention)
    # Twins agree on what the rows cannot see, so the residual and its gain set a floor.
    floor = FLOOR * check.gain * math.sqrt(by_cell @ check.fineness**2)
    if stage.ill_scaled:  # what the rows barely see does not improve as the residual does
        factor, floor = max(factor, 1.0), max(floor, 0.1 * check.gain * residual)
    if stage.problem.dimension == 1 and attempt.solution.times is None:
        # On a line the error has so few modes that both twins may well hit on the same one.
        floor = max(floor, 0.1 * check.gain * residual)
    # A source that the points sum wrongly sets one too, as a twin may by luck not show it.
    floor = max(floor, check.gain * math.sqrt(check.residual.leak**2 @ attention))
    error = max(min(factor * gap, gap + check.gain * residual), floor)
    error = max(error, stage.drift(attempt) * math.sqrt(attention.sum()))

    # Parallel fluxes that the rows barely hold need not improve as the residual does.
    flux_gap = math.sqrt(check.flux_gap @ flux_attention)
    flux_error, slack = min(max(factor, stage.loosely_held), 3) * flux_gap, 1.0
    if stage.loosely_held and not operator.penalty:
        slack = scales.anisotropy ** (1 - operator.exponent)
        loose = math.sqrt(check.residual.squares.sum(0) @ flux_attention) / scales.length
        flux_error = max(flux_error, min(0.02 * scales.anisotropy * scales.weakest * loose, 1.0))
    return Share(error, flux_error, residual, attention, slack)
