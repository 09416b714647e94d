"""The connected parts of a union of trapezoids."""

from collections import defaultdict

import numpy as np

from .records import Array, Indices
from .trapezoids import Trapezoid


def connect(trapezoids: list[Trapezoid], tol: float) -> list[int]:
    """The island of each trapezoid, numbered from 0. Touching at a point does not connect."""
    island, starting = np.arange(len(trapezoids)), defaultdict(list)
    for j, b in enumerate(trapezoids):
        starting[b.left].append((j, b))
    for i, a in enumerate(trapezoids):
        for j, b in starting[x := a.right]:
            if min(a.top(x), b.top(x)) - max(a.bottom(x), b.bottom(x)) > 1e3 * tol:
                island[island == island[j]] = island[i]
    return np.unique(island, return_inverse=True)[1].tolist()


def nearest(trapezoids: list[Trapezoid], x: Array) -> Indices:
    """The trapezoid that holds each point, or comes closest to."""
    misses = []
    for left, right, bottom, top in trapezoids:
        s = x[:, 0].clip(left, right)
        misses.append(abs(x[:, 0] - s) + np.maximum(bottom(s) - x[:, 1], x[:, 1] - top(s)).clip(0))
    return np.argmin(misses, 0)
