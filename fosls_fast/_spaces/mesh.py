"""Cells: the connected parts of each region in each leaf of a tree."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._problems.geometry import OUTSIDE, Layout
from .._problems.geometry.records import Array, Indices, Mask
from .tree import Tree

CUT = -2  # in place of the region that fills a leaf


@dataclass(frozen=True, eq=False)
class Cells:
    """Cell i is region `regions[i]` in leaf `leaves[i]`. Those that share both are its islands."""

    layout: Layout
    tree: Tree
    leaves: Indices
    regions: Indices

    def __len__(self) -> int:
        return len(self.leaves)

    def pieces(self) -> list[tuple[Array, Array, int]]:
        """The box and material of each cell, with islands and shells taken together."""
        firsts = np.unique(self._keys(self.leaves, self.materials), return_index=True)[1]
        leaves, materials = self.leaves[firsts], self.materials[firsts].tolist()
        return list(zip(self.tree.lo[leaves], self.tree.hi[leaves], materials, strict=True))

    @cached_property
    def materials(self) -> Indices:
        return self.layout.materials[self.regions]

    def locate(self, x: Array) -> Indices:
        """The cell of each point of the domain."""
        layout, tree, (keys, first, islands) = self.layout, self.tree, self._index
        node, on_cut = tree.locate(x, layout.reach)
        region = self._lone[node]
        if (doubtful := on_cut | (region < 0)).any():
            region[doubtful] = layout.region(x[doubtful])
            # A cut may run along a wall or interface, and the box beyond hold the region elsewhere.
            node[on_cut] = tree.locate(layout.inward(x[on_cut], region[on_cut]), layout.reach)[0]
        wanted = self._keys(node, region)
        found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        # A point on a cut may land in a box that holds none of its region: take the nearest.
        for i in np.flatnonzero(keys[found] != wanted):
            leaves = self.leaves[first]
            gap = np.maximum(tree.lo[leaves] - x[i], x[i] - tree.hi[leaves]).max(1)
            fitting = (self.regions[first] == region[i]) | (region[i] < 0)
            found[i] = np.where(fitting, gap, np.inf).argmin()
        cell: Indices = first[found]
        for k in np.unique(found[islands[found] > 1]):
            own, leaf = found == k, self.leaves[first[k]]
            cell[own] += layout.island(
                tree.lo[leaf], tree.hi[leaf], int(self.regions[first[k]]), x[own]
            )
        return cell

    @cached_property
    def _lone(self) -> Indices:
        """For each node, its region if it holds just one cell."""
        lone = np.full(len(self.tree.axes), OUTSIDE)
        lone[self.leaves] = np.where(
            np.bincount(self.leaves)[self.leaves] == 1, self.regions, OUTSIDE
        )
        return lone

    @cached_property
    def _index(self) -> tuple[Indices, Indices, Indices]:
        """The sorted keys of the pieces, and the first cell and number of islands of each."""
        return np.unique(self._keys(self.leaves, self.regions), True, return_counts=True)

    def _keys(self, leaves: Indices, regions: Indices) -> Indices:
        return leaves * (len(self.layout.regions) + 2) + regions


@dataclass(frozen=True, eq=False)
class Mesh(Cells):
    """Cells in order of their leaves. `frames @ y` maps each into [-1, 1]^d, for y = x - centres.

    In a shell, `bends`·|y|² is added to the first coordinate, which makes that radial.
    """

    centres: Array  # [C, d]
    frames: Array  # [C, d, d]
    bends: Array  # [C]
    whole: Mask  # whether a cell is all of its box

    @classmethod
    def of(cls, layout: Layout, tree: Tree, watch: Callable[[], None]) -> Mesh:
        """The cells of a tree. `watch` is called for each box that is cut, and may raise."""
        nodes = np.flatnonzero(tree.axes < 0)
        lo, hi, d = tree.lo[nodes], tree.hi[nodes], tree.lo.shape[1]
        filling = layout.label((lo + hi) / 2)
        filling[np.searchsorted(nodes, _crossed(layout, tree))] = CUT
        parts = {}
        for i in np.flatnonzero(filling == CUT).tolist():
            watch()
            key = "cells", lo[i].tobytes(), hi[i].tobytes()
            found = layout.remembered(key, _cells, layout, lo[i], hi[i])
            if isinstance(found, list):
                parts[i] = found
            else:
                filling[i] = found
        counts = (filling >= 0).astype(np.intp)
        counts[list(parts)] = [len(found) for found in parts.values()]
        own, firsts = np.repeat(np.arange(len(nodes)), counts), np.cumsum(counts) - counts
        regions, centres = filling[own], (lo + hi)[own] / 2
        frames, whole = (2 / (hi - lo))[own, :, None] * np.eye(d), regions >= 0
        bends = np.zeros(len(own))
        for i, found in parts.items():
            for k, cell in enumerate(found, firsts[i]):
                regions[k], centres[k], frames[k], bends[k] = cell
        return cls(layout, tree, nodes[own], regions, centres, frames, bends, whole)

    @cached_property
    def islands(self) -> Indices:
        """Which island of its region and box each cell is; -1 if there is only one."""
        _, first, counts = self._index
        piece = np.repeat(np.arange(len(first)), counts)
        return np.where(counts[piece] > 1, np.arange(len(self)) - first[piece], -1)

    @cached_property
    def extents(self) -> Array:
        """Half the size [C, d] of each cell along the axes."""
        return abs(np.linalg.inv(self.frames)).sum(2)

    def box(self, cell: int) -> tuple[Array, Array]:
        return self.tree.lo[self.leaves[cell]], self.tree.hi[self.leaves[cell]]


def _crossed(layout: Layout, tree: Tree) -> Indices:
    """The leaves whose inside a surface's bounding box enters."""
    lo, hi = layout.surfaces
    leaf, k = tree.touching(lo, hi, layout.tol)
    inside = (lo[k] < tree.hi[leaf] - layout.tol) & (hi[k] > tree.lo[leaf] + layout.tol)
    return np.unique(leaf[inside.all(1)])


def _cells(layout: Layout, lo: Array, hi: Array) -> int | list[tuple[int, Array, Array, float]]:
    """The region that fills a box, or else each cell's region, centre, frame and bend."""
    found = []
    for region in layout.regions_in(lo, hi):
        count = layout.islands(lo, hi, region)
        for island in range(count):
            x, w = layout.quadrature(
                lo, hi, region, 6 if len(lo) < 3 else 4, island if count > 1 else None
            )
            if w.sum() > (1 - 1e-3) * np.prod(hi - lo) and not layout.cuts(lo, hi, region):
                return region
            if (k := region - len(layout.base.materials)) < 0:
                found.append((region, *_frame(x, w), 0.0))
            else:
                found.append((region, *_bent_frame(x, w, layout.shells[k, : len(lo)])))
    return found or OUTSIDE


def _frame(x: Array, w: Array) -> tuple[Array, Array]:
    """The centre and frame of a box round a cell; for a slanted strip, along its own axes."""
    extent, mean = np.ptp(x, axis=0), w @ x / w.sum()
    unit = (x - mean) / extent
    axes = np.linalg.eigh(unit.T * w @ unit)[1].T / extent
    if np.ptp((x - mean) @ axes.T, axis=0).prod() > 0.6:
        axes = np.diag(1 / extent)
    along = (x - mean) @ axes.T
    centre = mean + np.linalg.solve(axes, (along.max(0) + along.min(0)) / 2)
    # The outermost Gauss points lie about a twentieth of the way in.
    return centre, axes * (1.85 / np.ptp(along, axis=0))[:, None]


def _bent_frame(x: Array, w: Array, origin: Array) -> tuple[Array, Array, float]:
    """The same for part of a shell about `origin`, on one side of that, and its bend."""
    y = x - origin
    normal, *tangents = np.linalg.svd((w @ y)[None])[2]
    along = np.vstack([(y * y).sum(1), tangents @ y.T])
    middle, scales = (along.max(1) + along.min(1)) / 2, 1.85 / np.ptp(along, axis=1)
    height = np.sqrt(middle[0] - middle[1:] @ middle[1:]) * np.sign(w @ y @ normal)
    offset = middle[1:] @ tangents + height * normal
    return origin + offset, np.vstack([2 * offset, tangents]) * scales[:, None], scales[0]
