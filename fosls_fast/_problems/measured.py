"""Measured data as functions: coefficients, sources, boundary and initial values."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from .geometry.arrays import as_array, as_points, float32_slack
from .geometry.records import Array

MAX_VALUES = 10_000_000
MAX_STEPS = 1 << 20  # along each axis, of values that are constant in patches
MAX_SCATTERED = {1: MAX_VALUES, 2: 2_000_000, 3: 500_000, 4: 50_000}  # by what Delaunay takes
THINNEST = 1e-5  # of a cloud to triangulate, as Delaunay squares the coordinates


class Measured:
    """An interpolant of values within the box lo, hi, which it sees as the unit cube."""

    knots: tuple[Array, ...] | None = None  # for each axis, where the interpolant is not smooth
    axes: tuple[Array, ...] | None = None  # where the values stand, if on a grid
    sites: Array | None = None  # the same as points [N, axes], if they are scattered
    _spline: Callable[[Array], Array]

    def __init__(self, lo: Array, hi: Array, method: str, time: bool) -> None:
        self.lo, self.hi, self.method, self.time = lo, hi, method, time
        self._slack = float32_slack(lo, hi, 1e-3) / (hi - lo)

    def __call__(self, x: ArrayLike, t: ArrayLike | None = None) -> Any:
        """The values at points x [N, d] and times t: a tensor if x is one, or else an array."""
        coordinates, d = self._coordinates(x, t)
        unit = self._to_unit(coordinates)
        self._require_covered(unit, (np.abs(unit - 0.5) <= 0.5 + self._slack).all(1))
        values = self._interpolate(np.clip(unit, 0, 1), d)
        return torch.from_numpy(values) if isinstance(x, torch.Tensor) else values

    def __repr__(self) -> str:
        kind, lo, hi = type(self).__name__, self.lo.tolist(), self.hi.tolist()
        return f"{kind}(from {lo} to {hi}, method={self.method!r}, time={self.time})"

    def _interpolate(self, unit: Array, d: int) -> Array:
        """The values at points of the unit cube, whose first d columns are space."""
        return self._spline(unit)

    def _to_unit(self, points: Array) -> Array:
        return (points - self.lo) / (self.hi - self.lo)

    def _coordinates(self, x: ArrayLike, t: ArrayLike | None) -> tuple[Array, int]:
        """The query, with a column for each axis of the data, and how many of them are space."""
        points, axes = as_array(x, "x"), len(self.lo)
        if points.ndim != 2:
            points = as_points(points, max(axes - (self.time or t is not None), 1))
        d = points.shape[1]
        if d == axes and not self.time:
            return points, d
        if self.time and axes == 1:
            points = points[:, :0]
        elif d + 1 != axes:
            raise ValueError(
                f"{self} has {axes} coordinates but was asked about {d}-D points; give it one for "
                "each dimension and then, if it varies, time. A time series alone needs time=True"
            )
        if t is None:
            raise ValueError(
                f"{self} was asked about {d}-D points and no time; leave out the data's last "
                "coordinate for steady or initial values"
            )
        times = as_array(t, "t").ravel()
        if len(times) not in (1, len(points)):
            raise ValueError(f"t must be one time or {len(points)}, one a point, got {len(times)}")
        return np.column_stack([points, np.broadcast_to(times, len(points))]), axes - 1

    def _require_covered(self, unit: Array, covered: Any) -> None:
        if not covered.all():
            point = self.lo + unit[np.argmin(covered)] * (self.hi - self.lo)
            raise ValueError(
                f"{self} does not cover the point {[float(f'{c:.9g}') for c in point]} and is not "
                "extrapolated; give data that surround the whole domain and span its duration"
            )


class Gridded(Measured):
    """Values on a grid: `values[i, j]` stands at `(axes[0][i], axes[1][j])`, in any order of each.

    A value is a number, a vector or a d×d matrix. One axis more than the domain has is time, and
    comes last; `time=True` says so outright, and makes a lone axis a time series.

    `method` is "pchip" (C¹, never beyond the neighbouring values), "linear", "nearest" or "cubic"
    (C², may overshoot). The default is "pchip", or "linear" for matrices, which keeps them
    positive definite. With "cells", the axes are the edges of cells, each of which has one value.
    """

    def __init__(
        self, axes: Any, values: ArrayLike, method: str | None = None, *, time: bool = False
    ) -> None:
        grid = _read_axes(axes)
        cells = method == "cells"
        data = _read_values(values, tuple(len(axis) - cells for axis in grid), len(grid))
        for k, axis in enumerate(grid):
            order = np.argsort(axis)
            if cells:
                if (abs(np.diff(order)) != 1).any():
                    raise ValueError(
                        f"axes[{k}] are edges of cells, so they must ascend or descend"
                    )
                grid[k], data = axis[order], data.take(np.minimum(order[:-1], order[1:]), k)
                continue
            grid[k], data = axis[order], data.take(order, k)
        method = _choose(method, "linear" if data.ndim == len(grid) + 2 else "pchip", _SPLINES)
        lo, hi = np.array([axis[[0, -1]] for axis in grid]).T
        super().__init__(lo, hi, method, time)
        self.axes = tuple((axis[1:] + axis[:-1]) / 2 if cells else axis for axis in grid)
        self.values = data
        self._spline, self.knots = _spline(grid, data, method)

    @property
    def stepwise(self) -> bool:
        """Whether the values are constant in patches."""
        return self.method in ("nearest", "cells")

    def edges(self) -> list[Array]:
        """The knots along each axis, with its two ends."""
        assert self.knots is not None
        return [
            np.r_[a, knots, b] for a, knots, b in zip(self.lo, self.knots, self.hi, strict=True)
        ]

    def steps(self) -> Array:
        """For values that are constant in patches, the flat boxes [F, 2, d] where they jump."""
        edges, d, faces = self.edges(), len(self.lo), []
        for axis in range(d):
            changes = np.diff(self.values, axis=axis) != 0
            changes = changes.any(tuple(range(d, changes.ndim)))
            if (count := np.count_nonzero(changes)) > MAX_STEPS:
                raise ValueError(
                    f"a Gridded changes value {count:,} times along one axis, over the limit of "
                    f"{MAX_STEPS:,}; merge its cells"
                )
            index = np.argwhere(changes)
            ends = index[:, None] + [np.arange(d) == axis, np.ones(d, int)]
            faces.append(np.stack([edges[k][ends[..., k]] for k in range(d)], 2))
        return np.concatenate(faces)


class Scattered(Measured):
    """Values at points [N, d], interpolated over their convex hull.

    Values and time are as for `Gridded`, with time the last column. Distances in space share one
    scale, and time has its own. `method` is "linear" (the
    default), "nearest" or, with two columns, "cubic" (C¹, may overshoot). One column is a grid,
    with the methods and the default of `Gridded`.
    """

    def __init__(
        self, points: ArrayLike, values: ArrayLike, method: str | None = None, *, time: bool = False
    ) -> None:
        sites = _read_sites(points)
        d = sites.shape[1]
        if d == 1:
            line = Gridded(sites[:, 0], values, method)
            super().__init__(line.lo, line.hi, line.method, time)
            self._spline, self.knots, self.axes = line._spline, line.knots, line.axes
            return

        from scipy import interpolate, spatial

        data = _read_values(values, (len(sites),), d)
        kinds = {"linear": interpolate.LinearNDInterpolator, "nearest": None}
        if d == 2:
            kinds["cubic"] = interpolate.CloughTocher2DInterpolator
        method = _choose(method, "linear", kinds)
        try:
            if not np.ptp(sites, axis=0).all():
                raise spatial.QhullError
            super().__init__(sites.min(0), sites.max(0), method, time)
            unit = self._to_unit(sites)
            self._hull, self._middle = spatial.ConvexHull(unit).equations, unit.mean(0)
        except spatial.QhullError:
            raise ValueError(
                f"points must span {d} dimensions, but lie in a line or plane; for data along one "
                "side keep the columns that vary, and pass lambda x: data(x[:, those])"
            ) from None
        self.sites, self._unit, self._data, self._kind = sites, unit, data, kinds[method]
        self._interpolants: dict[int, tuple[Any, Any]] = {}

    def _in_space(self, d: int) -> tuple[Any, Any]:
        """The nearest and the smooth interpolant over the unit cube, if d columns are space."""
        from scipy.interpolate import NearestNDInterpolator

        if d not in self._interpolants:
            extent, data = self.hi - self.lo, self._data
            scale = np.where(np.arange(len(extent)) < d, extent / extent[:d].max(), 1.0)
            nearest = _Scaled(NearestNDInterpolator(self._unit * scale, data), scale)
            scale = scale.clip(THINNEST)
            sites = self._unit * scale
            smooth: Callable[[Array], Array] | None = None
            if self._kind is not None:
                positive = self.method == "cubic" and data.ndim == 1 and data.min() > 0
                smooth = _Scaled(self._kind(sites, np.log(data) if positive else data), scale)
                smooth = _Exp(smooth) if positive else smooth
            self._interpolants[d] = nearest, smooth
        return self._interpolants[d]

    def _interpolate(self, unit: Array, d: int) -> Array:
        if self.sites is None:
            return self._spline(unit)
        nearest, smooth = self._in_space(d)
        if smooth is None:
            return np.asarray(nearest(self._pull_in(unit)))
        # Each search for a simplex walks from the last one found, so visit neighbours in turn.
        order = np.lexsort(
            [unit[:, 0], *np.floor(unit[:, 1:].T * len(unit) ** (1 / unit.shape[1]))]
        )
        values = smooth(unit[order])[np.argsort(order)]
        if len(missed := _undefined(values)):
            inside = self._pull_in(unit[missed])
            values[missed] = smooth(inside)
            flat = _undefined(values[missed])  # within a simplex of no volume
            values[missed[flat]] = nearest(inside[flat])
        return values

    def _pull_in(self, unit: Array) -> Array:
        """Move points that are within rounding of the hull just inside it, and refuse the rest."""
        normals, offsets = self._hull[:, :-1], self._hull[:, -1]
        depths = -(normals @ self._middle + offsets)
        moved = []
        for part in np.array_split(unit, 1 + len(unit) * len(offsets) // 2**22):
            excess = part @ normals.T + offsets
            self._require_covered(part, (excess <= np.abs(normals) @ self._slack).all(1))
            stretch = 1 + 1e-12 + np.maximum(excess / depths, 0).max(1, keepdims=True)
            moved.append(self._middle + (part - self._middle) / stretch)
        return np.concatenate(moved)


@dataclass(frozen=True)
class _Scaled:
    """An interpolant whose axes are those of the unit cube times `scale`."""

    interpolant: Callable[[Array], Array]
    scale: Array

    def __call__(self, unit: Array, /) -> Array:
        return self.interpolant(unit * self.scale)


class _Exp:
    """The exponential of an interpolant of logarithms, which overshoots but stays positive."""

    def __init__(self, logarithm: Callable[[Array], Array]) -> None:
        self.logarithm = logarithm

    def __call__(self, x: Array) -> Array:
        return np.exp(self.logarithm(x))


def _undefined(values: Array) -> Any:
    return np.flatnonzero(np.isnan(values).any(tuple(range(1, values.ndim))))


# Each method turns values along axis 0 into the knots, coefficients and degree of a B-spline.


def _nearest(x: Array, y: Array) -> tuple[Array, Array, int]:
    return np.concatenate([x[:1], (x[1:] + x[:-1]) / 2, x[-1:]]), y, 0


def _cells(x: Array, y: Array) -> tuple[Array, Array, int]:
    return x, y, 0


def _linear(x: Array, y: Array) -> tuple[Array, Array, int]:
    return np.pad(x, 1, "edge"), y, 1


def _pchip(x: Array, y: Array) -> tuple[Array, Array, int]:
    """The monotone cubic by its Bézier control points, each of which lies between two values.

    Applied along each axis in turn this gives a C¹ spline that stays within the values at its
    cell's corners, and evaluates in compiled code; SciPy's own grid version loops over points.
    """
    from scipy.interpolate import PchipInterpolator

    with np.errstate(over="ignore"):  # a harmonic mean of slopes that all but vanish
        slopes = PchipInterpolator(x, y)(x, 1)
    third = np.diff(x).reshape(-1, *[1] * (y.ndim - 1)) / 3
    least, most = np.minimum(y[:-1], y[1:]), np.maximum(y[:-1], y[1:])
    control = np.repeat(y, 2, 0)
    control[1:-1:2] = np.clip(y[:-1] + third * slopes[:-1], least, most)
    control[2:-1:2] = np.clip(y[1:] - third * slopes[1:], least, most)
    return np.pad(np.repeat(x, 2), 2, "edge"), control, 3


def _cubic(x: Array, y: Array) -> tuple[Array, Array, int]:
    from scipy.interpolate import make_interp_spline

    spline = make_interp_spline(x, y, min(3, len(x) - 1))
    return spline.t, spline.c, spline.k


_SPLINES = {
    "pchip": _pchip,
    "linear": _linear,
    "nearest": _nearest,
    "cubic": _cubic,
    "cells": _cells,
}


def _spline(
    grid: list[Array], data: Array, method: str
) -> tuple[Callable[[Array], Array], tuple[Array, ...]]:
    """The tensor-product spline over the unit cube, and its inner knots in the user's units."""
    from scipy.interpolate import BSpline, NdBSpline

    knots, degrees, coefficients = [], [], data
    for k, axis in enumerate(grid):
        t, c, degree = _SPLINES[method](axis, np.moveaxis(coefficients, k, 0))
        coefficients = np.moveaxis(c, 0, k)
        knots.append(t)
        degrees.append(degree)
    if data.ndim == len(grid) and coefficients.min() <= 0 < data.min():
        logarithm, inner = _spline(grid, np.log(data), method)
        return _Exp(logarithm), inner
    unit = tuple((t - t[0]) / (t[-1] - t[0]) for t in knots)
    inner = tuple(np.unique(t)[1:-1] for t in knots)
    if not any(degrees):
        return _Steps(unit, coefficients), inner
    if len(grid) == 1:
        return _Series(BSpline(unit[0], coefficients, degrees[0])), inner
    return NdBSpline(unit, coefficients, tuple(degrees)), inner


@dataclass(frozen=True)
class _Steps:
    """One value between each two edges along each axis."""

    edges: tuple[Array, ...]
    values: Array

    def __call__(self, unit: Array, /) -> Array:
        pairs = zip(self.edges, unit.T, strict=True)
        return self.values[tuple(np.searchsorted(edges[1:-1], x, "right") for edges, x in pairs)]


@dataclass(frozen=True)
class _Series:
    """A spline of one variable. SciPy walks from knot to knot, so it gets the points in order."""

    spline: Callable[[Array], Array]

    def __call__(self, unit: Array, /) -> Array:
        order = np.argsort(unit[:, 0], kind="stable")
        ordered = self.spline(unit[order, 0])
        values = np.empty_like(ordered)
        values[order] = ordered
        return values


def _choose(method: str | None, default: str, methods: dict[str, Any]) -> str:
    if method is not None and method not in list(methods):
        raise ValueError(f"method must be one of {list(methods)} for these data, got {method!r}")
    return method or default


def _require_finite(array: Array, name: str) -> None:
    if not (finite := np.isfinite(array)).all():
        first = [int(i) for i in np.unravel_index(np.argmin(finite), array.shape)]
        raise ValueError(
            f"{name} has {array.size - finite.sum()} NaN, masked or infinite entries, the first at "
            f"{first}; fill them in, or give the good samples to Scattered"
        )


def _read_axes(axes: Any) -> list[Array]:
    try:
        listed = [axes] if np.ndim(axes[0]) == 0 else list(axes)
    except (TypeError, IndexError, KeyError):
        raise TypeError(
            f"axes must be a list of coordinate arrays, got {reprlib.repr(axes)}"
        ) from None
    if len(listed) > 4:
        raise ValueError(f"axes must be 1 to 4 arrays (x, y, z, time), got {len(listed)}")
    grid = [as_array(axis, f"axes[{k}]", decimal=True) for k, axis in enumerate(listed)]
    for k, axis in enumerate(grid):
        if axis.ndim != 1 or len(axis) < 2:
            raise ValueError(
                f"axes[{k}] must be a flat list of at least two coordinates, got shape "
                f"{list(axis.shape)}; pass what goes into meshgrid, not what comes out"
            )
        _require_finite(axis, f"axes[{k}]")
        _require_distinct(axis[:, None], f"axes[{k}]")
    return grid


def _read_sites(points: ArrayLike) -> Array:
    sites = as_array(points, "points")
    sites = sites[:, None] if sites.ndim == 1 else sites
    if sites.ndim != 2 or sites.shape[1] not in MAX_SCATTERED or len(sites) <= sites.shape[1]:
        raise ValueError(
            "points must have shape [N, d], a row for each point, with d from 1 to 4 and N > d; "
            f"got {list(sites.shape)}. Transpose them if each row is a coordinate"
        )
    if len(sites) > (limit := MAX_SCATTERED[sites.shape[1]]):
        raise ValueError(f"points has {len(sites):,} rows, over the limit of {limit:,}; thin them")
    _require_finite(sites, "points")
    _require_distinct(sites, "points")
    return sites


def _require_distinct(rows: Array, name: str) -> None:
    ordered = rows[np.lexsort(rows.T)]
    repeated = (np.abs(ordered[1:] - ordered[:-1]) <= 1e-15 * np.ptp(rows, axis=0)).all(1)
    if repeated.any():
        raise ValueError(
            f"{name} has the duplicate {ordered[np.argmax(repeated)].squeeze().tolist()}; "
            "keep one value there, or their mean"
        )


def _read_values(values: ArrayLike, shape: tuple[int, ...], coordinates: int) -> Array:
    data = as_array(values, "values")
    data = data[..., 0] if data.shape == (*shape, 1) else data
    kinds = [(d,) * rank for rank in range(3) for d in (coordinates, coordinates - 1) if d]
    if data.shape not in [shape + kind for kind in kinds]:
        transposed = data.shape[: len(shape)] == shape[::-1] != shape
        raise ValueError(
            f"values must have shape {list(shape)}, followed by [d] for vectors or [d, d] for "
            f"matrices, got {list(data.shape)}"
            + ("; transpose them, or use meshgrid with indexing='ij'" if transposed else "")
        )
    if data.size > MAX_VALUES:
        raise ValueError(
            f"values has {data.size:,} entries, over the limit of {MAX_VALUES:,}; thin them"
        )
    _require_finite(data, "values")
    return data.copy()
