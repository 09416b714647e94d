"""Derivatives of a graph: Taylor mode in the points, and reverse mode in everything else.

A *stream* is one linear differential operator applied to every node. Linear layers commute with it,
products follow Leibniz's rule, and functions Faà di Bruno's formula. An operator needs the streams
of all lower derivatives, but not those of its own terms: a Laplacian in d dimensions takes d + 2
streams, not 2 d + 1 (the forward Laplacian of Li et al. 2024; Dangel et al. 2025 for any order).
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

from ..jets import Axes
from . import graph
from .functions import slope
from .graph import ONE, ZERO, Matrix, Node, add_all, make, ordered, rebuild, rewrite

Operator = tuple[tuple[Axes, Node], ...]  # Σ c ∂^α, whose coefficients are not differentiated
Stream = Callable[[Node, Operator], Node]  # looks up an operator applied to a node
CONSTANT = {"stop", "compare"}


def derivative(y: Node, group: int, operator: Operator) -> Node:
    """The marker for `operator` applied to y, in the variables of one group."""
    return make("derivative", [y, *[c for _, c in operator]], (group, *[a for a, _ in operator]))


def _operator(node: Node) -> Operator:
    return tuple(zip(node.data[1:], node.args[1:], strict=True))


@functools.cache
def splits(axes: Axes) -> Counter[tuple[Axes, Axes]]:
    """The ways to share the axes between two factors that both get some."""
    ways: Counter[tuple[Axes, Axes]] = Counter()
    for size in range(1, len(axes)):
        for left in combinations(range(len(axes)), size):
            right = tuple(axis for i, axis in enumerate(axes) if i not in left)
            ways[tuple(axes[i] for i in left), right] += 1
    return ways


@functools.cache
def _partitions(axes: Axes) -> Counter[tuple[Axes, ...]]:
    """The set partitions of the axes, counted by the derivatives that they multiply."""
    if not axes:
        return Counter([()])
    ways: Counter[tuple[Axes, ...]] = Counter()
    for blocks, count in _partitions(axes[:-1]).items():
        for i, block in enumerate([*blocks, ()]):
            ways[tuple(sorted([*blocks[:i], (*block, axes[-1]), *blocks[i + 1 :]]))] += count
    return ways


def below(derivatives: Iterable[Axes]) -> set[Axes]:
    """The lower derivatives that these are computed from, the value aside."""
    return {left for axes in derivatives for left, _ in splits(axes)}


def closure(operators: Sequence[Operator]) -> list[Operator]:
    """The streams that carry these operators."""
    lower = sorted(below(axes for operator in operators for axes, _ in operator))
    return list(dict.fromkeys([*[((axes, ONE),) for axes in lower], *operators]))


def is_plain(operator: Operator) -> bool:
    return len(operator) == 1 and operator[0][1] is ONE


def taylor(
    roots: Sequence[Node],
    group: int,
    operators: Iterable[Operator],
    given: dict[Node, dict[Operator, Node]] | None = None,
) -> Stream:
    """Carry these operators through the graph, from its variables and any `given` streams."""
    keys, streams = closure(list(operators)), dict(given or {})

    def stream(node: Node, operator: Operator) -> Node:
        return streams[node][operator] if node in streams else ZERO

    def plain(node: Node, axes: Axes) -> Node:
        return stream(node, ((axes, ONE),))

    def combine(operator: Operator, term: Callable[[Axes], Node]) -> Node:
        alike: dict[Node, Node] = defaultdict(lambda: ZERO)
        for axes, c in operator:
            k, rest = graph.factor(c)
            alike[rest] += k * term(axes)
        return add_all(c * terms for c, terms in alike.items())

    def rule(node: Node, operator: Operator) -> Node:
        own = [stream(arg, operator) for arg in node.args]
        if node.op == "variable":
            return own[0] if node.data[0] != group else dict(operator).get(node.data[1:], ZERO)
        if node.op == "select":
            return graph.select(node.args[0], *own[1:])
        if node.op == "multiply":
            a, b = node.args

            def cross(axes: Axes) -> Node:
                ways = splits(axes).items()
                return add_all(n * plain(a, left) * plain(b, right) for (left, right), n in ways)

            return own[0] * b + a * own[1] + combine(operator, cross)
        if node.op == "function":
            (z,), f = node.args, slope(node)

            def bell(size: int, axes: Axes) -> Node:
                ways = [
                    (n, blocks) for blocks, n in _partitions(axes).items() if len(blocks) == size
                ]
                return add_all(
                    n * math.prod([plain(z, b) for b in bs], start=ONE) for n, bs in ways
                )

            result = f * own[0]
            for size in range(2, max(len(axes) for axes, _ in operator) + 1):
                f = slope(f)
                result += f * combine(operator, functools.partial(bell, size))
            return result
        return rebuild(node, own)

    for node in ordered(roots, streams.__contains__):
        seeded = node.op == "variable" and node.data[0] == group
        if seeded or (node.op not in CONSTANT and any(arg in streams for arg in node.args)):
            streams[node] = {operator: rule(node, operator) for operator in keys}
    return stream


def _innermost(roots: Sequence[Node]) -> list[Node]:
    """The derivative markers of one group that have no others below them."""
    above: set[Node] = set()
    found = []
    for node in ordered(roots):
        if any(arg in above for arg in node.args):
            above.add(node)
        elif node.op == "derivative":
            above.add(node)
            found.append(node)
    return [node for node in found if node.data[0] == found[0].data[0]]


def _collapse(roots: Sequence[Node], markers: Sequence[Node], late: Container[Node]) -> list[Node]:
    """`roots` with each linear combination of an output's highest derivatives as one operator."""
    group, lower = markers[0].data[0], below(axes for node in markers for axes in node.data[1:])
    highest = {node for node in markers if len(node.args) == 2 and node.data[1] not in lower}
    # A coefficient must be known before the network's sweep begins.
    deep = {node for node in ordered(roots) if node in late}
    # Each node is rest + Σ terms[y, α] ∂^α y. It takes that form only where it adds two terms of
    # one output, so that a factor common to a whole operator stays outside it.
    new: dict[Node, Node] = {}
    rest: dict[Node, Node] = {}
    terms: dict[Node, dict[tuple[Node, Axes], Node]] = defaultdict(dict)

    def whole(node: Node) -> Node:
        by_output = defaultdict(list)
        for (y, axes), c in sorted(terms[node].items(), key=lambda item: item[0][1]):
            by_output[y].append((axes, c))
        return rest[node] + add_all(
            derivative(y, group, tuple(sums))
            if len(sums) > 1
            else sums[0][1] * derivative(y, group, ((sums[0][0], ONE),))
            for y, sums in by_output.items()
        )

    for node in ordered(roots):
        if node.op in ("linear", "derivative") or any(arg in deep for arg in node.args):
            deep.add(node)
        known = [arg for arg in node.args if arg not in deep]
        new[node] = rest[node] = rebuild(node, [new[arg] for arg in node.args])
        if node in highest:
            rest[node], terms[node] = ZERO, {(node.args[0], node.data[1]): node.args[1]}
        elif node.width == 1 and node.op == "add":
            rest[node] = rebuild(node, [rest[arg] for arg in node.args])
            for key, c in [item for arg in node.args for item in terms[arg].items()]:
                terms[node][key] = terms[node].get(key, ZERO) + c
            left, right = ({y for y, _ in terms[arg]} for arg in node.args)
            new[node] = whole(node) if left & right else new[node]
        elif node.width == 1 and (node.op == "scale" or (node.op == "multiply" and known)):
            rest[node] = rebuild(node, [rest[arg] for arg in node.args])
            by = node.data if node.op == "scale" else known[0]
            terms[node] = {key: by * c for arg in node.args for key, c in terms[arg].items()}
    return [new[root] for root in roots]


def _count(markers: Sequence[Node]) -> int:
    return len(closure(list(map(_operator, markers))))


def differentiate(
    roots: Sequence[Node], carry: Callable[..., Stream] = taylor, late: Container[Node] = ()
) -> list[Node]:
    """`roots` with every derivative marker worked out, in as few streams as can be found.

    No stream's operator depends on the `late` leaves.
    """

    def value(node: Node, args: list[Node]) -> Node:
        return args[0] if node.op == "derivative" and node.data[1] == () else rebuild(node, args)

    roots = rewrite(roots, value)
    while markers := _innermost(roots):
        collapsed = _collapse(roots, markers, late)
        fewer = _innermost(collapsed)
        if fewer and fewer[0].data[0] == markers[0].data[0] and _count(fewer) < _count(markers):
            roots, markers = collapsed, fewer
        outputs = [node.args[0] for node in markers]
        stream = carry(outputs, markers[0].data[0], map(_operator, markers))
        done = {node: stream(node.args[0], _operator(node)) for node in markers}
        roots = rewrite(roots, lambda node, args, done=done: done.get(node) or rebuild(node, args))  # type: ignore[misc]
    return list(roots)


class Gradients(NamedTuple):
    """The gradient in each leaf, and for each use of a matrix the two factors of that in it."""

    leaves: dict[Node, Node]
    matrices: list[tuple[Matrix, Node, Node]]  # the gradient in the product, and what it multiplied


def reverse(
    cotangents: Sequence[tuple[Node, Node]], uniforms: set[int], inputs: set[int]
) -> Gradients:
    """The gradient of Σ cotangent · root in these slots. The cotangents count as constants."""
    nodes = ordered(root for root, _ in cotangents)
    wanted = {"uniform": uniforms, "linear": uniforms, "input": inputs}
    active: set[Node] = set()
    for node in nodes:
        source = node.op in wanted and node.data[0] in wanted[node.op]
        if source or (node.op not in CONSTANT and any(arg in active for arg in node.args)):
            active.add(node)

    pieces: dict[Node, list[tuple[int, int, Node]]] = defaultdict(list)  # start, end, gradient
    for root, cotangent in cotangents:
        pieces[root].append((0, root.width, cotangent))
    result = Gradients({}, [])
    for node in reversed(nodes):
        if node not in active or (g := _assemble(pieces.pop(node, []), node.width)) is ZERO:
            continue
        if not node.args:
            result.leaves[node] = graph.spread(g, node.width)
        if node.op == "linear" and node.data.slot in uniforms:
            result.matrices.append((node.data, graph.spread(g, node.width), node.args[0]))
        for i, arg in enumerate(node.args):
            if arg in active:
                start = node.data if node.op == "slice" else 0
                end = start + (node.width if node.op == "slice" else arg.width)
                pieces[arg].append((start, end, _pull(node, i, g)))
    return result


def _pull(node: Node, i: int, g: Node) -> Node:
    """The gradient in argument i, given that in the node."""
    arg = node.args[i]
    match node.op:
        case "linear":
            return graph.linear(node.data.T, g)
        case "concat":
            return graph.part(g, sum(other.width for other in node.args[:i]), arg.width)
        case "scale":
            g = node.data * g
        case "multiply":
            g = g * node.args[1 - i]
        case "function":
            g = g * slope(node)
        case "select":
            g = graph.select(node.args[0], g if i == 1 else ZERO, g if i == 2 else ZERO)
    return graph.total(g, node.width) if arg.width < node.width else g


def _assemble(pieces: Sequence[tuple[int, int, Node]], width: int) -> Node:
    """The sum of gradients that each cover part of a vector."""
    edges = sorted({0, width, *[edge for start, end, _ in pieces for edge in (start, end)]})
    partial = [piece for piece in pieces if piece[:2] != (0, width)]
    parts = [
        add_all(graph.part(g, a - start, b - a) for start, end, g in partial if start <= a < end)
        for a, b in pairwise(edges)
    ]
    joined = graph.concat(parts, [b - a for a, b in pairwise(edges)])
    return add_all(g for start, end, g in pieces if (start, end) == (0, width)) + joined
