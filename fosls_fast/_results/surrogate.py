"""One model of u for a family of problems: shapes in space times amplitudes in the parameters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._problems.data import as_float64, on_cpu
from .._problems.geometry import Layout
from .._problems.geometry.records import Array
from .._spaces.slabs import Slabs
from .._spaces.space import Space
from .._spaces.table import evaluate
from . import codec, files
from .records.polynomials import SPACE, reals
from .records.version1 import MOSAIC, PATCH, SLABS, check_weights
from .solution import as_query
from .version1.fields import Mosaic
from .version1.patches import Patch

CHUNK = 1 << 21  # numbers that are worked on at once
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


@dataclass(frozen=True, eq=False)
class Expansion:
    """u over one box of the parameters: k shapes, whose amplitudes are Chebyshev series."""

    parameters: tuple[Parameter, ...]
    degrees: Tensor  # [m, n]
    coefficients: Tensor  # [m, K, order, k]: of each term, at the nodes of the slabs
    space: Space | Mosaic
    shapes: Array  # [k, N]
    slabs: Slabs | None
    offset: float

    def __call__(self, x: Tensor, t: Tensor | None, values: Tensor) -> Tensor:
        """u [N] at checked points and times, for values [1, n] or [N, n] of the parameters."""
        z = coordinates(self.parameters, values)
        table = self._table(z) if len(z) == 1 else None
        if (
            table is not None
            and not table.requires_grad
            and (t is None or (len(t) and t.min() == t.max()))
        ):
            return self.snapshots(x, None if t is None else t[:1], z)[:, 0] + self.offset
        u, (m, _, order, k) = x.new_empty(len(x)), self.coefficients.shape
        for index in torch.arange(len(x)).split(CHUNK // (m * z.shape[1] + order * k) + 1):
            times = None if t is None else t[index]
            a = self._each(z[index], times) if table is None else self._in_time(table, times)
            u[index] = (self._values(self.shapes, x[index]) * a).sum(1)
        return u + self.offset

    def snapshots(self, x: Tensor, times: Tensor | None, z: Tensor) -> Tensor:
        """u - offset [N, m] at m times, for z [1, n]. Summing the shapes first saves k-fold."""
        functions = self._in_time(self._table(z), times).numpy() @ self.shapes
        return self._values(functions, x)

    def _values(self, functions: Array, x: Tensor) -> Tensor:
        if isinstance(self.space, Mosaic):
            return torch.from_numpy(self.space.evaluate(functions, x.numpy()))
        return torch.from_numpy(evaluate(self.space, functions, x.numpy()))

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
        (slab, basis), result = self.slabs.locate(t), z.new_empty(len(z), len(self.shapes))
        for i in slab.unique().tolist():
            nodes = torch.tensordot(terms[slab == i], self.coefficients[:, i], 1)
            result[slab == i] = (basis[slab == i, :, None] * nodes).sum(1)
        return result


@dataclass(frozen=True, eq=False, repr=False)
class Surrogate:
    """u for any values of the parameters within their ranges, as `surrogate` and `load` return it.

    `error_estimate` is the largest error found at values that it was not fitted to, and `solves`
    the number of direct solves that it took.
    """

    pieces: tuple[Expansion, ...]  # which tile the ranges, cut where the data jump or kink
    error_estimate: float
    solves: int

    @cached_property
    def ranges(self) -> dict[str, tuple[float, float]]:
        columns = zip(*(piece.parameters for piece in self.pieces), strict=True)
        return {c[0].name: (min(p.low for p in c), max(p.high for p in c)) for c in columns}

    @cached_property
    def duration(self) -> float | None:
        slabs = self.pieces[0].slabs
        return None if slabs is None else slabs.edges[-1].item()

    @property
    def _layout(self) -> Layout:
        return self.pieces[0].space.mesh.layout.base

    @on_cpu()
    def __call__(self, x: Any, /, *time: Any, **values: Any) -> Tensor:
        """u [N] at x, and for `Heat` at t, as in `model(x, t, k=23.0)`.

        Each parameter is a number or [N], and autograd follows those that are tensors.
        One point stands for as many as there are times or values.
        """
        if "t" in values and "t" not in self.ranges:
            time = (*time, values.pop("t"))
        if len(time) > 1 or values.keys() != self.ranges.keys():
            timed = self.duration is not None
            call = ", ".join(["x", *"t"[:timed], *map("{}=".format, self.ranges)])
            raise TypeError(
                f"call this surrogate as model({call}); got the parameters {list(values)} and "
                f"{len(time)} arguments for t"
            )
        x, t = as_query(self._layout, self.duration, x, *time or [None])
        table = self._values(values, len(x))
        if len(table) != 1:
            x, t = x.expand(len(table), -1), None if t is None else t.expand(len(table))
        if len(self.pieces) == 1:
            return self.pieces[0](x, t, table)
        ends = table.new_tensor(
            [[(p.low, p.high) for p in piece.parameters] for piece in self.pieces]
        )
        which = (
            torch.maximum(ends[..., 0] - table[:, None], table[:, None] - ends[..., 1])
            .amax(2)
            .argmin(1)
        )
        if len(table) == 1:
            return self.pieces[int(which)](x, t, table)
        u = x.new_empty(len(x))
        for i in which.unique().tolist():
            own = which == i
            u[own] = self.pieces[i](x[own], None if t is None else t[own], table[own])
        return u

    def _values(self, values: dict[str, Any], count: int) -> Tensor:
        """[1, n] or [N, n]."""
        given = [
            Parameter(name, *ends, math.inf).checked(values[name])
            for name, ends in self.ranges.items()
        ]
        columns = [torch.as_tensor(column, dtype=torch.float64).reshape(-1) for column in given]
        for name, column in zip(self.ranges, columns, strict=True):
            count = len(column) if count == 1 else count
            if len(column) not in (1, count):
                raise ValueError(f"{name} must be a number or [{count}], got [{len(column)}]")
        return torch.stack(torch.broadcast_tensors(*columns), 1)

    @on_cpu()
    def save(self, path: files.PathLike) -> None:
        """Write one safetensors file, from which `load` restores this without the problems."""
        files.write(path, SURROGATE, self)

    def __repr__(self) -> str:
        parts = [repr(self._layout.domain)]
        parts += [] if self.duration is None else [f"t ≤ {self.duration:g}"]
        parts += [f"{low:g} ≤ {name} ≤ {high:g}" for name, (low, high) in self.ranges.items()]
        return f"Surrogate({', '.join(parts)}, error {self.error_estimate:.0e})"


def coordinates(parameters: Sequence[Parameter], values: Tensor) -> Tensor:
    """[N, n] for values [N, n]."""
    return torch.stack([p.coordinate(v) for p, v in zip(parameters, values.T, strict=True)], 1)


def _check_parameter(p: Parameter, sizes: codec.Sizes) -> None:
    codec.require(p.low < p.high and (p.knee or p.low > 0 or p.high < 0), "its range is wrong")
    codec.require(math.isfinite(p.coordinate(p.high)), "its coordinate is not finite")


def _check_expansion(piece: Expansion, sizes: codec.Sizes) -> None:
    codec.require(piece.shapes.shape[1] == piece.space.size, "the shapes do not fit their space")
    codec.require(
        len({p.name for p in piece.parameters}) == sizes["n"], "two parameters share a name"
    )
    codec.require(0 <= piece.degrees.min() <= piece.degrees.max() <= MOST_DEGREE, "degree too high")
    nodes = (1, 1) if piece.slabs is None else piece.slabs.nodes.shape
    codec.require(piece.coefficients.shape[1:3] == nodes, "the coefficients do not fit the slabs")


def _check(model: Surrogate, sizes: codec.Sizes) -> None:
    kinds = {(*(p.name for p in piece.parameters), piece.slabs is None) for piece in model.pieces}
    codec.require(len(kinds) == 1, "its pieces must have the same parameters")


def _migrate(
    mosaic: Mosaic, shapes: Sequence[Tensor], error_estimate: float, solves: int, **rest: Any
) -> Surrogate:
    """A surrogate of version 1 is one piece, with its weights end to end."""
    check_weights(mosaic, shapes)
    piece = Expansion(space=mosaic, shapes=torch.cat(list(shapes)).T.contiguous().numpy(), **rest)
    _check_expansion(piece, {"n": len(piece.parameters)})
    return Surrogate((piece,), error_estimate, solves)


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
_MOSAIC = codec.Record(
    "umosaic", Mosaic, MOSAIC.fields | {"patches": codec.Many(_PATCH, "cells")}, MOSAIC.check
)
_SERIES: dict[str, codec.Kind] = {
    "parameters": codec.Many(_PARAMETER, "n", MOST_PARAMETERS),
    "degrees": codec.Array("m", "n", pool="integers"),
    "coefficients": codec.Array("m", ..., ..., "k"),
}
_TIME: dict[str, codec.Kind] = {"slabs": codec.Maybe(SLABS), "offset": codec.REAL}
_MERITS: dict[str, codec.Kind] = {
    "error_estimate": codec.Real(lambda error: error >= 0),
    "solves": codec.whole(0, 1 << 31),
}
_EXPANSION = codec.Record(
    "expansion",
    Expansion,
    _SERIES | {"space": codec.Either(SPACE, _MOSAIC), "shapes": reals("k", ...)} | _TIME,
    _check_expansion,
)
SURROGATE = codec.Record("model", Surrogate, {"pieces": codec.Many(_EXPANSION)} | _MERITS, _check)
SURROGATE_1 = codec.Record(  # which is only ever read
    "surrogate",
    Surrogate,
    _SERIES | {"mosaic": _MOSAIC, "shapes": codec.Many(codec.Array(..., "k"))} | _TIME | _MERITS,
    join=_migrate,
)
