"""Derivatives of functions that are not networks, by autograd."""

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
