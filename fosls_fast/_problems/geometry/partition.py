"""What cutting a scene into regions means in any dimension."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

import numpy as np

from .arrays import float32_slack, points_in_boxes
from .records import OUTSIDE, Array, Facet, Indices, Wall
from .rules import FINE, Rule
from .scene import Scene

Method = TypeVar("Method", bound=Callable[..., Any])
_REMEMBERED = 8192


def per_box(method: Method) -> Method:
    """Remember a method's results by box: a solver asks for each region, order and neighbour."""

    @wraps(method)
    def remembering(self: "Partition", lo: Array, hi: Array, *more: Hashable) -> Any:
        key = (method.__name__, lo.tobytes(), hi.tobytes(), *more)
        try:
            return self.memory[key]
        except KeyError:
            if len(self.memory) >= _REMEMBERED:
                self.memory.clear()
            self.memory[key] = result = method(self, lo, hi, *more)
            return result

    return cast(Method, remembering)


class Partition(ABC):
    """The surfaces between the regions of a scene, and integration over what they enclose."""

    def __init__(self, scene: Scene, lo: Array, hi: Array, names: list[str | None]) -> None:
        self.scene, self.tol, self.dimension = scene, scene.tol, scene.lo.shape[1]
        self.lo, self.hi = lo, hi  # [K, d], around each surface
        self.names = names  # of each surface; None if it is not the domain's
        self.memory: dict[Hashable, Any] = {}

    @abstractmethod
    def regions_in(self, lo: Array, hi: Array) -> list[int]:
        """The regions with volume in a box."""

    @abstractmethod
    def quadrature(self, lo: Array, hi: Array, region: int, n: int) -> Rule:
        """A rule on a region's part of a box."""

    @abstractmethod
    def facets(
        self, lo: Array, hi: Array, region: int, n: int, graded: bool, only: int | None
    ) -> list[Facet]:
        """A region's boundary in a closed box, or `only` that with one region in the open box."""

    @abstractmethod
    def passage(self, lo: Array, hi: Array, axis: int, below: int, above: int, n: int) -> Rule:
        """A rule on the part of a flat box that has these regions on its two sides."""

    @abstractmethod
    def walls(self) -> list[Wall]:
        """The domain's boundary, for a scene without regions."""

    @abstractmethod
    def scatter(self, u: Array) -> Array:
        """Map uniform points of the unit cube evenly onto the domain, if it has no regions."""

    @abstractmethod
    def project(self, k: int, x: Array) -> tuple[Array, Array, Indices]:
        """The nearest points on surface k, the domain's outward normals, and the regions within.

        The region is OUTSIDE where that point is not on the domain's boundary.
        """

    @abstractmethod
    def planes(self, axis: int) -> Array:
        """The coordinates of corners and of flat surfaces normal to the axis."""

    def spheres(self) -> list[tuple[Array, float]]:
        """The centres and radii of the curved surfaces."""
        return []

    def real(self) -> list[int]:
        """The surfaces that part two regions somewhere."""
        return list(range(len(self.names)))

    def bounds(self) -> tuple[Array, Array]:
        """The least box around the domain."""
        return self.lo.min(0), self.hi.max(0)

    @cached_property
    def sides(self) -> tuple[str, ...]:
        """The names that occur on the boundary, in the order of the shapes and their faces."""
        found = {self.names[k] for k in self.real()}
        return tuple(dict.fromkeys(n for names in self.scene.names for n in names if n in found))

    @cached_property
    def volume(self) -> float:
        """By the divergence theorem, for a scene without regions."""
        lo, hi = self.scene.lo[0], self.scene.hi[0]
        facets = self.facets(lo, hi, 0, FINE, False, None)
        return float(sum(f.w @ ((f.x - lo) * f.normal).sum(1) for f in facets) / self.dimension)

    def near(self, lo: Array, hi: Array, margin: float | Array) -> Indices:
        """The surfaces that may enter a box once it has grown by a margin, or shrunk."""
        return np.flatnonzero(((self.lo <= hi + margin) & (self.hi >= lo - margin)).all(1))

    def through(self, lo: Array, hi: Array) -> Indices:
        """The surfaces that may pass through the inside of a box, or meet that of a flat one."""
        return self.near(lo, hi, np.where(lo == hi, self.tol, -self.tol))

    @per_box
    def filling(self, lo: Array, hi: Array) -> int | None:
        """The region, or OUTSIDE, that fills a box which plainly no surface cuts; else None."""
        if len(self.through(lo, hi)):
            return None
        return int(self.scene.label((lo + hi)[None] / 2)[0])

    def claims(self, lo: float, hi: float, c: float, outwards: float, faces: bool) -> bool:
        """Whether a cell from lo to hi has the flat surface at c, whose normal points `outwards`.

        One that lies in a face between two boxes goes to the box on the region's side.
        """
        if min(abs(c - lo), abs(c - hi)) <= self.tol:
            return faces and abs(c - (hi if outwards > 0 else lo)) <= self.tol
        return lo < c < hi

    def region(self, x: Array) -> Indices:
        """The region at each point; on the boundary, or within rounding of it, one next to it."""
        # Users ask at the very coordinates they built with, where two surfaces that differ by
        # rounding leave a crack of some third region. A step in no special direction leaves it.
        step = self.tol * np.array([0.83, 0.47, 0.61])[: self.dimension]
        labels = self.scene.label(x + step)
        outside = np.flatnonzero(labels == OUTSIDE)
        labels[outside] = self.locate(x[outside])[2]
        return labels

    def locate(self, x: Array) -> tuple[Indices, Array, Indices]:
        """For points within rounding of the boundary: the surface, normal and region; else -1."""
        surface, normal, region = np.full(len(x), -1), np.zeros(x.shape), np.full(len(x), OUTSIDE)
        distance = np.full(len(x), np.inf)
        walls = np.flatnonzero([name is not None for name in self.names])
        # Far from the origin float32 is coarse, so only points that can have been through it get
        # much of an allowance.
        outer = self.scene.lo[0], self.scene.hi[0]
        reach, little = (float32_slack(*outer, most) + 2 * self.tol for most in (1e-3, 1e-6))
        for k, i in points_in_boxes(x, self.lo[walls] - reach, self.hi[walls] + reach):
            with np.errstate(over="ignore"):
                single = (x[i] == x[i].astype(np.float32)).all(1, keepdims=True)
            slack = np.where(single, reach, little)
            gap, outwards, within = self.approach(int(walls[k]), x[i], slack)
            better = gap < distance[i]
            i = i[better]
            surface[i], normal[i], region[i] = walls[k], outwards[better], within[better]
            distance[i] = gap[better]
        return surface, normal, region

    def approach(self, k: int, x: Array, slack: Array) -> tuple[Array, Array, Indices]:
        """`project`, with distances for points: infinite beyond each coordinate's slack."""
        nearest, normal, region = self.project(k, x)
        offset = np.abs(nearest - x)
        square = (offset**2).sum(1)
        close = (square <= (offset * slack).sum(1)) & (region != OUTSIDE)
        return np.where(close, np.sqrt(square), np.inf), normal, region
