"""Architectures and equations from the literature on PINNs, against nested autograd."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fosls_fast as ff

from .modules import nested_derivative
from .truth import assert_agree, gradient


class Model(nn.Module):
    """`function(self, x)`, with parts for it to choose from."""

    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, nn.LayerNorm(8)
        self.mlp, self.other = ff.MLP([2, 8, 8, 2]), ff.MLP([2, 8, 8, 2], "sin")
        self.first, self.last = nn.Linear(2, 8), nn.Linear(8, 2)
        self.hidden = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.w, self.c = nn.Parameter(torch.randn(2, 2, 4) / 2), nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return self.function(self, x)


def pirate(m, x):
    e = torch.cat([(x @ m.w[0]).cos(), (x @ m.w[0]).sin()], -1)
    u, v, f = (layer(e).tanh() for layer in m.hidden[:3])
    return m.last(m.c * m.hidden[3](f * u + (1 - f) * v).tanh() + (1 - m.c) * e)


def chebyshev_kan(m, x):
    angles = torch.acos(x.tanh()).unsqueeze(-1) * torch.arange(4)
    return torch.einsum("bid,iod->bo", angles.cos(), m.w)


def spline_kan(m, x):
    knots, y = torch.linspace(-1.5, 2.5, 8, dtype=x.dtype), x.unsqueeze(-1)
    b = ((y >= knots[:-1]) & (y < knots[1:])).to(x.dtype)
    for k in range(1, 4):
        rising = (y - knots[: -k - 1]) / (knots[k:-1] - knots[: -k - 1])
        falling = (knots[k + 1 :] - y) / (knots[k + 1 :] - knots[1:-k])
        b = rising * b[:, :, :-1] + falling * b[:, :, 1:]
    return F.linear(b.flatten(1), m.w.flatten(1))


def partition_of_unity(m, x):
    windows = torch.softmax(-4 * (x[:, None] - m.w[:, :, 0]).square().sum(-1), 1)
    return (windows[..., None] * torch.stack([m.mlp(x), m.other(x)], 1)).sum(1)


NETWORKS = {
    "PirateNet": pirate,
    "Chebyshev KAN": chebyshev_kan,
    "spline KAN": spline_kan,
    "partition of unity": partition_of_unity,
    "radial basis": lambda m, x: m.last(torch.exp(-(torch.cdist(x, m.w.view(8, 2)) ** 2))),
    "DeepONet": lambda m, x: m.mlp(x) @ m.other(m.w[0, :, :2]).T,
    "attention": lambda m, x: m.last(m.attention(*[m.first(x).view(-1, 2, 4)] * 3)[0].flatten(1)),
    "symmetric": lambda m, x: m.mlp(x) + m.mlp(x.flip(1)),
    "anchored": lambda m, x: m.mlp(x) - m.mlp(x.new_zeros(1, 2)),
    "polar": lambda m, x: m.mlp(torch.stack([x.norm(dim=1), torch.atan2(x[:, 1], x[:, 0])], 1)),
    "singular": lambda m, x: m.other(x) / x[:, :1] + m.c * x[:, 1:].log(),
    "weights read again": lambda m, x: m.mlp(x) * m.mlp[4].bias + m.mlp[0].weight[0] * x,
    "monotone": lambda m, x: m.mlp(x).exp().cumsum(1),
}
EQUATIONS = {
    "Monge-Ampère": lambda x, d, c: d(0, 0) * d(1, 1) - d(0, 1) ** 2 - 1,
    "eikonal": lambda x, d, c: (d(0) ** 2 + d(1) ** 2 + 1e-3).sqrt() - c.exp() * d(0, 0) - 1,
    "axial": lambda x, d, c: d(0, 0) + d(0) / x[:, :1] + d(1, 1) + torch.sin(c * x[:, 1:]),
    "obstacle": lambda x, d, c: torch.minimum(-d(0, 0) - d(1, 1), d() - x[:, :1]),
    "Bellman": lambda x, d, c: d(1) + x[:, :1] ** 2 * d(0, 0) + torch.logsumexp(d(0), 1, True),
    "self-weighted": lambda x, d, c: (r := d(1) - c * d(0, 0)) / (1 + r.detach().abs()),
}


def check(function, equation, truth=None):
    net, x = Model(function).double(), 0.05 + torch.rand(37, 2, dtype=torch.float64)

    def by_autograd(model):
        u = model(y := x.clone().requires_grad_())
        return equation(y, lambda *axes: nested_derivative(u, y, axes), net.c).square().sum() / 37

    loss = ff.ResidualLoss({"r": ff.Residual(lambda x, j: equation(x, j.d, net.c), x)}, 2)
    exact, parameters = by_autograd(lambda x: (truth or function)(net, x)), [*net.parameters()]
    slope = gradient(exact, parameters)
    for value in loss(net), by_autograd(ff.fuse(net, "fused")):
        assert_agree(value, exact, 1024)
        assert_agree(gradient(value, parameters), slope, 1024)
    assert loss.objective.capturable(net)  # it took one pass


@pytest.mark.parametrize("name", NETWORKS)
def test_networks(name):
    check(NETWORKS[name], EQUATIONS["axial"])


@pytest.mark.parametrize("name", EQUATIONS)
def test_equations(name):
    check(NETWORKS["singular"], EQUATIONS[name])


def test_layer_norm():
    """Against its formula, since torch's own is wrong from the third derivative on."""

    def written_out(m, x):
        z = (z := m.first(x)) - z.mean(1, keepdim=True)
        z = z * (z.square().mean(1, keepdim=True) + m.norm.eps).rsqrt()
        return m.last((z * m.norm.weight + m.norm.bias).tanh())

    check(lambda m, x: m.last(m.norm(m.first(x)).tanh()), EQUATIONS["axial"], written_out)
