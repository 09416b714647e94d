"""The gradient of a sum over points: by one program, or around a perceptron's kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from . import perceptron
from .calculus import Gradients, differentiate, reverse
from .graph import MASK, ZERO, Node, columns, make, ordered, spread
from .schedule import Sink, schedule

Offsets = tuple[int, ...]  # where the gradient in each uniform goes; -1 if it is not wanted
Cotangents = list[tuple[Node, Node]]  # nodes, each with the gradient in it


class Goal(NamedTuple):
    """A sum over points, and the uniforms and inputs in which its gradient is wanted."""

    roots: Callable[[], list[Node]]  # with their derivatives still as markers
    total: Callable[[list[Node]], tuple[Sink | None, Cotangents]]  # of the roots, worked out
    offsets: Offsets
    inward: tuple[bool, ...]


def plan(
    goal: Goal, uniforms: Sequence[Tensor], inputs: Sequence[Tensor], perceptrons: bool
) -> ops.Program | AroundPerceptron:
    """What adds the goal and its gradient to the sums, and has an output for each inward input."""
    roots = goal.roots()
    wanted = {slot: inputs[slot].shape[1] for slot, want in enumerate(goal.inward) if want}
    sizes = [tensor.numel() for tensor in uniforms]
    if perceptrons and (around := _around(goal, roots, wanted, sizes, len(inputs))):
        return around
    loss, cotangents = goal.total(differentiate(roots))
    sinks = gradient(cotangents, goal.offsets, wanted)
    return ops.Program(schedule([loss, *sinks] if loss else sinks))


class AroundPerceptron(NamedTuple):
    parts: perceptron.Split
    before: ops.Program  # gives the seeds, the formula's data and the products' coefficients
    formula: ops.Program
    after: ops.Program | None  # goes on from the formula's extra results and the seeds' gradient
    widths: list[int]  # of those five arrays
    wanted: list[bool]  # the layers' tensors
    places: list[tuple[slice, slice]]  # in the sums and in the kernel's result

    def run(
        self, uniforms: list[Tensor], inputs: list[Tensor], outputs: list[Tensor], sums: Tensor
    ) -> None:
        parts, like = self.parts, inputs[0]
        shape = like.shape[0], len(parts.seeds), parts.inputs
        seeds, data, factors, extra, pulled = [like.new_empty(shape[0], n) for n in self.widths]
        written = 3 if self.widths[2] else 2 if self.widths[1] else 1
        self.before.run(uniforms, inputs, [seeds, data, factors][:written])
        flat = self.formula.between(
            [uniforms[slot] for slot in parts.slots],
            parts.codes,
            self.wanted,
            (seeds.view(shape), factors, parts.plan),
            data,
            extra,
            pulled.view(shape) if self.widths[4] else None,
        )
        if self.places:
            torch._foreach_add_(
                [sums[to] for to, _ in self.places], [flat[at] for _, at in self.places]
            )
        if self.after:
            self.after.run(uniforms, [*inputs, extra, pulled], outputs, sums)


def _around(
    goal: Goal, roots: list[Node], wanted: dict[int, int], sizes: list[int], slot: int
) -> AroundPerceptron | None:
    """`slot` is the first that no input has."""
    offsets = goal.offsets
    slots = {"uniform": _trained(offsets), "input": set(wanted)}
    late = {node for node in ordered(roots) if node.op in slots and node.data[0] in slots[node.op]}
    if not (parts := perceptron.split(roots, sizes, late, slot)):
        return None
    size = len(parts.seeds) * sizes[parts.slots[-1]]
    loss, cotangents = goal.total(parts.rows)
    sinks = gradient(cotangents, offsets, wanted | {slot: size})
    extras = [sink for sink in sinks[:-size] if sink.nodes != (ZERO,)]  # what bypasses the layers
    results = [*sinks[-size:], loss or Sink((ZERO,), 0), *extras]
    if not (found := perceptron.between([sink.nodes[0] for sink in results], slot, size)):
        return None

    seeds = [spread(seed, parts.inputs) for seed in parts.seeds]
    arrays = [seeds, found[1], parts.coefficients]
    starts = [0, *accumulate(sink.size for sink in extras)]
    after = [
        sink._replace(nodes=(MASK * columns(slot, start, sink.size),))
        for sink, start in zip(extras, starts, strict=False)
    ]
    pulled = [
        (seed, MASK * columns(slot + 1, s * seed.width, seed.width)) for s, seed in enumerate(seeds)
    ]
    after += gradient(pulled, offsets, wanted)
    widths = [sum(node.width for node in nodes) for nodes in arrays]
    widths += starts[-1], widths[0] * (not late.isdisjoint(ordered(seeds)))
    own = [(offsets[i], sizes[i]) for i in parts.slots if offsets[i] >= 0]
    return AroundPerceptron(
        parts,
        ops.Program(schedule(side_by_side(arrays))),
        ops.Program(found[0]),
        ops.Program(schedule(after)) if after else None,
        widths,
        [offsets[i] >= 0 for i in parts.slots],
        _runs([*own, (loss.offset, 1)] if loss else own),
    )


def side_by_side(arrays: Sequence[Sequence[Node]]) -> list[Sink]:
    """An output for each list of nodes of one width."""
    return [
        Sink((node,), i * node.width, output)
        for output, nodes in enumerate(arrays)
        for i, node in enumerate(nodes)
    ]


def _runs(pieces: list[tuple[int, int]]) -> list[tuple[slice, slice]]:
    """Where the consecutive pieces of a vector go, given as offsets and sizes, and where they are.

    Adjacent ones are joined.
    """
    runs: list[tuple[slice, slice]] = []
    end = 0
    for at, size in pieces:
        joined = runs and runs[-1][0].stop == at
        to, start = [run.start for run in runs.pop()] if joined else (at, end)
        end += size
        runs.append((slice(to, at + size), slice(start, end)))
    return runs


def _trained(offsets: Offsets) -> set[int]:
    return {slot for slot, at in enumerate(offsets) if at >= 0}


def gradient(cotangents: Cotangents, offsets: Offsets, widths: dict[int, int]) -> list[Sink]:
    """The gradient in the uniforms, and as an output in each input whose width is given."""
    found = reverse(cotangents, _trained(offsets), set(widths))
    return sinks_of(found, offsets) + [
        Sink((found.leaves.get(make("input", data=(slot, 0, column)), ZERO),), column, output)
        for output, (slot, count) in enumerate(widths.items())
        for column in range(count)
    ]


def sinks_of(found: Gradients, offsets: Offsets) -> list[Sink]:
    """Those that sum the gradient in the uniforms."""
    vectors = [(node.data, g) for node, g in found.leaves.items() if node.op == "uniform"]
    return [Sink((g,), offsets[slot] + start) for (slot, start), g in vectors] + [
        Sink((h, g) if matrix.transposed else (g, h), offsets[matrix.slot] + matrix.offset)
        for matrix, g, h in found.matrices
    ]
