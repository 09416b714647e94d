"""Meshes of simplices that follow a layout's boundaries and interfaces, for pictures and export.

A grid whose lines include the faces of boxes is divided into simplices. Those that a polygon's
edges or a circle or sphere pass through are cut there.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np

from .._problems.geometry import OUTSIDE, Layout
from .._problems.geometry.arrays import distinct, resolution
from .._problems.geometry.records import Array, Indices
from .._problems.geometry.shapes import Block, Ring
from . import carving
from .field import BLOCK, Piece

MAX_CELLS = 25_000_000  # simplices in a grid: about 3 GB while it is made
Cut = tuple[int, float]  # a plane through space: its normal axis, and where it crosses that


class Mesh(NamedTuple):
    """Each region has points of its own, so that a value can jump between regions."""

    points: Array  # [P, d]
    cells: Indices  # [C, k + 1], positively oriented; k = d - 1 on a cut
    regions: Indices  # [C]
    centres: Array  # [C, d]: a point of each cell that is truly in its region

    def rim(self) -> Indices:
        """The edges [E, 2] round each region of a mesh of triangles."""
        edges = np.sort(self.cells[:, list(combinations(range(3), 2))].reshape(-1, 2), 1)
        _, first, count = np.unique(edges @ [len(self.points), 1], True, return_counts=True)
        return edges[first[count == 1]]


def mesh_of(layout: Layout, n: int, pieces: Sequence[Piece] = (), cut: Cut | None = None) -> Mesh:
    """A mesh of about n intervals along each axis, and more across the small `pieces`."""
    lo, hi = layout.domain.bounds
    axes = [axis for axis in range(len(lo)) if cut is None or axis != cut[0]]
    tol = resolution((hi - lo).max(), np.abs([lo, hi]).max())
    shapes = [node.shape for part in (layout.domain, *layout.regions) for node in part.tree]
    blocks = [shape for shape in shapes if isinstance(shape, Block)]
    rings = [shape.vertices for shape in shapes if isinstance(shape, Ring)]
    if len(lo) == 2 and len(blocks) > 64:  # their lines would multiply
        corners = [[0, 0], [1, 0], [1, 1], [0, 1]]
        rings, blocks = rings + [np.where(corners, b.hi, b.lo) for b in blocks], []
    spheres = layout.spheres
    if cut is not None:
        pieces = [piece for piece in pieces if piece.lo[cut[0]] <= cut[1] <= piece.hi[cut[0]]]
        squares = [(c[axes], r**2 - (c[cut[0]] - cut[1]) ** 2) for c, r in spheres]
        spheres = [(c, math.sqrt(square)) for c, square in squares if square > 1e6 * tol**2]

    _require_room([n] * len(axes))
    ticks = []
    for axis in axes:
        faces = np.clip([end[axis] for b in blocks for end in (b.lo, b.hi)], lo[axis], hi[axis])
        spans = np.array([(piece.lo[axis], piece.hi[axis]) for piece in pieces]).reshape(-1, 2)
        fixed = distinct(np.append(faces, [lo[axis], hi[axis]]), tol)
        ticks.append(_ticks(fixed, n, spans, most=n * 3 ** (1 / len(axes))))
    _require_room([len(each) - 1 for each in ticks])
    return _in_domain(layout, *_simplices(ticks, rings, spheres, tol), spheres, cut)


def _in_domain(
    layout: Layout, points: Array, cells: Indices, spheres: list[carving.Sphere], cut: Cut | None
) -> Mesh:
    """The cells that lie in the domain, turned the right way."""

    def lift(x: Array) -> Array:
        return x if cut is None else np.insert(x, cut[0], cut[1], 1)

    regions, centres = np.full(len(cells), OUTSIDE), np.empty((len(cells), points.shape[1]))
    for start in range(0, len(cells), BLOCK):
        block = slice(start, start + BLOCK)
        centres[block] = carving.centres(points[cells[block]], spheres)
        x = lift(centres[block])
        inside = layout.domain.partition.scene.label(x) == 0  # with no allowance for rounding
        regions[block][inside] = layout.region(x[inside]) if layout.regions else 0
    if len(spheres) > 1:
        stray = np.zeros(len(points), dtype=bool)
        stray[cells[regions != OUTSIDE]] = True
        for _ in range(16):  # where one sphere has cut the chord of another
            stray[stray] = ~layout.domain.contains(lift(points[stray]))
            points[stray] = carving.onto_spheres(points[stray], spheres)
    for start in range(0, len(cells), BLOCK):
        part = cells[start : start + BLOCK]
        volumes = np.linalg.det(points[part[:, 1:]] - points[part[:, :1]])
        regions[start : start + BLOCK][volumes == 0] = OUTSIDE
        part[volumes < 0, :2] = part[volumes < 0, 1::-1]
    kept = regions != OUTSIDE
    points, cells = _separate(points, cells[kept], regions[kept])
    return Mesh(lift(points), cells, regions[kept], lift(centres[kept]))


def _require_room(counts: list[int]) -> None:
    if (cells := math.prod(counts) * math.factorial(len(counts))) > MAX_CELLS:
        raise ValueError(
            f"the mesh would have {cells:,} cells, over the limit of {MAX_CELLS:,}; "
            "lower resolution"
        )


def _ticks(fixed: Array, n: int, spans: Array, most: float) -> Array:
    """Even steps between the `fixed` coordinates, halved until each span [K, 2] has several."""
    counts = np.ceil(np.diff(fixed) / np.ptp(fixed) * n - 1e-6).clip(1).astype(int)
    parts = map(np.linspace, fixed, fixed[1:], counts + 1)
    ticks = np.unique(np.concatenate(list(parts)))
    spans, wanted = np.unique(spans, axis=0), min(n, 2 * math.sqrt(n))
    for _ in range(12):
        steps = np.diff(ticks)
        coarse = np.zeros(len(steps), dtype=bool)
        for a, b in spans.tolist():
            near = slice(max(np.searchsorted(ticks, a, "right") - 1, 0), np.searchsorted(ticks, b))
            coarse[near] |= steps[near] * wanted > 1.5 * (b - a)
        if not coarse.any() or len(ticks) + coarse.sum() > most:
            break
        ticks = np.union1d(ticks, (ticks[:-1] + steps / 2)[coarse])
    return ticks


def _simplices(
    ticks: list[Array], rings: list[Array], spheres: list[carving.Sphere], tol: float
) -> tuple[Array, Indices]:
    """The points and cells of the grid, once it is cut."""
    k, shape = len(ticks), [len(each) for each in ticks]
    points = np.stack(np.meshgrid(*ticks, indexing="ij"), -1).reshape(-1, k)
    first = np.arange(len(points)).reshape(shape)[(slice(-1),) * k].ravel()  # of each box
    # Kuhn's division: a simplex for each order in which to step along the axes.
    strides = [math.prod(shape[axis + 1 :]) for axis in range(k)]
    paths = np.array([np.cumsum([0, *steps]) for steps in permutations(strides)])
    if not rings and not spheres:
        return points, (first[:, None, None] + paths).reshape(-1, k + 1)

    fineness = 8 if k == 2 else 2.5  # the steps in a radius, at least
    lo, hi = points[first], points[first + sum(strides)]
    crossed, loose = carving.along_rings(lo, hi, rings)
    curved = carving.near_spheres(ticks, spheres, fineness).ravel()
    cells = first[:, None, None] + paths
    loose = np.concatenate([loose, points[cells[curved & ~crossed].reshape(-1, k + 1)]])
    loose = carving.along_spheres(loose, spheres, fineness)

    points = np.concatenate([points, loose.reshape(-1, k)])
    group = np.zeros(len(points), dtype=np.intp)
    for column in points.T:  # join the points that agree
        rank = np.searchsorted(distinct(column, tol), column, "right")
        _, kept, group = np.unique(group * len(points) + rank, True, True)
    joined = np.sort(group[math.prod(shape) :].reshape(-1, k + 1), 1)
    whole = group[cells[~(crossed | curved)]].reshape(-1, k + 1)
    return points[kept], np.concatenate([whole, joined[np.diff(joined).all(1)]])


def _separate(points: Array, cells: Indices, regions: Indices) -> tuple[Array, Indices]:
    """The points that cells use, with a copy for each further region that meets at one."""
    owner = np.full(len(points), OUTSIDE)
    owner[cells] = regions[:, None]
    row, column = np.nonzero(owner[cells] != regions[:, None])
    copies, which = np.unique(regions[row] * len(points) + cells[row, column], return_inverse=True)
    used = owner != OUTSIDE
    cells = (np.cumsum(used) - 1)[cells]
    cells[row, column] = used.sum() + which
    return np.concatenate([points[used], points[copies % len(points)]]), cells
