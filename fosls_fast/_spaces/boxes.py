"""Whole boxes of uniform conductivity and the faces between them, which need no quadrature.

They are most of a large mesh. The work is done by csrc/solver/boxes.h; without that, they take
their points like any others.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._linalg import Pattern, extension
from .._problems.geometry.records import Array, Indices
from .._problems.geometry.rules import exponents
from .space import Space


@dataclass(frozen=True, eq=False)
class BoxFaces:
    """The flat boxes `lo`, `hi` [F, d] across `axes`, between `cells` [2, F], the lower first.

    `weights` [3, F] are the penalty π, and ω λ on each side over half the depth of that cell.
    """

    space: Space
    cells: Indices
    axes: Indices
    lo: Array
    hi: Array

    def __len__(self) -> int:
        return len(self.axes)

    @functools.cached_property
    def areas(self) -> Array:
        return (self.hi - self.lo + (self.hi == self.lo)).prod(1)

    def apply(self, weights: Array, functions: Array) -> Array | float:
        """These faces' part of a(u, v), [k, N] for functions u."""
        return self._kernel.apply(weights, functions) if len(self) and functions.any() else 0.0

    def jumps(self, weights: Array, functions: Array) -> Array:
        """∮ [u]² on each face, [k, F]."""
        return self._kernel.jumps(weights, functions) if len(self) else functions[:, :0]

    def assemble(self, weights: Array, pattern: Pattern, matrix: Array) -> None:
        """Add their part to the matrix of a(u, v)."""
        if len(self):
            places = np.vstack([pattern.offsets[self.cells], pattern.place(*self.cells)])
            self._kernel.assemble(weights, places, matrix)

    @functools.cached_property
    def _kernel(self) -> Any:
        space, tree, leaves = self.space, self.space.mesh.tree, self.space.mesh.leaves[self.cells]
        lo, hi = tree.lo[leaves], tree.hi[leaves]
        windows = np.empty((*lo.shape, 2))
        windows[..., 0], windows[..., 1] = (self.lo - lo) - (hi - self.hi), self.hi - self.lo
        windows /= (hi - lo)[..., None]
        arrays = space.degrees, space.sizes, space.starts, _powers(space), self.cells, self.axes
        return extension().BoxFaces(*arrays, windows, self.areas)


def add_boxes(
    space: Space, cells: Indices, energies: Array, pattern: Pattern, matrix: Array
) -> None:
    """Add ∫ λ ∇u·∇v on some cells, whose `energies` are λ times the volume."""
    if len(cells):
        weights = energies[:, None] * space.mesh.frames[cells].diagonal(0, 1, 2) ** 2
        blocks = space.sizes[cells], pattern.offsets[cells]
        extension().add_boxes(_powers(space), *blocks, weights, matrix)


def _powers(space: Space) -> Indices:
    """The exponents, padded to three axes."""
    return exponents(space.dimension, int(space.degrees.max())) @ np.eye(space.dimension, 3, 0, int)
