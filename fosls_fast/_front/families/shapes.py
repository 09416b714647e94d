"""One mosaic of patches, and one set of slabs, that hold every sample of a family.

The samples are fitted cell by cell, as plain functions. So the mosaic needs no equations, and none
of the corner modes, whose exponents would change with the parameters: small cells stand in.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._lsq.patch import Patch, sine_layer
from ..._lsq.slabs import Slabs
from ..._problems.problems import Problem
from ..solver.partition import Cell, Partition
from ..solver.resources import Exhausted, Resources
from .samples import Sample

DEGREES = ((6, 10, 14, 20), (5, 7, 9, 11, 13, 16, 19), (3, 5, 7, 9, 11))
MOST_NUMBERS = 1 << 27  # in the shapes, and in the amplitudes of all the samples


class Tile(NamedTuple):
    """A cell's patch, and an orthonormal basis of it at the cell's quadrature points."""

    patch: Patch
    x: Tensor
    root: Tensor  # of the weights, as shares of the whole domain, [P, 1]
    basis: Tensor  # [P, r], with `root` folded in
    weights: Tensor  # the patch's weights for each basis function, [size, r]


class Shapes:
    """A few orthonormal shapes on the mosaic, and each sample's amplitudes [nodes, k] of them.

    The mosaic, the slabs and the choice of shapes may each miss about `goal` of a sample.
    """

    def __init__(self, problem: Problem, goal: float, resources: Resources) -> None:
        self.goal, self.resources, self.duration = goal, resources, problem.duration
        self.partition, self.dimension = Partition(problem.layout, ()), problem.dimension
        self.slabs: Slabs | None = None
        self.samples: list[Sample] = []
        self._amplitudes: list[Tensor] = []
        self._lay_tiles()

    def add(self, samples: Sequence[Sample]) -> None:
        """Take in more samples, refining for any that does not fit."""
        for sample in samples:
            if self._resolve(sample):
                self._amplitudes = []
        self.samples += samples
        if not self._amplitudes:
            self.basis = torch.zeros(sum(t.basis.shape[1] for t in self.tiles), 0).double()
        for sample in self.samples[len(self._amplitudes) :]:
            self.resources.check_time()
            self._amplitudes.append(self._absorb(sample))

    @property
    def amplitudes(self) -> Tensor:
        """[samples, nodes, k]."""
        k, pad = self.basis.shape[1], torch.nn.functional.pad
        return torch.stack([pad(a, (0, k - a.shape[1])) for a in self._amplitudes])

    def weights(self, basis: Tensor) -> tuple[Tensor, ...]:
        """Each cell's weights [size, k] for functions given by their coordinates."""
        parts = basis.split([tile.basis.shape[1] for tile in self.tiles])
        return tuple(tile.weights @ part for tile, part in zip(self.tiles, parts, strict=True))

    def _absorb(self, sample: Sample) -> Tensor:
        times = sample.times if self.slabs is None else self.slabs.nodes.flatten()
        c = self._project(self._values(sample, times))
        left = c * sample.attention(self.slabs).sqrt()
        for _ in range(2):
            left = left - self.basis @ (self.basis.T @ left)
        vectors, values, _ = torch.linalg.svd(left, full_matrices=False)
        beyond = values.square().flip(0).cumsum(0).flip(0).sqrt()
        beyond[0] += not self.basis.shape[1]  # even u = 0 needs a shape
        new = vectors[:, beyond > 0.3 * self.goal]
        if new.shape[1]:
            new = torch.linalg.qr(new - self.basis @ (self.basis.T @ new)).Q
            self.basis = torch.cat([self.basis, new], 1)
        if self.basis.shape[1] * max(len(c), len(times) * len(self.samples)) > MOST_NUMBERS:
            raise Exhausted("the solutions differ too much to be held in 1 GiB of shapes")
        return c.T @ self.basis

    def _values(self, sample: Sample, times: Tensor) -> list[Tensor]:
        u = sample.u(torch.cat([tile.x for tile in self.tiles]), times)
        parts = u.split([len(tile.x) for tile in self.tiles])
        return [part * tile.root for part, tile in zip(parts, self.tiles, strict=True)]

    def _project(self, values: list[Tensor]) -> Tensor:
        return torch.cat([t.basis.T @ v for t, v in zip(self.tiles, values, strict=True)])

    def _resolve(self, sample: Sample) -> bool:
        """Whether anything had to be refined. Once it must be, it is made twice as good."""
        x, w, u = sample.rule()
        weighted, changed = sample.attention(sample.slabs), False
        while sample.slabs is not None and self._bisect(sample, x, w, u, 0.5 if changed else 1.0):
            changed = True
        before: dict[Cell, float] = {}
        while True:
            self.resources.check_time()
            values = self._values(sample, sample.times)
            weights = self.weights(self._project(values))
            gaps = [v - t.basis @ (t.basis.T @ v) for t, v in zip(self.tiles, values, strict=True)]
            squares = torch.stack([gap.square().sum(0) @ weighted for gap in gaps])
            fresh = torch.zeros_like(squares)
            for i, index in self.mosaic.groups(x, u.shape[1]):
                gap = self.tiles[i].patch.jets(x[index], weights[i], False)[:, 0, 0] - u[index]
                fresh[i] += w[index] @ gap.square() @ weighted
            squares = torch.maximum(squares, fresh)
            allowed = (self.goal * (0.5 if before else 1.0)) ** 2
            if squares.sum() <= allowed:
                return changed or bool(before)
            self._refine(sample, squares, allowed, before)

    def _refine(
        self, sample: Sample, squares: Tensor, allowed: float, before: dict[Cell, float]
    ) -> None:
        """Raise the degree of the worst cells while that pays, and otherwise halve them."""
        partition, cells, top = (
            self.partition,
            self.partition.cells,
            len(DEGREES[self.dimension - 1]),
        )
        share, order = squares.sort(descending=True, stable=True)
        left, halve = share.flip(0).cumsum(0).flip(0), {}
        for i in order[left > max(0.5 * allowed, 0.1 * left[0].item())].tolist():
            cell, now = cells[i], squares[i].item()
            if partition.levels[cell] < top - 1 and now < 0.1 * before.get(cell, math.inf):
                partition.levels[cell] += 1
            else:
                halve[cell] = self._rough_axes(self.tiles[i], cell, sample)
            before[cell] = now
        for node, group in list(partition.leaves.items()):
            nodes = [node]
            for axis, cell in {a: c for c in group for a in halve.get(c, ())}.items():
                lo, hi = cell.cloud[:, axis].min(), cell.cloud[:, axis].max()
                if hi - lo < 1e-10 * abs(np.array(partition.layout.domain.bounds)[:, axis]).max():
                    raise Exhausted("cells cannot be made smaller in float64")
                nodes = partition.split_all(nodes, axis, (lo + hi) / 2)
            for cell in (c for new in nodes if new != node for c in partition.leaves[new]):
                partition.levels[cell] = max(partition.levels[cell] - 2, 0)
        self._lay_tiles()

    def _rough_axes(self, tile: Tile, cell: Cell, sample: Sample) -> list[int]:
        """The axes along which u changes most, so that a layer is cut across alone."""
        x = tile.x[:: len(tile.x) // 200 + 1]
        u, changes = sample.u(x, sample.times), []
        for axis in range(self.dimension):
            near = x.clone()
            near[:, axis] += 0.02 * (cell.centre[axis] - x[:, axis])
            inside = torch.from_numpy(cell.layout.region(near.numpy()) == cell.region)
            change = sample.u(near[inside], sample.times) - u[inside]
            changes.append(float(change.square().sum(0) @ sample.attention(sample.slabs)))
        return [axis for axis, change in enumerate(changes) if change >= 0.05 * max(changes)]

    def _bisect(self, sample: Sample, x: Tensor, w: Tensor, u: Tensor, part: float) -> bool:
        """Halve the slabs on which the sample is too far from a polynomial in time, if any."""
        assert sample.earliest is not None and self.duration is not None
        self.resources.check_time()
        first = self.duration if self.slabs is None else self.slabs.edges[1].item()
        if first > sample.earliest:
            steps = torch.arange(math.ceil(math.log(first / sample.earliest, 4)) + 1).double()
            edges = [x.new_zeros(1), first / 4**steps, *([self.slabs.edges] if self.slabs else [])]
            self.slabs = Slabs(torch.cat(edges).unique(), 2 + math.ceil(-math.log(self.goal) / 1.7))
            return True
        slabs = self.slabs
        assert slabs is not None
        some = slice(None, None, len(x) // 2000 * 2 + 1)
        nodes = sample.u(x[some], slabs.nodes.flatten()).T.unflatten(0, slabs.nodes.shape)
        gap = slabs.interpolate(nodes, sample.times) - u[some].T
        squares = gap.square() @ (w[some] / w[some].sum()) * sample.attention(sample.slabs)
        squares = torch.bincount(slabs.locate(sample.times)[0], squares, len(slabs.widths))
        if squares.sum() <= (part * self.goal) ** 2:
            return False
        if len(squares) > 4000:
            raise Exhausted("the solutions change too often in time")
        self.slabs = slabs.bisect(squares > 0.2 * squares.max())
        return True

    def _lay_tiles(self) -> None:
        degrees, levels = DEGREES[self.dimension - 1], self.partition.levels
        keys = [(cell, degrees[levels[cell]]) for cell in self.partition.cells]
        self.tiles = [self.resources.cached(key, self._tile, *key) for key in keys]
        if sum(tile.basis.numel() for tile in self.tiles) > MOST_NUMBERS:
            raise Exhausted("the solutions have too much detail to be held in 1 GiB of patches")
        self.mosaic = self.partition.mosaic([tile.patch for tile in self.tiles])

    def _tile(self, cell: Cell, degree: int) -> Tile:
        frequencies, phases = sine_layer(self.dimension, degree, self.resources.seed, 0.28)
        patch = Patch(torch.tensor(cell.centre), frequencies @ torch.tensor(cell.frame), phases, 1)
        x, w = map(torch.tensor, cell.quadrature(degree // 2 * 2 + (10, 6, 2)[self.dimension - 1]))
        root = (w / cell.layout.volume).sqrt()[:, None]
        matrix = patch.matrix(x, root[:, :, None, None])
        norms = matrix.norm(dim=0).clamp(min=1e-300)
        left, values, right = torch.linalg.svd(matrix / norms, full_matrices=False)
        kept = values > 1e-13 * values[0]
        return Tile(patch, x, root, left[:, kept], (right[kept] / norms).T / values[kept])
