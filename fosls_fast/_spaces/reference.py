"""The reference implementation of csrc/solver/table.h, which stands in where that is not built.

`Table` describes the operations.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._problems.geometry.records import Array, Indices
from .._problems.geometry.rules import exponents, legendre, ragged
from .space import SLOTS, Space


class SparseTable:
    """A sparse matrix [P, N] for each component of the jets. Rows of points begin at `firsts`."""

    def __init__(
        self,
        space: Space,
        owners: Indices,
        firsts: Indices,
        x: Array,
        normals: Array | None,
        corner: Array,
    ) -> None:
        from scipy.sparse import csr_array

        self.space, self.owners, self.firsts = space, owners, firsts
        d, degree, cells = space.dimension, int(space.degrees.max()), owners.repeat(np.diff(firsts))
        point, place = ragged(space.sizes[cells])
        skipped, frames = SLOTS * (space.corner_of[cells] >= 0)[point], space.mesh.frames[cells]
        y, bends = x - space.mesh.centres[cells], space.mesh.bends[cells]
        local = np.einsum("pab,pb->ap", frames, y)
        local[0] += bends * (y * y).sum(1)
        frames[:, 0] += 2 * bends[:, None] * y
        n, values = np.arange(degree + 1), legendre(local, degree)
        # The slope of a Legendre polynomial is a sum of those an odd number of degrees lower.
        lower = np.tril(np.outer(2 * n + 1, 2 * n + 1) ** 0.5 * ((n[:, None] - n) % 2))
        at = exponents(d, degree)[(place - skipped).clip(0)].T, np.arange(d)[:, None], point
        factors, slopes = values[at], np.tensordot(lower, values, 1)[at]
        slopes *= [np.delete(factors, k, 0).prod(0) for k in range(d)]
        jets = np.vstack([factors.prod(0), np.einsum("eab,ae->be", frames[point], slopes)])
        jets[:, (place > 0) & (place <= skipped)] = corner.transpose(1, 2, 0).reshape(1 + d, -1)
        if normals is not None:
            jets = np.stack([jets[0], (jets[1:] * normals[:, point]).sum(0)])
        places = point, space.starts[cells[point]] + place
        self.parts = [csr_array((part, places), (len(x), space.size)) for part in jets]

    def transform(self, places: Indices, triangles: Array) -> None:
        from scipy.sparse import block_diag, eye_array

        pairs = zip(places, self.space.sizes, strict=True)
        whole = block_diag(
            [eye_array(n) if k < 0 else triangles[k:][: n * n].reshape(n, n) for k, n in pairs]
        )
        self.parts = [(part @ whole).tocsr() for part in self.parts]

    def jets(self, functions: Array, derivatives: bool) -> Array:
        return np.stack([(p @ functions.T).T for p in self.parts[: None if derivatives else 1]], 1)

    def integrate(self, integrand: Array, w: Array) -> Array:
        pairs = zip((integrand * w).swapaxes(0, 1), self.parts, strict=False)
        return np.sum([(part.T @ own.T).T for own, part in pairs], 0)

    def mix(self, cell: int, rows: Sequence[int], weights: Array) -> Array:
        at = [point for row in rows for point in range(*self.firsts[row : row + 2])]
        own = slice(self.space.starts[cell], self.space.starts[cell] + self.space.sizes[cell])
        pairs = zip(weights, self.parts, strict=False)
        return np.sum([part[at][:, own].toarray().T * w[at] for w, part in pairs], 0)

    def add_products(self, other: SparseTable, matrix: Array, places: Indices, *terms: Any) -> None:
        (value, left, right, tensor), r, count = terms, len(self.parts) - 1, other.firsts[-1]
        weights = np.zeros((1 + r, 1 + r, count))
        if tensor is not None:
            scalar = len(tensor) == 1
            weights[1:, 1:] = np.eye(r)[..., None] * tensor if scalar else tensor.reshape(r, r, -1)
        for term, at in (value, np.s_[0, 0]), (left, np.s_[1:, 0]), (right, np.s_[0, 1:]):
            weights[at] = 0.0 if term is None else term
        weights *= (places >= 0).repeat(np.diff(other.firsts))
        if not weights.any():
            return
        total: Any = sum(
            self.parts[i][:count].T @ (other.parts[j] * weights[i, j, :, None])
            for i, j in np.argwhere(weights.any(2))
        )
        total, sizes = (total if self is other else total + total.T).tocsr(), self.space.sizes
        spans = [slice(start, start + n) for start, n in zip(self.space.starts, sizes, strict=True)]
        for place, row in zip(*np.unique(places, return_index=True), strict=True):
            if place >= 0:
                j, i = sorted([self.owners[row], other.owners[row]])
                block = total[spans[i], spans[j]].toarray().ravel()
                matrix[place : place + len(block)] += block
