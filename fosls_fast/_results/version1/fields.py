"""Fields with a patch on each cell of a tree of boxes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..._problems.geometry import Layout
from ..._problems.geometry.records import Array
from ..._problems.geometry.rules import groups
from ..._spaces.mesh import Cells
from ..._spaces.slabs import Slabs
from ..._spaces.tree import Tree
from ..field import Field, Piece, wall_facets, wall_rule
from .patches import Patch

CHUNK = 1 << 21  # numbers that one call on a patch works with, so that they stay in cache


@dataclass(frozen=True, eq=False)
class Mosaic:
    """Patches on cells, with the tree's and the cells' arrays as `Tree` and `Cells` have them."""

    layout: Layout
    axes: np.ndarray  # [nodes]
    cuts: np.ndarray
    children: np.ndarray
    leaves: np.ndarray  # [cells]
    regions: np.ndarray
    boxes: np.ndarray  # [cells, 2, d]
    patches: tuple[Patch, ...]

    @cached_property
    def mesh(self) -> Cells:
        children = np.where(self.axes < 0, 0, self.children)
        tree = Tree.from_cuts(*self.layout.domain.bounds, self.axes, self.cuts, children)
        return Cells(self.layout, tree, self.leaves, self.regions)

    @property
    def size(self) -> int:
        return sum(patch.size for patch in self.patches)

    def pieces(self) -> list[Piece]:
        return [Piece(*piece) for piece in self.mesh.pieces()]

    def at(self, x: Tensor, weights: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Indices of some points, and the outputs [n, O, k] there, for k sets of weights a cell."""
        for cell, points in groups(self.mesh.locate(x.numpy())):
            patch, k = self.patches[cell], weights[cell].shape[1]
            width = len(patch.phases) + patch.outputs * k + 16 * sum(map(len, patch.modes))
            for index in torch.from_numpy(points).split(max(CHUNK // width, 32)):
                yield index, patch(x[index], weights[cell])

    def evaluate(self, functions: Array, x: Array) -> Array:
        """As `Space.evaluate`: the first output, for all the patches' weights end to end."""
        weights = torch.from_numpy(functions.T).split([patch.size for patch in self.patches])
        values = np.empty((len(x), len(functions)))
        for index, outputs in self.at(torch.from_numpy(x), weights):
            values[index.numpy()] = outputs[:, 0]
        return values


@dataclass(frozen=True, eq=False)
class Patchwork(Field):
    """A steady field: u - offset and σ are the patches with these weights, [size, 1] a cell."""

    mosaic: Mosaic
    weights: tuple[Tensor, ...]
    offset: float

    def __call__(self, x: Tensor, t: Tensor | None = None) -> Tensor:
        result = x.new_empty(len(x), 1 + x.shape[1])
        for index, outputs in self.mosaic.at(x, self.weights):
            result[index] = outputs[..., 0]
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

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        result = x.new_empty(len(x), 1 + x.shape[1])
        for index, outputs in self.mosaic.at(x, self.shapes):
            amplitudes = self.slabs.interpolate(self.amplitudes, t[index])
            result[index] = (outputs * amplitudes[:, None]).sum(2)
        return result

    def inflow(self, layout: Layout, side: str, t: Tensor) -> Tensor:
        """As for a `Field`, with each shape integrated once."""
        x, areas = wall_rule(wall_facets(layout, [side], self.mosaic.pieces()))
        totals = x.new_zeros(self.amplitudes.shape[2])
        for index, outputs in self.mosaic.at(x, self.shapes):
            totals += torch.tensordot(areas[index], outputs[:, 1:])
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

    def inflow(self, layout: Layout, side: str, t: Tensor | None) -> Tensor:
        assert t is not None
        result = t.new_empty(len(t))
        for window, index in self._groups(t):
            result[index] = window.inflow(layout, side, t[index])
        return result

    def _groups(self, t: Tensor) -> Iterator[tuple[Window, Tensor]]:
        """Each window with the indices of its times."""
        which = torch.bucketize(t.contiguous(), self.ends[:-1])
        for i in which.bincount().nonzero()[:, 0].tolist():
            yield self.windows[i], (which == i).nonzero()[:, 0]

    def pieces(self, t: float | None) -> list[Piece]:
        assert t is not None
        return self.windows[int((self.ends[:-1] < t).sum())].mosaic.pieces()
