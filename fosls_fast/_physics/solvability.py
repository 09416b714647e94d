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
    require_zero_sum(net, coarse, gross, 1e-6)


def require_zero_sum(net: float, other: float, gross: float, tol: float) -> None:
    """Refuse a `net` heat above `tol` of the `gross`, unless `other`, a coarser sum, doubts it."""
    if abs(net) > tol * gross + 10 * abs(net - other):
        raise ValueError(
            f"no side fixes u, so the source and the inflows must sum to zero, but they bring in a "
            f"net heat of {net:.6g} (of {gross:.6g} gross) and there is no steady state; make them "
            "balance, or give a side a Dirichlet or Robin condition"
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
