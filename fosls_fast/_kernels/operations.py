"""The kernels' entry points: check the arguments, then run the fused op or its twin."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import reference
from .batch import Batch, Seeds
from .network import Layers


def _check_seeds(layers: Layers, seeds: Seeds) -> None:
    streams = seeds.streams
    if streams.shape[2] != layers.inputs:
        raise ValueError(
            f"net takes {layers.inputs} inputs but the points have {streams.shape[2]}; "
            "make its first width match"
        )
    if streams.dtype != layers.dtype or streams.device != layers.device:
        raise ValueError(
            f"net is {layers.dtype} on {layers.device} but the points are {streams.dtype} on "
            f"{streams.device}; move one of them with .to(...)"
        )
    if seeds.products and "relu" in layers.activations:
        raise ValueError(
            "net uses ReLU, which has no second derivative; use a smooth activation such as tanh"
        )


def _check_batch(layers: Layers, batch: Batch) -> None:
    _check_seeds(layers, batch.seeds)
    if batch.a.shape[3] != layers.outputs:
        raise ValueError(
            f"net has {layers.outputs} outputs but the rows need {batch.a.shape[3]}; "
            "make its last width match"
        )


def push(layers: Layers, seeds: Seeds, backend: str = "auto") -> Tensor:
    """The output jet [N, S, O], differentiable in the parameters and the seeds."""
    _check_seeds(layers, seeds)
    return reference.push(layers, seeds)


@torch.no_grad()
def features(
    weight: Tensor, bias: Tensor | None, activation: str, seeds: Seeds, backend: str = "auto"
) -> Tensor:
    """The streams [N, S, M] of one activated layer with `weight` [M, D]. No autograd."""
    return reference.features(weight, bias, activation, seeds)


def squares(layers: Layers, batches: Sequence[Batch], backend: str = "auto") -> Tensor:
    """Σ r² over the rows of all `batches`. One pass gives it and its parameter gradient."""
    for batch in batches:
        _check_batch(layers, batch)
    return reference.squares(layers, batches)


@torch.no_grad()
def residuals(layers: Layers, batch: Batch, backend: str = "auto") -> Tensor:
    """The rows [N, R]. No autograd."""
    _check_batch(layers, batch)
    return reference.residuals(layers, batch)


@torch.no_grad()
def jacobian(layers: Layers, batch: Batch, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """The rows [N R] and their Jacobian [N R, P] in the parameters that require grad."""
    _check_batch(layers, batch)
    wanted = [tensor.requires_grad for tensor in layers.tensors]
    r, matrix = reference.jacobian(layers, batch, wanted)
    return r, _add_tied_columns(matrix, [t for t in layers.tensors if t.requires_grad])


def _add_tied_columns(matrix: Tensor, tensors: list[Tensor]) -> Tensor:
    if len({id(tensor) for tensor in tensors}) == len(tensors):
        return matrix
    blocks: dict[int, Tensor] = {}
    for tensor, block in zip(tensors, matrix.split([t.numel() for t in tensors], 1), strict=True):
        blocks[id(tensor)] = blocks.get(id(tensor), 0) + block
    return torch.cat(list(blocks.values()), dim=1)


@torch.no_grad()
def gram(matrix: Tensor, out: Tensor, backend: str = "auto") -> None:
    """Add JᵀJ of `matrix` [M, P] to `out` [P, P].

    Only the lower triangle of `out`, diagonal included, is valid afterwards: the one that
    `torch.linalg.cholesky` reads.
    """
    out.addmm_(matrix.T, matrix)
