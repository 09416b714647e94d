"""What the Legendre coefficients of each cell say of a function's smoothness.

See Houston and Süli, Comput. Methods Appl. Mech. Engrg. 194, 2005.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from .._problems.geometry.records import Array, Indices, Mask
from .._problems.geometry.rules import exponents, groups
from .._spaces.basis import Basis
from .._spaces.space import SLOTS


class Regularity(NamedTuple):
    """Of the last coefficients of each cell."""

    decay: Array  # [C]: their ratio from one degree to the next
    decays: Array  # [C, d]: the same along each of the cell's axes
    roughness: Array  # [C, d]: the share of the error that arises along each
    lean: Array  # [C, d]: near 1 or -1 if the trouble is at the upper or lower end of that axis

    def follow(self, thin: Indices, thick: Indices, extents: Array) -> None:
        """Give thin cells the trouble of their neighbours, along their own long axes."""
        long = extents[thin] > extents[thin].min(1, keepdims=True, initial=np.inf)
        self.decays[thin] = np.maximum(self.decays[thin], self.decays[thick])
        self.roughness[thin], self.lean[thin] = self.roughness[thick] * long, self.lean[thick]

    def roughen(self, cells: Mask) -> None:
        """Note that these cells hold something that their coefficients do not show."""
        self.decay[cells], self.decays[cells] = 1.0, np.inf
        self.roughness[cells], self.lean[cells] = 1 / self.lean.shape[1], 0.0


def regularity(basis: Basis, functions: Array) -> Regularity:
    """That of some functions [k, N] taken together."""
    space, d = basis.space, basis.space.dimension
    count, functions = len(space.mesh), functions / (abs(functions).max() or 1.0)
    decay, (decays, roughness, lean) = np.empty(count), np.empty((3, count, d))
    stiffness = (space.mesh.frames**2).sum(2)
    stiffness /= stiffness.max(1, keepdims=True)
    for p, cells in groups(space.degrees):
        (last, before, gap, lower, upper), powers = _shells(d, p), exponents(d, p)
        first = (space.starts + SLOTS * (space.corner_of >= 0))[cells, None]
        c = functions[:, first + np.arange(len(powers))]
        squares = (c**2).sum(0)
        tail, head = squares @ last + 1e-300, squares @ before + 1e-30
        decay[cells] = (tail.sum(1) / head.sum(1)) ** (0.5 / gap)
        decays[cells] = (tail / head) ** (0.5 / gap)
        energy = (squares * (stiffness[cells] @ powers.T**3)) @ last + 1e-300
        # A thin cell has its energy across it, but forces a jump wherever it is too long.
        roughness[cells] = sum(part / part.sum(1, keepdims=True) for part in (tail, energy)) / 2
        # A singularity beyond the upper end gives coefficients of one sign; the lower, alternating.
        sizes = np.sqrt(squares[:, lower].sum(2) * squares[:, upper].sum(2))
        lean[cells] = (c[..., lower] * c[..., upper]).sum((0, 3)) / (sizes + 1e-300)
    return Regularity(decay, decays, roughness, lean)


@functools.cache
def _shells(d: int, p: int) -> tuple[Array, Array, int, Indices, Indices]:
    """Weights [n, d] that sum the last polynomials by axis, and those a gap of degrees before.

    Two degrees go together, since symmetry may leave every other one empty. Also pairs [d, m] of
    late polynomials that are a degree apart along each axis.
    """
    powers, width = exponents(d, p), 2 if p > 3 else 1
    total, gap = powers.sum(1)[:, None], min(p - width, 2)
    parts = powers**4 / (powers**4).sum(1, keepdims=True).clip(1)  # x y⁴ asks for a cut in y
    last, before = (parts * (total > top - width) * (total <= top) for top in (p, p - gap))
    place = {tuple(power): i for i, power in enumerate(powers.tolist())}
    lower = np.array(
        [np.flatnonzero(own) for own in ((total >= p - 2) & (total < p) & (powers > 0)).T]
    )
    pairs = zip(lower, np.eye(d, dtype=int), strict=True)
    upper = np.array([[place[tuple(power)] for power in powers[own] + unit] for own, unit in pairs])
    return last, before, gap, lower, upper
