"""The fields that `solve` returns: a patch on each cell of a tree of boxes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .._lsq.patch import Patch
from .._lsq.slabs import Slabs
from .._problems.geometry import Layout
from .field import Field, Piece, Surface

CHUNK = 1 << 21  # numbers that one call on a patch works with, so that they stay in cache


@dataclass(frozen=True, eq=False)
class Mosaic:
    """Patches on cells. Cell i is region `regions[i]` inside the box at tree node `leaves[i]`.

    Cells that share a box and region are its islands, in order. A node is a leaf if its axis is
    -1. Otherwise points below its cut go to node `children`, and the others to the node after that.
    """

    layout: Layout
    axes: np.ndarray  # [nodes]
    cuts: np.ndarray  # [nodes]
    children: np.ndarray  # [nodes]
    leaves: np.ndarray  # [cells]
    regions: np.ndarray  # [cells]
    boxes: np.ndarray  # [cells, 2, d]
    patches: tuple[Patch, ...]

    def pieces(self) -> list[Piece]:
        cells = self._index[1]
        return [Piece(self.boxes[i, 0], self.boxes[i, 1], int(self.regions[i])) for i in cells]

    def locate(self, x: np.ndarray) -> np.ndarray:
        """The cell of each point of the domain."""
        one = self.regions.min() == self.regions.max()
        region = np.full(len(x), self.regions[0]) if one else self.layout.region(x)
        node, on_cut = self._descend(x)
        if on_cut.any():
            # A cut may run along a wall or interface, and the box beyond hold the region elsewhere.
            node[on_cut] = self._descend(self.layout.inward(x[on_cut], region[on_cut]))[0]
        (keys, first, islands), wanted = self._index, self._keys(node, region)
        found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        # A point on a cut may land in a box that holds none of its region: take the nearest.
        for i in np.flatnonzero(keys[found] != wanted):
            gap = np.maximum(self.boxes[first, 0] - x[i], x[i] - self.boxes[first, 1]).max(1)
            fitting = (self.regions[first] == region[i]) | (region[i] < 0)
            found[i] = np.where(fitting, gap, np.inf).argmin()
        cell: np.ndarray = first[found]
        for k in np.unique(found[islands[found] > 1]):
            own, (lo, hi) = found == k, self.boxes[first[k]]
            cell[own] += self.layout.island(lo, hi, self.regions[first[k]], x[own])
        return cell

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sorted keys of the pieces, and the first cell and number of islands of each."""
        return np.unique(self._keys(self.leaves, self.regions), True, return_counts=True)

    def _descend(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The leaf of each point, and whether it passed within rounding of a cut."""
        node, active = np.zeros(len(x), dtype=np.intp), np.arange(len(x))
        on_cut, reach = np.zeros(len(x), dtype=bool), self.layout.reach
        while len(active := active[self.axes[node[active]] >= 0]):
            at = node[active]
            axis = self.axes[at]
            beyond = x[active, axis] - self.cuts[at]
            node[active] = self.children[at] + (beyond >= 0)
            on_cut[active[abs(beyond) <= reach[axis]]] = True
        return node, on_cut

    def _keys(self, leaves: np.ndarray, regions: np.ndarray) -> np.ndarray:
        return leaves * (len(self.layout.regions) + 2) + regions

    def groups(self, x: Tensor, k: int = 1) -> Iterator[tuple[int, Tensor]]:
        """Each cell with the indices of its points, in chunks that suit k sets of weights."""
        groups: Iterable[tuple[int, Tensor]] = [(0, torch.arange(len(x)))][: len(x)]
        if len(self.patches) > 1:
            cells, order = torch.from_numpy(self.locate(x.numpy())).sort(stable=True)
            found, counts = cells.unique_consecutive(return_counts=True)
            groups = zip(found.tolist(), order.split(counts.tolist()), strict=True)
        for cell, index in groups:
            patch = self.patches[cell]
            width = len(patch.phases) + patch.outputs * k + 16 * sum(map(len, patch.modes))
            yield from ((cell, chunk) for chunk in index.split(max(CHUNK // width, 32)))

    def jets(self, x: Tensor, weights: Sequence[Tensor], derivatives: bool = False) -> Tensor:
        """[N, S, 1 + d, k] for k sets of weights on each cell."""
        d = x.shape[1]
        result = x.new_empty(len(x), 1 + d * derivatives, 1 + d, weights[0].shape[1])
        for cell, index in self.groups(x, result.shape[3]):
            result[index] = self.patches[cell].jets(x[index], weights[cell], derivatives)
        return result


@dataclass(frozen=True, eq=False)
class Patchwork(Field):
    """A steady field: u - offset and σ are the patches with these weights, [size, 1] a cell."""

    mosaic: Mosaic
    weights: tuple[Tensor, ...]
    offset: float

    def __call__(self, x: Tensor, t: Tensor | None = None) -> Tensor:
        result = self.mosaic.jets(x, self.weights)[:, 0, :, 0]
        result[:, 0] += self.offset
        return result

    def pieces(self, t: float | None = None) -> list[Piece]:
        return self.mosaic.pieces()


@dataclass(frozen=True, eq=False)
class Window:
    """Part of a transient: k shapes, [size, k] a cell, times amplitudes that vary on slabs."""

    mosaic: Mosaic
    shapes: tuple[Tensor, ...]
    slabs: Slabs
    amplitudes: Tensor  # at the slabs' nodes, [slabs, nodes, k]

    def weights(self, t: Tensor, rate: bool = False) -> list[Tensor]:
        """The weights [size, len(t)] of each cell at times t, or their time derivatives."""
        amplitudes = self.slabs.interpolate(self.amplitudes, t, rate).T
        return [shapes @ amplitudes for shapes in self.shapes]

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        if t.min() == t.max():
            return self.mosaic.jets(x, self.weights(t[:1]))[:, 0, :, 0]
        result = x.new_empty(len(x), 1 + x.shape[1])
        for cell, index in self.mosaic.groups(x, self.amplitudes.shape[2]):
            shapes = self.mosaic.patches[cell].jets(x[index], self.shapes[cell], False)[:, 0]
            amplitudes = self.slabs.interpolate(self.amplitudes, t[index])
            result[index] = (shapes * amplitudes[:, None]).sum(2)
        return result

    def inflow(self, surface: Surface, t: Tensor) -> Tensor:
        """As for a `Field`. Where times outnumber the shapes, each shape is integrated once."""
        (x, areas), k = surface(self.mosaic.pieces()), self.amplitudes.shape[2]
        weights = self.weights(t) if len(t) < k else self.shapes
        totals = x.new_zeros(min(len(t), k))
        for block in torch.arange(len(x)).split(1 + CHUNK // len(totals)):
            totals += torch.tensordot(areas[block], self.mosaic.jets(x[block], weights)[:, 0, 1:])
        if len(t) < k:
            return totals
        return self.slabs.interpolate(self.amplitudes @ totals[:, None], t)[:, 0]


@dataclass(frozen=True, eq=False)
class History(Field):
    """A transient field: window i gives u - offset and σ up to the time `ends[i]`."""

    windows: tuple[Window, ...]
    ends: Tensor
    offset: float

    def __call__(self, x: Tensor, t: Tensor | None) -> Tensor:
        assert t is not None
        result = x.new_empty(len(x), 1 + x.shape[1])
        for window, index in self._groups(t):
            result[index] = window(x[index], t[index])
        result[:, 0] += self.offset
        return result

    def inflow(self, surface: Surface, t: Tensor | None) -> Tensor:
        assert t is not None
        result = t.new_empty(len(t))
        for window, index in self._groups(t):
            result[index] = window.inflow(surface, t[index])
        return result

    def _groups(self, t: Tensor) -> Iterator[tuple[Window, Tensor]]:
        """Each window with the indices of its times."""
        which = torch.bucketize(t.contiguous(), self.ends[:-1])
        for i in which.bincount().nonzero()[:, 0].tolist():
            yield self.windows[i], (which == i).nonzero()[:, 0]

    def pieces(self, t: float | None) -> list[Piece]:
        assert t is not None
        return self.windows[int((self.ends[:-1] < t).sum())].mosaic.pieces()
