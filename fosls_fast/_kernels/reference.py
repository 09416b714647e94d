"""The kernels in plain PyTorch: their definition, and the back end wherever they cannot run."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .batch import Batch, Seeds
from .network import Layers


def derivatives(activation: str, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """σ(z), σ'(z) and σ''(z)."""
    if activation == "tanh":
        t = torch.tanh(z)
        slope = 1 - t * t
        return t, slope, -2 * t * slope
    if activation == "sin":
        sine = torch.sin(z)
        return sine, torch.cos(z), -sine
    if activation == "relu":
        return torch.relu(z), (z > 0).to(z.dtype), torch.zeros_like(z)
    if activation == "gelu":
        cdf = torch.erfc(-z / math.sqrt(2)) / 2
        pdf = torch.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        return z * cdf, cdf + z * pdf, (2 - z * z) * pdf
    s = torch.sigmoid(z)
    slope = s * (1 - s)
    if activation == "sigmoid":
        return s, slope, slope * (1 - 2 * s)
    if activation == "silu":
        return z * s, s + z * slope, slope * (2 + z * (1 - 2 * s))
    linear = z > 20  # where torch's softplus returns z itself
    return functional.softplus(z), torch.where(linear, 1, s), torch.where(linear, 0, slope)


def _linear(h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    z = h @ weight.T
    return z if bias is None else torch.cat([z[:, :1] + bias, z[:, 1:]], dim=1)


def _activate(z: Tensor, activation: str, seeds: Seeds) -> Tensor:
    streams = z.unbind(1)
    value, slope, curvature = derivatives(activation, streams[0])
    h = [value, *[slope * stream for stream in streams[1:]]]
    for t, (k, a, b) in enumerate(seeds.products):
        c = 1 if seeds.coefficients is None else seeds.coefficients[:, t, None]
        h[k] = h[k] + curvature * c * streams[a] * streams[b]
    return torch.stack(h, dim=1)


def _sweep(layers: Layers, seeds: Seeds, h: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """The streams that enter each linear layer, from `h` on, and those that leave it."""
    entering, leaving = [h], [_linear(h, layers.weights[0], layers.biases[0])]
    for i, activation in enumerate(layers.activations, start=1):
        entering.append(_activate(leaving[-1], activation, seeds))
        leaving.append(_linear(entering[-1], layers.weights[i], layers.biases[i]))
    return entering, leaving


def jet_forward(layers: Layers, seeds: Seeds) -> Tensor:
    return _sweep(layers, seeds, seeds.streams)[1][-1]


@torch.no_grad()
def residuals(layers: Layers, batch: Batch) -> Tensor:
    return batch.rows(jet_forward(layers, batch.seeds))


def loss_and_gradient(layers: Layers, batches: Sequence[Batch]) -> Tensor:
    zero = layers.weights[0].new_zeros(())
    return sum([b.rows(jet_forward(layers, b.seeds)).square().sum() for b in batches], zero)


@torch.no_grad()
def jacobian(layers: Layers, batch: Batch, wanted: Sequence[bool]) -> tuple[Tensor, Tensor]:
    """Rows [N, R] and their derivatives [N, R, P] in the `wanted` ones of `layers.tensors`."""
    with torch.inference_mode(False), torch.enable_grad():
        streams = batch.seeds.streams.detach().clone().requires_grad_()
        entering, leaving = _sweep(layers, batch.seeds, streams)
    r = batch.rows(leaving[-1])
    sizes = [t.numel() for t, want in zip(layers.tensors, wanted, strict=True) if want]
    matrix = r.new_empty(*r.shape, sum(sizes))
    for row in range(r.shape[1]):
        # Points do not interact, so one backward sweep serves this row at all of them.
        pulled = torch.autograd.grad(leaving[-1], leaving, batch.a[:, row], retain_graph=True)
        want, blocks = iter(wanted), iter(matrix[:, row].split(sizes, dim=1))
        for h, dz, bias in zip(entering, pulled, layers.biases, strict=True):
            if next(want):
                next(blocks).copy_((dz.mT @ h).flatten(1))
            if bias is not None and next(want):
                next(blocks).copy_(dz[:, 0])
    return r, matrix


@torch.no_grad()
def gram(matrix: Tensor, out: Tensor) -> None:
    out.addmm_(matrix.T, matrix)
