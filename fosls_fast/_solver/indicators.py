"""Errors by cell: the energy of a gap, and what no gap shows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .._problems.geometry.records import Array, Indices, Mask
from .._spaces.basis import Basis
from .approximation import Approximation
from .settings import SETTINGS


def energies(solution: Approximation, functions: Array, dropped: Mask) -> Array:
    """Each cell's part of the functions' energy.

    A jump is shared as the cells' `dropped` coefficients are, since it may be the fault of a thin
    or well-conducting cell that has next to no energy of its own.
    """
    form, stiffness = solution.form, solution.conduction.capped
    basis, (near, far) = form.basis, form.basis.faces.cells
    walls = basis.near.owners[len(basis.far.owners) :]
    density, jumps = np.zeros(len(basis.inside.w)), np.zeros(len(near) + len(walls))
    for some in basis.batches(functions):
        inside = basis.inside.jets(some)
        density += np.einsum("kap,kap->p", inside[:, 1:], stiffness.tensors.times(inside[:, 1:]))
        if solution.shift:
            density += solution.shift * form.capacity * (inside[:, 0] ** 2).sum(0)
        jumps += stiffness.jumps(basis, some)[1]
    tails = np.bincount(basis.cell_of, (functions**2).sum(0) * dropped) + 1e-300
    beyond = jumps[: len(far)] * (tails[far] / (tails[near] + tails[far]))
    jumps[: len(far)] -= beyond
    cells, parts = np.concatenate([near, walls, far]), np.concatenate([jumps, beyond])
    return (basis.inside.sums(density) + np.bincount(cells, parts, len(tails))).clip(0)


def quadrature_error(
    fine: Approximation, coarse: Approximation, probes: Sequence[float | None]
) -> tuple[float, Array]:
    """The error in u from summing rough data, and each cell's share of that.

    The two spaces' Gauss points find different heats in a cell. Those differences have random
    signs, so their sum may be small by luck; their sizes are used instead.
    """
    form, worst = fine.form, (0.0, np.zeros(len(fine.form.basis.volumes)))
    constants = form.basis.space.starts
    for t in probes:
        u = fine.at(None if t is None else np.array([t])) @ fine.functions
        loads, heat = np.zeros((2, u.shape[1])), form.heat(t, u[0, constants])
        loads[0, constants] = missed = abs(heat - coarse.form.heat(t, u[0, constants]))
        if missed.sum() > 1e-13 * abs(heat).sum():
            loads[1, constants] = heat
            spoilt, whole = fine.factors.solve(loads, 0.3)
            parts = (
                missed / missed.max() * (abs(spoilt[constants]) / (abs(spoilt).max() or 1.0) + 1e-9)
            ) ** 2
            scatter = min(SETTINGS.luck * math.sqrt(parts.sum()) / np.sqrt(parts).sum(), 1.0)
            # A pulse does not last until its whole response is felt.
            brief = (
                1.0
                if t is None
                else min(
                    form.norm(fine.at(np.array([t, fine.end])) @ fine.functions)
                    / (form.norm(whole) or 1.0),
                    1.0,
                )
            )
            worst = max(
                worst,
                (SETTINGS.missed_heat * form.norm(spoilt) * scatter * brief, parts / parts.sum()),
                key=lambda pair: pair[0],
            )
    return worst


def straddling(fine: Approximation, coarse: Approximation) -> Mask:
    """The cells within which Λ jumps, or nearly: their two quadratures give it different means."""
    a, b = (
        each.form.basis.inside.sums(np.log(each.conduction.capped.tensors.values.min(0)))
        / each.form.basis.volumes
        for each in (fine, coarse)
    )
    return (abs(a - b) > SETTINGS.straddling) & (not fine.form.nonlinear_law)


def jump_errors(solution: Approximation, z: Array) -> Array:
    """What the jumps of u cost each cell in the functional whose dual solution is z.

    A cell that is far longer than its neighbour has the same jump there at any degree, so no gap
    shows it. Closing a jump takes an energy of about λ ∮ [u]² over the size of the smaller cell,
    of which the penalty has counted only a part.
    """
    basis, stiffness = solution.form.basis, solution.conduction.capped
    faces, count = basis.faces, len(basis.volumes)
    if basis.space.dimension == 1 or not len(faces.areas):
        return np.zeros(count)
    least = stiffness.tensors.values[:, basis.last_points].min(0)[faces.cells].min(0)
    penalties = np.append(stiffness.penalty(0.0)[basis.far.firsts[:-1]], stiffness.weights[0])
    closing = least / np.maximum(faces.widths, faces.depths.min(0))
    errors = SETTINGS.unseen * (closing - penalties / 2)
    both = np.vstack([solution.functions, z])
    units = abs(both).max(1, keepdims=True).clip(1e-300)
    errors = errors.clip(0) * (units * stiffness.jumps(basis, both / units)[0] ** 0.5).prod(0)
    larger = basis.space.mesh.extents.max(1)[faces.cells].argmax(0)
    return np.bincount(np.choose(larger, faces.cells), errors, count).astype(float)


def laggards(basis: Basis) -> tuple[Indices, Indices]:
    """Pairs of a thin cell and a thick neighbour that resolves their face at least as well.

    The thin cell holds the other to its own resolution, yet has next to no energy to show for it.
    """
    faces, space = basis.faces, basis.space
    spacings = (space.mesh.extents[faces.cells] * faces.along).max(2) / space.degrees[faces.cells]
    lagging = (faces.depths < SETTINGS.thin * faces.depths[::-1]) & (spacings >= spacings[::-1])
    lagging &= faces.depths < SETTINGS.thin * faces.widths
    return faces.cells[lagging], faces.cells[::-1][lagging]


def exposure(basis: Basis, shares: Array) -> Array:
    """The shares that would suffer if a cell lost degrees, over its own.

    A thin cell has next to no error of its own, but holds its neighbours to its degree.
    """
    faces, worst = basis.faces, shares.clip(1e-300)
    covered = (faces.areas * faces.depths / basis.volumes[faces.cells]).clip(max=1)
    np.maximum.at(worst, faces.cells[::-1].ravel(), (shares[faces.cells] * covered**3 / 2).ravel())
    return worst / shares.clip(1e-300)
