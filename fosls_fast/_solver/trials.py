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

    def __init__(self, amplitudes: Amplitudes, shortest: float) -> None:
        powers, edges, count = amplitudes.powers.copy(), amplitudes.edges, len(amplitudes)
        powers[:, 0, 1:] -= amplitudes.powers[0, 0, 1:]
        self._changes = changes = Amplitudes(edges - edges[0], powers)
        widths, span = np.diff(edges), edges[-1] - edges[0]
        self.moving, self._range = count > FEW_SHAPES, (span, shortest)
        usual = math.exp(np.log(widths).mean())
        self._pace = SETTINGS.pace / usual
        times = np.geomspace(SETTINGS.first_instants * shortest, span, 32)
        if self.moving:
            nodes = (changes.edges[:-1, None] + np.outer(widths, gauss(3)[0])).ravel()
            times = np.r_[times[times < nodes[0]], nodes[:: 1 + len(nodes) // (4 * count)], span]
            # Where the data rest, u slows down by degrees.
            waits = usual * 2.0 ** np.arange(20)
            times = np.union1d(
                times, (changes.edges[:-1, None] + waits)[waits < widths[:, None] / 4]
            )
            slabs = np.searchsorted(changes.edges[1:-1], times)
            scales = np.minimum((times - changes.edges[slabs]).clip(usual), widths[slabs])
            self.rates = np.maximum(2 / times, SETTINGS.pace / scales)
            self.signals = changes(times)
        else:
            self.rates = np.tile(2 / times, count)
            self.signals = np.diag(_strengths(changes)).repeat(len(times), 0)
        late = np.gradient(np.log(times)) * (times >= min(shortest, span / 2))
        self._times, self._weights = times, late / late.sum()
        # Before `shortest` an error counts in the mean over time, and less and less on its own.
        early = (times / min(shortest * SETTINGS.onset[self.moving], span / 10)).clip(max=1)
        self._needed = np.maximum(early**1.25, 0.2 * np.sqrt(early * min(shortest / span, 1)))

    def shifts(self, dear: bool, coarse: bool) -> list[float]:
        """Even in the logarithm of the rates that matter; sparser where factors are `dear`."""
        low, high = 3 / self._range[0], SETTINGS.highest_shift[coarse] / self._range[1]
        if self.moving:
            ratio = SETTINGS.shift_ratio[0]
            count = math.log(self._pace / self.rates.min(), ratio) + 0.1
            return (self._pace / ratio ** np.arange(max(int(count), 0) + 1.0)).tolist()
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


def _strengths(signals: Amplitudes) -> Array:
    """The RMS of each, but no less than a part of its peak."""
    powers, widths = signals.powers, np.diff(signals.edges)
    nodes, weights = gauss(powers.shape[1])
    values = np.tensordot(np.vander(nodes, increasing=True), powers, (1, 1))
    peaks = abs(values).max(0).max(0).clip(1e-300)
    squares = widths @ np.tensordot(weights, (values / peaks) ** 2, 1) / widths.sum()
    return peaks * np.sqrt(squares).clip(1e-3)
