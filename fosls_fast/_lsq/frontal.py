"""Least squares over many small models that share traces, by multifrontal Householder QR.

Element e has unknowns x_e, rows A_e x_e ≈ b_e of its own, and rows C_e x_e ≈ w λ that tie it to
unknown traces λ, each shared with one other element. Minimising over λ leaves the jump between the
two, so this is the coupled problem exactly; but each x_e can be eliminated on its own, and what
remains couples only traces, which are few. Normal equations would lose half the digits.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from .._kernels import threads_for

Traces = dict[Hashable, int]  # the size of each group of trace unknowns, in column order
TALL = 1.5  # rows to a column, beyond which a remainder is worth reducing to a triangle


class Front:
    """The QR factors of a block whose first `own` columns occur in no other block.

    They may overwrite `matrix`, which is best given column-major. `remainder` holds the rows left
    on the shared columns once the own ones are eliminated.
    """

    def __init__(self, matrix: Tensor, own: int, shared: Traces) -> None:
        (rows, columns), self.own, self.shared = matrix.shape, own, shared
        tall = rows - own > TALL * (columns - own) or own == columns
        panel = matrix if tall else matrix[:, :own].T.clone().T
        with threads_for(2 * matrix.numel() * panel.shape[1]):
            self.factors, self.tau = torch.geqrf(panel, out=(panel, panel.new_empty(0)))
            self.kept = len(self.tau) if tall else rows
            if tall:
                self.top, self.remainder = panel[:own, own:], panel[own : self.kept, own:].triu()
            else:
                rest = torch.ormqr(panel, self.tau, matrix[:, own:], transpose=True)
                self.top, self.remainder = rest[:own].clone(), rest[own:]

    @property
    def nbytes(self) -> int:
        return self.factors.nbytes + self.top.nbytes + self.remainder.nbytes

    def reduce(self, load: Tensor) -> tuple[Tensor, Tensor]:
        """Qᵀ load, as the part for the own columns and the load of `remainder`.

        Rows beyond those of `load` have none.
        """
        if len(load) < len(self.factors):
            load, given = load.new_zeros(load.shape[1], len(self.factors)).T, load
            load[: len(given)] = given
        rotated = torch.ormqr(self.factors, self.tau, load, transpose=True)
        return rotated[: self.own], rotated[self.own : self.kept]

    def substitute(self, load: Tensor, traces: dict[Hashable, Tensor]) -> Tensor:
        """The own unknowns, given the shared ones."""
        if self.shared:
            load = load - self.top @ torch.cat([traces[key] for key in self.shared])
        return torch.linalg.solve_triangular(self.factors[: self.own, : self.own], load, upper=True)


class Element(Front):
    """One model's rows, factored.

    `matrix` holds its own rows and then its trace rows; `ties` names the trace group of each run
    of trace rows and gives their weights w. Smooth features are nearly dependent, so the columns
    are scaled to unit norm and given a `ridge`, one for all or one each.
    """

    def __init__(
        self, matrix: Tensor, ties: Sequence[tuple[Hashable, Tensor]], ridge: float | Tensor
    ) -> None:
        shared = {key: len(weight) for key, weight in ties}
        traces, own = sum(len(weight) for _, weight in ties), matrix.shape[1]
        self.norms = matrix.norm(dim=0).clamp(min=1e-300)
        inside, outside = (matrix / self.norms).tensor_split([len(matrix) - traces])
        ridges = torch.diag(torch.ones_like(self.norms) * ridge)
        # The own rows touch no trace. If traces are many, it pays to reduce those rows apart.
        self.inner = Front(_stacked([inside, ridges], own), own, {}) if 3 * traces > own else None
        rows = [inside, ridges] if self.inner is None else [self.inner.factors[:own].triu()]
        block = _stacked([*rows, outside], own + sum(shared.values()))
        start, row = _offsets(shared, own), len(block) - traces
        for key, weight in ties:
            block[row : row + len(weight), start[key] :].diagonal().copy_(-weight)
            row += len(weight)
        super().__init__(block, own, shared)

    @staticmethod
    def size(rows: int, own: int, traces: int) -> int:
        """About the bytes of an element with this many own rows, unknowns and traces."""
        return 8 * ((rows + own) * own + (own + traces) ** 2)

    def reduce(self, load: Tensor) -> tuple[Tensor, Tensor]:
        return super().reduce(load if self.inner is None else self.inner.reduce(load)[0])


class Factorisation:
    """Elements merged pair by pair, always where the next front is smallest.

    `checkpoint` is told of bytes before they are taken and, as negative, once they are freed. It
    may raise to stop.
    """

    def __init__(self, elements: Sequence[Element], checkpoint: Callable[[int], None]) -> None:
        self.elements = list(elements)
        self.fronts: list[Front] = list(elements)
        self.merges: list[tuple[list[int], Traces]] = []  # children and traces eliminated
        holders: dict[Hashable, set[int]] = defaultdict(set)
        live: set[int] = set()
        queue: list[tuple[int, int, int]] = []

        def enter(i: int) -> None:
            shared = self.fronts[i].shared
            for j in {j for key in shared for j in holders[key]} & live:
                heapq.heappush(queue, (sum((shared | self.fronts[j].shared).values()), j, i))
            for key in shared:
                holders[key].add(i)
            live.add(i)

        for i in range(len(elements)):
            enter(i)
        while queue:
            _, i, j = heapq.heappop(queue)
            if i in live and j in live:
                live -= {i, j}
                a, b = self.fronts[i].shared, self.fronts[j].shared
                self._merge([i, j], {key: a[key] for key in a if key in b}, checkpoint)
                enter(len(self.fronts) - 1)
        for i in sorted(live):  # what is left ties an element to itself, as on a periodic box
            if self.fronts[i].shared:
                self._merge([i], self.fronts[i].shared, checkpoint)

    def _merge(self, children: list[int], own: Traces, checkpoint: Callable[[int], None]) -> None:
        fronts = [self.fronts[i] for i in children]
        shared = {key: n for front in fronts for key, n in front.shared.items() if key not in own}
        start = _offsets(own | shared, 0)
        shape = sum((own | shared).values()), sum(len(front.remainder) for front in fronts)
        checkpoint(scratch := 16 * shape[0] * shape[1])
        block, row = fronts[0].factors.new_zeros(shape).T, 0
        for i, front in zip(children, fronts, strict=True):
            parts = front.remainder.split(list(front.shared.values()), 1)
            for (key, n), part in zip(front.shared.items(), parts, strict=True):
                block[row : row + len(part), start[key] : start[key] + n] = part
            row += len(front.remainder)
            if i >= len(self.elements):  # elements may serve again
                scratch += front.remainder.nbytes
                front.remainder = block.new_empty(0, 0)
        self.fronts.append(Front(block, sum(own.values()), shared))
        checkpoint(self.fronts[-1].nbytes - scratch)
        self.merges.append((children, own))

    def solve(self, loads: Sequence[Tensor]) -> list[Tensor]:
        """Each element's unknowns [n, k], on the CPU, for loads [its own rows, k]."""
        count = len(self.elements)
        reduced = [e.reduce(load) for e, load in zip(self.elements, loads, strict=True)]
        for front, (children, _) in zip(self.fronts[count:], self.merges, strict=True):
            reduced.append(front.reduce(torch.cat([reduced[i][1] for i in children])))
        traces: dict[Hashable, Tensor] = {}
        for i in reversed(range(count, len(self.fronts))):
            own = self.merges[i - count][1]
            values = self.fronts[i].substitute(reduced[i][0], traces)
            traces.update(zip(own, values.split(list(own.values())), strict=True))
        return [
            (e.substitute(load, traces) / e.norms[:, None]).cpu()
            for e, (load, _) in zip(self.elements, reduced, strict=False)
        ]


def least_squares(matrix: Tensor, load: Tensor, ridge: float = 1e-14) -> Tensor:
    """The solution for one element that shares nothing."""
    element = Element(matrix, [], ridge)
    return element.substitute(element.reduce(load)[0], {}) / element.norms[:, None]


def _stacked(parts: Sequence[Tensor], columns: int) -> Tensor:
    """Rows one below another, column-major and widened with zeros."""
    block, row = parts[0].new_zeros(columns, sum(map(len, parts))).T, 0
    for part in parts:
        block[row : (row := row + len(part)), : part.shape[1]] = part
    return block


def _offsets(sizes: Traces, start: int) -> dict[Hashable, int]:
    offsets = {}
    for key, size in sizes.items():
        offsets[key], start = start, start + size
    return offsets
