"""A traced network at given points, whose derivatives in them are tensors that autograd knows.

The gradient of a derivative in x is the next derivative, so `torch.autograd.grad(u, x,
create_graph=True)` needs no reverse sweep: it reads an entry of the jet. The last backward pass
gathers the cotangents of all entries, and one call of the kernels takes them to the parameters.

    uniforms → _Parameters ─┐                ┌→ _Entries → u and its derivatives
                        x ──┴→ _Root → token ┴→ _Slope   → Σ cotangent · the next derivatives

The token is an empty tensor, whose gradient carries the cotangents. The engine leaves `_Parameters`
out of a pass that wants only x. The backward call sweeps forward again: activations kept from the
first call would have left the cache, and reading them back takes as long as computing them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .autograd import apply, is_batched, spread, through_torch
from .compiler.calculus import below
from .compiler.trace import Trace, lay_out
from .jets import Axes

_ADD, _SLICE, _SELECT = (
    torch.ops.aten.add.Tensor,
    torch.ops.aten.slice.Tensor,
    torch.ops.aten.select.int,
)


def _next(axes: Axes, axis: int) -> Axes:
    return tuple(sorted((*axes, axis)))


class _Values:
    """The derivatives computed so far. It holds nothing downstream, so the graph has no cycle."""

    def __init__(self, trace: Trace, read: set[Axes]) -> None:
        self.trace, self.read = trace, read
        self.known: dict[Axes, Tensor] = {}
        # A derivative may be asked for after an optimiser's step.
        with torch.no_grad():
            copies, count = (
                torch._foreach_mul([*trace.inputs, *trace.uniforms], 1),
                len(trace.inputs),
            )
        trace.inputs, trace.uniforms = [*copies[:count]], [*copies[count:]]

    def compute(self, wanted: Iterable[Axes]) -> None:
        if missing := set(wanted) - self.known.keys():
            keys = tuple(sorted(missing | below(missing) - self.known.keys()))
            self.known.update(zip(keys, self.trace.values(keys), strict=True))

    def get(self, wanted: Sequence[Axes]) -> list[Tensor]:
        self.read.update(wanted)
        self.compute(wanted)
        return [self.known[axes] for axes in wanted]


class Expansion:
    """The derivatives [N, O] of a trace of `jet(net, x).value`.

    Those `foreseen` come from one pass, and any other from a pass of its own. All that are used
    are added to `read`.
    """

    def __init__(
        self, trace: Trace, x: Tensor, foreseen: Iterable[Axes], read: set[Axes] | None = None
    ) -> None:
        uniforms = trace.uniforms
        self._values = _Values(trace, set() if read is None else read)
        self._values.compute(foreseen)
        marker = apply(_Parameters, self._values, (x,), *uniforms) if uniforms else None
        self._token = apply(_Root, self._values, [t.requires_grad for t in uniforms], x, marker)
        self._entries: dict[Axes, Tensor] = {}

    def __call__(self, axes: Axes) -> Tensor:
        if axes not in self._entries:
            with torch.set_grad_enabled(self._token.requires_grad):
                (self._entries[axes],) = apply(_Entries, self._values, [axes], self._token)
        return self._entries[axes]


class _Carrier(Tensor):
    """The gradient of a token: a zero with a list of `items`. A sum of two holds both lists."""

    items: list[Any]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(items: list[Any], like: Tensor) -> _Carrier:
        carrier = Tensor._make_wrapper_subclass(_Carrier, (), dtype=like.dtype, device=like.device)
        carrier.items = items
        return carrier

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is _ADD:
            return cls.of([item for arg in args for item in getattr(arg, "items", ())], args[0])
        zeros = tree_map_only(cls, lambda t: torch.zeros((), dtype=t.dtype, device=t.device), args)
        return func(*zeros, **kwargs or {})  # as when anomaly detection looks for NaN


def _by_torch(
    values: _Values,
    cotangents: dict[Axes, Tensor],
    tensors: Sequence[Tensor],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients in x and the uniforms, for a pass that is batched or to be differentiated."""

    def entries(x: Tensor, *uniforms: Tensor) -> Tensor:
        return values.trace.by_torch(tuple(cotangents), [x, *values.trace.inputs[1:]], uniforms)

    return through_torch(entries, tensors, wanted, torch.stack(list(cotangents.values())))


class _Parameters(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: _Values, points: tuple[Tensor], *uniforms: Tensor) -> Tensor:
        ctx.values, ctx.points = values, points
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*uniforms)
        return points[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, carrier: _Carrier | None) -> tuple[Tensor | None, ...]:
        uniforms, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if carrier is None:
            return (None,) * (2 + len(uniforms))
        if isinstance(item := carrier.items[0], Tensor):
            return None, None, *spread(item, uniforms, wanted)
        return None, *_by_torch(ctx.values, item, [*ctx.points, *uniforms], [False, *wanted])


class _Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: _Values, wanted: list[bool], x: Tensor, marker: Tensor) -> Tensor:
        ctx.values, ctx.wanted = values, wanted
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(token := x.new_empty(()))
        return token

    @staticmethod
    def backward(ctx: Any, carrier: _Carrier | None) -> tuple[Tensor | None, ...]:
        values, trace, inward = ctx.values, ctx.values.trace, ctx.needs_input_grad[2]
        cotangents: dict[Axes, Tensor] = {}
        for axes, c in sorted(getattr(carrier, "items", ()), key=lambda item: item[0]):
            cotangents[axes] = cotangents[axes] + c if axes in cotangents else c
        if not cotangents:
            return None, None, None, None
        (token,), keys, cs = ctx.saved_tensors, tuple(cotangents), list(cotangents.values())
        item: Any = cotangents
        if any(map(is_batched, cs)):
            slope = _eager_slope(values, token, cotangents) if inward else None
        elif torch.is_grad_enabled():
            slope = apply(_Slope, values, keys, token, *cs) if inward else None
        else:
            offsets, size = lay_out(trace.uniforms, ctx.wanted)
            item = token.new_zeros(size)
            (slope,) = trace.backward(keys, torch.stack(cs), offsets, (inward,), item) or [None]
        return None, None, slope, _Carrier.of([item], token) if ctx.needs_input_grad[3] else None


def _eager_slope(values: _Values, token: Tensor, cotangents: dict[Axes, Tensor]) -> Tensor:
    columns = []
    for axis in range(values.trace.inputs[0].shape[1]):
        entries = apply(_Entries, values, [_next(axes, axis) for axes in cotangents], token)
        columns.append(_contract(list(cotangents.values()), entries))
    return torch.cat(columns, 1)


def _contract(
    cotangents: Sequence[Tensor], entries: Sequence[Tensor], out: Tensor | None = None
) -> Tensor:
    if len(entries) == entries[0].shape[1] == 1:
        return torch.mul(cotangents[0], entries[0], out=out)
    products = [c * entry for c, entry in zip(cotangents, entries, strict=True)]
    return torch.sum(sum(products[1:], products[0]), 1, keepdim=True, out=out)


class _Entries(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: _Values, keys: list[Axes], token: Tensor) -> tuple[Tensor, ...]:
        ctx.keys = keys
        ctx.set_materialize_grads(False)
        return tuple([entry.clone() for entry in values.get(keys)])  # for the user to overwrite

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        items = [(axes, c) for axes, c in zip(ctx.keys, cotangents, strict=True) if c is not None]
        return None, None, _Carrier.of(items, items[0][1]) if items else None


class _Slope(torch.autograd.Function):
    """The gradient [N, D] in x of Σ cotangents · entries. Its columns may be left for later."""

    @staticmethod
    def forward(
        ctx: Any, values: _Values, keys: tuple[Axes, ...], token: Tensor, *cs: Tensor
    ) -> Tensor:
        ctx.values, ctx.keys = values, keys
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(token, *cs)
        slope, cs = torch.empty_like(values.trace.inputs[0]), tuple([c.detach() for c in cs])
        ctx.missing = needs = {i: [_next(axes, i) for axes in keys] for i in range(slope.shape[1])}
        unseen = slope.data  # writes to it do not count as changes to `slope`

        def fill(columns: Iterable[int]) -> None:
            columns = [i for i in columns if i in needs]
            values.compute([axes for i in columns for axes in needs[i]])
            for i in columns:
                _contract(cs, values.get(needs.pop(i)), unseen.narrow(1, i, 1))

        fill([i for i, wanted in needs.items() if all(axes in values.known for axes in wanted)])
        return _Columns.of(slope, range(slope.shape[1]), needs, fill)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        token, *cs = ctx.saved_tensors
        if cotangent is None:
            return (None,) * (3 + len(cs))
        # The columns that a slice left out come back as zeros. One that is to be differentiated
        # counts even where it is zero.
        columns = list(range(cotangent.shape[1]))
        followed = torch.is_grad_enabled() and cotangent.requires_grad
        costly = ctx.missing or torch.is_grad_enabled()
        if len(columns) > 1 and costly and not followed and not is_batched(cotangent):
            used = cotangent.abs().sum(0).tolist()  # much quicker than `any`
            columns = [i for i in columns if used[i]] or [0]
        factors = [cotangent.narrow(1, i, 1) for i in columns]
        items, pulled = [], []
        for axes, c, wanted in zip(ctx.keys, cs, ctx.needs_input_grad[3:], strict=True):
            above = [_next(axes, i) for i in columns]
            items += [(key, factor * c) for key, factor in zip(above, factors, strict=True)]
            entries = apply(_Entries, ctx.values, above, token) if wanted else ()
            products = [f * entry for f, entry in zip(factors, entries, strict=False)]
            pulled.append(sum(products[1:], products[0]) if products else None)
        return None, None, _Carrier.of(items, token), *pulled


class _Columns(Tensor):
    """A matrix, some of whose columns are computed only if an operation reads them.

    `grad(u_x, x)` is a whole row of the Hessian, of which most equations take one entry.
    """

    matrix: Tensor
    columns: Sequence[int]
    missing: dict[int, Any]
    fill: Callable[[Iterable[int]], None]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(real: Tensor, columns: Sequence[int], missing: dict[int, Any], fill: Any) -> Tensor:
        if not any(i in missing for i in columns):
            return real
        layout = real.shape, real.stride(), real.storage_offset()
        lazy = Tensor._make_wrapper_subclass(
            _Columns, *layout, dtype=real.dtype, device=real.device
        )
        lazy.__dict__.update(matrix=real, columns=columns, missing=missing, fill=fill)
        return lazy

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *rest = args
        if func is _SLICE:  # which `cat` takes of each input's gradient, wanted or not
            defaults: list[Any] = [0, None, None, 1]
            dim, start, end, step = rest + defaults[len(rest) :]
            columns = first.columns[start:end:step] if dim in (1, -1) else first.columns
            return cls.of(func(first.matrix, *rest), columns, first.missing, first.fill)
        if func is _SELECT and rest[0] in (1, -1):
            first.fill([first.columns[rest[1]]])
            return func(first.matrix, *rest)

        def whole(lazy: Any) -> Tensor:
            lazy.fill(lazy.columns)
            return lazy.matrix

        return func(*tree_map_only(cls, whole, args), **tree_map_only(cls, whole, kwargs or {}))

    # These would look for memory of the tensor's own.

    def as_subclass(self, cls: Any) -> Any:
        return self.clone().as_subclass(cls)

    def tolist(self) -> Any:
        return self.detach().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.clone())
