"""Layers of cells along the walls at which a transient starts with a jolt.

A quench makes a layer of width √(αt), too thin for a first estimate to make sense of. Boxes follow
it along a flat wall. Round a circle or sphere they would have to be small in every direction, so
there the layout gets shells.
"""

from __future__ import annotations

import math

import numpy as np
import torch

from .._physics.residuals import capacity, misfit
from .._physics.scales import Scales
from .._problems.conditions import Periodic
from .._problems.conductivity import eigenpairs
from .._problems.data import At, evaluate
from .._problems.geometry import Layout
from .._problems.geometry.layout import shell
from .._problems.geometry.records import Array
from .._problems.problems import Heat, Problem
from .settings import SETTINGS
from .times import earliest_time

STEP = 1e-7  # of the earliest time and of the domain, for values and slopes at the start
SPOTS = np.array([[0.43, 0.29], [0.13, 0.71], [0.89, 0.53]])  # at which a wall is looked at


def layered(problem: Problem, scales: Scales, tol: float) -> tuple[Layout, Array | None]:
    """The problem's layout with any shells, and flat boxes [K, 2, d] to cut along."""
    layout, d, shells, cuts = problem.layout, problem.dimension, [], []
    if not isinstance(problem, Heat) or len(walls := layout.walls()) > SETTINGS.most_layered:
        return layout, None
    bounds, tol = layout.domain.bounds, max(tol, STEP)
    allowed = tol * max(scales.spread, scales.heating / scales.strongest)
    last, ratio = SETTINGS.last_layer, SETTINGS.layer_ratio
    for wall in walls:
        x, normals = (np.reshape(part, (-1, d)) for part in wall.place(SPOTS[:, : max(d - 1, 1)]))
        width, jolt = _earliest_layer(problem, scales, wall.side, x, normals)
        if jolt * (width * wall.measure / layout.volume) ** 0.5 <= SETTINGS.jolt * allowed:
            continue
        width *= SETTINGS.first_layer * max(allowed / jolt, tol / 2) ** 0.25
        for centre, radius in layout.spheres:
            if abs(np.linalg.norm(x - centre, axis=1) - radius).max() < 1e3 * layout.tol:
                way = -np.sign(normals[0] @ (x[0] - centre))
                for depth in _depths(width, radius * last[1 + int(way > 0)], ratio[1]):
                    row = [*centre, *sorted([radius, radius + way * depth])]
                    if len(within := Layout(shell(*row), layout.regions).present) == 1:
                        shells.append((-depth, *row, within[0]))
                # A bent frame reaches only a quarter of the way round.
                cuts += [np.where(np.arange(d) == k, centre, bounds) for k in range(d)]
        (lo, hi), across = layout.surfaces, abs(normals[0]) == 1
        on = ((lo - layout.tol <= x[0]) & (x[0] <= hi + layout.tol)).all(1)
        for k in np.flatnonzero(on & ((hi - lo <= layout.tol) & across).any(1))[:1]:
            for depth in _depths(width, last[0] * np.ptp(bounds, axis=0) @ across, ratio[0]):
                cuts.append(np.where(across, x[0] - depth * normals[0], [lo[k], hi[k]]))
    shelled = layout.with_shells(np.array([row[1:] for row in sorted(shells)]))  # thinner ones win
    return shelled, np.array(cuts) if cuts else None


def _depths(first: float, last: float, ratio: float) -> Array:
    """A geometric series between two depths, of about this ratio."""
    return np.geomspace(last, first, max(round(math.log(last / first, ratio)) + 1, 0))


def _earliest_layer(
    problem: Heat, scales: Scales, side: str, points: Array, outwards: Array
) -> tuple[float, float]:
    """Its width at some points of a wall, and how far u has to change within it."""
    if isinstance(condition := problem.boundary[side], Periodic):
        return 0.0, 0.0
    regions, earliest = problem.layout.region(points), earliest_time(problem.duration, scales)
    x, normals = (torch.from_numpy(part[regions == regions[0]]) for part in (points, outwards))
    medium, step = problem.media[regions[0]], STEP * np.ptp(problem.domain.bounds, axis=0).min()
    near = evaluate(problem.initial, "initial", At(x - step * normals))
    conormals = eigenpairs(medium.conductivity, At(x, 0 * near, near)).times(normals)
    law = (conormals * normals).sum(1)
    steps = step * conormals / conormals.norm(dim=1, keepdim=True)
    inside = At(torch.cat([x - steps, x - 2 * steps]))
    near, behind = evaluate(problem.initial, "initial", inside).reshape(2, -1)
    u, inflow = 2 * near - behind, conormals.norm(dim=1) * (near - behind) / step
    widths = (law / capacity(medium, x) * earliest).sqrt()
    lacking, h = misfit(condition, At(x, torch.full_like(u, STEP * earliest), u), u, inflow)
    jolts = lacking if h is None else lacking / (law / widths + h)
    return float(widths.min()), float(abs(jolts).max())
