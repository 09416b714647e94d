"""A linear transient as a few decaying modes, each of which is exact in time.

M u' + A u = Σ g_r(t) b_r is projected on the rational Krylov space of (A + sM)⁻¹ M from the initial
state and the b_r, for shifts s that span the rates that matter (Ruhe, Linear Algebra Appl. 58,
1984). A and M are symmetric, so the small system falls apart into real modes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._physics.survey import Survey
from .._problems.geometry.records import Array, Indices
from .._problems.geometry.rules import gauss
from .._results.polynomials import Window
from .._spaces.amplitudes import Amplitudes, Modes
from .approximation import Approximation, norm, variation
from .assembly import mass_matrix
from .factors import Factors, assemble, shifted
from .form import Data, Form
from .limits import Exhausted, require_room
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

        def apply(functions: Array) -> Array:
            parts = (form.jets(some) for some in _blocks(functions))
            return -np.vstack(
                [form.residual(jets, conduction.capped.stress(jets), free) for jets in parts]
            )

        require_room(form.cholesky.bytes * len(self._shifts), SETTINGS.factor_bytes, "the factors")
        matrix, mass = assemble(form, conduction, h, None), mass_matrix(form.basis, form.capacity)
        factors = [shifted(form, matrix, shift * mass) for shift in self._shifts]
        u, widths = initial_state(form, self.start), np.diff(self.survey.times)
        strengths = np.sqrt(widths @ (powers.sum(1) ** 2 + powers[:, 0] ** 2) / 2 / widths.sum())
        strengths = np.maximum(strengths, 1e-3 * abs(powers).sum(1).max(0))
        rates, shapes = self._reduce(form, apply, factors, u, loads * strengths[:, None], accuracy)
        modes = Modes(rates, loads @ shapes.T, (form.mass(u) @ shapes.T)[0])

        tensors, exact = form.cell_tensors(conduction)
        inflows = [form.inflows(zero, s, part) for s, part in zip(stresses, data, strict=True)]
        corrections = [np.zeros((len(data), tensors.shape[1], shapes.shape[1]))]
        for jets in map(form.jets, _blocks(shapes)):
            inflows.append(form.inflows(jets, stress := conduction.capped.stress(jets), free))
            corrections += [] if exact else [form.corrections(tensors, jets, stress)]
        return Approximation(
            form,
            conduction,
            factors[0],
            self._shifts[0],
            np.vstack([0 * loads, shapes]),
            tensors,
            None if exact else np.concatenate(corrections),
            np.vstack(inflows),
            Amplitudes(self.survey.times, powers, modes),
        )

    @cached_property
    def _span(self) -> float:
        return float(self.survey.times[-1] - self.survey.times[0])

    @cached_property
    def _shifts(self) -> Array:
        low, high = 3 / self._span, 10 / self.shortest
        return np.geomspace(low, high, 1 + math.ceil(math.log(high / low, SETTINGS.shift_ratio)))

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
            if len(right := right[sizes > max(0.01 * accuracy * sizes[0], noise)]):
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

    def _reduce(
        self,
        form: Form,
        apply: Callable[[Array], Array],
        factors: list[Factors],
        u: Array,
        loads: Array,
        accuracy: float,
    ) -> tuple[Array, Array]:
        """Rates [m] and shapes [m, N], orthonormal in M, that hold the response to u and each load.

        The space grows until those responses stop changing, at times spread over the span.
        """
        basis, operator = np.empty((0, u.shape[1])), np.empty((0, 0))

        def extend(vectors: Array, least: float) -> Array:
            """Add what is new in some vectors; returns that, in proportion to its share of them."""
            nonlocal basis, operator
            least = max(least, 1e-13 * math.sqrt((vectors * form.mass(vectors)).sum()))
            for again in (False, True):  # twice is enough for orthogonality
                vectors = vectors - form.mass(vectors) @ basis.T @ basis
                squares, mix = np.linalg.eigh(vectors @ form.mass(vectors).T)
                kept = squares > (0.25 if again else max(least**2, 1e-14 * squares[-1]))
                found = mix[:, kept].T @ vectors
                vectors = found / np.sqrt(squares[kept])[:, None]
                if not again:
                    new = found
                if not len(vectors):
                    return vectors
            basis = np.vstack([basis, vectors])
            columns = basis @ apply(vectors).T
            operator = np.pad(operator, (0, len(vectors)))
            operator[:, -len(vectors) :], operator[-len(vectors) :] = columns, columns.T
            return new

        times = np.geomspace(self.shortest / 10, self._span, 24)[:, None]
        needed = np.sqrt(times / self.shortest).clip(max=1)[:, 0] ** 2

        def responses() -> Array:
            """[loads, times, m]: u under the constant load, and a step of each of the others."""
            rates, modes = np.linalg.eigh(operator)
            z = (times * rates).clip(1e-300)
            found = (loads @ basis.T @ modes)[:, None] * (-np.expm1(-z) / z * times)
            found[0] += form.mass(u) @ basis.T @ modes * np.exp(-z)
            return found @ modes.T

        one = np.zeros_like(u)
        one[:, form.basis.space.starts] = 1.0
        heavy = math.sqrt((one * form.mass(one)).sum())  # the norm in M of a function of RMS 1
        extend(u, 0.0)
        fronts, floors = [], []
        for shift, own in zip(self._shifts, factors, strict=True):
            first = own.solve(np.vstack([loads[:1] + shift * form.mass(u), loads[1:]]))
            sizes = [
                max(variation(form, first[0]), norm(form, first[0] - u[0])),
                norm(form, first[1:]) if len(first) > 1 else 0.0,
            ]
            floors.append(1e-3 * accuracy * heavy * min((s for s in sizes if s), default=0.0))
            fronts.append(extend(first, floors[-1]))
        before = np.zeros((len(loads), len(times), 0))
        for _ in range(SETTINGS.most_krylov):
            if not any(map(len, fronts)):
                break
            now = responses()
            change = np.linalg.norm(
                now - np.pad(before, ((0, 0), (0, 0), (0, len(basis) - before.shape[2]))), axis=2
            )
            level = now[0] @ (form.mass(one) @ basis.T)[0] / heavy
            spread = math.sqrt(
                max(
                    (now[0] ** 2).sum(1).mean() - level.mean() ** 2,
                    1e-14 * (now[0] ** 2).sum(1).mean(),
                )
            )
            sizes = np.maximum(np.linalg.norm(now[1:], axis=(0, 2)), spread)
            if (np.linalg.norm(change, axis=0) * needed <= accuracy * sizes).all():
                break
            before = now
            for i, (shift, own) in enumerate(zip(self._shifts, factors, strict=True)):
                form.basis.watch()
                if len(fronts[i]):  # times 4, as in Chebyshev's recurrence, so that sizes stay true
                    fronts[i] = extend(4 * shift * own.solve(form.mass(fronts[i])), floors[i])
        else:
            raise Exhausted("the transient has too many modes")
        extend(one, 0.0)  # with the constant among the test functions, the heat balances
        rates, modes = np.linalg.eigh(operator)
        return rates.clip(0), modes.T @ basis


def _blocks(functions: Array) -> list[Array]:
    """A few at a time, since each has several numbers at every point."""
    return np.array_split(functions, min(1 + functions.size // (1 << 17), len(functions)))
