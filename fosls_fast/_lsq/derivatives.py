"""Derivatives of functions that are not networks: by autograd, or from their values alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._kernels import Jet

Pairs = Sequence[tuple[int, int]]
TAPE = 8192  # points on one autograd graph, which is large if the function is a network


def derive(function: Callable[[Tensor], Tensor], points: Tensor, pairs: Pairs = ()) -> Jet:
    """The jet of a torch function [N, D] -> [N, O] that treats each point on its own."""
    if len(points) > TAPE:
        jets = [derive(function, some, pairs) for some in points.split(TAPE)]
        return Jet(*map(torch.cat, zip(*jets, strict=True)))
    with torch.inference_mode(False), torch.enable_grad():
        p = points.detach().clone().requires_grad_()

        def gradients(columns: Tensor, again: bool) -> Tensor:
            if not columns.requires_grad:
                return p.new_zeros(*columns.shape, p.shape[1])
            slopes = [
                torch.autograd.grad(total, p, None, True, again, materialize_grads=True)[0]
                for total in columns.sum(0)
            ]
            return torch.stack(slopes, 1)

        value = function(p)
        first = gradients(value, bool(pairs))
        hessian = {i: gradients(first[:, :, i], False) for i in {i for i, _ in pairs}}
        second = p.new_empty(*value.shape, len(pairs))
        for k, (i, j) in enumerate(pairs):
            second[:, :, k] = hessian[i][:, :, j]
        return Jet(value.detach(), first.detach(), second)


def product(a: Jet, b: Jet, pairs: Pairs) -> Jet:
    """The jet of a·b, output by output."""
    a0, b0 = a.value[:, :, None], b.value[:, :, None]
    i, j = [i for i, _ in pairs], [j for _, j in pairs]
    cross = a.first[:, :, i] * b.first[:, :, j] + a.first[:, :, j] * b.first[:, :, i]
    return Jet(
        a.value * b.value, a.first * b0 + a0 * b.first, a.second * b0 + cross + a0 * b.second
    )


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


def find_jump(
    function: Callable[[Tensor], Tensor],
    inside: Callable[[Tensor], Tensor],
    points: Tensor,
    least: float,
) -> Tensor | None:
    """A point at which `function` [N, D] -> [N, C] jumps by more than `least`.

    It is sought by bisection between neighbours in `points`.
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
    worst = gap(fa, fb)[:, 0]
    return a[worst.argmax()] if worst.max() > least else None
