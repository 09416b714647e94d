"""What the data say of each parameter at a minimum, and whether a better one lies further off."""

from __future__ import annotations

import math

import numpy as np
from numpy.linalg import norm

from .descent import COARSEST, Local
from .misfit import Point
from .unknowns import replaced

DECADES = np.log(10) * np.array([1, 2, 4, 6, 8, 10, 12, 14])  # steps of the search far off


class Appraisal:
    """Standard errors [n], infinite for the `undetermined`, and `notes` on what to beware of."""

    def __init__(self, local: Local) -> None:
        self.local, self.misfit, self.point = local, local.misfit, local.point
        self.names, self.unknowns = np.array(self.misfit.family.names), self.misfit.unknowns
        values, given = self.point.values, self.misfit.readings.noise_given
        self.noise = math.hypot(local.scatter if self.poor or not given else 1, self.point.blur / 3)
        spreads = self.noise * local.spreads / np.sqrt((1 - local.guessed).clip(0.5))
        if not given:  # noise often grows with u, and so is largest at the most telling points
            spreads = np.maximum(spreads, local.uneven_spreads)
        self.errors = spreads * self.unknowns.slopes(values)
        self.hidden = local.guessed > 0.5
        loose = (spreads > 1) & self.unknowns.positive & (self.unknowns.shift == 0)
        loose |= self.errors > self.unknowns.high - self.unknowns.low
        for j in np.flatnonzero(~self.hidden & ~loose & (spreads > 0.25)):
            loose[j] = self._levels_off(j)
        self.undetermined = self.hidden | loose
        self.unknown_noise = not given and local.freedom <= 0
        self.errors[self.undetermined | self.unknown_noise] = math.inf

    @property
    def poor(self) -> bool:
        """Whether the misfit is more than the stated noise could make it, by any fair chance."""
        local = self.local
        chance = 1 + 5 / math.sqrt(2 * max(local.freedom, 1))
        return self.misfit.readings.noise_given and local.scatter > max(chance, 1.5)

    @property
    def unexplained(self) -> float:
        """The misfit, relative to that of the best constant."""
        y, w = self.misfit.readings.values, self.misfit.readings.weights
        spread = norm((y - np.average(y, weights=w**2)) * w) + 30 * self.point.blur
        return float(norm(self.point.residuals) / (spread + 1e-300))

    def _levels_off(self, j: np.integer) -> bool:
        """Whether u stops responding well within the distance at which its slope would show."""
        values, unknowns = self.point.values, self.unknowns
        reach = 2 * self.noise / norm(self.local.jacobian[:, j]) * unknowns.slopes(values)[j]
        for value in (values[j] - reach, values[j] + reach):
            if unknowns.low[j] <= value <= unknowns.high[j]:
                other = self.misfit.trial(replaced(values, j, value), self.point.solver.tol)
                if other and norm(other.residuals - self.point.residuals) < self.noise:
                    return True
        return False

    @property
    def unfinished(self) -> bool:
        """Whether the linear model still promises a clear gain, further off than a step goes."""
        gain = norm(self.local.triangle @ self.local.far_step)
        return bool(gain > max(3 * self.point.blur, 0.3 * self.local.noise))

    def better(self) -> Point | None:
        """A clearly better point, if one is found far off."""
        return (self._leap() if self.unfinished else None) or self._scan()

    def _leap(self) -> Point | None:
        """Cross the plateau on which a positive parameter is far too small or far too large.

        There u is linear in p or in 1/p, not in log p, so a step s means a factor of 1 + |s|.
        """
        point, step = self.point, self.local.far_step
        for part in step * 0.25 ** np.arange(6)[:, None]:
            leap = np.where(self.unknowns.positive, np.sign(part) * np.log1p(abs(part)), part)
            other = self.misfit.trial(self.unknowns.moved(point.values, leap), point.solver.tol)
            if other and norm(other.residuals) + other.blur + point.blur < norm(point.residuals):
                return other
        return None

    def _scan(self) -> Point | None:
        """Search along each parameter that is in doubt.

        A start on a plateau, or on a ridge of symmetry, has no slope to follow.
        """
        given, unknowns = self.misfit.readings.noise_given, self.unknowns
        suspect = self.poor or (not given and self.unexplained > 0.1)
        start, here = self.point.values, float(norm(self.point.residuals))
        best, goal = None, math.sqrt(max(here**2 - 0.1 * self.noise**2, 0)) - self.point.blur
        for j in np.flatnonzero(self.undetermined | suspect) if goal > 3 * self.point.blur else ():
            for sign in (-1, 1):
                for far in DECADES if unknowns.positive[j] else (0.3, 0.8, 1.5, 3):
                    values = unknowns.moved(start, replaced(0 * start, j, sign * far))
                    if not (other := self._profile(values, j, goal)):
                        break
                    if (misfit := float(norm(other.residuals))) + other.blur < goal:
                        best, goal = other, misfit
                    if values[j] in (unknowns.low[j], unknowns.high[j]) or (
                        unknowns.positive[j] and misfit > 1.1 * here + other.blur
                    ):
                        break
        return best

    def _profile(self, values: np.ndarray, j: np.integer, goal: float) -> Point | None:
        """The point at `values`, with parameters other than j adjusted if that may reach `goal`.

        They have made up for the wrong value of j, so that a change of j alone seldom gains.
        """
        if not (point := self.misfit.trial(values, COARSEST, 0.02)):
            return None
        jacobian = self.local.jacobian * (~self.hidden & (np.arange(len(values)) != j))
        step = np.linalg.lstsq(jacobian, -point.residuals)[0].clip(*self.unknowns.room(values))
        if step.any() and norm(point.residuals + jacobian @ step) + point.blur < goal:
            other = self.misfit.trial(self.unknowns.moved(values, step), COARSEST, 0.02)
            if other and norm(other.residuals) < norm(point.residuals):
                return other
        return point

    def notes(self) -> list[str]:
        local, values, notes = self.local, self.point.values, []
        alone = norm(local.jacobian, axis=0) < 3 * local.errors
        if names := _listed(self.names[self.hidden & alone]):
            notes.append(f"the data cannot determine {names}: u at these points does not respond")
        if names := _listed(self.names[self.hidden & ~alone]):
            notes.append(
                f"the data cannot determine {names} separately, only in combination; fix one of "
                "them, or add measurements of another kind"
            )
        if names := _listed(self.names[self.undetermined & ~self.hidden]):
            notes.append(f"the data cannot determine {names}: the effect is lost in the noise")
        for side, bound in ("lower", self.unknowns.low), ("upper", self.unknowns.high):
            notes += [
                f"{self.names[j]} ended on its {side} bound {bound[j]:g}, so the data would "
                "rather have it beyond"
                for j in np.flatnonzero((values == bound) & ~self.undetermined)
            ]
        if self.unfinished:
            notes.append(
                "the misfit still slopes towards values far from these, but no step that way "
                "lowered it; another start may fit better"
            )
        if self.unknown_noise:
            notes.append("no measurement is left over to estimate the noise from; give noise")
        elif self.poor:
            notes.append(
                f"the misfit is {local.scatter:.3g} times the stated noise, which widens the "
                "standard errors. The model or the noise is wrong, or another start fits better"
            )
        elif not notes and not self.misfit.readings.noise_given and self.unexplained > 0.7:
            notes.append(
                "the model fits the values little better than a constant does. It may be wrong, or "
                "another start may fit better"
            )
        return notes


def _listed(names: np.ndarray) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
