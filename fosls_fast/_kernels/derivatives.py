"""`jet`: the derivatives of any network, by the quickest way that is right for it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .batch import Seeds, as_pairs
from .jets import Jet, LazyJet, as_axes
from .nested import Nested
from .network import Layers
from .operations import push_apart

Network = Callable[[Tensor], Tensor]


def jet(
    net: Network,
    x: Tensor | ArrayLike,
    second: Iterable[tuple[int, int]] = (),
    backend: str = "auto",
    *,
    derivatives: Iterable[Iterable[int]] | None = None,
) -> Jet:
    """The outputs of `net` at points `x` [N, D], with their derivatives in `x`.

    `first[n, o, i]` is ∂_i of output o, and `second[n, o, k]` is ∂_i ∂_j for the k-th pair (i, j)
    of `second`. `d(i, j, ...)` gives any derivative; those listed in `derivatives` come from one
    pass, which carries nothing that they do not need. All are in the network's dtype, and
    differentiable in its parameters and in `x`.

    Args:
        net: a module or function that treats each point on its own.
        backend: "auto", "fused" or "reference".
    """
    if not callable(net):
        raise TypeError(f"net must be a module or a function; got {type(net).__name__}")
    layers = Layers.of(net)
    x = _points(x, layers.weights[0] if layers else first_tensor(net), layers)
    inputs = x.shape[1]
    pairs = [(min(pair), max(pair)) for pair in as_pairs(second, inputs)]
    for axes in derivatives or ():
        as_axes(axes, inputs, "derivatives")
    if layers is None:
        return LazyJet.of(Nested(net, x), inputs, pairs)
    result = Jet(*push_apart(layers, Seeds.axes(x, pairs), backend))
    result.pairs, result.source = pairs, lambda axes: Nested(net, x)(axes)
    return result


def batch_rows(
    net: Network,
    products: Sequence[tuple[int, int, int]],
    streams: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    coefficients: Tensor | None = None,
) -> Tensor:
    """The rows [N, R] of a `Batch` for any network; without `a` and `b`, its streams [N, S O].

    Stream s is the derivative in ξ_s of net(x + Σ ξ_s seed_s) at ξ = 0, plus its products.
    """
    x, *seeds = streams.unbind(1)

    def along(xi: Tensor) -> Tensor:
        return net(sum([xi[:, s, None] * seed for s, seed in enumerate(seeds)], x))

    wanted = [(), *[(s,) for s in range(len(seeds))]]
    crossed = [(i - 1, j - 1) for _, i, j in products]
    local = jet(along, torch.zeros_like(streams[:, :, 0]), derivatives=wanted + crossed)
    out = [local.d(*axes) for axes in wanted]
    for t, ((k, _, _), axes) in enumerate(zip(products, crossed, strict=True)):
        c = 1 if coefficients is None else coefficients[:, t, None]
        out[k] = out[k] + c * local.d(*axes)
    if a is None or b is None:
        return torch.cat(out, 1)
    if out[0].shape[1] != a.shape[3]:
        raise ValueError(f"net has {out[0].shape[1]} outputs, but this loss needs {a.shape[3]}")
    return (a * torch.stack(out, 1)[:, None]).sum((2, 3)) - b


def first_tensor(net: Any) -> Tensor | None:
    """A tensor with the network's dtype and device, if it holds any."""
    if not isinstance(net, nn.Module):
        return None
    for tensors in (net.parameters(), net.buffers()):
        for tensor in tensors:
            if tensor.is_floating_point():
                return tensor
    return None


def _points(x: Tensor | ArrayLike, like: Tensor | None, layers: Layers | None) -> Tensor:
    if not isinstance(x, Tensor):
        try:
            # The copy frees torch from negative strides and read-only arrays.
            x = torch.as_tensor(np.array(x), device=None if like is None else like.device)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"x must be a tensor, array or list of points; got {type(x).__name__}: {error}"
            ) from None
    if x.is_complex():
        raise TypeError(f"x must be real; got {x.dtype}")
    if x.ndim != 2 or (layers and x.shape[1] != layers.inputs):
        raise ValueError(
            f"x must have shape [N, {layers.inputs if layers else 'D'}], a column for each input "
            f"of net; got {list(x.shape)}"
        )
    if like is None:
        return x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return x if x.dtype == like.dtype else x.to(like.dtype)
