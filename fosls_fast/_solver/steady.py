"""The steady problem: one factorisation, or Newton's method if it is nonlinear."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from .._problems.geometry.records import Array
from .._results.polynomials import Window
from .approximation import Approximation, Drift, variation
from .factors import Factors, assemble, dear
from .form import Conduction, Data, Form
from .limits import Diverged
from .settings import SETTINGS
from .stiffness import Jets, Stress

ROUNDING = 1e-15  # of u; changes below this are noise
Correction = Callable[[Array], Array]  # from a function to the change that the factors suggest


class State(NamedTuple):
    """A function u [1, N] with the form and data there."""

    u: Array
    jets: Jets
    conduction: Conduction
    data: Data
    t: float | None

    @classmethod
    def of(cls, form: Form, u: Array, t: float | None, like: State | None = None) -> State:
        """`like` lends its penalties, and those of its data that still hold."""
        jets = form.jets(u)
        data = form.data(t, jets, *(like.data, like.t) if like else ())
        return cls(u, jets, form.conduction(t, jets, like and like.conduction), data, t)

    def stress(self, extra: Stress | None) -> Stress:
        return self.conduction.capped.stress(self.jets, self.data.g).plus(extra)

    def residual(self, form: Form, extra: Stress | None) -> Array:
        return form.residual(self.jets, self.stress(extra), self.data)


def steady(form: Form, accuracy: float, size: float, like: Window | None) -> Approximation:
    """An `Integrator`.

    The residual is taken from jumps and slopes, not from the matrix, whose rounding grows with the
    contrast. So correcting by it makes the heat balance to rounding at any contrast.
    """
    basis, nonlinear = form.basis, form.problem.nonlinear
    u = np.zeros((1, basis.space.size))
    if like is not None and (nonlinear or dear(form)):
        u = basis.transfer(like.shapes.space, like.shapes.u) * form.active
    state = State.of(form, u, None)
    factors = _factor(form, state)
    for cells in factors.floating if not u.any() else ():
        u[:, basis.space.starts[cells]] = -form.offset
        state = State.of(form, u, None, state)
    extra, changes = None, []
    # The truncation of a finer solution only has to show its gap to that.
    rough = like is not None and like.shapes.space is basis.space and factors.iterated
    while True:
        before = state.u
        if nonlinear:
            state, factors = _newton(form, state, factors, extra, accuracy)
        else:
            reduction = SETTINGS.gap if rough else accuracy * (1 if size else 10)
            change = factors.solve(state.residual(form, extra), reduction, accuracy * size)
            if form.norm(change) > 30 * ROUNDING * form.norm(state.u):
                state = State.of(form, state.u + change, None, state)
        changes.append(form.norm(state.u - before))
        size, count = variation(form, state.u), len(changes)
        if state.conduction.parallel is None:
            slow = count > 2 and changes[-1] > changes[-2] / 2
            if nonlinear or rough or slow or (count > 1 and changes[-1] <= accuracy * size):
                return _result(form, state, factors, extra, None)
            continue
        # Sweeps first remove what varies along the field, and then only what the space cannot hold.
        slow = count > 3 and count * changes[-1] > (count - 1) * changes[-2]
        if (
            slow
            or count == SETTINGS.most_sweeps
            or (count > 2 and count * changes[-1] <= accuracy * size)
        ):
            thetas = (theta.max(initial=0) for theta in state.conduction.theta)
            left = max(1 - min(changes[-1] / (changes[-2] + 1e-300), max(thetas)), 1e-300)
            drift = Drift(state.u - before, 1 / left, count == SETTINGS.most_sweeps)
            return _result(form, state, factors, extra, drift)
        extra = state.conduction.sweep(extra, state.jets, state.data.g)


def saturated(form: Form, direct: bool) -> bool:
    """Whether u varies along the field even at the form's cap, which is then too low.

    So is any cap on a driven flux, if the anisotropy is mild enough for a `direct` solve.
    """
    state = State.of(
        form,
        np.zeros((1, form.basis.space.size)),
        None if form.problem.duration is None else form.problem.duration / 2,
    )
    parallel = state.conduction.parallel
    if parallel is None:
        return False
    if direct and state.conduction.drives(state.data.g):
        return True
    slopes = form.basis.inside.jets(_factor(form, state).solve(state.residual(form, None)))[0, 1:]
    slopes /= abs(slopes).max() or 1.0
    w = form.basis.inside.w * (state.conduction.theta[0] > 0)
    along = (slopes * parallel.tensors.times(slopes)).sum(0) / parallel.tensors.values.max(0).clip(
        1e-300
    )
    return bool(w @ along > SETTINGS.saturation**2 * w @ (slopes**2).sum(0))


def _factor(form: Form, state: State) -> Factors:
    """The symmetric part of the Jacobian, less any of it that is not definite."""
    basis, h = form.basis, state.data.h
    absorption = form.absorption(None, state.jets, form.norm(state.u) + abs(form.offset) or 1.0)
    grounded = np.zeros(len(basis.volumes), bool)
    grounded[basis.near.cells[form.walls][form.fixed | (h > 0)]] = True
    if absorption is not None:
        grounded[basis.inside.cells[absorption > 0]] = True
    solves = math.inf if form.problem.nonlinear or not basis.isotropic else 2
    return Factors(form, assemble(form, state.conduction, h, absorption), grounded, solves)


def _newton(
    form: Form, state: State, factors: Factors, extra: Stress | None, accuracy: float
) -> tuple[State, Factors]:
    """Newton-Krylov: GMRES on differences of the residual, preconditioned by the factors.

    A step is shortened until the correction that the same factors give there is smaller (the
    natural monotonicity test: Deuflhard, Newton Methods for Nonlinear Problems, 2004). Far from
    the solution a conductivity may leave no such step; a damped Picard step then moves on.
    """
    from scipy.sparse.linalg import LinearOperator, gmres

    scale, length = np.sqrt(form.basis.volumes[form.basis.cell_of]), 1.0
    for _ in range(SETTINGS.most_newton):
        correction = partial(_correction, form, state, factors, extra)
        here, level = correction(state.u), form.norm(state.u) + abs(form.offset)
        if (distance := form.norm(here)) <= max(
            accuracy * variation(form, state.u), 10 * ROUNDING * level
        ):
            return State.of(form, state.u + here, None, state), factors

        jacobian = partial(_difference, form, correction, state.u, here, level or distance)
        operator = LinearOperator((len(scale),) * 2, jacobian, dtype=float)
        step = gmres(operator, here[0] * scale, rtol=1e-3, restart=30, maxiter=1)[0] / scale
        length = min(1.0, 9 * length)
        while not _shorter(form, correction, state.u + length * step, (1 - length / 4) * distance):
            length /= 3
            if length < SETTINGS.least_newton and form.nonlinear_law and distance > 1e-3 * level:
                step, length = here[0], SETTINGS.picard
                break
            if length * form.norm(step) < 1e-6 * min(distance, level or distance):
                if distance < 1e-11 * level:  # rounding, not the nonlinearity
                    return state, factors
                raise Diverged("Newton's method finds no way down: there may be no steady state")
        state = State.of(form, state.u + length * step, None)
        factors = _factor(form, state)
    raise Diverged("Newton's method does not settle: there may be no steady state")


def _correction(form: Form, like: State, factors: Factors, extra: Stress | None, u: Array) -> Array:
    form.basis.watch()
    return factors.solve(State.of(form, u, None, like).residual(form, extra))


def _difference(
    form: Form, correction: Correction, u: Array, here: Array, size: float, v: Array
) -> Array:
    """The preconditioned Jacobian times v, in coordinates whose length is the L² norm."""
    scale = np.sqrt(form.basis.volumes[form.basis.cell_of])
    step = 1e-7 * size / (form.norm(v / scale) or 1.0)
    return (here - correction(u + step * v / scale))[0] * scale / step


def _shorter(form: Form, correction: Correction, u: Array, limit: float) -> bool:
    try:
        with np.errstate(all="ignore"):
            return form.norm(correction(u)) < limit
    except ValueError:  # the data are not finite so far out
        return False


def _result(
    form: Form,
    state: State,
    factors: Factors,
    extra: Stress | None,
    drift: Drift | None,
) -> Approximation:
    _, jets, conduction, data, _ = state
    stress = conduction.capped.stress(jets._replace(functions=0 * state.u), data.g)  # at points
    made = form.basis.inside.w * data.f
    crossing = stress.plus(extra).inflow()[0] * (form.basis.sides >= 0)
    crossing[form.walls] += data.q - data.h * jets[1][0, 0, form.walls]
    crossing *= form.basis.near.w
    net, moved = made.sum() + crossing[form.walls].sum(), abs(made).sum() + abs(crossing).sum()
    stress = stress.plus(conduction.missing(extra, jets, data.g))
    tensors, exact = form.cell_tensors(conduction)
    corrections = None if exact else form.corrections(tensors, jets, stress)
    inflows, imbalance = form.inflows(jets, stress, data), (form.unit * net, form.unit * moved)
    # What is left over is the rounding of u times the penalties of Dirichlet walls: it is theirs.
    held = (form.basis.near.w * conduction.capped.penalties[0])[form.walls]
    if held.any() and not factors.floating:
        shares = np.bincount(form.basis.sides[form.walls], held / held.sum(), inflows.shape[1])
        inflows -= imbalance[0] * shares
    return Approximation(
        form,
        conduction,
        factors,
        0.0,
        state.u,
        tensors,
        corrections,
        inflows,
        None,
        imbalance,
        drift,
        conduction.drives(data.g),
    )
