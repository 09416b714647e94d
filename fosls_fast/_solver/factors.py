"""The matrix of a linearised form, and its factors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._linalg import Cholesky, Matrix, Multigrid, TwoLevel, extension
from .._problems.geometry.records import Array, Indices, Mask
from .assembly import mass_matrix
from .form import Conduction, Form
from .limits import Exhausted, require_room
from .settings import SETTINGS


def assemble(form: Form, conduction: Conduction, h: Array, absorption: Array | None) -> Matrix:
    """a(u, v) + ∮ h u v + ∫ absorption u v, laid out as the basis's pattern says."""
    assert conduction.matrix is not None
    basis, matrix = form.basis, conduction.matrix[: form.basis.pattern.diagonal].copy()
    if h.any():
        near, h = basis.near, np.concatenate([np.zeros(len(basis.far.w)), h])
        rows = np.add.reduceat(h, near.firsts[:-1]) > 0
        near.add_products(near, basis.pattern, matrix, h, rows=rows)
    if absorption is not None:
        matrix += mass_matrix(basis, absorption)
    return Matrix(matrix, conduction.matrix)


def shifted(form: Form, matrix: Matrix, diagonal: Array, solves: float) -> Factors:
    """The factors of a matrix plus blocks on its diagonal."""
    return Factors(form, matrix._replace(diagonal=matrix.diagonal + diagonal), None, solves)


class Factors:
    """Solves with a matrix, which it keeps. `grounded` marks the cells in which that fixes u.

    Each connected part of the domain with no such cell is `floating`: pure Neumann. There any net
    heat is drained evenly, and the solution has zero mean. If it costs less for this many `solves`,
    the matrix is factored only in part, and they are iterated.
    """

    def __init__(
        self, form: Form, matrix: Matrix, grounded: Mask | None = None, solves: float = math.inf
    ) -> None:
        self.form, self.basis, self._matrix = form, form.basis, matrix
        self.floating = [] if grounded is None else _floating(form, grounded)
        for cells in self.floating:
            stiffest = cells[matrix.diagonal[self.basis.pattern.offsets[cells]].argmax()]
            block = self.basis.pattern.block(matrix.diagonal, stiffest)
            block[0, 0] += block[1, 1]
        levels = _levels(form, solves)
        self.bytes = sum(level.bytes for level in levels)
        self._solve: Any = self._factor(levels)

    @property
    def iterated(self) -> bool:
        return isinstance(self._solve, TwoLevel)

    def solve(
        self,
        loads: Array,
        reduction: float = 1e-7,
        error: float = 0.0,
        guess: Array | None = None,
    ) -> Array:
        """The functions [k, N] that balance loads [k, N].

        An iteration may stop at this RMS `error`, or at this `reduction` of the error of a `guess`.
        """
        parts = [
            (self.basis.space.starts[cells], self.basis.volumes[cells]) for cells in self.floating
        ]
        loads = loads.copy() if parts else loads
        for constants, volumes in parts:
            loads[:, constants] -= (
                loads[:, constants].sum(1, keepdims=True) * volumes / volumes.sum()
            )
        functions = None
        if self.iterated:
            guess = guess if guess is None else guess * self.form.active
            limits = (lambda step: self.form.norm(step) <= error), SETTINGS.most_iterations
            if (functions := self._solve(loads, guess, reduction, *limits)) is None:
                self._solve = self._factor([self.form.cholesky])
        if functions is None:
            functions = self._solve(loads)
        for constants, volumes in parts:
            functions[:, constants] -= (functions[:, constants] @ volumes / volumes.sum())[:, None]
        return functions

    def _factor(self, levels: list[Cholesky]) -> Any:
        require_room(sum(level.bytes for level in levels), SETTINGS.factor_bytes, "the factors")
        try:
            if len(levels) == 1:
                return levels[0](self._matrix, self.basis.watch)
            return TwoLevel(levels[0], levels[1], self._matrix, self.basis.watch)
        except np.linalg.LinAlgError:
            raise Exhausted("the conductivities or sizes differ too widely for float64") from None


def dear(form: Form) -> bool:
    """Whether iterating might cost less than the whole factorisation."""
    return extension() is not None and (_vast(form) or form.cholesky.flops > SETTINGS.direct_flops)


def _vast(form: Form) -> bool:
    return len(form.degrees) > SETTINGS.ordered_cells[form.problem.dimension - 1]


def _levels(form: Form, solves: float) -> list[Any]:
    """The whole factorisation, or the two parts of `TwoLevel` if those are cheaper."""
    basis, pattern = form.basis, form.basis.pattern
    if solves == math.inf or not dear(form):
        return [form.cholesky]
    clusters = Cholesky(basis.clusters, basis.space.with_degrees(form.degrees).sizes)
    if _vast(form):
        return [Multigrid(pattern), clusters]
    # Higher degrees in the low level save a few iterations, so it may cost as much as a few.
    for degree in 3, 2, 1, 0:
        degrees = np.minimum((form.degrees + 1) // 2, degree)
        low = Cholesky(pattern, basis.space.with_degrees(degrees).sizes)
        if (
            low.flops < SETTINGS.low_flops * solves * pattern.length
            and low.bytes < 2 * pattern.length
        ):
            break
    whole, parts = form.cholesky, [low, clusters]

    def cost(levels: list[Cholesky], passes: float, more: float) -> float:
        read = SETTINGS.byte_flops * (2 * sum(level.bytes for level in levels) + more)
        return sum(level.flops for level in levels) + solves * passes * read

    cheaper = cost(parts, SETTINGS.iterations, 8 * pattern.length) < cost([whole], 1, 0)
    return parts if cheaper or whole.bytes > SETTINGS.factor_bytes / solves**0.5 else [whole]


def _floating(form: Form, grounded: Mask) -> list[Indices]:
    part = form.basis.pattern.components
    return [np.flatnonzero(part == k) for k in np.flatnonzero(np.bincount(part, grounded) == 0)]
