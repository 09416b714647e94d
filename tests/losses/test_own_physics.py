"""A user's own residuals."""

import pytest
import torch
from cases import SQUARE

import fosls_fast as ff

INSIDE = ff.sample(SQUARE, 60)


@pytest.mark.parametrize("reaction", [lambda u: 2 * u, lambda u: u**3, torch.relu, torch.sin])
def test_against_nested_autograd(reaction, net_for, grad, agree):
    def pde(x, jet):
        curvature = jet.second[:, 0, 0] - x[:, 0] * jet.second[:, 0, 1]
        return torch.stack([curvature + reaction(jet.value[:, 1]), jet.first[:, 1, 0] - 1], 1)

    def wall(x, jet, normals):
        return (jet.first[:, 0] * normals).sum(1)

    edge, normals = ff.sample_boundary(SQUARE, 40)["ymin"]
    residuals = {
        "pde": ff.Residual(pde, INSIDE, second=[(1, 1), (0, 1)]),
        "wall": ff.Residual(wall, edge, weight=3, data=normals),
    }
    loss = ff.ResidualLoss(residuals, outputs=2)
    net, x, edge = net_for(loss), INSIDE.clone().requires_grad_(), edge.clone().requires_grad_()
    u, v = net(x).unbind(1)
    bend = grad(grad(u, x)[:, 1], x)
    first = bend[:, 1] - x[:, 0] * bend[:, 0] + reaction(v)
    truth = {
        "pde": (first**2 + (grad(v, x)[:, 0] - 1) ** 2).mean(),
        "wall": grad(net(edge)[:, 0], edge)[:, 1].square().mean(),
    }
    agree(loss, net, truth, {"wall": 3}, 1e-12)


@pytest.mark.parametrize(
    ("function", "linear"),
    [
        (lambda x, jet: 1e9 * jet.first[:, 0, 0] - x[:, 0] * jet.value[:, 0] + 300, True),
        (lambda x, jet: jet.value.clamp(max=500), False),
        (lambda x, jet: jet.value.sqrt(), False),
    ],
)
def test_linear_rows_are_built_once(function, linear, net_for):
    calls = []

    def counted(x, jet):
        calls.append(x)
        return function(x, jet)

    loss = ff.ResidualLoss({"r": ff.Residual(counted, INSIDE)})
    calls.clear()
    loss(net_for(loss))
    assert bool(calls) != linear


def test_points_from_a_function_are_resampled(net_for):
    residual = ff.Residual(lambda x, jet: jet.value, lambda seed: ff.sample(SQUARE, 9, seed=seed))
    loss = ff.ResidualLoss({"r": residual})
    before = loss(net_for(loss))
    loss.resample()
    assert loss(net_for(loss)) != before


@pytest.mark.parametrize(
    ("function", "options", "reason"),
    [
        (lambda x, jet: jet.value - x[:, 0], {}, r"shape \[60, 60\]"),
        (lambda x, jet: jet.value - jet.value.mean(), {}, "mixes points"),
        (lambda x, jet: jet.value.detach(), {}, "torch alone"),
        (lambda x, jet: jet.value - (x[:, :1] - 0.5).log(), {}, "not finite"),
        (lambda x, jet: jet.value**2, {"linear": True}, "not affine"),
        (lambda x, jet: jet.value, {"second": [(0, 2)]}, "second"),
        (lambda x, jet: jet.value, {"weight": -1}, "weight"),
        (lambda x, jet, data: jet.value, {"data": [1, 2]}, "a row for each"),
    ],
)
def test_bad_residuals(function, options, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        ff.ResidualLoss({"r": ff.Residual(function, INSIDE, **options)})


def test_two_rows_at_two_points_are_no_mistake_of_broadcasting(net_for):
    ends = torch.tensor([[0.0], [1.0]]).double()
    loss = ff.ResidualLoss({"r": ff.Residual(lambda x, jet: jet.value, ends)}, outputs=2)
    net = net_for(loss)
    torch.testing.assert_close(loss(net), net(ends).square().sum() / 2)
    for mistake in lambda x, jet: jet.value[:, :1] - x[:, 0], lambda x, jet: x - jet.value[:, 0]:
        with pytest.raises(ValueError, match=r"shape \[2, 2\]"):
            ff.ResidualLoss({"r": ff.Residual(mistake, ends)}, outputs=2)


def test_what_holds_at_one_point_of_many_is_seen(net_for):
    x = torch.arange(2000.0).double()[:, None] / 2000

    def spot(x, jet):
        return torch.where(x == 0.5, jet.value**2, jet.value) - 1

    loss = ff.ResidualLoss({"r": ff.Residual(spot, x)})
    net = net_for(loss)
    truth = spot(x, ff.jet(net, x)).square().mean()
    torch.testing.assert_close(loss(net), truth, rtol=1e-12, atol=0)
    with pytest.raises(ValueError, match="not finite"):
        ff.ResidualLoss({"r": ff.Residual(lambda x, jet: jet.value - 1 / (x - 0.5), x)})


def test_an_error_in_a_function_names_its_residual():
    with pytest.raises(IndexError, match="residual 'r'.*second="):
        ff.ResidualLoss({"r": ff.Residual(lambda x, jet: jet.second[:, 0, 0], INSIDE)})
