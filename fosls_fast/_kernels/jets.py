"""A network's outputs with their input derivatives."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

Axes = tuple[int, ...]  # a partial derivative, by its axes in ascending order; () is the value


def as_axes(given: Iterable[int], inputs: int, name: str) -> Axes:
    """A user's name for a derivative, checked."""
    try:
        axes = [operator.index(axis) for axis in given]
    except TypeError:
        raise TypeError(
            f"{name} must give each derivative by its axes, such as (0, 0, 1); got {given!r}"
        ) from None
    if any(not -inputs <= axis < inputs for axis in axes):
        raise ValueError(f"{name} must name axes from 0 to {inputs - 1}; got {tuple(axes)}")
    return tuple(sorted(axis % inputs for axis in axes))


class _Fields(NamedTuple):
    value: Tensor
    first: Tensor
    second: Tensor


class Jet(_Fields):
    """`value` [N, O], `first` [N, O, D] and `second` [N, O, K] derivatives; any other by `d`."""

    pairs: Sequence[Axes] = ()  # those in `second`
    source: Callable[[Axes], Tensor] | None = None  # gives the derivatives that no field holds

    def d(self, *axes: int) -> Tensor:
        """The derivative [N, O] along these axes: `d(0, 0, 1)` is ∂₀∂₀∂₁."""
        wanted = as_axes(axes, self.first.shape[2], "d")
        if len(wanted) < 2:
            return self.first[:, :, wanted[0]] if wanted else self.value
        if wanted in self.pairs:
            return self.second[:, :, self.pairs.index(wanted)]
        if self.source is None:
            raise ValueError(f"this jet does not hold the derivative along {wanted}")
        return self.source(wanted)


class LazyJet(Jet):
    """A jet that asks its `source` for each derivative when that is first read."""

    source: Callable[[Axes], Tensor]
    inputs: int

    @staticmethod
    def of(source: Callable[[Axes], Tensor], inputs: int, pairs: Sequence[Axes] = ()) -> LazyJet:
        jet = tuple.__new__(LazyJet, (None, None, None))
        jet.source, jet.inputs, jet.pairs = source, inputs, pairs
        return jet

    def __new__(cls, *fields: Tensor) -> Any:  # as torch's pytrees and `copy` rebuild a tuple
        return Jet(*fields)

    def d(self, *axes: int) -> Tensor:
        return self.source(as_axes(axes, self.inputs, "d"))

    @property
    def value(self) -> Tensor:  # type: ignore[override]
        return self.source(())

    @cached_property
    def first(self) -> Tensor:  # type: ignore[override]
        return torch.stack([self.source((i,)) for i in range(self.inputs)], 2)

    @cached_property
    def second(self) -> Tensor:  # type: ignore[override]
        parts = [self.source(pair) for pair in self.pairs]
        return torch.stack(parts, 2) if parts else self.value[:, :, None][:, :, :0]

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.value, self.first, self.second))

    def __getitem__(self, index: Any) -> Any:
        return (*self,)[index]

    def _replace(self, **fields: Tensor) -> Any:  # type: ignore[misc, override]
        return Jet(*self)._replace(**fields)

    def __repr__(self) -> str:
        return repr(Jet(*self))
