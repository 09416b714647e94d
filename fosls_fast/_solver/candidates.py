"""The choice between higher degrees and smaller cells.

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
from .settings import SETTINGS

SAMPLE = 1024  # cells that stand for all while λ is sought, besides as many of the worst


class Cells(NamedTuple):
    """What is known of each cell. Arrays are [C], or [C, d] for each axis."""

    degrees: Indices
    errors: Array  # by axis
    decays: Array
    even: Mask  # whether the trouble lies at neither end
    across: Mask  # whether the axis runs across a singular site, where the error goes as size^rate
    rates: Array
    divisible: Mask
    plain: Mask  # see `work`
    whole: Mask  # whether a split is to be avoided
    exposure: Array  # see `indicators.exposure`; infinite where no degree may be dropped

    def some(self, rows: Indices) -> Cells:
        return Cells._make(part[rows] for part in self)


def work(plain: Mask, degrees: Indices, d: int) -> Array:
    """What each cell would cost at each of its degrees [C, m], in units of about a microsecond.

    For n unknowns that is n^1.5 where the factorisation counts most, and n² in space, where the
    matrix is iterated on. Cells that are no `plain` boxes also cost geometry, and n³ for a QR
    and products on their many points.
    """
    n = np.array([math.comb(p + d, d) for p in range(degrees.max() + 1)])
    each = (n**2 / 6 if d == 3 else n**1.5)[degrees]
    general = 4 * each + (n**3 / 150)[degrees] + (10_000 if d == 3 else 1000)
    return np.where(plain[:, None], each + 20, general)


def choose(cells: Cells, free: float) -> tuple[Indices, Indices]:
    """The pieces [C, d] and degrees that bring the sum of the errors below 1 for the least work.

    Across a singular site, pieces are one more than the new layers. Work up to `free` is spent to
    spare a round.
    """
    (count, d), total = cells.errors.shape, cells.errors.sum()
    order, step = np.argsort(-cells.errors.sum(1)), 1 + max(count - SAMPLE, 0) // SAMPLE
    rows = np.concatenate([order[:SAMPLE], order[SAMPLE + step // 2 :: step]])
    weights, at = np.where(np.arange(len(rows)) < SAMPLE, 1, step), np.arange(len(rows))
    left, cost = _predict(cells.some(rows))
    now = work(cells.plain, cells.degrees[:, None], d).sum()
    low, high = np.log(now / total) + np.array([-6.0, 30.0])
    for _ in range(12):
        best = (cost + math.exp(middle := (low + high) / 2) * left).argmin(1)
        error, spent = left[at, best] @ weights, cost[at, best] @ weights
        enough = error < SETTINGS.aim * (1 if spent > free else SETTINGS.spare)
        far = spent > SETTINGS.growth[d - 1] * now + free and error < total / 2
        low, high = (low, middle) if enough or far else (middle, high)
    # A cell stays as it is if it can drop no degree, and the least step costs more than its error.
    costs = work(cells.plain, cells.degrees[:, None] + np.arange(2), d)
    live = math.exp(high) * cells.errors.sum(1) > np.minimum(costs[:, 0], costs[:, 1] - costs[:, 0])
    live = np.flatnonzero(live | (np.isfinite(cells.exposure) & (cells.degrees > 2)))
    best = np.full(count, SETTINGS.most_drop)
    for some in [rows] if step == 1 else np.split(live, range(SAMPLE, len(live), SAMPLE)):
        left, cost = (left, cost) if step == 1 else _predict(cells.some(some))
        best[some] = (cost + math.exp(high) * left).argmin(1)
    pieces, changes = _candidates(d)
    which, change = np.divmod(best, len(changes))
    return pieces[which], _within(cells.degrees + changes[change], d)


def _predict(cells: Cells) -> tuple[Array, Array]:
    """The error that each candidate would leave in each cell, and its work, [C, candidates]."""
    count, d = cells.errors.shape
    pieces, changes = _candidates(d)
    degrees = _within(cells.degrees[:, None] + changes, d)
    left = _shares_left(cells, np.arange(1.0, pieces.max() + 1)[:, None], degrees[:, None, None])
    left = (left * cells.errors[..., None, None])[:, np.arange(d), pieces - 1].sum(2)
    dropped = degrees < cells.degrees[:, None]
    left *= np.where(dropped, cells.exposure[:, None].clip(max=1e100), 1)[:, None]

    across = cells.across[:, None]
    rings = (3 * (pieces * across).max(2) - 2).clip(1) ** (across.sum(2) / 2)
    many = (np.where(across, 1, pieces).prod(2) * rings) ** np.where(cells.whole, 3, 1)[:, None]
    many[((pieces > 1) & ~cells.divisible[:, None]).any(2)] = np.inf
    each = np.where(
        dropped & np.isinf(cells.exposure)[:, None], np.inf, work(cells.plain, degrees, d)
    )
    shape = count, len(pieces) * len(changes)
    return left.reshape(shape), (many[..., None] * each[:, None]).reshape(shape)


def _shares_left(cells: Cells, n: Array, q: Indices) -> Array:
    """Of each axis's error, by n pieces of degree q: [C, d, pieces, degrees]."""
    p, rate = (part[:, None, None, None] for part in (cells.degrees, cells.rates))
    decay, even, across = (
        part[..., None, None] for part in (cells.decays, cells.even, cells.across)
    )
    finer = np.tanh(np.arctanh(decay) / n)
    log = np.maximum(p, q) * np.log(finer) - p * np.log(decay)
    # A slow decay may well be a power law, on which degrees and even pieces gain less.
    closer = np.where(decay > SETTINGS.stuck, 1.0, np.maximum(q / p, 1)) * np.where(even, n, n * n)
    log = np.where(
        decay > SETTINGS.smooth, np.maximum(log, p * np.log(decay) * np.log(closer)), log
    )
    log -= (p - q).clip(0) * np.log(finer.clip(max=SETTINGS.dropped))
    # At a singular site the error goes with size/p², and new layers add their own.
    layered = (SETTINGS.grading ** (n - 1) * (p / q) ** 2) ** rate
    layered += (n > 1) * SETTINGS.ring[decay.shape[1] == 3] ** (q - 1.0) * (p / 3) ** (2 * rate)
    return np.where(across, layered, np.exp(2 * log))


def _within(degrees: Indices, d: int) -> Indices:
    return degrees.clip(2, SETTINGS.most_degree[d - 1])


@functools.cache
def _candidates(d: int) -> tuple[Indices, Indices]:
    """The pieces [K, d], and the changes of degree."""
    each = range(1, 1 + SETTINGS.most_pieces[d - 1])
    changes = np.arange(-SETTINGS.most_drop, 1 + SETTINGS.most_raise[d - 1])
    return np.array(list(itertools.product(each, repeat=d))), changes
