"""The Cholesky factorisation of a matrix of dense blocks, or of the leading part of each block."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from .pattern import Array, Indices, Matrix, Pattern, extension
from .threads import threads_for


class Cholesky:
    """Factors matrices of a pattern, less all but the first `sizes` unknowns of each block."""

    def __init__(self, pattern: Pattern, sizes: Indices) -> None:
        self.pattern, self.sizes = pattern, sizes
        self._panels = extension() and extension().Panels(pattern.supernodes, sizes)
        self.bytes = 8 * (self._panels or pattern).length  # of a factor; at least, for SuperLU
        self.flops = self._panels.flops if self._panels else 0.0

    def __call__(self, matrix: Matrix, watch: Callable[[], None]) -> Callable[[Array], Array]:
        """A function from loads [k, N] to solutions, which are zero in the unknowns left out.

        `watch` is called often, and may raise. A matrix that is not positive definite raises
        `numpy.linalg.LinAlgError`.
        """
        if self._panels is None:
            return self._by_superlu(matrix)
        with threads_for(self.flops):
            factor = self._panels.factorise(matrix, watch)
        if factor is None:
            raise np.linalg.LinAlgError("the matrix is not positive definite")
        return functools.partial(self._panels.solve, factor)

    def _by_superlu(self, matrix: Matrix) -> Callable[[Array], Array]:
        from scipy.sparse.linalg import splu

        pattern = self.pattern
        kept = np.arange(pattern.sizes.sum()) < (pattern.starts + self.sizes).repeat(pattern.sizes)
        try:
            lu = splu(
                pattern.sparse(matrix)[kept][:, kept],
                "MMD_AT_PLUS_A",
                0.0,
                options={"SymmetricMode": True},
            )
        except RuntimeError as error:
            raise np.linalg.LinAlgError(str(error)) from None
        if not (lu.U.diagonal() > 0).all():
            raise np.linalg.LinAlgError("the matrix is not positive definite")

        def solve(loads: Array) -> Array:
            solutions = np.zeros(loads.shape)
            solutions[:, kept] = lu.solve(loads[:, kept].T).T
            return solutions

        return solve


def root(matrix: Array) -> Array:
    """An upper triangle R with RᵀR = matrix, plus as much of I as its rounding calls for."""
    from scipy.linalg.lapack import dpotrf

    for share in 10.0 ** np.arange(-16, 1, 2):
        upper, failed = dpotrf(matrix + share * matrix.trace() * np.eye(len(matrix)))
        if not failed:
            break
    return upper


def triangle(matrix: Array) -> Array:
    """R with RᵀR = matrixᵀ·matrix, by a QR factorisation, which does not square the condition."""
    from scipy.linalg.lapack import dgeqrt

    size = min(matrix.shape)
    return np.triu(dgeqrt(min(size, 32), matrix)[0][:size])
