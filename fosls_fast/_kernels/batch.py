"""What the kernels take at each point: an input jet, and rows that are affine in the output jet."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


def _check(name: str, tensor: Tensor, shape: tuple[int | str, ...], like: Tensor) -> None:
    """A string in `shape` stands for any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    if tensor.ndim != len(shape) or any(
        not isinstance(want, str) and want != got
        for want, got in zip(shape, tensor.shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}]; got {list(tensor.shape)}")
    if tensor.dtype != like.dtype or tensor.device != like.device:
        raise ValueError(
            f"{name} must be {like.dtype} on {like.device}, as the streams are; "
            f"got {tensor.dtype} on {tensor.device}"
        )


def as_pairs(second: Iterable[tuple[int, int]], inputs: int) -> list[tuple[int, int]]:
    try:
        pairs = [(operator.index(i), operator.index(j)) for i, j in second]
    except (TypeError, ValueError):
        raise TypeError(
            f"second must be a list of pairs of axes such as [(0, 0), (0, 1)]; got {second!r}"
        ) from None
    if any(not -inputs <= axis < inputs for pair in pairs for axis in pair):
        raise ValueError(f"second must name axes from 0 to {inputs - 1}; got {pairs}")
    return [(i % inputs, j % inputs) for i, j in pairs]


@dataclass(frozen=True, eq=False)
class Seeds:
    """The jet that enters a network, as `streams` [N, S, D].

    Stream 0 is the value, streams 1 to `first` are first order, and the rest are second order.
    An activation σ maps a layer's streams z to

        h_0 = σ(z_0),    h_s = σ'(z_0) z_s,    h_k = σ'(z_0) z_k + σ''(z_0) Σ_t c_t z_a z_b,

    summed over the t with `products[t] == (k, a, b)`; c is `coefficients` [N, T], or ones.
    So one stream carries a whole operator: for u_t - α u_xx, seed it with e_t and take c = -α.
    """

    streams: Tensor
    first: int
    products: tuple[tuple[int, int, int], ...] = ()
    coefficients: Tensor | None = None

    def __post_init__(self) -> None:
        _check("streams", self.streams, ("N", "S", "D"), self.streams)
        points, count, _ = self.streams.shape
        if not 0 <= self.first < count:
            raise ValueError(f"first must be from 0 to {count - 1}; got {self.first}")
        for k, a, b in self.products:
            if not (self.first < k < count and 1 <= a <= self.first and 1 <= b <= self.first):
                raise ValueError(
                    "each of products must name a second-order stream, then two of the "
                    f"{self.first} first-order ones, of {count} in all; got {(k, a, b)}"
                )
        if self.coefficients is not None:
            _check("coefficients", self.coefficients, (points, len(self.products)), self.streams)

    @staticmethod
    def values(x: Tensor) -> Seeds:
        """The value alone, at points `x` [N, D]."""
        _check("x", x, ("N", "D"), x)
        return Seeds(x[:, None], 0)

    @staticmethod
    def axes(x: Tensor, second: Iterable[tuple[int, int]] = ()) -> Seeds:
        """The value at `x` [N, D], ∂_i for each axis, and ∂_i ∂_j for each pair in `second`."""
        _check("x", x, ("N", "D"), x)
        points, inputs = x.shape
        pairs = as_pairs(second, inputs)
        directions = torch.eye(inputs + len(pairs), inputs, dtype=x.dtype, device=x.device)
        streams = torch.cat([x[:, None], directions.expand(points, -1, -1)], dim=1)
        products = tuple((1 + inputs + k, 1 + i, 1 + j) for k, (i, j) in enumerate(pairs))
        return Seeds(streams, inputs, products)

    @property
    def plan(self) -> list[int]:
        """The structure as the ops take it: `first`, the number of products, then each product."""
        return [self.first, len(self.products), *[i for term in self.products for i in term]]

    def __len__(self) -> int:
        return self.streams.shape[0]

    def __getitem__(self, points: slice | Tensor) -> Seeds:
        coefficients = None if self.coefficients is None else self.coefficients[points]
        return Seeds(self.streams[points], self.first, self.products, coefficients)

    def to(
        self, dtype: torch.dtype | None = None, device: torch.device | str | None = None
    ) -> Seeds:
        """These seeds in `dtype` on `device`, laid out as the kernels read them."""
        coefficients = self.coefficients
        if coefficients is not None:
            coefficients = coefficients.to(device, dtype).contiguous()
        streams = self.streams.to(device, dtype).contiguous()
        return Seeds(streams, self.first, self.products, coefficients)


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows r[n, r] = Σ_{s, o} a[n, r, s, o] out[n, s, o] - b[n, r] of a network's output jet."""

    seeds: Seeds
    a: Tensor
    b: Tensor

    def __post_init__(self) -> None:
        streams = self.seeds.streams
        points, count, _ = streams.shape
        _check("a", self.a, (points, "R", count, "O"), streams)
        _check("b", self.b, (points, self.a.shape[1]), streams)

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, points: slice | Tensor) -> Batch:
        return Batch(self.seeds[points], self.a[points], self.b[points])

    def to(
        self, dtype: torch.dtype | None = None, device: torch.device | str | None = None
    ) -> Batch:
        """This batch in `dtype` on `device`, laid out as the kernels read it."""
        a, b = (tensor.to(device, dtype).contiguous() for tensor in (self.a, self.b))
        return Batch(self.seeds.to(dtype, device), a, b)

    def times(self, factors: Tensor) -> Batch:
        """This batch with its rows scaled by one factor, or one for each of the R."""
        return Batch(self.seeds, self.a * factors[:, None, None], self.b * factors)

    def rows(self, out: Tensor) -> Tensor:
        """The rows [N, R] of an output jet [N, S, O]."""
        return (self.a * out[:, None]).sum((2, 3)) - self.b
