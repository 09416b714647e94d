"""Parts a function of space and time into a few snapshots and a few histories.

This is adaptive cross approximation (Bebendorf, Numer. Math. 86, 2000). Each step takes the sample
at which most is still unexplained, and adds the snapshot and the history through it. When nothing
is left, the snapshots show every feature that the function has in space, and the histories every
one that it has in time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._problems.geometry.records import Array, Indices
from .subdivision import ROUNDING


class Cross(NamedTuple):
    """The points [r, d] of the histories and the times [r] of the snapshots."""

    points: Array
    times: Array
    complete: bool  # whether they explain every sample
    steady: bool  # whether no history varies


def separate(
    function: Callable[[Array, Array], Array],
    x: Array,
    t: Array,
    pairs: tuple[Indices, Indices],
    accuracy: float,
    least: float,
    most: int,
) -> Cross:
    """At most `most` crosses through the samples at the points x[i] and times t[j] of `pairs`.

    They explain `accuracy` of the variation, or of `least` if that is larger.
    """
    i, j = pairs
    left = function(x[i], t[j])
    level = np.median(left[:: 1 + len(left) // 4096])
    allowed = max(accuracy * max(abs(left - level).mean(), least), ROUNDING * abs(left).max())
    shapes, signals = np.empty((0, len(x))), np.empty((0, len(t)))
    rows: list[int] = []
    columns: list[int] = []
    steady = True
    while not (complete := left @ left <= allowed**2 * len(left)) and len(rows) < most:
        column = j[abs(left).argmax()]
        shape = function(x, np.full(len(x), t[column])) - signals[:, column] @ shapes
        row = int(abs(shape).argmax())
        if abs(shape[row]) < abs(left).max() / 2:  # the function gave another value this time
            break
        history = function(np.repeat(x[row, None], len(t), 0), t)
        steady &= bool(np.ptp(history) <= ROUNDING * abs(history).max())
        signal = history - shapes[:, row] @ signals
        shapes, signals = np.vstack([shapes, shape / shape[row]]), np.vstack([signals, signal])
        left = left - shapes[-1, i] * signal[j]
        rows.append(row)
        columns.append(column)
    return Cross(x[rows], t[columns], bool(complete), steady and bool(complete))
