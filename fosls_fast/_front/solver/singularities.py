"""Finds a problem's singular points, and gives each cell the modes of those near it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._lsq.patch import Modes
from ..._physics.singular import Poles, Powers, Wedge, corner_terms, exponents, isotropic_axes
from ..._problems.breaks import breaks
from ..._problems.conditions import Dirichlet, Neumann, Periodic
from ..._problems.conductivity import eigenpairs, is_uniform
from ..._problems.data import At, evaluate, varies
from ..._problems.geometry import Sector, Vertex
from ..._problems.problems import Problem
from .partition import Cell

NEAR = 0.6  # a point counts if it is within this many cell diameters
MOST = 8  # corners a cell, nearest first


class Corner(NamedTuple):
    """One wedge at a singular point. `gap` is the range of angles after it, free of its region."""

    point: np.ndarray
    region: int
    conductivity: np.ndarray
    gap: tuple[float, float]
    terms: list[tuple[complex, int]]


class Source(NamedTuple):
    """Modes about one centre: z = g·(x - centre), and (exponent, logs, imaginary part)."""

    centre: np.ndarray
    g: np.ndarray
    conductivity: np.ndarray
    terms: list[tuple[complex, int, int]]


class Singularities:
    """Corners, changes of condition, breaks in boundary data, junctions of materials, and holes.

    `u` gives the current solution at points, for nonlinear conductivities. `jumps` lists the
    sides that end at, or hold, a jump in Dirichlet data, through which the outflow is infinite.
    """

    def __init__(self, problem: Problem, u: Callable[[Tensor], Tensor]) -> None:
        self.problem, self.layout, self.u = problem, problem.layout, u
        self.size = float(np.ptp(problem.domain.bounds, axis=0).min())
        self.jumps: set[str] = set()
        self.vertices = [*self.layout.vertices, *self._data_breaks()]
        self.corners = [corner for vertex in self.vertices for corner in self._corners(vertex)]
        self.points = np.array([corner.point for corner in self.corners]).reshape(-1, 2)
        self.axes = np.array([isotropic_axes(corner.conductivity) for corner in self.corners])

    def modes(self, cell: Cell, degree: int) -> tuple[Modes, ...]:
        """The modes that a patch of this degree needs on a cell."""
        holes = [
            (centre, radius)
            for centre, radius in self.layout.spheres
            if radius * (1 - 1e-6)
            < np.linalg.norm(cell.cloud - centre, axis=1).min()
            < NEAR * np.linalg.norm(cell.extent) + radius / 2
        ]
        if self.problem.dimension == 3:
            return tuple(self._poles(cell, *hole, degree) for hole in holes)
        sources = [*self._near_corners(cell, degree)]
        sources += [source for hole in holes for source in self._multipoles(cell, *hole, degree)]
        terms = [(i, a.real, a.imag, *rest) for i, s in enumerate(sources) for a, *rest in s.terms]
        if not terms:
            return ()
        centres, g, conductivity = (np.array([source[k] for source in sources]) for k in range(3))
        arrays = centres, np.stack([g.real, g.imag], 1), conductivity, np.array(terms, dtype=float)
        return (Powers(*map(torch.from_numpy, arrays)),)

    def _near_corners(self, cell: Cell, degree: int) -> Iterator[Source]:
        own = [i for i, corner in enumerate(self.corners) if corner.region == cell.region]
        if not own:
            return
        z = ((cell.cloud[:, None] - self.points[own]) * self.axes[own]).sum(2)
        distance = abs(z).min(0) / np.hypot(np.ptp(z.real, axis=0), np.ptp(z.imag, axis=0))
        for k in np.argsort(distance, kind="stable")[: min(MOST, (distance < NEAR).sum())]:
            corner, g = self.corners[own[k]], self.axes[own[k]]
            if (cut := self._free_ray(cell, corner)) is not None:
                turned = -g * abs(g @ cut) / (g @ cut) / abs(z[:, k]).max()
                highest = 1.1 + degree / 4 if distance[k] < 0.15 else 2.1
                terms = [(*t, i) for t in corner.terms if t[0].real < highest for i in (0, 1)]
                yield Source(corner.point, turned, corner.conductivity, terms)

    def _free_ray(self, cell: Cell, corner: Corner) -> np.ndarray | None:
        """A direction from a corner that misses the cell, along which to cut its logarithm."""
        if not ((cell.lo < corner.point) & (corner.point < cell.hi)).all():
            return corner.point - (cell.lo + cell.hi) / 2
        start, stop = corner.gap
        steps = np.linspace(0, np.linalg.norm(cell.hi - cell.lo), 400)[1:, None]
        for angle in start + (stop - start) * np.array([0.5, 0.25, 0.75, 0.1, 0.9]):
            direction = np.array([np.cos(angle), np.sin(angle)])
            ray = corner.point + steps * direction
            ray = ray[((cell.lo <= ray) & (ray <= cell.hi)).all(1)]
            if not (self.layout.region(ray) == cell.region).any():
                return direction
        return None

    def _multipoles(
        self, cell: Cell, centre: np.ndarray, radius: float, degree: int
    ) -> Iterator[Source]:
        """In z an anisotropic disc is an ellipse, whose singularities lie between its foci."""
        conductivity = self._tensor(cell.inside[0], cell.region)
        g, (values, vectors) = isotropic_axes(conductivity) / radius, np.linalg.eigh(conductivity)
        count, focus = degree // 2 + 3, np.sqrt(1 - values[0] / values[1])
        orders = range(1, count + 1) if focus < 0.4 else ()
        terms = [(0.0, 1, 0), *((-float(n), 0, part) for n in orders for part in (0, 1))]
        yield Source(centre, g, conductivity, terms)
        for s in np.cos(np.pi * (np.arange(2 * count) + 0.5) / (2 * count)) if not orders else ():
            pole = centre + s * focus * radius * vectors[:, 0]
            yield Source(pole, g, conductivity, [(-1.0, 0, 0), (-1.0, 0, 1)])

    def _poles(self, cell: Cell, centre: np.ndarray, radius: float, degree: int) -> Poles:
        count = (degree // 2 + 3) ** 2
        height, angle = (2 * np.arange(count) + 1) / count - 1, 2.399963229728653 * np.arange(count)
        ring = np.sqrt(1 - height**2)
        shell = np.stack([ring * np.cos(angle), ring * np.sin(angle), height], 1)
        centres = centre + 0.3 * radius * np.concatenate([np.zeros((1, 3)), shell])
        resistivity = np.linalg.inv(self._tensor(cell.inside[0], cell.region))
        return Poles(torch.from_numpy(centres), torch.from_numpy(resistivity))

    def _tensor(self, point: np.ndarray, region: int) -> np.ndarray:
        """Λ frozen at a point. Forming it limits its anisotropy to what rounding leaves."""
        x = torch.tensor(point[None])
        at = At(x, self._times(x)[-1:] if self.problem.duration else None, self.u(x))
        frame = eigenpairs(self.problem.media[region].conductivity, at)
        values, vectors = frame.values[0].numpy(), frame.vectors[0].numpy()
        return vectors.T * values.clip(1e-12 * values.max()) @ vectors

    def _times(self, like: Tensor) -> Tensor:
        return like.new_tensor([0.013, 0.37, 0.91]) * (self.problem.duration or 0.0)

    def _data(self, side: str, x: np.ndarray) -> np.ndarray:
        """Every datum of a side's condition at points, at a few times: [N, q]."""
        condition, points = self.problem.boundary[side], torch.from_numpy(x)
        times = self._times(points).tolist() if self.problem.duration else [None]
        columns = [
            evaluate(
                getattr(condition, field.name),
                f"{type(condition).__name__}'s {field.name}",
                At(points, None if t is None else points.new_full((len(x),), t)),
            )
            for field in dataclasses.fields(condition)
            for t in times
        ]
        return torch.stack(columns, 1).numpy()

    def _data_breaks(self) -> Iterator[Vertex]:
        if self.problem.dimension != 2:
            return
        for side, _, place in self.layout.walls():
            if any(map(varies, vars(self.problem.boundary[side]).values())):
                found = np.array(breaks(functools.partial(self._along, side, place)))
                for point, normal in zip(*place(found), strict=True) if len(found) else ():
                    angle = math.atan2(normal[1], normal[0]) + np.pi / 2
                    region = int(self.layout.region(point[None])[0])
                    yield Vertex(point, [Sector(angle, angle + np.pi, region, side, side)])

    def _along(self, side: str, place: Callable[..., tuple], s: np.ndarray) -> np.ndarray:
        return self._data(side, place(s)[0])

    def _corners(self, vertex: Vertex) -> Iterator[Corner]:
        for chain in _chains(vertex.sectors):
            sides = chain[0].start_side, chain[-1].stop_side
            conditions = [self.problem.boundary[side] for side in sides if side is not None]
            wedges = [self._wedge(vertex.point, sector) for sector in chain]
            if None in wedges or any(isinstance(c, Periodic) for c in conditions):
                continue
            fixed = [isinstance(condition, Dirichlet) for condition in conditions]
            jump = fixed == [True, True] and self._jump(vertex.point, chain)
            usable = [wedge for wedge in wedges if wedge is not None]
            roots = exponents(usable, (fixed[0], fixed[1]) if fixed else None)
            # Robin and curved sides add the exponents one higher.
            plain = not self.layout.spheres and all(
                isinstance(condition, Dirichlet | Neumann) for condition in conditions
            )
            terms = corner_terms(roots if plain else np.concatenate([roots, roots + 1]), jump)
            for sector, conductivity in usable:
                starts = [s.start for s in vertex.sectors if s.region == sector.region]
                width = min((start - sector.stop + 1e-9) % (2 * np.pi) for start in starts)
                gap = sector.stop, sector.stop + width
                yield Corner(vertex.point, sector.region, conductivity, gap, terms)

    def _wedge(self, point: np.ndarray, sector: Sector) -> Wedge | None:
        """None at a cusp, and where the tensor is so anisotropic that freezing it says nothing."""
        inside = self._step(point, (sector.start + sector.stop) / 2, 1e-8)
        if sector.stop - sector.start < 1e-6 or not self.layout.domain.contains(inside[None])[0]:
            return None
        conductivity = self._tensor(inside, sector.region)
        limit = 1e7 if is_uniform(self.problem.media[sector.region].conductivity) else 1e2
        weak, strong = np.linalg.eigvalsh(conductivity)
        return Wedge(sector, conductivity) if strong < limit * weak else None

    def _jump(self, point: np.ndarray, chain: list[Sector]) -> bool:
        """Whether the Dirichlet data differ across a corner by an amount that does not shrink."""
        rays = (chain[0].start_side, chain[0].start), (chain[-1].stop_side, chain[-1].stop)
        one, other = (
            self._data(str(side), np.array([self._step(point, angle, r) for r in (1e-10, 1e-7)]))
            for side, angle in rays
        )
        near, far = abs(one - other).max(1)
        if jump := bool(near > 0.9 * far and near > 1e-11 * abs(one).max() + 1e-300):
            self.jumps |= {str(side) for side, _ in rays}
        return jump

    def _step(self, point: np.ndarray, angle: float, fraction: float) -> np.ndarray:
        distance = fraction * max(self.size, 1e-3 * abs(point).max())
        return point + distance * np.array([np.cos(angle), np.sin(angle)])


def _chains(sectors: list[Sector]) -> Iterator[list[Sector]]:
    """The runs of adjacent sectors from wall to wall, or all of them round an inner point."""
    starts = [i for i, sector in enumerate(sectors) if sector.start_side is not None]
    for i, j in zip(starts, [*starts[1:], *(k + len(sectors) for k in starts[:1])], strict=True):
        yield (sectors * 2)[i:j]
    if sectors and not starts:
        yield sectors
