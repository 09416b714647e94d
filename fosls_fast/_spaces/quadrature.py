"""Quadrature on the cells of a space and on their faces, in rows of any length.

Whole boxes take tensor Gauss rules, all at once. Cells that a surface cuts take the layout's exact
rules, one by one. Cells with corner functions take rules that crowd towards the corner.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .._problems.geometry import Facet
from .._problems.geometry.records import Array, Indices, Mask
from .._problems.geometry.rules import gauss, tensor_rule
from .boxes import BoxFaces
from .space import DEEPEST, Space
from .table import Points

WALL = -1  # in place of the cell beyond a face, or of the side that a face lies on


class Surfaces(NamedTuple):
    """A row for each face between two cells, and then in `near` for each piece of a wall."""

    near: Points
    far: Points
    normals: Array  # [d, P], out of the near cell
    sides: Indices  # of the domain, by row; between two cells, a periodic one
    boxes: BoxFaces  # the faces that have no row


@dataclass(frozen=True, eq=False)
class _Rule:
    """The points of one cell or face."""

    cell: int
    x: Array
    w: Array
    normals: Array | None = None
    other: int = WALL
    side: int = WALL
    polar: tuple[Array, Array] | None = None


class Quadrature:
    """Rules as good as `orders` [C] Gauss points an axis, for the `cells` and their `surfaces`.

    Whole boxes may have other `inner` orders, and a face between two `uniform` ones has no points.
    """

    def __init__(
        self,
        space: Space,
        orders: Indices,
        periodic: Sequence[int],
        watch: Callable[[], None],
        inner: Indices | None = None,
        uniform: Mask | bool = False,
    ) -> None:
        self._inner = orders if inner is None else inner
        self.uniform = space.plain & uniform
        self.space, self.mesh, self.orders, self.watch = space, space.mesh, orders, watch
        self.layout, self.periodic = space.mesh.layout, periodic
        self.plain = space.plain
        self.sides = {name: k for k, name in enumerate(self.layout.domain.sides)}

    @functools.cached_property
    def cells(self) -> Points:
        """A row for each plain cell, and then for each other one."""
        tree, cells = self.mesh.tree, np.flatnonzero(self.plain)
        lo, hi = tree.lo[self.mesh.leaves[cells]], tree.hi[self.mesh.leaves[cells]]
        boxes = _tensor_rules(cells, lo, hi, self._inner[cells], self.space.dimension)
        return _joined(boxes, [*map(self._inside, np.flatnonzero(~self.plain).tolist())])

    def _order(self, *cells: int) -> int:
        """For the layout's rules, which thin out on small pieces. Even, so that more are reused."""
        some, space = list(cells), self.space
        degree = int(space.degrees[some].max())
        # What the polynomials leave of a corner function is like one of a far higher degree.
        more = (degree if space.dimension == 2 else 1) if space.corner_of[some].max() >= 0 else 0
        return (max(int(self.orders[some].max()), degree + 2) + more + 1) // 2 * 2

    def _inside(self, cell: int) -> _Rule:
        self.watch()
        if self._corner(cell) is not None:
            return self._cone(cell)
        (lo, hi), island = self.mesh.box(cell), int(self.mesh.islands[cell])
        arguments = int(self.mesh.regions[cell]), self._order(cell), None if island < 0 else island
        return _Rule(cell, *self._ask(self.layout.quadrature, lo, hi, *arguments))

    def _ask(self, method: Callable[..., Any], *arguments: Any) -> Any:
        key = [a.tobytes() if isinstance(a, np.ndarray) else a for a in arguments]
        return self.layout.remembered((method.__name__, *key), method, *arguments)

    @functools.cached_property
    def _pairs(self) -> tuple[Indices, Indices, Indices, Mask]:
        """Leaves that face each other, the axis, and whether they do so round a periodic one."""
        tree = self.mesh.tree
        a, b, axis = tree.neighbours(self.periodic, self.layout.tol)
        return a, b, axis, tree.hi[a, axis] != tree.lo[b, axis]

    @functools.cached_property
    def _first(self) -> Indices:
        """The first cell of each node, and after the last node the number of cells."""
        return np.searchsorted(self.mesh.leaves, np.arange(len(self.mesh.tree.axes) + 1))

    @functools.cached_property
    def surfaces(self) -> Surfaces:
        tree, first, (a, b, axis, wraps) = self.mesh.tree, self._first, self._pairs
        filled, plain = np.diff(first) > 0, np.zeros(len(tree.axes), bool)
        plain[self.mesh.leaves[self.plain]] = True
        lo, hi = np.maximum(tree.lo[a], tree.lo[b]), np.minimum(tree.hi[a], tree.hi[b])
        rows, d = np.arange(len(a)), self.space.dimension
        lo[rows, axis] = hi[rows, axis] = tree.hi[a, axis]
        simple = plain[a] & plain[b]

        # A whole box beside a cut one may have a wall on part of that face: ask the layout.
        mixed = np.zeros(len(plain), bool)
        mixed[a[filled[b] & ~plain[b]]] = mixed[b[filled[a] & ~plain[a]]] = True
        easy = plain & ~mixed
        up, down = easy[a] & ~filled[b] & ~wraps, easy[b] & ~filled[a] & ~wraps
        rules: list[_Rule] = []
        for i in np.flatnonzero(filled[a] & filled[b] & ~simple).tolist():
            rules += self._between(a[i], b[i], int(axis[i]) if wraps[i] else None)
        for leaf in np.flatnonzero(filled & ~easy).tolist():
            rules += self._within(leaf)
        rules = [self._crowded(rule) for rule in rules]

        bare = simple & ~wraps
        bare[bare] = self.uniform[first[a[bare]]] & self.uniform[first[b[bare]]]
        boxes = BoxFaces(self.space, first[[a[bare], b[bare]]], axis[bare], lo[bare], hi[bare])
        simple &= ~bare

        # The flat faces of whole boxes: between two, on a leaf outside, and on the bounding box.
        ends = np.stack([tree.lo, tree.hi])
        outer = (ends == ends[:, :1]) & easy[:, None]
        outer[:, :, list(self.periodic)] = False
        end, leaves, across = np.nonzero(outer)
        box = ends[:, leaves]
        box[:, np.arange(len(leaves)), across] = ends[end, 0, across]
        some = np.concatenate([rows[simple], rows[up], rows[down]])
        cells = first[np.concatenate([a[simple], a[up], b[down], leaves])]
        lo, hi = np.vstack([lo[some], box[0]]), np.vstack([hi[some], box[1]])
        axes = np.concatenate([axis[some], across])
        ways = np.concatenate([1.0 - 2 * down[some], 2.0 * end - 1])
        others, walls = first[b[simple]], slice(int(simple.sum()), None)
        tops = np.array([self.sides.get(f"{name}max", WALL) for name in "xyz"])
        sides = np.concatenate(
            [
                np.where(wraps, tops[axis], WALL)[simple],
                self.layout.sides_at((lo + hi)[walls] / 2, axes[walls], ways[walls]),
            ]
        )
        orders = self.orders[cells]
        orders[: len(others)] = np.maximum(orders[: len(others)], self.orders[others])
        flat = _tensor_rules(cells, lo, hi, orders, axes)
        normals = (np.eye(d)[:, axes] * ways).repeat(flat.counts, 1)

        # Other rules go between those faces and those walls, with their own faces first.
        rules.sort(key=lambda rule: rule.other == WALL)
        near, split = _joined(flat, rules, len(others)), flat.counts[: len(others)].sum()
        more = [np.reshape(rule.normals, (-1, d)).T for rule in rules]  # type: ignore[arg-type]
        normals = np.hstack([normals[:, :split], *more, normals[:, split:]])
        sides = _insert(sides, len(others), [[rule.side for rule in rules]])
        others = _insert(others, len(others), [[r.other for r in rules if r.other != WALL]])
        counts = near.counts[: len(others)]
        far = Points(others, counts, *(p if p is None else p[: counts.sum()] for p in near[2:]))  # type: ignore[arg-type]
        if self.periodic:
            across = (sides[: len(others)] != WALL).repeat(counts) & (
                normals[:, : len(far.w)] > 0.5
            )
            far = far._replace(x=np.where(across.T, tree.lo[0], far.x))
        return Surfaces(near, far, normals, sides, boxes)

    def _pieces(self, leaf: int) -> Iterator[tuple[int, int]]:
        """The region and the first cell of each piece of a leaf."""
        for cell in range(self._first[leaf], self._first[leaf + 1]):
            if self.mesh.islands[cell] <= 0:
                yield int(self.mesh.regions[cell]), cell

    def _face_order(self, *cells: int) -> int:
        """In the plane points on faces are cheap, and a small cell needs as many as a large one."""
        return self._order(*cells) + (self.space.degrees[list(cells)].max() // 4 * 2 + 4) * (
            self.space.dimension == 2
        )

    def _within(self, leaf: int) -> Iterator[_Rule]:
        """A leaf's walls, and the interfaces inside it."""
        self.watch()
        lo, hi = self.mesh.tree.lo[leaf], self.mesh.tree.hi[leaf]
        pieces = dict(self._pieces(leaf))
        wrapped = {f"{'xyz'[k]}{end}" for k in self.periodic for end in ("min", "max")}
        for region, cell in pieces.items():
            n = self._face_order(cell)
            for facet in self._ask(self.layout.surface, lo, hi, region, n):
                if facet.side is not None and facet.side not in wrapped:
                    yield from self._share(facet, cell, WALL, self.sides[facet.side])
                elif 0 <= facet.neighbour < region and facet.neighbour in pieces:
                    on_box = abs(facet.x[:, None] - [lo, hi]).max(0) <= self.layout.tol
                    if not (on_box & (abs(facet.normal[0]) > 0.5)).any():
                        yield from self._share(facet, cell, pieces[facet.neighbour])

    def _between(self, a: int, b: int, wrap: int | None) -> Iterator[_Rule]:
        """The faces between two leaves."""
        self.watch()
        tree, layout = self.mesh.tree, self.layout
        for region, cell in self._pieces(a):
            for beyond, other in self._pieces(b):
                n, boxes = (
                    self._face_order(cell, other),
                    (tree.lo[a], tree.hi[a], tree.lo[b], tree.hi[b]),
                )
                if wrap is None:
                    facet = self._ask(layout.contact, *boxes[:2], region, *boxes[2:], beyond, n)
                    yield from self._share(facet, cell, other) if facet else ()
                    continue
                lo, hi = np.maximum(boxes[0], boxes[2]), np.minimum(boxes[1], boxes[3])
                lo[wrap], hi[wrap], top = tree.lo[a, wrap], tree.hi[a, wrap], "xyz"[wrap] + "max"
                for facet in self._ask(layout.surface, lo, hi, region, n):
                    image = np.where(np.arange(len(lo)) == wrap, tree.lo[0], facet.x)
                    if facet.side == top and (kept := layout.region(image) == beyond).any():
                        part = Facet(facet.x[kept], facet.w[kept], facet.normal[kept], top, beyond)
                        yield from self._share(part, cell, other, self.sides[top], image[kept])

    def _share(
        self, facet: Facet, cell: int, other: int, side: int = WALL, image: Array | None = None
    ) -> Iterator[_Rule]:
        """A facet between two pieces, given by their first cells, shared among their islands."""
        mesh = self.mesh
        x = facet.x if other != WALL else self.layout.within(facet.x, facet.normal)
        if mesh.islands[cell] < 0 and (other == WALL or mesh.islands[other] < 0):
            yield _Rule(cell, x, facet.w, facet.normal, other, side)
            return
        owners = np.tile([[cell], [other]], len(x))
        for row, first, points in zip(
            owners, (cell, other), (x, x if image is None else image), strict=True
        ):
            if first != WALL and mesh.islands[first] >= 0:
                row += self.layout.island(*mesh.box(first), mesh.regions[first], points)
        for own, beyond in np.unique(owners, axis=1).T.tolist():
            kept = (owners[0] == own) & (owners[1] == beyond)
            yield _Rule(own, x[kept], facet.w[kept], facet.normal[kept], beyond, side)

    def _corner(self, *cells: int) -> tuple[Array, Array, Array] | None:
        """The corner of the first of these cells that has one, and a rule in depth towards it."""
        for cell in cells:
            corners, row = self.space.corners, -1 if cell == WALL else self.space.corner_of[cell]
            if corners is not None and row >= 0 and (least := float(corners.terms[row, 0, 0])) > 0:
                return corners.points[row], *_radial(self._order(cell), least)
        return None

    def _crowded(self, rule: _Rule) -> _Rule:
        """A face's rule or, if it runs straight out of a corner, one that crowds towards that."""
        if (corner := self._corner(rule.cell, rule.other)) is None or rule.normals is None:
            return rule
        point, depth, weights = corner
        length = rule.w.sum()
        end = 2 * (rule.w @ (rule.x - point)) / length
        radial = abs(end @ rule.normals[0]) < 1e-5 * length
        if not radial or abs(np.linalg.norm(end) / length - 1) > 1e-5:
            return rule
        end -= (end @ rule.normals[0]) * rule.normals[0]
        offsets, normals = np.tile(end, (len(depth), 1)), np.tile(rule.normals[0], (len(depth), 1))
        x = self._points(point, offsets, depth)
        x = x if rule.other != WALL else self.layout.within(x, normals)
        w = length * weights * np.exp(depth.clip(DEEPEST))
        return replace(rule, x=x, w=w, normals=normals, polar=(offsets, depth))

    def _cone(self, cell: int) -> _Rule:
        """A cell at a corner as the cone from that over the far sides of its box."""
        corner, (lo, hi) = self._corner(cell), self.mesh.box(cell)
        assert corner is not None
        (point, depth, weights), region = corner, int(self.mesh.regions[cell])
        ends, areas = [], []
        for axis in range(2):
            far = (lo if point[axis] > (lo + hi)[axis] / 2 else hi)[axis]
            side = (np.where(np.arange(2) == axis, far, end) for end in (lo, hi))
            x, w = self._ask(self.layout.section, *side, axis, region, self._face_order(cell))
            if (island := self.mesh.islands[cell]) >= 0 and len(x):
                x, w = (part[self.layout.island(lo, hi, region, x) == island] for part in (x, w))
            ends.append(x - point)
            areas.append(w * abs(far - point[axis]))
        offsets = np.tile(np.concatenate(ends), (len(depth), 1))
        w = np.outer(weights * np.exp(2 * depth.clip(DEEPEST)), np.concatenate(areas)).ravel()
        depth = depth.repeat(len(w) // len(depth))
        return _Rule(cell, self._points(point, offsets, depth), w, polar=(offsets, depth))

    def _points(self, corner: Array, offsets: Array, depth: Array) -> Array:
        """Where data are read: never at the corner itself, at which they may have no value."""
        nearest = 8 * self.layout.tol / abs(offsets).max(1)
        return corner + offsets * np.maximum(np.exp(depth), nearest.clip(max=1e-3))[:, None]


@functools.lru_cache(maxsize=64)
def _unit_rules(d: int, most: int) -> tuple[Array, Array, Indices]:
    """The Gauss rules on the unit cube and its faces, end to end: points, weights and starts.

    Rule n(d + 1) + k has n + 1 points on each axis but the k-th.
    """
    ends = 1 - np.eye(d + 1, d)
    x, w = zip(*(tensor_rule(0 * hi, hi, n + 1) for n in range(most) for hi in ends), strict=True)
    return np.concatenate(x), np.concatenate(w), np.cumsum([0, *map(len, w)])


def _tensor_rules(cells: Indices, lo: Array, hi: Array, orders: Indices, axes: Any) -> Points:
    """Gauss rules on boxes that are flat along `axes`, or along none where that is d."""
    d, size = lo.shape[1], hi - lo
    x, w, starts = _unit_rules(d, int(orders.max(initial=1)))
    rule = (orders - 1) * (d + 1) + axes
    counts = starts[rule + 1] - starts[rule]
    index = np.arange(counts.sum()) + (starts[rule + 1] - counts.cumsum()).repeat(counts)
    x, measures = x.take(index, 0), (size + np.eye(d + 1, d)[axes]).prod(1)
    x *= size.repeat(counts, 0)
    x += lo.repeat(counts, 0)
    return Points(cells, counts, x, w[index] * measures.repeat(counts))


def _insert(whole: Any, at: int, parts: list[Any]) -> Any:
    return np.concatenate([whole[:at], *filter(len, parts), whole[at:]])


def _joined(boxes: Points, rules: list[_Rule], row: int | None = None) -> Points:
    """The boxes' rows, with those of some rules before this row, or else at the end."""
    if not rules:
        return boxes
    row = len(boxes.cells) if row is None else row
    at, x, w = boxes.counts[:row].sum(), [rule.x for rule in rules], [rule.w for rule in rules]
    cells = _insert(boxes.cells, row, [[rule.cell for rule in rules]])
    counts = _insert(boxes.counts, row, [[*map(len, w)]])
    points = Points(cells, counts, _insert(boxes.x, at, x), _insert(boxes.w, at, w))
    if not any(rule.polar for rule in rules):
        return points
    offsets, depth = zip(*(rule.polar or (rule.x, 0 * rule.w) for rule in rules), strict=True)
    return points._replace(
        offsets=_insert(boxes.x, at, [*offsets]), depth=_insert(0 * boxes.w, at, [*depth])
    )


@functools.lru_cache(maxsize=256)
def _radial(order: int, exponent: float) -> tuple[Array, Array]:
    """Depths log t and weights for ∫ f d(log t) over 0 < t < 1, where f fades as t^exponent.

    The outer part is a Gauss rule in t, for the polynomials. Panels in log t then grow
    geometrically, which integrates every e^(a log t) equally well.
    """
    t, w = gauss(order + 2)
    t, w = np.r_[0.25 + 0.75 * t, 0.05 + 0.2 * t], np.r_[0.75 * w, 0.2 * w]
    order += round(-6 * math.log10(min(exponent, 1)))  # a function's parts cancel to a share a²
    count = math.ceil(math.log(min(3 * order, 40) / min(exponent, 1) / math.log(20), 2))
    edges, (s, ws) = math.log(0.05) * 2.0 ** np.arange(count + 1), gauss(min(order, 18))
    depth = edges[:-1, None] + np.diff(edges)[:, None] * s
    return np.r_[np.log(t), depth.ravel()], np.r_[w / t, np.outer(-np.diff(edges), ws).ravel()]
