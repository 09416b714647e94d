"""Levenberg-Marquardt with geodesic acceleration, on all the parameters of a network."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._kernels import Batch, Layers, gram, jacobian, residuals, squares
from .objective import Objective

ENTRIES = 1 << 20  # of the Jacobian held at once on a CPU; a GPU takes 64 times as many
PROBE = 0.1  # the fraction of a step over which its curvature is measured
BEND = 1.5  # the largest ratio of acceleration to velocity that is trusted
ATTEMPTS = 24  # rejected steps in a row that mean no step will do


class Marquardt:
    """Minimises an objective over a float64 copy of a network.

    The normal equations square the condition number, which float32 cannot afford.
    """

    def __init__(self, objective: Objective, layers: Layers, damping: float | None) -> None:
        self.objective, self.damping = objective, damping
        self._targets = [p for p in layers.parameters if p.requires_grad]
        self.theta = torch.cat([p.detach().flatten() for p in self._targets]).double()
        # The copy's trainable tensors are views of `_at`, so that one write moves them all.
        self._at = self.theta.clone()
        self._leaves = [part.detach().requires_grad_() for part in self._shaped(self._at)]
        leaves = dict(zip(map(id, self._targets), self._leaves, strict=True))

        def copy(tensor: Tensor) -> Tensor:
            return leaves[id(tensor)] if id(tensor) in leaves else tensor.detach().double()

        biases = [None if bias is None else copy(bias) for bias in layers.biases]
        self._layers = Layers([copy(w) for w in layers.weights], biases, layers.activations)
        self._begin()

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
        with torch.no_grad():
            for target, part in zip(self._targets, self._shaped(self.theta), strict=True):
                target.copy_(part)

    def _begin(self) -> None:
        """Evaluate the start. A fresh network may be outside the range in which nonlinear data
        are defined; its outputs are then drawn in towards zero."""
        self.value = math.inf
        last = [self._layers.weights[-1], self._layers.biases[-1]]
        for _ in range(10):
            if self._improves(self._at.clone()):
                return
            for tensor in last:
                if tensor is not None and tensor.requires_grad:
                    tensor.detach().mul_(0.5)
        self._batches = self.objective.batches(self._moved(self.theta))  # raises the cause
        self.value = self._sum(self._batches)

    def _shaped(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([p.numel() for p in self._targets])
        return [part.view(p.shape) for part, p in zip(parts, self._targets, strict=True)]

    def _moved(self, theta: Tensor) -> Layers:
        self._at.copy_(theta)
        return self._layers

    @torch.no_grad()
    def _sum(self, batches: list[Batch]) -> float:
        part = squares(self._layers, batches, self.objective.backend)
        return self.objective.ranks.add(part).item()

    def _normal_equations(self) -> tuple[Tensor, Tensor, list[Tensor]]:
        """JᵀJ (its lower triangle), Jᵀr, and r for each batch."""
        layers, backend, size = self._moved(self.theta), self.objective.backend, len(self.theta)
        sums = self.theta.new_zeros(size + 1, size)
        matrix, gradient, rows = sums[:-1], sums[-1], []
        height = max(512, ENTRIES * (64 if sums.is_cuda else 1) // size)
        for batch in self._batches:
            # Filled in place: small pieces kept between the blocks would fragment the heap.
            points, kept = max(1, height // batch.b.shape[1]), torch.empty_like(batch.b)
            for start in range(0, len(batch), points):
                r, block = jacobian(layers, batch[start : start + points], backend)
                gram(block, matrix, backend)
                gradient.addmv_(block.T, r)
                kept[start : start + points] = r.view(-1, kept.shape[1])
            rows.append(kept)
        self.objective.ranks.add(sums)
        return matrix, gradient, rows

    def _curvature(self, velocity: Tensor, rows: list[Tensor]) -> Tensor:
        """Jᵀ r'', with r'' the second derivative of the rows along `velocity`."""
        backend = self.objective.backend
        bends = [-2 * r for r in rows]
        for sign in (1, -1):
            layers = self._moved(self.theta + sign * PROBE * velocity)
            for bend, batch in zip(bends, self._batches, strict=True):
                bend += residuals(layers, batch, backend)
        # With targets moved so that the rows are r'', the gradient of Σ r² is 2 Jᵀ r'',
        # and J need not be kept.
        shifted = [
            Batch(batch.seeds, batch.a, batch.b + r - bend / PROBE**2)
            for batch, r, bend in zip(self._batches, rows, bends, strict=True)
        ]
        total = torch.zeros_like(velocity)
        if shifted:
            with torch.enable_grad():
                value = squares(self._moved(self.theta), shifted, backend)
            total = torch.cat([g.flatten() for g in torch.autograd.grad(value, self._leaves)]) / 2
        return self.objective.ranks.add(total)

    def _improves(self, theta: Tensor) -> bool:
        try:
            batches = self.objective.batches(self._moved(theta))
        except ValueError:  # the step left the range in which nonlinear data are defined
            self.objective.ranks.add(theta.new_tensor(math.inf))
            return False
        value = self._sum(batches)
        if not value < self.value:
            return False
        self.theta, self._batches, self.value = theta, batches, value
        return True


def _solve(factor: Tensor, right: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(factor, right[:, None], upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)[:, 0]
