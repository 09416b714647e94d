"""A few functions on which M u' + A u = b is projected: a rational Krylov space.

See Ruhe, Linear Algebra Appl. 58, 1984. The basis is orthonormal in A + sM for one low shift. M
is then the matrix to diagonalise, and its rounding falls on the fastest modes, which follow their
loads whatever their rates. In a basis orthonormal in M it would fall on the slowest.
"""

from __future__ import annotations

import numpy as np

from .._problems.geometry.records import Array
from .factors import Factors, assemble, shifted
from .form import Conduction, Data, Form
from .limits import Exhausted, require_room
from .settings import SETTINGS


class Krylov:
    """A `basis` [m, N] that is orthonormal in A + `shift`·M, and its `images` under that.

    The rounding of the matrix is held to this `accuracy`. Each factor may serve so many `solves`.
    """

    def __init__(
        self,
        form: Form,
        conduction: Conduction,
        h: Array,
        shift: float,
        accuracy: float,
        solves: float,
    ) -> None:
        self.form, self.stiffness, self.shift, self.solves = form, conduction.capped, shift, solves
        self.matrix, self.factors = assemble(form, conduction, h, None), dict[float, Factors]()
        self._free = Data(np.zeros(len(form.basis.inside.w)), 0 * h, 0 * h, h)
        # The matrix is quicker to apply than the form, but its rounding may swamp the slow rates.
        constants = form.basis.pattern.offsets[: len(form.basis.volumes)]
        stiff, heavy = self.matrix.diagonal[constants], form.mass_matrix[constants]
        fastest = max(
            (stiff / heavy).max() / accuracy, stiff.sum() / heavy.sum() / SETTINGS.balance
        )
        self._rounded = SETTINGS.matrix_rounding * fastest > shift
        most = min(SETTINGS.most_krylov, size := len(form.active))
        # Room for all there may be, which takes no memory until it is used.
        self._vectors, self._grams = np.empty((2, most, size)), np.empty((2, most, most))
        self._use(0)

    def _use(self, count: int) -> None:
        """`masses` and `squares` are the Gram matrices in M, and in the mean over the domain."""
        self.basis, self.images = self._vectors[:, :count]
        self.masses, self.squares = self._grams[:, :count, :count]

    def apply(self, functions: Array) -> Array:
        """A times functions [k, N]."""
        form = self.form
        if not self._rounded:
            return form.basis.pattern.multiply(self.matrix, functions) * form.active
        parts = map(form.jets, form.basis.batches(functions))
        loads = [form.residual(jets, self.stiffness.stress(jets), self._free) for jets in parts]
        return -np.vstack(loads) * form.active

    def factor(self, shift: float) -> Factors:
        """Of A + sM."""
        self.form.basis.watch()
        if shift not in self.factors:
            sizes = [own.bytes for own in self.factors.values()]
            require_room(sum(sizes + sizes[:1]), SETTINGS.factor_bytes, "the factors")
            diagonal = shift * self.form.mass_matrix
            self.factors[shift] = shifted(self.form, self.matrix, diagonal, self.solves)
        return self.factors[shift]

    def eigenpairs(self) -> tuple[Array, Array]:
        """The rates, and the modes as columns of weights of the basis, orthonormal in M."""
        values, vectors = np.linalg.eigh(self.masses)
        values = values.clip(1e-16 * values.max(initial=0))
        return (1 / values - self.shift).clip(0), vectors / np.sqrt(values)

    def absorb(self, loads: dict[float, Array], reduction: float) -> Array:
        """Add (A + sM)⁻¹ of loads [k, N] for each of their shifts s, and return what is new."""
        factors, old = [*map(self.factor, loads)], len(self.basis)
        pairs = zip(factors, loads.values(), strict=True)
        vectors, images = np.vstack([own.solve(b, reduction) for own, b in pairs]), None
        if not (self._rounded or any(own.iterated for own in factors)):
            images = np.vstack([*loads.values()]) * self.form.active
            if (more := np.repeat([*loads], [*map(len, loads.values())]) - self.shift).any():
                images -= more[:, None] * self.form.mass(vectors)
        self.extend(vectors, images)
        return self.basis[old:]

    def extend(self, vectors: Array, images: Array | None = None) -> None:
        """Add what is new in some vectors [k, N], whose images may be known. Both are spoilt."""
        form, old, largest = self.form, len(self.basis), abs(vectors).max(1, keepdims=True)
        for part in (vectors,) if images is None else (vectors, images):
            part /= np.where(largest, largest, 1.0)
        # Twice is enough for orthogonality. What the second time would halve is only rounding.
        for least in 1e-26, 0.25:
            if not vectors.any():
                return
            if images is None or least == 0.25:
                images = self.apply(vectors) + self.shift * form.mass(vectors)
            sizes = np.sqrt(abs(np.einsum("kn,kn->k", vectors, images))).clip(1e-150)
            known = vectors @ self.images.T
            vectors -= known @ self.basis
            images -= known @ self.images
            squares, mix = np.linalg.eigh(vectors @ images.T / sizes / sizes[:, None])
            kept = squares > max(least, 1e-15 * squares[-1])
            mix = (mix[:, kept] / np.sqrt(squares[kept])).T / sizes
            vectors = mix @ vectors
            # Once is enough if what was taken away is less than what is left in every direction.
            if squares[0] > max(((known / sizes[:, None]) ** 2).sum(), 1e-7):
                break
        if old + len(mix) > self._vectors.shape[1]:
            raise Exhausted("the transient has too many modes")
        self._use(old + len(mix))
        self.basis[old:], self.images[old:] = vectors, mix @ images
        weighted = form.mass(vectors), vectors * form.basis.shares
        for gram, own in zip((self.masses, self.squares), weighted, strict=True):
            gram[old:] = own @ self.basis.T
            gram[:, old:] = gram[old:].T.copy()
