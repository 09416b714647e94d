"""Derivatives of any torch function by torch alone: the oracle, and the way past the kernels."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .jets import Axes

ROWS_AT_ONCE = 1 << 14  # rows times points that one batched backward pass takes


def as_columns(out: Any, points: int) -> Tensor:
    """A network's result as [N, O]."""
    if not isinstance(out, Tensor) or len(shape := out.shape) not in (1, 2) or shape[0] != points:
        got = f"shape {list(out.shape)}" if isinstance(out, Tensor) else type(out).__name__
        raise ValueError(f"net must return [N, O] or [N] for N points; got {got} for {points}")
    return out[:, None] if len(shape) == 1 else out


class Nested:
    """The partial derivatives [N, O] of `net` at `x`, by nested autograd, each taken once."""

    def __init__(self, net: Callable[[Tensor], Tensor], x: Tensor) -> None:
        self._net = lambda x: as_columns(net(x), len(x))
        self._x, self._recording = x, torch.is_grad_enabled()
        self._known: dict[Axes, Tensor] = {}
        # Neither of these lets a tensor be made to require grad.
        self._by_jvp = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
        if not self._by_jvp:
            with torch.inference_mode(False), torch.enable_grad():
                self._x = variable(x)
                self._known[()] = self._net(self._x.clone())  # which the network may overwrite

    def __call__(self, axes: Axes) -> Tensor:
        if self._by_jvp:
            if axes not in self._known:
                self._known[axes] = self._forward(axes, self._x)
            return self._known[axes]
        with torch.inference_mode(False), torch.enable_grad():
            result = self._reverse(axes)
        return result if self._recording else result.detach()

    def _forward(self, axes: Axes, x: Tensor) -> Tensor:
        if not axes:
            return self._net(x.clone())
        along = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)[axes[0]].expand_as(x)
        return torch.func.jvp(partial(self._forward, axes[1:]), (x.contiguous(),), (along,))[1]

    def _reverse(self, axes: Axes) -> Tensor:
        if axes not in self._known:
            below = self._reverse(axes[:-1])
            slopes = [gradients(total, [self._x], create_graph=True)[0] for total in below.sum(0)]
            for i, slope in enumerate(torch.stack(slopes, 1).unbind(2)):
                self._known.setdefault(tuple(sorted((*axes[:-1], i))), slope.clone())
        return self._known[axes]


def variable(x: Tensor) -> Tensor:
    """A copy of `x` to differentiate in, which `leaves` does not take for a parameter."""
    x = x.clone().requires_grad_()
    x._is_point = True  # type: ignore[attr-defined]
    return x


def gradients(
    out: Tensor, inputs: Sequence[Tensor], cotangent: Tensor | None = None, **options: bool
) -> list[Tensor]:
    """`torch.autograd.grad` that keeps the graph, and gives zeros where there is no dependence."""
    if not out.requires_grad or not inputs:
        return [torch.zeros_like(tensor) for tensor in inputs]
    with unhooked(inputs):
        return [
            *torch.autograd.grad(out, inputs, cotangent, True, materialize_grads=True, **options)
        ]


@contextmanager
def unhooked(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Keep the tensors' hooks for the user's own backward pass."""
    saved = [(hooks, dict(hooks)) for t in tensors if (hooks := t._backward_hooks)]
    for hooks, _ in saved:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in saved:
            hooks.update(entries)


def leaves(tensors: Iterable[Tensor], stop: Iterable[Tensor] = ()) -> list[Tensor]:
    """The leaves that the `tensors` depend on, other than through those in `stop`."""
    found = {id(t): t for t in tensors if t.requires_grad and t.grad_fn is None}
    seen = {None, *(t.grad_fn for t in stop)}
    pending = [t.grad_fn for t in tensors][::-1]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if (leaf := getattr(node, "variable", None)) is not None:
                found.setdefault(id(leaf), leaf)
            pending += [below for below, _ in node.next_functions[::-1]]  # type: ignore[union-attr]
    return [leaf for leaf in found.values() if not hasattr(leaf, "_is_point")]


def pull_each(
    outs: Sequence[Tensor], cotangents: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Tensor:
    """The flat gradient [M, P] in `inputs` for each of M cotangents of the `outs`."""
    with unhooked(inputs):
        parts = torch.autograd.grad(
            outs, inputs, cotangents, True, allow_unused=True, is_grads_batched=True
        )
    like = cotangents[0]
    return torch.cat(
        [
            like.new_zeros(len(like), t.numel())
            if part is None
            else part.reshape(len(like), -1).to(like)
            for t, part in zip(inputs, parts, strict=True)
        ],
        1,
    )


def dense_jacobian(r: Tensor, parameters: Sequence[Tensor], rows: Tensor | None = None) -> Tensor:
    """∂r/∂θ [M, P] of r [N, R], or of some of its flat `rows`, whatever r is made of."""
    rows = torch.arange(r.numel(), device=r.device) if rows is None else rows
    matrix = r.new_zeros(len(rows), sum(p.numel() for p in parameters))
    size = max(1, ROWS_AT_ONCE // max(1, len(r)))
    for start in range(0, len(rows) if r.requires_grad and parameters else 0, size):
        some = rows[start : start + size, None]
        cotangents = r.new_zeros(len(some), r.numel()).scatter_(1, some, 1).view(-1, *r.shape)
        matrix[start : start + size] = pull_each([r], [cotangents], parameters)
    return matrix
