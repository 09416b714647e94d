"""Derivatives of functions that are not networks, by autograd or by the kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .._kernels import Jet, Trace, trace_network

Pairs = Sequence[tuple[int, int]]
TAPE = 8192  # points on one autograd graph, which is large if the function is a network
_traces: WeakKeyDictionary[object, Trace | str | None] = WeakKeyDictionary()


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


def derive_compiled(function: Callable[[Tensor], Tensor], points: Tensor, pairs: Pairs) -> Jet:
    """The same for a function that never changes. It is quicker from the second call on."""
    if function not in _traces:
        _traces[function] = trace_network(function, points, "auto")
    if not isinstance(trace := _traces[function], Trace):
        return derive(function, points, pairs)
    axes = points.shape[1]
    wanted = (), *[(i,) for i in range(axes)], *pairs
    parts = trace.at([points]).values(wanted).permute(1, 2, 0)
    return Jet(parts[:, :, 0], parts[:, :, 1 : 1 + axes], parts[:, :, 1 + axes :])


def product(a: Jet, b: Jet, pairs: Pairs) -> Jet:
    """The jet of a·b, output by output."""
    a0, b0 = a.value[:, :, None], b.value[:, :, None]
    value, first = a.value * b.value, a.first * b0 + a0 * b.first
    if not pairs:
        return Jet(value, first, a.second)
    i, j = [i for i, _ in pairs], [j for _, j in pairs]
    cross = a.first[:, :, i] * b.first[:, :, j] + a.first[:, :, j] * b.first[:, :, i]
    return Jet(value, first, a.second * b0 + cross + a0 * b.second)
