"""The connected parts of a union of trapezoids."""

import numpy as np

from .records import Array, Indices
from .trapezoids import Trapezoid


def connect(trapezoids: list[Trapezoid], tol: float) -> list[int]:
    """The island of each trapezoid, numbered from 0. Touching at a point does not connect."""
    island = list(range(len(trapezoids)))
    for i, a in enumerate(trapezoids):
        for j, b in enumerate(trapezoids):
            if a.right == b.left and island[i] != island[j]:
                x = a.right
                if min(a.top(x), b.top(x)) - max(a.bottom(x), b.bottom(x)) > 1e3 * tol:
                    island = [island[i] if k == island[j] else k for k in island]
    return np.unique(island, return_inverse=True)[1].tolist()


def nearest(trapezoids: list[Trapezoid], x: Array) -> Indices:
    """The trapezoid that holds each point, or comes closest to."""
    misses = []
    for left, right, bottom, top in trapezoids:
        s = x[:, 0].clip(left, right)
        misses.append(abs(x[:, 0] - s) + np.maximum(bottom(s) - x[:, 1], x[:, 1] - top(s)).clip(0))
    return np.argmin(misses, 0)
