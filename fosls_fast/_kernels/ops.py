"""The extension's functions as torch ops, `torch.ops.fosls_fast.*`.

A network is `parameters`, each weight followed by its bias if it has one, with the `activations`
codes. `wanted` flags the parameters to differentiate in. `batches` holds streams, coefficients,
a and b for each batch, and `plan` holds `Seeds.plan` for each. The extension checks all of it.
Only `jet_forward` is differentiable, by the rule in autograd.py.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .backend import native, target
from .cuda import upload

library = torch.library.Library("fosls_fast", "DEF")
_KERNELS: dict[str, Callable[..., Any]] = {}

Tensors = Sequence[Tensor]
Optionals = Sequence[Tensor | None]
Codes = Sequence[int]
Flags = Sequence[bool]


def _op(
    schema: str, fake: Callable[..., Any], differentiable: bool = False
) -> Callable[[Callable[..., Any]], Any]:
    """Register a kernel. Directly, as `torch.library.custom_op` costs several times more a call."""

    def register(kernel: Callable[..., Any]) -> Any:
        name = library.define(schema)
        library.impl(name, kernel, "CompositeExplicitAutograd")
        if not differentiable:
            library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"fosls_fast::{name}", fake, lib=library)
        _KERNELS[name] = kernel
        return getattr(torch.ops.fosls_fast, name).default

    return register


def call(name: str, *arguments: Any) -> Any:
    """Run an op below autograd. A small step notices the dispatcher, so only tracers get it."""
    if torch.compiler.is_dynamo_compiling():
        return getattr(torch.ops.fosls_fast, name)(*arguments)
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        with torch._C._AutoDispatchBelowAutograd():
            return getattr(torch.ops.fosls_fast, name)(*arguments)
    return _KERNELS[name](*arguments)


def _count(parameters: Tensors, wanted: Flags) -> int:
    return sum([p.numel() for p, want in zip(parameters, wanted, strict=True) if want])


def _new_jet_forward(parameters: Tensors, activations: Codes, streams: Tensor, *_: Any) -> Tensor:
    return streams.new_empty(*streams.shape[:2], parameters[-1].shape[0])


@_op(
    "jet_forward(Tensor[] parameters, int[] activations, Tensor streams, Tensor? coefficients, "
    "int[] plan) -> Tensor",
    _new_jet_forward,
    differentiable=True,
)
def jet_forward(
    parameters: Tensors,
    activations: Codes,
    streams: Tensor,
    coefficients: Tensor | None,
    plan: Codes,
) -> Tensor:
    """The output jet."""
    out = _new_jet_forward(parameters, activations, streams)
    native.jet_forward(target(out), parameters, activations, streams, coefficients, plan, out)
    return out


def _new_jet_backward(
    parameters: Tensors, activations: Codes, wanted: Flags, inward: bool, streams: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    gradient = streams.new_empty(_count(parameters, wanted))
    return gradient, streams.new_empty(streams.shape if inward else 0)


@_op(
    "jet_backward(Tensor[] parameters, int[] activations, bool[] wanted, bool inward, "
    "Tensor streams, Tensor? coefficients, int[] plan, Tensor cotangent) -> (Tensor, Tensor)",
    _new_jet_backward,
)
def jet_backward(
    parameters: Tensors,
    activations: Codes,
    wanted: Flags,
    inward: bool,
    streams: Tensor,
    coefficients: Tensor | None,
    plan: Codes,
    cotangent: Tensor,
) -> tuple[Tensor, Tensor]:
    """The backward of `jet_forward`: the flat parameter gradient and, if `inward`, the streams'."""
    gradient, pulled = _new_jet_backward(parameters, activations, wanted, inward, streams)
    inputs = parameters, activations, wanted, streams, coefficients, plan, cotangent
    outputs = gradient, pulled if inward else None
    native.jet_backward(target(gradient), *inputs, *outputs)
    return gradient, pulled


def _new_loss_and_gradient(
    parameters: Tensors, activations: Codes, wanted: Flags, *_: Any
) -> tuple[Tensor, Tensor]:
    return parameters[0].new_empty(()), parameters[0].new_empty(_count(parameters, wanted))


_ROWS = "(Tensor[] parameters, int[] activations, bool[] wanted, Tensor?[] batches, int[] plan)"


@_op(f"loss_and_gradient{_ROWS} -> (Tensor, Tensor)", _new_loss_and_gradient)
def loss_and_gradient(
    parameters: Tensors, activations: Codes, wanted: Flags, batches: Optionals, plan: Codes
) -> tuple[Tensor, Tensor]:
    """Σ r² and its flat gradient."""
    loss, gradient = _new_loss_and_gradient(parameters, activations, wanted)
    native.loss_and_gradient(
        target(loss), parameters, activations, wanted, batches, plan, loss, gradient
    )
    return loss, gradient


def _new_jacobian(
    parameters: Tensors, activations: Codes, wanted: Flags, batches: Sequence[Any], *_: Any
) -> tuple[Tensor, Tensor]:
    b = batches[3]
    return b.new_empty(b.shape), b.new_empty(*b.shape, _count(parameters, wanted))


@_op(f"jacobian{_ROWS} -> (Tensor, Tensor)", _new_jacobian)
def jacobian(
    parameters: Tensors, activations: Codes, wanted: Flags, batches: Optionals, plan: Codes
) -> tuple[Tensor, Tensor]:
    """The rows [N, R] of one batch and their Jacobian [N, R, P]."""
    r, matrix = _new_jacobian(parameters, activations, wanted, batches)
    native.jacobian(target(r), parameters, activations, wanted, batches, plan, r, matrix)
    return r, matrix


@_op("gram(Tensor matrix, Tensor(a!) out) -> ()", lambda matrix, out: None)
def gram(matrix: Tensor, out: Tensor) -> None:
    """Add JᵀJ to the lower triangle of `out`."""
    dense = out.contiguous()
    native.gram(target(out), matrix, dense)
    if dense is not out:
        out.copy_(dense)


@_op("cholesky(Tensor matrix) -> Tensor", lambda matrix: matrix.new_empty(matrix.shape))
def cholesky(matrix: Tensor) -> Tensor:
    """The lower triangle of the Cholesky factor, which ends in NaN if there is none."""
    out = matrix.new_empty(matrix.shape)
    native.cholesky(target(out), matrix, out)
    return out


class Program:
    """A program of csrc/program.h. It is no torch op: tracers take the way through torch."""

    def __init__(self, code: Sequence[Any]) -> None:
        self.code, self._checked = code, native.Program(*code)
        self._images: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def run(
        self, uniforms: Tensors, inputs: Tensors, outputs: Tensors, sums: Tensor | None = None
    ) -> None:
        where = target(inputs[0], programs=True)
        image = self._image(where, inputs[0])
        native.run(where, self._checked, uniforms, inputs, outputs, sums, image)

    def between(
        self,
        parameters: Tensors,
        activations: Codes,
        wanted: Flags,
        seeds: tuple[Tensor, Tensor, Codes],
        data: Tensor,
        extra: Tensor,
        pulled: Tensor | None = None,
    ) -> Tensor:
        """Run as the formula of a perceptron's loss. Gives the flat gradient, then the loss.

        `pulled` takes the gradient in the seeds' streams.
        """
        where, flat = target(data), data.new_empty(_count(parameters, wanted) + 1)
        formula = self._checked, self._image(where, data), data, extra
        native.formula_and_gradient(
            where, parameters, activations, wanted, *seeds, *formula, flat[-1], flat[:-1], pulled
        )
        return flat

    def _image(self, where: Sequence[Any], like: Tensor) -> Tensor | None:
        kind = like.device, like.dtype
        if where[0].startswith("cuda") and kind not in self._images:
            self._images[kind] = upload(self._checked, *kind)
        return self._images.get(kind)
