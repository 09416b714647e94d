"""Multifrontal Cholesky factorisation, on the dense panels that a `Pattern` lays out.

Arrays are in row order and hold lower triangles, which LAPACK sees as upper ones in column order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from .pattern import Indices, Pattern
from .threads import threads_for

Array = NDArray[np.float64]
SMALL = 96  # rows of an update, up to which one indexed addition beats one for each run of columns


class Cholesky:
    """The factor of a symmetric positive definite `matrix`, which it overwrites.

    `watch` is called between supernodes, and may raise. A matrix that is not definite raises
    `numpy.linalg.LinAlgError`.
    """

    def __init__(self, pattern: Pattern, matrix: Array, watch: Callable[[], None]) -> None:
        from scipy.linalg.blas import dsyrk, dtrsm
        from scipy.linalg.lapack import dpotrf

        self.permutation = pattern.permutation
        self.panels: list[tuple[slice, Indices, Array, Array]] = []
        updates: dict[int, list[tuple[Indices, Array]]] = defaultdict(list)
        columns = (
            pattern.starts,
            pattern.row_starts,
            pattern.heights,
            pattern.pivots,
            pattern.parents,
        )
        fronts = zip(*(column.tolist() for column in columns), strict=False)
        with threads_for(pattern.flops):
            for node, (start, row, height, pivots, parent) in enumerate(fronts):
                watch()
                panel = matrix[start : start + height * pivots].reshape(height, pivots)
                update = np.zeros((height - pivots, height - pivots))
                for places, child in updates.pop(node, ()):
                    _extend_add(panel, update, places, child)
                diagonal, below = panel[:pivots].T, panel[pivots:]
                if dpotrf(diagonal, overwrite_a=True, clean=False)[1]:
                    raise np.linalg.LinAlgError("the matrix is not positive definite")
                rest = slice(row + pivots, row + height)
                if height > pivots:
                    dtrsm(1.0, diagonal, below.T, trans_a=True, overwrite_b=True)
                    dsyrk(-1.0, below.T, 1.0, update.T, trans=True, overwrite_c=True)
                    updates[parent].append((pattern.relative[rest], update))
                own = slice(pattern.rows[row], pattern.rows[row] + pivots)
                self.panels.append((own, pattern.rows[rest], diagonal, below))

    def solve(self, loads: Array) -> Array:
        """The solutions [k, N] for loads [k, N]."""
        from scipy.linalg.blas import dtrsm

        x = np.ascontiguousarray(loads.T[self.permutation])
        for own, rest, diagonal, below in self.panels:
            part = x[own]
            dtrsm(1.0, diagonal, part.T, 1, 0, 0, 0, 1)  # from the right, in place
            x[rest] -= below @ part
        for own, rest, diagonal, below in reversed(self.panels):
            part = x[own]
            part -= below.T @ x[rest]
            dtrsm(1.0, diagonal, part.T, 1, 0, 1, 0, 1)  # the same, transposed
        solutions = np.empty(loads.shape)
        solutions[:, self.permutation] = x.T
        return solutions


def triangle(matrix: Array) -> Array:
    """R with RᵀR = matrixᵀ·matrix, by a QR factorisation, which does not square the condition."""
    return np.asarray(np.linalg.qr(matrix, "r"))


def _extend_add(panel: Array, update: Array, places: Indices, child: Array) -> None:
    """Add a child's update at these places of a front, whose first columns are the panel's."""
    pivots = panel.shape[1]
    split, later = int(np.searchsorted(places, pivots)), places - pivots
    if len(places) <= SMALL:
        panel[places[:, None], places[:split]] += child[:, :split]
        update[later[split:, None], later[split:]] += child[split:, split:]
        return
    ends = sorted({0, split, len(places), *(1 + np.flatnonzero(np.diff(places) > 1)).tolist()})
    for i, j in zip(ends, ends[1:], strict=False):
        target, at = (panel, places) if i < split else (update, later)
        target[at[i:], at[i] : at[i] + j - i] += child[i:, i:j]
