"""Levenberg-Marquardt with geodesic acceleration (Transtrum and Sethna 2012)."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from ..._kernels import Layers, gram
from .base import GaussNewton, solve

PROBE = 0.1  # the fraction of a step over which its curvature is measured
BEND = 1.5  # the largest ratio of acceleration to velocity that is trusted
ATTEMPTS = 24  # rejected steps in a row that mean no step will do


class Marquardt(GaussNewton):
    """Solves the normal equations of all rows and all parameters, in float64.

    The network is raised to float64 between `resume` and `pause`.
    """

    _originals: tuple[tuple[Tensor, Tensor], ...] = ()

    @staticmethod
    def takes(net: nn.Module, parameters: list[Tensor]) -> bool:
        """Whether float64 is safe. A module's code may hold constants that would stay behind."""
        layers = Layers.of(net)
        plain = {id(tensor) for tensor in layers.tensors} if layers else set()
        return all(
            p.dtype == torch.float64 or id(p) in plain or (plain and p.numel() == 1)
            for p in parameters
        )

    def resume(self) -> None:
        layers = Layers.of(self.net)
        tensors = {id(t): t for t in (*(layers.tensors if layers else ()), *self.parameters)}
        self._originals = tuple((t, t.data) for t in tensors.values() if t.dtype != torch.float64)
        for tensor, data in self._originals:
            tensor.data = data.double()
        super().resume()

    def pause(self) -> None:
        super().pause()
        for tensor, data in self._originals:
            tensor.data = data.copy_(tensor.data)
        self._originals = ()

    def step(self) -> bool:
        matrix, gradient = self._normal_equations()
        diagonal = matrix.diagonal().clone()
        largest = diagonal.max().item()
        if not 0 < largest < math.inf:
            return False
        damping = 1e-2 * largest if self.damping is None else self.damping
        for attempt in range(ATTEMPTS):
            self.check_time()
            damping = max(damping, 1e-17 * largest)
            if (factor := self.factorise(matrix, diagonal + damping / self.units**2)) is not None:
                velocity = -solve(factor, gradient)
                acceleration = -solve(factor, self._curvature(velocity))
                trusted = (acceleration / self.units).norm() <= BEND * (
                    velocity / self.units
                ).norm()
                if self.improves(self.theta + velocity + (acceleration / 2 if trusted else 0)):
                    self.damping = damping / (1.5 if attempt else 3)
                    return True
            damping *= 2 + attempt
        return False

    def _normal_equations(self) -> tuple[Tensor, Tensor]:
        """JᵀJ (its lower triangle) and Jᵀr."""
        objective, size = self.loss.objective, len(self.theta)
        sums = self.theta.new_zeros(size + 1, size)
        matrix, gradient = sums[:-1], sums[-1]
        for k, (count, each) in enumerate(r.shape for r in self.rows):
            points = self.block(512, each)
            for start in range(0, count, points):
                if not self.expired():
                    some = slice(start, start + points)
                    r, block = objective.jacobian(self.net, k, self.parameters, some)
                    gram(block, matrix, objective.backend)
                    gradient.addmv_(block.T, r)
        self.check_time()
        self.ranks.add(sums)
        return matrix, gradient

    def _curvature(self, velocity: Tensor) -> Tensor:
        """Jᵀ r'', with r'' the second derivative of the rows along `velocity`."""
        above, below = (self.rows_at(self.theta + s * PROBE * velocity) for s in (1, -1))
        self.move(self.theta)
        total = torch.zeros_like(velocity)
        for k, (a, r, b) in enumerate(zip(above or (), self.rows, below or (), strict=False)):
            bend = (a - 2 * r + b) / PROBE**2
            total += self.loss.objective.pullback(self.net, k, self.parameters, bend)
        return self.ranks.add(total)
