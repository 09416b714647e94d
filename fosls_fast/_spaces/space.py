"""Discontinuous polynomials on a mesh, with corner functions on the cells at singular corners."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .._problems.geometry.records import Array, Indices
from .._problems.geometry.rules import chunks, exponents, legendre
from .mesh import Mesh

TERMS = 5  # complex functions at a corner, each of which gives a real and an imaginary part
SLOTS = 2 * TERMS
DEEPEST = -200.0  # of log r; points nearer to a corner stand in at this radius, to stay in range
BLOCK = 1 << 20  # numbers that are tabulated at once


@dataclass(frozen=True, eq=False)
class CornerFunctions:
    """Exact local solutions on E cells: at a corner of the plane, or round a circle or sphere.

    In the plane they are z^a, or z^a log z, with z = g·(x - point); round a circle a ≤ 0. In space
    they are the multipoles of y = g @ (x - point), and `terms` are zero.
    """

    cells: Indices  # [E]
    points: Array  # [E, d]
    g: Array  # [E, d, d]; in the plane, its real and imaginary parts
    terms: Array  # [E, TERMS, 3]: the real and imaginary parts of a, and 1 for a logarithm

    def tabulate(self, which: Indices, offsets: Array, depth: Array, gradient: bool) -> Array:
        """[K, SLOTS, 1 or 1 + d, Q] at the points e^depth · offsets [K, Q, d] from the corners.

        Below `DEEPEST`, gradients are scaled as if the point lay there; so are its weights.
        """
        if offsets.shape[2] == 3:
            return _multipoles(self.g[which], offsets, gradient)
        g, terms = self.g[which, 0] + 1j * self.g[which, 1], self.terms[which, :, :, None]
        z = (offsets * g[:, None]).sum(2)[:, None]
        at_corner = z == 0  # there each function vanishes, and is taken to add no flux
        log_z = np.log(np.where(at_corner, 1, z))
        a, logs, log = terms[:, :, 0] + 1j * terms[:, :, 1], terms[:, :, 2], log_z + depth[:, None]
        power, factor = np.exp(a * log) * ~at_corner, logs * log + (1 - logs)
        jets = [power * factor]
        if gradient:
            slope = power * (a * factor + logs) * np.exp(-log_z - depth.clip(DEEPEST)[:, None])
            jets += [slope * g[:, k, None, None] for k in range(2)]
        stacked = np.stack(jets, 2)
        return np.concatenate([stacked.real, stacked.imag], 1)


@dataclass(frozen=True, eq=False)
class Space:
    """On each cell: the constant, any corner functions, and Legendre polynomials by total degree.

    A function is its coefficients [N] of all those, cell by cell.
    """

    mesh: Mesh
    degrees: Indices  # [C]
    corners: CornerFunctions | None = None

    @property
    def dimension(self) -> int:
        return self.mesh.centres.shape[1]

    @cached_property
    def corner_of(self) -> Indices:
        """Each cell's row in `corners`, or -1."""
        rows = np.full(len(self.mesh), -1)
        if self.corners is not None:
            rows[self.corners.cells] = np.arange(len(self.corners.cells))
        return rows

    @cached_property
    def sizes(self) -> Indices:
        d = self.dimension
        counts = np.array([math.comb(p + d, d) for p in range(self.degrees.max() + 1)])
        return counts[self.degrees] + SLOTS * (self.corner_of >= 0)

    @cached_property
    def starts(self) -> Indices:
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def size(self) -> int:
        return int(self.sizes.sum())

    def with_degrees(self, degrees: Indices) -> Space:
        return replace(self, degrees=degrees)

    def places(self, cells: Indices, degree: int, enriched: bool) -> Indices:
        """[K, n]: where the functions of `tabulate` stand among each cell's own, or -1."""
        n = math.comb(degree + self.dimension, degree) + SLOTS * enriched
        places = np.tile(np.arange(n), (len(cells), 1))
        if enriched:
            plain = self.corner_of[cells] < 0
            places[plain, 1 : 1 + SLOTS] = -1
            places[plain, 1 + SLOTS :] -= SLOTS
        places[places >= self.sizes[cells, None]] = -1
        return places

    def unknowns(self, cells: Indices, places: Indices) -> Indices:
        """The same within all the coefficients, where one past the last stands for none."""
        return np.where(places < 0, self.size, self.starts[cells, None] + places)

    def tabulate(
        self,
        cells: Indices,
        x: Array,
        degree: int,
        enriched: bool,
        gradient: bool,
        polar: tuple[Array, Array] | None = None,
    ) -> Array:
        """Values and, if asked, gradients [K, n, 1 or 1 + d, Q] at points x [K, Q, d] of cells.

        `polar` gives the same points as offsets and depths from the cells' corners, more exactly.
        """
        frames = self.mesh.frames[cells]
        local = frames @ (x - self.mesh.centres[cells, None]).swapaxes(1, 2)
        jets = polynomials(local.swapaxes(0, 1), degree, frames if gradient else None)
        if not enriched:
            return jets
        assert self.corners is not None
        jets = np.insert(jets, [1] * SLOTS, 0.0, 1)
        rows = np.flatnonzero(self.corner_of[cells] >= 0)
        which = self.corner_of[cells[rows]]
        offsets, depth = x[rows] - self.corners.points[which, None], np.zeros(x[rows].shape[:2])
        if polar is not None:
            depth = polar[1][rows]
            offsets = np.where(depth[..., None] < 0, polar[0][rows], offsets)
        jets[rows, 1 : 1 + SLOTS] = self.corners.tabulate(which, offsets, depth, gradient)
        return jets

    def groups(
        self, x: Array, gradient: bool, columns: int = 1
    ) -> Iterator[tuple[Indices, Indices, Indices, Array]]:
        """For any points of the domain: cells [K], points [K, Q], unknowns [K, n] and their table.

        A point may come more than once. `columns` is how many functions are to be evaluated.
        """
        cell = self.mesh.locate(x)
        size = int(np.clip(len(x) / (int(np.count_nonzero(np.bincount(cell))) or 1) / 2, 1, 128))
        owners, index, _ = chunks(cell, size)
        kinds = 2 * self.degrees[owners] + (self.corner_of[owners] >= 0)
        for kind in np.unique(kinds).tolist():
            (degree, enriched), rows = divmod(kind, 2), np.flatnonzero(kinds == kind)
            n = int(self.sizes[owners[rows[0]]])
            each = (n + columns) * (1 + self.dimension * gradient) * size + n * columns
            for some in np.array_split(rows, min(1 + len(rows) * each * 4 // BLOCK, len(rows))):
                cells, points = owners[some], index[some]
                table = self.tabulate(cells, x[points], degree, bool(enriched), gradient)
                yield cells, points, self.starts[cells, None] + np.arange(n), table

    def evaluate(self, functions: Array, x: Array) -> Array:
        """The values [len(x), k] of functions [k, N] at points of the domain."""
        values = np.empty((len(x), len(functions)))
        for _, points, unknowns, table in self.groups(x, False, len(functions)):
            values[points] = table[:, :, 0].swapaxes(1, 2) @ functions.T[unknowns]
        return values


def _multipoles(g: Array, offsets: Array, gradient: bool) -> Array:
    """h(y)/|y|^(2n + 1) for the harmonic polynomials h of degree n ≤ 2, and for y₀y₁y₂."""
    y = g @ offsets.swapaxes(1, 2)
    (a, b, c), square = y.swapaxes(0, 1), (y * y).sum(1)[:, None]
    one, zero = np.ones_like(a), np.zeros_like(a)
    harmonics = [one, a, b, c, a * b, a * c, b * c, a * a - b * b, a * a - c * c, a * b * c]
    powers = np.array([1, 3, 3, 3, 5, 5, 5, 5, 5, 7])[:, None]
    decay = (square[:, None] ** -(np.arange(4)[:, None, None] + 0.5))[:, powers[:, 0] // 2, 0]
    values = (np.stack(harmonics, 1) * decay)[:, :, None]
    if not gradient:
        return values
    slopes = [
        [zero, one, zero, zero, b, c, zero, 2 * a, 2 * a, b * c],
        [zero, zero, one, zero, a, zero, c, -2 * b, zero, a * c],
        [zero, zero, zero, one, zero, a, b, zero, -2 * c, a * b],
    ]
    local = np.array(slopes).transpose(2, 1, 0, 3) * decay[:, :, None]
    local -= powers[:, None] * values * (y / square)[:, None]
    return np.concatenate([values, g.swapaxes(1, 2)[:, None] @ local], 2)


def polynomials(local: Array, degree: int, frames: Array | None) -> Array:
    """Products of Legendre polynomials [K, n, 1 or 1 + d, Q] at local coordinates [d, K, Q].

    With `frames` [K, d, d], the derivatives of those coordinates, their gradients follow them.
    """
    d, count, points = local.shape
    powers, values = exponents(d, degree), legendre(local, degree)
    factors = [values[powers[:, k], k] for k in range(d)]
    jets = np.empty((count, len(powers), 1 if frames is None else 1 + d, points))
    out = jets.transpose(2, 1, 0, 3)
    _product(factors, out[0])
    if frames is None:
        return jets
    slopes = np.tensordot(_derivative(degree), values, 1)
    aligned = np.count_nonzero(frames) == count * d == np.count_nonzero(frames.diagonal(0, 1, 2))
    if aligned:
        slopes *= frames.diagonal(0, 1, 2).T[..., None]
    for k in range(d):
        _product([*factors[:k], *factors[k + 1 :], slopes[powers[:, k], k]], out[1 + k])
    if not aligned:
        jets[:, :, 1:] = frames.swapaxes(1, 2)[:, None] @ jets[:, :, 1:]
    return jets


def _product(factors: list[Array], out: Array) -> None:
    first = factors[0] * factors[1] if len(factors) == 3 else factors[0]
    np.multiply(first, factors[-1] if len(factors) > 1 else 1.0, out=out)


def _derivative(degree: int) -> Array:
    """The slope of each normalised Legendre polynomial, as a sum of the lower ones."""
    n = np.arange(degree + 1)
    gaps = n[:, None] - n
    return np.outer(2 * n + 1, 2 * n + 1) ** 0.5 * ((gaps > 0) & (gaps % 2 == 1))
