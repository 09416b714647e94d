"""The straight edges of a layout in space, each seen in the plane across it as a vertex."""

import itertools
from typing import NamedTuple

import numpy as np

from .layout import Layout
from .records import OUTSIDE, Array, Sector


class Site(NamedTuple):
    """A vertex of the plane, or the middle of an edge that runs `reach` each way along `axis`.

    Angles are measured in the plane whose two unit vectors are the rows of `plane`.
    """

    point: Array
    sectors: list[Sector]
    plane: Array
    axis: int | None
    reach: float

    def direction(self, angle: float) -> Array:
        return np.array([np.cos(angle), np.sin(angle)]) @ self.plane

    def passes(self, lo: Array, hi: Array) -> bool:
        """Whether an edge runs alongside the middle of a box; a vertex always does."""
        k = self.axis
        return k is None or -self.reach <= (lo[k] + hi[k]) / 2 - self.point[k] < self.reach


def ridges(layout: Layout) -> list[Site]:
    """Where flat faces meet at an angle, cut at every plane of the layout; none below 3-D."""
    if layout.domain.dimension < 3:
        return []
    planes, sites = [layout.planes(axis) for axis in range(3)], []
    if min(map(len, planes)) < 2:
        return []
    step = np.array([1e-3 * np.diff(cuts).min() for cuts in planes])
    for axis in range(3):
        plane = np.eye(3)[[(axis + 1) % 3, (axis + 2) % 3]]
        grids = [(c[1:] + c[:-1]) / 2 if k == axis else c for k, c in enumerate(planes)]
        points = np.stack(np.meshgrid(*grids, indexing="ij"), -1).reshape(-1, 3)
        quadrants = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]]) @ plane * step
        labels = layout.region((points[:, None] + quadrants).reshape(-1, 3)).reshape(-1, 4)
        changes = labels != np.roll(labels, 1, axis=1)  # across the ray that starts each quadrant
        bent = (changes[:, 0] | changes[:, 2]) & (changes[:, 1] | changes[:, 3])
        rays = points[bent, None] + np.array([[1, 0], [0, 1], [-1, 0], [0, -1]]) @ plane * step
        outside = labels[bent] == OUTSIDE
        on_wall, walls = outside != np.roll(outside, 1, axis=1), np.full(outside.shape, -1)
        walls[on_wall] = layout.locate_boundary(rays[on_wall])[0]
        for point, regions, change, found in zip(
            points[bent], labels[bent], changes[bent], walls, strict=True
        ):
            sides = [layout.domain.sides[k] if k >= 0 else None for k in found]
            starts = np.flatnonzero(change).tolist()
            sectors = [
                Sector(i * np.pi / 2, j * np.pi / 2, int(regions[i]), sides[i], sides[j % 4])
                for i, j in itertools.pairwise([*starts, starts[0] + 4])
                if regions[i] != OUTSIDE
            ]
            sites.append(Site(point, sectors, plane, axis, abs(planes[axis] - point[axis]).min()))
    return sites
