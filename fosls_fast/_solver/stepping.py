"""Transients whose operator changes with u or with time, by backward differences (BDF).

The step follows a local error estimate, and the formula starts afresh wherever the data switch.
Each step corrects its residual with the factors of an earlier one; a step that does not converge is
tried again with new factors and then with a shorter length, and is never accepted (Hairer and
Wanner, Solving Ordinary Differential Equations II, 1996).
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from .._linalg import Matrix, triangle
from .._physics.survey import Survey
from .._problems.geometry.records import Array
from .._results.polynomials import Window
from .._spaces.amplitudes import Amplitudes
from .approximation import Approximation, variation
from .factors import Factors, assemble, shifted
from .form import Form
from .limits import Diverged
from .modal import initial_state
from .settings import SETTINGS
from .steady import ROUNDING, State

SAFETY = 0.8  # on the length at which the error would be just allowed


@dataclass(frozen=True, eq=False)
class Stepping:
    """An `Integrator` over the survey's span, from u - offset = start(x).

    Times from `shortest` after the start, or after a switch, must be right. Given an earlier
    result's `steps`, it takes those again, so that it is smooth in the problem's parameters.
    """

    survey: Survey
    start: Callable[[Array], Array]
    shortest: float
    order: int
    steps: Amplitudes | None = None

    def __call__(
        self, form: Form, accuracy: float, size: float, like: Window | None
    ) -> Approximation:
        edges = self.survey.times
        stepper = _Stepper(form, initial_state(form, self.start), edges[0], accuracy)
        tensors = form.cell_tensors(stepper.state.conduction)[0]
        restarts = np.unique(np.r_[edges[0], self.survey.jumps, edges[-1]])
        times, weights = [edges[0]], []
        rows: list[tuple[Array, Array, Array]] = []
        for begin, end in zip(restarts, restarts[1:], strict=False):
            first, run = len(rows), [stepper.outputs(tensors)]
            for past in self._steps(stepper, begin, end, accuracy, size):
                run.append(stepper.outputs(tensors))
                times.append(past[-1])
                nodes = (past - past[-2]) / (past[-1] - past[-2])
                weights.append(
                    (first + len(run) - len(past), np.linalg.inv(np.vander(nodes, increasing=True)))
                )
            run[0] = (run[0][0], *run[1][1:])  # a state that was only projected has no true flux
            rows += run
        u, corrections, inflows = (np.concatenate(parts) for parts in zip(*rows, strict=True))
        mix = _principal(
            [u * np.sqrt(form.basis.volumes[form.basis.cell_of]), corrections, inflows], accuracy
        )
        powers = np.zeros((len(weights), self.order + 1, mix.shape[1]))
        for step, (first, inverse) in enumerate(weights):
            powers[step, : len(inverse)] = inverse @ mix[first : first + len(inverse)]
        u, corrections, inflows = (
            np.tensordot(mix.T, part, 1) for part in (u, corrections, inflows)
        )
        amplitudes = Amplitudes(np.array(times), powers)
        stepper.factor(3 / (edges[-1] - edges[0]), edges[-1])
        assert stepper.factors is not None
        return Approximation(
            form,
            stepper.state.conduction,
            stepper.factors,
            stepper.shift,
            u,
            tensors,
            corrections,
            inflows,
            amplitudes,
            driven=stepper.state.conduction.drives(stepper.state.data.g),
        )

    def _steps(
        self, stepper: _Stepper, begin: float, end: float, accuracy: float, size: float
    ) -> Iterator[Array]:
        """Step from begin to end. Yields, after each step, the times that its formula spans."""
        form, first, order = stepper.form, stepper.state.u, 1
        # The first state may conflict with the data, so only the first formula goes through it.
        times, states = [begin], [first]
        settling = min(self.shortest, SETTINGS.settling * (end - begin))
        length = max(settling * min(10 * accuracy**0.5, 0.1), 64 * np.spacing(end))
        while (t := times[-1]) < end:
            new, order = self._next(t, length, end, order)
            stepper.age(new - begin)
            past = np.array([*times[-order:], new])
            slope = _lagrange(past, new, rate=True)
            guess = _extrapolate(times, states, order, new)
            size = max(size, variation(form, states[-1]), form.norm(states[-1] - first))
            # What goes wrong in the first instants has faded by the time that counts.
            slack = max(settling / (new - begin), 1.0) ** 0.75
            noise = 100 * ROUNDING * (form.norm(guess) + abs(form.offset))
            allowed = max(accuracy * SETTINGS.step * size * slack, noise)
            # Data that switch as a step ends come too late for it.
            when = new - (1e-11 * (end - begin) + 32 * np.spacing(end)) * (new == end)
            memory = -np.tensordot(slope[:-1], states[-order:], 1)
            u = stepper.solve(guess, max(when, (t + new) / 2), slope[-1], memory, allowed)
            ratios = (
                {order: 0.25}
                if u is None
                else self._ratios(form, times, states, order, new, u, allowed)
            )
            accepted = u is not None and (ratios[order] >= SAFETY or self.steps is not None)
            order = max((k for k in ratios if accepted or k <= order), key=lambda k: ratios[k])
            length = (new - t) * max(ratios[order] if accepted else min(ratios[order], SAFETY), 0.2)
            if u is not None and accepted:
                stepper.accept(u)
                kept = slice(-self.order - 1, None) if t > begin else slice(0)
                times, states = [*times[kept], new], [*states[kept], u]
                yield past
            elif self.steps is not None or length < 1e-13 * max(new, self.shortest):
                raise Diverged(f"no time step from t = {t:.6g} converges: u may blow up there")

    def _next(self, t: float, length: float, end: float, order: int) -> tuple[float, int]:
        """The end of the next step, and its order."""
        if self.steps is not None:
            i = np.searchsorted(self.steps.edges, t, "right") - 1
            return self.steps.edges[i + 1], int(
                np.flatnonzero(self.steps.powers[i].any(1)).max(initial=1)
            )
        edges = self.survey.times  # no step passes over a slab on which the data are busy
        first, last = np.searchsorted(edges, t, "right") - 1, np.searchsorted(edges, t + length)
        ahead = edges[first : last + 1]
        length = min(length, np.maximum(np.diff(ahead), ahead[:-1] - t).min())
        count = math.ceil((end - t) / length - 1e-9)
        return (end if count == 1 else t + ((end - t) / count if count < 4 else length)), order

    def _ratios(
        self,
        form: Form,
        times: list[float],
        states: list[Array],
        order: int,
        new: float,
        u: Array,
        allowed: float,
    ) -> dict[int, float]:
        """By how much the next step may grow, at this order and at those beside it."""
        ratios = {order: 2.0}
        for k in range(max(order - 1, 1), min(order + 1, self.order, len(times) - 1) + 1):
            span = (new - times[-k - 1]) * sum(1 / (new - t) for t in times[-k:])
            error = form.norm(u - _extrapolate(times, states, k, new)) / span / (allowed or 1.0)
            ratios[k] = min(
                SAFETY * max(error, 1e-9) ** (-1 / (k + 1)), SETTINGS.step_growth[k - 1]
            )
        return ratios


def _extrapolate(times: list[float], states: list[Array], degree: int, t: float) -> Array:
    return np.tensordot(_lagrange(np.array(times[-degree - 1 :]), t), states[-degree - 1 :], 1)


class _Stepper:
    """Solves shift·M u - M memory + A(u) u = data, with the factors of some earlier step.

    Anisotropy beyond the cap is left out, which errs by about 1/cap. So the cap follows the
    accuracy, and the gap between two accuracies shows that error too.
    """

    def __init__(self, form: Form, u: Array, t: float, accuracy: float) -> None:
        self.form, self.state = form, State.of(form, u, t)
        self.factors: Factors | None = None
        self._matrix: Matrix | None = None
        self.shift, self._cap = 0.0, max(form.cap, SETTINGS.cap_accuracy / accuracy)
        size = np.ptp(form.problem.domain.bounds, axis=0).max()
        least = self.state.conduction.capped.tensors.values.min(0)
        self._slowest = float((form.capacity / least).max() * (size / math.pi) ** 2)

    def age(self, elapsed: float) -> None:
        """Raise the cap while u is young, so that it evens out along the field in good time."""
        growth = SETTINGS.cap_growth
        needed = growth ** math.ceil(math.log(growth * self._slowest / elapsed, growth))
        if (cap := max(self._cap, needed)) != self.form.cap and not self.form.basis.isotropic:
            capped = self.state.conduction.parallel is not None or cap < self.form.cap
            self.form = copy.copy(self.form)
            self.form.cap = cap
            if capped:
                self._matrix, self.shift = None, 0.0

    def factor(self, shift: float, t: float, u: Array | None = None) -> None:
        """New factors: for the coefficients at u, or else for those of the last ones."""
        form = self.form
        if self._matrix is None or u is not None:
            state = State.of(form, self.state.u if u is None else u, t)
            self.state = state._replace(u=self.state.u, jets=self.state.jets)
            absorption = form.absorption(
                t, state.jets, form.norm(state.u) + abs(form.offset) or 1.0
            )
            self._matrix = assemble(form, state.conduction, state.data.h, absorption)
        self.shift, self.factors = (
            shift,
            shifted(form, self._matrix, shift * form.mass_matrix, SETTINGS.solves),
        )

    def solve(
        self, guess: Array, t: float, shift: float, memory: Array, allowed: float
    ) -> Array | None:
        """The step's solution, to a small part of the error `allowed`; None if it is not found."""
        if not 1 / SETTINGS.stale_shift < self.shift / shift < SETTINGS.stale_shift:
            # Steps that have grown will go on growing.
            self.factor(shift / SETTINGS.stale_shift**0.6 if shift < self.shift else shift, t)
        try:
            with np.errstate(all="ignore"):
                if (u := self._iterate(guess, t, shift, memory, allowed)) is None:
                    self.factor(shift, t, guess)
                    u = self._iterate(guess, t, shift, memory, allowed)
        except ValueError:  # the data are not finite at some trial value of u
            self.form.data(t, self.state.jets)  # unless it is the time that is at fault
            return None
        return u

    def _iterate(
        self, u: Array, t: float, shift: float, memory: Array, allowed: float
    ) -> Array | None:
        assert self.factors is not None
        form, state, last, first = self.form, self.state, math.inf, 0.0
        # A stale shift errs on the slow modes alone, and this halves the worst of it.
        damping = 2 / (1 + shift / self.shift)
        for _ in range(SETTINGS.most_chord):
            form.basis.watch()
            state = State.of(form, u, t, state)
            change = self.factors.solve(
                state.residual(form, None) + form.mass(memory - shift * u), 0.03
            )
            size = form.norm(change)
            first, u = first or size, u + damping * change
            if size <= max(SETTINGS.chord * allowed, 1e-6 * first):
                self._found = state
                return u
            if not size < last:
                return None
            last = size
        return None

    def accept(self, u: Array) -> None:
        """Go on from the last solution, whose data were read one small correction before."""
        self.state = self._found._replace(u=u, jets=self.form.jets(u))

    def outputs(self, tensors: Array) -> tuple[Array, Array, Array]:
        """u, the corrections of its flux, and its inflows."""
        form, state, stress = self.form, self.state, self.state.stress(None)
        corrections = form.corrections(tensors, state.jets, stress)
        return state.u, corrections, form.inflows(state.jets, stress, state.data)


def _lagrange(nodes: Array, t: float, rate: bool = False) -> Array:
    """The weights of values at `nodes` that give their polynomial, or its slope, at t."""
    unit = abs(nodes - t).max()
    powers = np.vander((nodes - t) / unit, increasing=True).T
    return np.linalg.solve(powers, np.eye(len(nodes))[int(rate)]) / unit**rate


def _principal(histories: list[Array], accuracy: float) -> Array:
    """Orthonormal columns [steps, k] that span several histories, each to `accuracy`."""
    parts = [np.ones((len(histories[0]), 1))]
    for history in histories:
        changes = (history - history[-1]).reshape(len(history), -1)
        parts.append(
            changes / (np.median(np.linalg.norm(changes, axis=1)) or abs(changes).max() or 1.0)
        )
    left, sizes, _ = np.linalg.svd(triangle(np.hstack(parts).T).T, full_matrices=False)
    return left[:, sizes > max(0.1 * accuracy, 1e-14 * sizes[0])]
