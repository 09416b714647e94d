"""The functions of a space at points: their jets, integrals against them, and matrices of them.

A jet is a value followed by r derivatives: one along a given normal, or one along each axis.
Arrays at points have the points last. The work is done by csrc/solver/table.h, or by `_Sparse`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._linalg import Pattern, extension
from .._problems.geometry.records import Array, Indices, Mask
from .._problems.geometry.rules import exponents, legendre, ragged
from .space import SLOTS, Space

BLOCK = 1 << 20  # numbers that are evaluated at once


class Points(NamedTuple):
    """Points x [P, d] with weights w [P], in rows of `counts` that each lie in or on one cell.

    Where `depth` is negative, e^depth · offsets gives a point more exactly, from its cell's corner.
    """

    cells: Indices
    counts: Indices
    x: Array
    w: Array
    offsets: Array | None = None
    depth: Array | None = None


class Table:
    """The functions of a space at `points`, with derivatives along `normals` [d, P] if given."""

    def __init__(self, space: Space, points: Points, normals: Array | None = None) -> None:
        self.space, self.points, self.x, self.w = space, points, points.x, points.w
        self.owners = points.cells  # of the rows
        self.cells = points.cells.repeat(points.counts)  # of the points
        self.firsts = np.concatenate([[0], points.counts.cumsum()])
        self._normals = normals

    def transform(self, which: Indices, triangles: Array) -> None:
        """Take the functions of each cell with which ≥ 0 times the upper triangles[which]."""
        self._kernel.transform(which, triangles)

    def jets(self, functions: Array) -> Array:
        """[k, 1 + r, P] for functions [k, N]."""
        if not functions.any():
            r = self.space.dimension if self._normals is None else 1
            return np.zeros((len(functions), 1 + r, len(self.w)))
        return self._kernel.jets(functions, True)

    def values(self, functions: Array) -> Array:
        """[k, P]."""
        return self._kernel.jets(functions, False)[:, 0]

    def integrate(self, integrand: Array) -> Array:
        """∫ integrand·jet [k, N] for each function's jet. It may be [k, 1, P], for values alone."""
        return self._kernel.integrate(integrand, self.w)

    def sums(self, density: Array) -> Array:
        """∫ density over each cell's points."""
        return np.bincount(self.cells, self.w * density, len(self.space.sizes)).astype(float)

    def mix(self, cell: int, rows: Sequence[int], weights: Array) -> Array:
        """weights·jet [n, Q] for a cell's functions on some of its rows; weights are [1 + r, P]."""
        return self._kernel.mix(cell, rows, weights)

    def add_products(
        self,
        other: Table,
        pattern: Pattern,
        matrix: Array,
        value: Array | None = None,
        left: Array | None = None,
        right: Array | None = None,
        tensor: Array | None = None,
        rows: Mask | None = None,
    ) -> None:
        """Add ∫ value·uv + (left·∇u) v + u (right·∇v) + ∇u·tensor ∇v to a symmetric matrix.

        u is of this table and v of the `other`, whose rows match its first ones. `right` needs a
        `value`, `tensor` is [r², P] or a scalar [1, P], and `rows` chooses some of them.
        """
        places = pattern.place(self.owners[: len(other.owners)], other.owners)
        terms = [None if term is None else term * other.w for term in (value, left, right, tensor)]
        places = places if rows is None else np.where(rows, places, -1)
        self._kernel.add_products(other._kernel, matrix, places, *terms)

    @functools.cached_property
    def _kernel(self) -> Any:
        space, points, d = self.space, self.points, self.space.dimension
        corner = np.empty((SLOTS, 1 + d, 0))
        if space.corners is not None:
            some = np.flatnonzero(space.corner_of[self.cells] >= 0)
            which = space.corner_of[self.cells[some]]
            offsets, depth = points.x[some] - space.corners.points[which], np.zeros(len(some))
            if points.depth is not None and points.offsets is not None:
                depth = points.depth[some]
                offsets = np.where(depth[:, None] < 0, points.offsets[some], offsets)
            corner = space.corners.tabulate(which, offsets, depth)
        if extension() is None:
            return _Sparse(self, corner)
        return extension().Table(
            *(space.mesh.centres, space.mesh.frames, space.degrees, space.sizes, space.starts),
            *(space.corner_of, exponents(d, int(space.degrees.max()))),
            *(self.owners, self.firsts, self.x, self._normals, corner),
        )


def tables_at(space: Space, x: Array, columns: int) -> Iterator[tuple[Indices, Table]]:
    """Tables for any points of the domain, each with its points' indices.

    They are small enough to evaluate this many `columns` of numbers at once.
    """
    cells = space.mesh.locate(x)
    order, step = np.argsort(cells, kind="stable"), 1 + BLOCK // (8 + columns)
    for some in (order[start : start + step] for start in range(0, len(x), step)):
        owners, counts = np.unique(cells[some], return_counts=True)
        yield some, Table(space, Points(owners, counts, x[some], np.ones(len(some))))


def evaluate(space: Space, functions: Array, x: Array) -> Array:
    """The values [len(x), k] of functions [k, N] at points of the domain."""
    values = np.empty((len(x), len(functions)))
    for some, table in tables_at(space, x, len(functions)):
        values[some] = table.values(functions).T
    return values


class _Sparse:
    """The twin of the compiled table: a sparse matrix [P, N] for each component of the jets."""

    def __init__(self, table: Table, corner: Array) -> None:
        from scipy.sparse import csr_array

        space, d = table.space, table.space.dimension
        self.table, degree = table, int(space.degrees.max())
        point, place = ragged(space.sizes[table.cells])
        skipped = SLOTS * (space.corner_of[table.cells] >= 0)[point]
        powers, frames = exponents(d, degree)[(place - skipped).clip(0)], space.mesh.frames
        local = np.einsum(
            "pab,pb->ap", frames[table.cells], table.x - space.mesh.centres[table.cells]
        )
        n, values = np.arange(degree + 1), legendre(local, degree)
        # The slope of a Legendre polynomial is a sum of those an odd number of degrees lower.
        lower = np.tril(np.outer(2 * n + 1, 2 * n + 1) ** 0.5 * ((n[:, None] - n) % 2))
        at = powers.T, np.arange(d)[:, None], point
        factors, slopes = values[at], np.tensordot(lower, values, 1)[at]
        slopes *= [np.delete(factors, k, 0).prod(0) for k in range(d)]
        gradients = np.einsum("eab,ae->be", frames[table.cells[point]], slopes)
        jets = np.vstack([factors.prod(0), gradients])
        jets[:, (place > 0) & (place <= skipped)] = corner.transpose(1, 2, 0).reshape(1 + d, -1)
        if table._normals is not None:
            jets = np.stack([jets[0], (jets[1:] * table._normals[:, point]).sum(0)])
        places = point, space.starts[table.cells[point]] + place
        self.parts = [csr_array((part, places), (len(table.w), space.size)) for part in jets]

    def transform(self, which: Indices, triangles: Array) -> None:
        from scipy.sparse import block_diag, eye_array

        sizes = self.table.space.sizes
        pairs = zip(which, sizes, strict=True)
        whole = block_diag([eye_array(n) if k < 0 else triangles[k, :n, :n] for k, n in pairs])
        self.parts = [(part @ whole).tocsr() for part in self.parts]

    def jets(self, functions: Array, derivatives: bool) -> Array:
        return np.stack([(p @ functions.T).T for p in self.parts[: None if derivatives else 1]], 1)

    def integrate(self, integrand: Array, w: Array) -> Array:
        pairs = zip((integrand * w).swapaxes(0, 1), self.parts, strict=False)
        return np.sum([(part.T @ own.T).T for own, part in pairs], 0)

    def mix(self, cell: int, rows: Sequence[int], weights: Array) -> Array:
        table, space = self.table, self.table.space
        at = [q for row in rows for q in range(*table.firsts[row : row + 2])]
        own = slice(space.starts[cell], space.starts[cell] + space.sizes[cell])
        pairs = zip(weights, self.parts, strict=False)
        return np.sum([part[at][:, own].toarray().T * w[at] for w, part in pairs], 0)

    def add_products(self, other: _Sparse, matrix: Array, places: Indices, *terms: Any) -> None:
        (value, left, right, tensor), r, table = terms, len(self.parts) - 1, other.table
        weights = np.zeros((1 + r, 1 + r, len(table.w)))
        if tensor is not None:
            scalar = len(tensor) == 1
            weights[1:, 1:] = np.eye(r)[..., None] * tensor if scalar else tensor.reshape(r, r, -1)
        for term, at in (value, np.s_[0, 0]), (left, np.s_[1:, 0]), (right, np.s_[0, 1:]):
            weights[at] = 0.0 if term is None else term
        weights *= (places >= 0).repeat(table.points.counts)
        total = sum(
            self.parts[i][: len(table.w)].T @ (other.parts[j] * weights[i, j, :, None])
            for i, j in np.argwhere(weights.any(2))
        )
        if not weights.any():
            return
        found = (total if self is other else total + total.T).tocoo()  # type: ignore[union-attr]
        space, owners = table.space, self.table.owners[: len(table.owners)]
        cell, count = np.arange(len(space.sizes)).repeat(space.sizes), len(space.sizes)
        keys = (np.maximum(owners, table.owners) * count + np.minimum(owners, table.owners))[
            places >= 0
        ]
        kept = cell[found.row] >= cell[found.col]
        i, j = found.row[kept], found.col[kept]
        order = np.argsort(keys)
        start = places[places >= 0][
            order[np.searchsorted(keys, cell[i] * count + cell[j], sorter=order)]
        ]
        i, j, width = i - space.starts[cell[i]], j - space.starts[cell[j]], space.sizes[cell[j]]
        matrix[start + i * width + j] += found.data[kept]
