"""One iteration of `ff.train` beside the same iteration in JAX, in float64."""

from functools import partial

import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import fosls_fast as ff
from benchmarks import peers
from benchmarks.test_step import as_task, make_loss
from fosls_fast._training.methods.marquardt import BEND, PROBE

DAMPING = 1.0  # enough for the first step to be accepted, so that all do the same work


@pytest.fixture(
    params=[(2, 16, 1024), (3, 16, 1024), (3, 20, 4096), (3, 32, 4096)],
    ids=lambda shape: "{}x{}-{}".format(*shape),
    scope="module",
)
def shape(request):
    return request.param


@pytest.fixture(scope="module")
def dtype():
    return torch.float64


@pytest.fixture(autouse=True)
def exact_steps(monkeypatch):
    """These figures are of exact iterations, at any size."""
    monkeypatch.setattr("fosls_fast._training.train.EXACT_WORK", float("inf"))


def fused(net, loss):
    start = parameters_to_vector(net.parameters()).detach()

    def step():
        vector_to_parameters(start.clone(), net.parameters())
        history = ff.train(net, loss, 1, damping=DAMPING, progress=False)
        moved = parameters_to_vector(net.parameters()).detach() - start
        return torch.tensor(history.losses[-1], dtype=torch.float64), [moved]

    return step


def jitted(net, loss, block=None):
    """Per-point gradients of hand-written forward mode; all at once, or a `block` at a time."""
    jax = pytest.importorskip("jax")
    from jax.flatten_util import ravel_pytree
    from jax.scipy.linalg import cho_factor, cho_solve

    jax.config.update("jax_enable_x64", True)
    jnp, batches = jax.numpy, loss.objective.batches(net)
    entries = [[row.any(0).nonzero().tolist() for row in b.a.unbind(1)] for b in batches]
    parameters, data = jax.tree.map(
        lambda tensor: jnp.asarray(tensor.detach().numpy()),
        (list(net.parameters()), as_task(batches)[1]),
    )
    start, unravel = ravel_pytree(parameters)

    def rows(k, theta, part):
        streams, c, a, b = part
        inputs = peers.Inputs(streams, batches[k].seeds.products, c)
        d = peers.forward_mode(jnp, unravel(theta), inputs, False)
        sums = [
            sum(w * d(*e) for w, e in zip(*row, strict=True))
            for row in zip(a, entries[k], strict=True)
        ]
        return jnp.stack(sums, 1) - jnp.stack(b, 1)

    def residual(theta, data):
        return jnp.concatenate([rows(k, theta, part).ravel() for k, part in enumerate(data)])

    def gram(k, theta, part):
        def at_point(one):
            single = jax.tree.map(lambda x: x[None], one)
            return jax.jacrev(lambda theta: rows(k, theta, single)[0])(theta)

        def product(some):
            matrix = jax.vmap(at_point)(some).reshape(-1, len(theta))
            return matrix.T @ matrix

        n = len(batches[k])
        part = jax.tree.map(lambda x: jnp.broadcast_to(x, (n, *x.shape[1:])), part)
        if block is None or n % block:
            return product(part)
        blocks = jax.tree.map(lambda x: x.reshape(-1, block, *x.shape[1:]), part)
        zero = jnp.zeros((len(theta), len(theta)))
        return jax.lax.scan(lambda total, some: (total + product(some), None), zero, blocks)[0]

    @jax.jit
    def iteration(theta, data):
        r, transposed = jax.vjp(lambda theta: residual(theta, data), theta)
        matrix = sum(gram(k, theta, part) for k, part in enumerate(data))
        factor = cho_factor(matrix + DAMPING * jnp.eye(len(theta)))
        velocity = -cho_solve(factor, transposed(r)[0])
        bend = sum(residual(theta + s * velocity, data) - r for s in (PROBE, -PROBE)) / PROBE**2
        acceleration = -cho_solve(factor, transposed(bend)[0])
        trusted = jnp.linalg.norm(acceleration) <= BEND * jnp.linalg.norm(velocity)
        moved = velocity + trusted * acceleration / 2
        return jnp.square(residual(theta + moved, data)).sum(), [moved]

    return lambda: jax.block_until_ready(iteration(start, data))


METHODS = {"fused": fused, "jax": jitted, "jax-blocks": partial(jitted, block=512)}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["FoslsLoss", "HeatLoss"])
def test_iteration(race, make_net, shape, name, method):
    loss = make_loss(name, shape[2])
    net = make_net(loss.inputs, loss.outputs)
    race("Gauss-Newton iteration", name, method, METHODS[method](net, loss))
