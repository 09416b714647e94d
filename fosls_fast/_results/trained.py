"""The field of one trained network."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._kernels import Jet, Layers, Seeds, first_tensor, jet_forward
from .._kernels.network import ACTIVATIONS
from .._lsq.derivatives import derive
from .._lsq.streams import compose
from .._physics.ansatz import Trial
from .._physics.classical import eigenframe_flux, gradient_flux
from .._physics.series import Series
from .._problems.conductivity import Conductivity, FieldAligned
from .._problems.data import At, call
from .._problems.geometry import Box, Domain, Layout
from .._problems.geometry.rules import groups
from .._problems.subdomains import Subdomains
from .field import Field, Piece, evaluate


@dataclass(frozen=True, eq=False)
class TrainedField(Field):
    """A `snapshot` of a network, with the trial function that gives its outputs meaning.

    Without a `conductivity` the fields are (u, σ). With one they are u alone, so that σ = Λ∇u,
    or (u, τ, φ) in its eigenframe.
    """

    network: nn.Module
    trial: Trial
    lo: tuple[float, ...]
    hi: tuple[float, ...]
    conductivity: Conductivity | None = None
    shift: float = 0.0  # added to u

    @staticmethod
    def of(
        net: nn.Module, columns: slice, trial: Trial, domain: Domain, law: Conductivity | None
    ) -> TrainedField:
        """The field of these columns of a snapshot's outputs."""
        if layers := Layers.of(net):
            *weights, weight = layers.weights
            *biases, bias = layers.biases
            biases.append(None if bias is None else bias[columns])
            net = sequential([*weights, weight[columns]], biases, layers.activations)
        else:
            net = _Columns(net, columns)
        lo, hi = (tuple(bound.tolist()) for bound in domain.bounds)
        return TrainedField(net, trial, lo, hi, _plain(law, domain))

    def __call__(self, x: Tensor, t: Tensor | None) -> Tensor:
        return self._blocks(x, t, flux=True)

    def u(self, x: Tensor, t: Tensor | None) -> Tensor:
        return self._blocks(x, t, flux=False)

    def _blocks(self, x: Tensor, t: Tensor | None, flux: bool) -> Tensor:
        size = (1 << 22) // max([256, *(len(p) for p in self.network.parameters() if p.ndim)])
        return evaluate(partial(self._block, flux), x, t, slice(None if flux else 1), size)

    @torch.no_grad()
    def _block(self, flux: bool, x: Tensor, t: Tensor | None) -> Tensor:
        law, trial = self.conductivity if flux else None, self.trial
        points = x if t is None else torch.cat([x, t[:, None]], 1)
        if law is not None and self._outputs(points[:1]).shape[1] == 1:
            jet = trial.lift(points, ())(self._jet(points))
            fields = torch.cat([jet.value, gradient_flux(law, At(x, t), jet)], 1)
        else:
            fields = trial.values(points, self._outputs(points))
            if law is not None:
                fields[:, 1:] = eigenframe_flux(law, At(x), fields)
        fields[:, 0] += self.shift
        return fields

    def _outputs(self, points: Tensor) -> Tensor:
        inputs = self.trial.feed(points)
        if layers := Layers.of(self.network):
            return jet_forward(layers, Seeds.values(inputs))[:, 0]
        return outputs(self.network, inputs)

    def _jet(self, points: Tensor) -> Jet:
        if layers := Layers.of(self.network):
            return compose(layers, derive(self.trial.feed, points), ())
        return derive(self._outputs, points)

    def pieces(self, t: float | None) -> Sequence[Piece]:
        """One piece: the network is smooth everywhere."""
        return [Piece(np.array(self.lo), np.array(self.hi), 0)]


@dataclass(frozen=True, eq=False)
class PiecewiseField(Field):
    """A trained field for each subdomain of a layout."""

    layout: Layout
    parts: tuple[TrainedField, ...]

    @cached_property
    def subdomains(self) -> Subdomains:
        return Subdomains(self.layout)

    def __call__(self, x: Tensor, t: Tensor | None) -> Tensor:
        return self._gather(TrainedField.__call__, x, t, 1 + x.shape[1])

    def u(self, x: Tensor, t: Tensor | None) -> Tensor:
        return self._gather(TrainedField.u, x, t, 1)

    def _gather(
        self, query: Callable[..., Tensor], x: Tensor, t: Tensor | None, width: int
    ) -> Tensor:
        result = x.new_empty(len(x), width)
        for k, index in groups(self.subdomains.locate(x.numpy()).clip(0)):
            result[index] = query(self.parts[k], x[index], None if t is None else t[index])
        return result

    def pieces(self, t: float | None) -> Sequence[Piece]:
        return [Piece(*self.layout.domain.bounds, region) for region in self.layout.present]


class _Columns(nn.Module):
    def __init__(self, net: nn.Module, columns: slice) -> None:
        super().__init__()
        self.net, self.columns = net, columns

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x).reshape(len(x), -1)[:, self.columns]


def outputs(net: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """A network's outputs [N, O] in float64 on the CPU, wherever it runs."""
    like = first_tensor(net)
    out = net(inputs if like is None else inputs.to(like))
    return (out[:, None] if out.ndim == 1 else out).to("cpu", torch.float64)


def snapshot(net: nn.Module) -> nn.Module:
    """A frozen copy. That of a plain multilayer perceptron is in float64 on the CPU; any other
    module stays as it is, since its code may hold constants."""
    if not isinstance(net, nn.Module):
        raise TypeError(f"net must be a module, so that it can be copied; got {type(net).__name__}")
    if layers := Layers.of(net):
        return sequential(layers.weights, layers.biases, layers.activations)
    # deepcopy refuses a tensor that has a graph, such as a weight that a hook has computed.
    held = [value for module in net.modules() for value in vars(module).values()]
    computed = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(net, computed).requires_grad_(False)


def sequential(
    weights: Sequence[Tensor], biases: Sequence[Tensor | None], activations: Sequence[str]
) -> nn.Sequential:
    """A frozen network of float64 copies on the CPU."""

    def frozen(tensor: Tensor) -> nn.Parameter:
        return nn.Parameter(tensor.detach().to("cpu", torch.float64, copy=True), False)

    modules: list[nn.Module] = []
    for weight, bias, activation in zip(weights, biases, [*activations, None], strict=True):
        linear = nn.Linear(1, 1, bias is not None, device="meta")  # draws no random numbers
        linear.weight = frozen(weight)
        if bias is not None:
            linear.bias = frozen(bias)
        modules += [linear, ACTIVATIONS[activation]()] if activation else [linear]
    return nn.Sequential(*modules)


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
