"""A domain cut into regions: the geometry that the solver and the losses see."""

import itertools
import operator
import reprlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .arrays import as_points, cluster, float32_slack, lattice
from .domains import Ball, Box, Disk, Domain, partition_of
from .plane import Plane
from .records import OUTSIDE, Array, Facet, Indices, Vertex, Wall
from .rules import Rule, groups, join, pick, sobol, sobol_blocks, tensor_rule
from .shapes import Block

T = TypeVar("T")
_REMEMBERED = 1 << 16
_SPARSE = 0.1  # a domain that fills less of its bounding box is sampled without rejection


class Layout:
    """The domain cut into regions: 0 is the background and i + 1 is `regions[i]`.

    Regions are clipped to the domain, and later ones win. A *cell* is one region's part of an
    axis-aligned box lo, hi. A rule of order n is about as good as n Gauss points along each axis.
    """

    def __init__(self, domain: Domain, regions: Sequence[Domain] = ()) -> None:
        self.domain, self.regions = domain, tuple(regions)
        for k, part in enumerate((domain, *self.regions)):
            name = f"region {k - 1}" if k else "domain"
            if not isinstance(part, Domain):
                raise TypeError(f"{name} must be a domain such as ff.Box, got {reprlib.repr(part)}")
            if part.dimension != domain.dimension:
                raise ValueError(f"{name} must be {domain.dimension}-D like the domain, got {part}")
        self._parts = partition_of(domain, self.regions) if self.regions else domain.partition
        self._memory: dict[Hashable, Any] = {}
        self.base, self.shells = self, np.empty((0, domain.dimension + 3))
        self.materials = np.arange(1 + len(self.regions))  # each region's, in `base`

    def with_shells(self, shells: Array) -> "Layout":
        """The same with more regions, for cells that follow a circle or sphere.

        Each row is the centre, the inner and outer radius, and the region that the shell lies in.
        """
        if not len(shells):
            return self
        layout = Layout(self.domain, [*self.regions, *(shell(*row[:-1]) for row in shells)])
        layout.base, layout.shells = self, shells
        layout.materials = np.append(self.materials, shells[:, -1].astype(np.intp))
        return layout

    def remembered(self, key: Hashable, make: Callable[..., T], *arguments: Any) -> T:
        """`make(*arguments)`, or what it gave before under this key, since the last `forget`."""
        if key not in self._memory:
            if len(self._memory) >= _REMEMBERED:
                self._memory.clear()
            self._memory[key] = make(*arguments)
        return self._memory[key]

    def forget(self) -> None:
        """Free the rules that were kept for a solver."""
        self._memory.clear()

    @property
    def tol(self) -> float:
        """The distance within which surfaces are one."""
        return self._parts.tol

    @property
    def surfaces(self) -> tuple[Array, Array]:
        """The boxes lo, hi [K, d] round each wall and interface; in 3-D, hidden ones too."""
        return self._parts.lo, self._parts.hi

    @cached_property
    def present(self) -> tuple[int, ...]:
        """The regions that have volume."""
        return tuple(self.regions_in(*self.domain.bounds)) if self.regions else (0,)

    @cached_property
    def volume(self) -> float:
        """The length, area or volume of the domain."""
        lo, hi = self.domain.bounds
        return (
            float(np.prod(hi - lo))
            if isinstance(self.domain, Box)
            else self.domain.partition.volume
        )

    @property
    def vertices(self) -> list[Vertex]:
        """In 2-D, every point where pieces of boundary or interface meet. Cusps are no sectors."""
        return self._parts.vertices if isinstance(self._parts, Plane) else []

    @cached_property
    def spheres(self) -> list[tuple[Array, float]]:
        """The centre and radius of each circle or sphere that bounds a region."""
        spheres = self._parts.spheres()
        rows = np.array([(*c, r) for c, r in spheres]).reshape(-1, self.domain.dimension + 1)
        return [spheres[k] for k in np.sort(cluster(rows, self._parts.tol)[0])]

    def planes(self, axis: int) -> Array:
        """The sorted coordinates along an axis of vertices and of flat faces normal to it."""
        return self._parts.planes(axis)

    def outline(self) -> list[tuple[Array, str | None, int, int]]:
        """For pictures in 2-D: polylines [n, 2], each with its side, left and right region."""
        return self._parts.outline() if isinstance(self._parts, Plane) else []

    def walls(self) -> list[Wall]:
        """The smooth pieces of the domain's boundary."""
        return self.domain.partition.walls()

    def region(self, x: ArrayLike) -> Indices:
        """The region at each point; OUTSIDE beyond rounding of the domain."""
        return self._parts.region(as_points(x, self.domain.dimension))

    def label(self, x: Array) -> Indices:
        """As `region`, for points in general position: it makes no allowance for rounding."""
        return self._parts.scene.label(x)

    @cached_property
    def reach(self) -> Array:
        """More than any point that is accepted lies outside the domain, along each axis."""
        return 2 * float32_slack(*self.domain.bounds, 1e-3) + 4 * self._parts.tol

    def inward(self, x: Array, region: Indices) -> Array:
        """The points, each moved within `reach` to lie strictly inside its region, if it can be."""
        moved, pending = x.copy(), np.arange(len(x))
        diagonals = np.array(list(itertools.product((1, -1), repeat=self.domain.dimension)))
        for step in (*(4 * self._parts.tol * diagonals), *(self.reach * diagonals)):
            if not len(pending):
                break
            inside = self._parts.scene.label(x[pending] + step) == region[pending]
            moved[pending[inside]] += step
            pending = pending[~inside]
        return moved

    def within(self, x: Array, normal: Array) -> Array:
        """Points of the boundary, kept from lying outside by rounding, where data may be undefined.

        Those on a face that is normal to an axis keep its exact coordinate.
        """
        lo, hi = self.domain.bounds
        slanted = abs(normal).max(-1, keepdims=True) < 1
        return np.clip(x - 8 * np.spacing(max(-lo.min(), hi.max())) * slanted * normal, lo, hi)

    def inside(self, x: Array) -> Array:
        """Points that are on the boundary or very near it, moved onto it if they are not in."""
        x, parts = x.copy(), self.domain.partition
        outside = np.flatnonzero(parts.scene.label(x) == OUTSIDE)
        surface, normal, _ = parts.locate(x[outside])
        for k, i in groups(surface):
            if k >= 0:
                x[outside[i]] = self.within(parts.project(k, x[outside[i]])[0], normal[i])
        return x

    def locate_boundary(self, x: ArrayLike) -> tuple[Indices, Array]:
        """Each point's index into `domain.sides` (-1 off the boundary) and outward normal."""
        parts = self.domain.partition
        surface, normal, _ = parts.locate(as_points(x, self.domain.dimension))
        index: dict[str | None, int] = {side: k for k, side in enumerate(self.domain.sides)}
        return np.array([*(index.get(name, -1) for name in parts.names), -1])[surface], normal

    def sides_at(self, x: Array, axes: Indices, ways: Array) -> Indices:
        """The same index for points well within flat walls, with normals `ways` along `axes`."""
        parts, d = self.domain.partition, self.domain.dimension
        if not all(isinstance(node.shape, Block) for node in self.domain.tree):
            return self.locate_boundary(x)[0]
        scene, owners = parts.scene, np.zeros(len(x), np.intp)
        if len(scene.shapes) > 1:
            owners = scene.across(x, np.eye(d)[axes])[2]
            at = x[np.arange(len(x)), axes]
            ways = 2 * at - (scene.lo + scene.hi)[owners, axes]
        index = {side: k for k, side in enumerate(self.domain.sides)}
        faces = np.array([[index.get(name, -1) for name in names] for names in scene.names])
        return faces[owners, 2 * axes + (ways > 0)]

    def clearance(self, point: Array) -> float:
        """In 2-D, the distance from a vertex to all but the straight pieces that end at it."""
        assert isinstance(self._parts, Plane)
        return self._parts.clearance(point)

    def cuts(self, lo: Array, hi: Array, region: int) -> bool:
        """Whether a region's boundary passes through the inside of a box."""
        inset = 2 * self.tol
        return bool(self._parts.facets(lo + inset, hi - inset, region, 2, False, None))

    def section(self, lo: Array, hi: Array, axis: int, region: int, n: int) -> Rule:
        """A rule on the part of a flat box that lies inside a region."""
        return self._parts.passage(lo, hi, axis, region, region, n)

    def sample(self, n: int, seed: int = 0) -> Array:
        """Exactly n scrambled Sobol points inside the domain, [n, d]."""
        if operator.index(n) < 0:
            raise ValueError(f"the number of points cannot be negative, got {n}")
        (lo, hi), d = self.domain.bounds, self.domain.dimension
        if n == 0:
            return np.empty((0, d))
        fill = self.volume / np.prod(hi - lo)
        if fill < _SPARSE:
            return self.domain.partition.scatter(sobol(n, d, seed))
        blocks, kept = sobol_blocks(min(n if fill == 1 else 2 * n + 64, 2**20), d, seed), []
        while n > 0:
            x = lo + next(blocks) * (hi - lo)
            kept.append((x if fill == 1 else x[self.domain.partition.scene.label(x) == 0])[:n])
            n -= len(kept[-1])
        return np.concatenate(kept)

    def sample_boundary(self, n: int, seed: int = 0) -> list[Facet]:
        """Exactly n Sobol points on the boundary, shared by measure: a facet for each side."""
        sides, d = self.domain.sides, self.domain.dimension
        if operator.index(n) < len(sides):
            raise ValueError(
                f"the domain has {len(sides)} sides and needs a boundary point on each, got {n}"
            )
        walls = defaultdict(list)
        for wall in self.walls():
            walls[wall.side].append(wall)
        measures = np.array([sum(wall.measure for wall in walls[side]) for side in sides])
        running = np.round(np.cumsum(measures) / measures.sum() * (n - len(sides))).astype(int)
        facets = []
        for k, m in enumerate((1 + np.diff(running, prepend=0)).tolist()):
            own, u = walls[sides[k]], sobol(m, max(d - 1, 1), seed + 7919 * (k + 1))
            chosen, u[:, 0] = pick(np.array([wall.measure for wall in own]), u[:, 0])
            x, normal = np.empty((2, m, d))
            for j, i in groups(chosen):
                x[i], normal[i] = own[j].place(u[i])
            x = self.within(x, normal)
            facets.append(Facet(x, np.full(m, measures[k] / m), normal, sides[k], OUTSIDE))
        return facets

    def regions_in(self, lo: ArrayLike, hi: ArrayLike) -> list[int]:
        """The regions with volume in a box, slivers of rounding aside."""
        box = _box(lo, hi)
        if (filling := self._parts.filling(*box)) is None:
            return list(self._parts.regions_in(*box))
        return [] if filling == OUTSIDE else [filling]

    def islands(self, lo: ArrayLike, hi: ArrayLike, region: int) -> int:
        """In 2-D, the number of connected parts of a cell; otherwise 1."""
        box = _box(lo, hi)
        if isinstance(self._parts, Plane) and self._parts.filling(*box) is None:
            return max(self._parts.islands(*box, region)) + 1
        return 1

    def island(self, lo: ArrayLike, hi: ArrayLike, region: int, x: Array) -> Indices:
        """Which connected part of a cell each of its points, or its boundary's, is in."""
        assert isinstance(self._parts, Plane)
        return self._parts.island(*_box(lo, hi), region, x)

    def quadrature(
        self, lo: ArrayLike, hi: ArrayLike, region: int, n: int, island: int | None = None
    ) -> Rule:
        """Points [N, d] inside a cell, or one island of it, and weights; fit for collocation."""
        box = _box(lo, hi)
        if island is not None and isinstance(self._parts, Plane):
            return self._parts.island_rule(*box, region, island, n)
        if (filling := self._parts.filling(*box)) is None:
            return self._parts.quadrature(*box, region, n)
        return tensor_rule(*box, n) if filling == region else join([], self.domain.dimension)

    def surface(
        self, lo: ArrayLike, hi: ArrayLike, region: int, n: int, graded: bool = False
    ) -> list[Facet]:
        """A cell's share of its region's true boundary, a facet for each smooth piece.

        `graded` crowds the points towards the ends of each piece, for singular integrands.
        """
        return self._parts.facets(*_box(lo, hi), region, n, graded, None)

    def contact(
        self,
        lo_a: ArrayLike,
        hi_a: ArrayLike,
        region_a: int,
        lo_b: ArrayLike,
        hi_b: ArrayLike,
        region_b: int,
        n: int,
    ) -> Facet | None:
        """All the surface that two cells share, with the normal out of a; None if there is none."""
        (lo_a, hi_a), (lo_b, hi_b) = _box(lo_a, hi_a), _box(lo_b, hi_b)
        lo, hi, tol = np.maximum(lo_a, lo_b), np.minimum(hi_a, hi_b), self._parts.tol
        sizes = (hi - lo).tolist()
        flat = [axis for axis, size in enumerate(sizes) if size <= tol]
        if len(flat) > 1 or min(sizes) < -tol:
            return None
        if not flat:
            facets = self._parts.facets(lo, hi, region_a, n, False, region_b)
            if not facets:
                return None
            x, w, normal = (
                np.concatenate([getattr(f, key) for f in facets]) for key in ("x", "w", "normal")
            )
            return Facet(x, w, normal, None, region_b)

        axis = flat[0]
        hi[axis], upwards = lo[axis], lo_a[axis] < lo_b[axis]
        if (filling := self._parts.filling(lo, hi)) is None:
            below, above = (region_a, region_b) if upwards else (region_b, region_a)
            x, w = self._parts.passage(lo, hi, axis, below, above, n)
        elif filling == region_a == region_b:
            x, w = tensor_rule(lo, hi, n)
        else:
            return None
        normal = np.zeros(x.shape)
        normal[:, axis] = 1 if upwards else -1
        return Facet(x, w, normal, None, region_b) if len(w) else None


def shell(*numbers: float) -> Domain:
    """From the coordinates of its centre and its two radii."""
    *centre, inner, outer = numbers
    kind = Disk if len(centre) == 2 else Ball
    return kind(centre, outer) - kind(centre, inner)


def overlap(a: Domain, b: Domain) -> bool:
    """Whether two domains share any volume."""
    one, other = a.tree[0].shape, b.tree[0].shape
    lo, hi = np.maximum(one.lo, other.lo), np.minimum(one.hi, other.hi)
    if (lo >= hi).any():
        return False
    if all(len(part.tree) == 1 and isinstance(part.tree[0].shape, Block) for part in (a, b)):
        return True
    x = lattice(lo, hi, 32)  # a few points show most overlaps; the exact geometry settles the rest
    return bool((a.contains(x) & b.contains(x)).any()) or 1 in Layout(a, [b]).present


def _box(lo: ArrayLike, hi: ArrayLike) -> tuple[Array, Array]:
    return np.asarray(lo, dtype=float), np.asarray(hi, dtype=float)
