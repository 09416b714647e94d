"""The layout of a symmetric matrix of dense blocks, and the order in which they are eliminated."""

from __future__ import annotations

import functools
import importlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
DENSE = 300  # unknowns, up to which a better order saves less than it costs


@functools.cache
def extension() -> Any:
    """The compiled part of the solver, csrc/solver. Without it, SciPy's sparse matrices serve."""
    try:
        return importlib.import_module("fosls_fast._blocks")
    except ImportError:
        return None


class Matrix(NamedTuple):
    """The `whole` of one, with other blocks in place of those on its `diagonal`."""

    diagonal: Array
    whole: Array


class Pattern:
    """For blocks of these `sizes`, of which a[k] and b[k] are coupled.

    A matrix is `length` numbers, in row order within each block. Those on the diagonal come first,
    and take up `diagonal` numbers. Of the others, the blocks (i, j) with i > j are kept.
    """

    def __init__(self, sizes: Indices, a: Indices, b: Indices) -> None:
        self.sizes, self.starts = sizes, np.cumsum(sizes) - sizes
        self._keys = np.unique(self._key(a, b)[a != b])
        self.a, self.b = np.divmod(self._keys, len(sizes))
        lengths = np.concatenate([[0], sizes**2, sizes[self.a] * sizes[self.b]])
        self.offsets = np.cumsum(lengths)
        self.diagonal, self.length = int(self.offsets[len(sizes)]), int(self.offsets[-1])

    def place(self, a: Indices, b: Indices) -> Indices:
        """Where the blocks that couple a and b begin."""
        pairs = len(self.sizes) + np.searchsorted(self._keys, self._key(a, b))
        return self.offsets[np.where(a == b, a, pairs)]

    def block(self, matrix: Array, i: int) -> Array:
        """A view of the block (i, i)."""
        return matrix[self.offsets[i] : self.offsets[i + 1]].reshape(self.sizes[i], -1)

    def multiply(self, matrix: Matrix, x: Array) -> Array:
        """The products [k, N] of a matrix with x [k, N]."""
        if extension() is None:
            return (self.sparse(matrix) @ x.T).T
        return self.blocks.multiply(matrix, self.sizes, x)

    def sparse(self, matrix: Matrix) -> Any:
        """A matrix as SciPy holds it."""
        from scipy.sparse import csc_array, tril

        lower = tril(
            csc_array((np.r_[matrix.diagonal, matrix.whole[len(matrix.diagonal) :]], self.entries))
        )
        return (lower + tril(lower, -1).T).tocsc()

    @functools.cached_property
    def entries(self) -> tuple[Indices, Indices]:
        """The row and the column of each number of a matrix."""
        own = np.arange(len(self.sizes))
        a, b = (np.r_[own, ends].repeat(np.diff(self.offsets)) for ends in (self.a, self.b))
        rows, columns = np.divmod(np.arange(self.length) - self.place(a, b), self.sizes[b])
        return self.starts[a] + rows, self.starts[b] + columns

    @functools.cached_property
    def blocks(self) -> Any:
        """This layout, as the extension holds it."""
        return extension().Blocks(self.sizes, self.starts, self.a, self.b, self.offsets)

    def only(self, a: Indices, b: Indices) -> Pattern:
        """For factoring the same matrices with no couplings but these."""
        part = Pattern(self.sizes, a, b)
        part.offsets[len(self.sizes) : -1] = self.place(part.a, part.b)
        return part

    @functools.cached_property
    def supernodes(self) -> Any:
        """The structure of the factor, in minimum degree order."""
        count = len(self.sizes)
        small = self.sizes.sum() <= DENSE or len(self.a) < 4
        rank = np.arange(count) if small else _minimum_degree(count, self.a, self.b)
        return extension().Supernodes(self.blocks, rank)

    @functools.cached_property
    def components(self) -> Indices:
        """A number for each block, which it shares with all that a chain of couplings reaches."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import connected_components

        count = len(self.sizes)
        starts = np.searchsorted(self.a, np.arange(count + 1))
        if (starts[2:] > starts[1:-1]).all():  # each block is coupled to an earlier one
            return np.zeros(count, np.intp)
        graph = csr_array((np.ones(len(self.b)), self.b, starts), (count, count))
        return connected_components(graph, False)[1]

    def _key(self, a: Indices, b: Indices) -> Indices:
        return np.maximum(a, b) * len(self.sizes) + np.minimum(a, b)


def _minimum_degree(count: int, a: Indices, b: Indices) -> Indices:
    """Each block's place in the order, which SuperLU gives with a factorisation: here a void."""
    from scipy.sparse import csc_array
    from scipy.sparse.linalg import spilu

    own = np.arange(count)
    rows, columns = np.divmod(np.sort(np.concatenate([b * count + a, own * (count + 1)])), count)
    starts = np.searchsorted(rows, np.arange(count + 1)).astype(np.intc)
    graph = csc_array((np.where(rows == columns, 1, 1e-9), columns.astype(np.intc), starts))
    options = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
    return spilu(graph, drop_tol=0.5, fill_factor=1, diag_pivot_thresh=0, **options).perm_c
