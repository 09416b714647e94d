"""What a loss does about narrow features of the data, which the `Survey` has isolated.

A loss sees the data only at its points. A brief feature is given points, and the network an input
that follows it. One that is narrow in space is refused unless the points resolve it, since heat
would leak between them while the loss stayed small.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..._physics.survey import Survey, data_of
from ..._physics.survey.survey import POSITIVE, Datum
from ..._problems.geometry.records import Array
from ..._problems.geometry.rules import sobol
from ..._problems.points import Sampler
from ..._problems.problems import Problem

TOL = 1e-2  # of the survey: finer detail is left to the points
DENSE = 1 << 14  # samples that measure a feature
RARE = 4.0  # a slab is brief if it gets this many times fewer points than the average slab
GRADES = 4.0 ** -np.arange(1, 5)  # of the time from a switch to the next
MATTERS = 0.1  # the share of a datum's size from which a feature is not to be lost
NARROW, RESOLVED = 1 / 8, 16  # a feature on under this share needs this many points in its width
MOST_CELLS = 1 << 18  # at which a datum is checked
LEVELS = ("Dirichlet's g", "Robin's ambient", "Radiation's ambient", "initial")  # values of u


@dataclass(frozen=True, eq=False)
class Features:
    """The survey of a problem, the u at which nonlinear data are read, and the spread of u."""

    problem: Problem
    survey: Survey
    level: float
    spread: float

    def focus(self, points: Tensor, sampler: Sampler) -> Tensor:
        """Share every third point evenly among the slabs of time, in place, if some slab is brief.

        Returns the masses [N] that give each slab the weight that it had.
        """
        times, jumps, mass = self.survey.times, self.survey.jumps, points.new_ones(len(points))
        jumps = jumps[(jumps > 1e-9 * times[-1]) & (jumps < times[-1])]
        # u answers a switch on any scale of time, so the slabs after one are graded.
        graded = jumps[:, None] + np.diff(np.r_[jumps, times[-1]])[:, None] * GRADES
        edges = torch.from_numpy(np.union1d(times, graded))
        if len(edges) <= 2:
            return mass
        usual = sampler.with_times(np.empty((DENSE, 0)), 0)[:, 0]
        slabs, moved = len(edges) - 1, len(points[2::3])
        due = torch.bucketize(usual, edges[1:-1]).bincount(minlength=slabs) / DENSE
        due = torch.maximum(due.double(), edges.diff() / edges[-1] / 3)
        if due.min() * slabs > 1 / RARE:
            return mass
        # In the golden order, so that a slab's points are spread in space too.
        place = slabs * ((torch.arange(moved, dtype=edges.dtype) + 0.5) * (5**0.5 - 1) / 2 % 1)
        points[2::3, -1] = edges[place.long()] + edges.diff()[place.long()] * place.frac()
        slab = torch.bucketize(points[:, -1].contiguous(), edges[1:-1])
        return (due / slab.bincount(minlength=slabs))[slab]

    def require_resolved(self, inside: Tensor, sides: dict[str, Tensor], start: Tensor) -> None:
        """Refuse data with a feature that these points miss, or that too few of them cover."""
        layout, d = self.problem.layout, self.problem.dimension
        for datum in data_of(self.problem):
            if datum.name in (*POSITIVE, "direction"):
                continue  # they bring no heat, and a jump in Λ has a check of its own
            if datum.sides:
                seen = torch.cat([inside[:0], *(p for s, p in sides.items() if s in datum.sides)])
            else:
                seen = start if datum.name == "initial" else inside
                own = np.isin(layout.region(seen[:, :d].numpy()), datum.regions)
                seen = seen[torch.from_numpy(own)]
            if not len(seen):
                continue  # the condition is built in
            points = seen.numpy()
            values = datum(points[:, :d], points[:, d] if datum.timed else None, self.level)
            x, w = self._rule(datum)
            if len(x) and (
                where := self._missed(datum, x, w, values) or self._narrow(datum, x, w, inside)
            ):
                raise ValueError(
                    f"{datum.name} has a feature near {where} that the loss's points do not "
                    "resolve, so heat would be lost unseen; add points there, give a hot spot as a "
                    "Material, or use solve"
                )

    def _size(self, datum: Datum, values: Array) -> float:
        """What a feature of a datum is small or large against."""
        return self.spread if datum.name in LEVELS else float(abs(values).mean())

    def _rule(self, datum: Datum) -> tuple[Array, Array]:
        """Points where a datum holds, with their measures: as many in each of the survey's boxes,
        or else evenly spread."""
        layout, boxes = self.problem.layout, self.survey.boxes
        extents = np.ptp(boxes, axis=1)
        boxes, extents = (a[(extents == 0).sum(1) == bool(datum.sides)] for a in (boxes, extents))
        unit = sobol(max(1, DENSE // max(len(boxes), 1)), self.problem.dimension, 0)
        x = (boxes[:, :1] + extents[:, None] * unit).reshape(-1, unit.shape[1])
        w = np.where(extents > 0, extents, 1).prod(1).repeat(len(unit))
        if datum.sides:
            own = np.isin(
                np.array([*layout.domain.sides, ""])[layout.locate_boundary(x)[0]], datum.sides
            )
            whole = sum(wall.measure for wall in layout.walls() if wall.side in datum.sides)
            if not own.any():
                facets = layout.sample_boundary(DENSE + len(layout.domain.sides), 0)
                x = np.concatenate([facet.x for facet in facets if facet.side in datum.sides])
                return x, np.full(len(x), whole / len(x))
            return x[own], w[own] * min(1 / len(unit), whole / w[own].sum())
        if not len(x):
            x, w = layout.sample(DENSE, 0), np.ones(DENSE)
        own = np.isin(regions := layout.region(x), datum.regions)
        return x[own], w[own] * layout.volume / w[regions >= 0].sum()

    def _missed(self, datum: Datum, x: Array, w: Array, values: Array) -> str | None:
        """Where a datum is beyond all its `values` at the loss's points, if that matters."""
        edges, t, w = self.survey.times, None, w / w.sum()
        if datum.timed:
            every = 1 + len(x) * len(edges) // MOST_CELLS
            x, w = x[:: every | 1], w[:: every | 1] * (every | 1)
            t = np.tile((edges[1:] + edges[:-1]) / 2, len(x))
            x, w = x.repeat(len(edges) - 1, 0), np.outer(w, np.diff(edges) / edges[-1]).ravel()
        there = datum(x, t, self.level)
        missed = w * abs(there - there.clip(values.min(), values.max()))
        if missed.sum() <= MATTERS * self._size(datum, values):
            return None
        worst = missed.argmax()
        return f"x = {x[worst].tolist()}" + ("" if t is None else f", t = {t[worst]:.6g}")

    def _narrow(self, datum: Datum, x: Array, w: Array, inside: Tensor) -> str | None:
        """Where a datum departs from its median on a small share of its region or sides, with too
        few of the interior's points within the width of that."""
        m = x.shape[1] - bool(datum.sides)
        times = self.survey.snapshots[:8].tolist() if datum.timed else [None]
        for t in times if m and len(self.survey.boxes) else ():
            values = datum(x, None if t is None else np.full(len(x), t), self.level)
            excess = abs(values - np.quantile(values, 0.5, weights=w, method="inverted_cdf"))
            if excess @ w <= MATTERS * self._size(datum, values * w / w.mean()) * w.sum():
                continue
            measure, peak = (excess @ w) ** 2 / (excess**2 @ w), x[excess.argmax()]
            near = (abs(inside[:, : x.shape[1]].numpy() - peak) <= measure ** (1 / m)).all(1)
            if measure < NARROW * w.sum() and near.sum() < RESOLVED:
                return f"x = {peak.tolist()}"
        return None


def is_rough(survey: Survey) -> bool:
    return len(survey.boxes) > 0 or len(survey.times) > 2
