"""Regions of the line."""

from functools import partial

import numpy as np

from .arrays import probes, subdivide
from .partition import Partition
from .records import OUTSIDE, Array, Facet, Indices, Wall
from .rules import Rule, count, join, pick, tensor_rule
from .scene import Scene


class Line(Partition):
    """The surfaces are points, in ascending order."""

    def __init__(self, scene: Scene) -> None:
        ends = np.concatenate([scene.lo, scene.hi])
        shapes = len(scene.shapes)
        left, right, owner = scene.across(ends, np.ones(1))
        kept = np.flatnonzero(owner == np.arange(2 * shapes) % shapes)
        kept = kept[np.argsort(ends[kept, 0])]
        names = [scene.side(k % shapes, k // shapes) for k in kept.tolist()]
        super().__init__(scene, ends[kept], ends[kept], names)
        self.x, self.left, self.right = ends[kept, 0], left[kept], right[kept]

    def _intervals(self, lo: Array, hi: Array) -> tuple[Array, Indices]:
        """The ends [K, 2] of the intervals within lo, hi, and their regions."""
        breaks = subdivide(lo[0], hi[0], self.x, self.tol)
        return np.stack([breaks[:-1], breaks[1:]], 1), self.scene.label(probes(breaks)[:, None])

    def regions_in(self, lo: Array, hi: Array) -> list[int]:
        return sorted(set(self._intervals(lo, hi)[1].tolist()) - {OUTSIDE})

    def quadrature(self, lo: Array, hi: Array, region: int, n: int) -> Rule:
        ends, labels = self._intervals(lo, hi)
        ends = ends[labels == region, :, None]
        total = np.diff(ends, axis=1).sum()
        return join((tensor_rule(a, b, count(n, (b - a)[0] / total)) for a, b in ends), 1)

    def facets(
        self, lo: Array, hi: Array, region: int, n: int, graded: bool, only: int | None
    ) -> list[Facet]:
        return [
            Facet(self.lo[[k]], np.ones(1), np.full((1, 1), way), self.names[k], int(beyond[k]))
            for k in self.near(lo, hi, self.tol).tolist()
            for way, within, beyond in [(1.0, self.left, self.right), (-1.0, self.right, self.left)]
            if within[k] == region
            and only in (None, beyond[k])
            and self.claims(lo[0], hi[0], self.x[k], way, only is None)
        ]

    def passage(self, lo: Array, hi: Array, axis: int, below: int, above: int, n: int) -> Rule:
        left, right, _ = self.scene.across(lo[None], np.ones(1))
        return join([tensor_rule(lo, hi, n)] if (left[0], right[0]) == (below, above) else [], 1)

    def project(self, k: int, x: Array) -> tuple[Array, Array, Indices]:
        way, region = (1.0, self.left[k]) if self.right[k] == OUTSIDE else (-1.0, self.right[k])
        return np.full(x.shape, self.x[k]), np.full(x.shape, way), np.full(len(x), region)

    def walls(self) -> list[Wall]:
        def place(k: int, u: Array) -> tuple[Array, Array]:
            return self.project(k, u)[:2]

        return [Wall(name, 1.0, partial(place, k)) for k, name in enumerate(self.names) if name]

    def scatter(self, u: Array) -> Array:
        start, length = self.x[::2], self.x[1::2] - self.x[::2]
        k, t = pick(length, u[:, 0])
        return np.asarray(start[k] + t * length[k])[:, None]

    def planes(self, axis: int) -> Array:
        return self.x.copy()
