"""Autograd for the fused ops.

The kernels give first derivatives. A backward pass that is itself to be differentiated
(`create_graph=True`) goes through the reference instead, so derivatives of every order are right.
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


def spread(flat: Tensor, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """Views of a flat gradient in the shapes of the wanted `tensors`; None for the others."""
    sizes = [tensor.numel() for tensor, want in zip(tensors, wanted, strict=True) if want]
    # The unsafe split is cheaper than views that autograd tracks, but vmap has no rule for it.
    pieces = iter(flat.split(sizes) if is_batched(flat) else flat.unsafe_split_with_sizes(sizes))
    return [
        None if not want else next(pieces) if tensor.ndim == 1 else next(pieces).view_as(tensor)
        for tensor, want in zip(tensors, wanted, strict=True)
    ]


def through_torch(
    function: Any, tensors: Sequence[Any], wanted: Sequence[bool], cotangent: Tensor
) -> list[Tensor | None]:
    """The gradients of `function(*tensors)`, differentiable if autograd is recording."""
    recording = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep apart the uses of a tied tensor, which autograd will add up itself.
        aliases = [t.view_as(t) if want else t for t, want in zip(tensors, wanted, strict=True)]
        out = function(*aliases)
    if not out.requires_grad:
        return [None] * len(tensors)
    chosen = [alias for alias, want in zip(aliases, wanted, strict=True) if want]
    gradients = iter(
        torch.autograd.grad(out, chosen, cotangent, create_graph=recording, allow_unused=True)
    )
    return [next(gradients) if want else None for want in wanted]


def is_batched(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)


def take_apart(out: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
    """The value [N, O], first-order [N, O, F] and second-order [N, O, K] streams of a jet."""
    return out[:, 0].clone(), out[:, 1 : 1 + first].mT.clone(), out[:, 1 + first :].mT.clone()


class JetForward(torch.autograd.Function):
    """The op `jet_forward`. With `apart` it includes `take_apart`, at no cost in nodes."""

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
        out = ops.call("jet_forward", tensors, codes, streams, coefficients, plan)
        if not apart:
            return out
        # Unlike views, these may be changed in place, which is safe as nothing else reads `out`.
        value, *rest = out.mT.unsafe_split_with_sizes([1, plan[0], out.shape[1] - 1 - plan[0]], 2)
        return value.squeeze_(2), *rest

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor, *rest: Tensor) -> tuple[Tensor | None, ...]:
        if rest:
            cotangent = torch.stack([cotangent, *rest[0].unbind(2), *rest[1].unbind(2)], dim=1)
        codes, plan, saved = ctx.codes, ctx.plan, ctx.saved_tensors
        coefficients, streams, *tensors = saved
        needed = ctx.needs_input_grad[3:]
        sideways, inward, *wanted = needed
        # `jet_backward` has no gradient in the coefficients, and takes one cotangent at a time.
        if sideways or torch.is_grad_enabled() or is_batched(cotangent):

            def by_torch(coefficients: Tensor | None, streams: Tensor, *tensors: Tensor) -> Tensor:
                products = tuple(zip(plan[2::3], plan[3::3], plan[4::3], strict=True))
                seeds = Seeds(streams, plan[0], products, coefficients)
                return reference.jet_forward(Layers.from_ops(tensors, codes), seeds)

            return None, None, None, *through_torch(by_torch, saved, needed, cotangent)
        flat, pulled = ops.call(
            "jet_backward", tensors, codes, wanted, inward, streams, coefficients, plan, cotangent
        )
        return None, None, None, None, pulled if inward else None, *spread(flat, tensors, wanted)


def _jet_forward_with_autograd(
    tensors: Sequence[Tensor],
    codes: list[int],
    streams: Tensor,
    coefficients: Tensor | None,
    plan: list[int],
) -> Tensor:
    return JetForward.apply(False, codes, plan, coefficients, streams, *tensors)


ops.library.impl("jet_forward", _jet_forward_with_autograd, "Autograd")


class LossAndGradient(torch.autograd.Function):
    """The op `loss_and_gradient`, whose forward pass has computed the gradient already."""

    @staticmethod
    def forward(
        ctx: Any,
        codes: list[int],
        batches: Sequence[Batch],
        flattened: tuple[list[Tensor | None], list[int]],
        *tensors: Tensor,
    ) -> Tensor:
        ctx.codes, ctx.batches = codes, batches
        ctx.wanted = wanted = list(ctx.needs_input_grad[3:])
        loss, gradient = ops.call("loss_and_gradient", tensors, codes, wanted, *flattened)
        ctx.save_for_backward(gradient, *tensors)
        return loss

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        gradient, *tensors = ctx.saved_tensors
        if torch.is_grad_enabled():

            def by_torch(*tensors: Tensor) -> Tensor:
                return reference.loss_and_gradient(Layers.from_ops(tensors, ctx.codes), ctx.batches)

            return None, None, None, *through_torch(by_torch, tensors, ctx.wanted, cotangent)
        return None, None, None, *spread(gradient * cotangent, tensors, ctx.wanted)


def apply(function: type[torch.autograd.Function], *arguments: Any) -> Any:
    """`function.apply`, less its Python wrapper for `torch.func`, which never gets this far."""
    if torch.compiler.is_compiling():
        return function.apply(*arguments)
    return super(torch.autograd.Function, function).apply(*arguments)  # type: ignore[misc]
