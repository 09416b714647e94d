"""The matrix of a linearised form, and its factors."""

from __future__ import annotations

import numpy as np

from .._problems.geometry.records import Array, Indices, Mask
from .assembly import mass_matrix
from .form import Conduction, Form
from .limits import Exhausted, require_room
from .settings import SETTINGS


def assemble(form: Form, conduction: Conduction, h: Array, absorption: Array | None) -> Array:
    """a(u, v) + ∮ h u v + ∫ absorption u v, laid out as the basis's pattern says."""
    assert conduction.matrix is not None
    basis, matrix = form.basis, conduction.matrix.copy()
    if h.any():
        near, h = basis.near, np.concatenate([np.zeros(len(basis.far.w)), h])
        rows = np.add.reduceat(h, near.firsts[:-1]) > 0
        near.add_products(near, basis.pattern, matrix, h, rows=rows)
    if absorption is not None:
        matrix[: basis.pattern.diagonal] += mass_matrix(basis, absorption)
    return matrix


def shifted(form: Form, matrix: Array, diagonal: Array) -> Factors:
    """The factors of a matrix plus blocks on its diagonal. The matrix is left as it was."""
    blocks = matrix[: len(diagonal)]
    before = blocks.copy()
    blocks += diagonal
    try:
        return Factors(form, matrix)
    finally:
        blocks[:] = before


class Factors:
    """A factored matrix. `grounded` marks the cells in which it fixes u.

    Each connected part of the domain with no such cell is `floating`: pure Neumann. There any net
    heat is drained evenly, and the solution has zero mean.
    """

    def __init__(self, form: Form, matrix: Array, grounded: Mask | None = None) -> None:
        require_room(form.cholesky.bytes, SETTINGS.factor_bytes, "the factors")
        self.basis = form.basis
        self.floating = [] if grounded is None else _floating(form, grounded)
        for cells in self.floating:
            diagonal = self.basis.pattern.offsets[cells]
            matrix[diagonal[matrix[diagonal].argmax()]] += matrix[diagonal].max() or 1.0
        try:
            self._solve = form.cholesky(matrix, form.basis.watch)
        except np.linalg.LinAlgError:
            raise Exhausted("the conductivities or sizes differ too widely for float64") from None

    def solve(self, loads: Array) -> Array:
        """The functions [k, N] that balance loads [k, N]."""
        parts = [
            (self.basis.space.starts[cells], self.basis.volumes[cells]) for cells in self.floating
        ]
        loads = loads.copy() if parts else loads
        for constants, volumes in parts:
            loads[:, constants] -= (
                loads[:, constants].sum(1, keepdims=True) * volumes / volumes.sum()
            )
        functions = self._solve(loads)
        for constants, volumes in parts:
            functions[:, constants] -= (functions[:, constants] @ volumes / volumes.sum())[:, None]
        return functions


def _floating(form: Form, grounded: Mask) -> list[Indices]:
    part = form.basis.pattern.components
    return [np.flatnonzero(part == k) for k in np.flatnonzero(np.bincount(part, grounded) == 0)]
