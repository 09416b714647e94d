"""The rational Krylov space of (A + sM)⁻¹ M, for shifts s that span the rates that matter.

See Ruhe, Linear Algebra Appl. 58, 1984. The basis is orthonormal in A + sM for the least shift. M
is then the matrix to diagonalise, and its rounding falls on the fastest modes, which follow their
loads whatever their rates. In a basis orthonormal in M it would fall on the slowest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from .._problems.geometry.records import Array
from .approximation import variation
from .form import Form
from .limits import Exhausted
from .settings import SETTINGS

Solve = Callable[[Array, float], Array]  # (A + sM)⁻¹ of loads, with this reduction of the error


class Krylov:
    """A `basis` [m, N], its `images` under A + sM, and its `masses` [m, m].

    A is `apply`, and `factor` gives the solve for a shift: one of `shifts`, or a higher one.
    """

    def __init__(
        self,
        form: Form,
        apply: Callable[[Array], Array],
        factor: Callable[[float], Solve],
        shifts: Sequence[float],
    ) -> None:
        self.form, self.apply, self.factor, self.shift = form, apply, factor, shifts[0]
        self.shifts = [(shift, factor(shift)) for shift in shifts]
        self.basis, self.images = np.empty((2, 0, form.basis.space.size))
        self.masses = np.empty((0, 0))

    def modes(
        self, u: Array, loads: Array, rise: float, shortest: float, span: float, accuracy: float
    ) -> tuple[Array, Array]:
        """Rates [m] and shapes [m, N] that hold u under the first load, and the response to others.

        Those take a time `rise` to come on. The space grows until the responses stop changing, at
        times from `shortest` to `span`. The shapes are orthonormal in M.
        """
        form, one = self.form, np.zeros_like(u)
        one[:, form.basis.space.starts] = 1.0
        # The space is that of the change from u. With u itself in it, it would be no Krylov space.
        ends = np.vstack([loads[:1] - self.apply(u), loads[1:], form.mass(u), form.mass(one)])
        heavy = math.sqrt(ends[-1] @ one[0])  # the norm in M of a function of RMS 1

        def start(shift: float, solve: Solve) -> Array:
            """The first vectors, in units of what is negligible."""
            first = solve(ends[:-2], accuracy)
            sizes = [max(variation(form, u + first[0]), form.norm(first[0]))]
            sizes += [form.norm(first[1:])] if len(first) > 1 else []
            least = SETTINGS.deflation * accuracy * min(filter(None, sizes), default=1.0)
            first[1:] /= max(shift * rise, 1.0)
            return first / max(least, 1e-13 * max(form.norm(u), form.norm(first)))

        fronts = [start(*pair) for pair in self.shifts]
        # Before `shortest` an error counts in the mean over time, and less and less on its own.
        times = np.geomspace(SETTINGS.first_instants * shortest, span, 32)[:, None]
        early = (times[:, 0] / shortest).clip(max=1)
        needed = np.maximum(early**1.25, 0.2 * np.sqrt(early * min(shortest / span, 1)))
        before, squares = np.empty((len(loads), len(times), 0)), np.empty((0, 0))
        for count in range(SETTINGS.most_krylov):
            counts = np.cumsum([len(front) for front in fronts])[:-1]
            fronts = np.split(self._extend(np.vstack(fronts)), counts)
            rates, modes = self._eigenpairs()
            parts, z = ends @ self.basis.T @ modes, (times * rates).clip(1e-300)
            now = parts[:-2, None] * (-np.expm1(-z) / z * times)  # [loads, times, m]
            late = now[0, times[:, 0] >= min(shortest, span / 2)]
            square = ends[-2] @ u[0] + ((late + 2 * parts[-2]) * late).sum(1).mean()
            level = (ends[-1] @ u[0] + (late @ parts[-1]).mean()) / heavy
            spread = max(square - level**2, 1e-14 * square, 1e-300) / heavy**2
            now, squares = now @ modes.T, _bordered(squares, self.basis, form.basis.shares)
            change = now.copy()
            change[..., : before.shape[2]] -= before
            change[1:] *= times / np.maximum(times, rise)
            changes, sizes = ((part @ squares * part).sum((0, 2)) for part in (change, now[1:]))
            errors = np.sqrt(abs(changes) / sizes.clip(spread)) * needed / SETTINGS.lag
            if (error := errors.max()) <= accuracy:
                break
            before = now
            for i, (shift, solve) in enumerate(self.shifts):
                form.basis.watch()
                # Times 4, as in Chebyshev's recurrence, so that sizes stay true. Later vectors
                # count for less, so their solves may be less exact.
                if len(front := self._principal(fronts[i])):
                    front = solve(4 * shift * form.mass(front), min(accuracy / error, 0.03))
                fronts[i] = front
            # Errors at times beyond the reach of the shifts fall slowly.
            if (
                count % 3 == 2
                and count > 3
                and times[errors.argmax(), 0] * self.shifts[-1][0] < 0.3
            ):
                shift = SETTINGS.shift_ratio[0] * self.shifts[-1][0]
                self.shifts.append((shift, self.factor(shift)))
                fronts.append(start(*self.shifts[-1]))
        if error > accuracy / SETTINGS.iteration / 2:  # short of that, the gap will show it
            raise Exhausted("the transient has too many modes")
        # With the constant among the test functions, the heat balances.
        for more in u / (form.norm(u) or 1.0), one:
            self._extend(more * 1e13)
        rates, modes = self._eigenpairs()
        return rates, modes.T @ self.basis

    def _eigenpairs(self) -> tuple[Array, Array]:
        """The rates, and the modes as columns of weights of the basis."""
        values, vectors = np.linalg.eigh(self.masses)
        values = values.clip(1e-16 * values.max(initial=0))
        return (1 / values - self.shift).clip(0), vectors / np.sqrt(values)

    def _principal(self, vectors: Array) -> Array:
        """Those orthogonal mixes of some vectors whose RMS is above 1."""
        gram = vectors * self.form.basis.shares @ vectors.T
        if len(vectors) < 2:
            return vectors[gram.ravel() > 1]
        squares, mix = np.linalg.eigh(gram)
        return mix[:, squares > max(1, 1e-14 * squares[-1])].T @ vectors

    def _extend(self, vectors: Array) -> Array:
        """Add what is new in some vectors, if its RMS is above 1. Returns their new parts."""
        new = vectors - vectors @ self.images.T @ self.basis
        if not len(vectors := self._principal(new)):
            return new
        images = self.apply(vectors) + self.shift * self.form.mass(vectors)
        sizes = np.sqrt(abs(np.einsum("kn,kn->k", vectors, images))).clip(1e-150)
        # Twice is enough for orthogonality. What the second time would halve is only rounding.
        known = vectors @ self.images.T
        vectors, images = vectors - known @ self.basis, images - known @ self.images
        gram = vectors @ images.T / sizes / sizes[:, None]
        real = gram.diagonal() > 0.5
        squares, mix = np.linalg.eigh(gram * real * real[:, None])
        mix = (mix[:, squares > 1e-4] / np.sqrt(squares[squares > 1e-4])).T / sizes
        self.basis = np.vstack([self.basis, mix @ vectors])
        self.images = np.vstack([self.images, mix @ images])
        self.masses = _border(self.masses, self.basis @ self.form.mass(mix @ vectors).T)
        return new


def _bordered(gram: Array, basis: Array, weights: Array) -> Array:
    """The Gram matrix of a basis, given that of its first vectors."""
    return _border(gram, basis @ (basis[len(gram) :] * weights).T)


def _border(matrix: Array, columns: Array) -> Array:
    """A symmetric matrix with more columns."""
    old, grown = len(matrix), np.empty((len(columns),) * 2)
    grown[:old, :old], grown[:, old:], grown[old:] = matrix, columns, columns.T
    return grown
