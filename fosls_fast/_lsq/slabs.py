"""Piecewise polynomials in one variable, held by their values at Gauss nodes."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor


@functools.cache
def _gauss(order: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """On [-1, 1]: nodes, weights, values to Legendre coefficients, and values to slopes."""
    nodes, weights = legendre.leggauss(order)
    analyse = np.linalg.inv(legendre.legvander(nodes, order - 1))
    slopes = legendre.legval(nodes, legendre.legder(analyse)).T
    a, b, c, d = (torch.from_numpy(m.copy()) for m in (nodes, weights, analyse, slopes))
    return a, b, c, d


@dataclass(frozen=True, eq=False)
class Slabs:
    """K intervals between `edges`, with `order` nodes each. Values on them are [K, order, k]."""

    edges: Tensor
    order: int

    @property
    def widths(self) -> Tensor:
        return self.edges.diff()

    @property
    def nodes(self) -> Tensor:
        """[K, order]."""
        return self.edges[:-1, None] + self.widths[:, None] * (_gauss(self.order)[0] + 1) / 2

    @property
    def weights(self) -> Tensor:
        """The quadrature weights of `nodes`."""
        return self.widths[:, None] * _gauss(self.order)[1] / 2

    def width_at(self, t: Tensor) -> Tensor:
        return self.widths[torch.bucketize(t, self.edges[1:-1])]

    def bisect(self, which: Tensor) -> Slabs:
        """These slabs with those in the mask `which` halved."""
        middles = (self.edges[:-1] + self.widths / 2)[which]
        return Slabs(torch.cat([self.edges, middles]).unique(), self.order)

    def tails(self, values: Tensor) -> Tensor:
        """The squared size [K] of the last two coefficients: what the slabs fail to resolve."""
        return (_gauss(self.order)[2][-2:] @ values).square().sum((1, 2)) / (2 * self.order)

    def locate(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """The slab of each time, and the weights [len(t), order] of its nodes there."""
        slab = torch.bucketize(t.contiguous(), self.edges[1:-1])
        return slab, self._basis(2 * (t - self.edges[slab]) / self.widths[slab] - 1)

    def interpolate(self, values: Tensor, t: Tensor, rate: bool = False) -> Tensor:
        """[len(t), k]: the values at t, or their derivatives."""
        if rate:
            values = _gauss(self.order)[3] @ values * (2 / self.widths)[:, None, None]
        slab, basis = self.locate(t)
        basis = basis.to(values.dtype)
        if len(t) * values[0].numel() < 1 << 18:
            return (basis[:, None] @ values[slab])[:, 0]
        result = values.new_empty(len(t), values.shape[2])
        for i in slab.unique().tolist():
            result[slab == i] = basis[slab == i] @ values[i]
        return result

    def relax(self, rates: Tensor, goals: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        """a and a' for a' = goals - rates·a with a(0) = start, for k complex rates.

        Discontinuous Galerkin, which damps any rate too fast for a slab. Its a' counts the
        jump into each slab, so that the equation holds exactly at the nodes.
        """
        _, weights, _, slopes = _gauss(self.order)
        left, right = self._basis(torch.tensor([-1.0, 1.0], dtype=torch.float64)).to(rates.dtype)
        lift = left / weights
        derivative = slopes + lift[:, None] * left
        half = (self.widths / 2)[:, None, None]
        identity = torch.eye(self.order, dtype=torch.float64)
        matrices = derivative + (half * rates[:, None])[..., None] * identity
        loads = torch.stack(torch.broadcast_tensors(half * goals.mT, lift), -1)
        forced, free = torch.linalg.solve(matrices, loads).unbind(-1)  # [K, k, order]
        entering = [start]
        for gain, kept in zip(forced[:-1] @ right, free[:-1] @ right, strict=True):
            entering.append(gain + kept * entering[-1])
        before = torch.stack(entering)[..., None]
        a = forced + free * before
        return a.mT, ((a @ derivative.T - lift * before) / half).mT

    def _basis(self, s: Tensor) -> Tensor:
        """The Lagrange polynomials [len(s), order] at s in [-1, 1]."""
        return (
            torch.from_numpy(legendre.legvander(s.numpy(), self.order - 1)) @ _gauss(self.order)[2]
        )
