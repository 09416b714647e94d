"""Rows compressed into the batches that the kernels take, with as few streams as they allow."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._kernels import Batch, Jet, Layers, Seeds, jet_forward
from .derivatives import Pairs
from .rows import Rows


def compress(rows: Rows, inputs: Jet, pairs: Pairs) -> Batch:
    """The batch for rows in the jet of net(m(p)), given the jet `inputs` of m.

    A stream can carry any linear combination of derivatives. So where the rows apply fewer
    operators than they use derivatives, each operator gets a stream in place of each derivative:
    u_t - α u_xx takes the value, ∂_x and one more, and a condition on n·∇u takes two.
    """
    n, axes = len(rows.target), rows.first.shape[3]
    weights = torch.cat([rows.first, rows.second], 3)
    used = (weights != 0).any(0).tolist()
    # An operator is what one row does to one output; list the derivatives that each takes.
    operators = {
        (r, o): {j for j, use in enumerate(uses) if use}
        for r, row in enumerate(used)
        for o, uses in enumerate(row)
    }
    curved = sorted({j for taken in operators.values() for j in taken if j >= axes})
    crossed = {axis for j in curved for axis in pairs[j - axes]}  # streams that products read
    second = [key for key, taken in operators.items() if taken & set(curved)]
    if len(second) > len(curved):
        second = []
    others = {key: taken - crossed - set(curved) for key, taken in operators.items()}
    first = [key for key, taken in others.items() if taken and key not in second]
    remaining = {axis for key in first for axis in others[key]}
    if len(first) >= len(remaining):
        first, crossed = [], crossed | remaining

    # Each stream is one derivative (an int) or one operator (a pair).
    streams: list[int | tuple[int, int]] = [*sorted(crossed), *first, *(second or curved)]
    count = len(crossed) + len(first)
    basis = torch.cat([inputs.first, inputs.second], 2)
    seeds, products, coefficients = [inputs.value], [], []
    a = weights.new_zeros(n, len(used), 1 + len(streams), rows.value.shape[2])
    a[:, :, 0] = rows.value
    for s, stream in enumerate(streams, start=1):
        if isinstance(stream, int):
            a[:, :, s] = weights[..., stream]
            for r, o in first * (stream < axes) + second:
                a[:, r, s, o] = 0
            mix = {stream: weights.new_ones(n)}
        else:
            r, o = stream
            a[:, r, s, o] = 1
            mix = {j: weights[:, r, o, j] for j in sorted(operators[r, o]) if j < axes or s > count}
        seeds.append(torch.stack([c[:, None] * basis[:, :, j] for j, c in mix.items()]).sum(0))
        for j, c in mix.items():
            if j >= axes:
                left, right = (1 + streams.index(axis) for axis in pairs[j - axes])
                products.append((s, left, right))
                coefficients.append(c)
    factors = torch.stack(coefficients, 1) if second else None
    return Batch(Seeds(torch.stack(seeds, 1), count, tuple(products), factors), a, rows.target)


def structure(batch: Batch) -> object:
    """What batches must share to be joined."""
    seeds = batch.seeds
    return seeds.first, seeds.products, seeds.coefficients is None, batch.a.shape[1:]


def join(group: Sequence[Batch]) -> Batch:
    """One batch for several of the same structure."""
    if len(group) == 1:
        return group[0]
    seeds = [batch.seeds for batch in group]
    factors = [s.coefficients for s in seeds if s.coefficients is not None]
    streams, like = torch.cat([s.streams for s in seeds]), seeds[0]
    joined = Seeds(streams, like.first, like.products, torch.cat(factors) if factors else None)
    return Batch(joined, torch.cat([b.a for b in group]), torch.cat([b.b for b in group]))


def as_seeds(jet: Jet, pairs: Pairs) -> Seeds:
    """A stream for each derivative in `jet`."""
    axes = jet.first.shape[2]
    streams = torch.cat([jet.value[:, :, None], jet.first, jet.second], 2).mT
    products = tuple((1 + axes + k, 1 + i, 1 + j) for k, (i, j) in enumerate(pairs))
    return Seeds(streams, axes, products)


def as_jet(streams: Tensor, axes: int) -> Jet:
    """The inverse of `as_seeds`, for streams [N, S, O]."""
    return Jet(streams[:, 0], streams[:, 1 : 1 + axes].mT, streams[:, 1 + axes :].mT)


@torch.no_grad()
def compose(layers: Layers, inputs: Jet, pairs: Pairs, backend: str = "auto") -> Jet:
    """The jet of net(m(p)), given the jet `inputs` of m; both are float64 on the CPU."""
    seeds = as_seeds(inputs, pairs).to(layers.dtype, layers.device)
    return as_jet(jet_forward(layers, seeds, backend).to("cpu", torch.float64), seeds.first)
