"""The points of a plane, and the edges in space, at which a solution may be singular."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from .._problems.conditions import Dirichlet, Periodic
from .._problems.conductivity import eigenpairs
from .._problems.data import At, Datum, evaluate
from .._problems.geometry import Sector
from .._problems.geometry.records import Array
from .._problems.geometry.ridges import Site, ridges
from .._problems.geometry.rules import groups
from .._problems.measured import Gridded
from .._problems.problems import Problem
from .exponents import Wedge, exponents

MOST_ANALYSED = 256  # sites; among more, only those between unlike materials are looked into
HAIR = 1e-6  # of the domain; breaks in data that are nearer than this are one
CHEQUERED = 25.0  # a contrast that gives a chequerboard the exponent 1/4
UNLIKE = 10.0  # the least contrast at which materials can make an exponent below about 0.4


class Chain(NamedTuple):
    """Adjacent wedges from wall to wall, or all round a point, and their exponents, least first."""

    wedges: list[Wedge]
    exponents: np.ndarray


class Corners:
    """Corners of the domain, changes of condition, meeting materials, and `breaks` in wall data.

    Site i spans the box `lo[i]`, `hi[i]`, a point or an edge. `least[i]` is its least exponent: 1
    or more where the flux is bounded or nothing is known, and 0 where Dirichlet data jump. The
    outflow through the sides `jumps` is infinite for that reason. `of_data` marks the sites of
    `breaks`. Nonlinear Λ is taken at `u`.
    """

    def __init__(
        self, problem: Problem, u: float, breaks: Array, watch: Callable[[], None] = lambda: None
    ) -> None:
        self.problem, layout, d = problem, problem.layout, problem.dimension
        self._size = float(np.ptp(problem.domain.bounds, axis=0).min())
        self._times = (
            [None] if problem.duration is None else [*problem.duration * np.r_[0.37, 0.91]]
        )
        self.sites = [Site(*vertex, np.eye(2), None, 0.0) for vertex in layout.vertices]
        self.sites += ridges(layout)
        self.sites += self._between_pixels()
        fixed_sites = len(self.sites)
        self.sites += self._on_walls(breaks)
        self.of_data = np.arange(len(self.sites)) >= fixed_sites
        points = np.array([site.point for site in self.sites]).reshape(-1, d)
        reach = np.array([s.reach * (np.arange(d) == s.axis) for s in self.sites]).reshape(-1, d)
        self.lo, self.hi = points - reach, points + reach
        self.least, self.jumps = np.ones(len(points)), set[str]()
        self.chains: list[list[Chain]] = [[] for _ in self.sites]
        tensors, known = iter(self._tensors(u)), {}
        ends: list[tuple[int, list[Sector]]] = []
        for i, site in enumerate(self.sites):
            watch()
            frozen = dict(zip(site.sectors, tensors, strict=False))
            for chain in _chains(site.sectors):
                sides = [side for side in (chain[0].start_side, chain[-1].stop_side) if side]
                conditions = [problem.boundary[side] for side in sides]
                fixed = tuple(isinstance(condition, Dirichlet) for condition in conditions)
                ends += [(i, chain)] * (fixed == (True, True))
                planar = np.array([site.plane @ frozen[s] @ site.plane.T for s in chain])
                if np.isnan(planar).any() or any(isinstance(c, Periodic) for c in conditions):
                    continue
                strengths = planar.trace(axis1=1, axis2=2)
                alike = strengths.max() < UNLIKE * strengths.min()
                if len(chain) > 1 and alike and len(self.sites) > MOST_ANALYSED:
                    continue
                wedges = [*map(Wedge, chain, planar)]
                key = fixed, np.array([s[:2] for s in chain]).tobytes(), planar.tobytes()
                if key not in known:
                    roots = exponents(wedges, (fixed[0], fixed[1]) if fixed else None)
                    known[key] = roots[np.argsort(roots.real)]
                self.chains[i].append(Chain(wedges, known[key]))
            lowest = (chain.exponents.real.min(initial=4.0) for chain in self.chains[i])
            self.least[i] = min(lowest, default=1.0)
        self._find_jumps(ends)

    def _between_pixels(self) -> Iterator[Site]:
        """Where two cells of a gridded Λ that conduct far better meet at a corner or an edge.

        Heat crosses there, which no polynomial shows. In the plane, `reach` is the room round it.
        """
        layout, d = self.problem.layout, self.problem.dimension
        for region, medium in enumerate(self.problem.media):
            grid = medium.conductivity
            if not isinstance(grid, Gridded) or not grid.stepwise:
                continue
            if not grid.values.ndim == len(grid.lo) == d > 1:
                continue
            edges, turns = grid.edges(), np.pi / 2 * np.arange(5)
            sectors = [Sector(a, b, region, None, None) for a, b in itertools.pairwise(turns)]
            for axis in range(3) if d == 3 else [None]:
                across = [0, 1] if axis is None else [(axis + 1) % 3, (axis + 2) % 3]
                k = np.moveaxis(grid.values, across, [0, 1])
                pairs = np.array([[k[:-1, :-1], k[1:, 1:]], [k[1:, :-1], k[:-1, 1:]]])
                chequered = (pairs.min(1) > CHEQUERED * pairs[::-1].max(1)).any(0)
                index = np.argwhere(np.moveaxis(chequered, [0, 1], across))
                # The four cells run from these edges to the next but one; along an edge, the next.
                lo, mid, hi = (
                    np.stack(
                        [
                            e[(i + n).clip(max=len(e) - 1)]
                            for e, i in zip(edges, index.T, strict=True)
                        ],
                        1,
                    )
                    for n in range(3)
                )
                points = np.where(np.arange(d) == axis, (lo + mid) / 2, mid)
                room = 0.45 * np.minimum(mid - lo, hi - mid).min(1)
                reach = room if axis is None else (mid - points)[:, axis]
                step = HAIR * self._size * np.ones(d)
                inside = (layout.label(points - step) == region) & (
                    layout.label(points + step) == region
                )
                for point, own in zip(points[inside], reach[inside], strict=True):
                    yield Site(point, sectors, np.eye(d)[across], axis, own)

    def _on_walls(self, breaks: Array) -> Iterator[Site]:
        """Sites for boxes [K, 2, d] that are points or, in space, edges."""
        layout, d = self.problem.layout, self.problem.dimension
        points, halves = breaks.mean(1), (breaks[:, 1] - breaks[:, 0]) / 2
        known = [vertex.point for vertex in layout.vertices] if len(points) else []
        for point, half, side, normal in zip(
            points, halves, *layout.locate_boundary(points), strict=True
        ):
            if side < 0 or any(abs(point - other).max() < HAIR * self._size for other in known):
                continue
            axis, name = int(half.argmax()) if d == 3 else None, layout.domain.sides[side]
            plane = np.eye(2) if axis is None else np.eye(3)[[(axis + 1) % 3, (axis + 2) % 3]]
            angle = math.atan2(*(plane @ normal)[::-1]) + np.pi / 2
            sector = Sector(angle, angle + np.pi, int(layout.region(point[None])[0]), name, name)
            known.append(point)
            yield Site(point, [sector], plane, axis, half.max())

    def _tensors(self, u: float) -> Array:
        """Λ [S, d, d] in each sector of each site; NaN in a cusp."""
        problem, d = self.problem, self.problem.dimension
        sectors = [(site, sector) for site in self.sites for sector in site.sectors]
        x = np.array([self._step(site, (s.start + s.stop) / 2, 1e-10) for site, s in sectors])
        tensors = np.full((len(x), d, d), np.nan)
        if not sectors:
            return tensors
        regions = np.array([s.region if s.stop - s.start > 1e-6 else -1 for _, s in sectors])
        for region, i in groups(np.where(problem.layout.label(x) == regions, regions, -1)):
            if region >= 0:
                at = _at(x[i], self._times[-1])._replace(
                    u=torch.full((len(i),), u, dtype=torch.float64)
                )
                values, vectors = map(
                    np.asarray, eigenpairs(problem.media[region].conductivity, at)
                )
                # Forming Λ limits its anisotropy to what rounding leaves.
                values = values.clip(1e-12 * values.max(1, keepdims=True))
                tensors[i] = vectors.swapaxes(1, 2) * values[:, None] @ vectors
        return tensors / np.nanmax(tensors, initial=1e-300)

    def _find_jumps(self, ends: list[tuple[int, list[Sector]]]) -> None:
        """Dirichlet data jump at a site if their difference across it does not shrink."""
        rays = [
            (self.sites[i], str(side), angle)
            for i, chain in ends
            for side, angle in (
                (chain[0].start_side, chain[0].start),
                (chain[-1].stop_side, chain[-1].stop),
            )
        ]
        if not rays:
            return
        x = np.array(
            [[self._step(site, angle, r) for r in (1e-10, 1e-7)] for site, _, angle in rays]
        )
        x = x.clip(*self.problem.domain.bounds)
        values = np.empty((len(rays), 2, len(self._times)))
        users: dict[int, tuple[Datum, list[int]]] = {}
        for k, (_, side, _) in enumerate(rays):
            users.setdefault(id(g := vars(self.problem.boundary[side])["g"]), (g, []))[1].append(k)
        for g, rows in users.values():
            for j, t in enumerate(self._times):
                at = _at(self.problem.layout.inside(x[rows].reshape(-1, x.shape[2])), t)
                values[rows, :, j] = evaluate(g, "Dirichlet's g", at).reshape(-1, 2)
        near, far = abs(values[::2] - values[1::2]).max(2).T
        # The two sides of a kink differ too, by its slope times the error in its place.
        sloped = abs(np.diff(values, axis=1)).reshape(len(near), -1).max(1)
        least = np.maximum(0.1 * sloped, 1e-11 * abs(values).max() + 1e-280)
        for k in np.flatnonzero((near > 0.9 * far) & (near > least)).tolist():
            self.least[ends[k][0]] = 0.0
            self.jumps |= {rays[2 * k][1], rays[2 * k + 1][1]}

    def _step(self, site: Site, angle: float, fraction: float) -> Array:
        return site.point + fraction * max(
            self._size, 1e-2 * abs(site.point).max()
        ) * site.direction(angle)


def _at(x: Array, t: float | None) -> At:
    points = torch.from_numpy(x)
    return At(points, None if t is None else points.new_full((len(x),), t))


def _chains(sectors: list[Sector]) -> Iterator[list[Sector]]:
    """The runs of adjacent sectors from wall to wall, or all of them round an inner point."""
    starts = [i for i, sector in enumerate(sectors) if sector.start_side is not None]
    for i, j in zip(starts, [*starts[1:], *(k + len(sectors) for k in starts[:1])], strict=True):
        yield (sectors * 2)[i:j]
    if sectors and not starts:
        yield sectors
