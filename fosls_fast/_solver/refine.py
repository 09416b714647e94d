"""From errors by cell to a better space: higher degrees where u is smooth, else smaller cells."""

from __future__ import annotations

import math

import numpy as np

from .._problems.geometry.records import Array, Indices, Mask
from .._spaces.space import Space
from .._spaces.tree import Tree
from .estimate import Regularity
from .meshing import Mesher
from .settings import SETTINGS


def mark(shares: Array, reduction: float) -> Mask:
    """The fewest cells that leave little enough for this reduction (Dörfler's criterion)."""
    order = np.argsort(shares)
    marked = np.ones(len(shares), bool)
    left = np.clip(reduction**2 / 3, *SETTINGS.unmarked) * shares.sum()
    marked[order[np.cumsum(shares[order]) < left]] = False
    return marked


def refine(
    mesher: Mesher, space: Space, shares: Array, regularity: Regularity, reduction: float
) -> Space | None:
    """A space whose error is smaller by about `reduction`; None if no cell can be improved."""
    mesh, tree, tol, d = space.mesh, space.mesh.tree, mesher.layout.tol, space.dimension
    marked = mark(shares, reduction)
    # Each marked cell aims at an equal part of the squared error that is allowed.
    needs = np.sqrt(reduction**2 * shares.sum() / (2 * marked.sum()) / shares.clip(1e-300)).clip(
        1e-12, 0.5
    )
    leaf, site = mesher.unresolved(mesh)
    at_singular = np.isin(mesh.leaves, leaf[mesher.singular[site]])
    rough = _rough_axes(space, regularity)
    # What corner functions leave is small and shows no pattern, and a split would only spread it.
    decay = np.where(
        space.corner_of < 0, regularity.decay, regularity.decay.clip(max=SETTINGS.idle)
    )
    raised, wanted = _choose(space.degrees, decay, needs, rough.sum(1) / d, d)
    wanted = np.where(
        decay < SETTINGS.smooth, wanted, np.maximum(wanted, space.degrees.clip(max=mesher.degree))
    )
    # At a singular site a degree gains only a power, unless the data leave that singularity idle.
    at_singular &= (regularity.decay > SETTINGS.idle) & (space.degrees > 2)
    raised &= marked & ~at_singular
    degrees = np.zeros(len(tree.axes), np.intp)
    np.maximum.at(degrees, mesh.leaves, np.where(marked & ~at_singular, wanted, space.degrees))

    # Singular sites get layers, as many as their exponent says are needed.
    need = np.ones(len(tree.axes))
    np.minimum.at(need, mesh.leaves[marked & at_singular], needs[marked & at_singular])
    chosen = (need[leaf] < 1) & mesher.singular[site]
    lo, hi = mesher.corners.lo, mesher.corners.hi
    layers = np.log(need[leaf]) / (mesher.rates[site] * math.log(SETTINGS.grading))
    layers = np.round(layers).clip(1, SETTINGS.most_new_layers[d - 1])
    sides = ((tree.hi - tree.lo)[leaf] * (hi - lo <= tol)[site]).max(1, initial=0)
    sizes = np.full(len(lo), np.inf)
    np.minimum.at(sizes, site[chosen], (sides * SETTINGS.grading**layers)[chosen])

    new = _split(mesher, space, np.flatnonzero(marked & ~raised & ~at_singular), regularity, rough)
    if (some := np.isfinite(sizes)).any():
        new = new.grade(lo[some], hi[some], sizes[some], SETTINGS.grading, tol)
    if len(new.axes) == len(tree.axes) and not raised.any():
        return None
    return mesher.space(new, degrees)


def _choose(
    degrees: Indices, decay: Array, needs: Array, share: Array, d: int
) -> tuple[Mask, Indices]:
    """Whether a higher degree meets each cell's need for less work than a split; and the degree.

    The error goes as decay^p, and halving a cell about halves the decay. Work goes as the square
    of a cell's unknowns, times the cells that a split along this `share` of the axes makes.
    """
    rate = np.log(decay.clip(0.03, 0.9))
    alone = degrees + np.log(needs) / rate
    halved = (np.log(needs) + degrees * rate) / (rate + math.log(SETTINGS.halving))
    most = np.minimum(degrees + SETTINGS.most_raise[d - 1], SETTINGS.most_degree[d - 1])
    raised = (alone + 2 < (np.maximum(halved, degrees - 1) + 2) * 2 ** (share / 2)) & (
        degrees < most
    )
    raised = (raised & (decay < SETTINGS.smooth)) | (degrees < 3)  # at 2, the decay says little
    split = np.round(halved).clip(
        np.maximum(degrees - 2, np.minimum(degrees, 4)), degrees + (decay < SETTINGS.smooth)
    )
    return raised, np.minimum(
        np.where(raised, np.ceil(alone), split), np.minimum(most, degrees * 3 // 2)
    ).astype(np.intp)


def _rough_axes(space: Space, regularity: Regularity) -> Mask:
    """[C, d]: the axes along which a cell is best cut."""
    frames, roughness = space.mesh.frames, regularity.roughness
    rough = roughness >= SETTINGS.axis_share * roughness.max(1, keepdims=True)
    turned = np.count_nonzero(frames, (1, 2)) > space.dimension  # its axes are not the box's
    extent = abs(np.linalg.inv(frames[turned])).sum(2)
    rough[turned] = extent >= extent.max(1, keepdims=True, initial=0) / 2
    return rough


def _split(
    mesher: Mesher, space: Space, cells: Indices, regularity: Regularity, rough: Mask
) -> Tree:
    """Cut these cells' boxes along their rough axes: near one end if the trouble lies there."""
    mesh, tree, d = space.mesh, space.mesh.tree, space.dimension
    cells = cells[np.unique(mesh.leaves[cells], return_index=True)[1]]
    leaves, lean = mesh.leaves[cells], regularity.lean[cells]
    half = abs(np.linalg.inv(mesh.frames[cells])).sum(2)
    lo = np.maximum(mesh.centres[cells] - half, tree.lo[leaves])
    hi = np.minimum(mesh.centres[cells] + half, tree.hi[leaves])
    rough = rough[cells] & (hi - lo > 1e3 * mesher.layout.tol)
    layer = (abs(lean) > SETTINGS.lopsided) & (
        mesh.whole[cells] & (regularity.decay[cells] > SETTINGS.smooth)
    )[:, None]
    cuts = lo + (hi - lo) * (0.5 + layer * np.sign(lean) * (0.5 - SETTINGS.grading))
    owner = np.arange(len(leaves))
    for axis in range(d):
        now, first = rough[owner, axis], len(tree.axes)
        tree = tree.split(leaves[now], np.full(now.sum(), axis), cuts[owner[now], axis])
        leaves = np.r_[leaves[~now], np.arange(first, len(tree.axes))]
        owner = np.r_[owner[~now], owner[now].repeat(2)]
    return tree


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


def coarsen(mesher: Mesher, space: Space, tails: Array, allowed: float, boxes: Array) -> Space:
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
            return mesher.space(mesher.cut(tree, boxes), degrees.clip(2))
        errors[nodes[free]], degrees[nodes[free]] = grown[free], degrees[pairs[free]].max(1)
        tree, kept = tree.merge(nodes[free])
        errors, degrees = errors[kept], degrees[kept]
