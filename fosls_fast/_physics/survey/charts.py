"""The places where data live, as maps from a unit cube: regions of the domain, and its walls."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from ..._problems.geometry import OUTSIDE, Box, Layout
from ..._problems.geometry.records import Array, Mask, Wall
from ..._problems.geometry.rules import sobol
from ..._problems.geometry.slices import SPHERE
from ..._problems.geometry.space import Space


@dataclass(frozen=True, eq=False)
class Chart:
    """`place` takes points [N, m] of the unit cube to space, and says which of them count.

    `axes` are the axes of space that the m coordinates run along, if the map is that simple.
    """

    m: int
    measure: float
    place: Callable[[Array], tuple[Array, Mask]]
    axes: tuple[int, ...] | None = None

    def sample(self, n: int) -> Array:
        """About n even points that count, each with a further number in (0, 1): [N, m + 1]."""
        unit = _even(n if self.m else 1, self.m)
        inside = self.place(unit[:, :-1])[1]
        if inside.mean() < 0.5:
            unit = _even(int(n / max(inside.mean(), 1 / 16)), self.m)
            inside = self.place(unit[:, :-1])[1]
        return unit if inside.all() else unit[inside]

    def unit(self, x: Array) -> Array:
        """The points of the cube that these points of space lie over."""
        assert self.axes is not None
        lo, hi = self.place(np.repeat([[0.0], [1.0]], self.m, 1))[0][:, self.axes]
        return (x[:, self.axes] - lo) / (hi - lo)

    def extent(self, lo: Array, hi: Array) -> Array:
        """Boxes [K, 2, d] of space that mark these boxes of the cube; on a curve, their ends."""
        if self.axes is not None:
            return np.stack([self.place(lo)[0], self.place(hi)[0]], 1)
        if self.m == 1:
            return np.repeat(self.place(np.unique([lo, hi])[:, None])[0][:, None], 2, 1)
        grid = np.stack(np.meshgrid(*[[0, 0.5, 1]] * 2), -1).reshape(-1, 2)
        x = self.place((lo[:, None] + grid * (hi - lo)[:, None]).reshape(-1, 2))[0]
        return np.stack([f(x.reshape(len(lo), len(grid), -1), 1) for f in (np.min, np.max)], 1)


@lru_cache(maxsize=32)
def _even(n: int, m: int) -> Array:
    """At least n points [N, m + 1], which leave no box of the cube empty unless it is small."""
    return sobol(1 << (n - 1).bit_length(), m + 1, 0)


def interior(layout: Layout, regions: Collection[int]) -> Chart:
    """The least box round some regions."""
    lo, hi = layout.domain.bounds
    if 0 not in regions:
        bounds = np.array([layout.regions[region - 1].bounds for region in regions])
        lo, hi = np.maximum(lo, bounds[:, 0].min(0)), np.minimum(hi, bounds[:, 1].max(0))
    full = isinstance(layout.domain, Box) and set(regions) >= set(layout.present)

    def place(unit: Array) -> tuple[Array, Mask]:
        x = np.minimum(lo + unit * (hi - lo), hi)
        return x, np.ones(len(x), bool) if full else np.isin(layout.label(x), list(regions))

    return Chart(len(lo), math.prod(hi - lo), place, tuple(range(len(lo))))


def walls(layout: Layout, sides: Collection[str]) -> Iterator[Chart]:
    """Each smooth piece of some sides."""
    parts = layout.domain.partition
    if not isinstance(parts, Space):
        for wall in layout.walls():
            if wall.side in sides:
                yield Chart(parts.dimension - 1, wall.measure, partial(_on_curve, layout, wall))
        return
    for k in parts.real():
        if parts.names[k] not in sides:
            continue
        if parts.axes[k] == SPHERE:
            yield Chart(2, 4 * math.pi * parts.radii[k] ** 2, partial(_on_sphere, layout, parts, k))
            continue
        axes = tuple(axis for axis in range(3) if axis != parts.axes[k])
        lo, hi = np.clip([parts.lo[k], parts.hi[k]], *layout.domain.bounds)
        place = partial(_on_face, layout, parts, k, lo, np.diag(hi - lo)[list(axes)])
        yield Chart(2, math.prod((hi - lo)[list(axes)]), place, axes)


def _on_curve(layout: Layout, wall: Wall, unit: Array) -> tuple[Array, Mask]:
    x = layout.within(*wall.place(unit[:, 0] if unit.shape[1] else np.zeros((len(unit), 1))))
    return x, np.ones(len(x), bool)


def _on_face(
    layout: Layout, parts: Space, k: int, lo: Array, edges: Array, unit: Array
) -> tuple[Array, Mask]:
    x = np.minimum(lo + unit @ edges, layout.domain.bounds[1])
    whole = isinstance(layout.domain, Box)
    return x, np.ones(len(x), bool) if whole else parts.project(k, x)[2] != OUTSIDE


def _on_sphere(layout: Layout, parts: Space, k: int, unit: Array) -> tuple[Array, Mask]:
    polar, turn = np.pi * unit[:, 0], 2 * np.pi * unit[:, 1]
    ray = np.stack([np.sin(polar) * np.cos(turn), np.sin(polar) * np.sin(turn), np.cos(polar)], 1)
    x, normal, region = parts.project(k, parts.centers[k] + parts.radii[k] * ray)
    return layout.within(x, normal), region != OUTSIDE
