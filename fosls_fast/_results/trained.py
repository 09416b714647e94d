"""The field of one trained network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._kernels import Layers, Seeds, push
from .._lsq.derivatives import derive
from .._lsq.streams import compose
from .._physics.ansatz import Trial
from .._physics.classical import eigenframe_flux, gradient_flux
from .._physics.series import Series
from .._problems.conductivity import Conductivity, FieldAligned
from .._problems.data import At, call
from .._problems.geometry import Box, Domain
from .field import Field, Piece, evaluate


@dataclass(frozen=True, eq=False)
class TrainedField(Field):
    """A float64 copy of a network, with the trial function that gives its outputs meaning.

    Without a `conductivity` the fields are (u, σ). With one they are u alone, so that σ = Λ∇u,
    or (u, τ, φ) in its eigenframe.
    """

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor | None, ...]
    activations: tuple[str, ...]
    trial: Trial
    lo: tuple[float, ...]
    hi: tuple[float, ...]
    conductivity: Conductivity | None = None
    shift: float = 0.0  # added to u

    @staticmethod
    def of(
        layers: Layers, trial: Trial, domain: Domain, conductivity: Conductivity | None
    ) -> TrainedField:
        """A snapshot, which later training does not change."""

        def copy(tensor: Tensor) -> Tensor:
            return tensor.detach().to("cpu", torch.float64, copy=True)

        biases = tuple(None if bias is None else copy(bias) for bias in layers.biases)
        lo, hi = (tuple(bound.tolist()) for bound in domain.bounds)
        weights, law = tuple(map(copy, layers.weights)), _plain(conductivity, domain)
        return TrainedField(weights, biases, layers.activations, trial, lo, hi, law)

    @property
    def layers(self) -> Layers:
        return Layers(self.weights, self.biases, self.activations)

    def __call__(self, x: Tensor, t: Tensor | None) -> Tensor:
        return self._blocks(x, t, flux=True)

    def u(self, x: Tensor, t: Tensor | None) -> Tensor:
        return self._blocks(x, t, flux=False)

    def _blocks(self, x: Tensor, t: Tensor | None, flux: bool) -> Tensor:
        size = (1 << 22) // max(256, *map(len, self.weights))
        return evaluate(partial(self._block, flux), x, t, slice(None if flux else 1), size)

    @torch.no_grad()
    def _block(self, flux: bool, x: Tensor, t: Tensor | None) -> Tensor:
        law = self.conductivity if flux else None
        layers, trial = self.layers, self.trial
        points = x if t is None else torch.cat([x, t[:, None]], 1)
        if law is not None and layers.outputs == 1:
            jet = trial.lift(points, ())(compose(layers, derive(trial.feed, points), ()))
            fields = torch.cat([jet.value, gradient_flux(law, At(x, t), jet)], 1)
        else:
            fields = trial.values(points, push(layers, Seeds.values(trial.feed(points)))[:, 0])
            if law is not None:
                fields[:, 1:] = eigenframe_flux(law, At(x), fields)
        fields[:, 0] += self.shift
        return fields

    def pieces(self, t: float | None) -> Sequence[Piece]:
        """One piece: the network is smooth everywhere."""
        return [Piece(np.array(self.lo), np.array(self.hi), 0)]


def _plain(value: Any, domain: Domain) -> Any:
    """A conductivity with its functions replaced by series wherever those can stand for them."""
    if isinstance(value, FieldAligned):
        parts = ("direction", "parallel", "perpendicular")
        return replace(value, **{name: _plain(getattr(value, name), domain) for name in parts})
    if not callable(value) or not isinstance(domain, Box):
        return value

    def values(x: Tensor) -> Tensor:
        result = call(value, "conductivity", At(x))
        return result if result.shape[:1] == x.shape[:1] else result.expand(len(x), *result.shape)

    return Series.fit(values, *(bound.tolist() for bound in domain.bounds)) or value
