"""A space's functions at its quadrature points, made orthonormal on each cell.

On a whole box, Legendre polynomials are orthonormal already. Elsewhere a QR factorisation makes
them so, in their own order, so that the first is still 1 and the last still show the decay. An
unknown here is the weight of such a function; `to_space` turns those into a space's coefficients.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from .._linalg import Pattern, triangle
from .._problems.geometry.records import Array, Indices, Mask
from .._problems.geometry.rules import groups, ragged
from .boxes import BoxFaces
from .quadrature import Quadrature
from .space import Space
from .table import BLOCK, Points, Table

RIDGE = 1e-9  # a function that the earlier ones explain to this share is left unnormalised
SLENDER = 4.0  # lower saves iterations, and makes the clusters larger


class Faces(NamedTuple):
    """The F faces between cells, those with points first. Sizes are of boxes, so only rough."""

    cells: Indices  # [2, F], near and far
    along: Mask  # [F, d]: the axes that run more along a face than across it
    depths: Array  # [2, F]: of each cell, across the face
    widths: Array
    lengths: Array
    areas: Array


class _Change(NamedTuple):
    """For K cells of n unknowns that are no plain boxes: orthonormal functions are the space's
    times `t` [K, n, n], and the space's are orthonormal ones times `r`."""

    cells: Indices
    unknowns: Indices  # [K, n]
    t: Array
    r: Array


class Basis:
    """The tables of a space: `inside` its cells, and on the `near` and `far` sides of faces.

    `near` has the faces between cells first and then the walls; `far` has those faces alone. Their
    derivatives are along the normal out of the near cell or, unless `isotropic`, along each axis.
    """

    def __init__(self, quadrature: Quadrature, isotropic: bool) -> None:
        from scipy.linalg.lapack import dtrtri

        self.quadrature, self.space, self.isotropic = quadrature, quadrature.space, isotropic
        space, self.watch = self.space, quadrature.watch
        self.inside = inside = Table(space, quadrature.cells)
        self.volumes = inside.sums(np.ones(1))
        self.cell_of = np.repeat(np.arange(len(space.mesh)), space.sizes)  # of each unknown
        self.shares = (self.volumes / self.volumes.sum())[self.cell_of]  # its cell's, of the domain
        general = np.flatnonzero(~quadrature.plain)
        roots = np.sqrt(inside.w / self.volumes[inside.cells])[None] if len(general) else inside.w
        self._changes: list[_Change] = []
        for n, some in groups(space.sizes[general]):
            t, r = np.empty((2, len(some), n, n))
            for k, i in enumerate(some.tolist()):
                self.watch()
                values = inside.mix(general[i], [len(space.mesh) - len(general) + i], roots)
                r[k] = triangle(np.hstack([values, RIDGE * np.eye(n)[:, 1:]]).T)
                r[k] *= np.sign(r[k].diagonal())[:, None]
                t[k] = dtrtri(r[k])[0]
            unknowns = space.starts[general[some], None] + np.arange(n)
            self._changes.append(_Change(general[some], unknowns, t, r))
        self._orthonormal(inside)

    @functools.cached_property
    def near(self) -> Table:
        return self._on_faces(self.quadrature.surfaces.near)

    @functools.cached_property
    def far(self) -> Table:
        return self._on_faces(self.quadrature.surfaces.far)

    @functools.cached_property
    def last_points(self) -> Indices:
        """One of the points inside each cell; at a corner, the nearest to it."""
        last = np.empty(len(self.volumes), np.intp)
        last[self.inside.owners] = self.inside.firsts[1:] - 1
        return last

    @property
    def boxes(self) -> BoxFaces:
        """The faces that are in neither table."""
        return self.quadrature.surfaces.boxes

    @property
    def normals(self) -> Array:
        """[d, P] at the points of `near`."""
        return self.quadrature.surfaces.normals

    @functools.cached_property
    def sides(self) -> Indices:
        """The domain's side at each point of `near`, or -1."""
        surfaces = self.quadrature.surfaces
        return surfaces.sides.repeat(surfaces.near.counts)

    @functools.cached_property
    def faces(self) -> Faces:
        boxes, rows, extents = self.boxes, self.far.firsts[:-1], self.space.mesh.extents
        cells = np.hstack([[self.near.owners[: len(rows)], self.far.owners], boxes.cells])
        normals = np.vstack([abs(self.normals[:, rows].T), np.eye(extents.shape[1])[boxes.axes]])
        sizes = 2 * extents[cells]
        shared, along = sizes.min(0), normals < 0.8
        widths, lengths = shared.min(1, where=along, initial=np.inf), (shared * along).max(1)
        areas = np.concatenate([np.add.reduceat(self.far.w, rows), boxes.areas])
        return Faces(cells, along, (sizes * normals).sum(2), widths, lengths, areas)

    @functools.cached_property
    def wall_slopes(self) -> Array:
        """∮ ∂φ/∂n [sides, N] over each side of the domain."""
        along = np.ones((1, len(self.sides))) if self.isotropic else self.normals
        chosen = self.sides == np.arange(len(self.quadrature.sides))[:, None, None]
        return self.near.integrate(chosen * np.vstack([0 * along[:1], along]))

    @functools.cached_property
    def pattern(self) -> Pattern:
        """Of the matrices of forms."""
        return Pattern(self.space.sizes, *self.faces.cells)

    @functools.cached_property
    def clusters(self) -> Pattern:
        """The same with only the faces that are long for the thickness of both their cells.

        Across those a function can vary quickly along the face at little cost in energy, so long
        as both cells agree. Relaxing one cell at a time would not find it.
        """
        faces = self.faces
        return self.pattern.only(*faces.cells[:, faces.lengths > SLENDER * faces.depths.max(0)])

    def batches(self, functions: Array) -> list[Array]:
        """A few of them at a time, since each has several numbers at every point."""
        step = 1 + BLOCK // 16 // len(self.inside.w)
        return [functions[start : start + step] for start in range(0, len(functions), step)]

    def project(self, values: Array) -> Array:
        """The functions [k, N] that are nearest to values [k, P] at the points inside."""
        return self.inside.integrate(values[:, None]) / self.volumes[self.cell_of]

    def transfer(self, space: Space, coefficients: Array) -> Array:
        """The functions nearest to some of a space whose cells each hold whole ones of this."""
        if space is self.space:
            return self._transform("r", coefficients)
        points = self.inside.points
        owners = space.mesh.locate(points.x[self.inside.firsts[:-1] + points.counts // 2])
        table = Table(space, Points(owners, points.counts, points.x, points.w))
        return self.project(table.values(coefficients))

    def to_space(self, functions: Array) -> Array:
        """Unknowns [..., N] as the space's coefficients."""
        return self._transform("t", functions)

    def embed(self, coarse: Basis, functions: Array) -> Array:
        """Functions of a basis of no higher degrees on the same mesh, in this one."""
        if coarse is self:
            return functions
        coefficients = np.zeros((*functions.shape[:-1], self.space.size))
        coefficients[..., self._places_of(coarse)] = coarse.to_space(functions)
        return self._transform("r", coefficients)

    def truncate(self, coarse: Basis, functions: Array) -> Array:
        """Nearly the nearest functions of a basis of no higher degrees."""
        return functions if coarse is self else functions[..., self._places_of(coarse)]

    def restrict(self, coarse: Basis, loads: Array) -> Array:
        """The transpose of `embed`."""
        if coarse is self:
            return loads
        loads = self._transform("r", loads, transposed=True)[..., self._places_of(coarse)]
        return coarse._transform("t", loads, transposed=True)

    def visible(self, functions: Array) -> Array:
        """Functions less what the QR left unnormalised, which has next to no size."""
        seen = functions.copy()
        for cell, deficit in self.deficits:
            own = seen[..., self.space.starts[cell] :][..., : len(deficit)]
            own -= own @ deficit
        return seen

    @functools.cached_property
    def deficits(self) -> list[tuple[int, Array]]:
        """The cells whose Gram matrix is not I to rounding, with what it lacks."""
        return [
            (change.cells[k], RIDGE**2 * change.t[k, 1:].T @ change.t[k, 1:])
            for change in self._changes
            for k in np.flatnonzero(RIDGE * abs(change.t).max((1, 2)) > 1e-6)
        ]

    def _places_of(self, coarse: Basis) -> Indices:
        cell, place = ragged(coarse.space.sizes)
        return self.space.starts[cell] + place

    def _transform(self, name: str, functions: Array, transposed: bool = False) -> Array:
        if not self._changes:
            return functions
        columns = functions.reshape(-1, self.space.size).T.copy()
        for change in self._changes:
            matrices = getattr(change, name).mT if transposed else getattr(change, name)
            columns[change.unknowns] = matrices @ columns[change.unknowns]
        return np.ascontiguousarray(columns.T).reshape(functions.shape)

    def _on_faces(self, points: Points) -> Table:
        normals = self.normals[:, : len(points.w)] if self.isotropic else None
        return self._orthonormal(Table(self.space, points, normals))

    def _orthonormal(self, table: Table) -> Table:
        self.watch()
        if self._changes and len(table.w):
            table.transform(*self._triangles)
        return table

    @functools.cached_property
    def _triangles(self) -> tuple[Indices, Array]:
        """Where each cell's `t` begins, or -1, and all of them end to end."""
        cells = np.concatenate([change.cells for change in self._changes])
        places, lengths = np.full(len(self.volumes), -1), self.space.sizes[cells] ** 2
        places[cells] = lengths.cumsum() - lengths
        return places, np.concatenate([change.t.ravel() for change in self._changes])
