"""When a steady problem with no side that fixes u has a solution."""

from __future__ import annotations

import torch

from .._problems.conditions import Neumann
from .._problems.data import At, evaluate
from .._problems.problems import Problem


def require_balance(problem: Problem) -> None:
    """Refuse sources and inflows whose sum is not zero, beyond the error of summing them."""
    net, gross = _heat(problem, {1: 512, 2: 128, 3: 32}[problem.dimension])
    coarse, _ = _heat(problem, {1: 347, 2: 83, 3: 21}[problem.dimension])
    if abs(net) > 1e-6 * gross + 10 * abs(net - coarse):
        raise ValueError(
            f"no side fixes u, so the source and the inflows must sum to zero, but they sum to "
            f"{net:.3g}; balance them, or make a side Dirichlet or Robin"
        )


def _heat(problem: Problem, n: int) -> tuple[float, float]:
    """The heat that enters, with and without its sign, by a rule of n points an axis."""
    layout, parts = problem.layout, []
    for region in layout.present:
        x, w = map(torch.from_numpy, layout.quadrature(*problem.domain.bounds, region, n))
        parts.append(w * evaluate(problem.media[region].source, "source", At(x)))
        for facet in layout.surface(*problem.domain.bounds, region, n):
            if facet.side is not None and isinstance(side := problem.boundary[facet.side], Neumann):
                inflow = evaluate(side.g, "Neumann's g", At(torch.from_numpy(facet.x)))
                parts.append(torch.from_numpy(facet.w) * inflow)
    heat = torch.cat(parts)
    return heat.sum().item(), heat.abs().sum().item()
