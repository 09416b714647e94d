"""The PINNs of networks.py give their authors' loss and gradient by every route."""

import pytest
import torch
from networks import PINNS

import fosls_fast as ff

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
