"""Where to start, and what to do with the cells that hold the error: grow their patch, or split."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ..._physics.residuals import capacity
from ..._problems.breaks import breaks
from ..._problems.conductivity import eigenpairs, is_uniform
from ..._problems.data import At, evaluate, varies
from ..._problems.geometry.ridges import Site, ridges
from ..._problems.problems import Heat, Problem
from .operator import Operator
from .partition import Cell, Partition
from .stage import Stage
from .system import DEGREES

SMOOTH = 0.35  # the most that a level may leave of the last one's residual, to be worth another
CHEAP = 4  # the level up to which patches grow freely
SMALLEST = 1e-9  # of a cell's coordinates: below this, rounding moves its points too much


def first_partition(problem: Problem, tol: float) -> Partition:
    """Boxes with at most a few corners and one hole each, at a level that suits `tol`."""
    layout, d = problem.layout, problem.dimension
    partition = Partition(layout, problem.periodic)
    corners = partition.corners
    centres = np.array([centre for centre, _ in layout.spheres]).reshape(-1, d)
    radii = np.array([radius for _, radius in layout.spheres])
    edges = ridges(layout)
    smallest = 1e-6 * np.ptp(problem.domain.bounds, axis=0)

    def choose(cells: list[Cell]) -> tuple[int, float] | None:
        lo, hi = cells[0].lo, cells[0].hi
        if d != 2 and (faces := _inner_faces(cells) or _inner_edges(cells[0], edges)):
            return min(faces, key=lambda f: abs((f[1] - lo[f[0]]) / (hi - lo)[f[0]] - 0.5))
        near = np.linalg.norm(centres - centres.clip(lo, hi), axis=1) < radii * (1 - 1e-9)
        near &= 2 * radii < (hi - lo).max()
        held = corners[((lo <= corners) & (corners <= hi)).all(1)]
        if near.sum() <= 1 and len(held) <= 6:
            return None
        spread = np.ptp(np.concatenate([held, centres[near].clip(lo, hi)]), axis=0)
        axis = int((spread if spread.any() else hi - lo).argmax())
        if (hi - lo)[axis] < smallest[axis]:
            return None
        # Near the middle, through a corner if one is there, and clear of the circles.
        planes = (layout.planes(axis) - lo[axis]) / (hi - lo)[axis]
        middle = abs(planes - 0.5) < 0.3
        shares = np.concatenate([planes[middle], np.linspace(0.3, 0.7, 41)])
        cuts = lo[axis] + (hi - lo)[axis] * shares
        cuts[: middle.sum()] = layout.planes(axis)[middle]
        clearance = abs(cuts[:, None] - centres[near, axis]) / radii[near]
        cost = abs(shares - 0.5) - (np.arange(len(cuts)) < middle.sum())
        return axis, float(cuts[(cost + 2 * (1.5 - clearance).clip(0, 0.6).sum(1)).argmin()])

    partition.split_while(choose)
    level = (2, 3 - (len(partition.cells) > 3) + (tol < 1e-5), 3 - (len(partition.cells) > 3))
    partition.levels = dict.fromkeys(partition.cells, level[d - 1])
    return partition


def refine(stage: Stage, attention: Tensor, reduction: float, power: float) -> bool:
    """Improve enough cells to shrink the error by `reduction`; False if none can be.

    A cell's residual counts times its fineness to `power`: 0 aims at the flux, and 1 at u.
    """
    check = stage.attempt.check
    residual, twin = check.residual.squares @ attention, check.twin_residual @ attention
    share, order = (residual * check.fineness ** (2 * power)).sort(descending=True, stable=True)
    left = share.flip(0).cumsum(0).flip(0)
    marked = order[left > left[0] * min(max(0.3 * reduction**2, 0.003), 0.1)].tolist()
    partition, cells, split = stage.partition, stage.attempt.solution.system.cells, {}
    d = stage.problem.dimension
    for i in marked:
        # A residual that falls fast with the level belongs to a smooth solution. A patch costs
        # the cube of its size, so a large one grows only if that will soon be enough.
        ratio, level = (residual[i] / twin[i]).sqrt().item(), partition.levels[cells[i]]
        soon = level < CHEAP or ratio ** (2.5 if level == CHEAP else 1.3) < reduction
        if ratio < SMOOTH and (soon or d == 1) and level < len(DEGREES[d - 1]) - 1:
            partition.levels[cells[i]] += 1
            continue
        # The gap shows where the error lies, u's own bending which axis gave rise to it.
        roughness = (check.roughness[i] @ attention).prod(0).sqrt().numpy()
        axes = np.flatnonzero(roughness >= (0.01 if ratio < SMOOTH else 0.25) * roughness.max())
        split[cells[i]] = axes
        if d > 1 and (ratio >= SMOOTH or level > CHEAP):
            partition.levels[cells[i]] = max(level - 1, min(level, CHEAP - 1))
    return divide(stage, split) or len(split) < len(marked)


def divide(stage: Stage, axes: dict[Cell, Iterable[int]]) -> bool:
    """Split the boxes of these cells along the given axes; False if all are too small."""
    partition, operator = stage.partition, stage.attempt.solution.system.operator
    d, changed = stage.problem.dimension, False
    vertices = stage.singularities.points if d == 2 else np.empty((0, d))
    reach = abs(np.array(stage.problem.domain.bounds)).max(0)
    for node, cells in list(partition.leaves.items()):
        wanted = {int(axis): cell for cell in cells for axis in axes.get(cell, ())}
        nodes = [node]
        for axis, cell in wanted.items():
            lo, hi = cell.cloud[:, axis].min(), cell.cloud[:, axis].max()
            if hi - lo < SMALLEST * reach[axis]:
                continue
            own = vertices[((cell.lo <= vertices) & (vertices <= cell.hi)).all(1), axis]
            own = own[abs(own - (lo + hi) / 2) < 0.25 * (hi - lo)]
            cuts = _data_breaks(operator, cell, axis) or own.tolist() or [(lo + hi) / 2]
            cut = min(cuts, key=lambda c: abs(c - (lo + hi) / 2))
            nodes = [child for node in nodes for child in partition.split(node, axis, cut)]
            changed = True
    return changed


def _inner_faces(cells: list[Cell]) -> list[tuple[int, float]]:
    """The axis and coordinate of each flat face, normal to an axis, that crosses these cells' box."""
    lo, hi, faces = cells[0].lo, cells[0].hi, []
    for facet in (facet for cell in cells for facet in cell.surface(3)):
        axis = int(abs(facet.normal[0]).argmax())
        at, margin = float(facet.x[0, axis]), 1e-9 * (hi - lo)[axis]
        if (abs(facet.normal[:, axis]) == 1).all() and lo[axis] + margin < at < hi[axis] - margin:
            faces.append((axis, at))
    return faces


def _inner_edges(cell: Cell, edges: list[Site]) -> list[tuple[int, float]]:
    """The cuts after which each edge that runs along the cell's box is a whole edge of a box."""
    cuts, margin = [], 1e-9 * (cell.hi - cell.lo)
    for edge in edges:
        reach = np.eye(3)[edge.axis] * edge.reach
        start, stop = edge.point - reach, edge.point + reach
        overlap = np.minimum(stop, cell.hi) - np.maximum(start, cell.lo)
        if (overlap >= -margin).all() and overlap[edge.axis] > margin[edge.axis]:
            for end in (start, stop):
                within = (cell.lo + margin < end) & (end < cell.hi - margin)
                cuts += [(int(axis), float(end[axis])) for axis in np.flatnonzero(within)]
    return cuts


def _data_breaks(operator: Operator, cell: Cell, axis: int) -> list[float]:
    """The planes across an axis on which a coefficient, source or initial value jumps or kinks."""
    problem = operator.problem
    medium, d = problem.media[cell.region], problem.dimension
    initial = problem.initial if isinstance(problem, Heat) else 0.0
    if is_uniform(medium.conductivity) and not any(
        map(varies, (medium.source, medium.capacity, initial))
    ):
        return []
    lo, span = cell.lo[axis], (cell.hi - cell.lo)[axis]

    def along(through: np.ndarray) -> np.ndarray:
        def profile(s: np.ndarray) -> np.ndarray:
            points = np.repeat(through[None], len(s), 0)
            points[:, :, axis] = lo + span * s[:, None]
            points = points.reshape(-1, d)
            inside = problem.layout.region(points) == cell.region
            values = np.full((len(points), 4 + d), np.nan)
            if inside.any():
                x = torch.from_numpy(points[inside])
                at = operator.at(x)._replace(u=x.new_full((len(x),), operator.scales.offset))
                frame = eigenpairs(medium.conductivity, at)
                columns = [frame.values.log().sum(1), capacity(medium, x).log()]
                columns += [
                    evaluate(medium.source, "source", at),
                    evaluate(initial, "initial", At(x)),
                ]
                columns += frame.times(torch.ones_like(x)).unbind(1)
                values[inside] = torch.stack(columns, 1).numpy()
            return values.reshape(len(s), -1)

        return np.array(breaks(profile, 4))

    lines = cell.inside[:: len(cell.inside) // 7 + 1][: 1 if d == 1 else None]
    found = along(lines)
    if len(found) and d > 1:  # a plane shows at the same place on lines beside these
        again = along(lines + 0.013 * (cell.centre - lines))
        found = found[(abs(found[:, None] - again) < 1e-9).any(1)]
    return (lo + span * found).tolist()
