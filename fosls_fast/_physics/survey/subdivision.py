"""Cuts a unit cube into boxes on which a function holds no surprise.

A box is settled when the polynomial through the function at its Gauss points also matches it at
all the samples that fall inside. Otherwise it is cut: where the function jumps or kinks across an
axis if it does, and else in half. Each box hands its Gauss points to its halves as further
samples, so the search zooms in on whatever one sample has touched.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._problems.geometry.records import Array, Indices, Mask
from ..._problems.geometry.rules import chunks, exponents, gauss, legendre, tensor_rule
from .breaks import POINTS, strongest_break

Function = Callable[[Array], Array]  # points [N, m] to values [N], NaN where they do not count

ROUNDING = 3e-14  # of a function's values
SMALLEST = 1e-11  # side of a box
MOST_BOXES = 1 << 18  # in one generation
NODES, LEAST_ORDER = 1 << 15, 7  # where boxes are many, each gets fewer Gauss points
FEW = 256  # boxes in a generation; with more, breaks in those too small to matter are noise
PLAIN = 1e-2  # a misfit below this share of a box's variation is one that any quadrature sees
SPREAD = 6.0  # the height of a feature that fills 3% of its box, over its standard deviation
PARTIAL_DEGREE = (16, 10, 6)  # of the fit on a box that the domain does not fill


class Subdivision(NamedTuple):
    """Boxes lo, hi [K, m] that tile the cube, and the cuts [B] that lie on breaks."""

    lo: Array
    hi: Array
    breaks: Array
    jumps: Array  # 1 at a jump, and 0 at a kink


class _Samples(NamedTuple):
    box: Indices
    x: Array
    values: Array

    def where(self, mask: Mask) -> _Samples:
        return _Samples(self.box[mask], self.x[mask], self.values[mask])

    def joined(self, other: _Samples) -> _Samples:
        return _Samples._make(map(np.concatenate, zip(self, other, strict=True)))


def subdivide(
    function: Function,
    samples: Array,
    values: Array,
    accuracy: float,
    order: int,
    *,
    least: float = 0.0,
    visible: float = 0.0,
    covered: Callable[[Array, Array], Mask] | None = None,
    edges: Array | None = None,
    watch: Callable[[], None] = lambda: None,
) -> Subdivision:
    """Boxes on which polynomials with `order` points an axis miss `accuracy` of the variation.

    The misfit is a box's share of the L² norm, and the variation is the mean distance from the
    median, so that neither an offset nor a high and narrow peak hides anything.

    Args:
        least: a variation below which the function does not matter, as when it is all rounding.
        visible: the volume below which a feature that is spread over its box is left to the
            quadrature of a solver. If it is positive, cuts that only serve smooth data are undone.
        covered: says which boxes lo, hi need no cuts but at breaks, since a mesh will see to them.
        edges: on a line, the cuts to start from.
    """
    m = samples.shape[1]
    edges = np.array([0.0, 1.0]) if edges is None else edges
    lo, hi = (np.repeat(ends[:, None], m, 1) for ends in (edges[:-1], edges[1:]))
    known = _Samples(np.searchsorted(edges[1:-1], samples[:, 0]), samples, values)
    known = known.where(~np.isnan(known.values))
    level = float(np.median(known.values)) if len(known.values) else 0.0
    size, settled = float(abs(known.values - level).sum() / max(len(known.values), 1)), 0.0
    generations, breaks, jumps = [], [np.empty(0)], [np.empty(0)]
    while len(lo):
        watch()
        order = min(order, max(int((NODES / len(lo)) ** (1 / m)), LEAST_ORDER))
        nodes = tensor_rule(np.zeros(m), np.ones(m), order)[0]
        if len(lo) > MOST_BOXES:
            raise OverflowError(f"it needs over {MOST_BOXES:,} pieces")
        x = lo[:, None] + nodes * (hi - lo)[:, None]
        values = function(x.reshape(-1, m)).reshape(len(lo), -1)
        misfit, tails = _misfit(known, lo, hi, nodes, values, order)
        fresh = _Samples(np.arange(len(lo)).repeat(len(nodes)), x.reshape(-1, m), values.ravel())
        fresh = fresh.where(~np.isnan(fresh.values))
        both = known.joined(fresh)

        volume, mean = (hi - lo).prod(1), functools.partial(_mean, count=len(lo))
        worst = _argmax(known.box, misfit, len(lo))
        largest = np.append(misfit, 0.0)[worst]
        rms = np.maximum(mean(known.box, misfit**2) ** 0.5, 0.1 * tails.max(1))
        centre = mean(both.box, both.values)
        variation = mean(both.box, (both.values - centre[both.box]) ** 2) ** 0.5
        amounts = volume * mean(both.box, abs(both.values - level))
        size = max(size, least, settled + amounts.sum())
        rough = (volume**0.5 * rms > accuracy * size) & ((hi - lo).max(1) > SMALLEST)
        rough &= rms > ROUNDING * (abs(centre) + variation)

        peak = np.maximum(largest, rms)
        spot = np.vstack([known.x, np.zeros(m)])[worst]
        spot = np.where(worst[:, None] < 0, (lo + hi) / 2, spot)
        axis, cut, jump = _choose_cuts(function, *(a[rough] for a in (lo, hi, spot, tails, peak)))
        sharp = np.zeros(len(lo), bool)
        sharp[rough] = ~np.isnan(jump)
        split = rough & ((volume > visible) | (largest > SPREAD * variation) | (sharp & (m == 1)))
        split |= sharp & (volume > visible / 4 * (len(lo) > FEW))
        axis, cut, jump = axis[split[rough]], cut[split[rough]], jump[split[rough]]
        breaks.append(cut[~np.isnan(jump)])
        jumps.append(jump[~np.isnan(jump)])
        plain = (rms < PLAIN * variation) & (largest < 3 * SPREAD * rms)
        plain = (plain if covered is None else plain | covered(lo, hi)) & ~sharp
        generations.append((lo, hi, split, rough & ~(plain & (visible > 0))))
        settled += amounts[~split].sum()

        rows = np.arange(len(axis))
        lo, hi = lo[split].repeat(2, 0), hi[split].repeat(2, 0)
        hi[2 * rows, axis] = lo[2 * rows + 1, axis] = cut
        known = both.where(split[both.box])
        parent = (np.cumsum(split) - 1)[known.box]
        beyond = known.x[np.arange(len(parent)), axis[parent]] - cut[parent]
        known = known._replace(box=2 * parent + (beyond > 0)).where(abs(beyond) > SMALLEST / 100)
    return Subdivision(*_leaves(generations), np.concatenate(breaks), np.concatenate(jumps))


def _leaves(generations: list[tuple[Array, Array, Mask, Mask]]) -> tuple[Array, Array]:
    """The boxes that are left when only cuts that lead to a feature are kept."""
    kept, below = [], np.zeros(0, bool)
    for _, _, split, feature in reversed(generations):
        feature = feature.copy()
        feature[split] |= below.reshape(-1, 2).any(1)
        kept.append(feature & split)
        below = feature
    leaves, reached = [], np.ones(len(below), bool)
    for (lo, hi, split, _), cut in zip(generations, reversed(kept), strict=True):
        leaves.append(np.stack([lo, hi])[:, reached & ~cut])
        reached = (reached & cut)[split].repeat(2)
    lo, hi = np.concatenate(leaves, 1)
    return lo, hi


def _misfit(
    known: _Samples, lo: Array, hi: Array, nodes: Array, values: Array, order: int
) -> tuple[Array, Array]:
    """What each box's polynomial misses at the samples [N], and its last coefficients [K, m]."""
    m, unit = lo.shape[1], 2 * (known.x - lo[known.box]) / (hi - lo)[known.box] - 1
    points, weights = gauss(order)
    whole = np.asarray(~np.isnan(values).any(1))
    base = np.where(whole, values[:, 0], 0.0)  # so that a constant leaves no rounding
    coefficients = np.where(whole[:, None], values - base[:, None], 0.0).reshape(-1, *[order] * m)
    for _ in range(m):
        coefficients = np.tensordot(
            coefficients, legendre(2 * points - 1, order - 1) * weights, (1, 1)
        )
    last = [np.moveaxis(abs(coefficients), 1 + k, 1)[:, -2:] for k in range(m)]
    tails = np.stack([part.reshape(len(lo), -1).max(1) for part in last], 1)

    misfit, chosen = np.zeros(len(unit)), np.flatnonzero(whole[known.box])
    size = int(np.clip(len(chosen) // len(lo), 4, 512))
    owners, index, real = chunks(known.box[chosen], size)
    for rows in np.array_split(np.arange(len(owners)), 1 + index.size // 8192):
        at, own = chosen[index[rows]], owners[rows]
        tables = [legendre(unit[at, k], order - 1).swapaxes(0, 1) for k in range(m)]
        fitted = coefficients[own].reshape(len(own), order ** (m - 1), order) @ tables[-1]
        for k in range(m - 2, -1, -1):
            fitted = (fitted.reshape(len(own), order**k, order, size) * tables[k][:, None]).sum(2)
        missed = known.values[at] - base[own, None] - fitted[:, 0]
        misfit[at[real[rows]]] = abs(missed)[real[rows]]

    ordered = np.argsort(known.box, kind="stable") if not whole.all() else known.box
    for k in np.flatnonzero(~whole).tolist():
        at = ordered[slice(*np.searchsorted(known.box, [k, k + 1], sorter=ordered))]
        inside = ~np.isnan(values[k])
        x, f = (
            np.vstack([unit[at], 2 * nodes[inside] - 1]),
            np.r_[known.values[at], values[k, inside]],
        )
        misfit[at] = _least_squares_misfit(x, f)[: len(at)] if len(at) else 0.0
    return misfit, tails


def _least_squares_misfit(x: Array, f: Array) -> Array:
    """What a polynomial with at most a quarter as many terms as points misses of f."""
    m = x.shape[1]
    x = 2 * (x - x.min(0)) / np.ptp(x, axis=0).clip(1e-300) - 1
    powers = exponents(m, PARTIAL_DEGREE[m - 1])[: max(len(x) // 4, 1)]
    basis = np.prod([legendre(x[:, k], powers.max())[powers[:, k]] for k in range(m)], 0).T
    some = np.arange(0, len(x), 1 + len(x) // (8 * len(powers)))
    return abs(f - f[0] - basis @ np.linalg.lstsq(basis[some], f[some] - f[0], rcond=1e-13)[0])


def _choose_cuts(
    function: Function, lo: Array, hi: Array, spot: Array, tails: Array, peak: Array
) -> tuple[Indices, Array, Array]:
    """Each box's axis and cut, and whether that lies on a jump (1), a kink (0) or neither (NaN).

    A feature of height `peak` shows at `spot`. Cutting across its thinnest direction first keeps
    it whole, so that no part of it is lost for want of a sample.
    """
    count, m = lo.shape
    if not count:
        return np.empty(0, np.intp), np.empty(0), np.empty(0)
    rows, width = np.arange(count), hi - lo
    box, axes = rows.repeat(m), np.tile(np.arange(m), count)
    margin = (1e-9 * width).clip(SMALLEST / 100).ravel()
    start, stop, through = lo.ravel() + margin, hi.ravel() - margin, spot[box]

    def lines(points: Array, directions: Indices, which: Indices, grid: Array) -> Array:
        along = (directions[which, None] == np.arange(m))[:, None]
        x = np.where(along, grid[..., None], points[which, None])
        return function(x.reshape(-1, m)).reshape(grid.shape)

    middle = spot.ravel().clip(start, stop)
    grid = np.column_stack([middle, np.linspace(start, stop, POINTS, axis=1)])
    values = lines(through, axes, np.arange(len(box)), grid)
    extent = (abs(values - values[:, :1]) < peak[box, None] / 2).mean(1).reshape(count, m)
    thin = extent.min(1, keepdims=True, initial=1) < 0.25
    # A small misfit on a slope is narrow too, but the coefficients know of it.
    spans = np.nan_to_num(abs(values - values[:, :1])).reshape(count, -1).max(1)
    thin &= (peak > np.minimum(0.3 * spans, 30 * tails.max(1)))[:, None]
    seen = tails.max(1, keepdims=True, initial=0) > 1e-3 * peak[:, None]
    merit = np.where(thin, width**0.1 / (extent + 1 / POINTS), width * np.where(seen, tails, 1))
    axis = (merit * (width > SMALLEST)).argmax(1)
    cut, jump = (lo + hi)[rows, axis] / 2, np.full(count, np.nan)

    # A break is sought on each side of the spot. It is a plane if a line beside finds it too.
    line = np.tile(np.arange(len(box)), 2)
    search = functools.partial(lines, through[line], axes[line])
    at, size = strongest_break(search, np.r_[start, middle], np.r_[middle, stop])
    found = np.flatnonzero((at > (start + 3 * margin)[line]) & (at < (stop - 3 * margin)[line]))
    line, at, size = line[found], at[found], size[found]
    if m > 1:
        beside = spot + 1e-4 * width * np.where(spot < (lo + hi) / 2, 1, -1)
        search = functools.partial(lines, beside[box[line]], axes[line])
        reach = np.minimum(1e-3 * width.ravel()[line], abs(at - middle[line]) + 1e3 * margin[line])
        ends = (at - 0.9 * reach).clip(start[line]), (at + reach).clip(max=stop[line])
        plane = abs(strongest_break(search, *ends)[0] - at) < 2 * margin[line]
        line, at, size = line[plane], at[plane], size[plane]
    order = np.argsort(-extent.ravel()[line], kind="stable")  # the thinnest is set last
    line, at, size = line[order], at[order], size[order]
    axis[box[line]], cut[box[line]], jump[box[line]] = axes[line], at, size
    return axis, cut, jump


def _mean(box: Indices, values: Array, count: int) -> Array:
    return np.bincount(box, values, count) / np.bincount(box, minlength=count).clip(1)


def _argmax(box: Indices, values: Array, count: int) -> Indices:
    """The index of each box's largest value; -1 if it has none."""
    largest, index = np.zeros(count), np.full(count, -1)
    np.maximum.at(largest, box, values)
    best = np.flatnonzero(values == largest[box])
    index[box[best]] = best
    return index
