"""The functions of a space at points: their jets, integrals against them, and matrices of them.

A jet is a value followed by r derivatives: one along a given normal, or one along each axis.
Arrays at points have the points last. The work is done by csrc/solver/table.h, or by its twin.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._linalg import Pattern, extension
from .._problems.geometry.records import Array, Indices, Mask
from .._problems.geometry.rules import exponents
from .reference import SparseTable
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

    def transform(self, places: Indices, triangles: Array) -> None:
        """Take each cell's functions times the upper triangle that begins at its place, if ≥ 0."""
        self._kernel.transform(places, triangles)

    def jets(self, functions: Array) -> Array:
        """[k, 1 + r, P] for functions [k, N]."""
        if not (len(self.w) and functions.any()):
            r = self.space.dimension if self._normals is None else 1
            return np.zeros((len(functions), 1 + r, len(self.w)))
        return self._kernel.jets(functions, True)

    def values(self, functions: Array) -> Array:
        """[k, P]."""
        return self._kernel.jets(functions, False)[:, 0] if len(self.w) else functions[:, :0]

    def integrate(self, integrand: Array) -> Array:
        """∫ integrand·jet [k, N] for each function's jet. It may be [k, 1, P], for values alone."""
        if not len(self.w):
            return np.zeros((len(integrand), self.space.size))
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
        if not len(other.w):
            return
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
            return SparseTable(space, self.owners, self.firsts, self.x, self._normals, corner)
        return extension().Table(
            *(space.mesh.centres, space.mesh.frames, space.mesh.bends, space.degrees, space.sizes),
            *(space.starts, space.corner_of, exponents(d, int(space.degrees.max()))),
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
