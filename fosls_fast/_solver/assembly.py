"""The matrix of a form, and its factors."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .._linalg import Cholesky
from .._problems.geometry.records import Array, Indices
from .._spaces.basis import Group, Table
from .form import Form
from .limits import Exhausted, require_room
from .settings import SETTINGS
from .stiffness import Stiffness, cell_blocks

Block = tuple[Group, Group, Indices, Array]  # of these rows of two groups, [K, n, n]


def assemble(form: Form, stiffness: Stiffness, h: Array, absorption: Array | None) -> Array:
    """a(u, v) + ∮ h u v + ∫ absorption u v, laid out as `form.pattern` says."""
    require_room(8 * form.pattern.length, SETTINGS.factor_bytes, "the factors")
    basis, matrix = form.basis, np.zeros(form.pattern.length)
    _add(form, matrix, ((g, g, rows, b) for g, rows, b in cell_blocks(basis, stiffness.tensors)))
    _add(form, matrix, _face_blocks(form, stiffness, h))
    if absorption is not None:
        _add(form, matrix, _mass_blocks(basis.inside, absorption))
    if len(cells := basis.general):
        # Functions that depend on the others have next to no size. This keeps their pivots apart.
        places, deficits = basis.deficits()
        index = form.pattern.index(cells, cells, places, places)
        conduction = np.bincount(
            basis.inside.cells, basis.inside.w * stiffness.tensors.values.max(0)
        )
        usual = (
            conduction[cells]
            * (basis.space.mesh.frames[cells] ** 2).sum((1, 2))
            * basis.space.degrees[cells] ** 2
        )
        np.add.at(matrix, index.ravel(), (deficits * usual[:, None, None]).ravel())
    return matrix


def mass_entries(form: Form) -> tuple[Indices, Array]:
    """Where ∫ c u v stands in a matrix, and its values there."""
    matrix = np.zeros(form.pattern.length)
    _add(form, matrix, _mass_blocks(form.basis.inside, form.capacity))
    index = np.flatnonzero(matrix[:-1])
    return index, matrix[index]


def _add(form: Form, matrix: Array, blocks: Iterator[Block]) -> None:
    for a, b, rows, values in blocks:
        form.basis.watch()
        cells, others = a.cells[rows], b.cells[rows]
        if a is not b and (own := cells == others).any():  # a periodic cell that meets itself
            values[own] += values[own].swapaxes(1, 2)
        index = form.pattern.index(cells, others, a.places[rows], b.places[rows])
        np.add.at(matrix, index.ravel(), values.ravel())


def _mass_blocks(table: Table, coefficient: Array) -> Iterator[Block]:
    for group in table.groups:
        weights = group.at(table.w * coefficient)
        for rows in group.blocks():
            values = group.jets[:, :, 0] if group.scales is not None else group.jets[rows, :, 0]
            yield group, group, rows, values * weights[rows, None] @ values.swapaxes(1, 2)


def _face_blocks(form: Form, stiffness: Stiffness, h: Array) -> Iterator[Block]:
    """With J the jumps and F the weighted fluxes of the functions, the block is X + Xᵀ for
    X = ∮ J (π J/2 - F)ᵀ. A wall has a near side alone, and its h counts as π.
    """
    near, far = form.basis.near, form.basis.far
    penalty = stiffness.penalties[0] + np.concatenate([stiffness.penalties[1], h])
    for i, a in enumerate(near.groups):
        pair = [a, far.groups[i]] if i < len(far.groups) else [a]
        for rows in a.blocks():
            w, half, jumps, terms = a.at(near.w)[rows, None], a.at(penalty)[rows, None] / 2, [], []
            for group, conormal, sign in zip(pair, stiffness.conormals, (1.0, -1.0), strict=False):
                jets = group.jets[rows]
                flux = np.einsum("knrq,rkq->knq", jets[:, :, 1:], group.at(conormal)[:, rows])
                jumps.append(jets[:, :, 0] * (sign * w))
                terms.append(jets[:, :, 0] * (sign * half) - flux)
            for j, k in ((0, 0), (1, 1), (0, 1))[: 2 * len(pair) - 1]:
                block = jumps[j] @ terms[k].swapaxes(1, 2)
                block += block.swapaxes(1, 2) if j == k else terms[j] @ jumps[k].swapaxes(1, 2)
                yield pair[j], pair[k], rows, block


class Factors:
    """A factored matrix, which it overwrites. `grounded` marks the cells in which it fixes u.

    Each connected part of the domain with no such cell is `floating`: pure Neumann. There any net
    heat is drained evenly, and the solution has zero mean.
    """

    def __init__(self, form: Form, matrix: Array, grounded: np.ndarray | None = None) -> None:
        self.basis, self.floating = (
            form.basis,
            [] if grounded is None else _floating(form, grounded),
        )
        for cells in self.floating:
            first = np.zeros((len(cells), 1), np.intp)
            diagonal = form.pattern.index(cells, cells, first, first).ravel()
            matrix[diagonal[matrix[diagonal].argmax()]] += matrix[diagonal].max() or 1.0
        try:
            self.cholesky = Cholesky(form.pattern, matrix, form.basis.watch)
        except np.linalg.LinAlgError:
            raise Exhausted("the conductivities or sizes differ too widely for float64") from None

    def solve(self, loads: Array) -> Array:
        """The functions [k, N] that balance loads [k, N]."""
        parts = [
            (self.basis.space.starts[cells], self.basis.volumes[cells]) for cells in self.floating
        ]
        loads = loads.copy()
        for constants, volumes in parts:
            loads[:, constants] -= (
                loads[:, constants].sum(1, keepdims=True) * volumes / volumes.sum()
            )
        functions = self.cholesky.solve(loads)
        for constants, volumes in parts:
            functions[:, constants] -= (functions[:, constants] @ volumes / volumes.sum())[:, None]
        return functions


def _floating(form: Form, grounded: np.ndarray) -> list[Indices]:
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    if grounded.all():
        return []
    far = form.basis.far.cells
    a = np.concatenate(
        [far[:0], *(g.cells for g in form.basis.near.groups[: len(form.basis.far.groups)])]
    )
    b = np.concatenate([far[:0], *(g.cells for g in form.basis.far.groups)])
    _, part = connected_components(
        csr_array((np.ones(len(a)), (a, b)), (len(grounded),) * 2), False
    )
    return [np.flatnonzero(part == k) for k in np.flatnonzero(np.bincount(part, grounded) == 0)]
