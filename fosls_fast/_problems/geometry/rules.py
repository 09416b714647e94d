"""Gauss rules, how many points they need, and Sobol points."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np

from .records import Array, Indices

Rule = tuple[Array, Array]  # points, weights
Span = tuple[float, float]

FINE = 32  # an order at which areas and volumes are good to rounding
_FAR = 4.0  # a branch point this many lengths from an interval does not slow a Gauss rule


@lru_cache(maxsize=512)
def gauss(n: int) -> Rule:
    """The n-point Gauss-Legendre rule on [0, 1]. Cached: do not write to the result."""
    x, w = np.polynomial.legendre.leggauss(n)
    return (x + 1) / 2, w / 2


@lru_cache(maxsize=128)
def _unit_rule(counts: tuple[int, ...]) -> Rule:
    x, w = zip(*map(gauss, counts), strict=True)
    points = np.stack(np.meshgrid(*x, indexing="ij"), -1).reshape(-1, len(counts))
    return points, np.prod(np.meshgrid(*w, indexing="ij"), axis=0).ravel()


def tensor_rule(lo: Array, hi: Array, n: int) -> Rule:
    """The tensor Gauss rule on a box, or on a face: a box with lo = hi along one axis."""
    size = hi - lo
    lengths = size.tolist()
    x, w = _unit_rule(tuple(n if length else 1 for length in lengths))
    return lo + x * size, w * math.prod(filter(None, lengths))


def legendre(x: Array, degree: int) -> Array:
    """The Legendre polynomials [degree + 1, ...] at x, each with a mean square of 1 on [-1, 1]."""
    values = np.empty((degree + 1, *x.shape))
    values[0], before = 1.0, 0.0
    for n in range(1, degree + 1):
        step = n / math.sqrt(4 * n * n - 1)  # x P_(n-1) = step P_n + before P_(n-2)
        np.multiply(x, values[n - 1], out=values[n])
        values[n] -= before * values[max(n - 2, 0)]
        values[n] /= step
        before = step
    return values


@lru_cache(maxsize=256)
def exponents(dimension: int, degree: int) -> Indices:
    """The exponents [n, d] of the monomials up to a total degree, lowest first. Cached."""
    every = np.indices([degree + 1] * dimension).reshape(dimension, -1).T[::-1]
    total = every.sum(1)
    return every[np.argsort(total, kind="stable")[: (total <= degree).sum()]]


def ragged(counts: Indices) -> tuple[Indices, Indices]:
    """For groups with these numbers of items: each item's group, and its place within that."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (np.cumsum(counts) - counts)[group]


def join(rules: Iterable[Rule], dimension: int) -> Rule:
    """One rule for the union of several pieces, or of none."""
    x, w = zip((np.empty((0, dimension)), np.empty(0)), *rules, strict=True)
    return np.concatenate(x), np.concatenate(w)


def count(n: int, fraction: float) -> int:
    """The Gauss points that are as good on a fraction of an interval as n are on all of it.

    For a function analytic within half the interval's length of it, m points on the fraction f
    leave an error of exp(-2 m asinh(1/f)).
    """
    share = math.asinh(1) / math.asinh(1 / min(max(fraction, 1e-16), 1))
    return max(math.ceil(n * share - 1e-6), min(n, 2))


def surface_count(n: int, fraction: float, turn: float = 0.0) -> int:
    """The points along a curve that crosses a fraction of a cell and turns through an angle."""
    return max(count(n, fraction), math.ceil(n * (0.5 + 1.3 * turn / math.pi) + 2 * turn**0.5))


def circle_rule(n: int) -> Rule:
    """Equal steps on [0, 1]: round a whole circle they are as exact as n Gauss points on a line."""
    m = 2 * n + 2
    return (np.arange(m) + 0.5) / m, np.full(m, 1 / m)


def root_rule(a: float, b: float, m: int, n: int, spans: Iterable[Span]) -> Rule:
    """A rule on [a, b], as good as m Gauss points, for functions of √((x - p)(q - x)).

    Each (p, q) in `spans` encloses [a, b]: it is the shadow of a circle. Taking x = p + (q - p)
    sin²(θ/2), with the nearest p and q, makes the root analytic in θ. The map thins the points
    mid-way by up to π/2, and the root itself needs a share of the cell's order n however short
    the interval, so the count grows as the branch points come close.
    """
    length, left, right = b - a, _FAR, _FAR
    for p, q in spans:
        left, right = min(left, max(a - p, 0) / length), min(right, max(q - b, 0) / length)
    if left == right == _FAR:
        u, w = gauss(m)
        return a + length * u, length * w
    total = left + 1 + right
    start = 2 * math.asin(math.sqrt(left / total))
    turn = math.pi - 2 * math.asin(math.sqrt(right / total)) - start
    closeness = 1 - total / 2 * turn * min(math.sin(start), math.sin(start + turn))
    u, w = gauss(math.ceil(max(m * (1 + 0.45 * closeness), closeness * (0.6 * n + 2) + 1, 4)))
    angle = start + turn * u
    x = a + length * (total * np.sin(angle / 2) ** 2 - left)
    return x, length * total / 2 * turn * np.sin(angle) * w


def graded_rule(m: int, smallest: float) -> Rule:
    """A rule on [0, 1], as good as m Gauss points, for powers of the distance to either end.

    Panels shrink geometrically, and the last has its points squared, which is exact for r^(-1/2).
    They stop short where points would come within `smallest` of an end.
    """
    edges = [0.5, *(e for e in 0.5 * 0.15 ** np.arange(1, 7) if e > 1e4 * smallest)]
    panels = [
        tensor_rule(np.array([a]), np.array([b]), max(count(m, b - a), 10))
        for b, a in zip(edges, edges[1:], strict=False)
    ]
    u, w = gauss(max(count(m, 2 * edges[-1]), 10))
    x, w = join([(edges[-1] * u[:, None] ** 2, 2 * edges[-1] * u * w), *panels[::-1]], 1)
    return np.concatenate([x[:, 0], 1 - x[::-1, 0]]), np.concatenate([w, w[::-1]])


def sobol_blocks(n: int, dimension: int, seed: int) -> Iterator[Array]:
    """Successive blocks of n scrambled Sobol points, strictly inside the unit cube."""
    import torch

    engine = torch.quasirandom.SobolEngine(dimension, scramble=True, seed=int(seed))
    # Torch rounds the very first point to its default dtype. Skipping a whole power of two keeps
    # the balance of the points that follow. They are multiples of 2⁻³⁰, zero included.
    engine.fast_forward(1 << int(n).bit_length())
    while True:
        yield engine.draw(n, dtype=torch.float64).numpy() + 2.0**-31


def sobol(n: int, dimension: int, seed: int) -> Array:
    """n scrambled Sobol points, strictly inside the unit cube."""
    if not (n and dimension):
        return np.empty((n, dimension))
    return (
        _few_sobol(n, dimension, seed).copy()
        if n <= 512
        else next(sobol_blocks(n, dimension, seed))
    )


@lru_cache(maxsize=256)
def _few_sobol(n: int, dimension: int, seed: int) -> Array:
    """Scrambling costs more than a few points do."""
    return next(sobol_blocks(n, dimension, seed))


def pick(masses: Array, u: Array) -> tuple[Indices, Array]:
    """Choose among masses by numbers uniform in (0, 1); also what is left of each, as uniform."""
    edges = np.concatenate([[0], np.cumsum(masses)])
    edges /= edges[-1]
    k = np.searchsorted(edges, u, "right") - 1
    return k, np.clip((u - edges[k]) / (edges[k + 1] - edges[k]), 1e-9, 1 - 1e-9)


def groups(keys: Indices) -> Iterator[tuple[int, Indices]]:
    """Each distinct key, with the positions at which it stands."""
    order = np.argsort(keys, kind="stable")
    values, starts = np.unique(keys[order], return_index=True)
    return zip(values.tolist(), np.split(order, starts[1:]), strict=False)
