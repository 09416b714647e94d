"""Cuts a unit cube into boxes on which a function holds no surprise.

A box is settled when the polynomial through the function at its Gauss points also matches it at
all the samples that fall inside. Otherwise it is cut: where the function jumps or kinks across an
axis if it does, and else in half. Each box hands its Gauss points to its halves as further
samples, so the search zooms in on whatever one sample has touched.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._linalg import triangle
from ..._problems.geometry.records import Array, Indices, Mask
from ..._problems.geometry.rules import exponents, gauss, ragged, tensor_rule
from .breaks import POINTS, strongest_break

Function = Callable[[Array], Array]  # points [N, m] to values [N], NaN where they do not count

ROUNDING = 3e-14  # of a function's values
SMALLEST = 1e-11  # side of a box
MOST_BOXES = 1 << 18  # in one generation
NODES, LEAST_ORDER = 1 << 15, 7  # where boxes are many, each gets fewer Gauss points
FEW = 256  # boxes in a generation; with more, breaks in those too small to matter are noise
PLAIN = 1e-2  # a misfit below this share of a box's variation is one that any quadrature sees
SMOOTH = 5e-3  # of the coefficients at half the degree; a kink in the third derivative leaves more
BLOCK = 1 << 16  # numbers worked on at once
SPREAD = 6.0  # the height of a feature that fills 3% of its box, over its standard deviation
PARTIAL_DEGREE = (16, 10, 6)  # of the fit on a box that the domain does not fill


class Subdivision(NamedTuple):
    """Boxes lo, hi [K, m] that tile the cube, and the cuts [B] that lie on breaks."""

    lo: Array
    hi: Array
    breaks: Array
    jumps: Array  # 1 at a jump, and 0 at a kink


class _Samples(NamedTuple):
    """Points x [m, N] and their values, in the order of their boxes, which hold `counts` [K]."""

    x: Array
    values: Array
    counts: Indices

    @classmethod
    def of(cls, box: Indices, x: Array, values: Array, count: int) -> _Samples:
        """Those that have a value, and lie in one of `count` boxes."""
        box = np.where(np.isnan(values), count, box)
        counts = np.bincount(box, minlength=count + 1)[:count]
        if counts[0] < len(box):
            order = np.argsort(box.astype(np.min_scalar_type(count)), kind="stable")[: counts.sum()]
            x, values = x.take(order, 1), values[order]
        return cls(x, values, counts)

    def each(self, per_box: np.ndarray) -> np.ndarray:
        return per_box.repeat(self.counts, -1)

    def reduce(self, how: np.ufunc, values: Array) -> Array:
        """Over each box; 0 for one that is empty."""
        starts = self.counts.cumsum() - self.counts
        return np.where(self.counts, how.reduceat(np.append(values, 0), starts), 0)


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
    box = np.searchsorted(edges[1:-1], samples[:, 0])
    known = _Samples.of(box, np.ascontiguousarray(samples.T), values, len(lo))
    level = float(np.median(known.values[:: 1 + len(box) // 1025])) if len(known.values) else 0.0
    size, settled = float(abs(known.values - level).sum() / max(len(known.values), 1)), 0.0
    generations, breaks, jumps = [], [np.empty(0)], [np.empty(0)]
    while True:
        watch()
        order = min(order, max(int((NODES / len(lo)) ** (1 / m)), LEAST_ORDER))
        nodes = tensor_rule(np.zeros(m), np.ones(m), order)[0]
        if len(lo) > MOST_BOXES:
            raise OverflowError(f"it needs over {MOST_BOXES:,} pieces")
        x = (lo[:, None] + nodes * (hi - lo)[:, None]).reshape(-1, m)
        values = function(x).reshape(len(lo), -1)
        misfit, tails, halfway = _misfit(known, lo, hi, nodes, values, order)
        mean, volume = functools.partial(_mean, known, values), (hi - lo).prod(1)
        largest = known.reduce(np.maximum, misfit)
        rms = (known.reduce(np.add, misfit**2) / known.counts.clip(1)) ** 0.5
        rms = np.maximum(rms, 0.1 * tails.max(1))
        amounts = volume * mean(abs(known.values - level), abs(values - level))
        size = max(size, least, settled + amounts.sum())
        rough = (volume**0.5 * rms > accuracy * size) & ((hi - lo).max(1) > SMALLEST)
        if not rough.any():
            generations.append((lo, hi, rough, rough))
            break
        centre = mean(known.values, values)
        about = known.values - known.each(centre), values - centre[:, None]
        variation = mean(about[0] ** 2, about[1] ** 2) ** 0.5
        rough &= rms > ROUNDING * (abs(centre) + variation)

        box, spot = known.each(np.arange(len(lo))), (lo + hi) / 2
        worst = np.flatnonzero(misfit == known.each(largest))
        spot[box[worst]] = known.x[:, worst].T
        # Where the coefficients fall fast and account for the misfit, there is no break to seek.
        sought = rough & (np.maximum(tails.max(1), largest / SPREAD) > SMOOTH * halfway)
        axis, jump = ((hi - lo) * tails).argmax(1), np.full(len(lo), np.nan)
        cut, asked = (
            (lo + hi)[np.arange(len(lo)), axis] / 2,
            (lo, hi, spot, tails, np.maximum(largest, rms)),
        )
        if sought.any():
            axis[sought], cut[sought], jump[sought] = _choose_cuts(
                function, *(a[sought] for a in asked)
            )
        sharp = ~np.isnan(jump)
        split = rough & ((volume > visible) | (largest > SPREAD * variation) | (sharp & (m == 1)))
        split |= sharp & (volume > visible / 4 * (len(lo) > FEW))
        breaks.append(cut[sharp & split])
        jumps.append(jump[sharp & split])
        plain = (rms < PLAIN * variation) & (largest < 3 * SPREAD * rms)
        plain = (plain if covered is None else plain | covered(lo, hi)) & ~sharp
        generations.append((lo, hi, split, rough & ~(plain & (visible > 0))))
        settled += amounts[~split].sum()
        if not split.any():
            break

        box = np.concatenate([box, np.arange(len(lo)).repeat(len(nodes))])
        x, values = np.hstack([known.x, x.T]), np.concatenate([known.values, values.ravel()])
        beyond = x.ravel()[axis[box] * len(box) + np.arange(len(box))] - cut[box]
        child, count = 2 * (np.cumsum(split) - 1)[box] + (beyond > 0), 2 * split.sum()
        kept = split[box] & (abs(beyond) > SMALLEST / 100)
        known, rows = (
            _Samples.of(np.where(kept, child, count), x, values, count),
            np.arange(count // 2),
        )
        lo, hi = lo[split].repeat(2, 0), hi[split].repeat(2, 0)
        hi[2 * rows, axis[split]] = lo[2 * rows + 1, axis[split]] = cut[split]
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
) -> tuple[Array, Array, Array]:
    """What each box's polynomial misses at the samples [N], and the sizes of its coefficients.

    Those are the last along each axis [K, m], and the largest of half the degree or more [K].
    """
    (count, m), whole = lo.shape, np.asarray(~np.isnan(values).any(1))
    unit = (known.x - known.each((lo + hi).T / 2)) * known.each(2 / (hi - lo).T)
    base = np.where(whole, values[:, 0], 0.0)  # so that a constant leaves no rounding
    c = np.where(whole[:, None], values - base[:, None], 0.0).reshape(-1, *[order] * m)
    for _ in range(m):
        c = np.tensordot(c, _analysis(order), (1, 1))
    spectra = [np.moveaxis(abs(c), 1 + k, 1).reshape(count, order, -1).max(2) for k in range(m)]
    floor = ROUNDING / 30 * (abs(base) + spectra[0].max(1))[:, None]
    terms = [1 + np.flatnonzero((own > floor).any(0)).max(initial=0) for own in spectra]
    c = c[:, *map(slice, terms)]

    # Rows of samples that each lie in one box, so that all boxes are treated at once.
    size, stops = int(np.clip(len(known.values) // count, 4, 512)), known.counts.cumsum()
    owners, place = ragged(-(-known.counts // size) * whole)
    index = ((stops - known.counts)[owners] + place * size)[:, None] + np.arange(size)
    index, misfit = np.minimum(index, stops[owners, None] - 1), np.zeros(len(known.values))
    step = 1 + BLOCK // (size * max(*terms, math.prod(terms[:-1])))
    for start in range(0, len(owners), step):
        at, own = index[start : start + step], owners[start : start + step]
        fitted = _series(c[own], _chebyshev(unit.take(at, 1), max(terms)))
        misfit[at] = abs(known.values[at] - base[own, None] - fitted)

    for k in np.flatnonzero(~whole & (known.counts > 0)).tolist():
        some, inside = slice(stops[k] - known.counts[k], stops[k]), ~np.isnan(values[k])
        x = np.hstack([unit[:, some], 2 * nodes[inside].T - 1])
        f = np.concatenate([known.values[some], values[k, inside]])
        misfit[some] = _least_squares_misfit(x, f)[: known.counts[k]]
    # Chebyshev's polynomials have a mean square of about a half.
    tails = np.stack([own[:, -2:].max(1) for own in spectra], 1) * 0.5 ** (m / 2)
    return misfit, tails, np.max([own[:, order // 2 - 1 :].max(1) for own in spectra], 0)


@functools.cache
def _analysis(order: int) -> Array:
    """From values at Gauss points to Chebyshev coefficients."""
    return np.linalg.inv(_chebyshev(2 * gauss(order)[0] - 1, order).T).astype(float)


def _chebyshev(x: Array, count: int) -> Array:
    """The first polynomials [count, ...], whose recurrence is the cheapest."""
    values, twice = np.empty((max(count, 2), *x.shape)), 2 * x
    values[0], values[1] = 1.0, x
    for n in range(2, count):
        np.multiply(twice, values[n - 1], out=values[n])
        values[n] -= values[n - 2]
    return values[:count]


def _least_squares_misfit(x: Array, f: Array) -> Array:
    """What a polynomial with at most a quarter as many terms as points misses of f at x [m, N]."""
    m, f = len(x), f - f[0]
    x = 2 * (x - x.min(1, keepdims=True)) / np.ptp(x, axis=1, keepdims=True).clip(1e-300) - 1
    powers = exponents(m, PARTIAL_DEGREE[m - 1])[: max(len(f) // 4, 1)]
    tables, some = (
        _chebyshev(x, powers.max() + 1),
        slice(None, None, 1 + len(f) // (8 * len(powers))),
    )
    rows = np.vstack([tables[..., some][powers, np.arange(m)].prod(1), f[some]])
    r = triangle(np.vstack([rows.T, 1e-12 * np.eye(len(powers), len(rows))]))
    c = np.zeros((1, *[len(tables)] * m))
    c[0, *powers.T] = np.linalg.solve(r[:-1, :-1], r[:-1, -1])
    return abs(f - _series(c, tables[:, :, None])[0])


def _series(c: Array, tables: Array) -> Array:
    """Sums [K, N] of coefficients [K, ...] times polynomials [n, m, K, N] along each axis."""
    count, *terms = c.shape
    sums = c.reshape(count, -1, terms[-1]) @ tables[: terms[-1], -1].swapaxes(0, 1)
    for k in range(len(terms) - 2, -1, -1):
        sums = sums.reshape(count, -1, terms[k], sums.shape[2])
        sums = np.einsum("kans,nks->kas", sums, tables[: terms[k], k])
    return sums[:, 0]


def _choose_cuts(
    function: Function, lo: Array, hi: Array, spot: Array, tails: Array, peak: Array
) -> tuple[Indices, Array, Array]:
    """Each box's axis and cut, and whether that lies on a jump (1), a kink (0) or neither (NaN).

    A feature of height `peak` shows at `spot`. Cutting across its thinnest direction first keeps
    it whole, so that no part of it is lost for want of a sample.
    """
    count, m = lo.shape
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


def _mean(known: _Samples, values: Array, at_samples: Array, at_nodes: Array) -> Array:
    """Over each box, of a quantity at its samples and at those of its nodes that have `values`."""
    valid = ~np.isnan(values)
    sums = known.reduce(np.add, at_samples) + at_nodes.sum(1, where=valid)
    return sums / (known.counts + valid.sum(1)).clip(1)
