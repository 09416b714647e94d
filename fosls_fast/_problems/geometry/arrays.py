"""Reading users' arrays, and comparing coordinates up to rounding."""

import math
import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .records import Array, Indices

# Where along an interval to ask what it holds. The middle would do, but that is where symmetric
# arrangements put their points of tangency, and any algebraic number comes up in some chord.
GENERIC = 1 / math.log(10)


def as_array(value: Any, name: str, decimal: bool = False) -> Array:
    """Numbers, lists, arrays or tensors as float64; masked entries become NaN.

    With `decimal`, float32 is read as it prints, so that its 0.1 meets everyone else's 0.1.
    """
    try:
        array = np.asanyarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if array.dtype.kind not in "fiubO" or value is None:
            raise TypeError
        if decimal and array.dtype == np.float32:
            array = array.astype(str)
        return np.asarray(np.ma.filled(array.astype(float, copy=False), np.nan))
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be real numbers in a regular array, got {reprlib.repr(value)}"
        ) from None


def as_points(x: Any, dimension: int, name: str = "x") -> Array:
    """Points as an array [N, dimension]. One point, or a flat list in 1-D, will do."""
    points = as_array(x, name)
    if points.ndim < 2 and (dimension == 1 or points.size in (0, dimension)):
        points = points.reshape(-1, dimension)
    if points.ndim != 2 or points.shape[1] != dimension:
        raise ValueError(f"{name} must have shape [N, {dimension}], got {list(points.shape)}")
    return points


def resolution(size: float, magnitude: float) -> float:
    """The distance below which coordinates of this magnitude, in a body of this size, are one."""
    return float(1e-13 * size + 8 * np.finfo(float).eps * magnitude)


def float32_slack(lo: Array, hi: Array, most: float) -> Array:
    """What float32 arithmetic does to each coordinate of a box, up to a share of its extent."""
    return np.minimum(3e-7 * np.maximum(abs(lo), abs(hi)), most * (hi - lo))


def distinct(values: ArrayLike, tol: float) -> Array:
    """The sorted values, without those that follow another within tol."""
    ordered = np.sort(np.asarray(values, dtype=float))
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] - ordered[:-1] > tol]])


def subdivide(a: float, b: float, cuts: ArrayLike, tol: float) -> Array:
    """a, the distinct cuts that lie between a and b by more than tol, and b."""
    inner = np.asarray(cuts, dtype=float)
    return np.concatenate([[a], distinct(inner[(inner > a + tol) & (inner < b - tol)], tol), [b]])


def probes(breaks: Array) -> Array:
    """A generic point in each interval between breaks."""
    return breaks[:-1] + GENERIC * (breaks[1:] - breaks[:-1])


def lattice(lo: Array, hi: Array, n: int) -> Array:
    """n evenly spread points, in generic position, in each box: [..., d] -> [..., n, d]."""
    unit = np.arange(1, n + 1)[:, None] * np.sqrt([2, 3, 7])[: lo.shape[-1]] % 1
    return np.asarray(lo[..., None, :] + unit * (hi - lo)[..., None, :])


def cluster(rows: Array, tol: float) -> tuple[Indices, Indices]:
    """Groups of rows that agree within tol: the first row of each, and the group of each row."""
    ranks = [np.searchsorted(distinct(column, tol), column, "right") for column in rows.T]
    _, first, group = np.unique(np.array(ranks).T, axis=0, return_index=True, return_inverse=True)
    return first, group.ravel()


def points_in_boxes(x: Array, lo: Array, hi: Array) -> Iterator[tuple[int, Indices]]:
    """For each closed box lo[k], hi[k] that holds some of the points x: k, and their indices."""
    if not len(x):
        return
    columns = np.ascontiguousarray(x.T)
    least, most = np.fmin.reduce(columns, 1), np.fmax.reduce(columns, 1)
    near = np.flatnonzero(((lo <= most) & (hi >= least)).all(1))
    order = np.arange(len(x))
    starts, stops = [0] * len(near), [len(x)] * len(near)
    if len(near) > 16:  # sort along the axis on which each box sees fewest points
        seen = (np.minimum(hi[near], most) - np.maximum(lo[near], least)).sum(0)
        axis = np.argmin(seen / (most - least + np.finfo(float).tiny))
        order = np.argsort(columns[axis])
        columns = columns.take(order, 1)
        starts = np.searchsorted(columns[axis], lo[near, axis], "left").tolist()
        stops = np.searchsorted(columns[axis], hi[near, axis], "right").tolist()
    for k, start, stop in zip(near.tolist(), starts, stops, strict=True):
        part = columns[:, start:stop]
        found = order[start:stop][((part >= lo[k, :, None]) & (part <= hi[k, :, None])).all(0)]
        if len(found):
            yield k, found
