"""One model of u for a family of problems: shapes in space times amplitudes in the parameters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._lsq.patch import Patch
from .._lsq.slabs import Slabs
from .._problems.data import as_float64
from . import codec, files
from .patchwork import CHUNK, Mosaic
from .records.patches import MOSAIC, PATCH, SLABS, check_weights
from .solution import as_query

EDGE = 0.9999  # coordinates stop short of ±1, where the slope of arccos is infinite
MOST_PARAMETERS, MOST_DEGREE = 3, 1000


@dataclass(frozen=True)
class Parameter:
    """A range, and a coordinate on it that is linear below |p| = `knee` and logarithmic above.

    An infinite knee makes the coordinate p itself, and a knee of 0 makes it 1/p.
    """

    name: str
    low: float
    high: float
    knee: float

    def coordinate(self, p: Any) -> Any:
        """From -EDGE to EDGE, for a float or a tensor."""
        start, stop = self._warp(self.low), self._warp(self.high)
        return (self._warp(p) - start) * (2 * EDGE / (stop - start)) - EDGE

    def value(self, share: float) -> float:
        """The p at this share, from 0 to 1, of the way along the coordinate."""
        z = (1 - share) * self._warp(self.low) + share * self._warp(self.high)
        p = z if self.knee == math.inf else self.knee * math.sinh(z) if self.knee else 1 / z
        return min(max(p, self.low), self.high)

    def _warp(self, p: Any) -> Any:
        if self.knee in (0, math.inf):
            return p if self.knee else 1 / p
        return (p / self.knee).asinh() if isinstance(p, Tensor) else math.asinh(p / self.knee)

    def checked(self, given: Any) -> float | Tensor:
        """A value in the range as a float, or values as a tensor [1] or [N] with their graph."""
        # The ends count even when rounded to float32.
        low, high = self.low - 2e-7 * abs(self.low), self.high + 2e-7 * abs(self.high)
        if isinstance(given, float) and low <= given <= high:
            return min(max(given, self.low), self.high)
        plain = as_float64(given, self.name)
        if plain.squeeze().ndim > 1:
            raise ValueError(f"{self.name} must be a number or [N], got shape {list(plain.shape)}")
        if not (inside := (plain >= low) & (plain <= high)).all():
            raise ValueError(
                f"{self.name} = {plain[~inside][0].item()} is outside the surrogate's range from "
                f"{self.low:g} to {self.high:g}; build one over a wider range"
            )
        result = plain.clamp(self.low, self.high)
        if isinstance(given, Tensor) and given.is_floating_point():
            result = result + (given.to(plain) - plain)
        return result.reshape(-1)


def chebyshev(coordinates: Tensor, degrees: Tensor) -> Tensor:
    """Products [N, m] of Chebyshev polynomials with `degrees` [m, n], at `coordinates` [N, n]."""
    return (coordinates.acos()[:, None] * degrees).cos().prod(2)


@dataclass(frozen=True, eq=False, repr=False)
class Surrogate:
    """u for any values of the parameters within their ranges, as `surrogate` and `load` return it.

    `error_estimate` is the largest error found at values that it was not fitted to, and `solves`
    the number of direct solves that it took.
    """

    parameters: tuple[Parameter, ...]
    degrees: Tensor  # [m, n]
    coefficients: Tensor  # [m, K, order, k]: of each term, at the nodes of the slabs
    mosaic: Mosaic  # of patches that give u alone
    shapes: tuple[Tensor, ...]  # [size, k] a cell
    slabs: Slabs | None
    offset: float
    error_estimate: float
    solves: int

    @cached_property
    def ranges(self) -> dict[str, tuple[float, float]]:
        return {p.name: (p.low, p.high) for p in self.parameters}

    @cached_property
    def duration(self) -> float | None:
        return None if self.slabs is None else self.slabs.edges[-1].item()

    def __call__(self, x: Any, /, *time: Any, **values: Any) -> Tensor:
        """u [N] at x, and for `Heat` at t, as in `model(x, t, k=23.0)`.

        Each parameter is a number or [N], and autograd follows those that are tensors.
        One point stands for as many as there are times or values.
        """
        if "t" in values and "t" not in self.ranges:
            time = (*time, values.pop("t"))
        if len(time) > 1 or values.keys() != self.ranges.keys():
            call = ", ".join(["x", *"t"[: self.slabs is not None], *map("{}=".format, self.ranges)])
            raise TypeError(
                f"call this surrogate as model({call}); got the parameters {list(values)} and "
                f"{len(time)} arguments for t"
            )
        x, t = as_query(self.mosaic.layout, self.duration, x, *time or [None])
        z = self._coordinates(values, len(x))
        if len(z) != 1:
            x, t = x.expand(len(z), -1), None if t is None else t.expand(len(z))
        return self._at(x, t, z) + self.offset

    def _coordinates(self, values: dict[str, Any], count: int) -> Tensor:
        """[1, n] or [N, n]."""
        columns = [p.coordinate(p.checked(values[p.name])) for p in self.parameters]
        if all(isinstance(column, float) for column in columns):
            return torch.tensor([columns], dtype=torch.float64)
        columns = [torch.as_tensor(column, dtype=torch.float64).reshape(-1) for column in columns]
        for p, column in zip(self.parameters, columns, strict=True):
            count = len(column) if count == 1 else count
            if len(column) not in (1, count):
                raise ValueError(f"{p.name} must be a number or [{count}], got [{len(column)}]")
        return torch.stack(torch.broadcast_tensors(*columns), 1)

    def _at(self, x: Tensor, t: Tensor | None, z: Tensor) -> Tensor:
        """u - offset at checked points and times, for coordinates z [1, n] or [N, n]."""
        if len(z) == 1 and (t is None or (len(t) and t.min() == t.max())):
            return self.snapshots(x, None if t is None else t[:1], z)[:, 0]
        u, (m, _, order, k) = x.new_empty(len(x)), self.coefficients.shape
        table = self._table(z) if len(z) == 1 else None
        for cell, group in self.mosaic.groups(x, k):
            for index in group.split(CHUNK // (m * z.shape[1] + order * k) + 1):
                times = None if t is None else t[index]
                a = self._each(z[index], times) if table is None else self._in_time(table, times)
                shapes = self.mosaic.patches[cell].jets(x[index], self.shapes[cell], False)
                u[index] = (shapes[:, 0, 0] * a).sum(1)
        return u

    def snapshots(self, x: Tensor, times: Tensor | None, z: Tensor) -> Tensor:
        """u - offset [N, m] at m times, for z [1, n]. Summing the shapes first saves k-fold."""
        a, patches = self._in_time(self._table(z), times).T, self.mosaic.patches
        if len(patches) == 1:
            return patches[0].jets(x, self.shapes[0] @ a, False)[:, 0, 0]
        u = x.new_empty(len(x), a.shape[1])
        for cell, index in self.mosaic.groups(x, a.shape[1]):
            u[index] = patches[cell].jets(x[index], self.shapes[cell] @ a, False)[:, 0, 0]
        return u

    def _table(self, z: Tensor) -> Tensor:
        """The amplitudes [K, order, k]."""
        terms = chebyshev(z, self.degrees)
        return (terms @ self.coefficients.flatten(1)).view(self.coefficients.shape[1:])

    def _in_time(self, table: Tensor, t: Tensor | None) -> Tensor:
        return table[0] if self.slabs is None or t is None else self.slabs.interpolate(table, t)

    def _each(self, z: Tensor, t: Tensor | None) -> Tensor:
        """The amplitudes [N, k] where every point has its own coordinates."""
        terms = chebyshev(z, self.degrees)
        if self.slabs is None or t is None:
            return terms @ self.coefficients[:, 0, 0]
        (slab, basis), result = self.slabs.locate(t), z.new_empty(len(z), self.shapes[0].shape[1])
        for i in slab.unique().tolist():
            nodes = torch.tensordot(terms[slab == i], self.coefficients[:, i], 1)
            result[slab == i] = (basis[slab == i, :, None] * nodes).sum(1)
        return result

    def save(self, path: files.PathLike) -> None:
        """Write one safetensors file, from which `load` restores this without the problems."""
        files.write(path, SURROGATE, self)

    def __repr__(self) -> str:
        parts = [repr(self.mosaic.layout.domain)]
        parts += [] if self.duration is None else [f"t ≤ {self.duration:g}"]
        parts += [f"{p.low:g} ≤ {p.name} ≤ {p.high:g}" for p in self.parameters]
        return f"Surrogate({', '.join(parts)}, error {self.error_estimate:.0e})"


def coordinates(parameters: Sequence[Parameter], values: Tensor) -> Tensor:
    """[N, n] for values [N, n]."""
    return torch.stack([p.coordinate(v) for p, v in zip(parameters, values.T, strict=True)], 1)


def _check_parameter(p: Parameter, sizes: codec.Sizes) -> None:
    codec.require(p.low < p.high and (p.knee or p.low > 0 or p.high < 0), "its range is wrong")
    codec.require(math.isfinite(p.coordinate(p.high)), "its coordinate is not finite")


def _check(model: Surrogate, sizes: codec.Sizes) -> None:
    check_weights(model.mosaic, model.shapes)
    codec.require(len(model.ranges) == sizes["n"], "two parameters share a name")
    codec.require(0 <= model.degrees.min() <= model.degrees.max() <= MOST_DEGREE, "degree too high")
    nodes = (1, 1) if model.slabs is None else model.slabs.nodes.shape
    codec.require(model.coefficients.shape[1:3] == nodes, "the coefficients do not fit the slabs")


_PATCH = codec.Record(
    "upatch",
    Patch,
    PATCH.fields | {"outputs": codec.whole(1, 1), "modes": codec.Many(codec.REAL, most=0)},
)
_PARAMETER = codec.Record(
    "parameter",
    Parameter,
    {
        "name": codec.TEXT,
        "low": codec.REAL,
        "high": codec.REAL,
        "knee": codec.Real(lambda s: s >= 0),
    },
    _check_parameter,
)
SURROGATE = codec.Record(
    "surrogate",
    Surrogate,
    {
        "parameters": codec.Many(_PARAMETER, "n", MOST_PARAMETERS),
        "degrees": codec.Array("m", "n", pool="integers"),
        "coefficients": codec.Array("m", ..., ..., "k"),
        "mosaic": codec.Record(
            "umosaic",
            Mosaic,
            MOSAIC.fields | {"patches": codec.Many(_PATCH, "cells")},
            MOSAIC.check,
        ),
        "shapes": codec.Many(codec.Array(..., "k")),
        "slabs": codec.Maybe(SLABS),
        "offset": codec.REAL,
        "error_estimate": codec.Real(lambda error: error >= 0),
        "solves": codec.whole(0, 1 << 31),
    },
    _check,
)
