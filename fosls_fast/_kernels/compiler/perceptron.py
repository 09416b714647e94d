"""Finds a plain perceptron inside a graph, since on a GPU its own kernels beat a program.

The graph then falls into three parts: a program for the streams that enter the perceptron, the
perceptron, and a program for the residuals, which takes the streams that leave it as an input.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from ..cuda import MOST_LAYERS, MOST_STREAMS
from ..network import activation_code
from . import calculus
from .calculus import Operator, Stream
from .graph import Node, concat, make, ordered, rebuild, rewrite

MOST_THIN = 16  # inputs and outputs, whose layers get no tensor cores in those kernels
ACTIVATIONS = {
    ("function", (name, 0)): activation_code(name) for name in ("tanh", "sin", "sigmoid")
}


class Split(NamedTuple):
    slots: list[int]  # of each weight, followed by its bias
    codes: list[int]
    plan: list[int]  # as `Seeds.plan`
    seeds: list[Node]  # each as wide as the perceptron's input, or of width 1
    coefficients: list[Node]
    rows: list[Node]


class _Unfit(Exception):
    pass


def _layer(node: Node, sizes: Sequence[int]) -> tuple[list[int], Node] | None:
    """The slots of a whole weight and a whole bias, with what they are applied to."""
    parts = {arg.op: arg for arg in node.args} if node.op == "add" else {}
    if parts.keys() != {"linear", "uniform"}:
        return None
    matrix, bias = parts["linear"].data, parts["uniform"]
    whole = sizes[matrix.slot] == matrix.inputs * matrix.outputs and not matrix.transposed
    if not whole or not sizes[bias.data[0]] == bias.width == matrix.outputs:
        return None
    return [matrix.slot, bias.data[0]], parts["linear"].args[0]


def split(
    outputs: Sequence[Node], sizes: Sequence[int], trained: Container[int], slot: int
) -> Split | None:
    """The parts, if all linear layers form one perceptron with nothing `trained` before it.

    `sizes` are the uniforms'. The rows read the perceptron's streams from the input in `slot`.
    """
    nodes = ordered(outputs)
    ends = [node for node in nodes if _layer(node, sizes)]
    if not 2 < len(ends) <= MOST_LAYERS or len(ends) != sum(node.op == "linear" for node in nodes):
        return None
    slots: list[int] = []
    codes: list[int] = []
    z = end = ends[-1]
    for below in [*ends[-2::-1], None]:
        own, h = _layer(z, sizes) or ([], z)
        slots[:0] = own
        if below:
            if h.args != (below,) or (h.op, h.data) not in ACTIVATIONS:
                return None
            codes.insert(0, ACTIVATIONS[h.op, h.data])
            z = below
    if max(h.width, end.width) > MOST_THIN:
        return None
    found: list[tuple[list[int], list[Node], list[Node]]] = []

    def leaving(s: int) -> Node:
        columns = [make("input", data=(slot, 0, s * end.width + o)) for o in range(end.width)]
        return concat(columns, [1] * end.width)

    def carry(roots: Sequence[Node], group: int, operators: Iterable[Operator]) -> Stream:
        operators = list(operators)
        keys = sorted(calculus.closure(operators), key=_order)
        if found or _order(keys[-1]) > 2 or sum(map(len, keys)) >= MOST_STREAMS:
            raise _Unfit
        place = {key[0][0]: s for s, key in enumerate(keys, 1) if calculus.is_plain(key)}
        terms = [(s, axes, c) for s, key in enumerate(keys, 1) for axes, c in key if len(axes) == 2]
        plan = [sum(_order(key) == 1 for key in keys), len(terms)]
        plan += [i for s, (a, b), _ in terms for i in (s, place[a,], place[b,])]
        entering = calculus.taylor([h], group, operators)
        found.append((plan, [h, *[entering(h, key) for key in keys]], [c for *_, c in terms]))
        given = {end: {key: leaving(s) for s, key in enumerate(keys, 1)}}
        return calculus.taylor(roots, group, operators, given)

    try:
        rows = calculus.differentiate(outputs, carry)
    except _Unfit:
        return None
    # Differentiation has rebuilt the graph, but into equal nodes wherever there was no marker.
    rows = rewrite(rows, lambda node, args: leaving(0) if node is end else rebuild(node, args))
    plan, seeds, coefficients = found[0] if found else ([0, 0], [h], [])
    before = ordered([*seeds, *coefficients])
    if (
        len(set(slots)) < len(slots)
        or any(node.op == "linear" for node in ordered(rows))
        or any(
            node.op == "derivative" or (node.op == "uniform" and node.data[0] in trained)
            for node in before
        )
    ):
        return None
    return Split(slots, codes, plan, seeds, coefficients, rows)


def _order(operator: Operator) -> int:
    return max(len(axes) for axes, _ in operator)
