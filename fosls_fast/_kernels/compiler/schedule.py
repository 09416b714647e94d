"""Orders a graph into the steps of a program, and gives each vector its rows in a tile's arena.

A node's *stage* is the number of linear layers before it, then its place among the other operations
that cross units. The steps of a stage are independent. All streams of a layer fall into one stage,
so they share a pass over the weights, and a stage's pointwise nodes of one width become one `map`.

The reverse sweep is whatever depends on the mask. It computes cheap pointwise values of the forward
sweep again, since an operation on a temporary costs less than a trip to the second-level cache.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from . import functions
from .graph import MASK, POINTWISE, Matrix, Node, factor, make, ordered, rebuild, rewrite, spread

# In the order of the enumerations in csrc/program.h.
# fmt: off
ACTIONS = [
    "fill", "mask", "load", "store", "accumulate", "total", "map", "multiply", "outer",
    "store_outer",
]
OPERATIONS = [
    "constant", "scale", "multiply", "scale_add", "multiply_add", "select", "less", "at_most",
    "equal", "reciprocal", "sqrt", "power", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh",
    "sigmoid", "softplus", "erfc", "atan", "floor",
]
# fmt: on
BROADCAST, ARRAY, TEMPORARY = range(3)

Instruction = tuple[int, int, int, int, int, float]
Stage = tuple[int, int]
SETUP: Stage = (-1, 0)  # run once, before the first tile


class Sink(NamedTuple):
    """Where a vector goes, or the outer product of two. With no `slot` it is summed over points."""

    nodes: tuple[Node, ...]
    offset: int  # in the sums, or among an output's columns
    slot: int | None = None
    plane: int = 0
    add: bool = False  # to what the output holds, even at the first write

    @property
    def size(self) -> int:
        return self.nodes[0].width * (self.nodes[1].width if len(self.nodes) > 1 else 1)


class Step(NamedTuple):
    """As in csrc/program.h."""

    action: str
    width: int = 1
    depth: int = 0
    row: int = 0
    slot: int = 0
    plane: int = 0
    offset: int = 0
    first: int = 0
    length: int = 0
    flag: int = 0


class Code(NamedTuple):
    """The arguments of `Program` in csrc/bindings.cpp."""

    steps: list[tuple[int, ...]]  # each with whether it ends its stage
    setup: int  # the number of steps that run once
    instructions: list[Instruction]
    pairs: list[tuple[int, int]]


def primitive(roots: Sequence[Node], keep_stops: bool = False) -> list[Node]:
    """`roots` with no markers, and only those functions that the back ends have."""

    def rule(node: Node, args: list[Node]) -> Node:
        if node.op == "function":
            return functions.expand(node.data[0], args[0], node.data[1])
        if node.op == "variable" or (node.op == "stop" and not keep_stops):
            return args[0]
        return rebuild(node, args)

    return [spread(new, old.width) for new, old in zip(rewrite(roots, rule), roots, strict=True)]


def schedule(sinks: Sequence[Sink]) -> Code:
    """The program that fills `sinks`. The first write to part of an output overwrites it."""
    roots = iter(primitive([node for sink in sinks for node in sink.nodes]))
    sinks = [sink._replace(nodes=tuple(next(roots) for _ in sink.nodes)) for sink in sinks]
    return _Scheduler(sinks).code()


def formula(given: Sequence[Node], results: Sequence[Node]) -> Code:
    """A `Formula` of csrc/kernels.h on primitive nodes of width 1."""
    rows = {node: 4 * i + ARRAY for i, node in enumerate(given)}
    copies = [make("spread", [node], i) for i, node in enumerate(results)]  # even of equal ones
    own = {node: 4 * i + ARRAY for i, node in enumerate(copies, len(given))}

    def row(operand: int) -> int:
        after = 4 * (len(given) + len(results)) + ARRAY - TEMPORARY
        return operand + after if operand % 4 == TEMPORARY else operand

    code = [
        (op, row(to), row(a), row(b), row(c), k)
        for op, to, a, b, c, k in _instructions(own, rows, rows.__getitem__)
    ]
    step = ACTIONS.index("map"), *Step("map", length=len(code))[1:], True
    return Code([step], 0, code, [])


def _inline(arg: Node, node: Node) -> bool:
    return arg.op in POINTWISE and node.op in POINTWISE and arg.width == node.width


def _base(node: Node) -> Node:
    return node.args[0] if node.op == "slice" else node


class _Scheduler:
    def __init__(self, sinks: Sequence[Sink]) -> None:
        roots = [node for sink in sinks for node in sink.nodes]
        self.nodes = ordered(roots)
        self.backward: set[Node] = set()
        self.stage: dict[Node, Stage] = {}
        self._find_stages()
        self.stored = {node for node in self.nodes if node.op not in POINTWISE} | set(roots)
        self.last: dict[Node, Stage] = {}  # the last stage that reads a stored node
        self.sinks: dict[Stage, list[Sink]] = defaultdict(list)
        for sink in sinks:
            stage = max(0, *[self.stage[node][0] for node in sink.nodes]) + 1, 0
            self.sinks[stage].append(sink)
            for node in sink.nodes:
                self._read(node, stage)
        self._find_stored()
        self.rows: dict[Node, int] = {}
        self.instructions: list[Instruction] = []
        self.pairs: list[tuple[int, int]] = []
        self.written: set[tuple[int, int, int]] = set()

    def _find_stages(self) -> None:
        for node in self.nodes:
            if node is MASK or any(arg in self.backward for arg in node.args):
                self.backward.add(node)
        for node in sorted(self.nodes, key=self.backward.__contains__):
            stages = [
                (*self.stage[arg], _inline(arg, node) or node.op == "slice") for arg in node.args
            ]
            if node is MASK:
                stage = max([0, *[depth for depth, _ in self.stage.values()]]) + 1, 0
            elif node.op == "linear":
                stage = max(stages[0][0], 0) + 1, 0
            elif node.op == "input":
                stage = 0, 0
            else:
                stage = max([(d, place + (not same)) for d, place, same in stages], default=SETUP)
            self.stage[node] = stage

    def _read(self, node: Node, stage: Stage) -> None:
        node = _base(node)
        self.last[node] = max(self.last.get(node, stage), stage)

    def _find_stored(self) -> None:
        """A pointwise node is stored, or else computed in each map that needs it."""
        turn = self.stage.get(MASK, (len(self.nodes), 0))
        needed: dict[Node, set[Stage]] = defaultdict(set)
        for node in reversed(self.nodes):
            own, sites = self.stage[node], needed[node]
            later = [stage for stage in sites if stage != own]
            if node in self.backward or own[0] < 0:
                keep = bool(later)
            else:
                costly = node.op == "function" and len(sites) > 1
                keep = costly or any(stage < turn for stage in later)
            if keep or node in self.stored:
                self.stored.add(node)
                sites = {own}
            for arg in node.args:
                if _inline(arg, node):
                    needed[arg] |= sites
                else:
                    self.stored.add(arg)
                self._read(arg, max(sites))

    def code(self) -> Code:
        made: dict[Stage, list[Node]] = defaultdict(list)
        for node in self.nodes:
            if node in self.stored and node.op != "slice":
                made[self.stage[node]].append(node)
        steps: list[tuple[int, ...]] = []
        live: list[Node] = []
        setup = 0
        for stage in sorted({*made, *self.sinks}):
            live = [node for node in live if self.stage[node][0] < 0 or self.last[node] >= stage]
            self._allocate(made[stage], live)
            new = [*self._compute(made[stage]), *self._drain(self.sinks[stage])]
            for i, step in enumerate(new):
                # Two steps may add to one place, and must then take turns.
                waits = i + 1 == len(new) or (
                    new[i + 1].action.startswith("store") and new[i + 1].flag
                )
                steps.append((ACTIONS.index(step.action), *step[1:], waits))
            setup = len(steps) if stage[0] < 0 else setup
        return Code(steps, setup, self.instructions, self.pairs)

    def _allocate(self, nodes: list[Node], live: list[Node]) -> None:
        """Give each node the first gap between the `live` ones that holds it."""
        for node in sorted(nodes, key=lambda node: -node.width):
            row, place = 0, 0
            while place < len(live) and self.rows[live[place]] - row < node.width:
                row, place = self.rows[live[place]] + live[place].width, place + 1
            self.rows[node] = row
            live.insert(place, node)

    def _row(self, node: Node) -> int:
        return self.rows[_base(node)] + (node.data if node.op == "slice" else 0)

    def _operand(self, node: Node) -> int:
        return 4 * self._row(node) + (ARRAY if node.width > 1 else BROADCAST)

    def _compute(self, nodes: list[Node]) -> Iterator[Step]:
        products: dict[Matrix, list[tuple[int, int]]] = defaultdict(list)
        maps: dict[int, list[Node]] = defaultdict(list)
        copies: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for node in nodes:
            row = self.rows[node]
            if node.op == "linear":
                products[node.data].append((row, self._row(node.args[0])))
            elif node.op == "uniform":
                yield Step("fill", node.width, row=row, slot=node.data[0], offset=node.data[1])
            elif node.op == "input":
                slot, plane, column = node.data
                yield Step("load", row=row, slot=slot, plane=plane, offset=column)
            elif node.op == "mask":
                yield Step("mask", row=row)
            elif node.op == "total":
                yield self._paired(
                    Step("total", 1, node.args[0].width), [(row, self._row(node.args[0]))]
                )
            elif node.op == "concat":
                for arg in node.args:
                    copies[arg.width].append((4 * row + ARRAY, self._operand(arg)))
                    row += arg.width
            else:
                maps[node.width].append(node)
        for width in dict.fromkeys([*maps, *copies]):
            first = len(self.instructions)
            results = {node: 4 * self.rows[node] + ARRAY for node in maps[width]}
            self.instructions += _instructions(results, self.stored, self._operand)
            self.instructions += [
                (OPERATIONS.index("scale"), to, a, a, a, 1.0) for to, a in copies[width]
            ]
            yield Step("map", width, first=first, length=len(self.instructions) - first)
        for (slot, offset, outputs, inputs, transposed), pairs in products.items():
            yield self._paired(
                Step("multiply", outputs, inputs, slot=slot, offset=offset, flag=transposed), pairs
            )

    def _paired(self, step: Step, pairs: list[tuple[int, int]]) -> Step:
        self.pairs += pairs
        return step._replace(first=len(self.pairs) - len(pairs), length=len(pairs))

    def _drain(self, sinks: list[Sink]) -> Iterator[Step]:
        products: dict[Step, list[tuple[int, int]]] = defaultdict(list)
        for nodes, offset, slot, plane, add in sinks:
            actions = ("accumulate", "outer") if slot is None else ("store", "store_outer")
            step = Step(
                actions[len(nodes) - 1],
                nodes[0].width,
                slot=slot or 0,
                plane=plane,
                offset=offset,
                flag=add,
            )
            if len(nodes) == 1:
                yield self._flagged(step._replace(row=self._row(nodes[0])))
            else:
                products[step._replace(depth=nodes[1].width)].append(
                    (self._row(nodes[0]), self._row(nodes[1]))
                )
        for step, pairs in products.items():
            yield self._flagged(self._paired(step, pairs))

    def _flagged(self, step: Step) -> Step:
        """A store adds to a place that has been written."""
        if step.action in ("accumulate", "outer"):
            return step
        place = step.slot, step.plane, step.offset
        again = step.flag or place in self.written
        self.written.add(place)
        return step._replace(flag=again)


def _instructions(
    own: dict[Node, int], stored: Container[Node], operand: Callable[[Node], int]
) -> Iterator[Instruction]:
    """Compute some nodes of one width into their `own` operands, from others that are `stored`."""
    nodes = ordered(own, lambda node: node in stored and node not in own)
    uses = Counter(arg for node in nodes for arg in node.args)
    inside = set(nodes) - own.keys()

    def product(node: Node) -> tuple[float, list[Node]]:
        """A node as k·a·b or k·a, taking in what nothing else reads."""
        k, rest = factor(node) if node.op == "scale" and node in inside else (1.0, node)
        alone = rest in inside and uses[rest] == uses[node] == 1
        return k, list(rest.args) if alone and rest.op == "multiply" else [rest]

    def instruction(node: Node) -> tuple[str, float, list[Node]]:
        if node.op == "add":
            # The term that stays whole should be the one that has a place already.
            a, b = sorted(node.args, key=lambda arg: (len(product(arg)[1]), product(arg)[0] != 1))
            k, factors = product(b)
            return ("scale_add", "multiply_add")[len(factors) - 1], k, [*factors, a]
        if node.op == "scale":
            _, factors = product(node.args[0])
            return ("scale", "multiply")[len(factors) - 1], node.data, factors
        if node.op == "function":
            return node.data[0], node.data[1], list(node.args)
        if node.op == "constant":
            return "constant", node.data, []
        return (
            {"compare": node.data, "spread": "scale"}.get(node.op, node.op),
            1.0,
            list(node.args),
        )

    plan: dict[Node, tuple[str, float, list[Node]]] = {}
    reads: Counter[Node] = Counter()
    for node in reversed(nodes):
        if node in own or reads[node]:
            plan[node] = instruction(node)
            reads.update(plan[node][2])
    temporaries: dict[Node, int] = {}
    for node, (name, k, args) in reversed(plan.items()):
        operands = [4 * temporaries[a] + TEMPORARY if a in inside else operand(a) for a in args]
        reads.subtract(args)
        temporaries = {other: place for other, place in temporaries.items() if reads[other]}
        if node in own:
            to = own[node]
        else:
            temporaries[node] = min(set(range(len(temporaries) + 1)) - set(temporaries.values()))
            to = 4 * temporaries[node] + TEMPORARY
        a, b, c = [*operands, 0, 0, 0][:3]
        yield OPERATIONS.index(name), to, a, b, c, float(k)
