"""What a solution is made of, whichever method found it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._problems.geometry import Facet, Layout

# Points evaluated at once. That bounds the memory of a query, yet leaves each of a thousand
# cells enough points to pay for a call.
BLOCK = 1 << 18


class Piece(NamedTuple):
    """The part of one region inside a box."""

    lo: np.ndarray
    hi: np.ndarray
    region: int


class Field(ABC):
    """Gives u and σ = Λ∇u in the user's units."""

    @abstractmethod
    def __call__(self, x: Tensor, t: Tensor | None) -> Tensor:
        """(u, σ) [N, 1 + d] at points x [N, d] of the domain, all float64 on the CPU."""

    @abstractmethod
    def pieces(self, t: float | None) -> Sequence[Piece]:
        """A partition of the domain on whose parts the field is smooth at time t."""

    def u(self, x: Tensor, t: Tensor | None) -> Tensor:
        """The first column alone, [N, 1], which may cost far less."""
        return self(x, t)[:, :1]

    def inflow(self, layout: Layout, side: str, t: Tensor | None) -> Tensor:
        """∫ σ·n over a side: [m] for times t [m], or [1]. The pieces must not change with t."""
        x, areas = wall_rule(wall_facets(layout, [side], self.pieces(None)))
        if t is None:
            return (evaluate(self, x, None, slice(1, None)) * areas).sum()[None]
        totals = []
        for some in t.split(1 + BLOCK // len(x)):
            everywhen = x.repeat(len(some), 1), some.repeat_interleave(len(x))
            sigma = evaluate(self, *everywhen, slice(1, None))
            totals.append(sigma.view(len(some), x.numel()) @ areas.flatten())
        return torch.cat(totals)


@dataclass(frozen=True)
class Accuracy:
    """Relative error estimates; `flux_refusal` says why the flux is withheld, if it is."""

    error: float
    flux_error: float
    imbalance: float
    flux_refusal: str | None = None
    unbounded: tuple[str, ...] = ()  # sides whose outflow is infinite
    resolved: tuple[float, ...] | None = None  # times from which the flux, and each outflow, hold


@dataclass(frozen=True, eq=False)
class Residuals:
    """How far the equations are from holding, at points that the solution was not fitted at."""

    points: Tensor  # [N, d]
    times: Tensor  # [m]; a lone zero if the solution is steady
    values: Tensor  # [N, m]


def wall_facets(layout: Layout, sides: Collection[str], pieces: Sequence[Piece]) -> list[Facet]:
    """Rules on those sides, graded because the flux may be singular where a side ends."""
    facets = (facet for piece in pieces for facet in layout.surface(*piece, 24, graded=True))
    return [facet for facet in facets if facet.side in sides]


def wall_rule(facets: Sequence[Facet]) -> tuple[Tensor, Tensor]:
    """Points [N, d], and outward normals times weights [N, d]."""
    return (
        torch.from_numpy(np.concatenate([f.x for f in facets])),
        torch.from_numpy(np.concatenate([f.normal * f.w[:, None] for f in facets])),
    )


def evaluate(
    field: Callable[[Tensor, Tensor | None], Tensor],
    x: Tensor,
    t: Tensor | None,
    columns: slice = slice(None),
    size: int = BLOCK,
) -> Tensor:
    """Those columns of (u, σ) at any number of points, a block at a time."""
    result = torch.empty(len(x), len(range(1 + x.shape[1])[columns]), dtype=torch.float64)
    for start in range(0, len(x), size):
        block = slice(start, start + size)
        result[block] = field(x[block], None if t is None else t[block])[:, columns]
    return result
