"""The scales and weight of each cell's rows."""

from __future__ import annotations

import heapq
import math
from typing import NamedTuple

import numpy as np
import torch

from ..._physics.residuals import capacity
from ..._problems.conditions import Neumann, Periodic
from ..._problems.conductivity import eigenpairs
from .operator import Operator
from .partition import Cell
from .resources import Resources


class Gauge(NamedTuple):
    """A cell's length ℓ and flux scale S, and the weight of all its rows.

    In a transient, ℓ is how far heat goes in the time 1/shift along the best direction, and
    `reach`, the length of the balance row, how far at the conductivity S.
    """

    length: float
    scale: float
    reach: float
    weight: float


def gauge_cells(
    operator: Operator, neighbours: dict[Cell, list[Cell]], resources: Resources
) -> dict[Cell, Gauge]:
    """Weights each cell by its flux scale over that of its best path to a fixed temperature.

    A good conductor inside a poor one can pass on only a small flux, so its own rows must hold
    that much more exactly, or its temperature drifts at no cost in residual.
    """
    cells = list(neighbours)
    measured = resources.cached_all(
        {(operator, cell): cell for cell in cells}, lambda new: _measure(operator, new, resources)
    )
    scales = [gauge.scale for gauge, _ in measured]
    grounds = [ground for _, ground in measured]
    if not any(grounds):
        grounds[scales.index(max(scales))] = math.inf
    queue = sorted((-min(pair), i) for i, pair in enumerate(zip(scales, grounds, strict=True)))
    index, ratios = {cell: i for i, cell in enumerate(cells)}, {}
    while queue:  # widest paths, as Dijkstra finds the shortest
        width, i = heapq.heappop(queue)
        if i not in ratios:
            ratios[i] = scales[i] / -width if width else 1.0
            for j in {index[cell] for cell in neighbours[cells[i]]} - ratios.keys():
                heapq.heappush(queue, (max(width, -scales[j]), j))
    least = min(ratios.values())
    # Rounded, so that refining one cell leaves the others' rows, and factors, as they were.
    return {
        cell: gauge._replace(weight=8.0 ** math.floor(math.log(ratios[i] / least, 8)))
        for i, (cell, (gauge, _)) in enumerate(zip(cells, measured, strict=True))
    }


def _measure(
    operator: Operator, cells: list[Cell], resources: Resources
) -> list[tuple[Gauge, float]]:
    """Each cell's scales, and the conductivity that ties it to a fixed level of u."""
    problem, size, found = operator.problem, operator.scales.length, {}
    for region in {cell.region for cell in cells}:
        own, medium = [cell for cell in cells if cell.region == region], problem.media[region]
        x = torch.from_numpy(np.concatenate([cell.inside for cell in own]))
        values = eigenpairs(medium.conductivity, operator.at(x)._replace(u=operator.u(x))).values
        logs = torch.stack([*values.aminmax(dim=1), capacity(medium, x)], 1).log().numpy()
        counts = np.array([len(cell.inside) for cell in own])
        means = np.exp(np.add.reduceat(logs, counts.cumsum() - counts) / counts[:, None])
        for cell, (weak, strong, c) in zip(own, means.tolist(), strict=True):
            scale = weak ** (1 - operator.exponent) * strong**operator.exponent
            reaction = operator.shift * c
            length, reach = (((3 / size) ** 2 + reaction / k) ** -0.5 for k in (strong, scale))
            held = any(
                facet.side and not isinstance(problem.boundary[facet.side], Neumann | Periodic)
                for facet in resources.cached((cell, "surface"), cell.surface, 2)
            )
            found[cell] = Gauge(length, scale, reach, 1.0), math.inf if held else reaction * size**2
    return [found[cell] for cell in cells]
