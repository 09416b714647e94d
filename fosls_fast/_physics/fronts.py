"""Jumps and kinks in a rod's initial state, and how they spread.

A smooth network cannot follow their first instants, and between its points it would lose heat
there unseen.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._problems.conductivity import eigenpairs
from .._problems.data import At, evaluate
from .._problems.problems import Heat
from .residuals import capacity
from .survey import breaks

SCAN = 257  # points at which the initial state is searched


def penetration(diffusivity: float, t: Tensor, length: float) -> Tensor:
    """2√(αt), kept a rounding error above zero so that derivatives exist at t = 0."""
    return 2 * (diffusivity * t + 1e-15 * length**2).sqrt()


@dataclass(frozen=True)
class Front:
    """A point of a rod at which the initial value rises by `jump`, and its slope by `kink`."""

    x: float
    jump: float
    kink: float
    length: float
    conductivity: float
    diffusivity: float

    def layer(self, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The value and slope of the solution on a whole line that starts from these alone."""
        width = penetration(self.diffusivity, t, self.length)
        eta = (x - self.x) / width
        bell, step = torch.exp(-(eta**2)) / math.sqrt(math.pi), torch.erfc(-eta) / 2
        value = self.jump * step + self.kink * width * (eta * step + bell / 2)
        return value, self.jump * bell / width + self.kink * step


def fronts(problem: Heat) -> tuple[Front, ...]:
    """The jumps and kinks in the initial state of a rod."""
    (a,), (b,) = (bound.tolist() for bound in problem.domain.bounds)

    def profile(s: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(a + (b - a) * s)[:, None]
        return evaluate(problem.initial, "initial", At(x)).numpy()

    found, step, medium = [], 1e-5, problem.media[0]
    for s in breaks(profile, profile((np.arange(SCAN) + 0.5) / SCAN), SCAN) or ():
        # A parabola through three points on each side gives that side's value and slope.
        sides = [np.array([1.0, 2, 3]) * sign for sign in (-1, 1)]
        left, right = (np.polyfit(k, profile(s + step * k), 2) for k in sides)
        _, kink, jump = (right - left).tolist()
        x = torch.tensor([[a + (b - a) * s]], dtype=torch.float64)
        at = At(x, x.new_zeros(1), x.new_full((1,), (left[2] + right[2]) / 2))
        conductivity = eigenpairs(medium.conductivity, at).values.item()
        rates = conductivity, conductivity / capacity(medium, x).item()
        found.append(Front(x.item(), jump, kink / (step * (b - a)), b - a, *rates))
    return tuple(found)
