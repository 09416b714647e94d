"""`fuse`: a model whose nested `torch.autograd.grad` calls run on the kernels."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from .backend import check_backend
from .compiler.graph import ordered
from .compiler.recording import Untraceable
from .compiler.trace import Trace, is_symbolic
from .derivatives import complain, first_tensor, trace_network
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
    mode = getattr(owner, "training", None)
    if (
        not torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or _refused.get(owner, ...) == mode
    ):
        return forward(*args, **kwargs)
    flat = _Flat(forward, args, kwargs)
    if not flat.points or is_symbolic(like := flat.points[0]):
        return forward(*args, **kwargs)
    x = flat.matrix(first_tensor(owner))
    trace = "is not called with points [N, D]" if x is None else trace_network(flat, x, backend)
    if isinstance(trace, Trace):
        trace = flat.obstacle(trace) or trace
    if x is None or not isinstance(trace, Trace):
        out = forward(*args, **kwargs)  # whose own errors come first
        complain(trace, backend, like)
        if trace and x is not None:
            _refused[owner] = mode
        return out

    # Calls from one place mostly differ in their needs only if they differ in their sizes.
    known, site = trace.graph.foreseen, _site()
    if len(known) > MOST_SITES:
        known.clear()
    foreseen = known.get((site, len(x)), known.get(site, ())) if x.requires_grad else ()
    read = known[site] = known.setdefault((site, len(x)), set())
    return flat.result(Expansion(trace, x, {(), *foreseen}, read)(()))


class _Flat:
    """A call of a model as a function from one matrix to one matrix.

    The points are the floating-point tensors among its arguments that are as long as the first.
    """

    _arguments: Any
    _results: Any

    def __init__(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._forward = forward
        lone = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)  # a pytree is slow
        self._given, self._arguments = (list(args), None) if lone else tree_flatten((args, kwargs))
        tensors = {
            i: v
            for i, v in enumerate(self._given)
            if isinstance(v, Tensor) and v.is_floating_point()
        }
        count = next(iter(tensors.values())).shape[:1] if tensors else None
        self._places = [i for i, tensor in tensors.items() if tensor.shape[:1] == count]
        self.points = [tensors[i] for i in self._places]
        self._inputs = [x.shape[1:] for x in self.points]

    def matrix(self, like: Tensor | None) -> Tensor | None:
        """The points side by side. A lone vector would be one point, not a column of them."""
        if self._inputs == [()] or any(x.ndim not in (1, 2) for x in self.points):
            return None
        x = _join([x if type(x) is Tensor else x.as_subclass(Tensor) for x in self.points])
        return x if like is None or like.dtype == x.dtype else x.to(like.dtype)

    def obstacle(self, trace: Trace) -> str | None:
        """A trace has derivatives in the points alone, and the caller may want others."""
        if trace.requires_grad:
            detaches = any(node.op == "stop" for node in ordered(trace.graph.outputs))
            if detaches or not all(x.requires_grad for x in self.points):
                return "makes a tensor require grad; fuse the module that it then calls"
        if len(self._outputs) > 1 and trace.graph.has_dependent_outputs:
            return "returns a tensor together with one that is computed from it"
        return None

    def __call__(self, x: Tensor) -> Tensor:
        given = list(self._given)
        for i, piece in zip(self._places, _split(x, self._inputs), strict=True):
            given[i] = piece
        args, kwargs = tree_unflatten(given, self._arguments) if self._arguments else (given, {})
        out = self._forward(*args, **kwargs)
        parts, self._results = ([out], None) if isinstance(out, Tensor) else tree_flatten(out)
        if not all(isinstance(part, Tensor) and part.shape[:1] == x.shape[:1] for part in parts):
            raise Untraceable("returns something other than tensors with a row for each point")
        self._outputs = [part.shape[1:] for part in parts]
        return _join(parts)

    def result(self, matrix: Tensor) -> Any:
        """What the model would have returned, with the class of its points, as torch passes on."""
        parts, kind = _split(matrix, self._outputs), type(self.points[0])
        if kind not in (Tensor, nn.Parameter):
            parts = [part.as_subclass(kind) for part in parts]
        return parts[0] if self._results is None else tree_unflatten(parts, self._results)


def _join(tensors: list[Tensor]) -> Tensor:
    columns = [t if t.ndim == 2 else t[..., None].flatten(1) for t in tensors]
    return columns[0] if len(columns) == 1 else torch.cat(columns, 1)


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
