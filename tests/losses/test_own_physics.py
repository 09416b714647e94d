"""A user's own residuals."""

import numpy as np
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


def test_rows_said_to_be_linear_are_built_once(net_for):
    calls = []

    def counted(x, jet):
        calls.append(x)
        return 1e9 * jet.first[:, 0, 0] - x[:, 0] * jet.value[:, 0] + 300

    once, always = (
        ff.ResidualLoss({"r": ff.Residual(counted, INSIDE, linear=flag)}) for flag in (True, None)
    )
    calls.clear()
    value = once(net_for(once))
    assert not calls
    torch.testing.assert_close(value, always(net_for(once)))


def slope(u, x):
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0][:, :1]


# Functions of x, u, u_x, the network and a trainable scalar.
KINDS = {
    "coefficient": lambda x, u, u_x, net, c: c * u_x - c.exp(),
    "network": lambda x, u, u_x, net, c: u - net(x + 1),
    "autograd": lambda x, u, u_x, net, c: slope((1 + x[:, :1] * u) * u_x, x),
    "cumsum": lambda x, u, u_x, net, c: c * u_x.cumsum(0) - u,
    "mean": lambda x, u, u_x, net, c: u - u.mean(),
    "detached weights": lambda x, u, u_x, net, c: u.detach().cumsum(0).cos() * u_x * c,
    "closure": lambda x, u, u_x, net, c: u * u_x - INSIDE[:, :1].to(u),
    "count": lambda x, u, u_x, net, c: u_x / len(x) ** 0.5,
}


@pytest.mark.parametrize("kind", KINDS)
def test_whatever_a_residual_reads_it_is_what_is_minimised(kind):
    torch.manual_seed(0)
    net, c = ff.MLP([2, 6, 1]).double(), torch.tensor(0.7).double().requires_grad_()
    residual = ff.Residual(lambda x, j: KINDS[kind](x, j.value, j.d(0), net, c), INSIDE, weight=3)
    loss, x = ff.ResidualLoss({"r": residual}), INSIDE.clone().requires_grad_()
    objective, parameters = loss.objective, [*net.parameters(), c]
    for _ in range(2):
        rows = KINDS[kind](x, net(x), slope(net(x), x), net, c)[:, 0] * (3 / len(x)) ** 0.5
        matrix = torch.stack([gradient(row, parameters) for row in rows])
        torch.testing.assert_close(loss(net), rows.square().sum())
        torch.testing.assert_close(gradient(loss(net), parameters), 2 * rows @ matrix)
        some = torch.tensor([7, 3, 41])
        actual = objective.jacobian(net, 0, parameters, some)
        torch.testing.assert_close(actual, (rows[some], matrix[some]))
        c.detach().mul_(2)
    assert any(p is c for p in objective.parameters(net)) == bool(matrix[:, -1].any())


def gradient(scalar, parameters):
    parts = torch.autograd.grad(scalar, parameters, retain_graph=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


@pytest.mark.parametrize(
    "source",
    [lambda x: torch.from_numpy(np.sin(x.numpy()[:, 0])), lambda x: (x @ INSIDE[0]).sin()],
    ids=["numpy", "float64"],
)
def test_sources_that_need_float64_on_the_cpu(source):
    net = ff.MLP([2, 6, 1])
    loss = ff.ResidualLoss({"r": ff.Residual(lambda x, j: j.value[:, 0] - source(x), INSIDE)})
    truth = (net(INSIDE.float())[:, 0] - source(INSIDE)).square().mean()
    torch.testing.assert_close(loss(net), truth.float())


def test_train_finds_a_coefficient():
    torch.manual_seed(0)
    x, rate = torch.linspace(0, 1, 30)[:, None], torch.nn.Parameter(torch.tensor(1.0))
    residuals = {
        "ode": ff.Residual(lambda x, j: j.d(0) + rate * j.value, x),
        "data": ff.Residual(lambda x, j, u: j.value - u, x[::5], data=torch.exp(-2.5 * x[::5])),
    }
    ff.train(ff.MLP([1, 8, 1]), ff.ResidualLoss(residuals), 40)
    assert rate.item() == pytest.approx(2.5, rel=1e-3)


def test_data_follow_their_points(net_for):
    def draw(seed):
        return ff.sample(SQUARE, 9, seed=seed)

    def misfit(x, jet, data):
        return jet.value * (x - data)

    loss = ff.ResidualLoss({"r": ff.Residual(misfit, draw, data=draw)})
    loss.resample()
    assert loss(net_for(loss)) == 0
    ff.ResidualLoss({"r": ff.Residual(misfit, draw, data=torch.ones(9, 2))}).resample()
    with pytest.raises(ValueError, match="data belong to the old ones"):
        ff.ResidualLoss({"r": ff.Residual(misfit, draw, data=draw(0))}).resample()


def test_weights_of_points_can_be_changed_and_trained(net_for):
    weights = torch.nn.Parameter(torch.ones(len(INSIDE), 1))
    loss = ff.ResidualLoss({"r": ff.Residual(lambda x, j, w: w * j.value, INSIDE, data=weights)})
    net = net_for(loss)
    for _ in range(2):
        truth = (weights * net(INSIDE)).square().mean()
        torch.testing.assert_close(gradient(loss(net), [weights]), gradient(truth, [weights]))
        weights.detach().mul_(3)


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
        (lambda x, jet: jet.value.cumsum(0), {"linear": True}, "each point alone"),
        (
            lambda x, jet: jet.value * torch.ones(1, requires_grad=True),
            {"linear": True},
            "trainable",
        ),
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


def test_a_residual_may_need_its_networks_device():
    other = ff.MLP([2, 3, 1]).to("meta")
    loss = ff.ResidualLoss({"r": ff.Residual(lambda x, j: j.value - ff.jet(other, x).d(0), INSIDE)})
    net, other = ff.MLP([2, 3, 1]).double(), ff.MLP([2, 3, 1]).double()
    x = INSIDE.clone().requires_grad_()
    torch.testing.assert_close(loss(net), (net(x) - slope(other(x), x)).square().mean())
    assert loss.objective.capturable(net)  # both networks are in the one pass
