"""Where to start, and what to do with the cells that hold the error: grow their patch, or split."""

from __future__ import annotations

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


def first_partition(problem: Problem, tol: float, anisotropy: float) -> Partition:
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
    # The heat stored near a tiny hole falls between a large cell's points, unseen by both twins.
    for node, cells in list(partition.leaves.items()) if isinstance(problem, Heat) else ():
        nodes = [node]
        for axis in range(d):
            for cut in sorted({cut for cell in cells for cut in _round_hole(cell, axis, 100)}):
                nodes = partition.split_all(nodes, axis, cut)
    # Flux scales are tried a level lower, where the best one serves as the next level's twin.
    fine = tol < 1e-5 and anisotropy < 30
    level = (2, 3 - (len(partition.cells) > 3) + fine, 3 - (len(partition.cells) > 3))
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
    count = int((left > left[0] * min(max(0.3 * reduction**2, 0.003), 0.1)).sum())
    partition, system, d = stage.partition, stage.attempt.solution.system, stage.problem.dimension
    split: dict[Cell, dict[int, list[float]]] = {}
    grown = False
    for i, part in zip(order[:count].tolist(), (share / share[0]).tolist(), strict=False):
        # A residual that falls fast with the level belongs to a smooth solution. A patch costs
        # the cube of its size, so a large one grows only if that will soon be enough.
        cell, ratio = system.cells[i], (residual[i] / twin[i]).sqrt().item()
        level, smooth = partition.levels[cell], ratio < SMOOTH
        x, bending = system.parts[i].interior.x.numpy(), (check.bending[i] @ attention).numpy()
        layers = [_layers(cell, x, bending, axis) for axis in range(d)]
        soon = level < CHEAP or d == 1 or ratio ** (2.5 if level == CHEAP else 1.3) < reduction
        # In space a split makes eight cells and their traces, so even slow growth is cheaper.
        grow = (smooth and soon) or (d == 3 and level < CHEAP - any(layers))
        if grow and level < len(DEGREES[d - 1]) - 1:
            partition.levels[cell], grown = level + 1, True
            continue
        if not smooth and part < 0.01:  # most likely the echo of a neighbour's trouble
            continue
        # The gap shows where the error lies, u's own bending which axis gave rise to it.
        roughness = (check.roughness[i] @ attention).prod(0).sqrt().numpy()
        axes = np.flatnonzero(roughness >= (0.01 if smooth else 0.25) * roughness.max())
        split[cell] = {axis: [] if smooth else layers[axis] for axis in axes.tolist()}
        if d > 1 and (not smooth or level > CHEAP):
            partition.levels[cell] = max(level - 1, min(level, CHEAP - 1))
    return divide(stage, split) or grown


def _layers(cell: Cell, x: np.ndarray, bending: np.ndarray, axis: int) -> list[float]:
    """Cuts that part off the ends of a cell, if nearly all of u's bending lies close to them."""
    lo, hi = cell.cloud[:, axis].min(), cell.cloud[:, axis].max()
    s, share = (x[:, axis] - lo) / (hi - lo), bending[:, axis] / (bending[:, axis].sum() + 1e-300)
    ends = [share[s < 0.15].sum(), share[s > 0.85].sum()]
    cuts = (lo + 0.18 * (hi - lo), hi - 0.18 * (hi - lo))
    return [cut for cut, end in zip(cuts, ends, strict=True) if end > 0.1 and sum(ends) > 0.9]


def divide(stage: Stage, wishes: dict[Cell, dict[int, list[float]]]) -> bool:
    """Split the boxes of these cells along the given axes; False if all are too small.

    A cut goes at a break in the data, else round a small hole, else where wished, else through a
    corner, else halfway.
    """
    partition, operator = stage.partition, stage.attempt.solution.system.operator
    d, changed = stage.problem.dimension, False
    corners = stage.singularities.points if d == 2 else np.empty((0, d))
    reach = abs(np.array(stage.problem.domain.bounds)).max(0)
    for node, cells in list(partition.leaves.items()):
        nodes = [node]
        for axis, cell in {k: c for c in cells for k in wishes.get(c, ())}.items():
            lo, hi = cell.cloud[:, axis].min(), cell.cloud[:, axis].max()
            if hi - lo < SMALLEST * reach[axis]:
                continue
            own = corners[((cell.lo <= corners) & (corners <= cell.hi)).all(1), axis]
            own = own[abs(own - (lo + hi) / 2) < 0.25 * (hi - lo)].tolist()
            breaks_, wished = _data_breaks(operator, cell, axis), wishes[cell][axis]
            wished = _round_hole(cell, axis, 12) or wished
            best = min(breaks_ or own or [(lo + hi) / 2], key=lambda c: abs(c - (lo + hi) / 2))
            for cut in wished if wished and not breaks_ else [best]:
                nodes = partition.split_all(nodes, axis, cut)
            changed = True
    return changed


def _round_hole(cell: Cell, axis: int, ratio: float) -> list[float]:
    """Cuts on either side of a circle or sphere whose radius is below 1/ratio of the cell."""
    size = cell.extent.max()
    for centre, radius in cell.layout.spheres:
        if ratio * radius < size and cell.distance(centre) < 1.01 * radius:
            reach = max(0.07 * size, 2.5 * radius)
            cuts = centre[axis] + reach * np.array([-1, 1])
            room = np.minimum(cuts - cell.lo[axis], cell.hi[axis] - cuts)
            return cuts[room > reach / 2].tolist()
    return []


def _inner_faces(cells: list[Cell]) -> list[tuple[int, float]]:
    """The axis and coordinate of each flat face, normal to an axis, inside these cells' box."""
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
