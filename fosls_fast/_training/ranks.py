"""Sums over the ranks of `torch.distributed`, among which points are split."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad

from .._kernels.nested import gradients, leaves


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

    def total(self, part: Tensor) -> Tensor:
        """The sum of a scalar over the ranks, with all the derivatives of that sum."""
        if self.count == 1:
            return part
        if torch._C._are_functorch_transforms_active():
            raise RuntimeError(
                "torch.func cannot see through a sum over ranks; build the loss with "
                "distributed=False"
            )
        part, tangent = forward_ad.unpack_dual(part)
        wanted = leaves([part])
        # The gradient travels with the value, so a plain backward needs no second exchange.
        slopes = gradients(part, wanted)
        packed = self.add(torch.cat([t.detach().flatten().to(part) for t in (part, *slopes)]))
        total = _Sum.apply(_Part(self, part, wanted, packed[1:]), packed[0], *wanted)
        return total if tangent is None else forward_ad.make_dual(total, self.add(tangent.clone()))


class _Part(NamedTuple):
    """A rank's own term of a sum, with its graph down to the `inputs`."""

    ranks: Ranks
    value: Tensor
    inputs: Sequence[Tensor]
    gradient: Tensor | None = None  # of the whole sum, flat, if that is a scalar and it is known


class _Sum(torch.autograd.Function):
    """A sum over the ranks, as a function of inputs that are the same on all of them.

    Its backward is the sum of the parts' backwards, which is again such a function.
    """

    @staticmethod
    def forward(ctx: Any, part: _Part, total: Tensor, *inputs: Tensor) -> Tensor:
        ctx.part = part
        ctx.save_for_backward(*inputs)
        return total.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        part, inputs = ctx.part, ctx.saved_tensors
        if part.gradient is not None and not torch.is_grad_enabled():
            flat = cotangent * part.gradient
        else:
            own = cotangent.detach().requires_grad_()
            with torch.enable_grad():
                slopes = gradients(part.value, part.inputs, own, create_graph=True)
                flat = torch.cat([slope.flatten().to(own) for slope in slopes])
            below = _Part(part.ranks, flat, [*part.inputs, own])
            flat = _Sum.apply(below, part.ranks.add(flat.detach().clone()), *inputs, cotangent)
        pieces = flat.split([tensor.numel() for tensor in inputs])
        return None, None, *(p.view(t.shape).to(t) for p, t in zip(pieces, inputs, strict=True))
