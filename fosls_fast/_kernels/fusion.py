"""`fuse`: a model whose nested `torch.autograd.grad` calls run on the kernels."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .backend import check_backend
from .compiler.recording import Untraceable
from .compiler.trace import is_symbolic
from .derivatives import complain, trace_network
from .expansion import Expansion

Model = TypeVar("Model", bound=Callable[..., Any])

FRAMES = 12  # of the call stack, which tell the calls for the interior from those for a boundary
MOST_SITES = 1024

# Models that cannot be traced, with the mode that they were in, are not tried again.
_refused: weakref.WeakKeyDictionary[Any, bool | None] = weakref.WeakKeyDictionary()


def fuse(model: Model, backend: str = "auto") -> Model:
    """`model`, with its derivatives in its inputs on the fused kernels.

    The result is of a subclass of the model's class and shares all its attributes, so it has the
    same parameters and `state_dict`. It learns in the first step which derivatives are read, and
    computes those in one pass from then on.

    Args:
        model: a module or function of tensors with a row for each point, [N, D] or [N].
        backend: "auto", "fused" or "reference".
    """
    check_backend(backend)
    if not callable(model):
        raise TypeError(f"model must be a module or a function; got {type(model).__name__}")
    if not isinstance(model, nn.Module):

        @functools.wraps(model, updated=())
        def function(*args: Any, **kwargs: Any) -> Any:
            return _call(function, model, backend, args, kwargs)

        return function  # type: ignore[return-value]
    base: Any = type(model)
    return _recast(model, _fused_class(getattr(base, "_unfused", base), backend))


def _recast(model: Any, kind: type) -> Any:
    other: Any = object.__new__(kind)
    object.__setattr__(other, "__dict__", model.__dict__)
    return other


@functools.cache
def _fused_class(base: Any, backend: str) -> type:
    class Fused(base):
        _unfused = base

        def _fused_forward(self, *args: Any, **kwargs: Any) -> Any:
            return _call(
                self, self.__dict__.get("forward") or super().forward, backend, args, kwargs
            )

        # A property, so that a `forward` set on the instance does not hide it.
        forward = property(
            lambda self: self._fused_forward, lambda self, f: self.__dict__.update(forward=f)
        )

        def __reduce_ex__(self, protocol: Any) -> Any:
            return fuse, (_recast(self, base), backend)

    Fused.__name__ = Fused.__qualname__ = base.__name__
    return Fused


def _call(owner: Any, forward: Callable[..., Any], backend: str, args: Any, kwargs: Any) -> Any:
    given = {**dict(enumerate(args)), **kwargs}
    tensors = {k: v for k, v in given.items() if isinstance(v, Tensor)}
    mode = getattr(owner, "training", None)
    if (
        not torch.is_grad_enabled()
        or not tensors
        or torch.compiler.is_compiling()
        or is_symbolic(next(iter(tensors.values())))
        or _refused.get(owner, ...) == mode
    ):
        return forward(*args, **kwargs)

    like = next(iter(tensors.values()))
    with torch._C.DisableTorchFunctionSubclass():  # a subclass's labels would not fit the pieces
        points = {
            k: v
            for k, v in tensors.items()
            if v.is_floating_point() and v.shape[:1] == like.shape[:1]
        }
        shapes = [x.shape[1:] for x in points.values()]
        fits = shapes and shapes != [()] and all(x.ndim in (1, 2) for x in points.values())
        columns = [x if x.ndim == 2 else x[:, None] for x in points.values()] if fits else []
        x = (
            torch.cat(columns, 1)
            if len(columns) > 1
            else columns[0].as_subclass(Tensor)
            if fits
            else like
        )
    layout: list[Any] = []

    def flat(x: Tensor) -> Tensor:
        """The model as a function of one matrix, to one matrix."""
        own = {**given, **dict(zip(points, _split(x, shapes), strict=True))}
        out = forward(*[own.pop(i) for i in range(len(args))], **own)
        parts = (
            list(out.values())
            if type(out) is dict
            else out
            if type(out) in (tuple, list)
            else [out]
        )
        if not all(isinstance(part, Tensor) and part.shape[:1] == x.shape[:1] for part in parts):
            raise Untraceable("returns something other than tensors with a row for each point")
        layout[:] = (
            type(out),
            list(out) if type(out) is dict else None,
            [p.shape[1:] for p in parts],
        )
        parts = [part if part.ndim == 2 else part.reshape(len(x), -1) for part in parts]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    trace = trace_network(flat, x, backend) if fits else "is not called with points [N, D]"
    if trace is None or isinstance(trace, str):
        out = forward(*args, **kwargs)  # whose own errors come first
        complain(trace, backend, like)
        if trace and fits:
            _refused[owner] = mode
        return out

    # Calls from one place mostly differ in their needs only if they differ in their sizes.
    known, site = trace.graph.foreseen, _site()
    if len(known) > MOST_SITES:
        known.clear()
    foreseen = known.get((site, len(x)), known.get(site, ())) if x.requires_grad else ()
    read = known[site] = known.setdefault((site, len(x)), set())
    outs = _split(Expansion(trace, x, {(), *foreseen}, read)(()), layout[2])
    if type(like) is not Tensor and not isinstance(like, nn.Parameter):
        outs = [out.as_subclass(type(like)) for out in outs]
    if layout[0] is dict:
        return dict(zip(layout[1], outs, strict=True))
    return layout[0](outs) if layout[0] in (tuple, list) else outs[0]


def _split(matrix: Tensor, shapes: list[torch.Size]) -> list[Tensor]:
    """Tensors [N, *shape] from the columns of a matrix."""
    pieces, start = [], 0
    for shape in shapes:
        piece = matrix if len(shapes) == 1 else matrix[:, start : start + shape.numel()]
        pieces.append(piece if len(shape) == 1 else piece.reshape(len(matrix), *shape))
        start += shape.numel()
    return pieces


def _site() -> int:
    frame: Any = sys._getframe(2)
    places: list[tuple[int, int]] = []
    while frame and len(places) < FRAMES:
        places.append((id(frame.f_code), frame.f_lineno))
        frame = frame.f_back
    return hash(tuple(places))
