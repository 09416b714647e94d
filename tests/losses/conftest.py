import pytest
import torch

import fosls_fast as ff


@pytest.fixture
def net_for():
    """A seeded float64 network that fits a loss."""

    def make(loss, *hidden, seed=0):
        torch.manual_seed(seed)
        return ff.MLP([loss.inputs, *(hidden or (16, 16)), loss.outputs]).double()

    return make


@pytest.fixture
def trained(net_for):
    """The solution that a loss trains to."""

    def run(loss, iterations=100, hidden=(16, 16)):
        net = net_for(loss, *hidden).float()
        ff.train(net, loss, iterations)
        return loss.solution(net)

    return run


@pytest.fixture
def grad():
    """The gradient [N, D] of values [N], by nested autograd."""
    return lambda y, x: torch.autograd.grad(y.sum(), x, create_graph=True)[0]


@pytest.fixture
def agree():
    """Check a loss's terms, its total and its parameter gradient against the true terms."""

    def check(loss, net, truth, weights=None, rtol=1e-9):
        terms = loss.terms(net)
        assert set(terms) == set(truth)
        for name in truth:
            torch.testing.assert_close(terms[name], truth[name], rtol=rtol, atol=0)
        total = sum((weights or {}).get(name, 1) * term for name, term in truth.items())
        torch.testing.assert_close(loss(net), total, rtol=rtol, atol=0)
        actual, expected = (
            torch.nn.utils.parameters_to_vector(torch.autograd.grad(v, list(net.parameters())))
            for v in (loss(net), total)
        )
        assert (actual - expected).norm() < 100 * rtol * expected.norm()

    return check
