"""One space, and one set of slabs, that hold every sample of a family.

The samples are projected cell by cell, as plain functions. So the space needs no equations, and no
corner functions, whose exponents would change with the parameters: small cells stand in.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .._problems.geometry.records import Array
from .._solver.adapt import Solver
from .._solver.limits import Deadline, Exhausted
from .._solver.refine import refine
from .._solver.regularity import regularity
from .._spaces.basis import Basis
from .._spaces.quadrature import Quadrature
from .._spaces.slabs import Slabs
from .._spaces.space import Space
from .._spaces.table import evaluate
from .samples import Sample

MOST_NUMBERS = 1 << 27  # in the shapes, and in the amplitudes of all the samples


class Shapes:
    """A few orthonormal shapes on a space, and each sample's amplitudes [nodes, k] of them.

    The space, the slabs and the choice of shapes may each miss about `goal` of a sample.
    """

    def __init__(self, solver: Solver, goal: float, deadline: Deadline) -> None:
        self.goal, self.deadline, self.duration = goal, deadline, solver.problem.duration
        # An error that does not spread from a corner falls as the square of one that does.
        self.mesher = replace(solver.mesher, tol=goal**0.5, at_corners=False, watch=deadline)
        self.slabs: Slabs | None = None
        self.samples: list[Sample] = []
        self._amplitudes: list[Tensor] = []
        self._use(self.mesher.first(solver.survey))

    def add(self, samples: Sequence[Sample]) -> None:
        """Take in more samples, refining for any that does not fit."""
        for sample in samples:
            if self._resolve(sample):
                self._amplitudes = []
        self.samples += samples
        if not self._amplitudes:
            self.basis = torch.zeros(self.table.space.size, 0, dtype=torch.float64)
        for sample in self.samples[len(self._amplitudes) :]:
            self.deadline()
            self._amplitudes.append(self._absorb(sample))

    @property
    def amplitudes(self) -> Tensor:
        """[samples, nodes, k]."""
        k, pad = self.basis.shape[1], torch.nn.functional.pad
        return torch.stack([pad(a, (0, k - a.shape[1])) for a in self._amplitudes])

    @property
    def functions(self) -> Array:
        """The shapes [k, N], in the space's own coefficients."""
        return self.table.to_space(self.basis.T.numpy() / self._roots)

    def _absorb(self, sample: Sample) -> Tensor:
        times = sample.times if self.slabs is None else self.slabs.nodes.flatten()
        c = torch.from_numpy(self._project(sample, times) * self._roots).T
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

    def _project(self, sample: Sample, times: Tensor) -> Array:
        """The sample's unknowns [m, N] at m times."""
        return self.table.project(sample.u(torch.from_numpy(self.table.inside.x), times).T.numpy())

    def _resolve(self, sample: Sample) -> bool:
        """Whether anything had to be refined. Once it must be, it is made twice as good."""
        x, w, u = sample.rule()
        weighted, changed, refined = sample.attention(sample.slabs), False, False
        while sample.slabs is not None and self._bisect(sample, x, w, u, 0.5 if changed else 1.0):
            changed = True
        # A few mixes of the snapshots have the same weighted squares as all of them.
        _, sizes, mixes = torch.linalg.svd(
            u * w.sqrt()[:, None] * weighted.sqrt(), full_matrices=False
        )
        mixes = (mixes[: max(int((sizes > 0.01 * self.goal).sum()), 1)] * weighted.sqrt()).numpy()
        wanted = u.numpy() @ mixes.T
        while True:
            self.deadline()
            table, space, inside = self.table, self.table.space, self.table.inside
            own = mixes @ sample.u(torch.from_numpy(inside.x), sample.times).T.numpy()
            functions = table.project(own)
            near = ((inside.values(functions) - own) ** 2).sum(0) * inside.w / inside.w.sum()
            fresh = ((evaluate(space, table.to_space(functions), x.numpy()) - wanted) ** 2).sum(
                1
            ) * w.numpy()
            near = np.bincount(inside.cells, near)
            fresh = np.bincount(space.mesh.locate(x.numpy()), fresh, len(near))
            squares, allowed = np.maximum(near, fresh), self.goal * (0.5 if refined else 1.0)
            if squares.sum() <= allowed**2:
                return changed or refined
            found = regularity(table, functions)
            found.roughen(fresh > 100 * near)  # something lies between the cell's own points
            better = refine(self.mesher, space, squares / allowed**2, found)
            if better is None:
                raise Exhausted("cells cannot be made smaller in float64")
            self._use(better)
            refined = True

    def _bisect(self, sample: Sample, x: Tensor, w: Tensor, u: Tensor, part: float) -> bool:
        """Halve the slabs on which the sample is too far from a polynomial in time, if any."""
        assert sample.earliest is not None and self.duration is not None
        self.deadline()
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

    def _use(self, space: Space) -> None:
        if space.sizes @ (space.degrees + 2) ** space.dimension > 8 * MOST_NUMBERS:
            raise Exhausted("the solutions have too much detail to be held in one space")
        self.table = Basis(Quadrature(space, space.degrees + 2, (), self.deadline), True)
        self._roots = np.sqrt(self.table.volumes / self.table.volumes.sum())[self.table.cell_of]
