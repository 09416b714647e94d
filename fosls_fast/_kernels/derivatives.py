"""`jet`: the derivatives of any network, by the quickest way that is right for it."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .backend import is_fused
from .batch import Seeds, as_pairs
from .compiler.recording import Untraceable
from .compiler.trace import Trace, is_symbolic, symbolic_jet
from .cuda import MOST_ARRAYS, MOST_UNIFORMS
from .expansion import Expansion
from .jets import Axes, Jet, LazyJet, as_axes
from .nested import Nested
from .network import Layers
from .operations import jet_forward_apart, require_smooth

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
    symbolic = not torch.compiler.is_compiling() and is_symbolic(x)
    layers = None if symbolic else Layers.of(net)
    x = _points(x, None if symbolic else layers.weights[0] if layers else first_tensor(net), layers)
    inputs = x.shape[1]
    pairs = [(min(pair), max(pair)) for pair in as_pairs(second, inputs)]
    if derivatives is None:
        wanted: list[Axes] = [(i,) for i in range(inputs)]
    else:
        wanted = [as_axes(axes, inputs, "derivatives") for axes in derivatives]
    if layers and derivatives is None:
        result = Jet(*jet_forward_apart(layers, Seeds.axes(x, pairs), backend))
        result.pairs = pairs
        result.source = lambda axes: jet(net, x, (), backend, derivatives=[axes]).d(*axes)
        return result
    if symbolic:
        return LazyJet.of(_unless_kinked(net, symbolic_jet(net, x)), inputs, pairs)
    trace = trace_network(net, x, backend)
    if isinstance(trace, Trace):
        source: Any = Expansion(trace, x, [(), *wanted, *pairs])
    else:
        source = Nested(net, x)  # whose own errors come first
        complain(trace, backend, x)
    return LazyJet.of(_unless_kinked(net, source), inputs, pairs)


def _unless_kinked(net: Network, source: Callable[[Axes], Tensor]) -> Callable[[Axes], Tensor]:
    """A perceptron of ReLUs is flat between its kinks, so a PDE of second order cannot see it."""

    def checked(axes: Axes) -> Tensor:
        if len(axes) > 1 and (layers := Layers.of(net)):
            require_smooth(layers.activations)
        return source(axes)

    if isinstance(net, nn.Sequential):
        return checked if nn.ReLU in map(type, net) else source
    return checked if isinstance(net, Layers) else source


def trace_function(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], backend: str, gather: bool = False
) -> Trace | str | None:
    """The trace of `function(*inputs)`, or what it does that the kernels cannot.

    None if they are not to run at all; `is_fused` has then said why.
    """
    x = inputs[0]
    if torch.compiler.is_compiling() or not is_fused(backend, x.device, x.dtype, programs=True):
        return None
    try:
        trace = Trace(function, inputs, gather)
    except Untraceable as error:
        return str(error)
    # A program takes its weights or cotangents too, and two arrays from a perceptron's kernel.
    if x.is_cuda and (len(trace.uniforms) >= MOST_UNIFORMS or len(trace.inputs) + 3 > MOST_ARRAYS):
        return f"reads more than the {MOST_UNIFORMS - 1} tensors that they take on CUDA"
    return trace


def trace_network(
    net: Callable[..., Tensor], x: Tensor, backend: str, others: Sequence[Tensor] = ()
) -> Trace | str | None:
    """The same for `net(x, *others)`, which is to be differentiated in `x`."""

    def value(x: Tensor, *others: Tensor) -> Tensor:
        return symbolic_jet((lambda x: net(x, *others)) if others else net, x)(())

    return trace_function(value, [x, *others], backend)


def complain(reason: Trace | str | None, backend: str, x: Tensor) -> None:
    """Warn once that a network runs on torch, or raise if it was to be fused."""
    if isinstance(reason, str):
        is_fused(backend, x.device, x.dtype, f"the network {reason}")


def batch_rows(
    net: Network,
    backend: str,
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
    local = jet(
        along, torch.zeros_like(streams[:, :, 0]), (), backend, derivatives=wanted + crossed
    )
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
    tensors = chain(net.parameters(), net.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), None)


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
    if x.device != like.device:
        raise ValueError(
            f"net is on {like.device} but the points are on {x.device}; move one with .to(...)"
        )
    return x if x.dtype == like.dtype else x.to(like.dtype)
