"""The times at which a linear transient on a few functions is tried, and its modes then."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from .._physics.survey import FEW_SHAPES
from .._problems.geometry.records import Array
from .._problems.geometry.rules import gauss
from .._spaces.amplitudes import Amplitudes, Modes
from .settings import SETTINGS


class Trials:
    """J trials of the change in u, each a time and the `signals` [J, r] then.

    The first signal is 1, for the loads at the start, and the others are their changes since. Data
    that move are tried as they are. A few signals may be long series, so each of those is tried as
    a step, which asks more of the functions but takes less time.

    u changes at `rates` [J]. Times from `shortest` after the start, or after a change in the data,
    must be right.
    """

    def __init__(self, amplitudes: Amplitudes, switches: Array, shortest: float) -> None:
        powers, edges, count = amplitudes.powers.copy(), amplitudes.edges, len(amplitudes)
        powers[:, 0, 1:] -= amplitudes.powers[0, 0, 1:]
        self._changes = changes = Amplitudes(edges - edges[0], powers)
        self.moving, span, self._shortest = count > FEW_SHAPES, changes.edges[-1], shortest
        times = np.geomspace(SETTINGS.first_instants * shortest, span, SETTINGS.trials[0])
        rates, needed = 2 / times, np.ones(len(times))
        if self.moving:
            later = _along(changes, switches - edges[0])
            first = [part[times < later[0].min()] for part in (times, rates, needed)]
            times, rates, needed = np.hstack([first, later])
            self.signals, self.rates = changes(times), np.maximum(rates, 2 / times)
        else:
            self.signals = np.diag(_strengths(changes)).repeat(len(times), 0)
            self.rates = np.tile(rates, count)
        late = np.gradient(np.log(times)) * (times >= min(shortest, span / 2))
        self._times, self._weights = times, late / late.sum()
        # Before `shortest` an error counts in the mean over time, and less and less on its own.
        early = (times / min(shortest * SETTINGS.onset[self.moving], span / 10)).clip(max=1)
        self._needed = needed * np.maximum(
            early**1.25, 0.2 * np.sqrt(early * min(shortest / span, 1))
        )

    def shifts(self, dear: bool, coarse: bool) -> list[float]:
        """Even in the logarithm of the rates that matter; sparser where factors are `dear`."""
        if self.moving:
            pace, ratio = SETTINGS.pace / _usual(self._changes), SETTINGS.shift_ratio[0]
            count = max(int(math.log(pace / self.rates.min(), ratio) + 0.1), 0)
            return (pace / ratio ** np.arange(count + 1.0)).tolist()
        low, high = 3 / self._times[-1], SETTINGS.highest_shift[coarse] / self._shortest
        count = 1 + math.ceil(math.log(high / low, SETTINGS.shift_ratio[dear]) - 0.5)
        return np.geomspace(low, high, max(count, 1)).tolist()

    def responses(self, rates: Array, gains: Array) -> tuple[Array, Array]:
        """The amplitudes [J, m] of modes that start from 0, and their slopes."""
        loads = self.signals @ gains
        if self.moving:
            driven = replace(self._changes, modes=Modes(rates, gains, 0 * rates))
            now = driven(self._times)[:, len(gains) :]
            return now, loads - rates * now
        times = np.tile(self._times, len(gains))[:, None]
        z = (times * rates).clip(1e-300)
        return loads * (-np.expm1(-z) / z * times), loads * np.exp(-z)

    def sizes(self, squares: Array, products: Array, means: Array, least: float) -> Array:
        """What each trial's error is measured against: the variation of u, or a step's response.

        The trials have these mean `squares`. With the initial state added to them, they have
        these `means`, and their mean squares are greater by the `products`.
        """
        count = len(self._times)
        whole, means = (squares + products)[:count], means[:count]
        overall = max(self._weights @ whole - (self._weights @ means) ** 2, least**2, 1e-300)
        steps = squares[count:].reshape(-1, count)
        sizes = np.max([whole - means**2, 1e-14 * whole, steps.sum(0)], 0).clip(overall)
        return np.tile(np.sqrt(sizes) / self._needed, 1 + len(steps))


def _usual(signals: Amplitudes) -> float:
    """The width of a slab, or the time to the next pattern if that is far less."""
    widths = np.diff(signals.edges)
    return math.exp(np.log(widths).mean()) * min(1.5 * len(widths) / len(signals), 1)


def _along(signals: Amplitudes, switches: Array) -> Array:
    """Ascending times at which to try data that move, u's rates then, and how much each counts."""
    edges, widths, usual = signals.edges, np.diff(signals.edges), _usual(signals)
    steps = np.linspace(0, len(widths), SETTINGS.trials[1] * len(signals) + 1)[1:]
    # Where the data rest, u slows down by degrees.
    waits = usual * 2.0 ** np.arange(20)
    rests = (edges[:-1, None] + waits)[waits < widths[:, None] / 4]
    times = np.r_[np.interp(steps, np.arange(len(edges)), edges), rests]
    slabs = np.searchsorted(edges[1:-1], times)
    scales = np.minimum((times - edges[slabs]).clip(usual), widths[slabs])
    # The instants after the switches count by their share of the time.
    delays = usual / 4.0 ** np.arange(1, 5)
    shares = np.sqrt(len(switches) * delays / edges[-1]).clip(max=1)
    some = switches[:: 1 + len(switches) // len(signals), None]
    after = np.reshape(np.broadcast_arrays(some + delays, 1 / delays, shares), (3, -1))
    rows = np.hstack([[times, SETTINGS.pace / scales, np.ones(len(times))], after])
    return rows[:, np.unique(rows[0].clip(max=edges[-1]), return_index=True)[1]]


def _strengths(signals: Amplitudes) -> Array:
    """The RMS of each, but no less than a part of its peak."""
    powers, widths = signals.powers, np.diff(signals.edges)
    nodes, weights = gauss(powers.shape[1])
    values = np.tensordot(np.vander(nodes, increasing=True), powers, (1, 1))
    peaks = abs(values).max(0).max(0).clip(1e-300)
    squares = widths @ np.tensordot(weights, (values / peaks) ** 2, 1) / widths.sum()
    return peaks * np.sqrt(squares).clip(1e-3)
