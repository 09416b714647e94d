"""The kernels' entry points: check the arguments, then run the fused op or its reference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import cuda, ops, reference
from .autograd import JetForward, LossAndGradient, apply, flatten, take_apart
from .backend import is_fused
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
    if seeds.products:
        require_smooth(layers.activations)


def require_smooth(activations: Sequence[str]) -> None:
    if "relu" in activations:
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


def _is_fused(backend: str, layers: Layers, *jets: Seeds) -> bool:
    obstacle = cuda.excess(layers, jets) if layers.weights[0].is_cuda else None
    return is_fused(backend, layers.device, layers.dtype, obstacle)


def _is_traced(*tensors: Tensor | None) -> bool:
    """Whether autograd is following any of `tensors`."""
    return torch.is_grad_enabled() and any([t is not None and t.requires_grad for t in tensors])


def jet_forward(layers: Layers, seeds: Seeds, backend: str = "auto") -> Tensor:
    """The output jet [N, S, O], differentiable in the parameters and the seeds."""
    _check_seeds(layers, seeds)
    if not _is_fused(backend, layers, seeds):
        return reference.jet_forward(layers, seeds)
    return ops.jet_forward(
        layers.tensors, layers.codes, seeds.streams, seeds.coefficients, seeds.plan
    )


def jet_forward_apart(layers: Layers, seeds: Seeds, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """`take_apart(jet_forward(...))`, in one step of autograd where it can be."""
    _check_seeds(layers, seeds)
    if torch.compiler.is_compiling() or not _is_fused(backend, layers, seeds):
        return take_apart(jet_forward(layers, seeds, backend), seeds.first)
    inputs = seeds.coefficients, seeds.streams, *layers.tensors
    return apply(JetForward, True, layers.codes, seeds.plan, *inputs)


def loss_and_gradient(layers: Layers, batches: Sequence[Batch], backend: str = "auto") -> Tensor:
    """Σ r² over the rows of all `batches`. One pass gives it and its parameter gradient."""
    for batch in batches:
        _check_batch(layers, batch)
    if not _is_fused(backend, layers, *[batch.seeds for batch in batches]):
        return reference.loss_and_gradient(layers, batches)
    rows, plan = flatten(batches)
    if _is_traced(*rows):  # the one-pass kernel differentiates in the parameters alone
        parts = [b.rows(jet_forward(layers, b.seeds, backend)).square().sum() for b in batches]
        return torch.stack(parts).sum()
    if _is_traced(*layers.tensors):
        return apply(LossAndGradient, layers.codes, tuple(batches), (rows, plan), *layers.tensors)
    return ops.loss_and_gradient(
        layers.tensors, layers.codes, [False] * len(layers.tensors), rows, plan
    )[0]


def residuals(layers: Layers, batch: Batch, backend: str = "auto") -> Tensor:
    """The rows [N, R]. No autograd."""
    _check_batch(layers, batch)
    if not _is_fused(backend, layers, batch.seeds):
        return reference.residuals(layers, batch)
    wanted = [False] * len(layers.tensors)
    return ops.jacobian(layers.tensors, layers.codes, wanted, *flatten([batch]))[0]


def jacobian(
    layers: Layers,
    batch: Batch,
    backend: str = "auto",
    parameters: Sequence[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The rows [N R] and their Jacobian [N R, P] in `parameters`: by default, all to be trained."""
    _check_batch(layers, batch)
    if parameters is None:
        parameters = [tensor for tensor in layers.parameters if tensor.requires_grad]
    chosen = set(map(id, parameters))
    wanted = [id(tensor) in chosen for tensor in layers.tensors]
    if _is_fused(backend, layers, batch.seeds):
        r, matrix = ops.jacobian(layers.tensors, layers.codes, wanted, *flatten([batch]))
    else:
        r, matrix = reference.jacobian(layers, batch, wanted)
    used = [tensor for tensor in layers.tensors if id(tensor) in chosen]
    return r.flatten(), _arrange(matrix.flatten(0, 1), used, parameters)


def _arrange(matrix: Tensor, used: Sequence[Tensor], parameters: Sequence[Tensor]) -> Tensor:
    """Columns for `parameters`, from those for the tensors `used`, among which some may be tied."""
    if list(map(id, used)) == list(map(id, parameters)):
        return matrix
    sizes = [p.numel() for p in parameters]
    result = matrix.new_zeros(len(matrix), sum(sizes))
    columns = dict(zip(map(id, parameters), result.split(sizes, 1), strict=True))
    for tensor, block in zip(used, matrix.split([t.numel() for t in used], 1), strict=True):
        columns[id(tensor)] += block
    return result


def gram(matrix: Tensor, out: Tensor, backend: str = "auto") -> None:
    """Add JᵀJ of `matrix` [M, P] to `out` [P, P].

    Only the lower triangle of `out`, diagonal included, is valid afterwards.
    """
    if matrix.ndim != 2 or out.shape != (matrix.shape[1],) * 2:
        raise ValueError(
            f"matrix must be [M, P] and out [P, P]; got {list(matrix.shape)} and {list(out.shape)}"
        )
    if not out.is_cuda and is_fused(backend, out.device, out.dtype):  # cuBLAS needs no help
        ops.gram(matrix, out)
    else:
        reference.gram(matrix, out)


def cholesky(matrix: Tensor, backend: str = "auto") -> Tensor | None:
    """L with L Lᵀ = `matrix` [P, P], if there is one. Only the lower triangles count."""
    if not matrix.is_cuda and is_fused(backend, matrix.device, matrix.dtype):
        factor = ops.cholesky(matrix)
        return factor if factor[-1, -1].isfinite() else None
    factor, failed = torch.linalg.cholesky_ex(matrix)
    return None if failed else factor
