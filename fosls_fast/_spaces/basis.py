"""A space's functions at its quadrature points, made orthonormal on each cell.

On a whole box, Legendre polynomials are orthonormal already. Elsewhere a QR factorisation makes
them so, in their own order, so that the first is still 1 and the last still show the decay. An
unknown here is the weight of such a function; `to_space` turns those into a space's coefficients.
Arrays at points have the points last: [functions, components, P].
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._linalg import triangle
from .._problems.geometry.records import Array, Indices
from .._problems.geometry.rules import groups, ragged, tensor_rule
from .quadrature import WALL, Batch, Quadrature
from .space import BLOCK, SLOTS, polynomials

RIDGE = 1e-9  # a function that the earlier ones explain to this share is left unnormalised


@dataclass(frozen=True, eq=False)
class Group:
    """The n functions of K cells at Q points each, which are the `points` of their table."""

    cells: Indices  # [K]
    places: Indices  # [K, n], as from `Space.places`
    unknowns: Indices  # [K, n]
    jets: Array  # [K, n, 1 + r, Q]: values, then r derivatives; or [1, ...] for whole boxes
    scales: Array | None  # [K, d], by which the derivatives of whole boxes are to be multiplied
    points: slice

    def at(self, values: np.ndarray) -> np.ndarray:
        """This group's part [..., K, Q] of values [..., P] at all the points."""
        return values[..., self.points].reshape(*values.shape[:-1], len(self.cells), -1)

    def derivatives(self, rows: Indices) -> Array:
        """[K, n, r, Q] for some of the cells."""
        if self.scales is None:
            return self.jets[rows, :, 1:]
        return self.jets[:, :, 1:] * self.scales[rows, None, :, None]

    def blocks(self, rows: Indices | None = None) -> Iterator[Indices]:
        """These rows or all, in runs whose tables and matrices fit in cache."""
        some = np.arange(len(self.cells)) if rows is None else rows
        step = max(BLOCK // 16 // max(self.jets[0].size, self.places.shape[1] ** 2), 1)
        return (some[start : start + step] for start in range(0, len(some), step))


class Table:
    """Functions at P points x [P, d] with weights w [P], which lie in or on `cells` [P]."""

    def __init__(
        self, groups: list[Group], batches: Sequence[Batch], x: list[Array], size: int, r: int
    ) -> None:
        self.groups, self.size, self.r = groups, size, r
        self.x = np.concatenate(
            [part.reshape(-1, part.shape[2]) for part in x] or [np.empty((0, 1))]
        )
        self.w = np.concatenate([batch.w.ravel() for batch in batches] or [np.empty(0)])
        self._counts = [batch.w.shape[1] for batch in batches]
        self.cells = self.spread([group.cells for group in groups])
        self._unknowns = np.concatenate([g.unknowns.ravel() for g in groups] or [self.cells])

    def spread(self, rows: Sequence[Any]) -> Indices:
        """An integer for each row of each group, at each point of that row."""
        parts = [row.repeat(count) for row, count in zip(rows, self._counts, strict=False)]
        return np.concatenate(parts or [np.empty(0, np.intp)])

    def jets(self, functions: Array) -> Array:
        """The values and derivatives [k, 1 + r, P] of functions [k, N]."""
        k = len(functions)
        jets, padded = np.empty((k, 1 + self.r, len(self.w))), np.zeros((k, self.size + 1))
        padded[:, :-1] = functions
        for group in self.groups:
            own, (count, n), out = padded[:, group.unknowns], group.unknowns.shape, group.at(jets)
            if group.scales is None:
                found = own.swapaxes(0, 1) @ group.jets.reshape(count, n, -1)
                out[:] = found.reshape(count, k, 1 + self.r, -1).transpose(1, 2, 0, 3)
            else:
                found = own.reshape(-1, n) @ group.jets.reshape(n, -1)
                out[:] = found.reshape(k, count, 1 + self.r, -1).swapaxes(1, 2)
                out[:, 1:] *= group.scales.T[..., None]
        return jets

    def integrate(self, integrand: Array) -> Array:
        """∫ integrand·jet [k, N] for each function's jet. It may be [k, 1, P], for values alone."""
        (k, r, _), parts, weighted = integrand.shape, [], integrand * self.w
        for group in self.groups:
            own, (count, n) = group.at(weighted), group.unknowns.shape
            table = group.jets[:, :, :r].reshape(len(group.jets), n, -1)
            if group.scales is None:
                found = own.transpose(2, 0, 1, 3).reshape(count, k, -1) @ table.swapaxes(1, 2)
                parts.append(found.swapaxes(0, 1).reshape(k, -1))
            else:
                own[:, 1:] *= group.scales.T[: r - 1, :, None]
                parts.append(
                    (own.swapaxes(1, 2).reshape(k * count, -1) @ table[0].T).reshape(k, -1)
                )
        found = np.concatenate(parts or [np.empty((k, 0))], 1)
        return np.array([np.bincount(self._unknowns, row, self.size + 1)[:-1] for row in found])


class Basis:
    """The tables of a space: `inside` its cells, and on the `near` and `far` sides of faces.

    `near` has the faces between cells first and then the walls; `far` has those faces alone. Their
    derivatives are along the normal out of the near cell or, unless `isotropic`, along each axis.
    """

    def __init__(self, quadrature: Quadrature, isotropic: bool) -> None:
        self.quadrature, self.space, self.isotropic = quadrature, quadrature.space, isotropic
        space, self.watch = self.space, quadrature.watch
        self.general = np.flatnonzero(~quadrature.plain)  # the cells that need a QR
        self._row = np.cumsum(~quadrature.plain) - 1
        self._enriched = space.corners is not None
        self._degree = int(space.degrees[self.general].max(initial=0))
        n = math.comb(self._degree + space.dimension, self._degree) + SLOTS * self._enriched
        # Orthonormal functions are the space's times T; the space's are orthonormal ones times R.
        self._t, self._r = np.zeros((2, len(self.general), n, n))
        self.inside = self._table(quadrature.cells, False, inside=True)
        self.volumes = np.bincount(self.inside.cells, self.inside.w, len(space.mesh))
        self.cell_of = np.repeat(np.arange(len(space.mesh)), space.sizes)  # of each unknown

    @functools.cached_property
    def near(self) -> Table:
        return self._table([*self.quadrature.faces, *self.quadrature.walls], False)

    @functools.cached_property
    def far(self) -> Table:
        return self._table(self.quadrature.faces, True)

    @functools.cached_property
    def normals(self) -> Array:
        """[d, P] at the points of `near`."""
        batches = [*self.quadrature.faces, *self.quadrature.walls]
        return np.concatenate([np.reshape(b.normals, (b.w.size, -1)) for b in batches]).T.copy()  # type: ignore[arg-type]

    @functools.cached_property
    def sides(self) -> Indices:
        """The domain's side at each point of `near`, or -1."""
        return self.near.spread([b.sides for b in (*self.quadrature.faces, *self.quadrature.walls)])

    @functools.cached_property
    def faces(self) -> Indices:
        """A number for each face, at each point of `near`."""
        rows = [batch.faces for batch in (*self.quadrature.faces, *self.quadrature.walls)]
        starts = np.cumsum([0, *map(np.size, rows)])  # type: ignore[arg-type]
        return self.near.spread([row + start for row, start in zip(rows, starts, strict=False)])

    def project(self, values: Array) -> Array:
        """The functions [k, N] that are nearest to values [k, P] at the points inside."""
        return self.inside.integrate(values[:, None]) / self.volumes[self.cell_of]

    def to_space(self, functions: Array) -> Array:
        """Unknowns [..., N] as the space's coefficients."""
        return self._transform(self._t, functions)

    def from_space(self, coefficients: Array) -> Array:
        return self._transform(self._r, coefficients)

    def embed(self, coarse: Basis, functions: Array) -> Array:
        """Functions of a basis of lower degrees on the same mesh, in this one."""
        coefficients = np.zeros((*functions.shape[:-1], self.space.size))
        coefficients[..., self._places_of(coarse)] = coarse.to_space(functions)
        return self.from_space(coefficients)

    def restrict(self, coarse: Basis, loads: Array) -> Array:
        """The transpose of `embed`."""
        loads = self._transform(self._r.swapaxes(1, 2), loads)[..., self._places_of(coarse)]
        return coarse._transform(coarse._t.swapaxes(1, 2), loads)

    def deficits(self) -> tuple[Indices, Array]:
        """For the general cells: places [G, n], and what their Gram matrices lack of I."""
        places = self.space.places(self.general, self._degree, self._enriched)
        return places, RIDGE**2 * self._t[:, 1:].swapaxes(1, 2) @ self._t[:, 1:]

    def _places_of(self, coarse: Basis) -> Indices:
        cell, place = ragged(coarse.space.sizes)
        return self.space.starts[cell] + place

    def _transform(self, matrices: Array, functions: Array) -> Array:
        if not len(self.general):
            return functions
        places = self.space.places(self.general, self._degree, self._enriched)
        unknowns, flat = (
            self.space.unknowns(self.general, places),
            functions.reshape(-1, self.space.size),
        )
        padded = np.vstack([flat.T, np.zeros(len(flat))])
        padded[unknowns] = matrices @ padded[unknowns]
        return padded[:-1].T.reshape(functions.shape)

    def _table(self, batches: Sequence[Batch], far: bool, inside: bool = False) -> Table:
        space, found, points, start = self.space, [], [], 0
        d = space.dimension
        r = 1 if self.isotropic and not inside else d
        for batch in batches:
            self.watch()
            cells, x = batch.cells, batch.x
            both = (
                cells if batch.others is None else np.r_[cells, batch.others[batch.others != WALL]]
            )
            degree, enriched = int(space.degrees[both].max()), batch.polar is not None
            if far:
                assert (
                    batch.others is not None
                    and batch.sides is not None
                    and batch.normals is not None
                )
                across = (batch.sides != WALL)[:, None, None] & (batch.normals > 0.5)
                cells, x = batch.others, np.where(across, space.mesh.tree.lo[0], x)
            places, scales = space.places(cells, degree, enriched), None
            if batch.order:
                jets, scales = (
                    _reference(d, degree, batch.order),
                    space.mesh.frames[cells].diagonal(0, 1, 2),
                )
            else:
                jets = self._tabulate(batch, cells, x, degree, self.isotropic and not inside)
                if inside:
                    self._orthonormalise(batch, jets, places)
                self._apply(cells, jets, enriched)
            span = slice(start, start := start + batch.w.size)
            found.append(Group(cells, places, space.unknowns(cells, places), jets, scales, span))
            points.append(x)
        return Table(found, batches, points, space.size, r)

    def _tabulate(self, batch: Batch, cells: Indices, x: Array, degree: int, normal: bool) -> Array:
        """The space's functions on a batch, with their gradients or just the `normal` part."""
        space, enriched = self.space, batch.polar is not None
        n = math.comb(degree + space.dimension, degree) + SLOTS * enriched
        jets = np.empty((len(cells), n, 2 if normal else 1 + space.dimension, x.shape[1]))
        step = max(BLOCK // 16 // jets[0].size, 1)
        for rows in (slice(start, start + step) for start in range(0, len(cells), step)):
            polar = None if batch.polar is None else (batch.polar[0][rows], batch.polar[1][rows])
            part = space.tabulate(cells[rows], x[rows], degree, enriched, True, polar)
            if normal and batch.normals is not None:
                jets[rows, :, 0] = part[:, :, 0]
                np.einsum(
                    "knaq,kqa->knq", part[:, :, 1:], batch.normals[rows], out=jets[rows, :, 1]
                )
            else:
                jets[rows] = part
        return jets

    def _slots(self, n: int, enriched: bool) -> Indices:
        """Where n tabulated functions stand in the rows of T and R."""
        slots = np.arange(n)
        return slots + SLOTS * (slots > 0) if self._enriched and not enriched else slots

    def _orthonormalise(self, batch: Batch, jets: Array, places: Indices) -> None:
        from scipy.linalg.lapack import dtrtri

        for cell, rows in groups(batch.cells):
            n = int((places[rows[0]] >= 0).sum())
            root = np.sqrt(batch.w[rows] / batch.w[rows].sum())[:, None]
            columns = (jets[rows, :n, 0] * root).swapaxes(1, 2).reshape(-1, n)
            r = triangle(np.vstack([columns, RIDGE * np.eye(n)[1:]]))
            r *= np.sign(r.diagonal())[:, None]
            slots = np.ix_(*[self._slots(n, batch.polar is not None)] * 2)
            self._r[self._row[cell]][slots], self._t[self._row[cell]][slots] = r, dtrtri(r)[0]

    def _apply(self, cells: Indices, jets: Array, enriched: bool) -> None:
        """Turn the space's functions into orthonormal ones, in place."""
        rows = np.flatnonzero(~self.quadrature.plain[cells])
        slots = self._slots(jets.shape[1], enriched)
        slots = slots[slots < self._t.shape[1]]  # a neighbour's degree may be higher than any here
        step = max(BLOCK // jets[0].size, 1)
        for some in (rows[start : start + step] for start in range(0, len(rows), step)):
            t = self._t[self._row[cells[some]]][:, slots[:, None], slots]
            own = jets[some, : len(slots)]
            jets[some, : len(slots)] = (t.swapaxes(1, 2) @ own.reshape(*t.shape[:2], -1)).reshape(
                own.shape
            )


@functools.lru_cache(maxsize=64)
def _reference(d: int, degree: int, order: int) -> Array:
    """The polynomials [1, n, 1 + d, Q] at the Gauss points of [-1, 1]^d."""
    x = tensor_rule(-np.ones(d), np.ones(d), order)[0]
    return polynomials(x.T[:, None], degree, np.eye(d)[None])
