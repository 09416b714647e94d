"""Points in a domain and on its sides, for a user's own residuals."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._problems.data import number, on_cpu, whole
from .._problems.geometry import Domain, Layout
from .._problems.points import Sampler, Side


@on_cpu()
def sample(domain: Domain, points: Any, *, duration: float | None = None, seed: int = 0) -> Tensor:
    """A count of Sobol points, or a `Grid`, as float64 [N, d]; a `duration` adds a time column."""
    return _sampler(domain, duration).interior(points, whole(seed, "seed", 0))


@on_cpu()
def sample_boundary(
    domain: Domain, points: Any, *, duration: float | None = None, seed: int = 0
) -> dict[str, Side]:
    """As `sample`, on the boundary: each side's `points` and outward `normals`, by its name."""
    return _sampler(domain, duration).boundary(points, whole(seed, "seed", 0))


def _sampler(domain: Domain, duration: float | None) -> Sampler:
    if not isinstance(domain, Domain):
        raise TypeError(f"domain must be an Interval, Box, Polygon, Disk or Ball: {domain!r:.80}")
    span = None if duration is None else number(duration, "duration", positive=True)
    return Sampler(Layout(domain), span)
