"""A patch: the sines and singular modes of one cell."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .modes import Poles, Powers, Ridges


@dataclass(frozen=True, eq=False)
class Patch:
    """O outputs, linear in `size` weights: O·M for the M sines, then those of the modes."""

    centre: Tensor  # [d]
    frequencies: Tensor  # [M, d]
    phases: Tensor  # [M]
    outputs: int
    modes: tuple[Powers | Ridges | Poles, ...] = ()

    @property
    def size(self) -> int:
        return self.outputs * len(self.phases) + sum(map(len, self.modes))

    def __call__(self, x: Tensor, weights: Tensor) -> Tensor:
        """[N, O, k] for k sets of weights [size, k]."""
        own, *others = weights.split([self.outputs * len(self.phases), *map(len, self.modes)])
        sines = torch.addmm(self.phases, x - self.centre, self.frequencies.T).sin()
        result = (sines @ own.reshape(self.outputs, len(self.phases), -1)).transpose(0, 1)
        for modes, amplitudes in zip(self.modes, others, strict=True):
            result = result + modes(x) @ amplitudes
        return result
