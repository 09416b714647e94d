"""Conjugate gradients for a matrix of dense blocks that would be too dear to factor.

The preconditioner has two levels. One is the factor of the leading part of each block: the low
degrees. The other is the factor of the matrix with only its strong couplings, which is block Jacobi
on clusters of cells. They are joined by deflation, so every iterate leaves no residual in the low
degrees (A-DEF2: Tang, Nabben, Vuik and Erlangga, J. Sci. Comput. 39, 2009).
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .cholesky import Cholesky
from .pattern import Array, Matrix


class TwoLevel:
    """Solves for the unknowns of `clusters`. `watch` is called at each iteration, and may raise."""

    def __init__(
        self, low: Cholesky, clusters: Cholesky, matrix: Matrix, watch: Callable[[], None]
    ) -> None:
        self._low, self._smooth = low(matrix, watch), clusters(matrix, watch)
        self._multiply, self._matrix, self._watch = low.pattern.blocks.multiply, matrix, watch
        self._sizes = low.sizes, clusters.sizes

    def __call__(
        self,
        loads: Array,
        guess: Array | None,
        reduction: float,
        small: Callable[[Array], bool],
        most: int,
    ) -> Array | None:
        """The solutions [k, N]; None if they take more than `most` iterations.

        It stops when the energy norm of the error has fallen by `reduction`, or a step is `small`.
        """
        (low, sizes), matrix, unit = self._sizes, self._matrix, abs(loads).max() or 1.0

        def times(x: Array) -> Array:
            return self._multiply(matrix, sizes, sizes, x)

        x, r = np.zeros(loads.shape), loads / unit
        if guess is not None:
            x, r = guess / unit, r - times(guess / unit)
        x, r = x + (first := self._low(r)), r - times(first)
        direction, before, initial = 0 * x, np.ones((len(x), 1)), 0.0
        for _ in range(most):
            self._watch()
            z = self._smooth(r)
            z += self._low(r - self._multiply(matrix, low, sizes, z))
            energies = _dots(r, z)
            direction, before = z + energies / before * direction, energies
            product = times(direction)
            length = energies / _dots(direction, product)
            x, r = x + (step := length * direction), r - length * product
            gain = float((length * energies).sum())
            initial = initial or gain
            if gain <= reduction**2 * initial or small(unit * step):
                return unit * x
        return None


def _dots(a: Array, b: Array) -> Array:
    """Positive ones, [k, 1]."""
    return np.einsum("kn,kn->k", a, b).clip(1e-300)[:, None]
