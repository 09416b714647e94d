"""A linear transient as a few decaying modes, each of which is exact in time.

M u' + A u = Σ g_r(t) b_r is projected on a Krylov space from the initial state and the b_r. A and M
are symmetric, so the small system falls apart into real modes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from .._physics.survey import Survey
from .._problems.geometry.records import Array, Indices
from .._problems.geometry.rules import gauss
from .._results.polynomials import Window
from .._spaces.amplitudes import Amplitudes, Modes
from .approximation import Approximation
from .factors import Factors, assemble, shifted
from .form import Data, Form
from .krylov import Krylov, Solve
from .limits import require_room
from .settings import SETTINGS

ORDER = 7  # Gauss points on each slab of the survey


def initial_state(form: Form, start: Callable[[Array], Array]) -> Array:
    """The function [1, N] that is nearest to `start`, and holds the same heat in every cell."""
    basis = form.basis
    values = start(basis.inside.x)[None]
    u = basis.project(values) * form.active
    heat = basis.inside.integrate(form.capacity * values[:, None])
    constants = basis.space.starts
    stored = basis.inside.sums(form.capacity)
    u[:, constants] += (heat - form.mass(u))[:, constants] / stored
    return u


@dataclass(frozen=True, eq=False)
class Modal:
    """An `Integrator` over the survey's span, from u - offset = start(x).

    Times from `shortest` after the start, or after a change in the data, must be right.
    """

    survey: Survey
    start: Callable[[Array], Array]
    shortest: float
    highest: float = SETTINGS.highest_shift[0]  # over `shortest`

    def __call__(
        self, form: Form, accuracy: float, size: float, like: Window | None
    ) -> Approximation:
        data, powers = self._separated(form, accuracy)
        conduction, h = form.conduction(None, None), data[0].h
        zero = form.jets(np.zeros((1, form.basis.space.size)))
        stresses = [conduction.capped.stress(zero, part.g) for part in data]
        loads = np.vstack(
            [form.residual(zero, s, part) for s, part in zip(stresses, data, strict=True)]
        )
        free = Data(0 * data[0].f, 0 * h, 0 * h, h)
        matrix, mass = assemble(form, conduction, h, None), form.mass_matrix
        shifts, factors = self._shifts(form), list[Factors]()
        # The matrix is quicker to apply than the form, but its rounding may swamp the slow rates.
        constants = form.basis.pattern.offsets[: len(form.basis.volumes)]
        fastest = (matrix.diagonal[constants] / mass[constants]).max()
        rounded = SETTINGS.matrix_rounding * fastest * self._span > min(accuracy, 1e-8)

        def apply(functions: Array) -> Array:
            if not rounded:
                return form.basis.pattern.multiply(matrix, functions)
            parts = map(form.jets, form.basis.batches(functions))
            return -np.vstack([form.residual(j, conduction.capped.stress(j), free) for j in parts])

        def solve(shift: float, own: Factors, loads: Array, reduction: float) -> Array:
            found = change = own.solve(loads, reduction)
            size = math.inf
            while rounded and size / 2 > (size := form.norm(change)) > reduction * form.norm(found):
                change = own.solve(loads - apply(found) - shift * form.mass(found), 0.03)
                found = found + change
            return found

        def factor(shift: float) -> Solve:
            size = sum(own.bytes for own in [*factors, *factors[:1]])
            require_room(size, SETTINGS.factor_bytes, "the factors")
            factors.append(shifted(form, matrix, shift * mass, SETTINGS.solves * len(loads)))
            return partial(solve, shift, factors[-1])

        u, widths = initial_state(form, self.start), np.diff(self.survey.times)
        ends = np.stack([powers[:, 0], powers.sum(1)]) - powers[0, 0]
        strengths = np.sqrt(widths @ (ends**2).mean(0) / widths.sum())
        strengths = np.maximum(strengths, 1e-3 * abs(powers).sum(1).max(0))
        space = Krylov(form, apply, factor, shifts.tolist())
        # The first load is the whole of them at the start, and the others are the changes since.
        scaled = np.vstack([powers[0, 0] @ loads, (loads * strengths[:, None])[1:]])
        rise = 0.0 if len(self.survey.jumps) else widths.min()
        rates, shapes = space.modes(u, scaled, rise, self.shortest, self._span, accuracy)
        modes = Modes(rates, loads @ shapes.T, (form.mass(u) @ shapes.T)[0])

        tensors, exact = form.cell_tensors(conduction)
        inflows = [form.inflows(zero, s, part) for s, part in zip(stresses, data, strict=True)]
        inflows.append(shapes @ form.inflow_weights(conduction.capped, h).T)
        corrections = [np.zeros((len(data), tensors.shape[1], shapes.shape[1]))]
        for jets in map(form.jets, () if exact else form.basis.batches(shapes)):
            corrections.append(form.corrections(tensors, jets, conduction.capped.stress(jets)))
        return Approximation(
            form,
            conduction,
            factors[0],
            shifts[0],
            np.vstack([0 * loads, shapes]),
            tensors,
            None if exact else np.concatenate(corrections),
            np.vstack(inflows),
            Amplitudes(self.survey.times, powers, modes),
        )

    @cached_property
    def _span(self) -> float:
        return float(self.survey.times[-1] - self.survey.times[0])

    def _shifts(self, form: Form) -> Array:
        """Even in the logarithm of the rates that matter; sparser where factors are dear."""
        low, high = 3 / self._span, self.highest / self.shortest
        dear = form.cholesky.flops > SETTINGS.dear_factor * form.cholesky.bytes
        count = 1 + math.ceil(math.log(high / low, SETTINGS.shift_ratio[dear]) - 0.5)
        return np.geomspace(low, high, max(count, 1))

    def _separated(self, form: Form, accuracy: float) -> tuple[list[Data], Array]:
        """The data as patterns, the first constant, and the powers of their signals on each slab.

        Snapshots give the patterns, and each signal is read at one telling point (discrete
        empirical interpolation: Drmač and Gugercin, SIAM J. Sci. Comput. 38, 2016).
        """
        from scipy.linalg import qr

        edges, known = self.survey.times, self.survey.snapshots
        base = form.data(edges[0] + self._span * 0.4142135623730951)
        patterns, signals = [base], [np.ones((len(edges) - 1, ORDER, 1))]
        if not self.survey.changing:
            return patterns, signals[0][:, :1]
        times = np.r_[known, edges[0] + self._span * gauss(4 + len(known))[0]]
        snapshots = [form.data(t) for t in times.tolist()]
        nodes = edges[:-1, None] + np.diff(edges)[:, None] * gauss(ORDER)[0]

        def read(part: int, points: Indices) -> Array:
            where, when = np.tile(points, nodes.size), nodes.ravel().repeat(len(points))
            values = (form.conditions if part else form.source)(when, 0.0, where)[max(part - 1, 0)]
            return values.reshape(*nodes.shape, -1) - base[part][points]

        for part in range(3):
            values = np.array([snapshot[part] for snapshot in snapshots])
            if not (changes := values - base[part]).any():
                continue
            _, sizes, right = np.linalg.svd(changes, full_matrices=False)
            noise = 1e-14 * np.linalg.norm(values + (form.offset if part == 1 else 0))
            if len(right := right[sizes > max(0.3 * accuracy * sizes[0], noise)]):
                points = qr(right, mode="r", pivoting=True)[1][: len(right)]
                signals.append(read(part, points) @ np.linalg.inv(right[:, points]))
                empty = [0 * whole for whole in base[:3]]
                patterns += [Data(*empty[:part], row, *empty[part + 1 :], base.h) for row in right]  # type: ignore[call-arg]
        values = np.concatenate(signals, 2)
        for order in (2, 4, ORDER):  # measured series need only lines or cubics
            basis = np.vander(gauss(ORDER)[0], order, increasing=True)
            powers = np.linalg.pinv(basis) @ values
            if (abs(basis @ powers - values) <= 1e-11 * abs(values).max((0, 1))).all():
                break
        return patterns, powers
