"""Functions of time: piecewise polynomials, and the decaying modes that they drive."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._problems.geometry.records import Array

SERIES, SERIES_TERMS = 2.0, 20  # below this z the recurrence for ψ loses digits
BLOCK = 1 << 15  # numbers worked on at once


@dataclass(frozen=True, eq=False)
class Modes:
    """Amplitudes a with a' = signals @ gains - rates·a, and a = initial at first."""

    rates: Array  # [m]
    gains: Array  # [r, m]
    initial: Array  # [m]


@dataclass(frozen=True, eq=False)
class Amplitudes:
    """r signals, and then any modes. The modes are exact, so a switch needs no small steps.

    On slab i, signal j is Σ_n powers[i, n, j] sⁿ, where s runs from 0 to 1 between the `edges`.
    """

    edges: Array  # [K + 1]
    powers: Array  # [K, order, r]
    modes: Modes | None = None

    def __len__(self) -> int:
        return self.powers.shape[2] + (0 if self.modes is None else len(self.modes.rates))

    def __call__(self, t: Array) -> Array:
        """[len(t), len(self)]. At an edge, the slab before it counts."""
        values, r = np.empty((len(t), len(self))), self.powers.shape[2]
        for some in self._blocks(len(t)):
            slab = np.searchsorted(self.edges[1:-1], t[some])
            elapsed = (t[some] - self.edges[slab]).clip(0)
            s = elapsed / self._widths[slab]
            terms = self.powers[slab] * (s[:, None] ** np.arange(self.powers.shape[1]))[..., None]
            values[some, :r] = terms.sum(1)
            if self.modes is not None:
                decay, driven = _response(self.modes, terms, elapsed)
                values[some, r:] = decay * self._states[slab] + driven
        return values

    @cached_property
    def _widths(self) -> Array:
        return np.diff(self.edges)

    @cached_property
    def _states(self) -> Array:
        """The modes [K, m] as each slab begins."""
        assert self.modes is not None
        states = np.empty((len(self.powers), len(self.modes.rates)))
        state = self.modes.initial
        for some in self._blocks(len(states)):
            decays, driven = _response(self.modes, self.powers[some], self._widths[some])
            driven[0] += decays[0] * state
            _recur(decays, driven)
            states[some], state = np.vstack([state, driven[:-1]]), driven[-1]
        return states

    def _blocks(self, count: int) -> list[slice]:
        step = 1 + BLOCK // len(self)
        return [slice(start, start + step) for start in range(0, count, step)]


def _recur(decays: Array, values: Array) -> None:
    """values[i] += decays[i] values[i - 1], in turn and in place, by cyclic reduction."""
    if len(values) > 1:
        values[1::2] += decays[1::2] * values[:-1:2]
        _recur(decays[1::2] * decays[:-1:2], values[1::2])
        values[2::2] += decays[2::2] * values[1:-1:2]


def _response(modes: Modes, terms: Array, elapsed: Array) -> tuple[Array, Array]:
    """What is left of each mode after `elapsed` [T], and what the signals Σ terms [T, n, r] sⁿ add.

    That is elapsed · Σ termsₙ ψₙ(z), with z = rate · elapsed and ψₙ = ∫₀¹ e^(-z(1 - s)) sⁿ ds,
    for which z ψₙ = 1 - n ψₙ₋₁.
    """
    elapsed, which = np.unique(elapsed, return_inverse=True)  # a series has even steps
    z, order = elapsed[:, None] * modes.rates, terms.shape[1]
    safe = z.clip(1e-300)
    psi = np.empty((order, *z.shape))
    psi[0] = -np.expm1(-safe) / safe
    if order > 1:
        safe, small = z.clip(SERIES), z < SERIES
        for n in range(1, order):
            psi[n] = (1 - n * psi[n - 1]) / safe
        near, last = z[small], np.zeros(1)
        for n in range(SERIES_TERMS, -1, -1):
            last = math.factorial(order - 1) / math.factorial(n + order) - near * last
        for n in range(order - 1, 0, -1):
            psi[n][small], last = last, (1 - near * last) / n
    psi *= elapsed[:, None]
    driven = psi[0][which] * np.dot(terms[:, 0], modes.gains)
    for n in range(1, order):
        driven += psi[n][which] * np.dot(terms[:, n], modes.gains)
    return np.exp(-z)[which], driven
