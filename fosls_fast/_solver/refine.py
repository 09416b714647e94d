"""From errors by cell to a better space.

Each cell has candidates: a number of pieces along each axis, and a degree. The decay of its
coefficients predicts the error that each would leave. The cells then take those that minimise
work + λ·error, with one λ for all, which is the least at which the errors add up to the aim.

Coefficients decay by ρ from degree to degree if the nearest singularity lies on the Bernstein
ellipse of that ratio. If it lies beyond an end, n pieces that grow geometrically from there all
have the decay tanh(artanh(ρ)/n).
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from .._problems.geometry.records import Array, Indices, Mask
from .._spaces.space import SLOTS, Space
from .._spaces.tree import Tree
from .estimate import Regularity
from .meshing import Mesher, work
from .settings import SETTINGS


class Choice(NamedTuple):
    """For each cell."""

    pieces: Indices  # [C, d]; across a singular site, one more than the new layers
    degrees: Indices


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
    leaf, site = mesher.unresolved(mesh)
    lo, hi = mesher.corners.lo, mesher.corners.hi
    flat = (hi - lo <= tol)[site]
    across, rates = np.zeros(tree.lo.shape, bool), np.full(len(tree.axes), 2.0)
    np.logical_or.at(across, leaf, flat)
    np.minimum.at(rates, leaf, mesher.rates[site])
    # At a singular site a degree gains only a power, unless the data leave that singularity idle.
    active = (regularity.decay > SETTINGS.idle) | (space.degrees < 4)
    across = across[mesh.leaves] & active[:, None]
    regularity = _along_boxes(space, regularity)
    divisible = (tree.hi - tree.lo)[mesh.leaves] > 1e4 * tol
    pieces, degrees = choose(
        space,
        errors,
        regularity,
        across,
        rates[mesh.leaves],
        divisible,
        exposure,
        SETTINGS.free_work / mesher.effort,
    )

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
    return mesher.space(new, wanted)


def choose(
    space: Space,
    errors: Array,
    regularity: Regularity,
    across: Mask,
    rates: Array,
    divisible: Mask,
    exposure: Array | None,
    free: float,
) -> Choice:
    """The candidates that meet the aim for the least work.

    `across` [C, d] marks the axes across a singular site, where the error goes as size^`rates`.
    Work up to `free` is spent to spare a round.
    """
    d, p = space.dimension, space.degrees[:, None, None, None]
    counts, steps = _candidates(d, exposure is not None)
    # Axes below: cell, axis, pieces, degree.
    n, q = (
        np.arange(1.0, counts.max() + 1)[:, None],
        (p + steps).clip(2, SETTINGS.most_degree[d - 1]),
    )
    decay = regularity.decays.clip(*SETTINGS.decays)
    low = (space.degrees < 4)[:, None] & np.isfinite(regularity.decays)
    decay[low] = decay[low].clip(max=SETTINGS.smooth)  # so few coefficients say little
    decay[space.degrees < 3] = decay[space.degrees < 3].clip(SETTINGS.unknown_decay)
    # What corner functions leave is small and shows no pattern, and a split would only spread it,
    # until the degree is high enough to show that something else is amiss.
    enriched = (space.corner_of >= 0) & (
        (regularity.decay < SETTINGS.stuck) | (space.degrees < SLOTS)
    )
    decay[enriched] = SETTINGS.idle
    decay, rate = decay[..., None, None], rates[:, None, None, None]
    finer = np.tanh(np.arctanh(decay) / n)
    log = np.maximum(p, q) * np.log(finer) - p * np.log(decay)
    # A slow decay may well be a power law, on which degrees and even pieces gain less.
    even = abs(regularity.lean) < SETTINGS.lopsided
    finest = np.where(decay > SETTINGS.stuck, 1.0, np.maximum(q / p, 1))
    power = p * np.log(decay) * np.log(finest * np.where(even[..., None, None], n, n * n))
    log = np.where(decay > SETTINGS.smooth, np.maximum(log, power), log)
    left = np.exp(2 * (log - (p - q).clip(0) * np.log(finer.clip(max=SETTINGS.dropped))))
    layered = (SETTINGS.grading ** (n - 1) * (p / q) ** 2) ** rate
    layered = layered + (n > 1) * SETTINGS.ring[d == 3] ** (q - 1.0) * (p / 3) ** (2 * rate)
    left = np.where(across[..., None, None], layered, left)
    if exposure is not None:
        left *= np.where(q < p, exposure[:, None, None, None], 1)
    left *= (errors[:, None] * regularity.roughness)[..., None, None]
    left = left[:, np.arange(d), counts - 1].sum(2)  # cell, counts, degree

    layers = (counts * across[:, None]).max(2)
    cells = np.where(across[:, None], 1, counts).prod(2) * (3 * layers - 2).clip(1) ** (
        across.sum(1, keepdims=True) / 2
    )
    cells[enriched] **= 3
    cost = cells[..., None] * work(space, q[:, 0, 0])[:, None]
    cost[((counts > 1) & ~divisible[:, None]).any(2)] = np.inf
    left, cost = left.reshape(len(errors), -1), cost.reshape(len(errors), -1)

    rows, now = np.arange(len(errors)), work(space, space.degrees[:, None]).sum()
    aim = SETTINGS.aim
    low, high = np.log(now / errors.sum()) + np.array([-6.0, 30.0])
    for _ in range(12):
        best = (cost + math.exp(middle := (low + high) / 2) * left).argmin(1)
        error, spent = left[rows, best].sum(), cost[rows, best].sum()
        enough = error < aim and (spent > free or error < SETTINGS.spare * aim)
        if enough or (spent > SETTINGS.growth[d - 1] * now + free and error < errors.sum() / 2):
            high = middle
        else:
            low = middle
    which, step = np.divmod((cost + math.exp(high) * left).argmin(1), len(steps))
    return Choice(counts[which], q[rows, 0, 0, step])


@functools.cache
def _candidates(d: int, lower: bool) -> tuple[Indices, Indices]:
    """The pieces [K, d], and the changes of degree."""
    each = range(1, 1 + SETTINGS.most_pieces[d - 1])
    steps = np.arange(-SETTINGS.most_drop * lower, 1 + SETTINGS.most_raise[d - 1])
    return np.array(list(itertools.product(each, repeat=d))), steps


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
    shares = np.expm1(growth[..., None] * np.where(steps < 1, steps, np.nan)) / np.expm1(
        growth[..., None]
    )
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
