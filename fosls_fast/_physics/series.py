"""Chebyshev series on a box: smooth data as plain numbers, with derivatives of any order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from .._kernels import is_symbolic

SIZES = {1: (16, 64, 256, 1024), 2: (16, 48, 128), 3: (16, 40)}  # nodes an axis, tried in turn
TIGHT, LOOSE = 1e-11, 1e-6  # the misfit sought, and the most that is accepted (float32 data)


@dataclass(frozen=True, eq=False)
class Series:
    """A function [N, d] -> [N, *shape] on the box from `lo` to `hi`, differentiable by autograd."""

    coefficients: Tensor  # [n_1, …, n_d, C]
    lo: tuple[float, ...]
    hi: tuple[float, ...]
    shape: tuple[int, ...] = ()

    @staticmethod
    def fit(
        function: Callable[[Tensor], Tensor],
        lo: Sequence[float],
        hi: Sequence[float],
        also: Any = (),
    ) -> Series | None:
        """Interpolate a function from its values; None if it is too rough for that.

        It is checked at random points, and at those in `also`, where narrow features lie.
        """
        d, a, b = len(lo), np.array(lo), np.array(hi)
        random = a + np.random.default_rng(0).random((2048, d)) * (b - a)
        fresh = torch.from_numpy(np.r_[random, np.reshape(also, (-1, d))])
        truth = function(fresh)
        size = (truth - truth.mean(0)).abs().max() + 1e-3 * truth.abs().max()
        best, least = None, LOOSE * size
        for n in SIZES[d]:
            nodes = chebyshev.chebpts1(n)
            unit = np.stack(np.meshgrid(*[nodes] * d, indexing="ij"), -1).reshape(-1, d)
            c = function(torch.from_numpy(a + (unit + 1) / 2 * (b - a))).numpy()
            c = c.reshape(*[n] * d, -1)
            transform = chebyshev.chebvander(nodes, n - 1).T * (2 / n)
            transform[0] /= 2
            for axis in range(d):
                c = np.moveaxis(np.tensordot(transform, c, (1, axis)), 0, axis)
            # Drop the tail of rounding errors, which derivatives would amplify.
            kept = np.nonzero(abs(c) >= 1e-2 * TIGHT * size.item() + 1e-300)
            c = c[tuple(slice(0, k.max(initial=0) + 1) for k in kept[:d])]
            box = tuple(a.tolist()), tuple(b.tolist())
            series = Series(torch.from_numpy(c.copy()), *box, tuple(truth.shape[1:]))
            misfit = (series(fresh) - truth).abs().max()
            if misfit <= least:
                best, least = series, misfit / 4
            if misfit <= TIGHT * size:
                break
        return best

    @staticmethod
    def trend(x: Tensor, values: Tensor, lo: Iterable[float], hi: Iterable[float]) -> Series:
        """The least-squares cubic through values [N] at scattered points [N, d]."""
        shape, box = (4,) * x.shape[1], (tuple(map(float, lo)), tuple(map(float, hi)))
        low = torch.from_numpy(np.indices(shape).sum(0).ravel() < 4)
        terms = torch.eye(len(low), dtype=torch.float64)[:, low].unflatten(0, shape)
        basis = Series(terms, *box)._values(x)
        return Series(terms @ torch.linalg.pinv(basis, rtol=1e-6) @ values[:, None], *box)

    def __call__(self, x: Tensor) -> Tensor:
        values = self._values(x) if is_symbolic(x) else _Evaluate.apply(x, self)
        return values.reshape(len(x), *self.shape)

    def derivative(self, axis: int) -> Series:
        """The series of ∂/∂x_axis."""
        scale = 2 / (self.hi[axis] - self.lo[axis])
        c = chebyshev.chebder(self.coefficients.numpy(), scl=scale, axis=axis)
        return replace(self, coefficients=torch.from_numpy(c))

    @cached_property
    def gradient(self) -> list[Series]:
        return [self.derivative(axis) for axis in range(len(self.lo))]

    def _values(self, x: Tensor) -> Tensor:
        c = self.coefficients
        ends = zip(x.unbind(1), self.lo, self.hi, c.shape, strict=False)
        bases = [_polynomials(2 * (s - a) / (b - a) - 1, n) for s, a, b, n in ends]
        values = bases[0] @ c.flatten(1)
        for basis in bases[1:]:
            values = (basis[:, None] @ values.unflatten(1, (basis.shape[1], -1)))[:, 0]
        return values


def _polynomials(x: Tensor, n: int) -> Tensor:
    """T_0 to T_(n-1) at points [N], as [N, n].

    NumPy's recurrence is a step for each. In a trace, whose steps are dear, the formulas for the
    sum of two angles double their number at once: T_k = cos kθ, and U_k = sin kθ / sin θ.
    """
    if not is_symbolic(x):
        return torch.from_numpy(chebyshev.chebvander(x.detach().numpy(), n - 1))
    x = x[:, None]
    t, u, cosine, sine = torch.ones_like(x), torch.zeros_like(x), x, torch.ones_like(x)
    while t.shape[1] < n:
        bent = (1 - x * x) * sine
        t, u = torch.cat([t, cosine * t - bent * u], 1), torch.cat([u, cosine * u + sine * t], 1)
        cosine, sine = cosine * cosine - bent * sine, 2 * cosine * sine
    return t[:, :n]


class _Evaluate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, series: Series) -> Tensor:
        ctx.series = series
        ctx.save_for_backward(x)
        return torch.cat([series._values(block) for block in x.split(4096)])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        slopes = [_Evaluate.apply(x, derivative) for derivative in ctx.series.gradient]
        return torch.stack([(cotangent * slope).sum(1) for slope in slopes], 1), None
