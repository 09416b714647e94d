"""The symbolic part of a supernodal Cholesky factorisation, for a matrix of dense blocks.

Blocks are eliminated in minimum-degree order. Those that share nearly the same column structure
are merged into supernodes, each of which owns a dense panel of the factor (Liu, SIAM Review 34,
1992).
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]

# What one more supernode costs, in flops: Python's calls, and each entry that it passes on.
CALLS, ENTRY = 3e5, 60.0


class Pattern:
    """The layout of the factor for blocks of these `sizes`, of which a[i] and b[i] are coupled.

    A matrix is one flat array of `length` numbers: each supernode's panel [rows, pivots] in turn,
    and a last number that takes whatever belongs nowhere.
    """

    def __init__(self, sizes: Indices, a: Indices, b: Indices) -> None:
        members, below, parents = _supernodes(sizes, a, b)
        count, order = len(sizes), np.concatenate(members)
        self.position = np.empty(count, np.intp)
        self.position[order] = np.arange(count)
        self.owner = np.repeat(np.arange(len(members)), list(map(len, members)))[self.position]
        ordered, self.parents = sizes[order], parents
        firsts = np.cumsum(ordered) - ordered
        self.permutation = _ranges((np.cumsum(sizes) - sizes)[order], ordered)

        # The blocks of each front, as keys that sort by supernode and then by position.
        front = np.repeat(np.arange(len(members)), list(map(len, below)))
        rest = self.position[np.concatenate(below)]
        self._keys = np.sort(np.r_[self.owner * count + self.position, front * count + rest])
        front, place = np.divmod(self._keys, count)
        self.pivots = np.bincount(self.owner, sizes).astype(np.intp)
        self.heights = np.bincount(front, ordered[place]).astype(np.intp)
        self.row_starts = np.r_[0, np.cumsum(self.heights)]
        self._rows = np.cumsum(ordered[place]) - ordered[place] - self.row_starts[front]
        self.starts = np.r_[0, np.cumsum(self.heights * self.pivots)]
        self.length = int(self.starts[-1]) + 1
        self.flops = float(_flops(self.pivots * 1.0, self.heights - self.pivots * 1.0).sum())
        self.rows = _ranges(firsts[place], ordered[place])  # of the permuted matrix
        # Where each row that a supernode passes on stands in its parent's front.
        above = np.searchsorted(self._keys, parents[front] * count + place)
        self.relative = _ranges(self._rows[above.clip(max=len(above) - 1)], ordered[place])

    def index(self, a: Indices, b: Indices, rows: Indices, columns: Indices) -> Indices:
        """Where the entries [K, n, m] of the blocks (a, b) stand in a matrix.

        `rows` [K, n] and `columns` [K, m] count within each block, and are negative for padding.
        """
        swapped = self.position[a] < self.position[b]
        later, earlier = np.where(swapped, b, a), np.where(swapped, a, b)
        front = self.owner[earlier]
        row, column = (
            self._rows[np.searchsorted(self._keys, front * len(self.owner) + self.position[block])]
            for block in (later, earlier)
        )
        width = self.pivots[front]
        start = self.starts[front] + row * width + column
        down, across = np.where(swapped, 1, width), np.where(swapped, width, 1)
        i = np.where(rows < 0, self.length, start[:, None] + rows * down[:, None])
        j = np.where(columns < 0, self.length, columns * across[:, None])
        index = i[:, :, None] + j[:, None]
        return np.minimum(index, self.length - 1, out=index)


def _flops(pivots: float | NDArray, rest: float | NDArray) -> NDArray:
    return pivots * (pivots * (pivots / 3 + rest) + rest * rest)  # type: ignore[return-value]


def _ranges(starts: Indices, counts: Indices) -> Indices:
    """start, start + 1, … for each count in turn."""
    return np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())


def _minimum_degree(count: int, a: Indices, b: Indices) -> Indices:
    """Each block's place in the order, which SuperLU gives with a factorisation: here a void."""
    from scipy.sparse import csc_array
    from scipy.sparse.linalg import spilu

    own = np.arange(count)
    weights = np.r_[np.full(2 * len(a), 1e-9), np.ones(count)]
    places = (np.r_[a, b, own].astype(np.intc), np.r_[b, a, own].astype(np.intc))
    graph = csc_array((weights, places), (count, count))
    options = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
    return spilu(graph, drop_tol=0.5, fill_factor=1, diag_pivot_thresh=0, **options).perm_c


def _supernodes(
    sizes: Indices, a: Indices, b: Indices
) -> tuple[list[Indices], list[Indices], Indices]:
    """In postorder: each supernode's blocks, the later blocks that it couples, and its parent."""
    count = len(sizes)
    if _flops(float(sizes.sum()), 0.0) < 3 * CALLS:
        return [np.arange(count)], [np.empty(0, np.intp)], np.array([-1])
    rank = _minimum_degree(count, a, b)
    block = np.argsort(rank)
    weight: list[int] = sizes[block].tolist()
    structure: list[set[int]] = [set() for _ in range(count)]
    for i, j in zip(*np.sort([rank[a], rank[b]], 0).tolist(), strict=True):
        structure[i].add(j)
    children: list[list[int]] = [[] for _ in range(count + 1)]  # the last holds the roots
    members, pivots, rest = [[j] for j in range(count)], weight[:], [0] * count
    for j, later in enumerate(structure):
        later.update(*(structure[child] for child in children[j]))
        later.discard(j)
        rest[j], kept = sum(map(weight.__getitem__, later)), []
        for child in sorted(children[j], key=rest.__getitem__, reverse=True):
            apart = _flops(pivots[child], rest[child]) + _flops(pivots[j], rest[j])
            together = _flops(pivots[child] + pivots[j], rest[j])
            if together - apart < CALLS + ENTRY * rest[child] ** 2:
                members[j], pivots[j] = members[child] + members[j], pivots[j] + pivots[child]
                kept += children[child]
                structure[child] = set()
            else:
                kept.append(child)
        children[j] = kept
        children[min(later, default=count)].append(j)
    tops, parents, pending = list[int](), [], [(root, -1) for root in children[count]]
    while pending:  # parents first, so that the reverse is a postorder
        top, parent = pending.pop()
        pending += [(child, len(tops)) for child in children[top]]
        tops.append(top)
        parents.append(parent)
    above = np.array(parents[::-1])
    return (
        [block[members[top]] for top in reversed(tops)],
        [block[list(structure[top])] for top in reversed(tops)],
        np.where(above < 0, -1, len(tops) - 1 - above),
    )
