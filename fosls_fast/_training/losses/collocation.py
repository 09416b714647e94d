"""The points of a problem's loss: in each subdomain, on its sides and on its interfaces."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._physics.inputs import is_box
from ..._problems.geometry import Facet
from ..._problems.geometry.rules import groups, pick, sobol
from ..._problems.points import Grid, Sampler, Side, is_count
from ..._problems.problems import Problem
from ..._problems.subdomains import Subdomains


class Points(NamedTuple):
    """One draw. Subdomains go by their numbers, and an interface's normals leave the first."""

    interior: list[Tensor]
    sides: dict[tuple[int, str], Side]
    interfaces: dict[tuple[int, int], Side]
    initial: list[Tensor]


@dataclass(frozen=True, eq=False)
class Collocation:
    """Draws `points` and `boundary_points` as a loss takes them, and initial ones if `initial`.

    With materials, a count is shared half by size and half evenly, so that a thin layer has many.
    """

    problem: Problem
    subdomains: Subdomains
    sampler: Sampler
    points: Any
    boundary_points: Any
    initial: bool

    def draw(self, seed: int) -> Points:
        problem, sampler, edge = self.problem, self.sampler, self.boundary_points
        several = len(self.subdomains) > 1
        points = sampler.interior(self.points, seed)
        n, columns = points.shape
        if several and is_count(self.points):
            interior = self._spread(n, seed, timed=problem.duration is not None)
        else:
            interior = self._split(points, "points")
        usual = max(2 * len(problem.boundary), round(2 * columns * n ** (1 - 1 / columns)))
        if edge is None:
            edge = self.points if isinstance(self.points, Grid) and is_box(problem) else usual
        sides = {
            (k, name): Side(side.points[index], side.normals[index])
            for name, side in sampler.boundary(edge, seed).items()
            for k, index in groups(self.locate(side.points))
        }
        interfaces, initial = {}, []
        if several:
            faces: dict[Any, Facet] = self.subdomains.faces
            inner = {key: face for key, face in faces.items() if isinstance(key[1], int)}
            interfaces = self._on(inner, usual * len(inner) // 2, seed)
            if is_count(edge):
                outer = {key: face for key, face in faces.items() if key not in inner}
                sides = self._on(outer, max(int(edge), len(outer)), seed)
        if self.initial:
            start = sampler.initial(edge, usual, seed)
            if several and is_count(edge):
                drawn = self._spread(len(start), seed, timed=False)
                initial = [torch.nn.functional.pad(x, (0, 1)) for x in drawn]
            else:
                initial = self._split(start, "boundary_points at t = 0")
        return Points(interior, sides, interfaces, initial)

    def locate(self, points: Tensor) -> np.ndarray:
        return self.subdomains.locate(points[:, : self.problem.dimension].numpy())

    def _split(self, points: Tensor, name: str) -> list[Tensor]:
        if len(self.subdomains) == 1:
            return [points]
        found = self.locate(points)
        for k in sorted(set(range(len(self.subdomains))) - set(found.tolist())):
            region = self.subdomains.regions[k]
            where = f"materials[{region - 1}]" if region else "the background material"
            raise ValueError(
                f"{name} has no point in a piece of {where}; add some, or give a count"
            )
        return [points[index] for _, index in groups(found)]

    def _spread(self, n: int, seed: int, timed: bool) -> list[Tensor]:
        counts = _shares(n, np.array([w.sum() for _, w in self.subdomains.rules]), "points")
        drawn = [self.subdomains.sample(k, count, seed + k) for k, count in enumerate(counts)]
        return [self.sampler.with_times(x, seed) if timed else torch.from_numpy(x) for x in drawn]

    def _on(self, faces: dict[Any, Facet], n: int, seed: int) -> dict[Any, Side]:
        """n points of the faces' rules, chosen by their weights."""
        counts = _shares(n, np.array([face.w.sum() for face in faces.values()]), "boundary_points")
        sides = {}
        for j, (key, face) in enumerate(faces.items()):
            even = (np.arange(counts[j]) + sobol(1, 1, seed + j).item()) / counts[j]
            index = pick(face.w, even)[0]
            points = self.sampler.with_times(face.x[index], seed + j)
            sides[key] = Side(points, torch.from_numpy(face.normal[index]))
        return sides


def _shares(n: int, sizes: np.ndarray, name: str) -> list[int]:
    """n as a sum of one positive count for each size."""
    if n < len(sizes):
        raise ValueError(f"{name} must be at least {len(sizes)} for these materials, got {n}")
    weights = sizes / sizes.sum() + 1 / len(sizes)
    running = np.round(np.cumsum(weights) / weights.sum() * (n - len(sizes))).astype(int)
    return (1 + np.diff(running, prepend=0)).tolist()
