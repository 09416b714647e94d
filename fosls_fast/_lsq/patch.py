"""A patch: one hidden layer of sines with its output layer left to be solved for."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from .._kernels import Layers, Seeds, features, jet_forward


class Modes(Protocol):
    """Further basis functions, each of which gives all the outputs at once."""

    def __len__(self) -> int: ...

    def jets(self, x: Tensor, derivatives: bool) -> Tensor:
        """[N, S, O, len(self)] at x [N, d]: the values and, if asked, each ∂_i."""

    def combine(self, x: Tensor, amplitudes: Tensor, derivatives: bool) -> Tensor:
        """`jets` times amplitudes [len(self), k], which need not form `jets`."""


@dataclass(frozen=True, eq=False)
class Patch:
    """O outputs, linear in `size` weights: O·M for the M sines, then those of the modes."""

    centre: Tensor  # [d]
    frequencies: Tensor  # [M, d]
    phases: Tensor  # [M]
    outputs: int
    modes: tuple[Modes, ...] = ()

    @property
    def size(self) -> int:
        return self.outputs * len(self.phases) + sum(map(len, self.modes))

    def matrix(self, x: Tensor, a: Tensor) -> Tensor:
        """The Jacobian [N·R, size] of rows a [N, R, S, O] at x, on the device of `a`."""
        n, r, s, _ = a.shape
        layer = self.frequencies.to(a.device), self.phases.to(a.device)
        sines = features(*layer, "sin", self._seeds(x, s > 1).to(device=a.device))
        blocks = [torch.bmm(a.mT.reshape(n, -1, s), sines).reshape(n * r, -1)]
        for modes in self.modes:
            jets = modes.jets(x, s > 1).to(a.device)
            blocks.append(torch.bmm(a.flatten(2), jets.flatten(1, 2)).flatten(0, 1))
        return torch.cat(blocks, 1) if self.modes else blocks[0]

    def jets(self, x: Tensor, weights: Tensor, derivatives: bool) -> Tensor:
        """[N, S, O, k] for k sets of weights [size, k]."""
        sizes = [self.outputs * len(self.phases), *map(len, self.modes)]
        sines, *others = weights.split(sizes)
        last = sines.reshape(self.outputs, len(self.phases), -1).mT.flatten(0, 1)
        network = Layers((self.frequencies, last), (self.phases, None), ("sin",))
        result = jet_forward(network, self._seeds(x, derivatives)).unflatten(2, (self.outputs, -1))
        for modes, amplitudes in zip(self.modes, others, strict=True):
            result = result + modes.combine(x, amplitudes, derivatives)
        return result

    def _seeds(self, x: Tensor, derivatives: bool) -> Seeds:
        return (Seeds.axes if derivatives else Seeds.values)(x - self.centre)


class Table:
    """A patch's features at fixed points, for jets at many weights, one set at a time."""

    def __init__(self, patch: Patch, x: Tensor) -> None:
        seeds = Seeds.axes(x - patch.centre)
        self.sines = features(patch.frequencies, patch.phases, "sin", seeds)  # [N, S, M]
        self.modes = [modes.jets(x, True).contiguous() for modes in patch.modes]
        self.sizes = [patch.outputs * len(patch.phases), *map(len, patch.modes)]

    def __call__(self, weights: Tensor) -> Tensor:
        """[N, 1 + d, O] for weights [size]."""
        sines, *others = weights.split(self.sizes)
        jets = self.sines @ sines.view(-1, self.sines.shape[2]).T
        for modes, amplitudes in zip(self.modes, others, strict=True):
            jets += modes @ amplitudes
        return jets


class Tie:
    """Holds a patch's later outputs to `matrix` times the gradient of its first.

    The sines of `sine_layer` span their own derivatives, so this is exact, and leaves as unknowns
    only the weights of the first output and of the modes.
    """

    def __init__(self, patch: Patch, matrix: Tensor) -> None:
        count, d = patch.frequencies.shape
        pairs = torch.arange(1, 1 + (count - 1 - d) // 2)
        self.partners = torch.cat([pairs[:1] * 0, pairs + len(pairs), pairs, pairs.new_zeros(d)])
        self.gains = matrix @ patch.frequencies.T * torch.where(patch.phases > 0, -1, 1)  # [d, M]

    def columns(self, matrix: Tensor) -> Tensor:
        """A Jacobian in all the patch's weights, as one in the unknowns."""
        d, count = self.gains.shape
        first, later, modes = matrix.tensor_split([count, count * (1 + d)], 1)
        later = later.unflatten(1, (d, count))[:, :, self.partners.to(matrix.device)]
        return torch.cat([first + (later * self.gains.to(matrix.device)).sum(1), modes], 1)

    def weights(self, unknowns: Tensor) -> Tensor:
        """All the patch's weights [size, k]."""
        first, modes = unknowns.tensor_split([len(self.partners)])
        later = self.gains[:, :, None] * first
        later = torch.zeros_like(later).index_add_(1, self.partners, later)
        return torch.cat([first, later.flatten(0, 1), modes])


@functools.lru_cache(maxsize=256)
def sine_layer(
    dimension: int, degree: int, seed: int, slowest: float = 0.14
) -> tuple[Tensor, Tensor]:
    """Frequencies and phases that resolve on [-1, 1]^d about what polynomials of `degree` do.

    The frequencies lie on shells at Chebyshev radii, each turned at random and holding as many
    directions as polynomials have harmonics there, so that no draw is unlucky. Each comes as a
    sine and a cosine, so that derivatives stay in the span. The first unit is the constant, and the
    last d are so slow that they are the coordinates themselves. The highest frequency is at least
    `slowest` times the degree.
    """
    rng, shells = np.random.default_rng([seed, degree]), []
    for order in range(degree, 0, -2):
        count = math.comb(order + dimension - 1, order)
        steps = (np.arange(count) + 0.5) / count
        if dimension == 1:
            directions = np.ones((1, 1))
        elif dimension == 2:
            directions = np.stack([np.cos(np.pi * steps), np.sin(np.pi * steps)], 1)
        else:  # a golden spiral on the upper hemisphere
            angle, ring = np.pi * (3 - 5**0.5) * np.arange(count), np.sqrt(1 - steps**2)
            directions = np.stack([ring * np.cos(angle), ring * np.sin(angle), steps], 1)
        turn = np.linalg.qr(rng.normal(size=(dimension, dimension))).Q
        radius = math.sin(math.pi / 2 * (order + rng.uniform(0.3, 0.7)) / (degree + 1))
        shells.append(radius * directions @ turn)
    # On a small cell u is nearly a polynomial, which slow sines hold best. Slower than this, they
    # are so nearly dependent that rounding takes their highest degrees.
    bandwidth = min(max((0.014 if dimension < 3 else 0.02) * degree, slowest), 0.28)
    half = bandwidth * degree * np.concatenate(shells)
    frequencies = np.concatenate([np.zeros((1, dimension)), half, half, 1e-8 * np.eye(dimension)])
    phases = np.where(np.arange(len(frequencies)) <= len(half), np.pi / 2, 0.0)
    return torch.from_numpy(frequencies), torch.from_numpy(phases)
