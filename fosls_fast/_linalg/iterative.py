"""Conjugate gradients for a matrix of dense blocks that would be too dear to factor.

The preconditioner has two levels. One solves for the leading part of each block: the low degrees.
The other is the factor of the matrix with only its strong couplings, which is block Jacobi on
clusters of cells. They are joined by deflation, so every iterate leaves no residual in the low
degrees (A-DEF2: Tang, Nabben, Vuik and Erlangga, J. Sci. Comput. 39, 2009).
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .cholesky import Cholesky
from .pattern import Array, Matrix, Pattern, extension

EXACT = 1e-8  # of the residual that a converged iteration leaves in the low degrees


class Multigrid:
    """In place of a `Cholesky` of the first unknown of each block, if those form an M-matrix."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern, self.sizes = pattern, np.ones_like(pattern.sizes)
        self.bytes = 100 * len(pattern.a)  # roughly

    def __call__(self, matrix: Matrix, watch: Callable[[], None]) -> Callable[..., Array]:
        """A function from loads [k, N] to the result of one V-cycle, or to a `reduction`."""
        from pyamg import smoothed_aggregation_solver
        from scipy.sparse import csr_array, diags_array

        pattern, count = self.pattern, len(self.sizes)
        ends = pattern.a.astype(np.intc), pattern.b.astype(np.intc)
        lower = csr_array((matrix.whole[pattern.offsets[count:-1]], ends), (count, count))
        whole = lower + lower.T + diags_array(matrix.diagonal[pattern.offsets[:count]])
        levels = smoothed_aggregation_solver(
            whole.tocsr(),
            strength=("classical", {"theta": 0.25}),  # so that aggregates keep to one material
            smooth=("jacobi", {"weighting": "local", "filter_entries": True}),
            presmoother=("gauss_seidel", {"sweep": "forward"}),
            postsmoother=("gauss_seidel", {"sweep": "backward"}),
            improve_candidates=None,
            max_coarse=300,
        )
        cycle = levels.aspreconditioner()

        def solve(loads: Array, reduction: float = 0.0) -> Array:
            solutions = np.zeros(loads.shape)
            solutions[:, pattern.starts] = [
                levels.solve(load, tol=reduction, accel="cg") if reduction else cycle @ load
                for load in loads[:, pattern.starts]
            ]
            return solutions

        return solve


class TwoLevel:
    """Solves for the unknowns of `clusters`. `watch` is called at each iteration, and may raise."""

    def __init__(
        self,
        low: Cholesky | Multigrid,
        clusters: Cholesky,
        matrix: Matrix,
        watch: Callable[[], None],
    ) -> None:
        self._low: Callable[..., Array] = low(matrix, watch)
        self._smooth = clusters(matrix, watch)
        self._blocks, self._matrix, self._sizes = low.pattern.blocks, matrix, clusters.sizes
        self._rows = extension().Rows(self._blocks, matrix, low.sizes, clusters.sizes)
        self._cycled, self._watch = isinstance(low, Multigrid), watch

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
        unit = abs(loads).max() or 1.0
        x = np.zeros(loads.shape) if guess is None else guess / unit
        x += self._low(self._rows.residual(loads / unit, x))
        r = loads / unit - self._times(x)
        direction, product, curvature, initial = 0 * x, 0 * x, np.ones((len(x), 1)), 0.0
        for count in range(most):
            self._watch()
            z = self._smooth(r)
            z += self._low(self._rows.residual(r, z))
            # This form allows for an inexact low level (Notay, SIAM J. Sci. Comput. 22, 2000).
            direction *= -_dots(z, product) / curvature
            direction += z
            product, slope = self._times(direction), _dots(r, direction)
            curvature = _dots(direction, product).clip(1e-300)
            x += (step := slope / curvature * direction)
            r -= slope / curvature * product
            gain = float((slope**2 / curvature).sum())
            initial = initial or gain
            if gain <= reduction**2 * initial or small(unit * step):
                # A first step that is small already is the last, so it must balance to rounding.
                return unit * (x + self._low(r, EXACT) if self._cycled and not count else x)
        return None

    def _times(self, x: Array) -> Array:
        return self._blocks.multiply(self._matrix, self._sizes, x)


def _dots(a: Array, b: Array) -> Array:
    """[k, 1]."""
    return np.vecdot(a, b)[:, None]
