"""From errors by cell to a better space, and to a coarser one where they allow it."""

from __future__ import annotations

import math

import numpy as np

from .._physics.survey import Survey
from .._problems.geometry.records import Array, Indices, Mask
from .._spaces.space import SLOTS, Space
from .._spaces.tree import Tree
from .candidates import Cells, choose
from .meshing import Mesher
from .regularity import Regularity
from .settings import SETTINGS


def refine(
    mesher: Mesher,
    space: Space,
    errors: Array,
    regularity: Regularity,
    exposure: Array | None = None,
) -> Space | None:
    """A space on which `errors` [C] would sum to less than 1; None if no cell can be improved.

    The errors are squares, or products of two like errors. Degrees fall only given the `exposure`
    of each cell: the factor by which its neighbours would magnify that loss.
    """
    mesh, tree, tol = space.mesh, space.mesh.tree, mesher.layout.tol
    leaf, site = mesher.sites.unresolved(mesh)
    lo, hi = mesher.corners.lo, mesher.corners.hi
    flat = (hi - lo <= tol)[site]
    across = np.zeros(tree.lo.shape, bool)
    np.logical_or.at(across, leaf, flat)
    # At a singular site a degree gains only a power, unless the data leave that singularity idle.
    active = (regularity.decay > SETTINGS.idle) | (space.degrees < 4)
    across = across[mesh.leaves] & active[:, None]
    # No cut makes a shell thinner, so it takes degrees for as long as they serve.
    radial = (mesh.bends > 0) & (regularity.roughness[:, 0] > 0.5)
    radial &= regularity.decay < SETTINGS.smooth
    regularity = _along_boxes(space, regularity)
    decays, whole = _believed(space, regularity)
    cells = Cells(
        degrees=space.degrees,
        errors=errors[:, None] * regularity.roughness,
        decays=decays,
        even=abs(regularity.lean) < SETTINGS.lopsided,
        across=across,
        rates=mesher.sites.least_rates(mesh).clip(max=2),
        divisible=((tree.hi - tree.lo)[mesh.leaves] > 1e4 * tol) & ~radial[:, None],
        plain=space.plain,
        whole=whole,
        exposure=np.full(len(mesh), np.inf) if exposure is None else exposure,
    )
    pieces, degrees = choose(cells, SETTINGS.free_work / mesher.effort)

    new = _split(space, np.where(across, 1, pieces), errors, regularity)
    layers, wanted = np.zeros((2, len(tree.axes)), np.intp)
    np.maximum.at(layers, mesh.leaves, (pieces * across).max(1) - 1)
    np.maximum.at(wanted, mesh.leaves, degrees)
    if (chosen := layers[leaf] > 0).any():
        sides = ((tree.hi - tree.lo)[leaf] * flat).max(1)
        sizes = np.full(len(lo), np.inf)
        np.minimum.at(sizes, site[chosen], (sides * SETTINGS.grading ** layers[leaf])[chosen])
        new, wanted = mesher.graded(new, new.inherit(wanted), sizes)
    if len(new.axes) == len(tree.axes) and (degrees <= space.degrees).all():
        return None
    return _spared(mesher.space(new, wanted), space.with_degrees(degrees))


def _spared(space: Space, asked: Space) -> Space:
    """With lower degrees on the cells that asked for less than others in their leaf."""
    mesh, old = space.mesh, asked.mesh
    if old.whole.all():
        return space
    wanted = np.zeros((len(old.tree.axes), 1 + len(old.layout.regions)), np.intp)
    np.maximum.at(wanted, (old.leaves, old.regions), asked.degrees)
    wanted = wanted[mesh.tree.inherit(np.arange(len(wanted)))[mesh.leaves], mesh.regions]
    return space.with_degrees(np.where(wanted, np.minimum(space.degrees, wanted), space.degrees))


def _believed(space: Space, regularity: Regularity) -> tuple[Array, Mask]:
    """The decays to plan by, and the cells that are best left whole."""
    decays, degrees = regularity.decays.clip(*SETTINGS.decays), space.degrees
    few = (degrees < 4)[:, None] & np.isfinite(regularity.decays)  # coefficients, to say much
    decays[few] = decays[few].clip(max=SETTINGS.smooth)
    decays[degrees < 3] = decays[degrees < 3].clip(SETTINGS.unknown_decay)
    # What corner functions leave is small and shows no pattern, and a split would only spread it,
    # until the degree is high enough to show that something else is amiss.
    whole = (space.corner_of >= 0) & ((regularity.decay < SETTINGS.stuck) | (degrees < SLOTS))
    if space.corners is not None:  # multipoles, unlike those, serve the pieces of a cell as well
        cells = space.corners.cells[space.corners.terms[:, 0, 0] <= 0]
        whole[cells] &= degrees[cells] < SETTINGS.multipole_degree
    decays[whole] = SETTINGS.idle
    return decays, whole


def _along_boxes(space: Space, regularity: Regularity) -> Regularity:
    """For cells whose axes are not their box's: an even share along each long side of that."""
    frames, (decay, decays, roughness, lean) = space.mesh.frames, regularity
    turned = np.count_nonzero(frames, (1, 2)) > space.dimension
    lean = lean * space.mesh.whole[:, None]
    if not turned.any():
        return regularity._replace(lean=lean)
    extent = space.mesh.extents**2
    roughness = np.where(turned[:, None], extent / extent.sum(1, keepdims=True), roughness)
    return Regularity(decay, np.where(turned[:, None], decay[:, None], decays), roughness, lean)


def _split(space: Space, pieces: Indices, errors: Array, regularity: Regularity) -> Tree:
    """Cut each leaf as its worst cell asks, in pieces that shrink towards the end in trouble."""
    mesh, tree = space.mesh, space.mesh.tree
    cells = np.flatnonzero(pieces.max(1) > 1)
    cells = cells[np.argsort(-errors[cells], kind="stable")]
    leaves, firsts = np.unique(mesh.leaves[cells], return_index=True)
    cells = cells[firsts]
    half = mesh.extents[cells]
    lo = np.maximum(mesh.centres[cells] - half, tree.lo[leaves])
    hi = np.minimum(mesh.centres[cells] + half, tree.hi[leaves])
    # The logarithm of the growth from end to end, rounded so that neighbours' cuts often align.
    lean, pieces, step = regularity.lean[cells], pieces[cells], -math.log(SETTINGS.grading)
    growth = 4 * np.arctanh(regularity.decays[cells].clip(0, SETTINGS.decays[1]))
    growth = step * np.minimum(np.round(growth / step), pieces)
    growth = 1e-12 - growth * np.sign(lean) * (abs(lean) > SETTINGS.lopsided)
    steps = np.arange(1, pieces.max(initial=1)) / pieces[..., None]
    steps, growth = np.where(steps < 1, steps, np.nan), growth[..., None]
    shares = np.expm1(growth * steps) / np.expm1(growth)
    return tree.divide(leaves, lo[..., None] + (hi - lo)[..., None] * shares)[0]


def bisect(mesher: Mesher, space: Space) -> Space:
    """A space with every leaf halved twice, each time across its longest side."""
    tree = space.mesh.tree
    degrees = np.full(len(tree.axes), 2)
    degrees[space.mesh.leaves] = space.degrees
    for _ in range(2):
        leaves = np.flatnonzero(tree.axes < 0)
        axes = (tree.hi - tree.lo)[leaves].argmax(1)
        tree = tree.split(leaves, axes, (tree.lo + tree.hi)[leaves, axes] / 2)
    return mesher.space(tree, degrees)


def coarsen(mesher: Mesher, space: Space, tails: Array, allowed: float, survey: Survey) -> Space:
    """Merge leaves for as long as a function stays within `allowed`, then cut along new boxes.

    `tails` [C] are its errors on the cells, which doubling a cell multiplies by 2^p.
    """
    tree, mesh = space.mesh.tree, space.mesh
    degrees, errors = np.zeros(len(tree.axes), np.intp), np.zeros(len(tree.axes))
    np.maximum.at(degrees, mesh.leaves, space.degrees)
    np.maximum.at(errors, mesh.leaves, tails)
    while True:
        nodes = np.flatnonzero(tree.axes >= 0)
        pairs = tree.children[nodes, None] + np.arange(2)
        axes = tree.axes[nodes]
        share = (tree.hi - tree.lo)[pairs, axes[:, None]] / (tree.hi - tree.lo)[nodes, axes][
            :, None
        ]
        grown = (errors[pairs] / share ** degrees[pairs]).max(1, initial=0)
        free = (
            (tree.axes[pairs] < 0).all(1)
            & (pairs[:, 0] >= len(mesher.base.axes))
            & (grown < allowed)
        )
        if not free.any():
            return mesher.space(mesher.cut(tree, survey), degrees.clip(2))
        errors[nodes[free]], degrees[nodes[free]] = grown[free], degrees[pairs[free]].max(1)
        tree, kept = tree.merge(nodes[free])
        errors, degrees = errors[kept], degrees[kept]
