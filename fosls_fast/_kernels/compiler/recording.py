"""Notes the torch calls that a function makes on its points.

The function runs at every call, on stand-ins that have a shape and no values. Whatever it does with
other tensors, such as normalising a weight, runs in torch as usual, so hooks, parametrisations and
changed attributes all take effect and nothing can go stale. The calls form a path in a tree of all
those seen so far, and the compiled programs hang at its end.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..jets import Axes
from .graph import Node

POINTS = 13  # of a stand-in; any count would do
MOST_CALLS = 50_000  # in the tree, which starts afresh past this
MOST_VALUES = 4  # of a number in one place; after that it is an input, so nothing is compiled again


class Untraceable(Exception):
    """The function does something that the kernels cannot. The message completes "it ..."."""


class StandIn(Tensor):
    """The `number`-th tensor that a recorded function computes from its points."""

    number: int
    computed: Computed
    # Plain attributes, which the recorder need not be asked for.
    shape = ndim = dtype = device = None  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, like: Tensor, device: torch.device, number: int) -> StandIn:
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(
                cls,
                like.shape,
                dtype=like.dtype,
                device=device,
                requires_grad=like.is_floating_point(),
            )
        self.number, self.computed = number, Computed(number)
        self.__dict__.update(shape=like.shape, ndim=like.ndim, dtype=like.dtype, device=device)
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError(
            "this tensor was kept from inside a fused network or residual, where it had no values; "
            "return it from there instead"
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise Untraceable("uses TorchScript, a backward hook or an autograd.Function")

    def __repr__(self) -> str:  # type: ignore[override]
        return "StandIn()"


class Computed(NamedTuple):
    """In a recorded call: a stand-in."""

    number: int


class Uniform(NamedTuple):
    """In a recorded call: a tensor that does not depend on the points."""

    slot: int
    shape: torch.Size
    dtype: torch.dtype


class Call:
    """A recorded call, with the calls that have been seen to follow it."""

    def __init__(self, before: Call | None, func: Any, args: Any, kwargs: Any) -> None:
        self.before, self.func, self.args, self.kwargs = before, func, args, kwargs
        self.after: dict[Any, Call] = {}
        self.variants: Counter[Any] = Counter()
        self.result: Any = None
        self.new: list[StandIn] = []
        self.compiled: dict[Any, Any] = {}  # by the stand-in that the function returned

    def path(self) -> list[Call]:
        calls = [self]
        while before := calls[-1].before:
            calls.append(before)
        return calls[::-1]


def variable(x: Tensor) -> Tensor:
    """Recorded to mark `x` [N, D] as something to differentiate in."""
    return x.clone()


def derivative(y: Tensor, x: Tensor, axes: Axes) -> Tensor:
    """Recorded for a derivative of `y` in the variable `x`."""
    return y.clone()


def given(column: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Recorded for a real tensor with a row for each point. Such lie side by side in one input."""
    return torch.ones(POINTS, *shape, dtype=dtype, device="cpu")


class Subgraph:
    """The outputs of an earlier trace."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes


def inline(graph: Subgraph, inputs: Sequence[Tensor], uniforms: Sequence[Tensor]) -> Tensor:
    """Recorded for those outputs on other inputs and uniforms."""
    return inputs[0].new_ones(POINTS, len(graph.nodes))


def _methods(names: str) -> set[Any]:
    """The functions, methods and property getters of these names."""
    found: list[Any] = [
        getattr(owner, name, None) for name in names.split() for owner in (torch, Tensor)
    ]
    return {f if callable(f) else f.__get__ for f in found if callable(f) or hasattr(f, "__get__")}


_QUERIES = _methods(
    "size dim ndimension numel __len__ is_cuda is_cpu is_floating_point "
    "is_complex is_nested is_sparse layout requires_grad is_contiguous get_device"
)
_ARITHMETIC = _methods(
    "add sub mul div add_ sub_ mul_ div_ __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ "
    "__truediv__ __rtruediv__ __rdiv__"
)
# These need the values of a tensor of integers.
_INDEXING = _methods("__getitem__ __setitem__ index_select pow __pow__")
_FACTORIES = {torch.zeros, torch.ones, torch.empty, torch.full}
# These may make a tensor with a row for each point, and are given with the place of their sizes.
_SIZED = dict.fromkeys(_FACTORIES, 0) | dict.fromkeys(
    _methods("expand broadcast_to repeat tile new_zeros new_ones new_empty new_full"), 1
)
_CASTS = _methods("to float double type type_as cpu cuda")
_REQUIRES_GRAD = {Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
_SPECIAL = _QUERIES | _CASTS | _REQUIRES_GRAD | {Tensor.__invert__}
_PLAIN = {
    int,
    float,
    bool,
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.memory_format,
    torch.layout,
    Subgraph,
}

_roots: dict[Any, Call] = {}
_MISFIT = Call(None, None, None, None)  # a call that fails unless its tensors are data
_size = 0
_local = threading.local()


def recorders() -> list[Recorder]:
    """Those at work in this thread, the innermost last."""
    if not hasattr(_local, "recorders"):
        _local.recorders = []
    return _local.recorders


def substitute(value: Any, tensor: Callable[[Any], Any]) -> Any:
    """A recorded argument, with `tensor(...)` for each `Computed` or `Uniform` in it."""
    if type(value) in (Computed, Uniform):
        return tensor(value)
    if type(value) is not tuple:
        return value
    kind, *items = value
    return kind([substitute(item, tensor) for item in items])


def _counts_points(args: Any) -> bool:
    return bool(args) and POINTS in (args[0] if isinstance(args[0], Sequence) else args)


def _slice(items: list[Any]) -> slice:
    return slice(*items)


def _indices(items: list[Any]) -> Tensor:
    shape, dtype, *values = items
    return torch.tensor(values, dtype=dtype, device="cpu").view(shape)


def as_matrix(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x[..., None].flatten(1)


def tensors_in(result: Any) -> list[Any]:
    parts = [] if result is None else result if isinstance(result, tuple | list) else [result]
    return list(parts)


class Recorder(TorchFunctionMode):
    """Follows one call of a function of `inputs`, each with a row for each point.

    If it is to `gather`, other tensors with as many rows become `data` where they meet stand-ins.
    """

    def __init__(self, inputs: Sequence[Tensor], gather: bool = False) -> None:
        super().__init__()
        global _size
        if _size > MOST_CALLS:
            _roots.clear()
            _size = 0
        self.dtype, self.device = inputs[0].dtype, inputs[0].device
        shapes = tuple([(POINTS, *x.shape[1:]) for x in inputs])
        key = len(recorders()), self.dtype, self.device, shapes
        if (root := _roots.get(key)) is None:
            root = Call(None, None, shapes, None)
            likes = [torch.empty(shape, dtype=self.dtype, device="cpu") for shape in shapes]
            root.new = [StandIn(like, self.device, i) for i, like in enumerate(likes)]
            _roots[key] = root
        self.last, self.values = root, list(root.new)
        self.uniforms: list[Tensor] = []
        self.data: list[Tensor] = []  # each [N, C]
        self._count, self._columns = inputs[0].shape[0] if gather else None, 0
        self.eager = False  # whether the function has called torch with no stand-in
        self.requires_grad = False  # whether the function has set that on a stand-in
        self._slots: dict[int, Uniform] = {}

    def run(self, function: Callable[..., Any]) -> Any:
        recorders().append(self)
        try:
            with torch.enable_grad(), self:
                return function(*self.values)
        finally:
            recorders().pop()

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if StandIn not in types and not (func in _SIZED and _counts_points(args[_SIZED[func] :])):
            self.eager = True
            return func(*args, **kwargs or {})
        if func is Tensor.__setitem__ and type(args[1]) is StandIn and args[1].dtype == torch.bool:
            target, mask, value = args  # a number; any other value depends on the mask's count
            spare = (..., *[None] * (target.ndim - mask.ndim))
            self.note(
                Tensor.masked_fill_, (target, self.note(Tensor.__getitem__, (mask, spare)), value)
            )
            return None
        if func not in _SPECIAL:
            return self.note(func, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if func in _QUERIES:
                return func(*args, **kwargs or {})
            if func in _CASTS:
                return self._cast(func, args, kwargs or {})
            if func in _REQUIRES_GRAD:
                self.requires_grad = True
                return args[0]
            return self.note(torch.logical_not, args)

    def marker(self, func: Any, *args: Any) -> Tensor:
        """Record one of this module's functions."""
        with torch._C.DisableTorchFunction():
            return self.note(func, args)

    def _cast(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        """Float32 and float64 both become the network's dtype, and every device its device."""
        given = [a.dtype if isinstance(a, Tensor) else a for a in (*args[1:], *kwargs.values())]
        dtypes = [a for a in given if isinstance(a, torch.dtype)]
        if any(dtype not in (torch.float32, torch.float64) for dtype in dtypes):
            raise Untraceable(f"casts to {dtypes[0]}")
        if type(args[0]) is not StandIn:
            self.eager = True
            return args[0].to(self.device, self.dtype)
        if args[0].dtype != self.dtype and (dtypes or func in (Tensor.float, Tensor.double)):
            return self.note(Tensor.to, (args[0], self.dtype))
        return args[0]

    def note(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        """Go on to the next call, and return its stand-ins."""
        if not torch.is_grad_enabled():
            raise Untraceable("uses torch.no_grad or an autograd.Function")
        indexing, known = func in _INDEXING, len(self.uniforms)
        frozen = tuple([self._freeze(arg, indexing) for arg in args])
        named = tuple([(k, self._freeze(v, indexing)) for k, v in kwargs.items()]) if kwargs else ()
        call = self.last.after.get((func, frozen, named))
        if call is None:
            if func in _ARITHMETIC and any(type(arg) in (int, float) for arg in args):
                self.last.variants[func] += 1
                if self.last.variants[func] > MOST_VALUES:
                    return self.note(func, [self._lift(arg) for arg in args], kwargs)
            try:
                call = self._try(Call(self.last, func, frozen, named))
            except RuntimeError:
                # Weights may have as many rows as there are points, so only a failure tells.
                if indexing or not any(map(self._is_data, tree_leaves((args, kwargs)))):
                    raise
                call = _MISFIT
            self.last.after[func, frozen, named] = call
        if call is _MISFIT:
            while len(self.uniforms) > known:
                del self._slots[id(self.uniforms.pop())]
            return self._note_with_data(func, args, kwargs or {})
        self.last = call
        self.values += call.new
        return list(call.result) if type(call.result) is list else call.result

    def _note_with_data(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, before = func.__name__, self._columns
        writes = "out" in kwargs or (name[-1] == "_" != name[-2] and self._is_data(args[0]))
        args, kwargs = self._gather(args), {k: self._gather(v) for k, v in kwargs.items()}
        if writes or self._columns == before:
            raise Untraceable(f"gives {name} a tensor with a row for each point")
        return self.note(func, args, kwargs)

    def _is_data(self, arg: Any) -> bool:
        real = isinstance(arg, Tensor) and type(arg) is not StandIn
        return real and arg.shape[:1] == (self._count,) and not arg.requires_grad

    def _gather(self, arg: Any) -> Any:
        """An argument with stand-ins for the data in it."""
        if type(arg) in (tuple, list):
            return type(arg)(map(self._gather, arg))
        if not self._is_data(arg):
            return arg
        stand_in = self.note(given, (self._columns, arg.shape[1:], arg.dtype))
        self.data.append(as_matrix(arg).to(self.device, self.dtype))
        self._columns += self.data[-1].shape[1]
        return stand_in

    def _lift(self, arg: Any) -> Any:
        number = type(arg) in (int, float)
        return torch.full((), arg, dtype=self.dtype, device=self.device) if number else arg

    def _freeze(self, value: Any, indexing: bool) -> Any:
        """An argument as something hashable, which `substitute` can undo."""
        kind = type(value)
        if kind is StandIn:
            if value.number >= len(self.values) or self.values[value.number] is not value:
                raise Untraceable("reads a tensor that it kept from another call")
            return value.computed
        if kind in _PLAIN:
            return value
        if kind is nn.Parameter or isinstance(value, Tensor):
            if indexing and not value.is_floating_point():
                self.eager = True
                shape = self._freeze(value.shape, False)
                return _indices, shape, value.dtype, *value.flatten().tolist()
            if (slot := self._slots.get(id(value))) is None:
                slot = self._slots[id(value)] = Uniform(
                    len(self.uniforms), value.shape, value.dtype
                )
                self.uniforms.append(value)
            return slot
        if isinstance(value, tuple | list):
            return list if kind is list else tuple, *[self._freeze(v, indexing) for v in value]
        if kind is slice:
            return _slice, *[
                self._freeze(v, indexing) for v in (value.start, value.stop, value.step)
            ]
        if kind is torch.device:
            return value
        if hasattr(value, "item") and getattr(value, "ndim", 1) == 0:  # one of NumPy's scalars
            return value.item()
        raise Untraceable(f"gives torch a {kind.__name__}")

    def _try(self, call: Call) -> Call:
        """Find the shapes of a new call's results by making it on small tensors."""
        global _size
        _size += 1
        given: dict[Any, Tensor] = {}

        def probe(tensor: Computed | Uniform) -> Tensor:
            like: Any = self.values[tensor.number] if type(tensor) is Computed else tensor
            if like.dtype.is_complex:
                raise Untraceable("uses complex numbers")
            dtype = self.dtype if like.dtype.is_floating_point else like.dtype
            return given.setdefault(tensor, torch.ones(like.shape, dtype=dtype, device="cpu"))

        name = getattr(call.func, "__name__", "a torch function")
        if call.func is torch.autograd.grad:
            raise Untraceable("uses torch.autograd.grad")
        # Only torch's own functions are known to read nothing but their arguments.
        home = getattr(call.func, "__module__", None) or "torch"
        if isinstance(call.func, torch.ScriptMethod) or home.split(".")[0] not in (
            "torch",
            "fosls_fast",
        ):
            raise Untraceable("uses TorchScript, or a function that overrides torch's")
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            result = replay(call, probe, self.dtype)
        for tensor, made in given.items():
            if type(tensor) is Uniform and made._version:
                raise Untraceable(f"writes its points into another tensor by {name}")
            if type(tensor) is Computed and made.shape != self.values[tensor.number].shape:
                raise Untraceable(f"uses {name}")
        same = {id(made): self.values[t.number] for t, made in given.items() if type(t) is Computed}
        results = []
        for made in tensors_in(result):
            if not isinstance(made, Tensor):
                raise Untraceable(f"reads the values of its points by {name}")
            if id(made) not in same or not made._version:
                made = made.to(self.dtype) if made.is_floating_point() else made
                call.new.append(StandIn(made, self.device, len(self.values) + len(call.new)))
                results.append(call.new[-1])
            else:  # changed in place
                results.append(same[id(made)])
        if isinstance(result, tuple | list):
            call.result = type(result)(results)
        elif results:
            call.result = results[0]
        return call


def replay(call: Call, tensor: Callable[[Any], Tensor], dtype: torch.dtype) -> Any:
    """Make a recorded call on the CPU, with all floating-point tensors in `dtype`."""

    def argument(value: Any) -> Any:
        floating = isinstance(value, torch.dtype) and value in (torch.float32, torch.float64)
        return dtype if floating else substitute(value, tensor)

    kwargs = {name: argument(value) for name, value in call.kwargs}
    kwargs.pop("requires_grad", None)
    if call.func in _FACTORIES or "device" in kwargs:
        kwargs["device"] = "cpu"
    if call.func in _FACTORIES:
        kwargs["dtype"] = kwargs.get("dtype") or dtype
    return call.func(*map(argument, call.args), **kwargs)
