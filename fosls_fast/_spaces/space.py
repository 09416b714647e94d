"""Discontinuous polynomials on a mesh, with corner functions on the cells at singular corners."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .._problems.geometry.records import Array, Indices, Mask
from .mesh import Mesh

TERMS = 5  # complex functions at a corner, each of which gives a real and an imaginary part
SLOTS = 2 * TERMS
DEEPEST = -200.0  # of log r; points nearer to a corner stand in at this radius, to stay in range


@dataclass(frozen=True, eq=False)
class CornerFunctions:
    """Exact local solutions on E cells: at a corner of the plane, or round a circle or sphere.

    In the plane they are z^a, or z^a log z, with z = g·(x - point); round a circle a ≤ 0. In space
    they are the multipoles of y = g @ (x - point), and `terms` are zero.
    """

    cells: Indices  # [E]
    points: Array  # [E, d]
    g: Array  # [E, d, d]; in the plane, its real and imaginary parts
    terms: Array  # [E, TERMS, 3]: the real and imaginary parts of a, and 1 for a logarithm

    def tabulate(self, which: Indices, offsets: Array, depth: Array) -> Array:
        """Values and gradients [SLOTS, 1 + d, P] at e^depth · offsets [P, d] from the corners.

        Below `DEEPEST`, gradients are scaled as if the point lay there; so are its weights.
        """
        if offsets.shape[1] == 3:
            return _multipoles(self.g[which], offsets)
        g, terms = (self.g[:, 0] + 1j * self.g[:, 1]).T[:, which], self.terms.T
        z = (offsets.T * g).sum(0)
        at_corner = z == 0  # there each function vanishes, and is taken to add no flux
        log_z = np.log(np.where(at_corner, 1, z))
        a, logs, log = (terms[0] + 1j * terms[1])[:, which], terms[2][:, which], log_z + depth
        power, factor = np.exp(a * log) * ~at_corner, logs * log + (1 - logs)
        slope = power * (a * factor + logs) * np.exp(-log_z - depth.clip(DEEPEST))
        jets = np.stack([power * factor, slope * g[0], slope * g[1]], 1)
        return np.concatenate([jets.real, jets.imag])


@dataclass(frozen=True, eq=False)
class Space:
    """On each cell: the constant, any corner functions, and Legendre polynomials by total degree.

    A function is its coefficients [N] of all those, cell by cell.
    """

    mesh: Mesh
    degrees: Indices  # [C]
    corners: CornerFunctions | None = None

    @property
    def dimension(self) -> int:
        return self.mesh.centres.shape[1]

    @cached_property
    def corner_of(self) -> Indices:
        """Each cell's row in `corners`, or -1."""
        rows = np.full(len(self.mesh), -1)
        if self.corners is not None:
            rows[self.corners.cells] = np.arange(len(self.corners.cells))
        return rows

    @cached_property
    def plain(self) -> Mask:
        """The cells that are whole boxes, with polynomials alone."""
        return self.mesh.whole & (self.corner_of < 0)

    @cached_property
    def sizes(self) -> Indices:
        d = self.dimension
        counts = np.array([math.comb(p + d, d) for p in range(self.degrees.max() + 1)])
        return counts[self.degrees] + SLOTS * (self.corner_of >= 0)

    @cached_property
    def starts(self) -> Indices:
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def size(self) -> int:
        return int(self.sizes.sum())

    def with_degrees(self, degrees: Indices) -> Space:
        return replace(self, degrees=degrees)

    def leading(self, degrees: Indices) -> Mask:
        """The coefficients [N] that are left at lower degrees."""
        ends = self.starts + self.with_degrees(degrees).sizes
        return np.arange(self.size) < ends.repeat(self.sizes)


def _multipoles(g: Array, offsets: Array) -> Array:
    """h(y)/|y|^(2n + 1) for the harmonic polynomials h of degree n ≤ 2, and for y₀y₁y₂."""
    y = np.einsum("pab,pb->ap", g, offsets)
    (a, b, c), square = y, (y * y).sum(0)
    one, zero = np.ones_like(a), np.zeros_like(a)
    harmonics = [one, a, b, c, a * b, a * c, b * c, a * a - b * b, a * a - c * c, a * b * c]
    powers = np.array([1, 3, 3, 3, 5, 5, 5, 5, 5, 7])
    decay = (square ** -(np.arange(4)[:, None] + 0.5))[powers // 2]
    values = np.array(harmonics) * decay
    slopes = [
        [zero, one, zero, zero, b, c, zero, 2 * a, 2 * a, b * c],
        [zero, zero, one, zero, a, zero, c, -2 * b, zero, a * c],
        [zero, zero, zero, one, zero, a, b, zero, -2 * c, a * b],
    ]
    local = np.array(slopes) * decay - powers[:, None] * values * (y / square)[:, None]
    return np.concatenate([values[:, None], np.einsum("pab,anp->nbp", g, local)], 1)
