"""What a network and its residuals compute at one point, as a graph of vectors.

A node is a vector of `width` numbers. In a pointwise operation, a width of 1 stands for any.
Equal expressions are one object, and constructors fold zeros, ones and constant factors, so a
derivative that vanishes costs nothing and one that is needed twice is computed once.

    leaves      constant, input (a column with a number for each point), uniform (part of a tensor
                that all points share), mask (0 in the padding of a tile, and otherwise 1)
    pointwise   scale, add, multiply, function, compare, select, spread
    across      linear, total, slice, concat
    markers     stop (no derivative passes), variable, derivative
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

POINTWISE = {"scale", "add", "multiply", "function", "compare", "select", "spread"}


class Matrix(NamedTuple):
    """Weights [outputs, inputs] at `offset` in a uniform tensor, or there as [inputs, outputs]."""

    slot: int
    offset: int
    outputs: int
    inputs: int
    transposed: bool

    @property
    def T(self) -> Matrix:
        return Matrix(self.slot, self.offset, self.inputs, self.outputs, not self.transposed)


class Node:
    __slots__ = ("__weakref__", "args", "data", "op", "rank", "width")
    op: str
    args: tuple[Node, ...]
    width: int
    data: Any
    rank: int  # orders the terms of sums and products, in the same way in every process

    def __add__(self, other: Value) -> Node:
        return add(self, lift(other))

    def __mul__(self, other: Value) -> Node:
        return multiply(self, lift(other))

    def __neg__(self) -> Node:
        return scale(-1, self)

    def __sub__(self, other: Value) -> Node:
        return self + -other

    def __rsub__(self, other: Value) -> Node:
        return -self + other

    def __truediv__(self, other: Value) -> Node:
        return self * lift(other) ** -1

    def __rtruediv__(self, other: Value) -> Node:
        return self**-1 * other

    def __pow__(self, exponent: float) -> Node:
        if exponent in (0, 1):
            return self if exponent else ONE
        if self.op == "constant" and (self.data > 0 or (self.data and exponent % 1 == 0)):
            return constant(self.data**exponent)
        return function("power", self, float(exponent))

    __radd__, __rmul__ = __add__, __mul__


Value = Node | float
_nodes: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


def make(op: str, args: Sequence[Node] = (), data: Any = None, width: int | None = None) -> Node:
    """The node with these parts; by default it is as wide as its widest argument."""
    width = width or max([arg.width for arg in args], default=1)
    key = op, width, data, *map(id, args)
    if (node := _nodes.get(key)) is None:
        node = Node()
        node.op, node.args, node.width, node.data = op, tuple(args), width, data
        node.rank = zlib.crc32(repr((op, width, data, [arg.rank for arg in args])).encode())
        _nodes[key] = node
    return node


def constant(value: float) -> Node:
    return make("constant", data=float(value) + 0.0)


ZERO, ONE, MASK = constant(0), constant(1), make("mask")


def lift(value: Value) -> Node:
    return value if isinstance(value, Node) else constant(value)


def factor(node: Node) -> tuple[float, Node]:
    """A node as a number times the rest."""
    if node.op == "constant":
        return node.data, ONE
    return (node.data, node.args[0]) if node.op == "scale" else (1.0, node)


def scale(k: float, node: Node) -> Node:
    own, rest = factor(node)
    k = k * own if k and own else 0
    if rest is ONE or k == 0:
        return constant(k)
    return rest if k == 1 else make("scale", [rest], float(k))


def add(a: Node, b: Node) -> Node:
    if a is ZERO or b is ZERO:
        return b if a is ZERO else a
    (j, p), (k, q) = factor(a), factor(b)
    if p is q:
        return scale(j + k, p)
    return make("add", (a, b) if a.rank < b.rank else (b, a))


def multiply(a: Node, b: Node) -> Node:
    (j, p), (k, q) = factor(a), factor(b)
    if p is ONE or q is ONE:
        return scale(j, b) if p is ONE else scale(k, a)
    return scale(j * k, make("multiply", (p, q) if p.rank < q.rank else (q, p)))


def add_all(terms: Iterable[Node]) -> Node:
    return sum(terms, ZERO)


def function(name: str, z: Node, parameter: float = 0) -> Node:
    """A function of functions.py. Its `parameter` is an exponent, or the order of a derivative."""
    return make("function", [z], (name, parameter))


def compare(name: str, a: Value, b: Value) -> Node:
    """1 where a is "less" than b, "at_most" b or "equal" to it, and otherwise 0."""
    return make("compare", [lift(a), lift(b)], name)


def select(condition: Node, a: Value, b: Value) -> Node:
    a, b = lift(a), lift(b)
    return a if a is b else make("select", [condition, a, b])


def spread(node: Node, width: int) -> Node:
    """`node` at its full width."""
    return node if node.width == width else make("spread", [node], width=width)


def linear(matrix: Matrix, h: Node) -> Node:
    return ZERO if h is ZERO else make("linear", [spread(h, matrix.inputs)], matrix, matrix.outputs)


def total(node: Node, width: int) -> Node:
    """The sum of the entries of a vector of this width."""
    k, rest = factor(node)
    return scale(width, node) if node.width == 1 else scale(k, make("total", [rest], width=1))


def part(node: Node, start: int, width: int) -> Node:
    if node.width in (1, width):
        return node
    if node.op == "uniform":
        return make("uniform", data=(node.data[0], node.data[1] + start), width=width)
    if node.op == "slice":
        return part(node.args[0], node.data + start, width)
    return make("slice", [node], start, width)


def concat(pieces: Sequence[Node], widths: Sequence[int]) -> Node:
    if len(pieces) == 1 or all(piece is ZERO for piece in pieces):
        return pieces[0]
    return make("concat", list(map(spread, pieces, widths)), width=sum(widths))


def columns(slot: int, start: int, width: int) -> Node:
    """Adjacent columns of an input."""
    return concat([make("input", data=(slot, 0, start + i)) for i in range(width)], [1] * width)


def rebuild(node: Node, args: Sequence[Node]) -> Node:
    """The operation of `node` on other arguments, which may be narrower than its own."""
    match node.op:
        case "scale":
            return scale(node.data, *args)
        case "add":
            return add(*args)
        case "multiply":
            return multiply(*args)
        case "select":
            return select(*args)
        case "spread":
            return args[0]
        case "linear":
            return linear(node.data, *args)
        case "total":
            return total(args[0], node.args[0].width)
        case "slice":
            return part(args[0], node.data, node.width)
        case "concat":
            return concat(args, [arg.width for arg in node.args])
    return make(node.op, args, node.data) if args else node


def ordered(roots: Iterable[Node], given: Callable[[Node], bool] | None = None) -> list[Node]:
    """The nodes that `roots` depend on, each after its arguments, short of any that are `given`."""
    done: dict[Node, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        node, ready = pending.pop()
        if ready:
            done[node] = None
        elif node not in done and not (given and given(node)):
            pending.append((node, True))
            pending += [(arg, False) for arg in node.args[::-1]]
    return list(done)


def rewrite(roots: Sequence[Node], rule: Callable[[Node, list[Node]], Node]) -> list[Node]:
    """`roots` with each node replaced by `rule(node, its new arguments)`."""
    new: dict[Node, Node] = {}
    for node in ordered(roots):
        new[node] = rule(node, [new[arg] for arg in node.args])
    return [new[root] for root in roots]
