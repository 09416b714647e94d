"""The rational Krylov space of (A + sM)⁻¹ M, for shifts s that span the rates that matter.

See Ruhe, Linear Algebra Appl. 58, 1984. It is a space of test and trial functions like any other,
so the small system is symmetric too.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from .._linalg import root
from .._problems.geometry.records import Array
from .approximation import variation
from .factors import Factors
from .form import Form
from .limits import Exhausted
from .settings import SETTINGS


class Krylov:
    """A `basis` [m, N], orthonormal in M, and the `operator` [m, m] of A, or `apply`, on it."""

    def __init__(
        self, form: Form, apply: Callable[[Array], Array], shifts: list[tuple[float, Factors]]
    ) -> None:
        self.form, self.apply, self.shifts = form, apply, shifts
        self.basis, self.operator = np.empty((0, form.basis.space.size)), np.empty((0, 0))

    def modes(
        self, u: Array, loads: Array, shortest: float, span: float, accuracy: float
    ) -> tuple[Array, Array]:
        """Rates [m] and shapes [m, N] that hold u under the first load, and a step of each other.

        The space grows until those responses stop changing, at times from `shortest` to `span`.
        """
        form, one = self.form, np.zeros_like(u)
        one[:, form.basis.space.starts] = 1.0
        # The space is that of the change from u. With u itself in it, it would be no Krylov space.
        ends = np.vstack([loads[:1] - self.apply(u), loads[1:], form.mass(u), form.mass(one)])
        heavy = math.sqrt(ends[-1] @ one[0])  # the norm in M of a function of RMS 1
        fronts, noise = [], 1e-13 * form.norm(u)
        for _, factors in self.shifts:
            first = factors.solve(ends[:-2], accuracy)
            sizes = [max(variation(form, u + first[0]), form.norm(first[0]))]
            sizes += [form.norm(first[1:])] if len(first) > 1 else []
            least = SETTINGS.deflation * accuracy * min(filter(None, sizes), default=1.0)
            fronts.append(first / (heavy * max(least, noise, 1e-13 * form.norm(first))))
        times = np.geomspace(shortest / 50, span, 24)[:, None]
        needed, before = (
            (times[:, 0] / shortest).clip(max=1) ** 1.25,
            np.empty((len(loads), len(times), 0)),
        )
        for _ in range(SETTINGS.most_krylov):
            counts = np.cumsum([len(front) for front in fronts])[:-1]
            fronts = np.split(self._extend(np.vstack(fronts)), counts)
            rates, modes = self._eigenpairs()
            parts, z = ends @ self.basis.T @ modes, (times * rates).clip(1e-300)
            now = parts[:-2, None] * (-np.expm1(-z) / z * times)  # [loads, times, m]
            square = ends[-2] @ u[0] + ((now[0] + 2 * parts[-2]) * now[0]).sum(1).mean()
            level = (ends[-1] @ u[0] + (now[0] @ parts[-1]).mean()) / heavy
            sizes = (now[1:] ** 2).sum((0, 2)).clip(max(square - level**2, 1e-14 * square, 1e-300))
            now = now @ modes.T
            change = now.copy()
            change[..., : before.shape[2]] -= before
            error = math.sqrt(((change**2).sum((0, 2)) * needed**2 / sizes).max()) / SETTINGS.lag
            if error <= accuracy:
                break
            before = now
            for i, (shift, factors) in enumerate(self.shifts):
                form.basis.watch()
                # Times 4, as in Chebyshev's recurrence, so that sizes stay true. Later vectors
                # count for less, so their solves may be less exact.
                if len(front := self._principal(fronts[i], 1.0)[0]):
                    front = factors.solve(4 * shift * form.mass(front), min(accuracy / error, 0.03))
                fronts[i] = front
        else:
            raise Exhausted("the transient has too many modes")
        # With the constant among the test functions, the heat balances.
        for more in u / (form.norm(u) or 1.0), one:
            self._extend(more * 1e13 / heavy)
        rates, modes = self._eigenpairs()
        return rates, modes.T @ self.basis

    def _eigenpairs(self) -> tuple[Array, Array]:
        """The operator's. From its root, the slow rates lose half as many digits to the fast."""
        shift = self.shifts[0][0]
        modes, roots, _ = np.linalg.svd(root(self.operator + shift * np.eye(len(self.basis))).T)
        return (roots**2 - shift).clip(0), modes

    def _principal(self, vectors: Array, least: float) -> tuple[Array, Array]:
        """Those orthogonal mixes of some vectors whose squares are above `least`; the squares."""
        gram = vectors @ self.form.mass(vectors).T
        if len(vectors) < 2:
            return vectors[gram.ravel() > least], gram.ravel()[gram.ravel() > least]
        squares, mix = np.linalg.eigh(gram)
        kept = squares > max(least, 1e-14 * squares[-1])
        return mix[:, kept].T @ vectors, squares[kept]

    def _extend(self, vectors: Array) -> Array:
        """Add what is new in some vectors, if its size is above 1. Returns their new parts."""
        mass, basis = self.form.mass, self.basis
        new = vectors - mass(vectors) @ basis.T @ basis
        vectors, squares = self._principal(new, 1.0)
        vectors /= np.sqrt(squares)[:, None]
        # Twice is enough for orthogonality.
        vectors, squares = self._principal(vectors - mass(vectors) @ basis.T @ basis, 0.25)
        if count := len(vectors):
            vectors /= np.sqrt(squares)[:, None]
            self.basis = np.vstack([basis, vectors])
            operator = np.empty((len(self.basis),) * 2)
            operator[:, -count:] = columns = self.basis @ self.apply(vectors).T
            operator[-count:], operator[:-count, :-count] = columns.T, self.operator
            self.operator = operator
        return new
