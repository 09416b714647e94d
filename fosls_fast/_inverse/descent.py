"""Gauss-Newton in a trust region, with solves only as exact as the misfit deserves."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
from numpy.linalg import norm

from .._results.solution import NotConverged
from .misfit import Linearisation, Misfit, Point

COARSEST, USUAL, FINEST = 1e-3, 1e-4, 1e-12  # tolerances of the solves
DECISIVE = 1e-8  # the tolerance at which a sensitivity lost in the solver's error counts as none
MOST_STEPS = 200
DRIFT = 1.5  # the way that the parameters may go on one partition; a tenth of it for the result


class Local:
    """The linear model of the misfit about a point.

    Every system gets the Jacobian's own error as a ridge, so that a sensitivity which is only
    discretisation error neither moves a parameter nor passes for knowledge of it.
    """

    def __init__(self, misfit: Misfit, point: Point, linearisation: Linearisation) -> None:
        self.misfit, self.point = misfit, point
        self.jacobian, self.errors, self.reaches = linearisation
        self.basis, self.triangle = np.linalg.qr(self.jacobian)
        self.load = self.basis.T @ point.residuals

    def step(self, radius: float = math.inf) -> np.ndarray:
        """The best step within the bounds that is no longer than `radius`.

        Within a radius no parameter outruns its own reach either: the gain from the others
        would hide it, and an angle would land a whole turn away.
        """
        down, up = self.misfit.unknowns.room(self.point.values)
        if radius < math.inf:
            reach = self.reaches * np.where(self.misfit.unknowns.positive, 2.0, 0.8)
            down, up = down.clip(-reach), up.clip(max=reach)
        damping = 0.0
        while norm(step := self._damped(damping, down, up)) > radius:
            damping = 1.5 * damping or max(self.errors.min(), 1e-9 * norm(self.triangle))
        return step

    def _damped(self, damping: float, down: np.ndarray, up: np.ndarray) -> np.ndarray:
        from scipy.optimize import lsq_linear

        matrix = np.concatenate([self.triangle, np.diag(np.hypot(self.errors, damping))])
        load, sizes = np.pad(-self.load, (0, len(self.errors))), norm(matrix, axis=0)
        scale = sizes / (norm(load) or 1.0)
        limits = down * scale, up * scale
        return lsq_linear(matrix / sizes, load / (norm(load) or 1.0), limits, "bvls").x / scale

    @cached_property
    def full_step(self) -> np.ndarray:
        return self.step()

    @cached_property
    def far_step(self) -> np.ndarray:
        """The full step if a logarithm may change by any amount."""
        return self._damped(0.0, *self.misfit.unknowns.room(self.point.values, math.inf))

    @cached_property
    def gain(self) -> float:
        """How far the full step would move the residuals."""
        return float(norm(self.triangle @ self.full_step))

    @cached_property
    def _inverse(self) -> np.ndarray:
        """The response [n, ·] of the parameters to the data's rows and then to the ridge's."""
        matrix = np.concatenate([self.triangle, np.diag(3 * self.errors)])
        sizes = norm(matrix, axis=0)
        return np.linalg.pinv(matrix / sizes, 0.0) / sizes[:, None]

    @cached_property
    def guessed(self) -> np.ndarray:
        """The share of each parameter's variance that the ridge decides, not the data."""
        squares = self._inverse**2
        return squares[:, len(self.triangle) :].sum(1) / squares.sum(1)

    @cached_property
    def covariance(self) -> np.ndarray:
        """Of the steps, for residuals of unit variance."""
        return self._inverse @ self._inverse.T

    @cached_property
    def spreads(self) -> np.ndarray:
        return np.sqrt(self.covariance.diagonal())

    @cached_property
    def uneven_spreads(self) -> np.ndarray:
        """The standard errors of the steps if each residual shows its own measurement's noise."""
        influence = self._inverse[:, : len(self.triangle)] @ self.basis.T
        leverage = (self.jacobian * influence.T).sum(1)
        return np.sqrt(influence**2 @ (self.point.residuals**2 / (1 - leverage).clip(0.01)))

    @cached_property
    def freedom(self) -> int:
        """The measurements less the combinations of parameters that they determine."""
        rank = np.sum(self.triangle * self._inverse[:, : len(self.triangle)].T)
        return len(self.point.residuals) - round(rank)

    @cached_property
    def scatter(self) -> float:
        """The standard deviation of the residuals that the full step would leave."""
        left = norm(self.point.residuals + self.jacobian @ self.full_step)
        return float(left / math.sqrt(self.freedom)) if self.freedom > 0 else 0.0

    @property
    def noise(self) -> float:
        return max(self.scatter, 1.0) if self.misfit.readings.noise_given else self.scatter


class Descent:
    """Moves to a minimum. `finest` rises to the last tolerance met if a tighter one fails."""

    def __init__(self, misfit: Misfit, point: Point, tol: float) -> None:
        self.misfit, self.point, self.tol = misfit, point, tol
        self.finest = FINEST

    def run(self) -> Local:
        """The model about a point from which no step matters, given the noise and `tol`."""
        radius = 1.0
        for _ in range(MOST_STEPS):
            local = Local(self.misfit, self.point, self.misfit.linearise(self.point))
            if local.gain > max(0.3 * self.point.blur, 0.02 * local.noise):
                if radius := self._advance(local, radius):
                    continue
                stuck, radius = local.gain > max(3 * self.point.blur, 0.3 * local.noise), 1.0
                if stuck and not self.point.drift:
                    raise NotConverged(self._stuck())
                if stuck:
                    self.anchor()
                    continue
            if not self._tighten(local, self.point.values, True):
                if self.point.drift < 0.1 * DRIFT:
                    return local
                self.anchor()
        raise NotConverged(f"the parameters did not settle in {MOST_STEPS} steps")

    def anchor(self) -> None:
        """Adapt the partitions to the parameters as they now stand."""
        self.point = self.misfit.solve(self.point.values, self.point.solver.tol)

    def _advance(self, local: Local, radius: float) -> float:
        """Take a step that lowers the misfit. Returns the next radius, or 0 if there is no step."""
        point, misfit = self.point, self.misfit
        before, misfit.failure = norm(point.residuals), ""
        for _ in range(40):
            step = misfit.unknowns.feasible(point.values, local.step(radius))
            if norm(change := local.jacobian @ step) < max(0.1 * point.blur, 0.005 * local.noise):
                break
            hoped, length = before - norm(point.residuals + change), float(norm(step))
            # A small gain shows only on the same partitions, where the solver's error cancels.
            if point.drift + length < DRIFT or (length < 0.3 and hoped < 3 * point.blur):
                trial = misfit.nearby(point, step)
            else:
                trial = misfit.trial(misfit.unknowns.moved(point.values, step), point.solver.tol)
            ratio = (before - norm(trial.residuals)) / hoped if trial and hoped > 0 else -1.0
            radius = length / 4 if ratio < 0.25 else max(radius, 3 * length * (ratio > 0.7))
            if trial and ratio > 0.01:
                self.point = trial
                if ratio > 0.5 and length < 0.1:
                    self._tighten(local, trial.values, False)
                return radius
        return 0.0

    def _tighten(self, local: Local, values: np.ndarray, settled: bool) -> bool:
        """Solve more exactly at `values`, if the solver's error still matters and that works."""
        point, slopes = local.point, self.misfit.unknowns.slopes(values)
        now, blur = point.solver.tol, point.blur + 1e-300
        allowed = self.tol * np.maximum(abs(values) / slopes, 1e-2) / local.spreads
        enough = max(0.3 * local.noise, allowed[local.guessed < 0.5].min(initial=np.inf))
        reached = max(point.solution.error_estimate, 0.03 * now)
        tol = min(now if blur <= enough else 0.5 * reached * max(enough / blur, 1e-2), USUAL)
        # A sensitivity that the solver's error hides matters unless the noise would hide it too.
        hidden = local.guessed > 0.02
        if settled and now > DECISIVE and (local.noise * local.spreads[hidden] < 3).any():
            tol = min(tol, max(0.01 * reached, DECISIVE))
        if (tol := max(tol, self.finest)) >= now:
            return False
        if (trial := self.misfit.trial(values, tol)) is None:
            self.finest = math.sqrt(tol * now) if tol < 0.03 * now else now
            return self._tighten(local, values, settled)
        self.point = trial
        return True

    def _stuck(self) -> str:
        if self.misfit.failure:
            return (
                f"the misfit falls towards values that fail, {self.misfit.failure}. If a parameter "
                "has a limit there, state it in bounds"
            )
        return "no step lowers the misfit; make_problem may not be smooth in its parameters"
