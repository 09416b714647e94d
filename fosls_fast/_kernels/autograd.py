"""Autograd for the fused ops.

The kernels give first derivatives. A backward pass that is itself to be differentiated
(`create_graph=True`) goes through the twins instead, so derivatives of every order are right.
"""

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
    chosen = [tensor for tensor, want in zip(tensors, wanted, strict=True) if want]
    if torch.compiler.is_compiling():
        pieces = flat.split([tensor.numel() for tensor in chosen])
        views = iter([piece.view_as(t) for piece, t in zip(pieces, chosen, strict=True)])
    else:  # the same in one call, which a small step notices
        views = iter(torch._utils._unflatten_dense_tensors(flat, chosen))
    return [next(views) if want else None for want in wanted]


def _through_twin(
    twin: Any, tensors: Sequence[Tensor], wanted: Sequence[bool], cotangent: Tensor
) -> list[Tensor | None]:
    """The differentiable gradients of `twin(*tensors)`."""
    # Aliases keep apart the uses of a tied tensor, which autograd will add up itself.
    aliases = [tensor.view_as(tensor) for tensor in tensors]
    chosen = [alias for alias, want in zip(aliases, wanted, strict=True) if want]
    gradients = iter(torch.autograd.grad(twin(*aliases), chosen, cotangent, create_graph=True))
    return [next(gradients) if want else None for want in wanted]


class Push(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layers: Layers, seeds: Seeds, streams: Tensor, *tensors: Tensor
    ) -> Tensor:
        ctx.layers, ctx.seeds = layers, seeds
        ctx.save_for_backward(seeds.coefficients, streams, *tensors)
        return ops.push(tensors, layers.codes, streams, seeds.coefficients, seeds.plan)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        layers, seeds = ctx.layers, ctx.seeds
        coefficients, streams, *tensors = ctx.saved_tensors
        inward, *wanted = ctx.needs_input_grad[2:]
        if torch.is_grad_enabled():

            def twin(streams: Tensor, *tensors: Tensor) -> Tensor:
                return reference.push(
                    layers.holding(tensors),
                    Seeds(streams, seeds.first, seeds.products, coefficients),
                )

            return (
                None,
                None,
                *_through_twin(twin, [streams, *tensors], [inward, *wanted], cotangent),
            )
        flat, pulled = ops.pull(
            tensors, layers.codes, wanted, inward, streams, coefficients, seeds.plan, cotangent
        )
        return None, None, pulled if inward else None, *_spread(flat, tensors, wanted)


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: Layers, batches: Sequence[Batch], *tensors: Tensor) -> Tensor:
        wanted = [tensor.requires_grad for tensor in layers.tensors]
        loss, gradient = ops.squares(tensors, layers.codes, wanted, *flatten(batches))
        ctx.layers, ctx.batches, ctx.wanted = layers, batches, wanted
        ctx.save_for_backward(gradient, *tensors)
        return loss

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        gradient, *tensors = ctx.saved_tensors
        if torch.is_grad_enabled():

            def twin(*tensors: Tensor) -> Tensor:
                return reference.squares(ctx.layers.holding(tensors), ctx.batches)

            return None, None, *_through_twin(twin, tensors, ctx.wanted, cotangent)
        return None, None, *_spread(gradient * cotangent, tensors, ctx.wanted)
