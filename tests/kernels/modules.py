"""Random networks and residuals from the supported operations, with truth by nested autograd."""

import copy
import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

import fosls_fast as ff

from .truth import assert_agree, gradient

SMOOTH = [
    torch.tanh,
    torch.sin,
    torch.cos,
    torch.sigmoid,
    torch.atan,
    torch.erf,
    F.silu,
    F.mish,
    F.gelu,
    lambda z: F.gelu(z, approximate="tanh"),
    lambda z: F.softplus(z, beta=2),
    lambda z: torch.exp(-z * z),
    lambda z: z / torch.sqrt(1 + z**2),
    lambda z: torch.log(2 + z.sin()),
]


class Block(nn.Module):
    def __init__(self, draw, inputs):
        super().__init__()
        self.kind = draw.choice(
            ["plain", "plain", "skip", "gate", "join", "slope", "right", "norm"]
        )
        width = inputs if self.kind == "skip" else draw.choice([2, 3, 7, 8, 9, 17, 25, 33, 50])
        self.outputs = width + inputs * (self.kind == "join")
        self.a, self.b = nn.Linear(inputs, width), nn.Linear(inputs, width, bias=False)
        if draw.random() < 0.2:
            weight_norm(self.a)
        self.slope = nn.Parameter(torch.rand(draw.choice([(), (1,), (width,), (1, width)])) + 0.5)
        self.weight = nn.Parameter(torch.randn(inputs, width) / inputs**0.5)
        self.f, self.g = draw.choices(SMOOTH, k=2)

    def forward(self, h):
        z = h @ self.weight if self.kind == "right" else self.a(h)
        if self.kind == "norm":
            z = (z - z.mean(1, keepdim=True)) * (1 + z.square().mean(1, keepdim=True)).rsqrt()
        z = self.f(self.slope * z if self.kind == "slope" else z)
        if self.kind == "gate":
            return z * self.g(self.b(h))
        return h + z if self.kind == "skip" else torch.cat([z, h], -1) if self.kind == "join" else z


class Random(nn.Module):
    def __init__(self, draw, inputs, outputs):
        super().__init__()
        self.embed, self.transform = draw.randrange(4), draw.randrange(4)
        self.register_buffer("k", torch.randn(3))
        self.blocks, width = nn.ModuleList(), [inputs, inputs, 6 * inputs, inputs + 1][self.embed]
        for _ in range(draw.randint(1, 3)):
            self.blocks.append(Block(draw, width))
            width = self.blocks[-1].outputs
        self.last, self.side = nn.Linear(width, outputs), ff.MLP([inputs, 5, outputs])

    def forward(self, x):
        h = x
        if self.embed == 1:
            h = (x - self.k[0]) / 2
        elif self.embed == 2:
            angles = x[:, :, None] * self.k
            h = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
        elif self.embed == 3:
            h = torch.hstack([x, (x * x).sum(1, keepdim=True)])
        for block in self.blocks:
            h = block(h)
        y = self.last(h)
        if self.transform == 1:
            return x[:, :1] * (1 - x[:, -1:]) * y + x[:, -1:].sin()
        if self.transform == 2:
            y[:, 0] = y[:, 0].exp() + x[:, 0]
        return y * self.side(x) if self.transform == 3 else y


def nested_derivative(u, x, axes):
    for axis in axes:
        options = {"create_graph": True, "materialize_grads": True}
        u = torch.stack([torch.autograd.grad(c.sum(), x, **options)[0][:, axis] for c in u.T], 1)
    return u


def check_random(seed, dtype, backend, points=None, make=Random, most_order=4):
    """A random residual of a random network: its loss and gradient by each route, and Jacobian."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    inputs, outputs, order = draw.randint(1, 3), draw.randint(1, 3), draw.randint(1, most_order)
    net = make(draw, inputs, outputs)
    for parameter in draw.sample(list(net.parameters()), 2):
        parameter.requires_grad_(False)
    net.c = nn.Parameter(torch.tensor(0.7))
    orders = [order, *draw.choices(range(order + 1), k=3)]
    wanted = [tuple(draw.choices(range(inputs), k=k)) for k in orders]
    x = torch.rand(points or draw.choice([1, 5, 24, 25, 49, 100]), inputs)
    factors = draw.choices(["number", "point", "trained", "value", "bent"], k=len(wanted))

    def rows(net, x, d):
        u, total = d(), 0
        for axes, kind in zip(wanted, factors, strict=True):
            c = {"number": -0.5, "point": x[:, :1].cos(), "trained": net.c, "value": u.tanh()}
            total = total + (c[kind] * d(*axes) if kind in c else d(*axes).sin())
        return total - x[:, -1:]

    def by_autograd(model, x):
        x = x.clone().requires_grad_()
        u = model(x)
        return rows(model, x, lambda *axes: nested_derivative(u, x, axes))

    exact_net, net = copy.deepcopy(net).double(), net.to(dtype)
    exact_parameters, parameters = (
        [p for p in n.parameters() if p.requires_grad] for n in (exact_net, net)
    )
    exact, x = by_autograd(exact_net, x.double()) / len(x) ** 0.5, x.to(dtype)
    slope = gradient(exact.square().sum(), exact_parameters, retain_graph=True)
    residual = ff.Residual(lambda x, j: rows(net, x, j.d), x)
    loss, fused = ff.ResidualLoss({"r": residual}, outputs, backend=backend), ff.fuse(net, backend)
    jet = ff.jet(net, x, backend=backend, derivatives=wanted)
    values = [rows(net, x, jet.d), *[by_autograd(fused, x) for _ in range(2)]]
    for value in [loss(net), *[r.square().sum() / len(x) for r in values]]:
        assert_agree(value, exact.square().sum(), 1024)
        assert_agree(gradient(value, parameters), slope, 1024)
    r, matrix = loss.objective.jacobian(net, 0, parameters)
    mix = torch.randn(len(r), dtype=torch.float64)
    assert_agree(r, exact.flatten(), 1024)
    assert_agree(
        (mix @ matrix.double()).to(dtype), gradient(mix @ exact.flatten(), exact_parameters), 1024
    )
    assert backend == "reference" or loss.objective.capturable(net)  # it took one pass
