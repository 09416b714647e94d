"""Conduction in the symmetric weighted interior penalty form.

With the jump [u] = u_near - u_far across a face, or u - g on a Dirichlet wall,

    a(u, v) = ∫ Λ∇u·∇v - ∮ F(u) [v] - ∮ [u] Σ ω Λ∇v·n,      F(u) = Σ (ω Λ∇u·n - π [u]),

where Σ runs over the two sides. The numerical flux F has one value on each face, so every cell
conserves heat. If ∮ (Λ∇v·n)²/γ ≤ ∫ Λ∇v·∇v on each cell, the form is definite for π > ω²γ. Weights
ω in inverse proportion to γ make the penalty a harmonic mean, which the better conductor and the
thinner cell do not inflate (Ern, Stephansen and Zunino, IMA J. Numer. Anal. 29, 2009).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._problems.geometry.records import Array, Indices, Mask
from .._spaces.basis import Basis, Group
from .settings import SETTINGS

Jets = tuple[Array, Array, Array]  # [k, 1 + r, P] inside the cells, and near and far on the faces


class Tensors(NamedTuple):
    """Λ = Σ λ_i q_i q_iᵀ at P points. It is applied in this form, which keeps the small λ exact."""

    values: Array  # [d, P], or [1, P] if isotropic
    vectors: Array | None  # [d, d, P]; q_i is vectors[i]

    def times(self, v: Array) -> Array:
        """Λ v for vectors [..., d, P]."""
        if self.vectors is None:
            return self.values * v
        along = self.values * np.einsum("iap,...ap->...ip", self.vectors, v)
        return np.einsum("iap,...ip->...ap", self.vectors, along)

    def matrices(self, points: Indices | slice) -> Array:
        """[d, d, P], or [1, 1, P] if isotropic."""
        if self.vectors is None:
            return self.values[None, :, points]
        q = self.vectors[:, :, points]
        return np.einsum("iap,ibp->abp", q * self.values[:, None, points], q)

    def part(self, points: slice) -> Tensors:
        return Tensors(
            self.values[:, points], None if self.vectors is None else self.vectors[..., points]
        )


class Stress(NamedTuple):
    """What multiplies the jets of a test function in a(u, v)."""

    inside: Array  # σ, [k, d, P]
    near: Array  # [k, 1 + r, P]: this side's share of F, and then [u] ω Λn
    far: Array

    def plus(self, other: Stress | None) -> Stress:
        return self if other is None else Stress(*map(np.add, self, other))

    def inflow(self) -> Array:
        """F [k, P] at the points of `near`."""
        total = self.near[:, 0].copy()
        total[:, : self.far.shape[2]] += self.far[:, 0]
        return total


@dataclass(frozen=True, eq=False)
class Stiffness:
    """The form's coefficients: Λ inside the cells, and ω Λn [r, P] and π [P] on each side."""

    tensors: Tensors
    conormals: tuple[Array, Array]
    penalties: tuple[Array, Array]

    def stress(self, jets: Jets, g: Array | float = 0.0) -> Stress:
        """The stress of functions, for Dirichlet values g at the walls' points."""
        inside, near, far = jets
        jump, faces = near[:, 0].copy(), far.shape[2]
        jump[:, :faces] -= far[:, 0]
        jump[:, faces:] -= g
        sides = []
        for own, conormal, penalty in zip((near, far), self.conormals, self.penalties, strict=True):
            side, across = np.empty(own.shape), jump[:, : own.shape[2]]
            side[:, 0] = (conormal * own[:, 1:]).sum(1) - penalty * across
            side[:, 1:] = across[:, None] * conormal
            sides.append(side)
        return Stress(self.tensors.times(inside[:, 1:]), *sides)


def stiffness(
    basis: Basis, tensors: tuple[Tensors, Tensors, Tensors], fixed: Mask, traces: list[Array]
) -> Stiffness:
    """The form for Λ inside, near and far. `fixed` marks the walls' Dirichlet points.

    `traces` are from `trace_constants`, perhaps for a Λ that is only near this one.
    """
    faces, conormals, gammas = len(basis.far.w), [], []
    for own, trace in zip(tensors[1:], traces, strict=True):
        conormal, normal = _conormal(basis, own)
        conormals.append(conormal)
        gammas.append(trace * normal)
    share = gammas[1] / (gammas[0][:faces] + gammas[1])
    near, far = (
        np.concatenate([share, 1.0 * fixed]),
        gammas[0][:faces] / (gammas[0][:faces] + gammas[1]),
    )
    penalties = SETTINGS.penalty * near**2 * gammas[0], SETTINGS.penalty * far**2 * gammas[1]
    return Stiffness(tensors[0], (near * conormals[0], far * conormals[1]), penalties)


def parallel_part(
    basis: Basis, whole: Stiffness, tensors: tuple[Tensors, Tensors, Tensors]
) -> Stiffness:
    """The part of a form that comes from Λ - λ_min, with the same weights ω."""
    parts = [own._replace(values=own.values - own.values.min(0)) for own in tensors]
    conormals, penalties = [], []
    for own, part, conormal, penalty in zip(
        tensors[1:], parts[1:], whole.conormals, whole.penalties, strict=True
    ):
        (_, total), (vector, normal) = _conormal(basis, own), _conormal(basis, part)
        weight = (conormal * basis.normals[:, : len(total)]).sum(0) / total
        conormals.append(weight * vector)
        penalties.append(penalty * normal / total)
    return Stiffness(parts[0], (conormals[0], conormals[1]), (penalties[0], penalties[1]))


def _conormal(basis: Basis, tensors: Tensors) -> tuple[Array, Array]:
    """Λn as the faces' tables need it, [r, P], and n·Λn."""
    if tensors.vectors is None:
        return tensors.values, tensors.values[0]
    normals = basis.normals[:, : tensors.values.shape[1]]
    along = np.einsum("iap,ap->ip", tensors.vectors, normals)
    return tensors.times(normals), (tensors.values * along**2).sum(0)


def trace_constants(
    basis: Basis, tensors: tuple[Tensors, Tensors, Tensors], uniform: Mask
) -> list[Array]:
    """γ/(n·Λn) near and far. `uniform` marks the cells on which Λ is known to be constant.

    On a box, a polynomial f of degree p - 1 has f(0)² + f(h)² ≤ p(p + 1)/h ∫f². That gives γ for a
    uniform or a scalar Λ. Other cells get theirs from an eigenvalue.
    """
    space, mesh, inside = basis.space, basis.space.mesh, tensors[0]
    factors, least = space.degrees * (space.degrees + 1.0), np.full(len(mesh), np.inf)
    np.minimum.at(least, basis.inside.cells, inside.values[0])
    if inside.vectors is not None:  # the axes' bounds share one energy, unless Λ is diagonal
        skew = np.bincount(basis.inside.cells, abs(inside.vectors).max(1).min(0) < 1) > 0
        factors *= np.where(skew, space.dimension, 1)
    traces = []
    for table, own in zip((basis.near, basis.far), tensors[1:], strict=True):
        scales = mesh.frames.diagonal(0, 1, 2).T[:, table.cells] * basis.normals[:, : len(table.w)]
        trace = factors[table.cells] * abs(scales).sum(0) / 2
        traces.append(trace * own.values[0] / least[table.cells] if own.vectors is None else trace)
    measured = ~basis.quadrature.plain | (~uniform & (inside.vectors is not None))
    if measured.any():
        for trace, table, found in zip(
            traces, (basis.near, basis.far), _measured_traces(basis, tensors, measured), strict=True
        ):
            # Where every function varies along the field, stability alone asks for a penalty so
            # weak that nothing would hold a cell's level across the field.
            found = np.maximum(found, trace * SETTINGS.least_trace * (inside.vectors is not None))
            trace[measured[table.cells]] = found[measured[table.cells]]
    return traces


def _measured_traces(
    basis: Basis, tensors: tuple[Tensors, Tensors, Tensors], chosen: Mask
) -> list[Array]:
    """γ/(n·Λn) for any functions on any cells.

    Let z be the vector of the normal fluxes of functions that are orthonormal in energy. Then
    γ = c |z| ∮_face |z| will do, where c is the largest eigenvalue of ∮ z zᵀ/(|z| ∮_face |z|). This
    weight is large just where fluxes can be, so it stays integrable at a singular corner.
    """
    row, n = np.cumsum(chosen) - 1, int(basis.space.sizes[chosen].max())
    energies = np.zeros((int(chosen.sum()), n + 1, n + 1))
    for group, rows, blocks in cell_blocks(basis, tensors[0], chosen):
        _accumulate(energies, row[group.cells[rows]], group.places[rows], blocks)
    values, vectors = np.linalg.eigh(energies[:, 1:n, 1:n])  # the constant has no flux
    whiten = np.zeros((len(values), n - 1, n + 1))
    whiten[:, :, 1:n] = (
        vectors.swapaxes(1, 2) / np.sqrt(values.clip(1e-15 * values[:, -1:]))[..., None]
    )
    grams, weights = np.zeros((len(values), n - 1, n - 1)), []
    for table, own in zip((basis.near, basis.far), tensors[1:], strict=True):
        (conormal, normal), sizes, fluxes = _conormal(basis, own), np.zeros(len(table.w)), []
        for group in table.groups:
            if len(rows := np.flatnonzero(chosen[group.cells])):
                basis.watch()
                flux = np.einsum(
                    "knrq,rkq->knq", group.jets[rows, :, 1:], group.at(conormal)[:, rows]
                )
                own_rows = row[group.cells[rows]]
                z = (
                    np.take_along_axis(whiten[own_rows], group.places[rows, None] % (n + 1), 2)
                    @ flux
                )
                group.at(sizes)[rows] = np.sqrt(np.einsum("knq,knq->kq", z, z))
                fluxes.append((group, rows, own_rows, z))
        face = basis.faces[: len(table.w)]
        sizes += (
            1e-12
            * np.bincount(table.cells, sizes)[table.cells]
            / np.bincount(table.cells)[table.cells]
            * (sizes == 0)
        )
        weight = (sizes * np.bincount(face, table.w * sizes)[face]).clip(1e-290)
        for group, rows, own_rows, z in fluxes:
            scaled = z * np.sqrt(group.at(table.w / weight)[rows, None])
            _sum_into(grams, own_rows, scaled @ scaled.swapaxes(1, 2))
        weights.append(weight / normal)
    largest = np.linalg.eigvalsh(grams)[:, -1]
    return [
        largest[row[t.cells]] * w for t, w in zip((basis.near, basis.far), weights, strict=True)
    ]


def _accumulate(totals: Array, rows: Indices, places: Indices, blocks: Array) -> None:
    """Add blocks at these places of totals[rows], whose last row and column take the padding."""
    n = totals.shape[1]
    places = places % n
    index = (rows[:, None] * n + places)[:, :, None] * n + places[:, None]
    np.add.at(totals.reshape(-1), index.ravel(), blocks.ravel())


def _sum_into(totals: Array, rows: Indices, blocks: Array) -> None:
    from scipy.sparse import csr_array

    own, inverse = np.unique(rows, return_inverse=True)
    sums = csr_array((np.ones(len(rows)), (inverse, np.arange(len(rows))))) @ blocks.reshape(
        len(rows), -1
    )
    totals[own] += sums.reshape(len(own), *blocks.shape[1:])


def cell_blocks(
    basis: Basis, tensors: Tensors, chosen: Mask | None = None
) -> Iterator[tuple[Group, Indices, Array]]:
    """∫ Λ∇φ_i·∇φ_j as blocks [K, n, n], for rows of the groups inside the `chosen` cells."""
    d = basis.space.dimension
    for group in basis.inside.groups:
        rows = (
            np.arange(len(group.cells)) if chosen is None else np.flatnonzero(chosen[group.cells])
        )
        points, w = group.at(np.arange(len(basis.inside.w))), group.at(basis.inside.w)
        reference = None
        for some in group.blocks(rows):
            basis.watch()
            law = tensors.matrices(points[some].ravel()).reshape(-1, len(some), w.shape[1])
            n = group.places.shape[1]
            if group.scales is not None and (law == law[..., :1]).all():
                # Whole boxes with one Λ each differ only in how they mix a few matrices.
                if reference is None:
                    slopes = group.jets[0, :, 1:].swapaxes(0, 1)
                    reference = (slopes * (w[0] / w[0].sum()))[:, None] @ slopes.swapaxes(1, 2)
                mix = law[..., 0].T * (np.eye(d).ravel() if tensors.vectors is None else 1.0)
                scales = (group.scales[some, :, None] * group.scales[some, None]).reshape(-1, d * d)
                blocks = (mix * scales * w[some].sum(1)[:, None]) @ reference.reshape(d * d, -1)
                yield group, some, blocks.reshape(-1, n, n)
                continue
            slopes, law = group.derivatives(some), law * w[some]
            if tensors.vectors is None:
                fluxes = slopes * law[0, :, None, None]
            else:
                fluxes = np.einsum("abkq,knbq->knaq", law.reshape(d, d, *law.shape[1:]), slopes)
            yield (
                group,
                some,
                slopes.reshape(len(some), n, -1) @ fluxes.reshape(len(some), n, -1).swapaxes(1, 2),
            )
