"""A field's values on meshes and over time, for pictures and export."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch

from .._problems.data import whole
from .._problems.geometry import Layout
from .._problems.geometry.records import Array, Indices
from .field import Field, Residuals, evaluate
from .mesh import Cut, Mesh, mesh_of


@dataclass(frozen=True, eq=False)
class Sampler:
    """A field with its layout and duration. Where the field is steady, a time is None."""

    field: Field
    layout: Layout
    duration: float | None

    def mesh(
        self, resolution: Any, default: int, times: Sequence[float | None], cut: Cut | None = None
    ) -> Mesh:
        """A mesh that is finer where the solver's cells are small at any of these times."""
        n = default if resolution is None else whole(resolution, "resolution", 1)
        pieces = [piece for t in times[:: 1 + len(times) // 8] for piece in self.field.pieces(t)]
        return mesh_of(self.layout, n, pieces, cut)

    def at(self, x: Array, t: float | Array | None) -> Array:
        """u and the flux -σ, [N, 1 + d]."""
        times = None if t is None else torch.as_tensor(t, dtype=torch.float64).expand(len(x))
        values = evaluate(self.field, torch.from_numpy(x), times).numpy()
        values[:, 1:] *= -1
        return values

    def settling(self) -> float | None:
        """The time by which u has all but stopped changing, if that is early in the duration."""
        assert self.duration is not None
        x, times = self.layout.sample(64), self.duration * np.geomspace(1e-12, 1, 49)
        u = self.at(np.tile(x, (len(times), 1)), times.repeat(len(x)))[:, 0].reshape(-1, len(x))
        gaps = np.linalg.norm(u - u[-1], axis=1)
        moving = np.flatnonzero(gaps > 0.02 * gaps.max() + 1e-9 * np.linalg.norm(u[-1]))
        settled = float(times[moving[-1] + 1]) if len(moving) else self.duration
        return settled if settled < 0.1 * self.duration else None

    def story(self, count: int) -> list[float]:
        """Times that show the transient: evenly spread, or crowded where it is soon over."""
        assert self.duration is not None
        if settled := self.settling():
            return [0.0, *np.geomspace(settled / 100, settled, count - 2).tolist(), self.duration]
        return np.linspace(0, self.duration, count).tolist()


class Probes:
    """Where to evaluate for the points of a mesh: on an interface, just within their own region."""

    def __init__(self, sampler: Sampler, mesh: Mesh) -> None:
        self.sampler, self.x = sampler, mesh.points.copy()
        cell = np.empty(len(self.x), dtype=np.intp)  # one at each point
        cell[mesh.cells] = np.arange(len(mesh.cells))[:, None]
        corners, repeats = mesh.cells.ravel(), mesh.cells.shape[1]
        totals = [np.bincount(corners, column.repeat(repeats)) for column in mesh.centres.T]
        inwards = np.stack(totals, 1) / np.bincount(corners)[:, None] - mesh.points
        self.centres: Array = mesh.centres[cell]
        # Step towards the cells round a point or, where an arc bends that way, along some axis.
        wrong: Indices = np.arange(len(self.x))
        reach, axes = np.linalg.norm(inwards, axis=1, keepdims=True), np.eye(self.x.shape[1])
        for share, axis in product((1e-7, 1e-4, 1e-2), (None, *axes, *-axes)):
            wrong = wrong[sampler.layout.region(self.x[wrong]) != mesh.regions[cell[wrong]]]
            step = inwards[wrong] if axis is None else reach[wrong] * axis
            self.x[wrong] = mesh.points[wrong] + share * step
        self.x[wrong] = self.centres[wrong]

    def values(self, times: Sequence[float | None]) -> Array:
        """u and the flux, [len(times), P, 1 + d]. Where the flux is infinite, it is a cell's."""
        m, n = len(times), len(self.x)
        t = None if times[0] is None else np.repeat(np.array(times, dtype=float), n)
        values = self.sampler.at(np.tile(self.x, (m, 1)), t).reshape(m, n, -1)
        size = np.linalg.norm(values[..., 1:], axis=2)
        when, where = np.nonzero(~(size <= 3 * np.nanquantile(size, 0.9, 1, keepdims=True)))
        nearby = self.sampler.at(self.centres[where], None if t is None else t[n * when])[:, 1:]
        infinite = ~(size[when, where] <= 30 * np.linalg.norm(nearby, axis=1))
        for i in np.unique(when[infinite]):
            own = infinite & (when == i)
            if len(regular := np.delete(values[i, :, 0], singular := where[own])):
                # There u may have no one value either.
                values[i, singular, 0] = values[i, singular, 0].clip(regular.min(), regular.max())
                values[i, singular, 1:] = nearby[own]
        return values

    def residuals(self, samples: Sequence[Residuals], times: Sequence[float | None]) -> Array:
        """The residual [len(times), P] at the nearest sampled time and point of the same region."""
        from scipy.spatial import KDTree

        layout = self.sampler.layout
        lo, hi = layout.domain.bounds

        def place(x: Array) -> Array:
            return np.column_stack([(x - lo) / (hi - lo), 2.0 * layout.region(x)])

        sampled = np.concatenate([sample.times.numpy() for sample in samples])
        owners = [(sample, j) for sample in samples for j in range(len(sample.times))]
        chosen = [owners[abs(sampled - (t or 0)).argmin()] for t in times]
        x, used = place(self.x), {sample for sample, _ in chosen}
        nearest = {sample: KDTree(place(sample.points.numpy())).query(x)[1] for sample in used}
        return np.stack([sample.values.numpy()[nearest[sample], j] for sample, j in chosen])
