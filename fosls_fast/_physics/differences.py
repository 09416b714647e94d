"""Derivatives of data that are known only by their values, and only inside the domain."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._problems.geometry import Domain
from .._problems.subdomains import Subdomains

Map = Callable[[Tensor], Tensor]


def strictly_in(domain: Domain, x: Tensor) -> Tensor:
    """Whether points are in the domain, and not even a rounding error outside its bounds."""
    lo, hi = domain.bounds
    p = x.numpy()
    return torch.from_numpy(domain.contains(p) & ((p >= lo) & (p <= hi)).all(1))


def strictly_within(subdomains: Subdomains, k: int, x: Tensor) -> Tensor:
    """The same for one subdomain."""
    own = torch.from_numpy(subdomains.locate(x.numpy()) == k)
    return own & strictly_in(subdomains.layout.domain, x)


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


def slope(
    function: Callable[[Tensor], Tensor], allowed: Callable[[Tensor], Tensor], step: float
) -> Tensor:
    """The derivative at 0 of `function(s)` [N, ...], which shifts point n by s[n].

    Each point takes the smoothest of the three second-order stencils whose shifts are `allowed`,
    so no difference is taken across a jump or outside the domain. NaN where none is allowed.
    """
    values, valid = [], []
    for k in range(-2, 3):
        valid.append(allowed(torch.tensor(k * step, dtype=torch.float64)))
        values.append(function(valid[-1].double() * (k * step)))
    result = torch.full_like(values[2], torch.nan)
    best = torch.full(valid[2].shape, torch.inf, dtype=torch.float64)
    for k in (2, 1, 3):
        bend = values[k - 1] - 2 * values[k] + values[k + 1]
        roughness = bend.detach().abs().reshape(len(bend), -1).sum(1)
        better = valid[k - 1] & valid[k + 1] & (2 * roughness < best)
        estimate = ((values[k + 1] - values[k - 1]) / 2 + (2 - k) * bend) / step
        result = torch.where(better.reshape(-1, *[1] * (bend.ndim - 1)), estimate, result)
        best = torch.where(better, roughness, best)
    return result


def find_jump(function: Map, inside: Map, points: Tensor, least: float) -> Tensor | None:
    """A point at which `function` [N, D] -> [N, C] jumps by more than `least`."""
    a, _, gaps = brackets(function, inside, points)
    return a[gaps.argmax()] if gaps.max() > least else None


def brackets(function: Map, inside: Map, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Bisect between neighbours in `points` towards the steepest change of `function`.

    Returns the two ends [N, D] of each last interval, and the change [N] across it.
    """
    a, b = points, points.roll(1, 0)
    fa, fb = function(a), function(b)

    def gap(p: Tensor, q: Tensor) -> Tensor:
        return (p - q).abs().amax(1, keepdim=True)

    for _ in range(26):
        middle = (a + b) / 2
        middle = torch.where(inside(middle)[:, None], middle, a)
        fm = function(middle)
        left = (gap(fa, fm) > gap(fm, fb)) | (middle == a).all(1, keepdim=True)
        a, fa = torch.where(left, a, middle), torch.where(left, fa, fm)
        b, fb = torch.where(left, middle, b), torch.where(left, fm, fb)
    return a, b, gap(fa, fb)[:, 0]
