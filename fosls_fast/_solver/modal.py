"""A linear transient as a few decaying modes, each of which is exact in time.

M u' + A u = Σ g_r(t) b_r is projected on a few functions. A and M are symmetric, so the small
system falls apart into real modes. The functions grow by (A + sM)⁻¹ of the residual, at those times
when the solution is still changing, and with a shift s near the rate at which u moves then.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from .._problems.geometry.records import Array
from .._results.polynomials import Window
from .._spaces.amplitudes import Modes
from .approximation import Approximation
from .form import Form
from .krylov import Krylov
from .limits import Exhausted
from .settings import SETTINGS
from .signals import Signals
from .trials import Trials

LOOSEST = 0.03  # reduction of the error by an iterated solve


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
    """An `Integrator` over the span of the signals, from u - offset = start(x).

    It is judged at its `trials`. Given the `coarse` solution, it takes other shifts, so that the
    gap shows their errors too; or, for data that move, it starts from that solution.
    """

    signals: Signals
    start: Callable[[Array], Array]
    trials: Trials
    coarse: Approximation | None = None

    def __call__(
        self, form: Form, accuracy: float, size: float, like: Window | None
    ) -> Approximation:
        conduction, u = form.conduction(None, None), initial_state(form, self.start)
        loads, inflows, h = self.signals.loads(form, conduction.capped)
        shifts = self.trials.shifts(_price(form) > SETTINGS.dear_factor, self.coarse is None)
        direct = self.trials.moving and form.cholesky.bytes < SETTINGS.factor_bytes / 2
        solves = math.inf if direct else SETTINGS.solves * len(loads)
        space = Krylov(form, conduction, h, shifts[0], accuracy, solves)
        unsettled = self._grow(space, shifts, u, loads, SETTINGS.modal * accuracy, size)
        # The space is that of the change from u. With the constant in it too, the heat balances.
        for more in u.copy(), _one(form):
            space.extend(more)
        rates, mixes = space.eigenpairs()
        functions = np.zeros((len(loads) + len(rates), u.shape[1]))
        shapes = np.matmul(mixes.T, space.basis, out=functions[len(loads) :])
        modes = Modes(rates, loads @ shapes.T, (form.mass(u) @ shapes.T)[0])

        tensors, exact = form.cell_tensors(conduction)
        corrections = [np.zeros((len(loads), tensors.shape[1], shapes.shape[1]))]
        for jets in map(form.jets, () if exact else form.basis.batches(shapes)):
            corrections.append(form.corrections(tensors, jets, conduction.capped.stress(jets)))
        return Approximation(
            form,
            conduction,
            space.factor(space.shift),
            space.shift,
            functions,
            tensors,
            None if exact else np.concatenate(corrections),
            np.vstack([inflows, shapes @ form.inflow_weights(conduction.capped, h).T]),
            replace(self.signals.amplitudes, modes=modes),
            unsettled=unsettled,
        )

    def _grow(
        self, space: Krylov, shifts: list[float], u: Array, loads: Array, goal: float, size: float
    ) -> float:
        """Until the solution changes by less than `goal`. Returns the relative error then."""
        form, trials, shares = space.form, self.trials, space.form.basis.shares
        loads = np.vstack([self._first @ loads - space.apply(u), loads[1:]])
        ends = np.vstack([loads, u * shares, _one(form) * shares])
        top = np.flatnonzero(~form.basis.space.leading(form.basis.space.degrees - 1))
        residuals = {shifts[0]: loads}
        if len(shares) <= SETTINGS.all_modes:
            residuals = {shifts[0]: np.eye(len(shares))[form.active]}
        elif self.coarse and trials.moving:
            residuals = {shifts[0]: self._seeds(self.coarse, form, shifts[0], loads, goal)}
        parts, tops = np.empty((0, len(ends))), np.empty((0, len(top)))
        before, error = np.empty((len(trials.rates), 0)), math.inf
        for count in range(SETTINGS.most_growths):
            # Later functions count for less, so their solves may be less exact.
            new = space.absorb(residuals, min(max(1 / error, goal) * SETTINGS.inner, LOOSEST))
            if len(space.basis) == form.active.sum():
                return 0.0
            parts = np.vstack([parts, new @ ends.T])
            tops = np.vstack([tops, new[:, top] * np.sqrt(shares[top])])
            rates, modes = space.eigenpairs()
            now, slopes = trials.responses(rates, parts[:, :-2].T @ modes)
            now = now @ modes.T
            products, means = (now @ parts[:, -2:] * [2, 1] + ends[-2:] @ u[0]).T
            sizes = trials.sizes((now @ space.squares * now).sum(1), products, means, size)
            # What the highest degrees hold counts as error in space, which may hide some in time.
            tails = SETTINGS.beside_space * np.linalg.norm(now @ tops, axis=1)
            allowed, change = np.maximum(goal * sizes, tails), now.copy()
            change[:, : before.shape[1]] -= before
            change /= allowed[:, None]
            gram = change @ space.squares @ change.T
            worst, before = gram.diagonal().argmax(), now
            gain = error / ((error := math.sqrt(abs(gram[worst, worst]))) or 1e-300)
            # The changes to come, over this one. The first change was the whole solution.
            lag = max(1 / max(gain - 1 if count > 1 else 0, 1 / SETTINGS.lag), 1 / SETTINGS.lag)
            if error * lag <= 1:
                break
            # Errors at rates beyond the reach of the shifts fall slowly.
            far = abs(np.log(trials.rates[worst] / shifts)).min() > math.log(SETTINGS.reach)
            if far and gain < 2 and count > SETTINGS.patience + _price(form) / 2:
                shifts.append(trials.rates[worst])
            if count == 1 and not trials.moving:
                shifts = shifts[:1] + [s for s in shifts[1:] if s > SETTINGS.slow * rates.min()]
            mixes = _mixes(gram, trials.rates, shifts if count else shifts[:1], len(loads))
            mix = np.vstack([*mixes.values()]) * (allowed.min() / allowed)
            stored = form.mass((mix @ slopes @ modes.T - space.shift * mix @ now) @ space.basis)
            whole = mix @ trials.signals @ loads - mix @ now @ space.images - stored
            counts = np.cumsum([*map(len, mixes.values())])[:-1]
            residuals = dict(zip(mixes, np.split(whole, counts), strict=True))
        if error * lag * SETTINGS.modal * SETTINGS.iteration > 1:  # more than tol itself
            raise Exhausted("the transient has too many modes")
        return goal * error * lag / 2  # that is at the worst time, and the mean is less

    def _seeds(
        self, coarse: Approximation, form: Form, shift: float, loads: Array, goal: float
    ) -> Array:
        """The loads from which A + sM makes the principal mixes of a solution anew, but finer."""
        assert coarse.amplitudes is not None and (modes := coarse.amplitudes.modes) is not None
        first = self._first @ modes.gains - modes.rates * modes.initial
        now, slopes = self.trials.responses(modes.rates, np.vstack([first, modes.gains[1:]]))
        mix, sizes, _ = np.linalg.svd(now, full_matrices=False)
        mix = mix[:, sizes >= SETTINGS.seed * goal * sizes[0]].T
        rest = mix @ (slopes - shift * now) @ coarse.functions[len(loads) :]
        stored = form.mass(form.basis.embed(coarse.form.basis, rest))
        return mix @ self.trials.signals @ loads - stored

    @property
    def _first(self) -> Array:
        """The signals at the start."""
        return self.signals.amplitudes.powers[0, 0]


def _one(form: Form) -> Array:
    one = np.zeros((1, form.basis.space.size))
    one[:, form.basis.space.starts] = 1.0
    return one


def _price(form: Form) -> float:
    """The solves that take as long as one factorisation."""
    return form.cholesky.flops / (2 * SETTINGS.byte_flops * form.cholesky.bytes)


def _mixes(gram: Array, rates: Array, shifts: list[float], most: int) -> dict[float, Array]:
    """For each shift, the principal mixes of the trials whose `rates` are nearest to it.

    `gram` is of their changes over what is allowed. Mixes that count at no trial are left out.
    """
    nearest, found = abs(np.log(rates[:, None] / shifts)).argmin(1), {}
    for i, shift in enumerate(shifts):
        rows = np.flatnonzero(nearest == i)
        if (worst := gram[rows, rows].max(initial=0)) > SETTINGS.deflation**2:
            squares, vectors = np.linalg.eigh(gram[rows][:, rows])
            peaks = (vectors**2).max(0) * squares
            kept = np.flatnonzero(peaks >= min(SETTINGS.deflation**2, worst / 16, peaks.max()))
            found[shift] = np.zeros((len(kept[-most:]), len(rates)))
            found[shift][:, rows] = vectors[:, kept[-most:]].T
    return found
