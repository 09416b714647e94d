"""The matrices of conduction and of mass, laid out as a basis's pattern says."""

from __future__ import annotations

import numpy as np

from .._problems.geometry.records import Array
from .._spaces.basis import Basis
from .._spaces.boxes import add_boxes
from .stiffness import Stiffness, Tensors


def mass_matrix(basis: Basis, coefficient: Array) -> Array:
    """The blocks of ∫ coefficient·u v, which are those on the diagonal."""
    matrix = np.zeros(basis.pattern.diagonal)
    basis.inside.add_products(basis.inside, basis.pattern, matrix, coefficient)
    return matrix


def cell_matrix(basis: Basis, tensors: Tensors) -> Array:
    """∫ Λ∇u·∇v."""
    matrix, law = np.zeros(basis.pattern.length), tensors.matrices(slice(None))
    law, inside, uniform = law.reshape(-1, law.shape[2]), basis.inside, basis.quadrature.uniform
    if not uniform.all():
        inside.add_products(inside, basis.pattern, matrix, tensor=law, rows=~uniform[inside.owners])
    energies = (law[0, basis.last_points] * basis.volumes)[uniform]
    add_boxes(basis.space, np.flatnonzero(uniform), energies, basis.pattern, matrix)
    basis.watch()
    return matrix


def add_faces(basis: Basis, stiffness: Stiffness, matrix: Array) -> None:
    """Add ∮ π [u][v] - Σ ω (Λ∇u·n [v] + [u] Λ∇v·n), which completes a(u, v)."""
    near, far, pattern = basis.near, basis.far, basis.pattern
    (inner, outer), penalty, faces = stiffness.conormals, stiffness.penalty(0.0), slice(len(far.w))
    acting = np.add.reduceat(penalty, near.firsts[:-1]) > 0  # of the walls, only Dirichlet's do
    near.add_products(near, pattern, matrix, penalty, -inner, -inner, rows=acting)
    basis.watch()
    far.add_products(far, pattern, matrix, penalty[faces], outer, outer)
    near.add_products(far, pattern, matrix, -penalty[faces], inner[:, faces], -outer)
    stiffness.boxes.assemble(stiffness.weights, pattern, matrix)
    if basis.deficits:
        # Functions that depend on the others have next to no size. This keeps their pivots apart.
        usual = basis.inside.sums(stiffness.tensors.values.max(0)) * basis.space.degrees**2
        usual *= (basis.space.mesh.frames**2).sum((1, 2))
        for cell, deficit in basis.deficits:
            pattern.block(matrix, cell)[:] += usual[cell] * deficit
