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

FEW_SHAPES = 8  # data with more are taken to move
SLACK = 10.0  # on what those may leave; a feature small enough to hide has far more
FAINT = 1e-2  # of what is allowed; a cross that changes a sample by less leaves it as it is


class Cross(NamedTuple):
    """The places [r] of the histories among the points, and the times [r] of the snapshots."""

    rows: Indices
    times: Array
    snapshot: Array  # the `mix` of those, at the points
    history: Array  # likewise, at the times
    complete: bool  # whether they explain every sample
    steady: bool  # whether no history varies

    def part(self, start: int, stop: int) -> Cross:
        """For a range of the points. The rows of other points are negative."""
        rows = np.where(self.rows < stop, self.rows - start, -1)
        return self._replace(rows=rows, snapshot=self.snapshot[start:stop])


def separate(
    function: Callable[[Array, Array], Array],
    x: Array,
    t: Array,
    blocks: list[tuple[Indices, Indices]],
    accuracy: float,
    least: float,
    most: int,
) -> Cross:
    """At most `most` crosses through samples. A block has them at each x[i[k]] and all t[j[k]].

    They explain `accuracy` of the variation, or of `least` if that is larger.
    """
    left = [function(x[i].repeat(j.shape[1], 0), t[j.ravel()]).reshape(j.shape) for i, j in blocks]
    count, level = sum(part.size for part in left), np.median(left[0].ravel()[:: 1 + len(x) // 257])
    size = sum(abs(part - level).sum() for part in left) / count
    allowed = max(accuracy * max(size, least), ROUNDING * max(abs(part).max() for part in left))
    left = [part / (allowed or 1.0) for part in left]
    squares = [np.einsum("ij,ij->i", part, part) for part in left]
    shapes, signals, weights = np.empty((most, len(x))), np.empty((most, len(t))), mix(most)
    snapshot, history, steady = np.zeros(len(x)), np.zeros(len(t)), True
    complete = False
    rows: list[int] = []
    columns: list[int] = []
    while (r := len(rows)) < most and not (
        complete := sum(map(np.sum, squares)) <= count * (1 if r <= FEW_SHAPES else SLACK**2)
    ):
        block = np.argmax([*map(np.max, squares)])
        worst = abs(left[block][k := squares[block].argmax()])
        column = blocks[block][1][k, worst.argmax()]
        across = function(x, np.full(len(x), t[column]))
        shape = across - signals[:r, column] @ shapes[:r]
        row = int(abs(shape).argmax())
        if abs(shape[row]) < allowed * worst.max() / 2:  # the function gave another value this time
            break
        along = function(np.repeat(x[row, None], len(t), 0), t)
        steady &= bool(np.ptp(along) <= ROUNDING * abs(along).max())
        shapes[r], signals[r] = shape / shape[row], along - shapes[:r, row] @ signals[:r]
        signal = signals[r] / allowed
        felt = abs(shapes[r]) * abs(signal).max() > FAINT
        for (i, j), part, square in zip(blocks, left, squares, strict=True):
            some = slice(None) if felt.mean() > 0.5 else np.flatnonzero(felt[i])
            part[some] -= shapes[r, i[some], None] * signal[j[some]]
            square[some] = np.einsum("ij,ij->i", part[some], part[some])
        snapshot, history = snapshot + weights[r] * across, history + weights[r] * along
        rows.append(row)
        columns.append(column)
    done = bool(complete)
    return Cross(np.array(rows, np.intp), t[columns], snapshot, history, done, steady and done)


def mix(count: int) -> Array:
    """Unlike weights, under which the features of several functions do not cancel."""
    return 1 + np.arange(count) * 0.6180339887498949 % 1
