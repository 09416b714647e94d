"""Derivatives of data that are known only by their values, and only inside the domain."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._lsq.derivatives import slope
from .._problems.geometry import Domain


def strictly_in(domain: Domain, x: Tensor) -> Tensor:
    """Whether points are in the domain, and not even a rounding error outside its bounds."""
    lo, hi = domain.bounds
    p = x.numpy()
    return torch.from_numpy(domain.contains(p) & ((p >= lo) & (p <= hi)).all(1))


def partial(
    function: Callable[[Tensor, Tensor], Tensor],
    axis: int,
    domain: Domain,
    x: Tensor,
    fraction: float = 2**-18,
) -> Tensor:
    """∂/∂x_axis of `function(moved points, shifts)`, by steps of a `fraction` of its span."""

    def moved(shift: Tensor) -> Tensor:
        there = x.clone()
        there[:, axis] += shift
        return there

    lo, hi = domain.bounds
    step = fraction * 2.0 ** math.floor(math.log2(hi[axis] - lo[axis]))  # exact in binary
    return slope(lambda s: function(moved(s), s), lambda s: strictly_in(domain, moved(s)), step)
