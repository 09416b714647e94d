"""Records of numbers, text and arrays, to and from JSON and two flat arrays.

A schema of `Kind`s drives both directions. So a file can name nothing but the records that the
schema expects at that place, and nests no deeper than the schema does. Arrays take their numbers
from the flat arrays in turn and nothing is shared, so what is built is no larger than the file.
"""

from __future__ import annotations

import dataclasses
import math
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from .._problems.geometry import Layout
from . import layouts

POOLS = {"reals": np.dtype("<f8"), "integers": np.dtype("<i8")}
Sizes = dict[str, int]  # the sizes that a record's arrays go by; "d" is the dimension of space


class Unsaveable(ValueError):  # noqa: N818
    """A value that the schema has no place for."""

    def __init__(self, value: Any) -> None:
        super().__init__(getattr(value, "__qualname__", type(value).__name__))


def require(good: Any, complaint: str) -> None:
    """Refuse a file."""
    if not good:
        raise ValueError(complaint)


class Writer:
    """Gathers the arrays of one file, and its one layout."""

    def __init__(self) -> None:
        self.arrays = {pool: [np.empty(0, dtype)] for pool, dtype in POOLS.items()}
        self.layout: dict[str, Any] | None = None


class Reader:
    """Hands out the numbers of one file in turn."""

    def __init__(self, pools: dict[str, np.ndarray], layout: dict[str, Any]) -> None:
        self.left, self.layout = dict(pools), layouts.rebuild(layout)

    def take(self, pool: str, count: int) -> np.ndarray:
        require(count <= len(self.left[pool]), f"an array needs more {pool} than the file holds")
        taken, self.left[pool] = self.left[pool][:count], self.left[pool][count:]
        return taken


class Kind(ABC):
    """One kind of value in a file."""

    parts: tuple[Kind, ...] = ()

    @abstractmethod
    def write(self, value: Any, writer: Writer) -> Any:
        """The JSON for a value."""

    @abstractmethod
    def read(self, data: Any, reader: Reader, sizes: Sizes) -> Any:
        """The value for some JSON, which may be anything."""

    def records(self) -> Iterator[Record]:
        """Every record that this may hold."""
        for part in self.parts:
            yield from part.records()


class Plain(Kind):
    """A flag, text or whole number for which `valid` holds."""

    def __init__(self, kind: type, valid: Callable[[Any], bool] = lambda value: True) -> None:
        self.kind, self.valid = kind, valid

    def write(self, value: Any, writer: Writer) -> Any:
        return self.kind(value)

    def read(self, data: Any, reader: Reader, sizes: Sizes) -> Any:
        if type(data) is not self.kind or not self.valid(data):
            raise ValueError(f"cannot be {reprlib.repr(data)}")
        return data


class Real(Plain):
    """A float. JSON has none that is not finite, so those are "inf", "-inf" and "nan"."""

    def __init__(self, valid: Callable[[float], bool] = math.isfinite) -> None:
        super().__init__(float, valid)

    def write(self, value: Any, writer: Writer) -> Any:
        return float(value) if math.isfinite(value) else str(float(value))

    def read(self, data: Any, reader: Reader, sizes: Sizes) -> Any:
        number = type(data) is int or data in ("inf", "-inf", "nan")
        return super().read(float(data) if number else data, reader, sizes)


class Array(Kind):
    """An array, written as its shape; of any shape if none is given.

    A name in `shape` stands for a size of at least 1 that is the same throughout the record,
    and `...` for any one size. It is read as a tensor unless `numpy` is set.
    """

    def __init__(
        self, *shape: Any, pool: str = "reals", numpy: bool = False, finite: bool = True
    ) -> None:
        self.shape, self.pool, self.numpy, self.finite = shape, pool, numpy, finite

    def write(self, value: Any, writer: Writer) -> Any:
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
        writer.arrays[self.pool].append(np.ravel(array).astype(POOLS[self.pool], copy=False))
        return list(array.shape)

    def read(self, data: Any, reader: Reader, sizes: Sizes) -> Any:
        regular = type(data) is list and len(data) <= 8
        regular = regular and all(type(n) is int and n > 0 for n in data)
        if regular and self.shape:
            pairs = zip(self.shape, data, strict=False)
            regular = len(data) == len(self.shape) and all(
                size is ... or n == (sizes.setdefault(size, n) if type(size) is str else size)
                for size, n in pairs
            )
        if not regular:
            raise ValueError(f"cannot have shape {reprlib.repr(data)}")
        array = reader.take(self.pool, math.prod(data)).reshape(data).copy()  # aligned afresh
        require(not self.finite or np.isfinite(array).all(), "is not finite")
        return array if self.numpy else torch.from_numpy(array)


class Many(Kind):
    """A tuple of `count` values (a name, as in an `Array`), or else of at most `most`."""

    def __init__(self, kind: Kind, count: str | None = None, most: float = math.inf) -> None:
        self.parts, self.count, self.most = (kind,), count, most

    def write(self, value: Any, writer: Writer) -> Any:
        return [self.parts[0].write(each, writer) for each in value]

    def read(self, data: Any, reader: Reader, sizes: Sizes) -> Any:
        require(type(data) is list, "must be a list")
        agrees = self.count is None or len(data) == sizes.setdefault(self.count, len(data))
        require(agrees and len(data) <= self.most, f"cannot have {len(data)} entries")
        return tuple(self.parts[0].read(each, reader, sizes) for each in data)


class Maybe(Kind):
    """A value or None. A field that is absent is None, so older files can lack one of these."""

    def __init__(self, kind: Kind) -> None:
        self.parts = (kind,)

    def write(self, value: Any, writer: Writer) -> Any:
        return None if value is None else self.parts[0].write(value, writer)

    def read(self, data: Any, reader: Reader, sizes: Sizes) -> Any:
        return None if data is None else self.parts[0].read(data, reader, sizes)


class Record(Kind):
    """An instance of `kind`, written as {"type": name, field: value, ...}.

    Args:
        check: given a new instance and its `Sizes`, refuses what no query could rely on.
        get, join: how to get those fields that are no attributes, and to make an instance from
            all by name. Without `join`, the fields must be exactly the dataclass's or tuple's.
    """

    def __init__(
        self,
        name: str,
        kind: type,
        fields: dict[str, Kind],
        check: Callable[[Any, Sizes], None] | None = None,
        get: dict[str, Callable[[Any], Any]] | None = None,
        join: Callable[..., Any] | None = None,
    ) -> None:
        self.name, self.kind, self.fields, self.check = name, kind, fields, check
        self.get = {key: attrgetter(key) for key in fields} | (get or {})
        self.join, self.parts = join or kind, tuple(fields.values())
        self.strays = set() if join else set(fields) ^ set(_attributes(kind))

    def records(self) -> Iterator[Record]:
        yield self
        yield from super().records()

    def write(self, value: Any, writer: Writer) -> Any:
        if not isinstance(value, self.kind):
            raise Unsaveable(value)
        if self.strays:
            raise NotImplementedError(f"the record {self.name!r} is out of step: {self.strays}")
        data = {key: kind.write(self.get[key](value), writer) for key, kind in self.fields.items()}
        return {"type": self.name} | data

    def read(self, data: Any, reader: Reader, sizes: Sizes) -> Any:
        require(type(data) is dict and data.get("type") == self.name, f"must be a {self.name}")
        if unknown := data.keys() - self.fields.keys() - {"type"}:
            raise ValueError(f"a {self.name} has no {reprlib.repr(min(unknown))}")
        own, values = {"d": reader.layout.domain.dimension}, {}
        for key, kind in self.fields.items():
            try:
                values[key] = kind.read(data.get(key), reader, own)
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from None
        value = self.join(**values)
        if self.check:
            self.check(value, own)
        return value


class Either(Kind):
    """One of several records."""

    def __init__(self, *choices: Record) -> None:
        self.parts = self.choices = choices

    def write(self, value: Any, writer: Writer) -> Any:
        for choice in self.choices:
            if isinstance(value, choice.kind):
                return choice.write(value, writer)
        raise Unsaveable(value)

    def read(self, data: Any, reader: Reader, sizes: Sizes) -> Any:
        for choice in self.choices:
            if type(data) is dict and data.get("type") == choice.name:
                return choice.read(data, reader, sizes)
        raise ValueError(f"must be one of {[choice.name for choice in self.choices]}")


class _Layout(Kind):
    """The layout, which all the records of a file share: it stands once, beside them."""

    def write(self, value: Layout, writer: Writer) -> None:
        writer.layout = writer.layout or layouts.describe(value.base)

    def read(self, data: Any, reader: Reader, sizes: Sizes) -> Layout:
        return reader.layout


def _attributes(kind: type) -> list[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(vars(kind)["_fields"])


def whole(low: int, high: int) -> Plain:
    """A whole number within limits."""
    return Plain(int, lambda n: low <= n <= high)


FLAG, TEXT, LAYOUT = Plain(bool), Plain(str), _Layout()
REAL, POSITIVE = Real(), Real(lambda x: 0 < x < math.inf)
