"""Autograd for the fused ops.

The kernels give first derivatives. A backward pass that is itself to be differentiated
(`create_graph=True`) goes through the twins instead, so derivatives of every order are right.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import ops, reference
from .batch import Batch, Seeds
from .network import Layers


def flatten(batches: Sequence[Batch]) -> tuple[list[Tensor | None], list[int]]:
    """The `batches` and `plan` arguments of the ops."""
    tensors: list[Tensor | None] = []
    plan: list[int] = []
    for batch in batches:
        tensors += batch.seeds.streams, batch.seeds.coefficients, batch.a, batch.b
        plan += batch.seeds.plan
    return tensors, plan


def _spread(flat: Tensor, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """Views of a flat gradient in the shapes of the wanted `tensors`; None for the others."""
    shapes = [tensor.shape for tensor, want in zip(tensors, wanted, strict=True) if want]
    pieces = flat.split_with_sizes([math.prod(shape) for shape in shapes])
    views = iter([p if len(s) == 1 else p.view(*s) for p, s in zip(pieces, shapes, strict=True)])
    return [next(views) if want else None for want in wanted]


def _through_twin(
    twin: Any, tensors: Sequence[Any], wanted: Sequence[bool], cotangent: Tensor
) -> list[Tensor | None]:
    """The gradients of `twin(*tensors)`, differentiable if autograd is recording."""
    recording = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep apart the uses of a tied tensor, which autograd will add up itself.
        aliases = [t.view_as(t) if want else t for t, want in zip(tensors, wanted, strict=True)]
        out = twin(*aliases)
    chosen = [alias for alias, want in zip(aliases, wanted, strict=True) if want]
    gradients = iter(
        torch.autograd.grad(out, chosen, cotangent, create_graph=recording, allow_unused=True)
    )
    return [next(gradients) if want else None for want in wanted]


class Push(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        codes: list[int],
        plan: list[int],
        coefficients: Tensor | None,
        streams: Tensor,
        *tensors: Tensor,
    ) -> Tensor:
        ctx.codes, ctx.plan = codes, plan
        ctx.save_for_backward(coefficients, streams, *tensors)
        with torch._C._AutoDispatchBelowAutograd():
            return ops.push(tensors, codes, streams, coefficients, plan)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        codes, plan, saved = ctx.codes, ctx.plan, ctx.saved_tensors
        coefficients, streams, *tensors = saved
        needed = ctx.needs_input_grad[2:]
        sideways, inward, *wanted = needed
        if sideways or torch.is_grad_enabled():  # `pull` has no gradient in the coefficients

            def twin(coefficients: Tensor | None, streams: Tensor, *tensors: Tensor) -> Tensor:
                products = tuple(zip(plan[2::3], plan[3::3], plan[4::3], strict=True))
                seeds = Seeds(streams, plan[0], products, coefficients)
                return reference.push(Layers.from_ops(tensors, codes), seeds)

            return None, None, *_through_twin(twin, saved, needed, cotangent)
        flat, pulled = ops.pull(
            tensors, codes, wanted, inward, streams, coefficients, plan, cotangent
        )
        return None, None, None, pulled if inward else None, *_spread(flat, tensors, wanted)


def push(
    tensors: Sequence[Tensor],
    codes: list[int],
    streams: Tensor,
    coefficients: Tensor | None,
    plan: list[int],
) -> Tensor:
    """What the op `push` does under autograd. Calling it directly saves one dispatch."""
    return Push.apply(codes, plan, coefficients, streams, *tensors)


ops.library.impl("push", push, "Autograd")


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: Layers, batches: Sequence[Batch], *tensors: Tensor) -> Tensor:
        wanted = [tensor.requires_grad for tensor in layers.tensors]
        loss, gradient = ops.squares(tensors, layers.codes, wanted, *flatten(batches))
        ctx.codes, ctx.batches, ctx.wanted = layers.codes, batches, wanted
        ctx.save_for_backward(gradient, *tensors)
        return loss

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        gradient, *tensors = ctx.saved_tensors
        if torch.is_grad_enabled():

            def twin(*tensors: Tensor) -> Tensor:
                return reference.squares(Layers.from_ops(tensors, ctx.codes), ctx.batches)

            return None, None, *_through_twin(twin, tensors, ctx.wanted, cotangent)
        return None, None, *_spread(gradient * cotangent, tensors, ctx.wanted)
