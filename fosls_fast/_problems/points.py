"""Collocation points: Sobol, equally spaced, or the user's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .data import At, as_float64, require, whole
from .geometry import Layout
from .geometry.rules import sobol

MAX_POINTS = 100_000_000


class Grid:
    """Equally spaced points, ends included: `counts` along x, y, z and, last, time.

    The grid spans the domain's bounding box, and points outside the domain are left out.
    """

    def __init__(self, *counts: int) -> None:
        self.counts = tuple(whole(count, "each count of a Grid", 2) for count in counts)

    def __repr__(self) -> str:
        return f"Grid({', '.join(map(str, self.counts))})"


class Side(NamedTuple):
    """Points [N, D] on one side, and its outward normals [N, d] there."""

    points: Tensor
    normals: Tensor


@dataclass(frozen=True, eq=False)
class Sampler:
    """Turns a count, a `Grid` or given points into float64 points whose last column is time.

    `clock` maps numbers spread evenly over (0, 1) to times; a steady problem has none.
    """

    layout: Layout
    duration: float | None = None
    clock: Callable[[Tensor], Tensor] | None = None

    def interior(self, wanted: Any, seed: int, name: str = "points") -> Tensor:
        """Points [N, D] in the domain."""
        if isinstance(wanted, Grid):
            return self._grid(wanted, name)
        if not is_count(wanted):
            return self.given(wanted, name)
        n = whole(wanted, name, 1, MAX_POINTS)
        if self.duration is None:
            return torch.from_numpy(self.layout.sample(n, seed))
        return self._timed(self._in_space_time(n, seed))

    def boundary(self, wanted: Any, seed: int) -> dict[str, Side]:
        """Points on each side that has any. Given ones at t = 0 may lie off the sides."""
        name, domain = "boundary_points", self.layout.domain
        if is_count(wanted):
            facets = self.layout.sample_boundary(whole(wanted, name, 1, MAX_POINTS), seed)
            x, normals = (np.concatenate([getattr(f, k) for f in facets]) for k in ("x", "normal"))
            index = np.concatenate([np.full(len(f.x), domain.sides.index(f.side)) for f in facets])
            points = self.with_times(x, seed)
        else:
            points = self.interior(wanted, seed, name)
            index, normals = self.layout.locate_boundary(points[:, : domain.dimension].numpy())
            if not isinstance(wanted, Grid):
                fine = torch.from_numpy(index >= 0) | self._initial(points)
                require(fine, f"{name} has a point that is not on the boundary", At(points))
        masks = {side: torch.from_numpy(index == i) for i, side in enumerate(domain.sides)}
        outward = torch.from_numpy(normals)
        return {side: Side(points[m], outward[m]) for side, m in masks.items() if m.any()}

    def initial(self, wanted: Any, default: int, seed: int) -> Tensor:
        """Points at t = 0: those among `wanted`, or else as many as it counts or as `default`."""
        if is_count(wanted):
            default = int(wanted)
        else:
            points = self.interior(wanted, seed, "boundary_points")
            if self._initial(points).any():
                return points[self._initial(points)]
        x = torch.from_numpy(self.layout.sample(default, seed))
        return torch.nn.functional.pad(x, (0, 1))

    def with_times(self, x: np.ndarray, seed: int) -> Tensor:
        """Positions with times from the golden sequence, which is even over any run of them."""
        if self.duration is None:
            return torch.from_numpy(x)
        times = (sobol(1, 1, seed).item() + np.arange(len(x)) * (5**0.5 - 1) / 2) % 1
        return self._timed(np.column_stack([x, times]))

    @property
    def _spans(self) -> list[tuple[float, float]]:
        spans = list(zip(*(b.tolist() for b in self.layout.domain.bounds), strict=True))
        return spans if self.duration is None else [*spans, (0.0, self.duration)]

    def _initial(self, points: Tensor) -> Tensor:
        return (points[:, -1] == 0) & (self.duration is not None)

    def _in_space_time(self, n: int, seed: int) -> np.ndarray:
        """Space and time from one Sobol sequence, so that they are even together."""
        domain = self.layout.domain
        lo, hi = domain.bounds
        filled = self.layout.volume / np.prod(hi - lo)
        if filled < 0.05:
            times = np.random.default_rng(seed).permutation(sobol(n, 1, seed))
            return np.column_stack([self.layout.sample(n, seed), times])
        draws = n
        while True:
            p = sobol(draws, domain.dimension + 1, seed)
            p[:, :-1] = lo + p[:, :-1] * (hi - lo)
            p = p[self.layout.region(p[:, :-1]) >= 0]
            if len(p) >= n:
                return p[:n]
            draws = int(1.1 * draws / filled) + 16

    def _timed(self, p: np.ndarray) -> Tensor:
        assert self.duration is not None
        points = torch.from_numpy(p)
        even = points[:, -1]
        points[:, -1] = even * self.duration if self.clock is None else self.clock(even)
        return points

    def _grid(self, grid: Grid, name: str) -> Tensor:
        spans = self._spans
        if len(grid.counts) != len(spans):
            raise ValueError(f"{name} is {grid}, but needs {len(spans)} counts: {self._columns}")
        whole(int(np.prod(grid.counts, dtype=float)), f"the size of {name}", 1, MAX_POINTS)
        axes = [np.linspace(*span, n) for span, n in zip(spans, grid.counts, strict=True)]
        p = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
        p = p[self.layout.domain.contains(p[:, : self.layout.domain.dimension])]
        if not len(p):
            raise ValueError(f"{name} is {grid}, which has no point in the domain; refine it")
        return torch.from_numpy(p)

    def given(self, wanted: Any, name: str) -> Tensor:
        """The user's own points, once they are seen to lie in the domain."""
        spans, domain = self._spans, self.layout.domain
        points = as_float64(wanted, name)
        if points.ndim == 1 and len(spans) == 1:
            points = points[:, None]
        if points.ndim != 2 or points.shape[1] != len(spans) or not len(points):
            raise ValueError(
                f"{name} must be a count, a Grid, or points of shape [N, {len(spans)}] "
                f"({self._columns}), got shape {list(points.shape)}"
            )
        require(points.isfinite().all(1), f"{name} has a point that is not finite", At(points))
        inside = torch.from_numpy(domain.contains(points[:, : domain.dimension].numpy()))
        if self.duration is not None:
            inside &= (points[:, -1] / self.duration - 0.5).abs() <= 0.5 + 1e-6
        where = f"{domain!r}" + ("" if self.duration is None else " or the time span")
        require(inside, f"{name} ({self._columns}) has a point outside {where}", At(points))
        # Points rounded to float32 may be just outside, where data need not be defined.
        return points.clamp(*torch.tensor(spans, dtype=torch.float64).T)

    @property
    def _columns(self) -> str:
        return ", ".join("xyz"[: self.layout.domain.dimension] + "t" * (self.duration is not None))


def is_count(wanted: Any) -> bool:
    """Whether points were asked for by their number."""
    return np.isscalar(wanted) or getattr(wanted, "ndim", None) == 0
