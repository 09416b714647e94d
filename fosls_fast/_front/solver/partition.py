"""The tree of boxes that covers a domain, and where its cells touch."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._lsq.patch import Patch
from ..._problems.geometry import Facet, Layout
from ..._results.patchwork import Mosaic


class Cell:
    """One region inside one box, or one `island` of it if it has several, each with its own u.

    `cloud` outlines the cell, and `frame @ (x - centre)` maps it into [-1, 1]^d. Cells outlive
    refinement, so they serve as keys of caches.
    """

    def __init__(
        self, layout: Layout, lo: np.ndarray, hi: np.ndarray, region: int, island: int | None
    ) -> None:
        self.layout, self.lo, self.hi, self.region, self.island = layout, lo, hi, region, island
        self.inside, w = self.quadrature(6 if len(lo) < 3 else 4)
        self.volume = float(w.sum())
        if self.volume > (1 - 1e-9) * np.prod(hi - lo):
            self.cloud = np.concatenate([self.inside, [lo, hi]])
            self.extent = hi - lo
            self.centre, self.frame = (lo + hi) / 2, np.diag(2 / self.extent)
            return
        self.cloud = np.concatenate([self.inside, *(facet.x for facet in self.surface(12))])
        self.extent = np.ptp(self.cloud, axis=0)
        # A slanted strip or sliver gets the frame of its own principal axes.
        mean = w @ self.inside / self.volume
        unit = (self.inside - mean) / self.extent
        axes = np.linalg.eigh(unit.T * w @ unit)[1].T / self.extent
        if np.ptp((self.cloud - mean) @ axes.T, axis=0).prod() > 0.6:
            axes = np.diag(1 / self.extent)
        along = (self.cloud - mean) @ axes.T
        self.centre = mean + np.linalg.solve(axes, (along.max(0) + along.min(0)) / 2)
        self.frame = axes * (1.95 / np.ptp(along, axis=0))[:, None]

    def holds(self, x: np.ndarray) -> np.ndarray:
        """Which of these points of the box and region, or of their boundary, are this cell's."""
        if self.island is None:
            return np.ones(len(x), dtype=bool)
        return self.layout.island(self.lo, self.hi, self.region, x) == self.island

    def distance(self, point: np.ndarray) -> float:
        """About how far a point outside the cell is from it."""
        return float(np.linalg.norm(self.cloud - point, axis=1).min())

    def quadrature(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        return self.layout.quadrature(self.lo, self.hi, self.region, n, self.island)

    def wanted(self, facet: Facet, n: int) -> float:
        """How many times more points a facet needs to serve this cell as n serve a box's edge.

        The layout spaces them for the whole box, of which the cell may be a small part.
        """
        span = min(np.linalg.norm(np.ptp(facet.x @ self.frame.T, axis=0)) / 2, 1.0)
        return max(1.0, 0.9 * n * span**0.5 / len(facet.x)) if len(self.lo) == 2 else 1.0

    def walls(self, n: int) -> list[Facet]:
        """The cell's part of the domain's boundary, with points enough for collocation."""
        facets = [facet for facet in self.surface(n) if facet.side is not None]
        more = max((self.wanted(facet, n) for facet in facets), default=1.0)
        return facets if more == 1 else self.surface(round(n * more))

    def surface(self, n: int) -> list[Facet]:
        facets = self.layout.surface(self.lo, self.hi, self.region, n)
        return [facet for facet in facets if self.holds(facet.x[len(facet.x) // 2, None])[0]]


class Contact(NamedTuple):
    """Two cells that may share a surface: directly, or across the periodic axis `wrap`."""

    a: Cell
    b: Cell
    wrap: int | None


class Partition:
    """Boxes by tree node, the cells in each, and the level of each cell's patch."""

    def __init__(self, layout: Layout, periodic: Sequence[int]) -> None:
        self.layout, self.periodic = layout, periodic
        d = layout.domain.dimension
        self.corners = np.array([vertex.point for vertex in layout.vertices]).reshape(-1, d)
        self.nodes: list[tuple[int, float, int]] = [(-1, 0.0, 0)]  # axis, cut, first child
        self.leaves = {0: self._cells(*layout.domain.bounds)}
        self.levels = dict.fromkeys(self.leaves[0], 0)

    def copy(self) -> Partition:
        twin = copy.copy(self)
        twin.nodes, twin.leaves, twin.levels = self.nodes[:], {**self.leaves}, {**self.levels}
        return twin

    @property
    def cells(self) -> list[Cell]:
        return [cell for cells in self.leaves.values() for cell in cells]

    def split(self, node: int, axis: int, cut: float) -> list[int]:
        """Cut a leaf's box in two; returns the new leaves that hold any of the domain."""
        if not self.leaves[node][0].lo[axis] < cut < self.leaves[node][0].hi[axis]:
            return [node]
        old = self.leaves.pop(node)
        level = {cell.region: self.levels.pop(cell) for cell in old}
        lo, hi, first = old[0].lo, old[0].hi, len(self.nodes)
        below, above = hi.copy(), lo.copy()
        below[axis] = above[axis] = cut
        self.nodes[node] = (axis, cut, first)
        self.nodes += [(-1, 0.0, 0)] * 2
        for child, box in enumerate([(lo, below), (above, hi)], first):
            if cells := self._cells(*box):
                self.leaves[child] = cells
                self.levels |= {c: level.get(c.region, min(level.values())) for c in cells}
        return [child for child in (first, first + 1) if child in self.leaves]

    def split_all(self, nodes: Sequence[int], axis: int, cut: float) -> list[int]:
        """`split` for each of several leaves."""
        return [child for node in nodes for child in self.split(node, axis, cut)]

    def split_while(self, choose: Callable[[list[Cell]], tuple[int, float] | None]) -> None:
        """Split every box, and its parts, for which `choose` gives an axis and a cut."""
        pending = list(self.leaves)
        while pending:
            node = pending.pop()
            if choice := choose(self.leaves[node]):
                pending += self.split(node, *choice)

    def contacts(self) -> Iterator[Contact]:
        """Every pair of cells in one box, or in boxes with part of a face in common."""
        groups = list(self.leaves.values())
        lo, hi = (np.array([getattr(cells[0], end) for cells in groups]) for end in ("lo", "hi"))
        start, stop = self.layout.domain.bounds
        for i, cells in enumerate(groups):
            yield from (Contact(a, b, None) for a in cells for b in cells if a.region > b.region)
            overlap = np.minimum(hi[i], hi) - np.maximum(lo[i], lo) > 1e-9 * (hi[i] - lo[i])
            for axis in range(len(start)):
                facing = overlap.sum(1) - overlap[:, axis] == len(start) - 1
                wrap = axis if axis in self.periodic and hi[i, axis] == stop[axis] else None
                across = hi[i, axis] if wrap is None else start[axis]
                for j in np.flatnonzero(facing & (lo[:, axis] == across)):
                    yield from (Contact(a, b, wrap) for a in cells for b in groups[j])

    def facets(self, contact: Contact, n: int) -> tuple[Facet, Facet] | None:
        """The shared surface as each of the two cells sees it, with the normal out of the first."""
        if (facets := self._facets(contact, n)) is None:
            return None
        more = max(cell.wanted(facet, n) for cell, facet in zip(contact[:2], facets, strict=True))
        return facets if more == 1 else self._facets(contact, round(n * more))

    def _facets(self, contact: Contact, n: int) -> tuple[Facet, Facet] | None:
        a, b, wrap = contact
        if wrap is None:
            parts = [
                self.layout.contact(lo, hi, a.region, b.lo, b.hi, b.region, math.ceil(n * share))
                for lo, hi, share in self._between_corners(a, b)
            ]
            facet = joined(found) if (found := [part for part in parts if part]) else None
        else:
            lo, hi = np.maximum(a.lo, b.lo), np.minimum(a.hi, b.hi)
            lo[wrap], hi[wrap] = a.lo[wrap], a.hi[wrap]
            side = "xyz"[wrap] + "max"
            ends = [f for f in self.layout.surface(lo, hi, a.region, n) if f.side == side]
            facet = joined(ends) if ends else None
        if facet is None:
            return None
        image = facet.x.copy()
        if wrap is not None:
            image[:, wrap] = b.lo[wrap]
        keep = a.holds(facet.x) & b.holds(image)
        if wrap is not None:
            keep &= self.layout.region(image) == b.region
        shared = Facet(facet.x[keep], facet.w[keep], facet.normal[keep], None, b.region)
        return (shared, dataclasses.replace(shared, x=image[keep])) if keep.any() else None

    def _between_corners(self, a: Cell, b: Cell) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
        """a's box, cut where corners lie on or near its face with b, and each part's share of n.

        Gauss points crowd towards the ends of each part, where the corner's modes need them.
        """
        lo, hi = np.maximum(a.lo, b.lo), np.minimum(a.hi, b.hi)
        if len(lo) != 2 or (hi > lo).all():
            yield a.lo, a.hi, 1.0
            return
        axis = int((hi - lo).argmax())
        length, along = hi[axis] - lo[axis], self.corners[:, axis]
        margin = np.minimum(along - lo[axis], hi[axis] - along)
        near = abs(self.corners[:, 1 - axis] - lo[1 - axis]) < 0.15 * margin
        cuts = np.unique(along[near & (margin > 0.01 * length)])
        cuts = cuts[np.diff(cuts, prepend=-np.inf) > 0.01 * length]
        for start, stop in itertools.pairwise([lo[axis], *cuts, hi[axis]]):
            below, above = a.lo.copy(), a.hi.copy()
            below[axis], above[axis] = start, stop
            yield below, above, max(((stop - start) / length) ** 0.5, 0.5)

    def mosaic(self, patches: Sequence[Patch]) -> Mosaic:
        """This partition as plain data, with a patch for each of `cells`."""
        axes, cuts, children = map(np.array, zip(*self.nodes, strict=True))
        leaves = np.array([node for node, cells in self.leaves.items() for _ in cells])
        regions = np.array([cell.region for cell in self.cells])
        boxes = np.array([(cell.lo, cell.hi) for cell in self.cells])
        return Mosaic(self.layout, axes, cuts, children, leaves, regions, boxes, tuple(patches))

    def _cells(self, lo: np.ndarray, hi: np.ndarray) -> list[Cell]:
        counts = {r: self.layout.islands(lo, hi, r) for r in self.layout.regions_in(lo, hi)}
        return [
            Cell(self.layout, lo, hi, region, island if count > 1 else None)
            for region, count in counts.items()
            for island in range(count)
        ]


def joined(facets: Sequence[Facet]) -> Facet:
    """Several facets as one, with the side and neighbour of the first."""
    x, w, normal = (np.concatenate([getattr(f, k) for f in facets]) for k in ("x", "w", "normal"))
    return Facet(x, w, normal, facets[0].side, facets[0].neighbour)
