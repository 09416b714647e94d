"""The PINNs of networks.py give their authors' loss and gradient by every route."""

import pytest
import torch
from networks import PINNS

import fosls_fast as ff
from fosls_fast._kernels import backend
from fosls_fast._kernels.compiler.descent import AroundPerceptron

from .modules import check_random
from .truth import assert_agree, gradient

ROUTES = {
    "fuse": lambda pinn, backend: pinn.nested(ff.fuse(pinn.net, backend)),
    "jet": lambda pinn, backend: pinn.by_jet(pinn.net, backend),
    "loss": lambda pinn, backend: pinn.loss(backend=backend)(pinn.net),
}


@pytest.fixture
def float64():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", PINNS)
def test_loss_and_gradient(name, route, float64):
    pinn = PINNS[name](0.01)
    exact, actual = pinn.nested(pinn.net), ROUTES[route](pinn, "fused")
    assert_agree(actual, exact)
    assert_agree(gradient(actual, pinn.parameters), gradient(exact, pinn.parameters), 256)


@pytest.mark.parametrize(
    ("name", "splits"),
    [("N1", 2), ("N2", 2), ("N4", 2), ("N5-factorised", 2), ("N6", 1), ("N7-gated", 0), ("N9", 1)],
)
def test_a_perceptron_within_a_residual_can_take_its_own_kernel(name, splits, float64, monkeypatch):
    """Not so with third derivatives, pairs or gates."""
    calls, around = [], AroundPerceptron.run
    monkeypatch.setattr(AroundPerceptron, "run", lambda *a: calls.append(around(*a)))
    test_loss_and_gradient(name, "loss", None)
    assert len(calls) == splits
    monkeypatch.setattr(backend, "has_perceptrons", lambda like: False)
    test_loss_and_gradient(name, "loss", None)
    assert len(calls) == splits


@pytest.mark.parametrize("seed", range(8))
def test_random_residuals_around_a_perceptron(seed, dtype, engine):
    check_random(seed, dtype, engine, make=Wrapped, most_order=2 + (seed % 4 == 0))


class Wrapped(torch.nn.Module):
    def __init__(self, draw, inputs, outputs):
        super().__init__()
        self.mlp = ff.MLP([inputs + 1, 5, 6, outputs], draw.choice(["tanh", "sin", "sigmoid"]))
        self.rate = torch.nn.Parameter(torch.tensor(0.9), requires_grad=draw.random() < 0.5)

    def forward(self, x):
        return x[:, :1] * self.mlp(torch.cat([x, (self.rate * x[:, -1:]).cos()], 1)).exp()
