"""Turns a recording into a graph, by making its calls on tensors of labels.

A label names an entry of a node and the point that it belongs to. Operators that only move entries
about run on the labels as they are, so every kind of view, index and write in place is followed
with no code of its own, and an operator that would combine two points is seen to.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from . import calculus, graph, recording
from .formulas import FORMULAS, maximum, stop
from .graph import ONE, ZERO, Matrix, Node, make
from .recording import POINTS, Call, Computed, Subgraph, Uniform, Untraceable

BASE = POINTS + 1  # a label is entry · BASE + point, where point 0 stands for all of them
MOST_NODES = 20_000  # past this a program would be slow to compile and slower than torch
MOST_ENTRIES = 1 << 22  # of one intermediate result

# fmt: off
MOVES = {
    "view", "_unsafe_view", "_reshape_alias", "alias", "detach", "clone", "copy", "t", "transpose",
    "permute", "expand", "repeat", "squeeze", "unsqueeze", "slice", "select", "split", "unbind",
    "split_with_sizes", "unsafe_split", "cat", "stack", "index", "index_select", "index_put",
    "flip", "roll", "diagonal", "diag_embed", "tril", "triu",
}
# fmt: on
# With their values, or None where that is the last argument.
FILLS: dict[str, Any] = {"zeros": 0, "zero": 0, "empty": 0, "ones": 1}
FILLS |= dict.fromkeys(("full", "fill", "scalar_tensor"))


Gather = tuple[int, Tensor]  # a uniform made of these entries of the one in this slot


def lower(calls: Sequence[Call], slots: int, result: int) -> tuple[list[Node], list[Gather]]:
    """A node of width 1 for each entry of a point's row in stand-in number `result`.

    Also the uniforms that are to follow the recording's own `slots`.
    """
    lowering = _Lowering(slots, len(calls[0].args))
    values: list[Tensor] = []
    uniforms: dict[int, Tensor] = {}

    def tensor(given: Computed | Uniform) -> Tensor:
        if isinstance(given, Computed):
            return values[given.number]
        if given.slot not in uniforms:
            node = make("uniform", data=(given.slot, 0), width=math.prod(given.shape))
            uniforms[given.slot] = _tensor(BASE * lowering.entries(node)).view(given.shape)
        return uniforms[given.slot]

    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
    ):
        for slot, shape in enumerate(calls[0].args):
            columns = [make("input", data=(slot, 0, i)) for i in range(math.prod(shape[1:]))]
            values.append(lowering.at_all_points(columns).view(shape))
        for call in calls[1:]:
            for value in (*call.args, *[value for _, value in call.kwargs]):
                recording.substitute(value, tensor)  # labels are made outside the mode
            made = recording.tensors_in(lowering.follow(call, tensor, group=len(values)))
            kept = zip(made, recording.tensors_in(call.result), strict=True)
            values += [labels for labels, stand_in in kept if stand_in.number >= len(values)]
        return lowering.columns(values[result]), lowering.gathers


def _tensor(labels: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(labels, dtype=np.float64))


class _Lowering(TorchDispatchMode):
    def __init__(self, slots: int, inputs: int) -> None:
        super().__init__()
        self.gathers: list[Gather] = []
        self._slots, self._inputs = slots, inputs
        self._nodes, self._starts = [ZERO], [0, 1]  # so that a label of 0 is the number 0
        self._known = {ZERO: 0}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would spend a second on importing its compiler

    def entries(self, node: Node) -> np.ndarray:
        if node not in self._known:
            if len(self._nodes) > MOST_NODES:
                raise Untraceable("does too many things to single numbers")
            self._known[node] = self._starts[-1]
            self._nodes.append(node)
            self._starts.append(self._starts[-1] + node.width)
        return self._known[node] + np.arange(node.width)

    def _locate(self, entry: int) -> tuple[Node, int]:
        i = bisect.bisect_right(self._starts, entry) - 1
        return self._nodes[i], int(entry) - self._starts[i]

    def at_all_points(self, columns: Sequence[Node]) -> Tensor:
        entries = np.array([self.entries(node)[0] for node in columns])
        return _tensor(BASE * entries + np.arange(1, BASE)[:, None])

    def columns(self, tensor: Tensor) -> list[Node]:
        """The entries of a tensor that holds the same thing for each point, in their order."""
        if tensor.shape[:1] != (POINTS,):
            raise Untraceable("does not give a row for each point")
        entries, points = np.divmod(self._labels(tensor).reshape(POINTS, -1), BASE)
        if (entries != entries[0]).any() or (
            points * (points != np.arange(1, BASE)[:, None])
        ).any():
            raise Untraceable("mixes points")
        return [graph.part(*self._locate(entry), 1) for entry in entries[0]]

    def _labels(self, tensor: Tensor) -> np.ndarray:
        if tensor.dtype != torch.float64:  # numbers, not labels
            return self._constants(tensor)
        return tensor.numpy().astype(np.int64)

    def _constants(self, tensor: Tensor) -> np.ndarray:
        numbers, where = np.unique(tensor.double().numpy(), return_inverse=True)
        entries = np.array([self.entries(graph.constant(number))[0] for number in numbers])
        return BASE * entries[where].reshape(tensor.shape)

    def follow(self, call: Call, tensor: Callable[[Any], Tensor], group: int) -> Any:
        """The labels of a call's results."""
        args = [recording.substitute(arg, tensor) for arg in call.args]
        if call.func is recording.variable:
            columns = enumerate(self.columns(args[0]))
            return self.at_all_points([make("variable", [x], (group, i)) for i, x in columns])
        if call.func is recording.derivative:
            group, operator = self.columns(args[1])[0].data[0], ((args[2], ONE),)
            return self.at_all_points(
                [calculus.derivative(y, group, operator) for y in self.columns(args[0])]
            )
        if call.func is recording.given:
            start, shape = args[:2]
            places = [(self._inputs, 0, start + i) for i in range(math.prod(shape))]
            return self.at_all_points([make("input", data=at) for at in places]).view(-1, *shape)
        if call.func is recording.inline:
            return self._inline(*args)
        if call.func in (Tensor.detach, torch.detach, Tensor.data.__get__):  # type: ignore[attr-defined]
            return self._map(stop, args[0])
        with self:
            return recording.replay(call, tensor, torch.float64)

    def _inline(self, inner: Subgraph, inputs: list[Tensor], uniforms: list[Tensor]) -> Tensor:
        columns = [self.columns(x) for x in inputs]
        slots = [self._locate(self._labels(t).flat[0] // BASE)[0].data[0] for t in uniforms]

        def rule(node: Node, args: list[Node]) -> Node:
            if node.op == "input":
                return columns[node.data[0]][node.data[2]]
            if node.op == "uniform":
                return make("uniform", (), (slots[node.data[0]], node.data[1]), node.width)
            if node.op == "linear":
                return graph.linear(node.data._replace(slot=slots[node.data.slot]), *args)
            return args[0] if node.op == "variable" else graph.rebuild(node, args)

        return self.at_all_points(graph.rewrite(inner.nodes, rule))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        in_place = name.endswith("_")
        name = name.removesuffix("_")
        if name in MOVES:
            result = func(*args, **kwargs)
            if name == "slice" and not result.numel():  # it may hold more of the real points
                raise Untraceable("takes an empty slice")
            return result
        if name == "lift_fresh":
            return _tensor(self._constants(args[0])) if args[0].is_floating_point() else args[0]
        if name == "_to_copy":
            return _tensor(self._labels(args[0]))
        if (fill := name.removeprefix("new_").removesuffix("_like")) in FILLS:
            value = args[-1] if FILLS[fill] is None else FILLS[fill]
            shape = args[0].shape if in_place else func(*args, **kwargs).shape
            label = (
                value
                if isinstance(value, Tensor)
                else BASE * self.entries(graph.constant(value))[0]
            )
            result = torch.zeros(shape, dtype=torch.float64) + label
        elif name in FORMULAS:
            result = self._map(partial(FORMULAS[name], **kwargs), *args)
        elif hasattr(self, f"aten_{name.strip('_')}"):
            result = getattr(self, f"aten_{name.strip('_')}")(*args, **kwargs)
        else:
            with self:
                result = func.decompose(*args, **kwargs)
            if result is NotImplemented:
                raise Untraceable(f"uses {name}")
            return result
        return args[0].copy_(result) if in_place else result

    def _distinct(self, labels: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], Tensor]]:
        """The distinct rows of entries in labels [..., K], each of which must be at one point.

        Also the function from the entries [rows, M] of their results to labels [..., M].
        """
        if labels.size > MOST_ENTRIES:
            raise Untraceable("holds too many numbers for each point")
        entries, points = np.divmod(labels.reshape(-1, labels.shape[-1]), BASE)
        point = points.max(1, keepdims=True)
        if (points * (points != point)).any():
            raise Untraceable("mixes points")
        known: dict[bytes, int] = {}
        where = np.array([known.setdefault(row.tobytes(), len(known)) for row in entries])
        rows = entries[np.unique(where, return_index=True)[1]]
        return rows, lambda new: _tensor(BASE * new[where] + point).view(*labels.shape[:-1], -1)

    def _runs(self, rows: np.ndarray) -> list[tuple[int, list[Node]]]:
        """Cuts entries [M, K] into runs, along which each column is one entry or part of a node."""
        runs, start, table = [], 0, rows.tolist()
        while start < len(table):
            first, length = table[start], 1
            steps = [
                b - a for a, b in zip(first, table[min(start + 1, len(table) - 1)], strict=True)
            ]
            places = [self._locate(entry) for entry in first]
            if set(steps) <= {0, 1}:
                room = [
                    node.width - at for (node, at), step in zip(places, steps, strict=True) if step
                ]
                most = min([len(table) - start, *room])
                expected = rows[start] + np.arange(most)[:, None] * steps
                wrong = (rows[start : start + most] != expected).any(1)
                length = int(wrong.argmax()) if wrong.any() else most
            widths = [length if step else 1 for step in steps]
            runs.append((length, [graph.part(*p, w) for p, w in zip(places, widths, strict=True)]))
            start += length
        return runs

    def _map(self, formula: Callable[..., Node], *args: Any) -> Tensor:
        """A pointwise formula of tensors and numbers, in nodes as wide as can be."""
        given = [i for i, arg in enumerate(args) if isinstance(arg, Tensor)]
        labels = np.stack(np.broadcast_arrays(*[self._labels(args[i]) for i in given]), -1)
        rows, label = self._distinct(labels)
        order = np.lexsort(sorted(rows.T, key=lambda column: -len(set(column.tolist()))))
        made = []
        for length, nodes in self._runs(rows[order]):
            chosen = dict(zip(given, nodes, strict=True))
            node = formula(*[chosen.get(i, arg) for i, arg in enumerate(args)])
            made.append(np.broadcast_to(self.entries(node), length))
        return label(np.concatenate(made)[order.argsort(), None])[..., 0]

    def _reduce(
        self, x: Tensor, dim: Any, keepdim: bool, pair: Callable[..., Node] | None
    ) -> Tensor:
        """Combines entries two at a time by `pair`, or adds them up."""
        dims = sorted(d % x.ndim for d in ([dim] if isinstance(dim, int) else dim or range(x.ndim)))
        rows = x.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
        distinct, label = self._distinct(self._labels(rows))
        if pair or rows.shape[-1] <= len(distinct):
            result = reduce(partial(self._map, pair or graph.add), rows.unbind(-1))
        else:
            runs = [self._runs(row[:, None]) for row in distinct]
            sums = [graph.add_all(graph.total(node, n) for n, (node,) in run) for run in runs]
            result = label(np.array([self.entries(node) for node in sums]))
        sizes = [1 if d in dims else n for d, n in enumerate(x.shape) if keepdim or d not in dims]
        return result.reshape(sizes).clone()

    def _matrix(self, labels: Tensor) -> Matrix | None:
        """The weights that labels [inputs, outputs] name, if they all come from one uniform."""
        (entries, points), (inputs, outputs) = np.divmod(self._labels(labels), BASE), labels.shape
        node, offset = self._locate(entries.min())
        entries = entries - entries.min() + offset
        if node.op != "uniform" or points.any() or entries.max() >= node.width:
            return None
        slot, entries = node.data[0], entries + node.data[1]
        for transposed, flat in ((False, entries.T.ravel()), (True, entries.ravel())):
            if (np.diff(flat) == 1).all():
                return Matrix(slot, int(flat[0]), outputs, inputs, transposed)
        self.gathers.append((slot, torch.from_numpy(entries.ravel())))  # as `einsum` may need
        return Matrix(self._slots + len(self.gathers) - 1, 0, outputs, inputs, True)

    def _linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        rows, label = self._distinct(self._labels(x))
        made = []
        for row in rows:
            runs = self._runs(row[:, None])
            h = graph.concat([node for _, (node,) in runs], [length for length, _ in runs])
            made.append(np.broadcast_to(self.entries(graph.linear(matrix, h)), matrix.outputs))
        return label(np.array(made))

    # Operators that work across entries. Under `with self`, torch's functions act on labels.

    def aten_mm(self, a: Tensor, b: Tensor) -> Tensor:
        if matrix := self._matrix(b):
            return self._linear(a, matrix)
        if matrix := self._matrix(a.T):
            return self._linear(b.T, matrix).T.contiguous()
        with self:
            return (a[:, :, None] * b).sum(1)

    def aten_bmm(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.stack([self.aten_mm(p, q) for p, q in zip(a, b, strict=True)])

    def aten_mv(self, a: Tensor, b: Tensor) -> Tensor:
        return self.aten_mm(a, b[:, None])[:, 0]

    def aten_addmm(
        self, c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
    ) -> Tensor:
        product = (self.aten_mm if a.ndim == 2 else self.aten_bmm)(a, b)
        return self._map(lambda c, p: beta * c + alpha * p, c, product)

    aten_baddbmm = aten_addmm

    def aten_sum(self, x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
        return self._reduce(x, dim, keepdim, None)

    def aten_prod(self, x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
        return self._reduce(x, dim, keepdim, graph.multiply)

    def aten_mean(self, x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
        sums = self.aten_sum(x, dim, keepdim)
        return self._map(lambda node: node * (sums.numel() / x.numel()), sums)

    def aten_amax(self, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        return self._reduce(x, dim, keepdim, maximum)

    def aten_amin(self, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        return self._reduce(x, dim, keepdim, FORMULAS["minimum"])

    def aten_glu(self, x: Tensor, dim: int = -1) -> Tensor:
        return self._map(lambda a, b: a * FORMULAS["sigmoid"](b), *x.chunk(2, dim))

    def aten_linalg_cross(self, a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
        with self:
            return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)

    def aten_cdist_forward(self, a: Tensor, b: Tensor, p: float, _: Any) -> Tensor:
        gaps = self._map(FORMULAS["sub"], a[..., :, None, :], b[..., None, :, :])
        return self.aten_linalg_vector_norm(gaps, p, -1)

    def aten_var(
        self, x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
    ) -> Tensor:
        with self:
            sums = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim)
            return sums / (x.numel() / sums.numel() - (1 if correction is None else correction))

    def aten_constant_pad_nd(self, x: Tensor, pad: list[int], value: float = 0) -> Tensor:
        return torch.constant_pad_nd(x, pad, float(BASE * self.entries(graph.constant(value))[0]))

    def aten_linalg_vector_norm(
        self, x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **_: Any
    ) -> Tensor:
        if ord != 2:
            raise Untraceable(f"uses a norm of order {ord}")
        with self:
            squares = (x * x).sum(dim, keepdim)
            zero = squares == 0  # where torch takes the gradient to be 0
            return torch.where(zero, squares * 0, torch.where(zero, squares + 1, squares).sqrt())

    def aten_cumsum(self, x: Tensor, dim: int, **_: Any) -> Tensor:
        return torch.stack([*accumulate(x.unbind(dim), partial(self._map, graph.add))], dim)

    def _shifted(self, x: Tensor, dim: Any) -> tuple[Tensor, Tensor]:
        """The largest entries, and the exponentials of x less those, which cannot overflow."""
        largest = self._map(stop, self._reduce(x, dim, True, maximum))
        with self:
            return largest, (x - largest).exp()

    def aten_softmax(self, x: Tensor, dim: int, _: bool) -> Tensor:
        powers = self._shifted(x, dim)[1]
        with self:
            return powers / powers.sum(dim, keepdim=True)

    def aten_logsumexp(self, x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
        largest, powers = self._shifted(x, dim)
        with self:
            logs = powers.sum(dim, keepdim).log()
            return logs + largest.view_as(logs)

    def aten_log_sigmoid_forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._map(FORMULAS["log_sigmoid"], x), x.clone()

    def aten_native_layer_norm(
        self, x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        dims = list(range(-len(shape), 0))
        with self:
            mean = x.mean(dims, keepdim=True)
            scale = ((x - mean).square().mean(dims, keepdim=True) + eps).rsqrt()
            y = (x - mean) * scale
            y = y if weight is None else y * weight
            return y if bias is None else y + bias, mean, scale

    def aten_native_batch_norm(self, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
        weight, bias, mean, variance, training, _, eps = rest
        if training or x.ndim != 2:
            raise Untraceable("mixes points by batch normalisation")
        with self:
            y = (x - mean) * (variance + eps).rsqrt()
            y = y if weight is None else y * weight
            return y if bias is None else y + bias, mean, variance
