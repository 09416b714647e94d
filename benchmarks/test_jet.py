"""`ff.jet`, a user's own residual in eager PyTorch, and backward, beside the compiled peers."""

import pytest
import torch

import fosls_fast as ff
from benchmarks import peers

VISCOSITY = 0.01


def poisson(net, x, f):
    """-Δu = f as a first-order system in (u, σ)."""
    j = ff.jet(net, x)
    divergence = j.first[:, 1, 0] + j.first[:, 2, 1]
    mismatch = j.value[:, 1:] - j.first[:, 0]
    return (divergence + f).square().mean() + mismatch.square().mean()


def poisson_task(push, data):
    x, e0, e1, _, f = data
    d = push(peers.Inputs([x, e0, e1]))
    mismatch = (d(0, 1) - d(1, 0)) ** 2 + (d(0, 2) - d(2, 0)) ** 2
    return ((d(1, 1) + d(2, 2) + f) ** 2 + mismatch / 2).mean()


def burgers(net, x, f):
    """u_t + u u_x - ν u_xx = f."""
    j = ff.jet(net, x, second=[(0, 0)])
    u, (u_x, u_t), u_xx = j.value[:, 0], j.first[:, 0].unbind(1), j.second[:, 0, 0]
    return (u_t + u * u_x - VISCOSITY * u_xx - f).square().mean()


def burgers_task(push, data):
    *streams, f = data
    d = push(peers.Inputs(streams, products=((3, 1, 1),)))
    return ((d(2, 0) + d(0, 0) * d(1, 0) - VISCOSITY * d(3, 0) - f) ** 2).mean()


RESIDUALS = {"Poisson": (3, poisson, poisson_task), "Burgers": (1, burgers, burgers_task)}


@pytest.mark.parametrize("method", ["fused", *peers.COMPILED])
@pytest.mark.parametrize("name", RESIDUALS)
def test_jet(race, make_net, shape, dtype, name, method):
    outputs, residual, task = RESIDUALS[name]
    net = make_net(2, outputs)
    x = torch.rand(shape[2], 2, dtype=dtype)
    f = x.sin().prod(1)
    if method == "fused":
        step = peers.torch_step(net, lambda: residual(net, x, f))
    else:
        directions = [row.clone() for row in torch.eye(3, 2, dtype=dtype).split(1)]
        step = peers.COMPILED[method](net, task, [x, *directions, f])
    race("ff.jet", name, method, step)
