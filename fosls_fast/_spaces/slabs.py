"""Piecewise polynomials in one variable, held by their values at Gauss nodes."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor


@functools.cache
def _gauss(order: int) -> tuple[Tensor, Tensor, Tensor]:
    """On [-1, 1]: nodes, weights, and the matrix from values to Legendre coefficients."""
    nodes, weights = legendre.leggauss(order)
    analyse = np.linalg.inv(legendre.legvander(nodes, order - 1))
    return torch.from_numpy(nodes), torch.from_numpy(weights), torch.from_numpy(analyse)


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

    def bisect(self, which: Tensor) -> Slabs:
        """These slabs with those in the mask `which` halved."""
        middles = (self.edges[:-1] + self.widths / 2)[which]
        return Slabs(torch.cat([self.edges, middles]).unique(), self.order)

    def locate(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """The slab of each time, and the weights [len(t), order] of its nodes there."""
        slab = torch.bucketize(t.contiguous(), self.edges[1:-1])
        return slab, self._basis(2 * (t - self.edges[slab]) / self.widths[slab] - 1)

    def interpolate(self, values: Tensor, t: Tensor) -> Tensor:
        """The values [len(t), k] at t."""
        slab, basis = self.locate(t)
        basis = basis.to(values.dtype)
        if len(t) * values[0].numel() < 1 << 18:
            return (basis[:, None] @ values[slab])[:, 0]
        result = values.new_empty(len(t), values.shape[2])
        for i in slab.unique().tolist():
            result[slab == i] = basis[slab == i] @ values[i]
        return result

    def _basis(self, s: Tensor) -> Tensor:
        """The Lagrange polynomials [len(s), order] at s in [-1, 1]."""
        return (
            torch.from_numpy(legendre.legvander(s.numpy(), self.order - 1)) @ _gauss(self.order)[2]
        )
