"""Finds a plain perceptron inside a graph, since its own kernels beat a program.

The graph then falls into three parts: all that precedes the perceptron, the perceptron, and a
formula for the loss, which runs between its sweeps.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from ..cuda import MOST_LAYERS, MOST_STREAMS
from ..network import activation_code
from . import calculus
from .calculus import Operator, Stream
from .graph import MASK, ONE, ZERO, Node, add_all, columns, make, ordered, part, rebuild, rewrite
from .schedule import Code, formula, primitive

MOST_THIN = 16  # inputs and outputs, whose layers get no tensor cores in those kernels
MOST_NUMBERS = 2048  # that a formula computes, which takes them one at a time
ACTIVATIONS = {
    ("function", (name, 0)): activation_code(name) for name in ("tanh", "sin", "sigmoid")
}


class Split(NamedTuple):
    slots: list[int]  # of each weight, followed by its bias
    codes: list[int]
    inputs: int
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
    outputs: Sequence[Node], sizes: Sequence[int], late: Container[Node], slot: int
) -> Split | None:
    """The parts, if all linear layers form one perceptron.

    `sizes` are the uniforms'. The rows read the perceptron's streams from the input in `slot`.
    The kernels give no gradient in the coefficients, so those depend on none of the `late` leaves.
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
        return columns(slot, s * end.width, end.width)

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
        rows = calculus.differentiate(outputs, carry, late)
    except _Unfit:
        return None
    # Differentiation has rebuilt the graph, but into equal nodes wherever there was no marker.
    rows = rewrite(rows, lambda node, args: leaving(0) if node is end else rebuild(node, args))
    plan, seeds, coefficients = found[0] if found else ([0, 0], [h], [])
    if (
        len(set(slots)) < len(slots)
        or any(node.op == "linear" for node in ordered(rows))
        or any(node.op == "derivative" for node in ordered([*seeds, *coefficients]))
        or any(node in late for node in ordered(coefficients))
    ):
        return None
    return Split(slots, codes, h.width, plan, seeds, coefficients, rows)


def affine(rows: Sequence[Node], slot: int, size: int) -> tuple[list[Node], list[Node]] | None:
    """A and b, if the rows are A·input - b for the `size` numbers of the input in `slot`."""
    jet = [make("input", data=(slot, 0, i)) for i in range(size)]
    varying = set(jet)
    for node in ordered(rows):
        if moving := [arg for arg in node.args if arg in varying]:
            varying.add(node)
            linear = node.op in ("add", "scale", "slice", "concat", "spread", "total")
            if not linear and (node.op != "multiply" or len(moving) > 1):
                return None
    slopes = [calculus.reverse([(row, ONE)], set(), {slot}).leaves for row in rows]
    at_zero = rewrite(rows, lambda node, args: ZERO if node in jet else rebuild(node, args))
    return [slope.get(node, ZERO) for slope in slopes for node in jet], [-row for row in at_zero]


def between(roots: Sequence[Node], slot: int, size: int) -> tuple[Code, list[Node]] | None:
    """The formula for the entries of `roots`, if it is short, from the `size` numbers of the input
    in `slot`. It comes with its data: what it reads that does not depend on those numbers."""
    nodes = ordered(roots := primitive(roots))
    if sum(node.width for node in nodes) > MOST_NUMBERS:
        return None
    entries: dict[Node, list[Node]] = {}
    for node in nodes:
        entries[node] = _entries(node, [entries[arg] for arg in node.args])
    results = [entry for root in roots for entry in entries[root]]
    jet = [make("input", data=(slot, 0, i)) for i in range(size)]
    inside, read = set(jet), list(results)
    for node in ordered(results):
        if any(arg in inside for arg in node.args):
            inside.add(node)
            read += node.args
    data = [node for node in dict.fromkeys(read) if node not in inside and node.op != "constant"]
    return formula([*jet, *data], results), data


def _entries(node: Node, args: list[list[Node]]) -> list[Node]:
    """A vector as nodes of width 1, given its arguments as such."""
    match node.op:
        case "concat":
            return [entry for arg in args for entry in arg]
        case "slice":
            return args[0][node.data :][: node.width]
        case "total":
            return [add_all(args[0])]
        case "uniform":
            return [part(node, i, 1) for i in range(node.width)]
    if node is MASK:
        return [ONE]
    return [rebuild(node, [arg[i % len(arg)] for arg in args]) for i in range(node.width)]


def _order(operator: Operator) -> int:
    return max(len(axes) for axes, _ in operator)
