"""A patch: one hidden layer of sines with its output layer left to be solved for."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from .._kernels import Layers, Seeds, features, push


class Modes(Protocol):
    """Further basis functions, each of which gives all the outputs at once."""

    def __len__(self) -> int: ...

    def jets(self, x: Tensor, derivatives: bool) -> Tensor:
        """[N, S, O, len(self)] at x [N, d]: the values and, if asked, each ∂_i."""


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
        result = push(network, self._seeds(x, derivatives)).unflatten(2, (self.outputs, -1))
        for modes, amplitudes in zip(self.modes, others, strict=True):
            result = result + modes.jets(x, derivatives) @ amplitudes
        return result

    def _seeds(self, x: Tensor, derivatives: bool) -> Seeds:
        return (Seeds.axes if derivatives else Seeds.values)(x - self.centre)


@functools.lru_cache(maxsize=256)
def sine_layer(dimension: int, degree: int, seed: int) -> tuple[Tensor, Tensor]:
    """Frequencies and phases that resolve on [-1, 1]^d about what polynomials of `degree` do.

    The frequencies fill half a ball evenly, turned at random. Each comes as a sine and a cosine,
    so that derivatives stay in the span; the first unit is the constant.
    """
    rng = np.random.default_rng([seed, degree])
    pairs = math.comb(degree + dimension, dimension) // 2
    index = np.arange(pairs)
    radius = ((index + rng.uniform(0.4, 0.9)) / pairs) ** (1 / dimension)
    if dimension == 1:
        directions = np.ones((pairs, 1))
    elif dimension == 2:
        angle = np.pi * (index * 0.6180339887498949 + rng.random())
        directions = np.stack([np.cos(angle), np.sin(angle)], 1)
    else:  # the plastic number does for two angles what the golden ratio does for one
        height, turn = (index[:, None] * [0.7548776662466927, 0.5698402909980532]).T
        height, angle = (height + rng.random()) % 1, 2 * np.pi * (turn + rng.random())
        ring = np.sqrt(1 - height**2)
        directions = np.stack([ring * np.cos(angle), ring * np.sin(angle), height], 1)
    half = BANDWIDTH * degree * radius[:, None] * directions
    frequencies = np.concatenate([np.zeros((1, dimension)), half, half])
    phases = np.concatenate([np.full(1 + pairs, np.pi / 2), np.zeros(pairs)])
    return torch.from_numpy(frequencies), torch.from_numpy(phases)


BANDWIDTH = 0.42
