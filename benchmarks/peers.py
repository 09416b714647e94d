"""What users write without this package, for a tanh network.

A *task* is a function `task(push, data)` that returns a scalar loss, `data` being nested lists of
arrays. `push(inputs)` gives a network's output jet as a function `d(stream, output)` -> [N]. One
task thus runs on every peer. A peer is `make(net, task, data)` -> step() -> (loss, gradients).
"""

from dataclasses import dataclass
from functools import partial

import torch


@dataclass
class Inputs:
    """As `Seeds`, in the peers' best layout: each stream [N, D], or [1, D] if it is constant."""

    streams: list
    products: tuple = ()
    coefficients: list | None = None


def forward_mode(xp, parameters, inputs, layout):
    """Hand-written forward mode in `xp`. Which layout is fastest depends on compiler and shape.

    "rows": a matrix [N, units] for each stream; "columns": its transpose; "stacked": one product
    for all streams.
    """
    turn = (lambda array: array.T) if layout == "columns" else (lambda array: array)
    h = [turn(stream) for stream in inputs.streams]
    for i, (weight, bias) in enumerate(zip(parameters[::2], parameters[1::2], strict=True)):
        if layout == "columns":
            z, bias = [weight @ stream for stream in h], bias[:, None]
        elif layout == "stacked" and i > 0:
            together = xp.stack(h) @ weight.T
            z = [together[s] for s in range(len(h))]
        else:
            z = [stream @ weight.T for stream in h]
        z[0] = z[0] + bias
        if 2 * i + 2 == len(parameters):
            return lambda s, o, z=z: z[s][o] if layout == "columns" else z[s][:, o]
        value = xp.tanh(z[0])
        slope = 1 - value * value
        for t, (k, a, b) in enumerate(inputs.products):
            product = z[a] * z[b]
            if inputs.coefficients is not None:
                product = turn(inputs.coefficients[t]) * product
            z[k] = z[k] - 2 * value * product
        h = [value, *[slope * stream for stream in z[1:]]]


def nested_mode(net, inputs):
    """Derivatives by `torch.autograd.grad` with `create_graph=True`, each taken once."""
    x = inputs.streams[0].detach().requires_grad_()
    out, gradients = net(x), {}

    def along(s, o, direction):
        if (s, o) not in gradients:
            (gradients[s, o],) = torch.autograd.grad(d(s, o).sum(), x, create_graph=True)
        return (gradients[s, o] * inputs.streams[direction]).sum(1)

    def d(s, o):
        total = along(0, o, s) if s else out[:, o]
        for t, (k, a, b) in enumerate(inputs.products):
            if k == s:
                c = 1 if inputs.coefficients is None else inputs.coefficients[t][:, 0]
                total = total + c * along(a, o, b)
        return total

    return d


def torch_step(net, loss):
    """A step that returns `loss()` and its gradients."""
    parameters = list(net.parameters())

    def step():
        for parameter in parameters:
            parameter.grad = None
        value = loss()
        value.backward()
        return value, [parameter.grad for parameter in parameters]

    return step


def nested(net, task, data):
    return torch_step(net, lambda: task(lambda inputs: nested_mode(net, inputs), data))


def compiled(net, task, data, layout):
    parameters = list(net.parameters())
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=False)
    def loss():
        return task(lambda inputs: forward_mode(torch, parameters, inputs, layout), data)

    return torch_step(net, loss)


def jitted(net, task, data, layout):
    import jax

    jax.config.update("jax_enable_x64", True)
    parameters, arrays = jax.tree.map(
        lambda tensor: jax.numpy.asarray(tensor.detach().numpy()), (list(net.parameters()), data)
    )

    @jax.jit
    @jax.value_and_grad
    def loss(parameters, arrays):
        return task(lambda inputs: forward_mode(jax.numpy, parameters, inputs, layout), arrays)

    return lambda: jax.block_until_ready(loss(parameters, arrays))


COMPILED = {
    "jax-rows": partial(jitted, layout="rows"),
    "jax-columns": partial(jitted, layout="columns"),
    "compile-rows": partial(compiled, layout="rows"),
    "compile-stacked": partial(compiled, layout="stacked"),
}
