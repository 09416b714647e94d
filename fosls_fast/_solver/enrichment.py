"""The exact local solutions that join the polynomials, at severe corners and round holes."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from .._physics.corners import Chain
from .._physics.exponents import isotropic_axes
from .._problems.geometry import Layout
from .._problems.geometry.records import Array
from .._problems.geometry.shapes import Round
from .._spaces.mesh import Mesh
from .._spaces.space import TERMS, CornerFunctions
from .settings import SETTINGS
from .sites import Sites

Row = tuple[int, Array, Array, Array]  # of `CornerFunctions`


def enrichment(mesh: Mesh, sites: Sites, isotropic: bool) -> CornerFunctions | None:
    """Unless Λ is `isotropic`, a circle is an ellipse to it, and multipoles would fail."""
    rows = [*(_multipoles(mesh) if isotropic else ()), *_at_corners(mesh, sites)]
    last = {row[0]: row for row in rows}.values()
    return CornerFunctions(*map(np.array, zip(*last, strict=True))) if rows else None


def holes(layout: Layout) -> tuple[Array, Array]:
    """The centres and radii of the circles or spheres with some of the domain outside."""
    outer = layout.domain.tree[0].shape
    rim = outer.radius if isinstance(outer, Round) else None
    rows = [(*centre, radius) for centre, radius in layout.base.spheres if radius != rim]
    table = np.reshape(rows, (-1, len(outer.lo) + 1))
    return table[:, :-1], table[:, -1]


def _multipoles(mesh: Mesh) -> Iterator[Row]:
    """For the cells outside a circle or sphere that are near it for their size."""
    from scipy.spatial import KDTree

    layout, (centres, radii) = mesh.layout, holes(mesh.layout)
    if not 0 < len(radii) <= SETTINGS.most_holes:
        return
    half, terms = mesh.extents, np.array([(-n, 0, not n) for n in range(TERMS)], float)
    _, near = KDTree(centres).query(mesh.centres, range(1, 1 + min(len(radii), 4)))
    offsets = abs(mesh.centres[:, None] - centres[near])
    # The corner of a cell's box that is farthest from the centre says which side it is on.
    outside = np.linalg.norm(offsets + half[:, None] / 2, axis=2) > radii[near]
    outside &= (mesh.regions == mesh.materials)[:, None]  # a shell is too thin to need them
    gaps = np.linalg.norm((offsets - half[:, None]).clip(0), axis=2).clip(radii[near])
    nearness = np.where(outside, 2 * half.max(1)[:, None] / gaps, 0.0)
    for cell in np.flatnonzero(nearness.max(1) * SETTINGS.multipole_reach > 1).tolist():
        k, (lo, hi), region = (
            near[cell, nearness[cell].argmax()],
            mesh.box(cell),
            mesh.regions[cell],
        )
        key, centre = ("few", lo.tobytes(), hi.tobytes(), region), centres[k]
        x = layout.remembered(key, layout.quadrature, lo, hi, region, 2)[0]
        beside = (centre <= lo) | (centre >= hi)
        if not beside.any() or np.linalg.norm(x - centre, axis=1).min() <= radii[k]:
            continue
        if len(centre) == 3:
            yield cell, centre, np.eye(3) / gaps[cell].min(), 0 * terms
            continue
        # The logarithm's cut must miss the box.
        away = complex(*((centre.clip(lo, hi) + lo + hi) / 3 - centre) * beside)
        g = np.array([1, 1j]) * abs(away) / away / gaps[cell].min()
        yield cell, centre, np.array([g.real, g.imag]), terms


def _at_corners(mesh: Mesh, sites: Sites) -> Iterator[Row]:
    chosen = np.array(list(sites.enriched), np.intp)
    points = sites.corners.lo[chosen]
    for leaf, k in zip(*mesh.tree.touching(points, points, mesh.layout.tol), strict=True):
        middle = (mesh.tree.lo[leaf] + mesh.tree.hi[leaf]) / 2 - points[k]
        wedges = [(w, chain) for chain in sites.corners.chains[chosen[k]] for w in chain.wedges]
        ways = np.exp([0.5j * (w.sector.start + w.sector.stop) for w, _ in wedges])
        for cell in range(*np.searchsorted(mesh.leaves, [leaf, leaf + 1])):
            own = [w.sector.region == mesh.materials[cell] for w, _ in wedges]
            facing = (complex(*mesh.centres[cell] - points[k]) / ways).real
            wedge, chain = wedges[np.where(own, facing, -np.inf).argmax()]
            g = isotropic_axes(wedge.conductivity)
            g = g / (2 * g @ middle)  # the far corner is at z = 1, opposite the logarithm's cut
            yield cell, points[k], np.array([g.real, g.imag]), np.array(_terms(chain))


def _terms(chain: Chain) -> list[tuple[float, float, float]]:
    """The strongest functions at a corner. Robin walls and varying data add 1 to each exponent.

    A whole exponent resonates with smooth data, and gives a logarithm.
    """
    terms: list[tuple[float, float, float]] = []
    every = [*chain.exponents, *(chain.exponents + 1), *range(3, 3 + TERMS)]
    for a in sorted(map(complex, every), key=lambda a: a.real):
        whole = abs(a - round(a.real)) < 1e-3 and a.real > 0.5
        term = (float(round(a.real)), 0.0, 1.0) if whole else (a.real, a.imag, 0.0)
        if all(math.dist(term, other) > 1e-9 for other in terms):
            terms.append(term)
    return terms[:TERMS]
