"""Regions of space: the flat and spherical patches that part them."""

from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np

from . import trapezoids
from .arrays import distinct, lattice
from .partition import per_box
from .records import OUTSIDE, Array, Facet, Indices, Wall
from .rules import FINE, Rule, join, pick, surface_count
from .slices import SPHERE, Slices, lift
from .trapezoids import Trapezoid


class Space(Slices):
    """The label of a point on a surface encodes the regions behind it and ahead of it."""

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
    def _patches(self, lo: Array, hi: Array, k: int) -> dict[int, list[Any]]:
        """By label, the trapezoids of a flat surface or the zones of a sphere within a box."""
        if (axis := self.axes[k]) == SPHERE:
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
                if (axis := self.axes[k]) == SPHERE:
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

    @per_box
    def _passages(self, lo: Array, hi: Array, axis: int) -> dict[int, list[Trapezoid]]:
        def label(x: Array) -> Indices:
            step = self.tol * np.eye(3)[axis]
            return self._code(*self.scene.label(np.vstack([x - step, x + step])).reshape(2, -1))

        return self._section(lo, hi, axis, lo[axis], label)

    def passage(self, lo: Array, hi: Array, axis: int, below: int, above: int, n: int) -> Rule:
        patch = self._passages(lo, hi, axis).get(self._code(below, above))
        return _flat_rule(patch, hi - lo, axis, lo[axis], n, False) if patch else join([], 3)

    def walls(self) -> list[Wall]:
        box = self.scene.lo[0], self.scene.hi[0]

        def on_flat(k: int, patch: list[Trapezoid], way: float, u: Array) -> tuple[Array, Array]:
            axis = self.axes[k]
            x = lift(trapezoids.scatter(patch, u), axis, self.lo[k, axis])
            return x, np.tile(way * np.eye(3)[axis], (len(u), 1))

        def on_sphere(k: int, bands: Array, way: float, u: Array) -> tuple[Array, Array]:
            z, start, turn, _ = bands[pick(bands[:, 3], u[:, 0])[0]].T
            normal = self._sphere(*box, k).at(z, start + turn * u[:, 1])
            return self.centers[k] + self.radii[k] * normal, way * normal

        walls = []
        for k in self.real():
            for code, patch in self._patches(*box, k).items():
                side, way = str(self.names[k]), 1.0 if self._decode(code)[1] == OUTSIDE else -1.0
                if self.axes[k] == SPHERE:
                    bands = self._bands(*box, k, code, 4 * FINE)
                    walls.append(Wall(side, bands[:, 3].sum(), partial(on_sphere, k, bands, way)))
                else:
                    walls.append(
                        Wall(side, trapezoids.area(patch), partial(on_flat, k, patch, way))
                    )
        return walls

    def _nearest(self, k: Indices, x: Array) -> tuple[Array, Array]:
        """The nearest point to each x on the whole surface k, and a normal there."""
        offset, curved = x - self.centers[k], self.axes[k, None] == SPHERE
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
        inset = 2 * self.tol * (self.hi[k] > self.lo[k]) * (self.axes[k] != SPHERE)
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
        curved = [k for k in self.real() if self.axes[k] == SPHERE]
        return [(self.centers[k].copy(), float(self.radii[k])) for k in curved]


def _flat_rule(
    patch: list[Trapezoid], size: Array, axis: int, c: float, n: int, graded: bool
) -> Rule:
    """A rule on a flat patch at height c, in a cell of the given size."""
    fraction = (trapezoids.extent(patch) / np.delete(size, axis)).max()
    x, w = trapezoids.integrate(patch, surface_count(n, fraction), graded)
    return lift(x, axis, c), w
