"""Quadrature on the cells of a space and on their faces, in batches with equal numbers of points.

Whole boxes take tensor Gauss rules, all at once. Cells that a surface cuts take the layout's exact
rules, one by one. Cells with corner functions take rules that crowd towards the corner.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._problems.geometry import Facet
from .._problems.geometry.records import Array, Indices, Mask
from .._problems.geometry.rules import chunks, gauss, tensor_rule
from .space import DEEPEST, Space

WALL = -1  # in place of the cell beyond a face, or of the side that a face lies on


@dataclass(frozen=True, eq=False)
class Batch:
    """K rows of Q points, each row in one cell or on one face of it. Padding has no weight."""

    cells: Indices  # [K]
    x: Array  # [K, Q, d]
    w: Array  # [K, Q]
    order: int = 0  # if the rows are whole boxes, their Gauss points an axis
    polar: tuple[Array, Array] | None = None  # see `Space.tabulate`
    normals: Array | None = None  # [K, Q, d], out of the cell
    others: Indices | None = None  # [K]: the cell beyond
    sides: Indices | None = None  # [K]: of the domain; between two cells, a periodic one
    faces: Indices | None = None  # [K]: rows with the same number are one face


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
    """Rules as good as `orders` [C] Gauss points an axis, for `cells`, `faces` and `walls`."""

    def __init__(
        self, space: Space, orders: Indices, periodic: Sequence[int], watch: Callable[[], None]
    ) -> None:
        self.space, self.mesh, self.orders, self.watch = space, space.mesh, orders, watch
        self.layout, self.periodic = space.mesh.layout, periodic
        self.plain = space.mesh.whole & (space.corner_of < 0)
        # Rows are batched by degree and order, with those of the higher of a face's two cells.
        self.kinds = space.degrees * 1024 + orders
        self.sides = {name: k for k, name in enumerate(self.layout.domain.sides)}

    @functools.cached_property
    def cells(self) -> list[Batch]:
        tree, batches, d = self.mesh.tree, [], self.space.dimension
        for kind in np.unique(self.kinds[self.plain]).tolist():
            cells = np.flatnonzero(self.plain & (self.kinds == kind))
            lo, hi = (end[self.mesh.leaves[cells]] for end in (tree.lo, tree.hi))
            x, w = tensor_rule(np.zeros(d), np.ones(d), kind % 1024)
            size = (hi - lo)[:, None]
            batches.append(Batch(cells, lo[:, None] + x * size, w * size.prod(2), kind % 1024))
        return batches + self._batches([*map(self._inside, np.flatnonzero(~self.plain).tolist())])

    @property
    def faces(self) -> list[Batch]:
        return self._surfaces[0]

    @property
    def walls(self) -> list[Batch]:
        return self._surfaces[1]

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
    def _surfaces(self) -> tuple[list[Batch], list[Batch]]:
        tree, first, (a, b, axis, wraps) = self.mesh.tree, self._first, self._pairs
        filled, plain = np.diff(first) > 0, np.zeros(len(tree.axes), bool)
        plain[self.mesh.leaves[self.plain]] = True
        lo, hi = np.maximum(tree.lo[a], tree.lo[b]), np.minimum(tree.hi[a], tree.hi[b])
        rows = np.arange(len(a))
        lo[rows, axis] = hi[rows, axis] = tree.hi[a, axis]
        tops = np.array([self.sides.get(f"{name}max", WALL) for name in "xyz"])
        simple = plain[a] & plain[b]
        between = (
            first[a],
            lo,
            hi,
            axis,
            np.ones(len(a)),
            first[b],
            np.where(wraps, tops[axis], WALL),
        )
        faces = self._flat(*_rows(between, simple))

        # A whole box beside a cut one may have a wall on part of that face: ask the layout.
        mixed = np.zeros(len(plain), bool)
        mixed[a[filled[b] & ~plain[b]]] = mixed[b[filled[a] & ~plain[a]]] = True
        easy = plain & ~mixed
        up, down = easy[a] & ~filled[b] & ~wraps, easy[b] & ~filled[a] & ~wraps
        found = [_rows((first[a], lo, hi, axis, np.ones(len(a))), up)]
        found.append(_rows((first[b], lo, hi, axis, -np.ones(len(a))), down))
        for k in set(range(self.space.dimension)) - set(self.periodic):
            for way, end in ((-1.0, tree.lo), (1.0, tree.hi)):
                leaves = np.flatnonzero(easy & (end[:, k] == end[0, k]))
                box = np.stack([tree.lo[leaves], tree.hi[leaves]])
                box[:, :, k] = end[0, k]
                found.append(
                    (first[leaves], *box, np.full(len(leaves), k), np.full(len(leaves), way))
                )
        cells, start, stop, axes, ways = map(np.concatenate, zip(*found, strict=True))
        sides = self.layout.sides_at((start + stop) / 2, axes, ways)
        walls = self._flat(cells, start, stop, axes, ways, np.full(len(cells), WALL), sides)

        rules: list[_Rule] = []
        for i in np.flatnonzero(filled[a] & filled[b] & ~simple).tolist():
            rules += self._between(a[i], b[i], int(axis[i]) if wraps[i] else None)
        for leaf in np.flatnonzero(filled & ~easy).tolist():
            rules += self._within(leaf)
        rules = [self._crowded(rule) for rule in rules]
        faces += self._batches([rule for rule in rules if rule.other != WALL])
        return faces, walls + self._batches([rule for rule in rules if rule.other == WALL])

    def _flat(
        self,
        cells: Indices,
        lo: Array,
        hi: Array,
        axes: Indices,
        ways: Array,
        others: Indices,
        sides: Indices,
    ) -> list[Batch]:
        """Tensor rules on the flat boxes lo, hi, with normals of `ways` along `axes`."""
        d, batches = self.space.dimension, []
        kinds = np.maximum(self.kinds[cells], self.kinds[np.where(others < 0, cells, others)])
        for kind in np.unique(kinds).tolist():
            rows = np.flatnonzero(kinds == kind)
            x, w = zip(
                *(tensor_rule(np.zeros(d), 1 - e, kind % 1024) for e in np.eye(d)), strict=True
            )
            size, normal = (hi - lo)[rows], np.eye(d)[axes[rows]]
            points = lo[rows, None] + np.stack(x)[axes[rows]] * size[:, None]
            weights = w[0] * (size + normal).prod(1)[:, None]
            normals = np.broadcast_to((normal * ways[rows, None])[:, None], points.shape)
            extra = normals, others[rows], sides[rows], np.arange(len(rows))
            batches.append(Batch(cells[rows], points, weights, 0, None, *extra))
        return batches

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

    def _batches(self, rules: list[_Rule]) -> list[Batch]:
        """Rules of any lengths, in rows of one length for each kind."""
        groups: dict[tuple[int, bool], list[_Rule]] = defaultdict(list)
        for rule in rules:
            cells = [rule.cell] if rule.other == WALL else [rule.cell, rule.other]
            groups[self.kinds[cells].max(), self.space.corner_of[cells].max() >= 0].append(rule)
        return [_batch(group, enriched) for (_, enriched), group in groups.items()]


def _rows(columns: tuple[Any, ...], chosen: Mask) -> tuple[Any, ...]:
    return tuple(column[chosen] for column in columns)


def _batch(rules: list[_Rule], enriched: bool) -> Batch:
    counts = np.array([len(rule.w) for rule in rules])
    sizes = np.unique(counts)[-32:]  # each row costs about as much as 16 more points would
    size = sizes[(-(-counts // sizes[:, None]) * (sizes[:, None] + 16)).sum(1).argmin()]
    rows, index, real = chunks(np.repeat(np.arange(len(rules)), counts), int(size))

    def points(parts: list) -> Array:
        return np.concatenate(parts)[index]

    cells, others, sides = np.array([(r.cell, r.other, r.side) for r in rules])[rows].T
    batch = Batch(cells, points([r.x for r in rules]), points([r.w for r in rules]) * real)
    if enriched:
        polar = [rule.polar or (rule.x, 0 * rule.w) for rule in rules]
        batch = replace(batch, polar=(points([p[0] for p in polar]), points([p[1] for p in polar])))
    if rules[0].normals is None:
        return batch
    normals = points([rule.normals for rule in rules])
    return replace(batch, normals=normals, others=others, sides=sides, faces=rows)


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
