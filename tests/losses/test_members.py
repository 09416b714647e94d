"""`weights`, `pointwise`, `model` and `residuals=`; any module; pickles; the default device."""

import copy
import io
import pickle

import cases
import pytest
import torch
from cases import SQUARE
from torch import nn

import fosls_fast as ff

PLATE = ff.Diffusion(SQUARE, 2, 100, boundary=ff.Robin(3, 300))
ROD = cases.h4().problem


def growth(x, j):
    return j.d(0) - j.value


def unseeded(seed):
    return torch.rand(20, 2, device="cpu")


def own():
    return ff.ResidualLoss(
        {
            "pde": ff.Residual(growth, unseeded),
            "data": ff.Residual(misfit, [[0.0, 0.5]], weight=3, data=[1.0]),
        }
    )


def misfit(x, j, u):
    return j.value[:, 0] - u


LOSSES = {
    "fosls": lambda: ff.FoslsLoss(PLATE, 50),
    "materials": lambda: ff.FoslsLoss(layered(), 50),
    "heat": lambda: ff.HeatLoss(ROD, 50),
    "eigenframe": lambda: ff.EigenframeLoss(PLATE, 50),
    "own": own,
}
EACH = pytest.mark.parametrize("make", LOSSES.values(), ids=LOSSES)
POSED = pytest.mark.parametrize("make", [*LOSSES.values()][:-1], ids=[*LOSSES][:-1])


def layered():
    half = ff.Material(ff.Box([0, 0], [1, 0.5]), 9)
    return ff.Diffusion(SQUARE, 2, 100, boundary=PLATE.boundary, materials=[half])


class Wrapped(nn.Module):
    """The function of a plain network, behind a `forward` of its own."""

    def __init__(self, net):
        super().__init__()
        self.layers, self.same = nn.ModuleList(net[::2]), torch.eye(net[0].in_features).double()

    def forward(self, x):
        x = x @ self.same
        for layer in self.layers[:-1]:
            x = layer(x).tanh()
        return self.layers[-1](x)


@EACH
def test_weights_may_change_and_outlive_a_draw(make, net_for):
    loss = make()
    net, name = net_for(loss), next(iter(loss.weights))
    loss(net)
    loss.weights[name] = 7.0
    loss.resample()
    expected = sum(loss.weights[name] * part for name, part in loss.terms(net).items())
    torch.testing.assert_close(loss(net), expected)
    other = make()
    other.load_state_dict(loss.state_dict())
    assert other.weights == loss.weights and other.weights[name] == 7
    loss.weights["pdf"] = 1.0
    with pytest.raises(ValueError, match="'pdf', but the terms are"):
        loss(net)


def test_pointwise_rows_are_the_equations(net_for, grad):
    loss, x = ff.EigenframeLoss(PLATE, 50), ff.sample(SQUARE, 9, seed=5).requires_grad_()
    net = net_for(loss)
    rows, (u, tau, phi) = loss.pointwise(net, x), net(x).unbind(1)
    balance = 100 + grad(tau, x)[:, 0] + grad(phi, x)[:, 1]
    truth = [balance, tau - 2 * grad(u, x)[:, 0], phi - 2 * grad(u, x)[:, 1]]
    assert list(rows) == ["balance", "tau", "phi"]
    torch.testing.assert_close(torch.cat([*rows.values()], 1), torch.stack(truth, 1))
    net = net_for(loss := own())
    expected = {"pde": (grad(net(x), x)[:, :1] - net(x)).detach()}
    torch.testing.assert_close(loss.pointwise(net, x), expected)
    means = {name: r.square().sum(1).mean() for name, r in loss.pointwise(net).items()}
    torch.testing.assert_close(means, loss.terms(net))


@POSED
def test_the_model_is_the_solution_and_is_differentiable(make, net_for, grad):
    loss = make()
    net, x = net_for(loss), loss.points[:9].clone().requires_grad_()
    model, d = loss.model(net), loss.problem.dimension
    at = (x[:, :d], x[:, d]) if loss.problem.duration else (x,)
    torch.testing.assert_close(model(x)[:, 0], loss.solution(net)(*at))
    step = torch.tensor([1e-6, 0], dtype=x.dtype)
    slope = (model(x + step) - model(x - step))[:, 0] / 2e-6
    torch.testing.assert_close(grad(model(x), x)[:, 0], slope, rtol=1e-5, atol=1e-5)
    assert list(model.parameters()) == list(net.parameters())
    assert torch.autograd.grad(model(x).sum(), net[0].weight)[0].any()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["fosls", "heat", "materials"])
def test_residuals_see_u_in_the_users_units(name, net_for, grad, agree):
    plain = LOSSES[name]()
    net, x = net_for(plain), plain.points[::7].clone().requires_grad_()
    probes = ff.Residual(lambda x, j: j.d(0, 0) * j.d(1) + j.value - 300, x, weight=0.5)
    loss = type(plain)(plain.problem, 50, residuals={"probes": probes})
    u = plain.model(net)(x)[:, 0]
    du = grad(u, x)
    rows = grad(du[:, 0], x)[:, 0] * du[:, 1] + u - 300
    agree(loss, net, plain.terms(net) | {"probes": rows.square().mean()}, loss.weights)


def test_a_probe_fixes_the_level_that_no_side_does(net_for):
    sides = {"xmin": ff.Neumann(-4), "xmax": ff.Neumann(4)}
    probe = ff.Residual(lambda x, j: j.value - 3, [[0.0]])
    rod = ff.Diffusion(ff.Interval(0, 1), 2, boundary=sides)
    loss = ff.FoslsLoss(rod, 50, residuals={"probe": probe})
    ff.train(net := net_for(loss, 8), loss, 30)
    assert loss.solution(net)([0.0, 1.0]).tolist() == pytest.approx([3, 5], abs=1e-3)
    with pytest.raises(ValueError, match="'balance', which is one of the loss's own"):
        ff.FoslsLoss(rod, 50, residuals={"balance": probe})


@POSED
def test_any_module_gives_the_same_loss_and_solution(make, net_for, tmp_path):
    loss = make()
    net, x, d = net_for(loss), loss.points, loss.problem.dimension
    at = (x[:, :d], x[:, d]) if loss.problem.duration else (x,)
    torch.testing.assert_close(loss(wrapped := Wrapped(net)), loss(net))
    plain, solution = loss.solution(net), loss.solution(wrapped)
    history = ff.train(wrapped, loss, 2)  # which must not reach the solutions
    assert history.losses[-1] < history.losses[0]
    torch.testing.assert_close(solution(*at), plain(*at))
    torch.testing.assert_close(solution.flux(*at), plain.flux(*at))
    torch.testing.assert_close(solution.residuals[0].values, plain.residuals[0].values)
    with pytest.raises(ValueError, match=r"cannot be saved.*Wrapped"):
        solution.save(tmp_path / "u")


def through_torch(loss):
    torch.save(loss, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@EACH
@pytest.mark.parametrize(
    "again", [copy.deepcopy, lambda loss: pickle.loads(pickle.dumps(loss)), through_torch]
)
def test_a_copy_is_the_same_loss_with_a_life_of_its_own(make, again, net_for):
    loss = make()
    net, name = net_for(loss), next(iter(loss.weights))
    loss.resample()
    loss.weights[name] = 2.0
    value, other = loss(net), again(loss)
    assert other(net) == value
    other.resample()
    other.weights[name] = 3.0
    assert other(net) != loss(net) == value


@EACH
@pytest.mark.parametrize("optimizer", [None, torch.optim.Adam])
def test_the_default_device_changes_nothing(make, optimizer):
    def run(device):
        torch.manual_seed(0)
        with torch.device(device):
            loss = make()
        net = ff.MLP([loss.inputs, 8, loss.outputs])
        with torch.device(device):
            loss.resample()
            x = ff.sample(SQUARE, 5), ff.sample_boundary(SQUARE, 8)["xmin"].points
            found = [*x, ff.train(net, loss, 2, optimizer).losses, loss.terms(net)]
            found += [loss.pointwise(net, x[0]), loss.model(net)(x[0].float())]
            solution = None if make is own else loss.solution(net)
        return [*found, solution and solution.residuals[0].values]

    torch.testing.assert_close(run("meta"), run("cpu"))


def test_pretraining_under_another_default_device():
    rod = ff.Heat(ff.Interval(0, 1), 1, boundary=ff.Neumann(0), initial=2, duration=1)
    with torch.device("meta"):
        loss = ff.HeatLoss(rod, 20, ansatz=ff.pretrain(rod, (6,), 1e-4, points=64))
    assert loss(ff.MLP([loss.inputs, 4, 1])).isfinite()
