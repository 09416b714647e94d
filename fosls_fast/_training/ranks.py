"""Sums over the ranks of `torch.distributed`, among which points are split."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    """This process's place among `count` of them. With one, every method does nothing."""

    rank: int = 0
    count: int = 1

    @staticmethod
    def world() -> Ranks:
        """The default process group, if there is one."""
        if dist.is_available() and dist.is_initialized():
            return Ranks(dist.get_rank(), dist.get_world_size())
        return Ranks()

    def share(self, n: int) -> range:
        """This rank's part of n items."""
        return range(n * self.rank // self.count, n * (self.rank + 1) // self.count)

    def add(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place."""
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def agree(self, tensors: Sequence[Tensor]) -> None:
        """Give every rank the first one's values."""
        if self.count > 1:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), 0)

    def total(self, part: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """The sum of a scalar over the ranks, with the gradient of that sum, in one exchange."""
        if self.count == 1:
            return part
        wanted = [p for p in parameters if p.requires_grad and torch.is_grad_enabled()]
        if not wanted:
            return self.add(part.detach().clone())
        if part.requires_grad:
            slopes = torch.autograd.grad(part, wanted, materialize_grads=True)
        else:  # this rank has no points
            slopes = tuple(torch.zeros_like(p) for p in wanted)
        packed = self.add(torch.cat([t.detach().flatten() for t in (part, *slopes)]))
        return _Known.apply(packed, *wanted)


class _Known(torch.autograd.Function):
    """A scalar whose gradient is already known; `packed` holds the one and then the other."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, *parameters: Tensor) -> Tensor:
        ctx.gradient, ctx.shapes = packed[1:], [p.shape for p in parameters]
        return packed[0].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        parts = (cotangent * ctx.gradient).split([shape.numel() for shape in ctx.shapes])
        return None, *(part.view(shape) for part, shape in zip(parts, ctx.shapes, strict=True))
