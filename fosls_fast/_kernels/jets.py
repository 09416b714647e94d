"""A network's outputs with their input derivatives."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .batch import Seeds
from .network import Layers
from .operations import push_apart


class Jet(NamedTuple):
    """`value` [N, O], `first` [N, O, D] and `second` [N, O, K] derivatives."""

    value: Tensor
    first: Tensor
    second: Tensor


def jet(
    net: nn.Module,
    x: Tensor | ArrayLike,
    second: Iterable[tuple[int, int]] = (),
    backend: str = "auto",
) -> Jet:
    """The outputs of `net` at points `x` [N, D], with their derivatives in `x`.

    `first[n, o, i]` is ∂_i of output o, and `second[n, o, k]` is ∂_i ∂_j for the k-th pair (i, j)
    of `second`. All are in the network's dtype, and differentiable in its parameters and in `x`.
    `backend` is "auto", "fused" or "reference".
    """
    layers = Layers.of(net)
    seeds = Seeds.axes(_points(x, layers), second)
    return Jet(*push_apart(layers, seeds, backend))


def _points(x: Tensor | ArrayLike, layers: Layers) -> Tensor:
    if not isinstance(x, Tensor):
        try:
            # The copy frees torch from negative strides and read-only arrays.
            x = torch.as_tensor(np.array(x), device=layers.device)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"x must be a tensor, array or list of points; got {type(x).__name__}: {error}"
            ) from None
    if x.is_complex():
        raise TypeError(f"x must be real; got {x.dtype}")
    if x.ndim != 2 or x.shape[1] != layers.inputs:
        raise ValueError(
            f"x must have shape [N, {layers.inputs}], a column for each input of net; "
            f"got {list(x.shape)}"
        )
    return x if x.dtype == layers.dtype else x.to(layers.dtype)
