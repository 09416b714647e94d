"""A problem on a basis: its coefficients and data at the points, and its residual.

u is counted from the offset, and conductivities in units of the largest, so that no square of
either leaves the range of float64.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from .._linalg import Pattern
from .._physics.residuals import capacity, misfit
from .._physics.scales import Scales
from .._problems.conditions import Dirichlet, Radiation
from .._problems.conductivity import eigenpairs, is_nonlinear, is_uniform
from .._problems.data import At, Nonlinear, evaluate, varies
from .._problems.geometry.records import Array, Indices
from .._problems.geometry.rules import groups
from .._problems.problems import Problem
from .._spaces.basis import Basis
from .stiffness import Jets, Stiffness, Stress, Tensors, parallel_part, stiffness, trace_constants

Places = list[tuple[Any, Indices]]  # each distinct datum, with the points at which it holds


class Data(NamedTuple):
    """The source inside the cells; and on the walls, u = g or else an inflow of q - h u."""

    f: Array
    g: Array
    q: Array
    h: Array


@dataclass(frozen=True, eq=False)
class Conduction:
    """The form that is factored, and what stands for the rest where the anisotropy is capped.

    There Λ - λ_min is shrunk by 1 - θ. Repeating  extra ← θ (extra + stress of `parallel`)  makes
    `extra` the stress of the missing part (iterated penalty), without ever forming it.
    """

    capped: Stiffness
    traces: list[Array]
    parallel: Stiffness | None
    theta: tuple[Array, ...]

    def sweep(self, extra: Stress | None, jets: Jets, g: Array) -> Stress | None:
        if self.parallel is None:
            return None
        return Stress(*map(np.multiply, self.parallel.stress(jets, g).plus(extra), self.theta))

    def drives(self, g: Array) -> bool:
        """Whether field lines may join Dirichlet walls at different values.

        The flux that this drives has no divergence, so it leaves u alone and sweeps only creep
        towards it. It has to be read from the slope of u, times the whole anisotropy.
        """
        if self.parallel is None or not len(g):
            return False
        along, whole = (form.penalties[0][-len(g) :] for form in (self.parallel, self.capped))
        crossed = g[(along > 1e-12 * whole) & (self.theta[1][-len(g) :] > 0)]
        return bool((crossed != crossed[:1]).any())

    def missing(self, extra: Stress | None, jets: Jets, g: Array) -> Stress | None:
        """The stress of the part that the cap leaves out, given the sweeps' `extra`."""
        if self.parallel is None or not self.drives(g):
            return extra
        pairs = zip(self.parallel.stress(jets, g), self.theta, strict=True)
        return Stress(*(part * theta / (1 - theta) for part, theta in pairs))


class Form:
    """`problem` on `basis`, with anisotropies above `cap` left to iteration."""

    def __init__(self, problem: Problem, scales: Scales, basis: Basis, cap: float) -> None:
        self.problem, self.basis, self.cap = problem, basis, cap
        self.offset, self.unit = scales.offset, scales.strongest
        mesh, media, faces = basis.space.mesh, problem.media, len(basis.far.w)
        self.walls = slice(faces, None)
        self._wall_x, self._regions = basis.near.x[faces:], mesh.regions[basis.inside.cells]
        conditions = [problem.boundary[side] for side in problem.domain.sides]
        self._conditions = _places(conditions, basis.sides[faces:])
        self._sources = _places([medium.source for medium in media], self._regions)
        self.fixed = np.array([isinstance(c, Dirichlet) for c in conditions])[basis.sides[faces:]]
        self.uniform = np.array([is_uniform(medium.conductivity) for medium in media])[mesh.regions]
        self.nonlinear_law = any(is_nonlinear(medium.conductivity) for medium in media)

    def jets(self, functions: Array) -> Jets:
        basis = self.basis
        return basis.inside.jets(functions), basis.near.jets(functions), basis.far.jets(functions)

    @functools.cached_property
    def pattern(self) -> Pattern:
        sizes, near, far = self.basis.space.sizes, self.basis.near.groups, self.basis.far.groups
        ends = [np.stack([a.cells, b.cells]) for a, b in zip(near, far, strict=False)]
        return Pattern(sizes, *np.concatenate([np.empty((2, 0), np.intp), *ends], 1))

    @functools.cached_property
    def capacity(self) -> Array:
        """c at the points inside."""
        media, x, c = self.problem.media, self.basis.inside.x, np.empty(len(self._regions))
        for _, index in _places([medium.capacity for medium in media], self._regions):
            c[index] = capacity(media[self._regions[index[0]]], torch.from_numpy(x[index]))
        return c / self.unit

    def mass(self, functions: Array) -> Array:
        """∫ c u v [k, N] for functions [k, N]."""
        if self._lumped is not None:
            return functions * self._lumped
        return self.basis.inside.integrate(self.capacity * self.basis.inside.jets(functions)[:, :1])

    @functools.cached_property
    def _lumped(self) -> Array | None:
        """The mass matrix's diagonal, which is all of it if c is constant on each cell."""
        each = np.empty(len(self.basis.volumes))
        each[self.basis.inside.cells] = self.capacity
        constant = (each[self.basis.inside.cells] == self.capacity).all()
        return (each * self.basis.volumes)[self.basis.cell_of] if constant else None

    @functools.cached_property
    def _law_points(self) -> tuple[Array, Places]:
        """The points of all three tables, those on faces just within their cell as Λ may jump."""
        basis, layout = self.basis, self.problem.layout
        step = 4 * layout.tol * basis.normals.T
        x = [
            basis.inside.x,
            basis.near.x - step,
            basis.far.x.reshape(-1, step.shape[1]) + step[: len(basis.far.w)],
        ]
        regions = basis.space.mesh.regions[
            np.r_[basis.inside.cells, basis.near.cells, basis.far.cells]
        ]
        return np.concatenate(x), _places([m.conductivity for m in self.problem.media], regions)

    def conduction(
        self, t: float | None, jets: Jets | None, like: Conduction | None = None
    ) -> Conduction:
        """The form at a time and a state. One `like` it lends its penalties, which are costly."""
        if like is not None and not self.nonlinear_law:
            return like
        basis, (x, places) = self.basis, self._law_points
        d, u = x.shape[1], None if jets is None else np.concatenate([part[0, 0] for part in jets])
        values = np.empty((1 if basis.isotropic else d, len(x)))
        vectors = None if basis.isotropic else np.empty((d, d, len(x)))
        for law, index in places:
            some = index[:1] if is_uniform(law) else index
            frame = eigenpairs(law, self._at(x[some], t, 0.0 if u is None else u[some]))
            values[:, index] = frame.values.numpy().T[: len(values)] / self.unit
            if vectors is not None:
                vectors[:, :, index] = frame.vectors.numpy().transpose(1, 2, 0)
        theta = None
        if (
            vectors is not None
            and (excess := values.max(0) / (least := values.min(0)) - 1).max() > self.cap
        ):
            kept = self.cap / excess.clip(self.cap)
            values, theta = least + kept * (values - least), 1 - kept
        ends = np.cumsum([0, len(basis.inside.w), len(basis.near.w), len(basis.far.w)])
        spans = [slice(*pair) for pair in zip(ends, ends[1:], strict=False)]
        inside, near, far = (Tensors(values, vectors).part(span) for span in spans)
        traces = like.traces if like else trace_constants(basis, (inside, near, far), self.uniform)
        capped = stiffness(basis, (inside, near, far), self.fixed, traces)
        if theta is None:
            return Conduction(capped, traces, None, ())
        parallel = parallel_part(basis, capped, (inside, near, far))
        return Conduction(capped, traces, parallel, tuple(theta[span] for span in spans))

    def data(
        self,
        t: float | None,
        jets: Jets | None = None,
        known: Data | None = None,
        then: float | None = None,
    ) -> Data:
        """The data at a time, tangent at a state if nonlinear. Some may be `known` from `then`."""
        inside, near = (0.0, 0.0) if jets is None else (jets[0][0, 0], jets[1][0, 0, self.walls])
        sources, walls = (changes > (t == then) for changes in self._changes)
        f = self.source(None, t, inside) if sources or known is None else known.f
        if not walls and known is not None:
            return known._replace(f=f)
        return Data(f, *self.conditions(None, t, near if self._changes[1] == 2 else 0.0))

    @functools.cached_property
    def _changes(self) -> tuple[int, int]:
        """For the source and the walls' data: 2 if they depend on u, else 1 if they vary."""
        sources, conditions = (
            [datum for datum, _ in places] for places in (self._sources, self._conditions)
        )
        return (
            max(varies(source) + isinstance(source, Nonlinear) for source in sources),
            max(
                (
                    2 if isinstance(c, Radiation) else any(map(varies, vars(c).values()))
                    for c in conditions
                ),
                default=0,
            ),
        )

    def source(self, points: Indices | None, t: Any, u: Array | float = 0.0) -> Array:
        """f at these points inside, or all, for one time or a time at each."""

        def read(source: Any, at: Callable[[], At]) -> Any:
            return evaluate(source, "source", at()).numpy() if varies(source) else source

        return (
            self._gather(self._sources, self.basis.inside.x, points, t, u, read, 1)[0] / self.unit
        )

    def conditions(self, points: Indices | None, t: Any, u: Array | float = 0.0) -> Array:
        """g, q and h [3, P], likewise on the walls."""

        def read(condition: Any, at: Callable[[], At]) -> Array:
            where = at()
            assert where.u is not None
            residual, h = misfit(condition, where, where.u, torch.zeros_like(where.u))
            own, lacking = where.u.numpy() - self.offset, residual.numpy()
            if h is None:
                return np.stack([own - lacking, 0 * own, 0 * own])
            h = np.asarray(h) + 0 * own
            return np.stack([0 * own, (h * own - lacking) / self.unit, h / self.unit])

        return self._gather(self._conditions, self._wall_x, points, t, u, read, 3)

    def heat(self, t: float | None, means: Array) -> Array:
        """What the data put into each cell, if u has these values [C] there."""
        basis = self.basis
        inside, walls = basis.inside.cells, basis.near.cells[self.walls]
        f, (_, q, h) = self.source(None, t, means[inside]), self.conditions(None, t, means[walls])
        heat = np.r_[basis.inside.w * f, basis.near.w[self.walls] * (q - h * means[walls])]
        return np.bincount(np.r_[inside, walls], heat).astype(float)

    def absorption(self, t: float | None, jets: Jets, size: float) -> Array | None:
        """-∂f/∂u inside, where that is positive; None if f does not depend on u."""
        if not any(isinstance(source, Nonlinear) for source, _ in self._sources):
            return None
        u, step = jets[0][0, 0], 1e-6 * size
        return (
            (self.source(None, t, u - step) - self.source(None, t, u + step)) / (2 * step)
        ).clip(0)

    def residual(self, jets: Jets, stress: Stress, data: Data | None) -> Array:
        """The heat [k, N] that each test function finds unbalanced; without data, -a(u, v)."""
        basis, inflow = self.basis, stress.inflow()
        inside, near, far = np.empty(jets[0].shape), stress.near.copy(), stress.far.copy()
        inside[:, 0], inside[:, 1:] = 0.0 if data is None else data.f, -stress.inside
        near[:, 0], far[:, 0] = inflow, -inflow[:, : far.shape[2]]
        if data is not None:
            near[:, 0, self.walls] += data.q - data.h * jets[1][:, 0, self.walls]
        return (
            basis.inside.integrate(inside) + basis.near.integrate(near) + basis.far.integrate(far)
        )

    def inflows(self, jets: Jets, stress: Stress, data: Data) -> Array:
        """The heat [k, sides] that enters through each side."""
        heat, sides, names = stress.inflow(), self.basis.sides, self.problem.domain.sides
        heat[:, self.walls] += data.q - data.h * jets[1][:, 0, self.walls]
        totals = np.array(
            [np.bincount(sides + 1, row * self.basis.near.w, len(names) + 1) for row in heat]
        )
        for axis in self.problem.periodic:
            low, high = (1 + names.index("xyz"[axis] + end) for end in ("min", "max"))
            totals[:, low] = -totals[:, high]
        return totals[:, 1:] * self.unit

    def cell_tensors(self, conduction: Conduction) -> tuple[Array, bool]:
        """A Λ [C, d, d] for each cell, and whether that is the whole law."""
        inside, tensors = self.basis.inside, conduction.capped.tensors
        last = np.empty(len(self.basis.volumes), np.intp)  # at a corner, the point nearest to it
        last[inside.cells] = np.arange(len(inside.cells))
        matrices = tensors.matrices(last).transpose(2, 0, 1)
        if tensors.vectors is None:
            matrices = matrices * np.eye(inside.x.shape[1])
        constant = self.uniform.all() or all(
            part is None or (part == part[..., last[inside.cells]]).all() for part in tensors
        )
        if constant and conduction.parallel is None and not self.nonlinear_law:
            return matrices, True
        # But for corner functions, σ is smoother than one Λ times ∇u, and is better held alone.
        return matrices * (self.basis.space.corner_of >= 0)[:, None, None], False

    def corrections(self, tensors: Array, jets: Jets, stress: Stress) -> Array:
        """σ less these tensors times ∇u, as functions [k, d, N]."""
        rest = stress.inside
        if tensors.any():
            rest = rest - np.einsum(
                "pab,kbp->kap", tensors[self.basis.inside.cells], jets[0][:, 1:]
            )
        return self.basis.project(rest.reshape(-1, rest.shape[2])).reshape(*rest.shape[:2], -1)

    def _gather(
        self,
        places: Places,
        x: Array,
        points: Indices | None,
        t: Any,
        u: Array | float,
        read: Callable[[Any, Callable[[], At]], Any],
        rows: int,
    ) -> Array:
        values = np.empty((rows, len(x) if points is None else len(points)))
        for datum, index in places:
            own = index if points is None else np.flatnonzero(np.isin(points, index))
            if len(own):
                at = [part[own] if isinstance(part, np.ndarray) else part for part in (t, u)]
                where = functools.partial(self._at, x[own if points is None else points[own]], *at)
                values[:, own] = read(datum, where)
        return values

    def _at(self, x: Array, t: Any, u: Array | float) -> At:
        times = None if t is None else torch.from_numpy(np.full(len(x), t))
        return At(torch.from_numpy(x), times, torch.from_numpy(np.full(len(x), u + self.offset)))


def _places(data: list[Any], which: Indices) -> Places:
    """Each distinct one of `data`, with the positions at which `which` names it."""
    firsts: dict[Any, int] = {}
    same = [firsts.setdefault(v if isinstance(v, float) else id(v), i) for i, v in enumerate(data)]
    if len(firsts) == 1:
        return [(data[0], np.arange(len(which)))] if len(which) else []
    return [(data[i], index) for i, index in groups(np.array(same)[which])]
