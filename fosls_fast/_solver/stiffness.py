"""Conduction in the symmetric weighted interior penalty form.

With the jump [u] = u_near - u_far across a face, or u - g on a Dirichlet wall,

    a(u, v) = ∫ Λ∇u·∇v - ∮ F(u) [v] - ∮ [u] Σ ω Λ∇v·n,      F(u) = Σ (ω Λ∇u·n - π [u]),

where Σ runs over the two sides. The numerical flux F has one value on each face, so every cell
conserves heat. If ∮ (Λ∇v·n)²/γ ≤ ∫ Λ∇v·∇v on each cell, the form is definite for π > ω²γ. Weights
ω in inverse proportion to γ make the penalty a harmonic mean, which the better conductor and the
thinner cell do not inflate (Ern, Stephansen and Zunino, IMA J. Numer. Anal. 29, 2009).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .._linalg import root
from .._problems.geometry.records import Array, Indices, Mask
from .._problems.geometry.rules import groups
from .._spaces.basis import Basis
from .._spaces.boxes import BoxFaces
from .settings import SETTINGS


class Jets(NamedTuple):
    """[k, 1 + r, P] inside the cells and on both sides of the faces, of `functions` [k, N]."""

    inside: Array
    near: Array
    far: Array
    functions: Array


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

    @property
    def skew(self) -> Mask:
        """Where Λ, which must have `vectors`, is not diagonal."""
        assert self.vectors is not None
        return abs(self.vectors).max(1).min(0) < 1

    def part(self, points: Indices | slice) -> Tensors:
        return Tensors(
            self.values[:, points], None if self.vectors is None else self.vectors[..., points]
        )


class Stress(NamedTuple):
    """What multiplies the jets of a test function in a(u, v)."""

    inside: Array  # σ, [k, d, P]
    near: Array  # [k, 1 + r, P]: this side's share of F, and then [u] ω Λn
    far: Array
    boxes: Array | float = 0.0  # [k, N]: the part of the faces with no points, integrated already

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
    boxes: BoxFaces
    weights: Array  # of those

    def penalty(self, h: Array | float) -> Array:
        """Σ π at the points of `near`, plus h on the walls."""
        total, faces = self.penalties[0].copy(), len(self.penalties[1])
        total[:faces] += self.penalties[1]
        total[faces:] += h
        return total

    def stress(self, jets: Jets, g: Array | float = 0.0) -> Stress:
        """The stress of functions, for Dirichlet values g at the walls' points."""
        inside, near, far, functions = jets
        jump, faces = near[:, 0].copy(), far.shape[2]
        jump[:, :faces] -= far[:, 0]
        jump[:, faces:] -= g
        sides = []
        for own, conormal, penalty in zip((near, far), self.conormals, self.penalties, strict=True):
            side, across = np.empty(own.shape), jump[:, : own.shape[2]]
            side[:, 0] = (conormal * own[:, 1:]).sum(1) - penalty * across
            side[:, 1:] = across[:, None] * conormal
            sides.append(side)
        boxes = self.boxes.apply(self.weights, functions)
        return Stress(self.tensors.times(inside[:, 1:]), sides[0], sides[1], boxes)

    def jumps(self, basis: Basis, functions: Array) -> tuple[Array, Array]:
        """∮ [u]² [k, F] on each of the basis's faces, and ∮ π [u]² [F + walls] summed over k."""
        near, far, count = basis.near, basis.far, len(basis.far.owners)
        jumps = near.values(functions)
        jumps[:, : len(far.w)] -= far.values(functions)
        jumps *= jumps * near.w
        squares = np.add.reduceat(jumps, near.firsts[:-1], 1)[:, :count]
        energies = np.add.reduceat(jumps.sum(0) * self.penalty(0.0), near.firsts[:-1])
        bare = self.boxes.jumps(self.weights, functions)
        parts = energies[:count], self.weights[0] * bare.sum(0), energies[count:]
        return np.hstack([squares, bare]), np.concatenate(parts)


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
    total = gammas[0][:faces] + gammas[1]
    near, far = np.concatenate([gammas[1] / total, 1.0 * fixed]), gammas[0][:faces] / total
    penalties = SETTINGS.penalty * near**2 * gammas[0], SETTINGS.penalty * far**2 * gammas[1]

    boxes, space = basis.boxes, basis.space
    scaled = tensors[0].values[0, basis.last_points[boxes.cells]]
    scaled *= space.mesh.frames[boxes.cells, boxes.axes, boxes.axes]
    gamma = scaled * (space.degrees * (space.degrees + 1) / 2)[boxes.cells]
    omega = gamma[::-1] / gamma.sum(0)
    weights = np.vstack([SETTINGS.penalty * omega[0] * gamma[0], omega * scaled])
    return Stiffness(
        tensors[0], (near * conormals[0], far * conormals[1]), penalties, boxes, weights
    )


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
    return replace(
        whole,
        tensors=parts[0],
        conormals=(conormals[0], conormals[1]),
        penalties=(penalties[0], penalties[1]),
    )


def _conormal(basis: Basis, tensors: Tensors) -> tuple[Array, Array]:
    """Λn as the faces' tables need it, [r, P], and n·Λn."""
    if tensors.vectors is None:
        return tensors.values, tensors.values[0]
    normals = basis.normals[:, : tensors.values.shape[1]]
    along = np.einsum("iap,ap->ip", tensors.vectors, normals)
    return tensors.times(normals), (tensors.values * along**2).sum(0)


def trace_constants(
    basis: Basis, tensors: tuple[Tensors, Tensors, Tensors], uniform: Mask, energies: Array
) -> list[Array]:
    """γ/(n·Λn) near and far, given the matrix of ∫ Λ∇u·∇v and the cells on which Λ is `uniform`.

    On a box, a polynomial f of degree p - 1 has f(0)² + f(h)² ≤ p(p + 1)/h ∫f². That gives γ for a
    uniform or a scalar Λ. Other cells get theirs from an eigenvalue.
    """
    space, mesh, inside = basis.space, basis.space.mesh, tensors[0]
    factors, least = space.degrees * (space.degrees + 1.0), np.empty(len(mesh))
    least[basis.inside.owners] = np.minimum.reduceat(inside.values[0], basis.inside.firsts[:-1])
    if inside.vectors is not None:  # the axes' bounds share one energy, unless Λ is diagonal
        skew = np.bincount(basis.inside.cells, inside.skew) > 0
        factors *= np.where(skew, space.dimension, 1)
    traces = []
    for table, own in zip((basis.near, basis.far), tensors[1:], strict=True):
        normals = basis.normals[:, table.firsts[:-1]]  # a whole box's faces are flat
        scales = abs(mesh.frames.diagonal(0, 1, 2).T[:, table.owners] * normals).sum(0)
        trace = (factors[table.owners] * scales / 2).repeat(table.points.counts)
        traces.append(trace * own.values[0] / least[table.cells] if own.vectors is None else trace)
    measured = ~basis.quadrature.plain | (~uniform & (inside.vectors is not None))
    if measured.any():
        for trace, table, found in zip(
            traces,
            (basis.near, basis.far),
            _measured_traces(basis, tensors, measured, energies),
            strict=True,
        ):
            # Where every function varies along the field, stability alone asks for a penalty so
            # weak that nothing would hold a cell's level across the field.
            found = np.maximum(found, trace * SETTINGS.least_trace * (inside.vectors is not None))
            trace[measured[table.cells]] = found[measured[table.cells]]
    return traces


def _measured_traces(
    basis: Basis, tensors: tuple[Tensors, Tensors, Tensors], chosen: Mask, energies: Array
) -> list[Array]:
    """γ/(n·Λn) for any functions on any cells.

    Let z be the vector of the normal fluxes of functions that are orthonormal in energy. Then
    γ = c |z| ∮_face |z| will do, where c is the largest eigenvalue of ∮ z zᵀ/(|z| ∮_face |z|). This
    weight is large just where fluxes can be, so it stays integrable at a singular corner.
    """
    from scipy.linalg.blas import dtrsm
    from scipy.linalg.lapack import dsyevr

    near, far, split = basis.near, basis.far, len(basis.near.owners)
    conormals, normals = zip(*(_conormal(basis, own) for own in tensors[1:]), strict=True)
    weights = [np.vstack([0 * conormal[:1], conormal]) for conormal in conormals]
    owners, w = np.concatenate([near.owners, far.owners]), np.concatenate([near.w, far.w])
    counts = np.concatenate([near.points.counts, far.points.counts])
    found, points = np.zeros(len(w)), groups(np.where(chosen[owners], owners, -1).repeat(counts))
    for (cell, rows), (_, at) in zip(
        groups(np.where(chosen[owners], owners, -1)), points, strict=True
    ):
        if cell < 0:
            continue
        basis.watch()
        fluxes = [
            near.mix(cell, rows[rows < split].tolist(), weights[0]),
            far.mix(cell, (rows[rows >= split] - split).tolist(), weights[1]),
        ]
        energy = basis.pattern.block(energies, cell)[1:, 1:]  # the constant has no flux
        upper = root(energy)
        z = dtrsm(1.0, upper, np.hstack(fluxes)[1:].T, side=1).T
        sizes, own = np.sqrt(np.einsum("nq,nq->q", z, z)), counts[rows]
        sizes[sizes == 0] = 1e-12 * sizes.mean()
        totals = np.add.reduceat(w[at] * sizes, own.cumsum() - own)
        weight = np.maximum(sizes * totals.repeat(own), 1e-290)
        z *= np.sqrt(w[at] / weight)
        gram = z @ z.T if len(z) < len(at) else z.T @ z
        found[at] = weight * dsyevr(gram, False, "I", il=len(gram), iu=len(gram))[0][0]
    return [a / b for a, b in zip(np.split(found, [len(near.w)]), normals, strict=True)]
