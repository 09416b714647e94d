"""A problem on a basis: its coefficients and data at the points, and its residual."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._linalg import Cholesky
from .._problems.geometry.records import Array, Indices
from .._spaces.basis import Basis
from .assembly import add_faces, cell_matrix, mass_matrix
from .coefficients import NONLINEAR, Coefficients, Sampled
from .limits import require_room
from .settings import SETTINGS
from .stiffness import Jets, Stiffness, Stress, Tensors, parallel_part, stiffness, trace_constants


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
    matrix: Array | None  # of `capped`; None if the traces were lent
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
        pairs = zip(self.parallel.stress(jets, g), self.theta, strict=False)
        return Stress(*(part * theta / (1 - theta) for part, theta in pairs))


class Form:
    """A problem on `basis`, with anisotropies above `cap` left to iteration.

    Its solutions use the functions up to `degrees`, which are the `active` unknowns.
    """

    def __init__(self, coefficients: Coefficients, basis: Basis, cap: float) -> None:
        self.coefficients, self.basis, self.cap = coefficients, basis, cap
        self.problem, self.offset = coefficients.problem, coefficients.offset
        self.unit, self.walls = coefficients.unit, slice(len(basis.far.w), None)
        self.degrees, self.active = basis.space.degrees, np.ones(basis.space.size, bool)
        self._regions, sides = (
            basis.space.mesh.materials[basis.inside.cells],
            basis.sides[self.walls],
        )
        self.source = Sampled(coefficients.source, self._regions, lambda: basis.inside.x)
        self.conditions = Sampled(coefficients.walls, sides, lambda: basis.near.x[self.walls])
        self.fixed = coefficients.fixed[sides]
        self.uniform = coefficients.uniform[basis.space.mesh.materials]
        self.nonlinear_law = coefficients.law.kind == NONLINEAR
        self._linear: dict[float, Conduction] = {}  # by cap

    def truncated(self, degrees: Indices) -> Form:
        """The same form on the functions of lower degrees. It shares all that is known of this."""
        form = copy.copy(self)
        vars(form).pop("cholesky", None)
        form.degrees, form.active = degrees, self.basis.space.leading(degrees)
        return form

    @functools.cached_property
    def cholesky(self) -> Cholesky:
        return Cholesky(self.basis.pattern, self.basis.space.with_degrees(self.degrees).sizes)

    def norm(self, functions: Array) -> float:
        """The RMS over the domain of a function, or the root of several's summed mean squares."""
        largest = abs(functions).max() or 1.0
        return float(largest * np.sqrt(((functions / largest) ** 2 @ self.basis.shares).sum()))

    def jets(self, functions: Array) -> Jets:
        basis = self.basis
        inside, near, far = (own.jets(functions) for own in (basis.inside, basis.near, basis.far))
        return Jets(inside, near, far, functions)

    @functools.cached_property
    def capacity(self) -> Array:
        """c at the points inside."""
        return Sampled(self.coefficients.capacity, self._regions, lambda: self.basis.inside.x)()[0]

    def mass(self, functions: Array) -> Array:
        """∫ c u v [k, N] for functions [k, N]."""
        if self._lumped is not None:
            return functions * self._lumped
        inside = self.basis.inside
        return inside.integrate(self.capacity * inside.values(functions)[:, None])

    @functools.cached_property
    def mass_matrix(self) -> Array:
        """The blocks of the same."""
        if self._lumped is None:
            return mass_matrix(self.basis, self.capacity)
        pattern, cell = self.basis.pattern, self.basis.cell_of
        matrix, place = np.zeros(pattern.diagonal), np.arange(len(cell)) - pattern.starts[cell]
        matrix[pattern.offsets[cell] + place * (pattern.sizes[cell] + 1)] = self._lumped
        return matrix

    @functools.cached_property
    def _lumped(self) -> Array | None:
        """The mass matrix's diagonal, which is all of it if c is constant on each cell."""
        each = np.empty(len(self.basis.volumes))
        each[self.basis.inside.cells] = self.capacity
        constant = (each[self.basis.inside.cells] == self.capacity).all()
        return (each * self.basis.volumes)[self.basis.cell_of] if constant else None

    @functools.cached_property
    def _law(self) -> Callable[..., Array]:
        """At the points of all three tables; on faces just within the cell, as Λ may jump."""
        basis, law, regions = self.basis, self.coefficients.law, self.basis.space.mesh.materials
        cells = [table.cells for table in (basis.inside, basis.near, basis.far)]
        if self.uniform.all():
            x = basis.inside.x[basis.inside.firsts[np.argsort(basis.inside.owners)]]
            values = Sampled(law, regions, lambda: x)()
            return lambda: np.hstack([values.take(own, 1) for own in cells])
        step = 4 * self.problem.layout.tol * basis.normals.T
        points = basis.inside.x, basis.near.x - step, basis.far.x + step[: len(basis.far.w)]
        return Sampled(law, regions[np.concatenate(cells)], lambda: np.concatenate(points))

    def conduction(
        self, t: float | None, jets: Jets | None, like: Conduction | None = None
    ) -> Conduction:
        """The form at a time and a state. One `like` it lends its penalties, which are costly."""
        if self.nonlinear_law:
            assert jets is not None
            return self._conduction(self._law(t, np.concatenate([p[0, 0] for p in jets[:3]])), like)
        if self.cap not in self._linear:
            self._linear[self.cap] = self._conduction(self._law(), None)
        return self._linear[self.cap]

    def _conduction(self, law: Array, like: Conduction | None) -> Conduction:
        basis, d, theta = self.basis, self.problem.dimension, None
        values, vectors = (law, None) if basis.isotropic else (law[:d], law[d:].reshape(d, d, -1))
        if (
            vectors is not None
            and (excess := values.max(0) / (least := values.min(0)) - 1).max() > self.cap
        ):
            kept = self.cap / excess.clip(self.cap)
            values, theta = least + kept * (values - least), 1 - kept
        ends = np.cumsum([0, len(basis.inside.w), len(basis.near.w), len(basis.far.w)])
        spans = [slice(*pair) for pair in zip(ends, ends[1:], strict=False)]
        inside, near, far = (Tensors(values, vectors).part(span) for span in spans)
        tensors, matrix = (inside, near, far), None
        if like is None:
            require_room(8 * basis.pattern.length, SETTINGS.factor_bytes, "the matrix")
            matrix = cell_matrix(basis, inside)
            traces = trace_constants(basis, tensors, self.uniform, matrix)
            add_faces(basis, capped := stiffness(basis, tensors, self.fixed, traces), matrix)
        else:
            capped = stiffness(basis, tensors, self.fixed, traces := like.traces)
        if theta is None:
            return Conduction(capped, traces, matrix, None, ())
        parallel = parallel_part(basis, capped, tensors)
        return Conduction(capped, traces, matrix, parallel, tuple(theta[span] for span in spans))

    def data(
        self,
        t: float | None,
        jets: Jets | None = None,
        known: Data | None = None,
        then: float | None = None,
    ) -> Data:
        """The data at a time, tangent at a state if nonlinear. Some may be `known` from `then`."""
        inside, near = (0.0, 0.0) if jets is None else (jets[0][0, 0], jets[1][0, 0, self.walls])
        stale = known is None or self.source.kind > (t == then)
        f = self.source(t, inside)[0] if stale or known is None else known.f
        if known is not None and self.conditions.kind <= (t == then):
            return known._replace(f=f)
        return Data(f, *self.conditions(t, near if self.conditions.kind == NONLINEAR else 0.0))

    def heat(self, t: float | None, means: Array) -> Array:
        """What the data put into each cell, if u has these values [C] there."""
        basis = self.basis
        inside, walls = basis.inside.cells, basis.near.cells[self.walls]
        f, (_, q, h) = self.source(t, means[inside])[0], self.conditions(t, means[walls])
        inflows = basis.near.w[self.walls] * (q - h * means[walls])
        return basis.inside.sums(f) + np.bincount(walls, inflows, len(means))

    def absorption(self, t: float | None, jets: Jets, size: float) -> Array | None:
        """-∂f/∂u inside, where that is positive; None if f does not depend on u."""
        if self.source.kind != NONLINEAR:
            return None
        u, step = jets[0][0, 0], 1e-6 * size
        return ((self.source(t, u - step) - self.source(t, u + step))[0] / (2 * step)).clip(0)

    def residual(self, jets: Jets, stress: Stress, data: Data | None) -> Array:
        """The heat [k, N] that each test function finds unbalanced; without data, -a(u, v)."""
        basis, inflow = self.basis, stress.inflow()
        inside, near, far = np.empty(jets[0].shape), stress.near.copy(), stress.far.copy()
        inside[:, 0], inside[:, 1:] = 0.0 if data is None else data.f, -stress.inside
        near[:, 0], far[:, 0] = inflow, -inflow[:, : far.shape[2]]
        if data is not None:
            near[:, 0, self.walls] += data.q - data.h * jets[1][:, 0, self.walls]
        faces = basis.near.integrate(near) + basis.far.integrate(far) - stress.boxes
        return basis.inside.integrate(inside) + faces

    def inflows(self, jets: Jets, stress: Stress, data: Data) -> Array:
        """The heat [k, sides] that enters through each side."""
        heat, sides, names = stress.inflow(), self.basis.sides, self.problem.domain.sides
        heat[:, self.walls] += data.q - data.h * jets[1][:, 0, self.walls]
        totals = np.array(
            [np.bincount(sides + 1, row * self.basis.near.w, len(names) + 1) for row in heat]
        )
        for low, high in self._periodic:
            totals[:, 1 + low] = -totals[:, 1 + high]
        return totals[:, 1:] * self.unit

    def inflow_weights(self, stiffness: Stiffness, h: Array) -> Array:
        """The same as weights [sides, N] of a function's unknowns, where the data are zero."""
        basis, faces = self.basis, len(self.basis.far.w)
        penalty = stiffness.penalty(h)
        chosen = (basis.sides == np.arange(len(self.problem.domain.sides))[:, None])[:, None] * 1.0
        for low, high in self._periodic:
            chosen[low] = -chosen[high]
        weights = basis.near.integrate(chosen * np.vstack([-penalty, stiffness.conormals[0]]))
        if self._periodic:
            far = np.vstack([penalty[:faces], stiffness.conormals[1]])
            weights += basis.far.integrate(chosen[..., :faces] * far)
        return weights * self.unit

    @property
    def _periodic(self) -> list[list[int]]:
        """The lower and upper side of each periodic axis. Only the upper has points."""
        names = self.problem.domain.sides
        return [
            [names.index("xyz"[k] + end) for end in ("min", "max")] for k in self.problem.periodic
        ]

    def cell_tensors(self, conduction: Conduction) -> tuple[Array, bool]:
        """A Λ [C, d, d] for each cell, and whether that is the whole law."""
        inside, tensors, last = self.basis.inside, conduction.capped.tensors, self.basis.last_points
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
