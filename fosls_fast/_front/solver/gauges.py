"""The scales and weight of each cell's rows."""

from __future__ import annotations

import heapq
import math

import torch

from ..._physics.residuals import capacity
from ..._problems.conditions import Neumann, Periodic
from ..._problems.conductivity import eigenpairs
from .collocation import Gauge, Operator
from .partition import Cell
from .resources import Resources


def gauge_cells(
    operator: Operator, neighbours: dict[Cell, list[Cell]], resources: Resources
) -> dict[Cell, Gauge]:
    """Weights each cell by its flux scale over that of its best path to a fixed temperature.

    A good conductor inside a poor one can pass on only a small flux, so its own rows must hold
    that much more exactly, or its temperature drifts at no cost in residual.
    """
    cells = list(neighbours)
    measured = [resources.cached((operator, c), _measure, operator, c, resources) for c in cells]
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


def _measure(operator: Operator, cell: Cell, resources: Resources) -> tuple[Gauge, float]:
    """A cell's scales, and the conductivity that ties it to a fixed level of u."""
    problem, size = operator.problem, operator.scales.length
    medium, x = problem.media[cell.region], torch.from_numpy(cell.inside)
    values = eigenpairs(medium.conductivity, operator.at(x)._replace(u=operator.u(x))).values
    weak, strong = (ends.log().mean().exp().item() for ends in values.aminmax(dim=1))
    scale = weak ** (1 - operator.exponent) * strong**operator.exponent
    reaction = operator.shift and operator.shift * capacity(medium, x).mean().item()
    length, reach = (((3 / size) ** 2 + reaction / k) ** -0.5 for k in (strong, scale))
    held = any(
        facet.side and not isinstance(problem.boundary[facet.side], Neumann | Periodic)
        for facet in resources.cached((cell, 2, "surface"), cell.surface, 2)
    )
    return Gauge(length, scale, reach, 1.0), math.inf if held else reaction * size**2
