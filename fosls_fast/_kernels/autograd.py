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


def take_apart(out: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
    """The value [N, O], first-order [N, O, F] and second-order [N, O, K] streams of a jet."""
    # Unlike views, these may be changed in place, which is safe as nothing else reads `out`.
    value, *rest = out.mT.unsafe_split_with_sizes([1, first, out.shape[1] - 1 - first], 2)
    return value.squeeze_(2), rest[0], rest[1]


class Push(torch.autograd.Function):
    """The op `push`. With `apart` it includes `take_apart`, which spares three nodes and a copy."""

    @staticmethod
    def forward(
        ctx: Any,
        apart: bool,
        codes: list[int],
        plan: list[int],
        coefficients: Tensor | None,
        streams: Tensor,
        *tensors: Tensor,
    ) -> Any:
        ctx.codes, ctx.plan = codes, plan
        ctx.save_for_backward(coefficients, streams, *tensors)
        out = ops.call("push", tensors, codes, streams, coefficients, plan)
        return take_apart(out, plan[0]) if apart else out

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor, *rest: Tensor) -> tuple[Tensor | None, ...]:
        if rest:
            cotangent = torch.stack([cotangent, *rest[0].unbind(2), *rest[1].unbind(2)], dim=1)
        codes, plan, saved = ctx.codes, ctx.plan, ctx.saved_tensors
        coefficients, streams, *tensors = saved
        needed = ctx.needs_input_grad[3:]
        sideways, inward, *wanted = needed
        if sideways or torch.is_grad_enabled():  # `pull` has no gradient in the coefficients

            def twin(coefficients: Tensor | None, streams: Tensor, *tensors: Tensor) -> Tensor:
                products = tuple(zip(plan[2::3], plan[3::3], plan[4::3], strict=True))
                seeds = Seeds(streams, plan[0], products, coefficients)
                return reference.push(Layers.from_ops(tensors, codes), seeds)

            return None, None, None, *_through_twin(twin, saved, needed, cotangent)
        flat, pulled = ops.call(
            "pull", tensors, codes, wanted, inward, streams, coefficients, plan, cotangent
        )
        return None, None, None, None, pulled if inward else None, *_spread(flat, tensors, wanted)


def _push_with_autograd(
    tensors: Sequence[Tensor],
    codes: list[int],
    streams: Tensor,
    coefficients: Tensor | None,
    plan: list[int],
) -> Tensor:
    return Push.apply(False, codes, plan, coefficients, streams, *tensors)


ops.library.impl("push", _push_with_autograd, "Autograd")


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: Layers, batches: Sequence[Batch], *tensors: Tensor) -> Tensor:
        wanted = [tensor.requires_grad for tensor in layers.tensors]
        loss, gradient = ops.call("squares", tensors, layers.codes, wanted, *flatten(batches))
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
