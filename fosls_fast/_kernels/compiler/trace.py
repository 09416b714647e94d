"""One call of a function of points, with the programs that give its values and derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backend, ops
from ..jets import Axes
from ..nested import as_columns
from ..network import Layers
from ..network import perceptron as by_layers
from . import perceptron, recording, reference
from .calculus import Gradients, derivative, differentiate, reverse
from .graph import MASK, ONE, ZERO, Node, add_all, make, ordered, spread
from .lowering import Gather, lower
from .recording import Recorder, StandIn, Untraceable
from .schedule import Sink, primitive, schedule

MOST_CHECKED = 1 << 16  # points at which a new graph is compared with its function
MOST_PROGRAMS = 256  # of one graph

Offsets = tuple[int, ...]  # where the gradient in each uniform goes; -1 if it is not wanted
Places = list[tuple[int, int]]  # the offset in the sums, and the size, of each piece of a vector
_checking = ContextVar("checking", default=-1)  # the number of points


def is_symbolic(x: Any) -> bool:
    """Whether `x` belongs to a trace that is being recorded or checked."""
    checked = _checking.get()
    return type(x) is StandIn or (
        checked > 0 and isinstance(x, Tensor) and x.shape[:1] == (checked,)
    )


def symbolic_jet(net: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[Axes], Tensor]:
    """The derivatives of `net` at such an `x`."""
    if type(x) is not StandIn:
        return partial(reference.mock, as_columns(net(x.clone()), len(x)))
    recorder = recording.recorders()[-1]
    x = recorder.marker(recording.variable, x)
    if layers := Layers.of(net):  # one call takes less time to note than one for each module
        y = recorder.marker(by_layers, x, layers.activations, *layers.weights, *layers.biases)
    else:
        y = as_columns(net(recorder.marker(Tensor.clone, x)), recording.POINTS)
    return partial(recorder.marker, recording.derivative, y, x)


class Graph:
    """What a recording computes: `outputs` holds a node for each number in a point's row."""

    def __init__(self, outputs: list[Node], gathers: list[Gather], device: torch.device) -> None:
        self.outputs = outputs
        with torch.inference_mode(False):
            self.gathers = [(slot, entries.to(device)) for slot, entries in gathers]
        self.programs: dict[Any, Any] = {}
        self.checked: set[int] = set()  # the bit lengths of the numbers of points
        self.foreseen: dict[Any, set[Axes]] = {}  # by `fuse`, for each place that calls

    @cached_property
    def has_dependent_outputs(self) -> bool:
        """Whether one of a jet's values is computed from another."""
        values = [y.args[0] for y in self.outputs]
        below = set(ordered(arg for value in values for arg in value.args))
        return any(value in below and value.op != "constant" for value in values)

    def derivatives(self, wanted: Sequence[Axes]) -> list[Node]:
        """Markers for these derivatives of the outputs, which must then be a jet's value."""
        return [
            derivative(y.args[0], y.data[0], ((axes, ONE),)) if axes else y
            for axes in wanted
            for y in self.outputs
        ]


class _Around(NamedTuple):
    """A loss as a perceptron's kernel takes it."""

    parts: perceptron.Split
    before: ops.Program  # gives the seeds, the formula's data and the products' coefficients
    formula: ops.Program
    columns: list[int]  # of those three arrays
    places: Places  # of the layers' gradient and the loss
    extras: Places  # of the formula's extra results


class Trace:
    """`function(*inputs)`, for inputs that have a row for each point, and a result that has too.

    `uniforms` are the other tensors that it read, in the dtype of the inputs and on their device.
    Raises `Untraceable` if the kernels cannot reproduce it, or if it raises anything itself.
    """

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
        recorder = Recorder(inputs)
        try:
            result = recorder.run(function)
            if type(result) is not StandIn:
                raise Untraceable("does not compute a tensor from its points")
            compiled = recorder.last.compiled
            if result.number not in compiled:
                lowered = lower(recorder.last.path(), len(recorder.uniforms), result.number)
                compiled[result.number] = Graph(*lowered, recorder.device)
            self.graph: Graph = compiled[result.number]
            self.inputs = [x if x.ndim == 2 else x[..., None].flatten(1) for x in inputs]
            self.requires_grad = recorder.requires_grad
            dtype, device = recorder.dtype, recorder.device
            with torch.enable_grad():  # a Jacobian needs the way back to the parameters
                self.uniforms = [_move(tensor, dtype, device) for tensor in recorder.uniforms]
                self.uniforms += [self.uniforms[slot].take(at) for slot, at in self.graph.gathers]
            if (size := min(len(inputs[0]), MOST_CHECKED).bit_length()) not in self.graph.checked:
                self._check(function, [x[:MOST_CHECKED].detach().clone() for x in inputs])
                self.graph.checked.add(size)
        except Untraceable:
            raise
        except Exception as error:
            raise Untraceable(f"cannot run without values ({error!r:.200})") from error

    @torch.no_grad()
    def _check(self, function: Callable[..., Tensor], inputs: list[Tensor]) -> None:
        """Compare the graph with the function, which may have used the number of its points."""
        points, roots = len(inputs[0]), primitive(self.graph.outputs)
        if not points:
            return
        with torch.autocast(inputs[0].device.type, enabled=False):
            exact, rough = (
                reference.evaluate(
                    roots,
                    [x.reshape(points, -1).to(dtype) for x in inputs],
                    [tensor.to(dtype) for tensor in self.uniforms],
                ).double()
                for dtype in (torch.float64, torch.float32)
            )
            token = _checking.set(points)
            try:
                own = function(*inputs).reshape(points, -1).to(exact)
            finally:
                _checking.reset(token)
        # The gap between the two precisions shows how much rounding matters here.
        noise = ((rough - exact).abs() + 1e-7 * exact.abs()).nan_to_num(0, 0).amax(0)
        allowed = noise * (100 if inputs[0].dtype == torch.float32 else 1e-3)
        if own.shape == exact.shape:
            wrong = ((own - exact).abs() > allowed) | (exact.isnan() & ~own.isnan())
            if wrong.double().mean() <= 0.01:  # rounding may put a few points across a jump
                return
        raise Untraceable("gives other values than its trace does")

    @property
    def width(self) -> int:
        return len(self.graph.outputs)

    def _program(self, key: Any, sinks: Callable[[], list[Sink]]) -> ops.Program:
        programs = self.graph.programs
        if key not in programs:
            if len(programs) > MOST_PROGRAMS:
                programs.clear()
            programs[key] = ops.Program(schedule(sinks()))
        return programs[key]

    def values(self, wanted: tuple[Axes, ...] = ((),)) -> Tensor:
        """These derivatives of the outputs, [K, N, O]."""

        def sinks() -> list[Sink]:
            nodes = enumerate(differentiate(self.graph.derivatives(wanted)))
            return [Sink((node,), i % self.width, 0, i // self.width) for i, node in nodes]

        out = self.inputs[0].new_empty(len(wanted), len(self.inputs[0]), self.width)
        self._program(("values", wanted), sinks).run(self.uniforms, self.inputs, [out])
        return out

    def by_torch(
        self, wanted: tuple[Axes, ...], inputs: Sequence[Tensor], uniforms: Sequence[Tensor]
    ) -> Tensor:
        """The same for other tensors, with a graph for autograd."""
        roots = primitive(differentiate(self.graph.derivatives(wanted)), keep_stops=True)
        out = reference.evaluate(roots, inputs, uniforms)
        return out.unflatten(1, (len(wanted), self.width)).transpose(0, 1)

    def backward(
        self,
        wanted: tuple[Axes, ...],
        cotangents: Tensor,
        offsets: Offsets,
        inward: tuple[bool, ...],
        sums: Tensor,
    ) -> list[Tensor]:
        """Add the gradient of Σ cotangents · values(wanted) to `sums`.

        Returns that in each of the inputs that `inward` flags.
        """

        def sinks() -> list[Sink]:
            slot, nodes = len(self.inputs), enumerate(self.graph.derivatives(wanted))
            # As one scalar, so that the highest derivatives can share a stream.
            terms = [make("input", data=(slot, *divmod(i, self.width))) * node for i, node in nodes]
            return _gradient(
                [(differentiate([add_all(terms)])[0], MASK)], offsets, self._columns(inward)
            )

        program = self._program(("backward", wanted, offsets, inward), sinks)
        outputs = self._blanks(inward)
        program.run(self.uniforms, [*self.inputs, cotangents], outputs, sums)
        return outputs

    def squares(
        self, weights: Tensor, offsets: Offsets, inward: tuple[bool, ...], sums: Tensor
    ) -> list[Tensor]:
        """Add Σ weights · outputs² to the last of `sums`, and its gradient as `backward` does."""
        if not any(inward) and backend.has_perceptrons(self.inputs[0]):
            key, programs = ("split", len(weights), offsets, len(sums)), self.graph.programs
            if key not in programs:
                programs[key] = self._split(weights, offsets, sums)
            if programs[key]:
                self._around_perceptron(programs[key], weights, offsets, sums)
                return []
        program = self._program(
            ("squares", len(weights), offsets, inward, len(sums)),
            lambda: self._squares(
                differentiate(self.graph.outputs), weights, offsets, self._columns(inward), sums
            ),
        )
        outputs = self._blanks(inward)
        program.run([*self.uniforms, weights], self.inputs, outputs, sums)
        return outputs

    def _squares(
        self,
        rows: list[Node],
        weights: Tensor,
        offsets: Offsets,
        columns: dict[int, int],
        sums: Tensor,
    ) -> list[Sink]:
        ws = [
            make("uniform", data=(len(self.uniforms), i % len(weights))) for i in range(len(rows))
        ]
        halves = [(r, MASK * w * r) for r, w in zip(rows, ws, strict=True)]
        loss = Sink((add_all(r * half for r, half in halves),), len(sums) - 1)
        return [loss, *_gradient([(r, 2 * half) for r, half in halves], offsets, columns)]

    def _split(self, weights: Tensor, offsets: Offsets, sums: Tensor) -> _Around | None:
        """The programs around the graph's perceptron, if it has one."""
        sizes, slot = [t.numel() for t in self.uniforms], len(self.inputs)
        trained = {i for i, at in enumerate(offsets) if at >= 0}
        if not (parts := perceptron.split(self.graph.outputs, sizes, trained, slot)):
            return None
        inputs, size = parts.inputs, len(parts.seeds) * sizes[parts.slots[-1]]
        sinks = self._squares(parts.rows, weights, offsets, {slot: size}, sums)
        summed = sinks[:-size]  # the loss, and its gradient in other uniforms than the layers
        roots = [sink.nodes[0] for sink in (*sinks[-size:], *summed)]
        if not (found := perceptron.between(roots, slot, size)):
            return None
        arrays = [[spread(seed, inputs) for seed in parts.seeds], found[1], parts.coefficients]
        before = [
            Sink((node,), i * node.width, output)
            for output, nodes in enumerate(arrays)
            for i, node in enumerate(nodes)
        ]
        columns = [sum(node.width for node in nodes) for nodes in arrays]
        own = [(offsets[i], sizes[i]) for i in parts.slots if offsets[i] >= 0]
        places = _runs([*own, (len(sums) - 1, 1)]), _runs([(s.offset, s.size) for s in summed[1:]])
        return _Around(
            parts, ops.Program(schedule(before)), ops.Program(found[0]), columns, *places
        )

    def _around_perceptron(
        self, around: _Around, weights: Tensor, offsets: Offsets, sums: Tensor
    ) -> None:
        parts, like = around.parts, self.inputs[0]
        arrays = [like.new_empty(len(like), columns) for columns in around.columns]
        last = 3 if parts.coefficients else 2
        around.before.run([*self.uniforms, weights], self.inputs, arrays[:last])
        seeds, data, coefficients = arrays
        tensors = [self.uniforms[slot] for slot in parts.slots]
        wanted = [offsets[slot] >= 0 for slot in parts.slots]
        jet = seeds.view(len(like), len(parts.seeds), parts.inputs), coefficients, parts.plan
        extra = like.new_empty(len(like), sum(size for _, size in around.extras))
        flat = around.formula.between(tensors, parts.codes, wanted, jet, data, extra)
        _add_at(sums, around.places, flat)
        if around.extras:
            _add_at(sums, around.extras, extra.sum(0))

    def _columns(self, inward: tuple[bool, ...]) -> dict[int, int]:
        return {slot: self.inputs[slot].shape[1] for slot, want in enumerate(inward) if want}

    def _blanks(self, inward: tuple[bool, ...]) -> list[Tensor]:
        return [x.new_empty(x.shape) for x, want in zip(self.inputs, inward, strict=True) if want]

    def jacobian(self, offsets: Offsets, size: int) -> tuple[Tensor, Tensor]:
        """The outputs [N, R], and their derivatives [N, R, size] in the uniforms."""
        key = "jacobian", offsets, size

        def sinks() -> list[Sink]:
            rows, columns = differentiate(self.graph.outputs), []
            for i, row in enumerate(rows):
                found = reverse(
                    [(row, MASK)], {k for k, at in enumerate(offsets) if at >= 0}, set()
                )
                columns += [
                    s._replace(offset=s.offset + i * size, slot=1) for s in _sinks(found, offsets)
                ]
            spans = sorted({(sink.offset, sink.offset + sink.size) for sink in columns})
            edges = pairwise([(0, 0), *spans, (len(rows) * size, 0)])
            gaps = [(before[1], after[0]) for before, after in edges if before[1] != after[0]]
            if any(start > end for start, end in gaps):  # spans overlap in part: all must add
                gaps, columns = [(0, len(rows) * size)], [s._replace(add=True) for s in columns]
            self.graph.programs[key, "gaps"] = gaps
            return [*[Sink((row,), i, 0) for i, row in enumerate(rows)], *columns]

        program, like = self._program(key, sinks), self.inputs[0]
        r, matrix = (
            like.new_empty(len(like), self.width),
            like.new_empty(len(like), self.width * size),
        )
        for start, end in self.graph.programs[key, "gaps"]:
            matrix[:, start:end] = 0
        program.run(self.uniforms, self.inputs, [r, matrix])
        return r, matrix.view(len(like), self.width, size)


def _runs(places: Places) -> Places:
    """The same with adjacent pieces joined."""
    runs: Places = []
    for at, size in places:
        start = runs.pop()[0] if runs and sum(runs[-1]) == at else at
        runs.append((start, at + size - start))
    return runs


def _add_at(sums: Tensor, places: Places, flat: Tensor) -> None:
    if places == [(0, len(sums))]:
        sums += flat
        return
    pieces = flat.split_with_sizes([size for _, size in places])
    torch._foreach_add_([sums.narrow(0, *place) for place in places], pieces)


def _move(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    if tensor.device == device:
        return tensor if tensor.dtype == dtype else tensor.to(dtype)
    if tensor.ndim == 0 and tensor.is_cpu and not tensor.requires_grad:  # a copy would wait
        return torch.full((), tensor.item(), dtype=dtype, device=device)
    return tensor.to(device, dtype)


def _gradient(
    cotangents: list[tuple[Node, Node]], offsets: Offsets, columns: dict[int, int]
) -> list[Sink]:
    """The gradient in the uniforms, and as an output in each input whose `columns` are given."""
    found = reverse(cotangents, {i for i, at in enumerate(offsets) if at >= 0}, set(columns))
    return _sinks(found, offsets) + [
        Sink((found.leaves.get(make("input", data=(slot, 0, column)), ZERO),), column, output)
        for output, (slot, count) in enumerate(columns.items())
        for column in range(count)
    ]


def _sinks(found: Gradients, offsets: Offsets) -> list[Sink]:
    vectors = [(node.data, g) for node, g in found.leaves.items() if node.op == "uniform"]
    return [Sink((g,), offsets[slot] + start) for (slot, start), g in vectors] + [
        Sink((h, g) if matrix.transposed else (g, h), offsets[matrix.slot] + matrix.offset)
        for matrix, g, h in found.matrices
    ]


def lay_out(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Offsets, int]:
    """Offsets that put the wanted tensors end to end, and their total size."""
    offsets, size = [], 0
    for tensor, want in zip(tensors, wanted, strict=True):
        offsets.append(size if want else -1)
        size += want * math.prod(tensor.shape)
    return tuple(offsets), size
