"""Levenberg-Marquardt with geodesic acceleration, on all the parameters of a network."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from .._kernels import gram
from .objective import Objective

ENTRIES = 1 << 20  # of the Jacobian held at once on a CPU; a GPU takes 64 times as many
PROBE = 0.1  # the fraction of a step over which its curvature is measured
BEND = 1.5  # the largest ratio of acceleration to velocity that is trusted
ATTEMPTS = 24  # rejected steps in a row that mean no step will do


class Marquardt:
    """Minimises an objective in float64, to which the network is raised until `store`.

    The normal equations square the condition number, which float32 cannot afford.
    """

    def __init__(
        self, objective: Objective, net: nn.Module, parameters: list[Tensor], damping: float | None
    ) -> None:
        self.objective, self.damping, self._net, self._targets = objective, damping, net, parameters
        self._terms = range(len(objective.terms))
        self.theta = torch.cat([p.detach().flatten() for p in parameters]).double()
        tensors = {id(t): t for t in (*net.parameters(), *net.buffers(), *parameters)}
        self._originals = [(t, t.data) for t in tensors.values() if t.is_floating_point()]
        for tensor, data in self._originals:
            tensor.data = data.double()
        # The trainable tensors are views of `_at`, so that one write moves them all.
        self._at = self.theta.clone()
        for target, part in zip(parameters, self._shaped(self._at), strict=True):
            target.data = part

    def step(self) -> bool:
        """Take one step that lowers `value`; False if there is none."""
        matrix, gradient, rows = self._normal_equations()
        diagonal = matrix.diagonal().clone()
        largest = diagonal.max().item()
        if not 0 < largest < math.inf:
            return False
        damping = 1e-2 * largest if self.damping is None else self.damping
        for attempt in range(ATTEMPTS):
            damping = max(damping, 1e-17 * largest)
            matrix.diagonal().copy_(diagonal + damping)
            factor, failed = torch.linalg.cholesky_ex(matrix)
            if not failed:
                velocity = -_solve(factor, gradient)
                acceleration = -_solve(factor, self._curvature(velocity, rows))
                trusted = acceleration.norm() <= BEND * velocity.norm()
                if self._improves(self.theta + velocity + trusted * acceleration / 2):
                    self.damping = damping / (1.5 if attempt else 3)
                    return True
            damping *= 2 + attempt
        return False

    def store(self) -> None:
        """Write the best parameters into the network."""
        for tensor, data in self._originals:
            tensor.data = data
        with torch.no_grad():
            for target, part in zip(self._targets, self._shaped(self.theta), strict=True):
                target.copy_(part)

    def begin(self) -> None:
        """Evaluate the start. A fresh network may be outside the range in which nonlinear data
        are defined; its outputs are then drawn in towards zero."""
        self.value = math.inf
        trained = set(map(id, self._targets))
        last = [p for p in list(self._net.parameters())[-2:] if id(p) in trained]
        for _ in range(10):
            if self._improves(self._at.clone()):
                return
            for tensor in last:
                tensor.detach().mul_(0.5)
        self.value = self._value(self.theta)  # raises the cause

    def _shaped(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([p.numel() for p in self._targets])
        return [part.view(p.shape) for part, p in zip(parts, self._targets, strict=True)]

    @torch.no_grad()
    def _value(self, theta: Tensor) -> float:
        self._at.copy_(theta)
        return self.objective.value(self._net).item()

    def _normal_equations(self) -> tuple[Tensor, Tensor, list[Tensor]]:
        """JᵀJ (its lower triangle), Jᵀr, and r for each term."""
        objective, size, rows = self.objective, len(self.theta), self._rows(self.theta)
        sums = self.theta.new_zeros(size + 1, size)
        matrix, gradient = sums[:-1], sums[-1]
        height = max(512, ENTRIES * (64 if sums.is_cuda else 1) // size)
        for k, (count, each) in enumerate(r.shape for r in rows):
            points = max(1, height // each)
            for start in range(0, count, points):
                some = slice(start, start + points)
                r, block = objective.jacobian(self._net, k, self._targets, some)
                gram(block, matrix, objective.backend)
                gradient.addmv_(block.T, r)
        objective.ranks.add(sums)
        return matrix, gradient, rows

    @torch.no_grad()
    def _rows(self, theta: Tensor) -> list[Tensor]:
        self._at.copy_(theta)
        return [self.objective.rows(self._net, k) for k in self._terms]

    def _curvature(self, velocity: Tensor, rows: list[Tensor]) -> Tensor:
        """Jᵀ r'', with r'' the second derivative of the rows along `velocity`."""
        try:
            above, below = (self._rows(self.theta + s * PROBE * velocity) for s in (1, -1))
        except ValueError:  # a probe left the range in which nonlinear data are defined
            above = below = rows
        self._at.copy_(self.theta)
        total = torch.zeros_like(velocity)
        for k in self._terms:
            bend = (above[k] - 2 * rows[k] + below[k]) / PROBE**2
            total += self.objective.pullback(self._net, k, self._targets, bend)
        return self.objective.ranks.add(total)

    def _improves(self, theta: Tensor) -> bool:
        try:
            value = self._value(theta)
        except ValueError:  # the step left the range in which nonlinear data are defined
            self.objective.ranks.add(theta.new_full((1,), math.inf))
            return False
        if not value < self.value:
            return False
        self.theta, self.value = theta, value
        return True


def _solve(factor: Tensor, right: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(factor, right[:, None], upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)[:, 0]
