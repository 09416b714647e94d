"""`fuse`: a model whose nested `torch.autograd.grad` calls run on the kernels."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C._autograd import _top_saved_tensors_default_hooks as _saved_tensor_hooks

from .backend import check_backend
from .calls import NO_POINTS, FlatCall
from .compiler.trace import Trace, is_symbolic
from .derivatives import complain, first_tensor
from .expansion import Expansion

Model = TypeVar("Model", bound=Callable[..., Any])

FRAMES = 12  # of the call stack, which tell the calls for the interior from those for a boundary
MOST_SITES = 1024

FEW = 2e6  # points times weights, below which torch is quicker if the points need no gradient
# A stream is carried for each input, whereas reverse mode makes a pass for each call of `grad`,
# which costs as much as about five streams. So with many inputs those calls are counted first.
MANY_INPUTS, STREAMS_A_PASS = 8, 5

_notes: weakref.WeakKeyDictionary[Any, _Notes] = weakref.WeakKeyDictionary()


def fuse(model: Model, backend: str = "auto") -> Model:
    """`model`, with its derivatives in its inputs on the fused kernels.

    The result is of a subclass of the model's class and shares all its attributes, so it has the
    same parameters and `state_dict`. It learns in the first step which derivatives are read, and
    computes those in one pass from then on.

    Args:
        model: a module or function of tensors with a row for each point: [N, D], [N],
            or with more leading axes.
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
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    call, notes = (
        FlatCall(forward, args, kwargs),
        _notes.get(owner) or _notes.setdefault(owner, _Notes()),
    )
    if not call.tensors or is_symbolic(like := call.tensors[0]) or notes.spares(call):
        return forward(*args, **kwargs)
    mode = getattr(owner, "training", None)
    trace = None if notes.refused == mode else _trace(call, notes, first_tensor(owner), backend)
    if not isinstance(trace, Trace):
        if trace and trace != NO_POINTS and backend == "auto":
            notes.refused = mode
        with _fused_parts(owner, notes, call) if notes.refused == mode else nullcontext():
            out = forward(*args, **kwargs)  # whose own errors come first
        complain(None if notes.widest else trace, backend, like)
        return out
    notes.weights, x = notes.weights or sum([t.numel() for t in trace.uniforms]), call.matrices[0]
    if notes.spares(call):  # now that it is known to take no derivatives itself
        return forward(*args, **kwargs)

    # Calls from one place mostly differ in their needs only if they differ in their sizes.
    known, site = trace.graph.foreseen, _site()
    if len(known) > MOST_SITES:
        known.clear()
    foreseen = known.get((site, x.shape[0]), known.get(site, ())) if x.requires_grad else ()
    if backend == "auto" and x.requires_grad and x.shape[1] > MANY_INPUTS:
        passes = notes.passes.setdefault(site, _Passes())
        worthwhile = passes.outweigh(len(foreseen))
        passes.watch([] if worthwhile else call.points)
        if not worthwhile:
            reason = "has many inputs, and reverse mode is quicker for what is read"
            complain(reason if passes.most else None, backend, x)
            return forward(*args, **kwargs)
    read = known[site] = known.setdefault((site, x.shape[0]), set())
    return call.result(Expansion(trace, x, {(), *foreseen}, read)(()))


def _trace(call: FlatCall, notes: _Notes, like: Tensor | None, backend: str) -> Trace | str | None:
    """Finds how many axes count the points: one for [N, D], and two for [B, N, D] or a meshgrid."""
    first, *others = shapes = tuple([x.shape for x in call.tensors])
    grid = others and len(first) == 2 and first[1] > 4 and len(set(shapes)) == 1
    if len(first) < 3 and not grid and type(call.tensors[0]) is Tensor:
        return call.trace(1, like, backend)
    if shapes in notes.leading:
        return call.trace(notes.leading[shapes], like, backend)
    if len(notes.leading) > MOST_SITES:
        notes.leading.clear()
    # A sequence of points is never taken for one point, as attention would be slow to compile.
    choices = (len(first) - 1, len(first)) if len(first) > 2 else (2, 1) if grid else (1,)
    reasons = {}
    for axes in choices:
        if isinstance(trace := call.trace(axes, like, backend), Trace):
            if call.agrees():
                notes.leading[shapes] = axes
                return trace
            trace = "treats a plain matrix of points otherwise than its own arguments"
        reasons[axes] = trace
    return reasons[min(choices)]


@contextmanager
def _fused_parts(owner: Any, notes: _Notes, call: FlatCall) -> Iterator[None]:
    """While a module that cannot be traced runs, the networks within it are fused.

    Not so if one is fed many features, since it would carry a stream for each.
    """
    if notes.parts is None:
        widest = max(3, min(MANY_INPUTS, _columns(call)))
        notes.parts = [(*place, fuse(place[2])) for place in _networks(owner)]
        _notes.update({fused: _Notes(widest) for *_, fused in notes.parts})
    parts = [part for part in notes.parts if part[0].get(part[1]) is part[2]]
    for modules, name, _, fused in parts:
        modules[name] = fused
    try:
        yield
    finally:
        for modules, name, child, _ in parts:
            modules[name] = child


def _networks(module: Any) -> Iterator[tuple[dict[str, Any], str, nn.Module]]:
    """The outermost modules of several layers that `module` may call, and where it keeps them."""
    for name, child in module._modules.items() if isinstance(module, nn.Module) else ():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _networks(child)
        elif (
            child is None or isinstance(child, torch.jit.ScriptModule) or hasattr(child, "_unfused")
        ):
            continue
        elif sum(isinstance(layer, nn.Linear) for layer in child.modules()) > 1:
            yield module._modules, name, child


def _columns(call: FlatCall) -> int:
    return sum([x.shape[-1] if x.ndim > 1 else 1 for x in call.tensors])


@dataclass
class _Notes:
    """What the calls of one model have shown."""

    widest: int = 0  # for a part of another model: the most inputs with which it is fused
    refused: Any = ...  # the mode in which it could not be traced, and is not tried again
    weights: int = 0  # their number, once it has been traced
    parts: list[tuple[dict[str, Any], str, nn.Module, nn.Module]] | None = None
    leading: dict[Any, int] = field(default_factory=dict)  # by the shapes of its arguments
    passes: dict[int, _Passes] = field(default_factory=dict)  # by the place that calls

    def spares(self, call: FlatCall) -> bool:
        """Whether a call is better left to torch."""
        # A checkpoint runs a part again in the backward pass, when it is no longer fused.
        if self.widest and (_columns(call) > self.widest or _saved_tensor_hooks(False)):
            return True
        first = call.tensors[0]
        few = first.is_cpu and 0 < self.weights * first.shape[:-1].numel() < FEW and first.ndim > 1
        return few and not any([x.requires_grad for x in call.tensors])


class _Passes:
    """The `most` backward passes that have reached the points of one unfused call."""

    def __init__(self) -> None:
        self.most = self._seen = 0
        self._widths: dict[int, int] = {}  # of the arguments in which derivatives are taken
        self._hooks: list[Any] = []

    def outweigh(self, streams: int) -> bool:
        return max(1, streams, sum(self._widths.values())) <= STREAMS_A_PASS * self.most

    def watch(self, points: list[Tensor]) -> None:
        for hook in self._hooks:
            hook.remove()
        self._seen = 0
        self._hooks = [
            x.register_hook(functools.partial(self._see, i))
            for i, x in enumerate(points)
            if x.requires_grad
        ]

    def _see(self, i: int, gradient: Tensor | None) -> None:
        self._seen += 1
        self.most = max(self.most, self._seen)
        if torch.is_grad_enabled() and gradient is not None:
            self._widths[i] = gradient.shape[-1] if gradient.ndim > 1 else 1


def _site() -> int:
    frame: Any = sys._getframe(2)
    places: list[tuple[int, int]] = []
    while frame and len(places) < FRAMES:
        places.append((id(frame.f_code), frame.f_lineno))
        frame = frame.f_back
    return hash(tuple(places))
