"""The coordinates in which a fit moves its parameters."""

from __future__ import annotations

import numpy as np

from .._physics.scales import Scales
from .._solver.family import Family

LONGEST = 3.0  # step in a logarithm


class Unknowns:
    """A step of 1 multiplies a `positive` parameter by e, and adds its size to any other.

    A parameter is positive if its bounds or the problem forbid it to go below zero. If it may
    reach zero, as a Robin coefficient may, its logarithm is taken after a small `shift`.
    """

    def __init__(self, family: Family, start: np.ndarray, bounds: np.ndarray) -> None:
        self.family, (self.low, self.high) = family, bounds.T.copy()
        self.unit = np.where(start == 0, 1.0, abs(start))
        self.shift = np.zeros(len(start))
        for j in np.flatnonzero((start >= 0) & (self.low <= 0)):
            if self.low[j] == 0 or not self.valid(replaced(start, j, -1e-9 * self.unit[j])):
                self.low[j] = 0.0
                self.shift[j] = 1e-3 * start[j] * self.valid(replaced(start, j, 0.0))
        self.positive = (start > 0) & (self.low >= 0)

    def valid(self, values: np.ndarray) -> bool:
        """Whether there is a problem at these values, as far as a glance at its data shows."""
        try:
            with np.errstate(all="ignore"):
                Scales.of(self.family.problem(values), 16)
        except Exception:  # whatever the user's function raises for values it cannot take
            return False
        return True

    def slopes(self, values: np.ndarray) -> np.ndarray:
        """The change of each parameter for a small step."""
        return np.where(self.positive, values + self.shift, np.maximum(abs(values), self.unit))

    def room(self, values: np.ndarray, longest: float = LONGEST) -> tuple[np.ndarray, np.ndarray]:
        """The steps that reach the lower and the upper bounds, or `longest` in a logarithm."""
        down, up = ((bound - values) / self.slopes(values) for bound in (self.low, self.high))
        with np.errstate(all="ignore"):
            return (
                np.where(self.positive, np.log1p(down).clip(-longest), down),
                np.where(self.positive, np.log1p(up).clip(max=longest), up),
            )

    def moved(self, values: np.ndarray, step: np.ndarray) -> np.ndarray:
        change = np.where(self.positive, np.expm1(step * self.positive), step)
        slopes = self.slopes(values)
        result = values + slopes * change
        for bound in (self.low, self.high):  # land on a bound, not a rounding short of it
            result = np.where((abs(result - bound) < 1e-14 * slopes) & (step != 0), bound, result)
        return result.clip(self.low, self.high)

    def feasible(self, values: np.ndarray, step: np.ndarray) -> np.ndarray:
        """The step, shortened only in those parameters that it would take out of the family.

        So the others go on while one lies against a limit that the bounds do not state.
        """
        step = step.copy()
        for j in range(len(step)) if not self.valid(self.moved(values, step)) else ():
            for _ in range(12):
                if self.valid(self.moved(values, replaced(0 * step, j, step[j]))):
                    break
                step[j] /= 4
        return step


def replaced(values: np.ndarray, j: int | np.integer, value: float) -> np.ndarray:
    """A copy with entry j changed."""
    return np.where(np.arange(len(values)) == j, value, values)
