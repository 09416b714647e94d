"""Regions of space, bounded by the faces of boxes and by spheres, and integrated by slices."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import combinations, pairwise, product
from typing import Any

import numpy as np

from . import trapezoids
from .arrays import distinct, lattice, probes, subdivide
from .edges import circle_intersections
from .partition import Partition, per_box
from .records import OUTSIDE, Array, Facet, Indices, Wall
from .rules import FINE, Rule, Span, count, groups, join, pick, root_rule, surface_count
from .scene import Scene
from .shapes import Round
from .sphere import Cut, CutSphere, enclosing
from .trapezoids import Graph, Trapezoid

_SPHERE = -1  # in place of the axis that a flat face is normal to


class Space(Partition):
    """The surfaces are the faces of all the shapes, hidden parts included."""

    def __init__(self, scene: Scene) -> None:
        rows = []
        for k in scene.relevant.tolist():
            shape, lo, hi = scene.shapes[k], scene.lo[k], scene.hi[k]
            if isinstance(shape, Round):
                rows.append((k, _SPHERE, lo, hi, shape.center, shape.radius, scene.side(k, 0)))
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
        return k[(self.axes[k] != _SPHERE) | crossed]

    def _within(self, lo: Array, hi: Array, region: int) -> tuple[Array, Array] | None:
        """The part of a box that a region can reach."""
        shapes = [0, self.scene.roots[region]]
        lo, hi = (
            np.maximum(lo, self.scene.lo[shapes].max(0)),
            np.minimum(hi, self.scene.hi[shapes].min(0)),
        )
        return (lo, hi) if (hi - lo > self.tol).all() else None

    # Volumes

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
        for k in near[self.axes[near] == _SPHERE]:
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
            return label(_lift(x, axis, c))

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
        for k in near[self.axes[near] == _SPHERE].tolist():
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

    def quadrature(self, lo: Array, hi: Array, region: int, n: int) -> Rule:
        rules = []
        if box := self._within(lo, hi, region):
            for axis, c, weight, found in self._slices(*box, region, n):
                x, w = trapezoids.integrate(found, n)
                rules.append((_lift(x, axis, c), weight * w))
        return join(rules, 3)

    def scatter(self, u: Array) -> Array:
        slices = list(self._slices(self.scene.lo[0], self.scene.hi[0], 0, 4 * FINE))
        volumes = np.array([w * trapezoids.area(found) for _, _, w, found in slices])
        x = np.empty(u.shape)
        for k, i in groups(pick(volumes, u[:, 0])[0]):
            axis, c, _, found = slices[k]
            x[i] = _lift(trapezoids.scatter(found, u[i, 1:]), axis, c)
        return x

    def bounds(self) -> tuple[Array, Array]:
        box = self.scene.lo[0], self.scene.hi[0]
        lo, hi = ([self._reach(*box, axis, 0, way) for axis in range(3)] for way in (1, -1))
        return np.array(lo), np.array(hi)

    # Surfaces. The label of a point on one encodes the regions behind it and ahead of it.

    def _code(self, behind: Any, ahead: Any) -> Any:
        return (behind + 1) * (len(self.scene.roots) + 1) + ahead + 1

    def _decode(self, code: int) -> tuple[int, int]:
        behind, ahead = divmod(code, len(self.scene.roots) + 1)
        return behind - 1, ahead - 1

    def _label_flat(self, k: int, x: Array) -> Indices:
        return self._label(k, x, np.eye(3)[self.axes[k]])

    def _label_sphere(self, k: int, normal: Array) -> Indices:
        return self._label(k, self.centers[k] + self.radii[k] * normal, normal)

    def _label(self, k: int | Indices, x: Array, normal: Array) -> Indices:
        behind, ahead, owner = self.scene.across(x, normal)
        return np.where(owner == self.shapes[k], self._code(behind, ahead), -1)

    @per_box
    def _sphere(self, lo: Array, hi: Array, k: int) -> CutSphere:
        center, radius = self.centers[k], float(self.radii[k])
        near = self.near(np.maximum(lo, self.lo[k]), np.minimum(hi, self.hi[k]), -self.tol)
        cuts: list[Cut] = []
        for j in near[_crossed(self.lo[near], self.hi[near], center, radius)]:
            if (axis := self.axes[j]) != _SPHERE:
                cuts.append(
                    (np.eye(3)[axis], self.lo[j, axis] - center[axis], self.lo[j], self.hi[j])
                )
            elif (distance := math.dist(self.centers[j], center)) > self.tol:
                offset = (
                    distance + (radius - self.radii[j]) * (radius + self.radii[j]) / distance
                ) / 2
                cuts.append(((self.centers[j] - center) / distance, offset, lo, hi))
        return CutSphere(center, radius, lo, hi, cuts, self.tol)

    @per_box
    def _patches(self, lo: Array, hi: Array, k: int) -> dict[int, list[Any]]:
        """By label, the trapezoids of a flat surface or the zones of a sphere within a box."""
        if (axis := self.axes[k]) == _SPHERE:
            return self._sphere(lo, hi, k).zones(partial(self._label_sphere, k))
        lo, hi = np.maximum(lo, self.lo[k]), np.minimum(hi, self.hi[k])
        if (np.delete(hi - lo, axis) <= self.tol).any():
            return {}
        found = self._section(lo, hi, axis, self.lo[k, axis], partial(self._label_flat, k))
        return {code: patch for code, patch in found.items() if code >= 0}

    def _bands(self, lo: Array, hi: Array, k: int, code: int, n: int) -> Array:
        zones = self._patches(lo, hi, k)[code]
        return self._sphere(lo, hi, k).bands(zones, partial(self._label_sphere, k), code, n)

    def facets(
        self, lo: Array, hi: Array, region: int, n: int, graded: bool, only: int | None
    ) -> list[Facet]:
        found: list[Facet] = []
        if not (box := self._within(lo, hi, region)):
            return found
        for k in self.near(*box, self.tol).tolist():
            for code, patch in self._patches(*box, k).items():
                behind, ahead = self._decode(code)
                way, neighbour = (1.0, ahead) if region == behind else (-1.0, behind)
                if region not in (behind, ahead) or only not in (None, neighbour):
                    continue
                if (axis := self.axes[k]) == _SPHERE:
                    order = 2 * n if graded else n
                    normal, w = self._sphere(*box, k).integrate(
                        self._bands(*box, k, code, order), order
                    )
                    x = self.centers[k] + self.radii[k] * normal
                elif self.claims(lo[axis], hi[axis], self.lo[k, axis], way, only is None):
                    x, w = _flat_rule(patch, hi - lo, axis, self.lo[k, axis], n, graded)
                    normal = np.tile(np.eye(3)[axis], (len(w), 1))
                else:
                    continue
                if len(w):
                    found.append(Facet(x, w, way * normal, self.names[k], neighbour))
        return found

    def passage(self, lo: Array, hi: Array, axis: int, below: int, above: int, n: int) -> Rule:
        def label(x: Array) -> Indices:
            step = self.tol * np.eye(3)[axis]
            behind, ahead = self.scene.label(np.concatenate([x - step, x + step])).reshape(2, -1)
            return np.where((behind == below) & (ahead == above), 1, 0)

        patch = self._section(lo, hi, axis, lo[axis], label).get(1)
        return _flat_rule(patch, hi - lo, axis, lo[axis], n, False) if patch else join([], 3)

    def walls(self) -> list[Wall]:
        box = self.scene.lo[0], self.scene.hi[0]

        def on_flat(k: int, patch: list[Trapezoid], way: float, u: Array) -> tuple[Array, Array]:
            axis = self.axes[k]
            x = _lift(trapezoids.scatter(patch, u), axis, self.lo[k, axis])
            return x, np.tile(way * np.eye(3)[axis], (len(u), 1))

        def on_sphere(k: int, bands: Array, way: float, u: Array) -> tuple[Array, Array]:
            z, start, turn, _ = bands[pick(bands[:, 3], u[:, 0])[0]].T
            normal = self._sphere(*box, k).at(z, start + turn * u[:, 1])
            return self.centers[k] + self.radii[k] * normal, way * normal

        walls = []
        for k in self.real():
            for code, patch in self._patches(*box, k).items():
                side, way = str(self.names[k]), 1.0 if self._decode(code)[1] == OUTSIDE else -1.0
                if self.axes[k] == _SPHERE:
                    bands = self._bands(*box, k, code, 4 * FINE)
                    walls.append(Wall(side, bands[:, 3].sum(), partial(on_sphere, k, bands, way)))
                else:
                    walls.append(
                        Wall(side, trapezoids.area(patch), partial(on_flat, k, patch, way))
                    )
        return walls

    def _nearest(self, k: Indices, x: Array) -> tuple[Array, Array]:
        """The nearest point to each x on the whole surface k, and a normal there."""
        offset, curved = x - self.centers[k], self.axes[k, None] == _SPHERE
        offset[~offset.any(1), 0] = 1.0
        radial = offset / np.linalg.norm(offset, axis=1, keepdims=True)
        on_sphere = self.centers[k] + self.radii[k, None] * radial
        nearest = np.where(curved, on_sphere, np.clip(x, self.lo[k], self.hi[k]))
        return nearest, np.where(curved, radial, np.eye(3)[self.axes[k]])

    def project(self, k: int, x: Array) -> tuple[Array, Array, Indices]:
        nearest, normal = self._nearest(np.full(len(x), k), x)
        behind, ahead, owner = self.scene.across(nearest, normal)
        region = np.where(owner == self.shapes[k], np.maximum(behind, ahead), OUTSIDE)
        return nearest, np.where(ahead[:, None] == OUTSIDE, normal, -normal), region

    def approach(self, k: int, x: Array, slack: Array) -> tuple[Array, Array, Indices]:
        gap, normal, region = np.full(len(x), np.inf), np.zeros(x.shape), np.full(len(x), OUTSIDE)
        distance = np.linalg.norm(self._nearest(np.full(len(x), k), x)[0] - x, axis=1)
        i = np.flatnonzero(distance <= slack.sum(1))
        # By an edge of the domain the nearest point of a face may be hidden, so look around it too.
        # On the rim of a face, what lies behind and ahead is a matter of rounding: step inside.
        inset = 2 * self.tol * (self.hi[k] > self.lo[k]) * (self.axes[k] != _SPHERE)
        for step in np.array(list(product((0, -1, 1), repeat=3))):
            if not len(i):
                break
            probe = x[i] + step * slack[i]
            probe = np.where(
                inset > 0, np.clip(probe, self.lo[k] + inset, self.hi[k] - inset), probe
            )
            found, normal[i], region[i] = super().approach(k, probe, slack[i])
            gap[i] = found + np.linalg.norm(probe - x[i], axis=1)
            i = i[np.isinf(found)]
        return gap, normal, region

    @cached_property
    def _real(self) -> list[int]:
        box = self.scene.lo[0], self.scene.hi[0]
        near = self.near(*box, self.tol)
        k = np.repeat(near, 8)  # a few points show most surfaces; their patches settle the rest
        x = lattice(self.lo[near], self.hi[near], 8).reshape(-1, 3)
        seen = set(k[self._label(k, *self._nearest(k, x)) >= 0].tolist())
        return [j for j in near.tolist() if j in seen or self._patches(*box, j)]

    def real(self) -> list[int]:
        return self._real

    def planes(self, axis: int) -> Array:
        return distinct([self.lo[k, axis] for k in self.real() if self.axes[k] == axis], self.tol)

    def spheres(self) -> list[tuple[Array, float]]:
        curved = [k for k in self.real() if self.axes[k] == _SPHERE]
        return [(self.centers[k].copy(), float(self.radii[k])) for k in curved]


def _flatten(lo: Array, hi: Array, axis: int, c: float) -> tuple[Array, Array]:
    lo, hi = lo.copy(), hi.copy()
    lo[axis] = hi[axis] = c
    return lo, hi


def _lift(x: Array, axis: int, c: float) -> Array:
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


def _flat_rule(
    patch: list[Trapezoid], size: Array, axis: int, c: float, n: int, graded: bool
) -> Rule:
    """A rule on a flat patch at height c, in a cell of the given size."""
    fraction = (trapezoids.extent(patch) / np.delete(size, axis)).max()
    x, w = trapezoids.integrate(patch, surface_count(n, fraction), graded)
    return _lift(x, axis, c), w
