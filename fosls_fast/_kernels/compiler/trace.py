"""One call of a function of points, with the programs that give its values and derivatives."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import compress, pairwise
from typing import Any

import torch
from torch import Tensor

from .. import backend, ops
from ..batch import Batch, Seeds
from ..jets import Axes
from ..nested import as_columns
from ..network import Layers
from ..network import perceptron as by_layers
from . import perceptron, recording, reference
from .calculus import derivative, differentiate, reverse
from .descent import Goal, Offsets, gradient, plan, side_by_side, sinks_of
from .graph import MASK, ONE, Node, add_all, make, ordered, spread
from .lowering import Gather, lower
from .recording import Recorder, StandIn, Subgraph, Untraceable, as_matrix
from .schedule import Sink, primitive, schedule

MOST_CHECKED = 1 << 16  # points at which a new graph is compared with its function
MOST_PROGRAMS = 256  # of one graph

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
        y = recorder.marker(by_layers, x, layers.activations, *layers.paired)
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

    @cached_property
    def subgraph(self) -> Subgraph:
        return Subgraph(differentiate(self.outputs))

    def __call__(self, inputs: Sequence[Tensor], uniforms: Sequence[Tensor]) -> Tensor:
        """The outputs [N, O] as part of another function, whose recording notes a single call."""
        if type(inputs[0]) is StandIn:
            return recording.recorders()[-1].marker(
                recording.inline, self.subgraph, inputs, uniforms
            )
        return reference.evaluate(primitive(self.subgraph.nodes, keep_stops=True), inputs, uniforms)

    def derivatives(self, wanted: Sequence[Axes]) -> list[Node]:
        """Markers for these derivatives of the outputs, which must then be a jet's value."""
        return [
            derivative(y.args[0], y.data[0], ((axes, ONE),)) if axes else y
            for axes in wanted
            for y in self.outputs
        ]


class Trace:
    """`function(*inputs)`, for inputs that have a row for each point, and a result that has too.

    `uniforms` are the other tensors that it read, in the dtype of the inputs and on their device.
    If it is to `gather`, those with a row for each point are one input more.
    Raises `Untraceable` if the kernels cannot reproduce it, or if it raises anything itself.
    """

    def __init__(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], gather: bool = False
    ) -> None:
        points = inputs[0].shape[0]
        recorder = Recorder(inputs, gather and points <= MOST_CHECKED)
        try:
            result = recorder.run(function)
            if type(result) is not StandIn:
                raise Untraceable("does not compute a tensor from its points")
            compiled = recorder.last.compiled
            if result.number not in compiled:
                lowered = lower(recorder.last.path(), len(recorder.uniforms), result.number)
                compiled[result.number] = Graph(*lowered, recorder.device)
            self.graph: Graph = compiled[result.number]
            self.inputs = [as_matrix(x) for x in inputs]
            if data := recorder.data:
                self.inputs.append(data[0] if len(data) == 1 else torch.cat(data, 1))
            self.requires_grad = recorder.requires_grad
            dtype, device = recorder.dtype, recorder.device
            with torch.enable_grad():  # a Jacobian needs the way back to the parameters
                self.uniforms = [_move(tensor, dtype, device) for tensor in recorder.uniforms]
                self.uniforms += [self.uniforms[slot].take(at) for slot, at in self.graph.gathers]
            # Whether the trace holds the very tensors that were read, and so follows their values.
            same = map(operator.is_, self.uniforms, recorder.uniforms)
            self.live = not (recorder.eager or data or self.graph.gathers) and all(same)
            if (size := min(points, MOST_CHECKED).bit_length()) not in self.graph.checked:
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
                    [x[:points].to(dtype) for x in self.inputs],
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

    def _compiled(self, key: Any, build: Callable[[], Any]) -> Any:
        programs = self.graph.programs
        if key not in programs:
            if len(programs) > MOST_PROGRAMS:
                programs.clear()
            programs[key] = build()
        return programs[key]

    def _program(self, key: Any, sinks: Callable[[], list[Sink]]) -> ops.Program:
        return self._compiled(key, lambda: ops.Program(schedule(sinks())))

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

        def roots() -> list[Node]:
            slot, nodes = len(self.inputs), enumerate(self.graph.derivatives(wanted))
            # As one scalar, so that the highest derivatives can share a stream.
            terms = [make("input", data=(slot, *divmod(i, self.width))) * node for i, node in nodes]
            return [add_all(terms)]

        goal = Goal(roots, lambda rows: (None, [(rows[0], MASK)]), offsets, inward)
        return self._descend(
            ("backward", wanted), goal, self.uniforms, [*self.inputs, cotangents], sums
        )

    def squares(
        self, weights: Tensor, offsets: Offsets, inward: tuple[bool, ...], sums: Tensor
    ) -> list[Tensor]:
        """Add Σ weights · outputs² to the last of `sums`, and its gradient as `backward` does."""

        def total(rows: list[Node]) -> tuple[Sink, list[tuple[Node, Node]]]:
            slot, count = len(self.uniforms), len(weights)
            halves = [
                MASK * make("uniform", data=(slot, i % count)) * r for i, r in enumerate(rows)
            ]
            pairs = list(zip(rows, halves, strict=True))
            loss = Sink((add_all(r * half for r, half in pairs),), len(sums) - 1)
            return loss, [(r, 2 * half) for r, half in pairs]

        goal = Goal(lambda: self.graph.outputs, total, offsets, inward)
        key = "squares", weights.shape, sums.shape
        return self._descend(key, goal, [*self.uniforms, weights], self.inputs, sums)

    def _descend(
        self, key: Any, goal: Goal, uniforms: list[Tensor], inputs: list[Tensor], sums: Tensor
    ) -> list[Tensor]:
        around = backend.has_perceptrons(inputs[0])
        descent = self._compiled(
            (key, goal.offsets, goal.inward, around), lambda: plan(goal, uniforms, inputs, around)
        )
        outputs = [x.new_empty(x.shape) for x in compress(inputs, goal.inward)]
        descent.run(uniforms, inputs, outputs, sums)
        return outputs

    def tangent(self) -> tuple[Tensor, Tensor]:
        """The outputs [N, R], and their derivatives [N, R, C] in the first input."""
        like = self.inputs[0]
        points, count = like.shape

        def sinks() -> list[Sink]:
            rows, found = differentiate(self.graph.outputs), []
            for i, row in enumerate(rows):
                slopes = gradient([(row, MASK)], (), {0: count})
                found += [sink._replace(offset=sink.offset + i * count) for sink in slopes]
            return [*found, *[Sink((row,), i, 1) for i, row in enumerate(rows)]]

        slopes, r = like.new_empty(points, self.width * count), like.new_empty(points, self.width)
        self._program("tangent", sinks).run(self.uniforms, self.inputs, [slopes, r])
        return r, slopes.view(points, self.width, count)

    def batch(self, layers: Layers) -> Batch | None:
        """The outputs as rows of these `layers`, if they are affine in their jet."""
        sizes, slot, like = [t.numel() for t in self.uniforms], len(self.inputs), self.inputs[0]
        parts = perceptron.split(self.graph.outputs, sizes, (), slot)
        if not parts or [id(self.uniforms[i]) for i in parts.slots] != [*map(id, layers.tensors)]:
            return None
        count, outputs = len(parts.seeds), layers.outputs
        if not (rows := perceptron.affine(parts.rows, slot, count * outputs)):
            return None
        arrays = [[spread(seed, parts.inputs) for seed in parts.seeds], *rows, parts.coefficients]
        if any(n.op == "uniform" and n.data[0] in parts.slots for a in arrays for n in ordered(a)):
            return None
        made = [like.new_empty(len(like), sum(node.width for node in nodes)) for nodes in arrays]
        program = self._program("batch", lambda: side_by_side(arrays))
        program.run(self.uniforms, self.inputs, made[: 3 + bool(parts.coefficients)])
        (streams, a, b, factors), (first, _, *plan) = made, parts.plan
        products = tuple(zip(plan[::3], plan[1::3], plan[2::3], strict=True))
        seeds = Seeds(streams.unflatten(1, (count, -1)), first, products, factors)
        return Batch(seeds, a.unflatten(1, (-1, count, outputs)), b)

    def at(self, inputs: list[Tensor]) -> Trace:
        """The same on other inputs."""
        other = copy.copy(self)
        other.inputs = list(map(as_matrix, inputs))
        return other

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
                    s._replace(offset=s.offset + i * size, slot=1) for s in sinks_of(found, offsets)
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


def _move(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    if tensor.device == device:
        return tensor if tensor.dtype == dtype else tensor.to(dtype)
    if tensor.ndim == 0 and tensor.is_cpu and not tensor.requires_grad:  # a copy would wait
        return torch.full((), tensor.item(), dtype=dtype, device=device)
    return tensor.to(device, dtype)


def lay_out(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Offsets, int]:
    """Offsets that put the wanted tensors end to end, and their total size."""
    offsets, size = [], 0
    for tensor, want in zip(tensors, wanted, strict=True):
        offsets.append(size if want else -1)
        size += want * math.prod(tensor.shape)
    return tuple(offsets), size
