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

Traces = dict[Hashable, int]  # the size of each group of trace unknowns, in column order


class Front:
    """The QR factors of a block whose first `own` columns occur in no other block.

    They overwrite `matrix`, which is best given column-major.
    """

    def __init__(self, matrix: Tensor, own: int, shared: Traces) -> None:
        self.factors, self.tau = torch.geqrf(matrix, out=(matrix, matrix.new_empty(0)))
        self.own, self.shared = own, shared

    @property
    def remainder(self) -> Tensor:
        """The rows left on the shared columns once the own ones are eliminated."""
        return self.factors[self.own : len(self.tau), self.own :].triu()

    def reduce(self, load: Tensor) -> tuple[Tensor, Tensor]:
        """Qᵀ load, as the part for the own columns and the load of `remainder`."""
        rotated = torch.ormqr(self.factors, self.tau, load, transpose=True)
        return rotated[: self.own], rotated[self.own : len(self.tau)]

    def substitute(self, load: Tensor, traces: dict[Hashable, Tensor]) -> Tensor:
        """The own unknowns, given the shared ones."""
        top = self.factors[: self.own]
        if self.shared:
            load = load - top[:, self.own :] @ torch.cat([traces[key] for key in self.shared])
        return torch.linalg.solve_triangular(top[:, : self.own], load, upper=True)


class Element(Front):
    """One model's rows, factored.

    `matrix` holds its own rows and then its trace rows; `ties` names the trace group of each run
    of trace rows and gives their weights w. Smooth features are nearly dependent, so the columns
    are scaled to unit norm and given a `ridge`.
    """

    def __init__(
        self, matrix: Tensor, ties: Sequence[tuple[Hashable, Tensor]], ridge: float
    ) -> None:
        rows, own = matrix.shape
        shared = {key: len(weight) for key, weight in ties}
        start = _offsets(shared, own)
        self.norms = matrix.norm(dim=0).clamp(min=1e-300)
        block = matrix.new_zeros(own + sum(shared.values()), rows + own).T  # column-major
        torch.div(matrix, self.norms, out=block[:rows, :own])
        block[rows:, :own].diagonal().fill_(ridge)
        row = rows - sum(len(weight) for _, weight in ties)
        for key, weight in ties:
            block[row : row + len(weight), start[key] :].diagonal().copy_(-weight)
            row += len(weight)
        super().__init__(block, own, shared)

    def reduce(self, load: Tensor) -> tuple[Tensor, Tensor]:
        padded = self.factors.new_zeros(load.shape[1], len(self.factors)).T
        padded[: len(load)] = load
        return super().reduce(padded)


class Factorisation:
    """Elements merged pair by pair, always where the next front is smallest.

    `checkpoint` is told the bytes of each new front before it is made, and may raise to stop.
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
        shape = sum((own | shared).values()), sum(sum(f.shared.values()) for f in fronts)
        checkpoint(8 * shape[0] * shape[1])
        block, row = fronts[0].factors.new_zeros(shape).T, 0
        for front in fronts:
            parts = front.remainder.split(list(front.shared.values()), 1)
            for (key, n), part in zip(front.shared.items(), parts, strict=True):
                block[row : row + len(part), start[key] : start[key] + n] = part
            row += len(parts[0])
        self.fronts.append(Front(block, sum(own.values()), shared))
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


def _offsets(sizes: Traces, start: int) -> dict[Hashable, int]:
    offsets = {}
    for key, size in sizes.items():
        offsets[key], start = start, start + size
    return offsets
