"""Where a function jumps or kinks along lines, found by zooming in on its fourth differences."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..._problems.geometry.records import Array, Indices, Mask

# From the indices [B] of lines and places [B, n] on them to values [B, n], NaN where undefined.
Lines = Callable[[Indices, Array], Array]

POINTS = 33  # of each zoom, which then spans 6 of the 32 steps of the last one
STEPS = np.linspace(0, 1, POINTS)
KINK = 1 / 60  # a zoom leaves a fifth of a kink's difference, and 1/800 of a smooth bend's
NOISE = 1e-12  # of the values; differences below this are rounding


def strongest_break(lines: Lines, lo: Array, hi: Array) -> tuple[Array, Mask]:
    """On each line, the place between lo and hi of its strongest break, or NaN, and if it jumps.

    The places are at most 1 in size.
    """
    found, jump = np.full(len(lo), np.nan), np.zeros(len(lo), bool)
    active, peak, span = np.arange(len(lo)), np.zeros(len(lo)), hi - lo
    first = None
    while len(active):
        grid = lo[:, None] + (hi - lo)[:, None] * STEPS
        values = lines(active, grid)
        rough = np.fmax(abs(np.diff(values, 4)), 0)  # and 0 for NaN
        rows, i = np.arange(len(active)), rough.argmax(1)
        alive = rough[rows, i] > KINK * peak
        peak, size = rough[rows, i], np.fmax(abs(values), 0).max(1)
        # A steep function also has the rounding of its argument.
        slopes = np.sort(np.fmax(abs(np.diff(values)), 0), 1)[:, POINTS // 4]
        size = size + slopes * (POINTS - 1) / (hi - lo).clip(1e-300)
        first = peak if first is None else first
        done = alive & ((peak <= NOISE * size) | (hi - lo < 4e-15))
        sharp = done & (hi - lo < 1e-3 * span[active])
        found[active[sharp]] = grid[rows, i + 2][sharp]
        jump[active[sharp]] = (peak > 1e-3 * first[active])[sharp]  # a kink's has faded by now
        lo, hi = grid[rows, (i - 1).clip(0)], grid[rows, (i + 5).clip(max=POINTS - 1)]
        active, lo, hi, peak = (part[alive & ~done] for part in (active, lo, hi, peak))
    return found, jump


def breaks(profile: Callable[[Array], Array], values: Array, most: int) -> list[float] | None:
    """The s in (0, 1) at which a profile breaks; None if it may do so more than `most` times.

    `values` are the profile's at the middles of equal steps.
    """
    s, rough = (np.arange(len(values)) + 0.5) / len(values), abs(np.diff(values, 4))
    around = np.sort(np.lib.stride_tricks.sliding_window_view(np.pad(rough, 6, "reflect"), 13), 1)
    nearby = np.lib.stride_tricks.sliding_window_view(np.pad(rough, 2), 5).max(1)
    noise = 100 * NOISE * abs(values).max()
    peaks = np.flatnonzero(
        (rough >= nearby)
        & ((rough > 30 * around[:, 3] + noise) | (rough > 30 * np.median(rough) + noise))
    )
    if len(peaks) > most:
        return None
    lo, hi = s[(peaks - 1).clip(0)], s[(peaks + 5).clip(max=len(s) - 1)]
    found = strongest_break(lambda _, grid: profile(grid.ravel()).reshape(grid.shape), lo, hi)[0]
    found = np.sort(found[~np.isnan(found)])
    return found[np.diff(found, prepend=-1) > 1e-6].tolist()
