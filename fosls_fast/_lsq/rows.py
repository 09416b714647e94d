"""Residuals as rows that are affine in a jet: r = A·jet - b, with A found by autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels import Jet, Trace, trace_function


class Rows(NamedTuple):
    """R rows at each of N points. `value`, `first` and `second` are A, laid out like a jet."""

    value: Tensor  # [N, R, O]
    first: Tensor  # [N, R, O, D]
    second: Tensor  # [N, R, O, K]
    target: Tensor  # b, [N, R]

    def times(self, jet: Jet) -> Tensor:
        """A·jet, [N, R]."""
        terms = [(a * part[:, None]).flatten(2).sum(2) for a, part in zip(self, jet, strict=False)]
        return terms[0] + terms[1] + terms[2]


def zero_jet(points: int, outputs: int, inputs: int, pairs: int = 0) -> Jet:
    """A float64 jet of zeros, about which a linear residual gives its rows exactly."""
    shapes = ((), (inputs,), (pairs,))
    return Jet(*(torch.zeros(points, outputs, *shape, dtype=torch.float64) for shape in shapes))


def linearise(residual: Callable[[Jet], Tensor], about: Jet) -> Rows:
    """The rows tangent at `about` to a residual [N, R] that treats each point on its own."""
    with torch.inference_mode(False), torch.enable_grad():
        jet = Jet(*(part.detach().clone().requires_grad_() for part in about))
        r = residual(jet)
        slopes = [
            torch.autograd.grad(row, jet, retain_graph=True, materialize_grads=True)
            for row in r.sum(0)
        ]
    value, first, second = (torch.stack(parts, 1) for parts in zip(*slopes, strict=True))
    rows = Rows(value, first, second, -r.detach())
    if not any(part.any() for part in about):
        return rows
    return rows._replace(target=rows.target + rows.times(about))


def trace_rows(residual: Callable[[Jet], Tensor], streams: Tensor, axes: int) -> Trace | None:
    """A residual as a function of a jet's `streams` [N, S, O], if the kernels can follow it.

    All that it computes without the jet is computed now, and becomes the trace's second input.
    """
    points, count, outputs = streams.shape

    def rows(streams: Tensor) -> Tensor:
        flat = count == 1 + axes  # a trace takes no empty slice
        second = zero_jet(points, outputs, 0).second if flat else streams[:, 1 + axes :].mT
        return residual(Jet(streams[:, 0], streams[:, 1 : 1 + axes].mT, second))

    trace = trace_function(rows, [streams], "auto", gather=True)
    return trace if isinstance(trace, Trace) else None


def affine_rows(trace: Trace, axes: int, outputs: int) -> Rows:
    """What `linearise` gives, from a trace at the zero jet."""
    r, slopes = trace.tangent()
    a = slopes.unflatten(2, (-1, outputs)).mT
    return Rows(a[..., 0], a[..., 1 : 1 + axes], a[..., 1 + axes :], -r)
