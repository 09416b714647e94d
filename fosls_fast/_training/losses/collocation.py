"""The points of a problem's loss: in each subdomain, on its sides and on its interfaces."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._physics.ansatz import Trial
from ..._physics.inputs import is_box
from ..._physics.units import Units
from ..._problems.geometry import Facet
from ..._problems.geometry.rules import groups, pick, sobol
from ..._problems.points import Grid, Sampler, Side, is_count
from ..._problems.problems import Problem
from ..._problems.subdomains import Subdomains
from .features import Features, is_rough


class Group(NamedTuple):
    """The points [N, D] of one term, each with its `mass` [N] in the mean of its kind."""

    points: Tensor
    normals: Tensor  # [N, d] on a surface, and otherwise [N, 0]
    mass: Tensor

    @staticmethod
    def even(points: Tensor, normals: Tensor | None = None) -> Group:
        normals = points[:, :0] if normals is None else normals
        return Group(points, normals, points.new_ones(len(points)))


class Points(NamedTuple):
    """One draw. Subdomains go by their numbers, and an interface's normals leave the first."""

    interior: dict[int, Group]
    sides: dict[tuple[int, str], Group]  # those with a term; like sides go by the first's name
    interfaces: dict[tuple[int, int], Group]
    initial: dict[int, Group]
    boundary: Tensor  # all the points of all sides


@dataclass(frozen=True, eq=False)
class Collocation:
    """Draws `points` and `boundary_points`, as a loss takes them, for what `trial` does not meet.

    With materials, a count is shared half by size and half evenly, so that a thin layer has many.
    `units` are those of a scaled loss; without them every point has the same mass.
    """

    problem: Problem
    subdomains: Subdomains
    sampler: Sampler
    features: Features
    trial: Trial
    units: Units | None
    points: Any
    boundary_points: Any

    def draw(self, seed: int) -> Points:
        problem, edge = self.problem, self.boundary_points
        interior = self._focused(self._interior(seed), self.points)
        n, columns = sum(len(g.points) for g in interior.values()), interior[0].points.shape[1]
        usual = max(2 * len(problem.boundary), round(2 * columns * n ** (1 - 1 / columns)))
        if edge is None:
            edge = self.points if isinstance(self.points, Grid) and is_box(problem) else usual
        sides = self._focused(self._sides(edge, seed), edge)
        boundary = torch.cat([interior[0].points[:0], *(g.points for g in sides.values())])
        sides = {key: group for key, group in sides.items() if key[1] not in self.trial.meets}
        covered = {*self.trial.meets, *(name for _, name in sides)}
        if missing := [name for name in problem.boundary if name not in covered]:
            raise ValueError(
                f"boundary_points has no point on {missing}, whose conditions would be ignored"
            )
        inner = self._faces(int)
        interfaces = (
            self._focused(self._on(inner, usual * len(inner) // 2, seed), 1) if inner else {}
        )
        wanted = problem.duration is not None and "initial" not in self.trial.meets
        initial = self._initial(edge, usual, seed) if wanted else {}
        if is_rough(self.features.survey):
            inside, start = (
                torch.cat([boundary[:0], *(g.points for g in kind.values())])
                for kind in (interior, initial)
            )
            named = {
                name: torch.cat([g.points for key, g in sides.items() if key[1] == name])
                for _, name in sides
            }
            self.features.require_resolved(inside, named, start)
        kinds = [self._weighed(kind) for kind in (interior, sides, interfaces, initial)]
        return Points(kinds[0], self._joined(kinds[1]), kinds[2], kinds[3], boundary)

    def _focused(self, kind: dict[Any, Group], wanted: Any) -> dict[Any, Group]:
        """The groups with some points moved into brief features, if the loss chose the points."""
        if not is_count(wanted) or self.problem.duration is None:
            return kind
        focus = self.features.focus
        return {key: g._replace(mass=focus(g.points, self.sampler)) for key, g in kind.items()}

    def _interior(self, seed: int) -> dict[int, Group]:
        points = self.sampler.interior(self.points, seed)
        if is_count(self.points) and len(self.subdomains) > 1:
            drawn = enumerate(self._spread(len(points), seed))
            return {k: Group.even(self.sampler.with_times(x, seed)) for k, x in drawn}
        if is_count(self.points) and self.trial.inputs is not None:
            self.trial.inputs.crowd(points)
        return self._split(points, "points")

    def _sides(self, wanted: Any, seed: int) -> dict[tuple[int, str], Group]:
        sides: dict[str, Side] = self.sampler.boundary(wanted, seed)
        if is_count(wanted) and len(self.subdomains) > 1:
            faces = self._faces(str)
            return self._on(faces, max(int(wanted), len(faces)), seed)
        return {
            (k, name): Group.even(side.points[index], side.normals[index])
            for name, side in sides.items()
            for k, index in groups(self._locate(side.points))
        }

    def _initial(self, wanted: Any, usual: int, seed: int) -> dict[int, Group]:
        points = self.sampler.initial(wanted, usual, seed)
        if is_count(wanted) and len(self.subdomains) > 1:
            drawn = enumerate(self._spread(len(points), seed))
            return {k: Group.even(torch.from_numpy(np.pad(x, ((0, 0), (0, 1))))) for k, x in drawn}
        return self._split(points, "boundary_points at t = 0")

    def _weighed(self, kind: dict[Any, Group]) -> dict[Any, Group]:
        """Masses that sum to 1. Scaled, a short side counts as much as a long one, since it may be
        all that holds u, and early times count as if the clock had drawn them."""
        total, weighed = sum(len(group.points) for group in kind.values()), {}
        for key, group in kind.items():
            mass = group.mass
            if self.units is not None and self.problem.duration is not None:
                mass = mass * self.units.importance(group.points[:, -1], mass)
            share = len(mass) / total if self.units is None else 1 / len(kind)
            weighed[key] = group._replace(mass=mass * (share / mass.sum()))
        return weighed

    def _joined(self, sides: dict[tuple[int, str], Group]) -> dict[tuple[int, str], Group]:
        """One group for a subdomain's sides with the same condition, as each term costs a call."""
        first: dict[int, str] = {}
        alike: dict[tuple[int, str], list[Group]] = {}
        for (k, name), group in sides.items():
            name = first.setdefault(id(self.problem.boundary[name]), name)
            alike.setdefault((k, name), []).append(group)
        return {key: Group(*map(torch.cat, zip(*each, strict=True))) for key, each in alike.items()}

    def _locate(self, points: Tensor) -> np.ndarray:
        return self.subdomains.locate(points[:, : self.problem.dimension].numpy())

    def _split(self, points: Tensor, name: str) -> dict[int, Group]:
        if len(self.subdomains) == 1:
            return {0: Group.even(points)}
        split = {k: Group.even(points[index]) for k, index in groups(self._locate(points))}
        for k, region in enumerate(self.subdomains.regions):
            if k not in split:
                where = f"materials[{region - 1}]" if region else "the background material"
                raise ValueError(f"{name} has no point in a piece of {where}; add some")
        return split

    def _spread(self, n: int, seed: int) -> list[np.ndarray]:
        counts = _shares(n, np.array([w.sum() for _, w in self.subdomains.rules]), "points")
        near = [self._near_interfaces(k, count // 3, seed + k) for k, count in enumerate(counts)]
        return [
            np.concatenate([self.subdomains.sample(k, count - len(near[k]), seed + k), near[k]])
            for k, count in enumerate(counts)
        ]

    def _near_interfaces(self, k: int, n: int, seed: int) -> np.ndarray:
        """Up to n points of subdomain k, within the size of each interface and denser towards it.

        Round a small inclusion u varies on that scale, and heat would leak between even points.
        """
        faces = [(key, face) for key, face in self._faces(int).items() if k in key]
        found = [np.empty((0, self.problem.dimension))]
        for key, face in faces if self.problem.dimension > 1 else ():
            along, away = sobol(n // len(faces), 2, seed).T
            index, size = pick(face.w, along)[0], np.ptp(face.x, axis=0).max()
            inward = face.normal[index] * (-1 if key[0] == k else 1)
            x = face.x[index] + inward * size * away[:, None] ** 2
            found.append(x[self.subdomains.locate(x) == k])
        return np.concatenate(found)

    def _faces(self, kind: type) -> dict[Any, Facet]:
        """The subdomains' faces on sides (str) or on interfaces (int), if there are several."""
        faces = self.subdomains.faces if len(self.subdomains) > 1 else {}
        return {key: face for key, face in faces.items() if isinstance(key[1], kind)}

    def _on(self, faces: dict[Any, Facet], n: int, seed: int) -> dict[Any, Group]:
        """n points of the faces' rules, chosen by their weights."""
        counts = _shares(n, np.array([face.w.sum() for face in faces.values()]), "boundary_points")
        drawn = {}
        for j, (key, face) in enumerate(faces.items()):
            even = (np.arange(counts[j]) + sobol(1, 1, seed + j).item()) / counts[j]
            index = pick(face.w, even)[0]
            points = self.sampler.with_times(face.x[index], seed + j)
            drawn[key] = Group.even(points, torch.from_numpy(face.normal[index]))
        return drawn


def _shares(n: int, sizes: np.ndarray, name: str) -> list[int]:
    """n as a sum of one positive count for each size."""
    if n < len(sizes):
        raise ValueError(f"{name} must be at least {len(sizes)} for these materials, got {n}")
    weights = sizes / sizes.sum() + 1 / len(sizes)
    running = np.round(np.cumsum(weights) / weights.sum() * (n - len(sizes))).astype(int)
    return (1 + np.diff(running, prepend=0)).tolist()
