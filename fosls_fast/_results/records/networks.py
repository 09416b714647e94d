"""The records of a trained network and its trial function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._kernels import Layers
from ..._physics.ansatz import Form, Trial
from ..._physics.fronts import Front
from ..._physics.given import Ansatz, GivenForm
from ..._physics.inputs import Axis, Inputs
from ..._physics.series import Series
from ..._physics.units import Units
from ..._physics.walls import Wall
from ..._problems.conductivity import FieldAligned
from ..codec import (
    FLAG,
    LAYOUT,
    POSITIVE,
    REAL,
    TEXT,
    Array,
    Either,
    Kind,
    Many,
    Maybe,
    Record,
    Sizes,
    Unsaveable,
    require,
    whole,
)
from ..trained import PiecewiseField, TrainedField, sequential

# A query takes memory in proportion to these, however few numbers the file spends on them.
MAX_WIDTH = 4096  # of a layer, and of a series along an axis
MAX_SECTION = 1 << 15  # the coefficients of a series for each along its first axis
MAX_LAYERS = MAX_FRONTS = 256


def _check_series(series: Series, sizes: Sizes) -> None:
    shape, d = series.coefficients.shape, sizes["axes"]
    require(len(shape) == d + 1 and shape[-1] == math.prod(series.shape), "a series is misshapen")
    require(max(shape) <= MAX_WIDTH and math.prod(shape[1:]) <= MAX_SECTION, "a series is too long")
    require(all(map(float.__lt__, series.lo, series.hi)), "a series has an empty box")


def _part(name: str, net: nn.Module) -> Any:
    if not (layers := Layers.of(net)):
        raise Unsaveable(getattr(net, "net", net))
    return getattr(layers, name)


def _join_network(
    weights: Sequence[Tensor], biases: Sequence[Tensor | None], activations: Sequence[str]
) -> nn.Sequential:
    Layers(weights, biases, activations)  # refuses parts that do not fit together
    require(max(map(len, weights)) <= MAX_WIDTH, f"a layer is wider than {MAX_WIDTH}")
    return sequential(weights, biases, activations)


def _join_trained(weights: Any, biases: Any, activations: Any, **rest: Any) -> TrainedField:
    return TrainedField(_join_network(weights, biases, activations), **rest)


def _trained_part(name: str, field: TrainedField) -> Any:
    return _part(name, field.network)


def _check_piecewise(field: PiecewiseField, sizes: Sizes) -> None:
    require(len(field.parts) == len(field.subdomains), "the parts do not match the materials")


def _alike(names: str, kind: Kind = REAL) -> dict[str, Kind]:
    """Fields of one kind."""
    return dict.fromkeys(names.split(), kind)


def _boxed(name: str, kind: type, content: Kind) -> Record:
    """A bare value as a record, so that it can be one of several choices."""
    return Record(
        name,
        kind,
        {"value": content},
        get={"value": lambda value: value},
        join=lambda value: value,
    )


_LAYERS: dict[str, Kind] = {
    "weights": Many(Array(..., ...), most=MAX_LAYERS),
    "biases": Many(Maybe(Array(...))),
    "activations": Many(TEXT),
}
SERIES = Record(
    "series",
    Series,
    {
        "coefficients": Array(),
        "lo": Many(REAL, "axes", 3),
        "hi": Many(REAL, "axes"),
        "shape": Many(whole(1, 3), most=2),
    },
    _check_series,
)
_DATA = (_boxed("number", float, REAL), _boxed("tensor", torch.Tensor, Array()), SERIES)
ALIGNED = Record(
    "aligned", FieldAligned, _alike("direction parallel perpendicular", Either(*_DATA))
)
UNITS = Record(
    "units",
    Units,
    {"offset": REAL, "floating": FLAG, "trend": Maybe(SERIES), "duration": Maybe(POSITIVE)}
    | _alike("spread conductivity length scale diffusivity", POSITIVE),
)
AXIS = Record(
    "axis",
    Axis,
    _alike("lo hi radius") | {"periodic": FLAG} | _alike("flat quenched", Many(REAL, most=2)),
)
INPUTS = Record(
    "inputs",
    Inputs,
    {
        "axes": Many(AXIS, "d"),
        "units": UNITS,
        "fluxes": FLAG,
        "fans": Many(Many(REAL, "d"), most=16),
        "switches": Maybe(Many(POSITIVE, most=32)),
    },
)
WALL = Record(
    "wall",
    Wall,
    {"side": TEXT, "dirichlet": FLAG, "data": Maybe(SERIES)}
    | _alike("x far conflict drift patience transfer conductivity diffusivity"),
)
FRONT = Record("front", Front, _alike("x jump kink length conductivity diffusivity"))
FORM = Record(
    "form",
    Form,
    {
        "units": UNITS,
        "fluxes": whole(0, 3),
        "initial": Maybe(SERIES),
        "walls": Many(WALL, most=2),
        "fronts": Many(FRONT, most=MAX_FRONTS),
        "inputs": Maybe(INPUTS),
    },
)
NETWORK = Record(
    "network",
    nn.Module,
    _LAYERS,
    get={name: partial(_part, name) for name in _LAYERS},
    join=_join_network,
)
ANSATZ = Record("ansatz", Ansatz, {"G": NETWORK, "D": NETWORK})
GIVEN = Record("given", GivenForm, {"ansatz": ANSATZ, "size": REAL})
TRIAL = Record(
    "trial",
    Trial,
    {"inputs": Maybe(INPUTS), "form": Maybe(Either(FORM, GIVEN)), "meets": Many(TEXT)},
)
TRAINED = Record(
    "trained",
    TrainedField,
    _LAYERS
    | {
        "trial": TRIAL,
        "lo": Many(REAL, "d"),
        "hi": Many(REAL, "d"),
        "conductivity": Maybe(Either(*_DATA, ALIGNED)),
        "shift": REAL,
    },
    get={name: partial(_trained_part, name) for name in _LAYERS},
    join=_join_trained,
)
PIECEWISE = Record(
    "piecewise", PiecewiseField, {"layout": LAYOUT, "parts": Many(TRAINED)}, _check_piecewise
)
