"""Multilayer perceptrons, and the validated view of one that the kernels take."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook


class Sine(nn.Module):
    """The activation sin(z)."""

    def forward(self, z: Tensor) -> Tensor:
        return torch.sin(z)


# In the order of `Activation` in csrc/activations.h.
ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "sin": Sine,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "softplus": nn.Softplus,
    "relu": nn.ReLU,
}
_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}
_NAMES = {kind: name for name, kind in ACTIVATIONS.items()}
_LINEAR = {"weight", "bias"}  # a parametrised or pruned layer holds other names
_SETTINGS: dict[str, dict[str, object]] = {
    "gelu": {"approximate": "none"},
    "softplus": {"beta": 1, "threshold": 20},
}


def activation_code(activation: str) -> int:
    if not isinstance(activation, str) or activation not in _CODES:
        raise ValueError(f"activation must be one of {', '.join(_CODES)}; got {activation!r}")
    return _CODES[activation]


class MLP(nn.Sequential):
    """Linear layers of the given `widths`, inputs first, with `activation` between them.

    Weights are drawn by Glorot's rule, which keeps input derivatives of order one at any depth.
    """

    def __init__(self, widths: Sequence[int], activation: str = "tanh") -> None:
        try:
            sizes = [operator.index(width) for width in widths]
        except TypeError:
            raise TypeError(
                f"widths must be a list of integers such as [2, 32, 32, 1]; got {widths!r}"
            ) from None
        if len(sizes) < 2 or min(sizes) < 1:
            raise ValueError(
                f"widths must hold at least two positive sizes, inputs first; got {sizes}"
            )
        activation_code(activation)
        modules: list[nn.Module] = []
        for inputs, outputs in pairwise(sizes):
            linear = nn.Linear(inputs, outputs)
            nn.init.xavier_normal_(linear.weight)
            modules += [linear, ACTIVATIONS[activation]()]
        super().__init__(*modules[:-1])

    def __getitem__(self, index: slice | int) -> nn.Module:  # type: ignore[override]
        # Sequential would hand a slice's modules to this class's constructor.
        if isinstance(index, slice):
            return nn.Sequential(*list(self)[index])
        return super().__getitem__(index)


def perceptron(h: Tensor, activations: Sequence[str], *tensors: Any) -> Tensor:
    """The output of the layers whose `tensors` are each weight followed by its bias or None."""
    weights, biases = tensors[::2], tensors[1::2]
    for weight, bias, name in zip(weights, biases, activations, strict=False):
        h = ACTIVATIONS[name]()(nn.functional.linear(h, weight, bias))
    return nn.functional.linear(h, weights[-1], biases[-1])


def _runs(module: nn.Module, forward: object) -> bool:
    """Whether calling `module` runs `forward` and nothing else."""
    kind = type(module)
    return (
        kind.forward is forward
        and kind.__call__ is nn.Module.__call__
        and kind._call_impl is nn.Module._call_impl
        and "forward" not in module.__dict__
        and not module._forward_hooks
        and not module._forward_pre_hooks
        and not module._backward_hooks
        and not module._backward_pre_hooks
    )


def _flatten(module: nn.Module, leaves: list[nn.Module]) -> list[nn.Module]:
    """The modules that calling `module` runs, in order."""
    if _runs(module, nn.Sequential.forward):
        for child in module:  # type: ignore[attr-defined]
            _flatten(child, leaves)
    elif not _runs(module, nn.Identity.forward):
        leaves.append(module)
    return leaves


def _name(module: nn.Module) -> str | None:
    """The activation that `module` is, if the kernels have it."""
    name = _NAMES.get(type(module))
    if name is None or not _runs(module, type(module).forward):
        return None
    if name in _SETTINGS and any(getattr(module, k) != v for k, v in _SETTINGS[name].items()):
        return None
    return name


class Layers:
    """Weights [out, in], biases [out] or None, and one activation name for each hidden layer."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        activations: Sequence[str],
    ) -> None:
        if not len(weights) == len(biases) == len(activations) + 1:
            raise ValueError(
                "a network needs a bias (or None) for each weight and one activation fewer; got "
                f"{len(weights)} weights, {len(biases)} biases and {len(activations)} activations"
            )
        self.weights = tuple(weights)
        self.biases = tuple(biases)
        self.activations = tuple(activations)
        self.codes = [activation_code(name) for name in activations]
        self.dtype = weights[0].dtype
        self.device = weights[0].device
        self.inputs = width = weights[0].shape[-1]
        # Each weight followed by its bias, a tied one as often as it is used.
        self.tensors: list[Tensor] = []
        for weight, bias in zip(weights, biases, strict=True):
            shape = weight.shape
            if len(shape) != 2 or shape[1] != width or 0 in shape:
                raise ValueError(
                    f"net has a weight of shape {list(shape)} after {width} units; "
                    f"it must be [outputs, {width}], and not empty"
                )
            width = shape[0]
            self.tensors.append(weight)
            if bias is not None:
                if bias.shape != (width,):
                    raise ValueError(
                        f"net has a bias of shape {list(bias.shape)}; it must be [{width}]"
                    )
                self.tensors.append(bias)
        self.outputs = width
        for tensor in self.tensors:
            if tensor.dtype != self.dtype or tensor.device != self.device:
                raise ValueError(
                    f"net mixes {self.dtype} on {self.device} with {tensor.dtype} on "
                    f"{tensor.device}; move all of it with net.to(...)"
                )
        if not self.dtype.is_floating_point:
            raise TypeError(f"net must have real floating-point parameters; got {self.dtype}")

    def __call__(self, x: Tensor) -> Tensor:
        return perceptron(x, self.activations, *self.paired)

    @property
    def paired(self) -> list[Tensor | None]:
        return [tensor for pair in zip(self.weights, self.biases, strict=True) for tensor in pair]

    @staticmethod
    def of(net: object) -> Layers | None:
        """The view of a Sequential that alternates Linear layers and activations, or None."""
        if type(net) is Layers:
            return net
        if not isinstance(net, nn.Sequential) or _has_any_global_hook():
            return None
        modules = _flatten(net, [])
        activations = [_name(module) for module in modules[1::2]]
        if len(modules) % 2 == 0 or None in activations:
            return None
        weights, biases = [], []
        for module in modules[::2]:
            parameters = module._parameters
            if not _runs(module, nn.Linear.forward) or parameters.keys() != _LINEAR:
                return None
            weights.append(parameters["weight"])
            biases.append(parameters["bias"])
        return Layers(weights, biases, activations)  # type: ignore[arg-type]

    @staticmethod
    def from_ops(tensors: Sequence[Tensor], codes: Sequence[int]) -> Layers:
        """The layers that have these `tensors` and `codes`."""
        weights: list[Tensor] = []
        biases: list[Tensor | None] = []
        for tensor in tensors:
            if tensor.ndim == 1:
                biases[-1] = tensor
            else:
                weights.append(tensor)
                biases.append(None)
        return Layers(weights, biases, [list(ACTIVATIONS)[code] for code in codes])

    @property
    def parameters(self) -> tuple[Tensor, ...]:
        """The weights and biases, each once, in the order of `net.parameters()`."""
        return tuple({id(tensor): tensor for tensor in self.tensors}.values())
