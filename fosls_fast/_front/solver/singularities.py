"""Gives each cell the modes of the corners, edges and holes near it."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._lsq.patch import Modes
from ..._physics.singular import Poles, Powers, Ridges, isotropic_axes
from ..._problems.geometry import Facet
from ..._problems.problems import Problem
from .corners import Corner, Corners
from .partition import Cell

NEAR = 0.6  # a point counts if it is within this many cell diameters
MOST = 8  # corners a cell, nearest first


class Source(NamedTuple):
    """Modes about one centre: z = g·(x - centre), and (exponent, logs, part) for each."""

    centre: np.ndarray
    g: np.ndarray
    conductivity: np.ndarray
    terms: list[tuple[complex, int, int]]
    along: np.ndarray | None = None  # for an edge, the coordinate along it


class Singularities:
    """A problem's singular places. `u` is the current solution, for nonlinear conductivities."""

    def __init__(self, problem: Problem, u: Callable[[Tensor], Tensor]) -> None:
        self.layout, self.d, self.corners = problem.layout, problem.dimension, Corners(problem, u)
        found = self.corners.all
        self.points = np.array([corner.site.point for corner in found]).reshape(-1, self.d)
        self.axes = np.array([corner.g for corner in found]).reshape(-1, self.d)
        self.regions = np.array([corner.region for corner in found])
        # Modes at edges make a cell several times dearer, so they wait until they are missed.
        self.dormant = self.d == 3 and bool(found) and not self.corners.jumps
        lowest = np.array([corner.terms[0][0].real if corner.terms else 1 for corner in found])
        self.pins = np.unique(self.points[(lowest > 0) & (lowest < 0.4) & (self.d == 2)], axis=0)

    def awake(self) -> Singularities:
        """These singularities with the modes of edges in use."""
        awake = copy.copy(self)
        awake.dormant = False
        return awake

    def pinned(self, facet: Facet) -> Facet:
        """A facet with a point of no area added at each severe corner that it ends at.

        With a small exponent, r^-a is so like 2 - r^a at the usual points that the corner could
        act as a source of heat. Only u at the corner itself tells them apart.
        """
        size = np.linalg.norm(np.ptp(facet.x, axis=0))
        for pin in self.pins:
            offsets = facet.x - pin
            distance = np.linalg.norm(offsets, axis=1)
            i = int(distance.argmin())
            if (
                distance[i] < 0.05 * size
                and abs(offsets[i] @ facet.normal[i]) <= 0.02 * distance[i]
            ):
                x, normal = np.vstack([facet.x, pin]), np.vstack([facet.normal, facet.normal[i]])
                facet = dataclasses.replace(facet, x=x, w=np.append(facet.w, 0.0), normal=normal)
        return facet

    def modes(self, cell: Cell, degree: int) -> tuple[Modes, ...]:
        """The modes that a patch of this degree needs on a cell."""
        holes = [
            (centre, radius)
            for centre, radius in self.layout.spheres
            if radius * (1 - 1e-6)
            < cell.distance(centre)
            < NEAR * np.linalg.norm(cell.extent) + radius / 2
        ]
        sources = [] if self.dormant else list(self._near_corners(cell, degree))
        if self.d < 3:
            sources += [s for hole in holes for s in self._multipoles(cell, *hole, degree)]
            return (_powers(sources),) if sources else ()
        modes: list[Modes] = [self._poles(cell, *hole, degree) for hole in holes]
        if sources:
            along = torch.from_numpy(np.array([source.along for source in sources]))
            modes.append(Ridges(_powers(sources), along, degree // 2 + 2))
        return tuple(modes)

    def clearance(self, x: np.ndarray) -> np.ndarray:
        """The distance of each point from the nearest corner or the line of an edge."""
        return abs(x @ self.axes.T - (self.points * self.axes).sum(1)).min(1, initial=np.inf)

    def _near_corners(self, cell: Cell, degree: int) -> Iterator[Source]:
        own = np.flatnonzero(self.regions == cell.region)
        own = own[[self.corners.all[i].site.passes(cell.lo, cell.hi) for i in own]]
        if not len(own):
            return
        z = ((cell.cloud[:, None] - self.points[own]) * self.axes[own]).sum(2)
        distance = abs(z).min(0) / np.hypot(np.ptp(z.real, axis=0), np.ptp(z.imag, axis=0))
        near = np.argsort(distance, kind="stable")[: (distance < NEAR).sum()]
        count = 0
        for k in near:
            corner, close = self.corners.all[own[k]], distance[k] < 0.15
            # In space each term costs a polynomial along the edge, so only the worst are kept.
            highest = (
                (1.1 + degree / 4 if close else 2.1)
                if self.d < 3
                else ((2.1 if len(corner.site.sectors) == 1 else 1.5) if close else 1.1)
            )
            terms = [(a, k, part) for a, k in corner.terms if a.real < highest for part in (0, 1)]
            if not terms or (cut := self._free_ray(cell, corner)) is None:
                continue
            turned = -corner.g * abs(corner.g @ cut) / (corner.g @ cut) / abs(z[:, k]).max()
            centre, along = corner.site.point.copy(), None
            if (axis := corner.site.axis) is not None:
                centre[axis] = (cell.lo + cell.hi)[axis] / 2
                along = np.eye(3)[axis] * 2 / (cell.hi - cell.lo)[axis]
            yield Source(centre, turned, corner.conductivity, terms, along)
            if (count := count + 1) == MOST * (self.d - 1):
                return

    def _free_ray(self, cell: Cell, corner: Corner) -> np.ndarray | None:
        """A direction from a corner that misses the cell, along which to cut its logarithm."""
        point, plane = corner.site.point, corner.site.plane
        if not (plane @ ((cell.lo < point) & (point < cell.hi))).all():
            return point - (cell.lo + cell.hi) / 2
        start, stop = corner.gap
        steps = np.linspace(0, np.linalg.norm(cell.hi - cell.lo), 400)[1:, None]
        for angle in start + (stop - start) * np.array([0.5, 0.25, 0.75, 0.1, 0.9]):
            ray = point + steps * corner.site.direction(angle)
            ray = ray[((cell.lo <= ray) & (ray <= cell.hi)).all(1)]
            if not cell.holds(ray[self.layout.region(ray) == cell.region]).any():
                return corner.site.direction(angle)
        return None

    def _multipoles(
        self, cell: Cell, centre: np.ndarray, radius: float, degree: int
    ) -> Iterator[Source]:
        """In z an anisotropic disc is an ellipse, whose singularities lie between its foci."""
        conductivity = self.corners.tensor(cell.inside[0], cell.region)
        g, (values, vectors) = isotropic_axes(conductivity) / radius, np.linalg.eigh(conductivity)
        count = _useful_orders(cell, centre, radius, degree // 2 + 3)
        focus = np.sqrt(1 - values[0] / values[1])
        orders = range(1, count + 1) if focus < 0.4 else ()
        terms = [(0j, 1, 0), *((complex(-n), 0, part) for n in orders for part in (0, 1))]
        yield Source(centre, g, conductivity, terms)
        for k in () if orders else range(2 * count):
            s = math.cos(math.pi * (k + 0.5) / (2 * count))
            pole = centre + s * focus * radius * vectors[:, 0]
            yield Source(pole, g, conductivity, [(-1, 0, 0), (-1, 0, 1)])

    def _poles(self, cell: Cell, centre: np.ndarray, radius: float, degree: int) -> Poles:
        count = (degree // 2 + 3) ** 2
        height, angle = (2 * np.arange(count) + 1) / count - 1, 2.399963229728653 * np.arange(count)
        ring = np.sqrt(1 - height**2)
        shell = np.stack([ring * np.cos(angle), ring * np.sin(angle), height], 1)
        centres = centre + 0.3 * radius * np.concatenate([np.zeros((1, 3)), shell])
        resistivity = np.linalg.inv(self.corners.tensor(cell.inside[0], cell.region))
        return Poles(torch.from_numpy(centres), torch.from_numpy(resistivity))


def _useful_orders(cell: Cell, centre: np.ndarray, radius: float, most: int) -> int:
    """How many multipoles of a circle a cell needs, and its points can hold in check.

    Sines stand in for the higher ones of a circle further off. Where a face passes a tiny circle,
    a multipole would carry heat through it between the points.
    """
    nearest = max(cell.distance(centre), radius)
    count = math.ceil(most / (1 + 1.5 * math.log(nearest / radius)))
    beside = np.minimum(centre - cell.lo, cell.hi - centre).min() < 2 * radius
    return min(count, int(200 * nearest / cell.extent.max())) if beside else count


def _powers(sources: list[Source]) -> Powers:
    terms = [(i, a.real, a.imag, *rest) for i, s in enumerate(sources) for a, *rest in s.terms]
    centres, g, conductivity = (np.array([source[k] for source in sources]) for k in range(3))
    arrays = centres, np.stack([g.real, g.imag], 1), conductivity, np.array(terms, dtype=float)
    return Powers(*map(torch.from_numpy, arrays))
