"""Gauss rules and Sobol points."""

from functools import lru_cache

import numpy as np

from .records import Array


@lru_cache(maxsize=512)
def gauss(n: int) -> tuple[Array, Array]:
    """The n-point Gauss-Legendre rule on [0, 1]. Cached: do not write to the result."""
    x, w = np.polynomial.legendre.leggauss(n)
    return (x + 1) / 2, w / 2


@lru_cache(maxsize=256)
def _unit_rule(counts: tuple[int, ...]) -> tuple[Array, Array]:
    x, w = zip(*map(gauss, counts), strict=True)
    points = np.stack(np.meshgrid(*x, indexing="ij"), -1).reshape(-1, len(counts))
    return points, np.prod(np.meshgrid(*w, indexing="ij"), axis=0).ravel()


def tensor_rule(
    lo: Array, hi: Array, counts: tuple[int, ...], flat: int = -1
) -> tuple[Array, Array]:
    """The tensor Gauss rule on a box, or on a face that has no extent along the axis `flat`."""
    size = hi - lo
    x, w = _unit_rule(tuple(1 if k == flat else n for k, n in enumerate(counts)))
    measure = np.prod([length for k, length in enumerate(size.tolist()) if k != flat])
    return lo + x * size, w * measure


def sobol(n: int, dimension: int, seed: int) -> Array:
    """The first n points of a scrambled Sobol sequence, strictly inside the unit cube."""
    import torch

    if n == 0 or dimension == 0:
        return np.zeros((n, dimension))
    engine = torch.quasirandom.SobolEngine(dimension, scramble=True, seed=seed)
    # Points are multiples of 2⁻³⁰, and the first is rounded to the default dtype: skip it.
    return engine.fast_forward(1).draw(n, dtype=torch.float64).numpy() + 2.0**-31
