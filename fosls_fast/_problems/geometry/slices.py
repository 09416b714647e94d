"""Volumes in space, bounded by the faces of boxes and by spheres, integrated slice by slice."""

import math
from collections.abc import Callable, Iterator
from itertools import combinations, pairwise
from typing import Any

import numpy as np

from . import trapezoids
from .arrays import lattice, probes, subdivide
from .edges import circle_intersections
from .partition import Partition, per_box
from .records import Array, Indices
from .rules import FINE, Rule, Span, count, groups, join, pick, root_rule, surface_count
from .scene import Scene
from .shapes import Round
from .sphere import Cut, CutSphere, enclosing
from .trapezoids import Graph, Trapezoid

SPHERE = -1  # in place of the axis that a flat face is normal to
_CROWD = 3  # the most shapes that are sliced together, where they can be parted


class Slices(Partition):
    """The surfaces are the faces of all the shapes, hidden parts included."""

    def __init__(self, scene: Scene) -> None:
        rows = []
        for k in scene.relevant.tolist():
            shape, lo, hi = scene.shapes[k], scene.lo[k], scene.hi[k]
            if isinstance(shape, Round):
                rows.append((k, SPHERE, lo, hi, shape.center, shape.radius, scene.side(k, 0)))
                continue
            for face in range(6):
                flat = _flatten(lo, hi, face // 2, (lo, hi)[face % 2][face // 2])
                rows.append((k, face // 2, *flat, lo, 0.0, scene.side(k, face)))
        *columns, names = zip(*rows, strict=True)
        self.shapes, self.axes, lo, hi, self.centers, self.radii = map(np.array, columns)
        super().__init__(scene, lo, hi, list(names))

    def near(self, lo: Array, hi: Array, margin: float | Array) -> Indices:
        k = super().near(lo, hi, margin)
        crossed = _crossed(lo - margin, hi + margin, self.centers[k], self.radii[k])
        return k[(self.axes[k] != SPHERE) | crossed]

    def _within(self, lo: Array, hi: Array, region: int) -> tuple[Array, Array] | None:
        """The part of a box that a region can reach."""
        shapes = [0, self.scene.roots[region]]
        lo, hi = (
            np.maximum(lo, self.scene.lo[shapes].max(0)),
            np.minimum(hi, self.scene.hi[shapes].min(0)),
        )
        return (lo, hi) if (hi - lo > self.tol).all() else None

    @per_box
    def _sphere(self, lo: Array, hi: Array, k: int) -> CutSphere:
        center, radius = self.centers[k], float(self.radii[k])
        near = self.near(np.maximum(lo, self.lo[k]), np.minimum(hi, self.hi[k]), -self.tol)
        cuts: list[Cut] = []
        for j in near[_crossed(self.lo[near], self.hi[near], center, radius)]:
            if (axis := self.axes[j]) != SPHERE:
                cuts.append(
                    (np.eye(3)[axis], self.lo[j, axis] - center[axis], self.lo[j], self.hi[j])
                )
            elif (distance := math.dist(self.centers[j], center)) > self.tol:
                offset = (
                    distance + (radius - self.radii[j]) * (radius + self.radii[j]) / distance
                ) / 2
                cuts.append(((self.centers[j] - center) / distance, offset, lo, hi))
        return CutSphere(center, radius, lo, hi, cuts, self.tol)

    def _section(
        self, lo: Array, hi: Array, axis: int, c: float, label: Callable[[Array], Indices]
    ) -> dict[int, list[Trapezoid]]:
        """The trapezoids, in the other two coordinates, of the slice through a box at height c."""
        u, v = (k for k in range(3) if k != axis)
        near = self.through(*_flatten(lo, hi, axis, c))
        breaks = self.lo[near[self.axes[near] == u], u].tolist()
        lines = [(self.lo[k, u], self.hi[k, u], self.lo[k, v]) for k in near[self.axes[near] == v]]
        graphs = [(left, right, Graph(0.0, y)) for left, right, y in lines]
        circles = []
        for k in near[self.axes[near] == SPHERE]:
            center, radius = self.centers[k].tolist(), float(self.radii[k])
            if (radius := _half_chord(radius, c - center[axis], self.tol)) > 0:
                x, y = center[u], center[v]
                circles.append((complex(x, y), radius))
                graphs += [(x - radius, x + radius, Graph(x, y, 0.0, r)) for r in (-radius, radius)]
                for height in lo[v], hi[v], *(line[2] for line in lines):
                    if half := _half_chord(radius, height - y, self.tol):
                        breaks += [x - half, x + half]
        for p, q in combinations(circles, 2):
            breaks += [z.real for z in circle_intersections(*p, *q, self.tol)]

        def label_slice(x: Array) -> Indices:
            return label(lift(x, axis, c))

        return trapezoids.sweep(
            (lo[u], lo[v]), (hi[u], hi[v]), graphs, breaks, label_slice, self.tol
        )

    def _slice(self, lo: Array, hi: Array, axis: int, c: float, region: int) -> list[Trapezoid]:
        return self._section(lo, hi, axis, c, self.scene.label).get(region, [])

    @per_box
    def _levels(self, lo: Array, hi: Array, axis: int) -> tuple[Array, list[Span]]:
        """The heights between which slices vary smoothly, and the shadows of all circles."""
        near = self.through(lo, hi)
        levels, spans = self.lo[near[self.axes[near] == axis], axis].tolist(), []
        for k in near[self.axes[near] == SPHERE].tolist():
            more_levels, more_spans = self._sphere(lo, hi, k).levels(axis)
            levels += more_levels
            spans += more_spans
        return subdivide(lo[axis], hi[axis], levels, self.tol), spans

    def _axis(self, lo: Array, hi: Array) -> int:
        """The axis along which a box has fewest layers."""
        return min(range(3), key=lambda axis: len(self._levels(lo, hi, axis)[0]))

    def _slices(
        self, lo: Array, hi: Array, region: int, n: int
    ) -> Iterator[tuple[int, float, float, list[Trapezoid]]]:
        """The axis, height, weight and trapezoids of each slice in a rule of order n."""
        axis = self._axis(lo, hi)
        breaks, spans = self._levels(lo, hi, axis)
        areas = np.array(
            [trapezoids.area(self._slice(lo, hi, axis, c, region)) for c in probes(breaks)]
        )
        depths = np.diff(breaks) * (areas > 0)
        for (a, b), area in zip(pairwise(breaks.tolist()), areas, strict=True):
            if area > 0:
                share = (b - a) * max(1 / depths.sum(), area / (areas @ depths))
                heights, weights = root_rule(a, b, count(n, share), n, enclosing(spans, a, b))
                for c, w in zip(heights.tolist(), weights.tolist(), strict=True):
                    if found := self._slice(lo, hi, axis, c, region):
                        yield axis, c, w, found

    def _reach(self, lo: Array, hi: Array, axis: int, region: int, way: int) -> float | None:
        """Where a region starts along an axis, coming from below (way = 1) or above (-1)."""
        breaks = self._levels(lo, hi, axis)[0][::way]
        for start, c in zip(breaks.tolist(), probes(breaks).tolist(), strict=False):
            if self._slice(lo, hi, axis, c, region):
                return float(start)
        return None

    @per_box
    def regions_in(self, lo: Array, hi: Array) -> list[int]:
        roots = self.scene.roots
        reached = ((self.scene.lo[roots] < hi) & (self.scene.hi[roots] > lo)).all(1)
        boxes = {
            r: box for r in np.flatnonzero(reached).tolist() if (box := self._within(lo, hi, r))
        }
        if not boxes:
            return []
        # A few points show most regions; slices settle the rest.
        corners = np.array(list(boxes.values()))
        x = lattice(corners[:, 0], corners[:, 1], 32)
        seen = self.scene.label(x.reshape(-1, 3)).reshape(len(boxes), -1)
        return [
            region
            for (region, box), labels in zip(boxes.items(), seen, strict=True)
            if region in labels or self._reach(*box, 2, region, 1) is not None
        ]

    def _apart(self, lo: Array, hi: Array) -> Iterator[tuple[Array, Array]]:
        """Smaller boxes that few shapes cut; else every shape would add slices through the rest."""
        near = self.through(lo, hi)

        def crowd(k: Indices) -> int:
            return len(set(self.shapes[k].tolist()))

        if (total := crowd(near)) > _CROWD:
            for axis in np.argsort(lo - hi):
                starts, stops = self.lo[near, axis], self.hi[near, axis]
                cuts = subdivide(lo[axis], hi[axis], [starts, stops], self.tol)[1:-1]
                for c in cuts[len(cuts) // 2 :][:1]:
                    parts = crowd(near[starts < c - self.tol]), crowd(near[stops > c + self.tol])
                    if max(parts) < total and sum(parts) <= 1.5 * total:
                        floor, ceiling = _flatten(lo, hi, axis, c)
                        yield from self._apart(lo, ceiling)
                        yield from self._apart(floor, hi)
                        return
        yield lo, hi

    def quadrature(self, lo: Array, hi: Array, region: int, n: int) -> Rule:
        rules = []
        if box := self._within(lo, hi, region):
            for a, b in self._apart(*box):
                order = surface_count(n, ((b - a) / (box[1] - box[0])).max())
                for axis, c, weight, found in self._slices(a, b, region, order):
                    x, w = trapezoids.integrate(found, order)
                    rules.append((lift(x, axis, c), weight * w))
        return join(rules, 3)

    def scatter(self, u: Array) -> Array:
        slices = list(self._slices(self.scene.lo[0], self.scene.hi[0], 0, 4 * FINE))
        volumes = np.array([w * trapezoids.area(found) for _, _, w, found in slices])
        x = np.empty(u.shape)
        for k, i in groups(pick(volumes, u[:, 0])[0]):
            axis, c, _, found = slices[k]
            x[i] = lift(trapezoids.scatter(found, u[i, 1:]), axis, c)
        return x

    def bounds(self) -> tuple[Array, Array]:
        box = self.scene.lo[0], self.scene.hi[0]
        lo, hi = ([self._reach(*box, axis, 0, way) for axis in range(3)] for way in (1, -1))
        return np.array(lo), np.array(hi)


def _flatten(lo: Array, hi: Array, axis: int, c: float) -> tuple[Array, Array]:
    lo, hi = lo.copy(), hi.copy()
    lo[axis] = hi[axis] = c
    return lo, hi


def lift(x: Array, axis: int, c: float) -> Array:
    """Points of a slice as points of space."""
    return np.concatenate([x[:, :axis], np.full((len(x), 1), c), x[:, axis:]], 1)


def _crossed(lo: Array, hi: Array, center: Array, radius: Array | float) -> Any:
    """Whether the surface of each sphere meets each box."""
    nearest = np.maximum(np.maximum(lo - center, center - hi), 0)
    farthest = np.maximum(hi - center, center - lo)
    return ((nearest**2).sum(-1) <= radius**2) & ((farthest**2).sum(-1) >= radius**2)


def _half_chord(radius: float, offset: float, tol: float) -> float:
    """Zero for a line or plane that only touches, or misses."""
    return math.sqrt((radius - offset) * (radius + offset)) if radius - abs(offset) > tol else 0.0
