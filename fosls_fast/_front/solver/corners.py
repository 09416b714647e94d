"""Finds the points of a plane, and the edges in space, at which a solution is singular."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._physics.singular import Wedge, corner_terms, exponents, isotropic_axes
from ..._problems.breaks import breaks
from ..._problems.conditions import Dirichlet, Neumann, Periodic
from ..._problems.conductivity import eigenpairs, is_uniform
from ..._problems.data import At, evaluate, varies
from ..._problems.geometry import Sector, Vertex
from ..._problems.geometry.ridges import Site, ridges
from ..._problems.problems import Problem


class Corner(NamedTuple):
    """One wedge at a site. `gap` is the range of angles after it that are free of its region."""

    site: Site
    region: int
    conductivity: np.ndarray  # frozen, [d, d]
    g: np.ndarray  # z = g·(x - point)
    gap: tuple[float, float]
    terms: list[tuple[complex, int]]


class Corners:
    """Corners of the domain, changes of condition, breaks in boundary data, meeting materials.

    `u` gives the current solution at points, for nonlinear conductivities. `jumps` holds the
    sides with a jump in Dirichlet data on them or at their end, whose outflow is infinite.
    """

    def __init__(self, problem: Problem, u: Callable[[Tensor], Tensor]) -> None:
        self.problem, self.layout, self.u = problem, problem.layout, u
        self.size = float(np.ptp(problem.domain.bounds, axis=0).min())
        self.times = [None] if problem.duration is None else [*problem.duration * np.r_[0.37, 0.91]]
        self.jumps: set[str] = set()
        vertices = [*self.layout.vertices, *self._data_breaks()]
        sites = [Site(*vertex, np.eye(2), None, 0.0) for vertex in vertices] + ridges(self.layout)
        self.all = [corner for site in sites for corner in self._corners(site)]

    def tensor(self, point: np.ndarray, region: int) -> np.ndarray:
        """Λ frozen at a point. Forming it limits its anisotropy to what rounding leaves."""
        x = torch.tensor(point[None])
        at = _at(x, self.times[-1])._replace(u=self.u(x))
        frame = eigenpairs(self.problem.media[region].conductivity, at)
        values, vectors = frame.values[0].numpy(), frame.vectors[0].numpy()
        return vectors.T * values.clip(1e-12 * values.max()) @ vectors

    def _data(self, side: str, x: np.ndarray) -> np.ndarray:
        """Every datum of a side's condition at points, at a few times: [N, q]."""
        condition = self.problem.boundary[side]
        columns = [
            evaluate(datum, f"{type(condition).__name__}'s {name}", _at(torch.from_numpy(x), t))
            for name, datum in vars(condition).items()
            for t in self.times
        ]
        return torch.stack(columns, 1).numpy()

    def _data_breaks(self) -> Iterator[Vertex]:
        for side, _, place in self.layout.walls() if self.problem.dimension == 2 else ():
            if any(map(varies, vars(self.problem.boundary[side]).values())):
                # A whole circle is searched a little past its seam, where a break may lie.
                ends = place(np.array([0.0, 1.0]))[0]
                over = 0.1 * bool(abs(ends[1] - ends[0]).max() < 1e-9 * self.size)
                found = np.array(breaks(functools.partial(self._along, side, place, 1 + over)))
                found = found * (1 + over)
                found = found[(over / 2 < found) & (found <= 1 + over / 2)]
                for point, normal in zip(*place(found), strict=True) if len(found) else ():
                    angle = math.atan2(normal[1], normal[0]) + np.pi / 2
                    region = int(self.layout.region(point[None])[0])
                    yield Vertex(point, [Sector(angle, angle + np.pi, region, side, side)])

    def _along(
        self, side: str, place: Callable[..., tuple], turns: float, s: np.ndarray
    ) -> np.ndarray:
        return self._data(side, place(turns * s)[0])

    def _corners(self, site: Site) -> Iterator[Corner]:
        for chain in _chains(site.sectors):
            sides = chain[0].start_side, chain[-1].stop_side
            conditions = [self.problem.boundary[side] for side in sides if side is not None]
            tensors = [k for sector in chain if (k := self._frozen(site, sector)) is not None]
            if len(tensors) < len(chain) or any(isinstance(c, Periodic) for c in conditions):
                continue
            fixed = [isinstance(condition, Dirichlet) for condition in conditions]
            wedges = [
                Wedge(sector, site.plane @ tensor @ site.plane.T)
                for sector, tensor in zip(chain, tensors, strict=True)
            ]
            roots = exponents(wedges, (fixed[0], fixed[1]) if fixed else None)
            if self.layout.spheres or not all(
                isinstance(c, Dirichlet | Neumann) for c in conditions
            ):
                roots = np.concatenate([roots, roots + 1])  # as curved and Robin sides give
            terms = corner_terms(roots, fixed == [True, True] and self._jump(site, chain))
            for (sector, planar), tensor in zip(wedges, tensors, strict=True):
                starts = [s.start for s in site.sectors if s.region == sector.region]
                width = min((start - sector.stop + 1e-9) % (2 * np.pi) for start in starts)
                g, gap = isotropic_axes(planar) @ site.plane, (sector.stop, sector.stop + width)
                yield Corner(site, sector.region, tensor, g, gap, terms)

    def _frozen(self, site: Site, sector: Sector) -> np.ndarray | None:
        """Λ in a sector; None at a cusp, or if so anisotropic that freezing it says nothing."""
        inside = self._step(site, (sector.start + sector.stop) / 2, 1e-8)
        if sector.stop - sector.start < 1e-6 or not self.layout.domain.contains(inside[None])[0]:
            return None
        conductivity = self.tensor(inside, sector.region)
        limit = 1e7 if is_uniform(self.problem.media[sector.region].conductivity) else 1e2
        values = np.linalg.eigvalsh(conductivity)
        return conductivity if values[-1] < limit * values[0] else None

    def _jump(self, site: Site, chain: list[Sector]) -> bool:
        """Whether the Dirichlet data differ across a corner by an amount that does not shrink."""
        rays = (chain[0].start_side, chain[0].start), (chain[-1].stop_side, chain[-1].stop)
        one, other = (
            self._data(str(side), np.array([self._step(site, angle, r) for r in (1e-10, 1e-7)]))
            for side, angle in rays
        )
        near, far = abs(one - other).max(1)
        if jump := bool(near > 0.9 * far and near > 1e-11 * max(abs(one).max(), 1e-280)):
            self.jumps |= {str(side) for side, _ in rays}
        return jump

    def _step(self, site: Site, angle: float, fraction: float) -> np.ndarray:
        distance = fraction * max(self.size, 1e-3 * abs(site.point).max())
        return site.point + distance * site.direction(angle)


def _at(x: Tensor, t: float | None) -> At:
    return At(x, None if t is None else x.new_full((len(x),), t))


def _chains(sectors: list[Sector]) -> Iterator[list[Sector]]:
    """The runs of adjacent sectors from wall to wall, or all of them round an inner point."""
    starts = [i for i, sector in enumerate(sectors) if sector.start_side is not None]
    for i, j in zip(starts, [*starts[1:], *(k + len(sectors) for k in starts[:1])], strict=True):
        yield (sectors * 2)[i:j]
    if sectors and not starts:
        yield sectors
