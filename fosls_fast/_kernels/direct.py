"""`backward()` without the autograd engine, for a loss whose gradient is known already.

The engine would only hand that gradient to the parameters, yet on a GPU its trip takes several
times as long as a small step's kernels. Whatever could tell the difference goes through the engine.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from .autograd import spread

_grad_fn = Tensor.grad_fn.__get__  # type: ignore[union-attr]


class DirectLoss(Tensor):
    """What `Squares` returns, with a shorter `backward`. Operations on it give plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _exposed = False  # whether its node has been handed out, and so may have hooks
    _stream: int | None

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        self._exposed = True
        return _grad_fn(self)

    def backward(self, *arguments: Any, **options: Any) -> None:
        plain = all([argument is None for argument in (*arguments, *options.values())])
        if not (plain and not torch.compiler.is_compiling() and self._hand_over()):
            super().backward(*arguments, **options)

    def _hand_over(self) -> bool:
        """Add the gradient to each parameter's `grad`; False if the engine must do it."""
        node = _grad_fn(self)
        if getattr(node, "batches", None) is None:  # used up, or changed in place
            return False
        if self._exposed or self._backward_hooks or self.retains_grad:
            return False
        if self._stream != _current_stream(self):  # the engine orders the two
            return False
        edges = node.next_functions
        if torch.is_anomaly_enabled() or _may_be_hooked(edges):
            return False
        gradient, *tensors = node.saved_tensors
        pairs = zip(tensors, edges, strict=True)
        if not all([_is_plain(tensor, edge) for tensor, (edge, _) in pairs if edge is not None]):
            return False
        for tensor, part in zip(tensors, spread(gradient, tensors, node.wanted), strict=True):
            if part is None:
                continue
            if tensor.grad is None:
                tensor.grad = part if part.ndim == 1 else part.detach()  # the engine's are no views
            else:
                tensor.grad.detach().add_(part)
        node.batches = None
        gradient.set_()  # or a list of past losses would keep every gradient
        return True

    def __format__(self, spec: str) -> str:
        return format(self.detach(), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return super().__repr__().replace(type(self).__name__, "tensor", 1)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def direct(loss: Tensor) -> Tensor:
    """`loss`, fresh from `Squares`, as a `DirectLoss`."""
    if not torch.compiler.is_compiling() and type(loss) is Tensor:
        loss.__class__ = DirectLoss
        loss._stream = _current_stream(loss)  # type: ignore[attr-defined]
    return loss


def _current_stream(like: Tensor) -> int | None:
    return torch._C._cuda_getCurrentRawStream(like.device.index) if like.is_cuda else None


def _may_be_hooked(edges: Any) -> bool:
    """Whether the parameters' own nodes may have hooks, which cannot be listed.

    A node dies with its last user, so whoever has hooked one holds it: DistributedDataParallel, or
    a reference in Python.
    """
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return True
    return _most_references(edges) > _unheld()


def _most_references(edges: Any) -> int:
    return max([sys.getrefcount(edge[0]) for edge in edges if edge[0] is not None])


@functools.cache
def _unheld() -> int:
    """The references to a parameter's node that nobody holds, which vary with torch and Python."""
    with torch.inference_mode(False), torch.enable_grad():
        control = torch.ones((), device="cpu", requires_grad=True).neg()
        return _most_references(_grad_fn(control).next_functions)


def _is_plain(parameter: Tensor, accumulator: Any) -> bool:
    """Not so a tensor that is no leaf, or the copy that checkpointing or offloading gives back."""
    return (
        getattr(accumulator, "variable", None) is parameter
        and parameter.requires_grad
        and parameter.is_contiguous()
        and parameter.grad_dtype is parameter.dtype
        and not parameter._backward_hooks
        and not parameter._post_accumulate_grad_hooks
    )
