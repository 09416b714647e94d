"""`train`: exact and sketched Gauss-Newton, and torch's optimisers."""

import copy
import time

import cases
import pytest
import torch
from manufactured import error
from networks import PINNS

import fosls_fast as ff
from fosls_fast._training.methods import base, marquardt, sketched

LOSS = ff.FoslsLoss(cases.s5().problem, 200)
SMALL, LARGE = (16, 16), (64, 64)
METHODS = {"exact": (SMALL, None), "sketched": (LARGE, None), "Adam": (SMALL, torch.optim.Adam)}
EACH_METHOD = pytest.mark.parametrize(("hidden", "optimizer"), METHODS.values(), ids=METHODS)
X = torch.linspace(-1, 1, 40).double()[:, None]


def test_history_is_the_falling_loss(net_for):
    net = net_for(LOSS)
    first = LOSS(net).item()
    history = ff.train(net, LOSS, 12)
    assert (history.reason, len(history.losses)) == ("iterations", 13)
    assert history.losses == sorted(history.losses, reverse=True)
    assert history.losses[::12] == pytest.approx([first, LOSS(net).item()], rel=1e-10)


def test_reasons_to_stop(net_for):
    early = ff.train(net_for(LOSS), LOSS, tol=1e-3)
    assert early.reason == "tol" and early.losses[-1] <= 1e-3 < early.losses[-2]
    assert ff.train(net_for(LOSS), LOSS, max_seconds=1e-9).reason == "max_seconds"
    assert ff.train(net_for(LOSS), LOSS, 1, max_seconds=torch.inf).reason == "iterations"


def test_the_output_layer_alone_reaches_its_least_squares_solution():
    x = torch.linspace(-1, 1, 40).double()[:, None]
    loss = ff.ResidualLoss({"fit": ff.Residual(lambda x, jet: jet.value - x.exp(), x)})
    torch.manual_seed(0)
    net = ff.MLP([1, 3, 1]).double()
    hidden = net[0].requires_grad_(False).weight.clone()
    basis = torch.cat([net[:-1](x), x**0], 1)
    least = (basis @ torch.linalg.lstsq(basis, x.exp()).solution - x.exp()).square().mean()
    history = ff.train(net, loss, 200)
    assert history.reason == "stalled" and torch.equal(net[0].weight, hidden)
    assert history.losses[-1] == pytest.approx(least.item(), rel=1e-9)


def test_blocks_and_back_ends_agree(monkeypatch, net_for):
    expected = ff.train(net_for(LOSS), LOSS, 4).losses
    monkeypatch.setattr(base, "ENTRIES", 1)
    reference = ff.FoslsLoss(LOSS.problem, 200, backend="reference")
    assert ff.train(net_for(LOSS), reference, 4).losses == pytest.approx(expected, rel=1e-8)


def test_training_resumes_from_state_dicts(net_for, tmp_path):
    loss, net = ff.FoslsLoss(LOSS.problem, 200), net_for(LOSS)
    loss.resample()
    damping = ff.train(net, loss, 3).damping
    torch.save([net.state_dict(), loss.state_dict(), damping], tmp_path / "checkpoint.pt")
    expected = ff.train(net_for(loss), loss, 7).losses[3:]

    loss, net = ff.FoslsLoss(LOSS.problem, 200), net_for(LOSS, seed=1)
    weights, points, damping = torch.load(tmp_path / "checkpoint.pt")
    net.load_state_dict(weights)
    loss.load_state_dict(points)
    assert ff.train(net, loss, 4, damping=damping).losses == pytest.approx(expected, rel=1e-10)


def test_an_interrupt_keeps_the_best_parameters(monkeypatch, net_for):
    expected, step = ff.train(net_for(LOSS), LOSS, 1).losses[-1], marquardt.Marquardt.step

    def interrupted(self):
        step(self)
        raise KeyboardInterrupt

    monkeypatch.setattr(marquardt.Marquardt, "step", interrupted)
    net = net_for(LOSS)
    with pytest.raises(KeyboardInterrupt):
        ff.train(net, LOSS)
    assert LOSS(net).item() == pytest.approx(expected)


def test_the_progress_bar_shows_the_loss(net_for, capsys):
    history = ff.train(net_for(LOSS), LOSS, 2, progress=True)
    assert f"loss {history.losses[-1]:.2e}" in capsys.readouterr().err


def test_refusals(net_for):
    with pytest.raises(ValueError, match="holds none"):
        ff.train(net_for(LOSS), LOSS, 1, torch.optim.Adam(net_for(LOSS).parameters()))
    with pytest.raises(TypeError, match="optimizer must be"):
        ff.train(net_for(LOSS), LOSS, 1, "adam")
    with pytest.raises(TypeError, match="callback must be"):
        ff.train(net_for(LOSS), LOSS, callback=3)
    with pytest.raises(ValueError, match="nothing to train"):
        ff.train(net_for(LOSS).requires_grad_(False), LOSS)
    with pytest.raises(TypeError, match="loss must be"):
        ff.train(net_for(LOSS), lambda net: 0)
    broken = net_for(LOSS)
    broken[0].bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="finite"):
        ff.train(broken, LOSS)


def test_training_inside_inference_mode(net_for):
    net = net_for(LOSS)
    with torch.inference_mode():
        history = ff.train(net, LOSS, 2)
    assert history.losses == ff.train(net_for(LOSS), LOSS, 2).losses


def test_a_large_network_trains_to_the_solution(net_for):
    case = cases.s2(1e9)
    loss = ff.FoslsLoss(case.problem, 2048)
    net = net_for(loss, 100, 100, 100).float()
    history = ff.train(net, loss, 50)
    assert history.losses == sorted(history.losses, reverse=True)
    assert history.losses[-1] == pytest.approx(loss(net).item(), rel=1e-3)
    assert error(loss.solution(net), case) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "iterations", "target"), [("N4", 120, 1e-4), ("N5-fourier", 35, 1e-2)]
)
def test_usual_networks(name, iterations, target):
    pinn = PINNS[name]()
    ff.train(pinn.net, pinn.loss(), iterations)
    assert pinn.error() < target


def test_a_million_parameters(net_for):
    loss = ff.ResidualLoss({"fit": ff.Residual(lambda x, j: j.value - x.exp(), X, linear=True)})
    history = ff.train(net_for(loss, 1000, 1000).float(), loss, 9)
    assert history.losses[-1] < 1e-3 * history.losses[0]


@pytest.mark.parametrize("kept", [True, False])
def test_a_kept_jacobian_gives_the_exact_damped_step(kept, monkeypatch, net_for):
    """Without it the step has nearly the same effect, but is several times as long."""
    monkeypatch.setattr(sketched, "KEPT_BYTES", kept << 30)
    monkeypatch.setattr(sketched, "SLACK", 1e-9)
    monkeypatch.setattr(sketched, "REFINEMENTS", 40)
    loss = ff.ResidualLoss({"fit": ff.Residual(lambda x, j: j.d(0) - x.exp(), X, weight=3)})
    method = sketched.Sketched(net := net_for(loss, *LARGE), loss, torch.inf, None)
    method.resume()
    sketch, damping = method._sketch(), 1e-4
    normal = sketch.matrix.T @ sketch.matrix
    factor = method.factorise(normal, normal.diagonal() + damping)
    step, change = method._cancel(sketch, factor, damping, sketch.r, 0.0)
    r, matrix = loss.objective.jacobian(net, 0, method.parameters)
    exact = -matrix.T @ torch.linalg.solve(matrix @ matrix.T + damping * torch.eye(len(r)), r)
    torch.testing.assert_close(change, matrix @ step)
    assert (change - matrix @ exact).norm() < 0.05 * r.norm()
    assert (step - exact).norm() < 1e-6 * exact.norm() if kept else step.norm() > 2 * exact.norm()


def test_a_sketch_ends_at_the_least_squares_solution_of_noisy_data():
    torch.manual_seed(0)
    x, net = torch.randn(3000, 300), torch.nn.Linear(300, 1)  # float32, and no MLP
    y = x @ torch.randn(300, 1) / 10 + torch.randn(3000, 1)
    loss = ff.ResidualLoss({"fit": ff.Residual(lambda x, j, y: j.value - y, x, data=y)})
    basis = torch.cat([x, y**0], 1).double()
    least = (basis @ torch.linalg.lstsq(basis, y.double()).solution - y).square().mean()
    method = sketched.Sketched(net, loss, torch.inf, None)
    method.resume()
    while method.iterations < 40 and method.advance(1):
        pass
    assert method.value == pytest.approx(least.item(), rel=1e-5)


@pytest.mark.parametrize("hidden", [SMALL, LARGE])
@pytest.mark.parametrize("size", [1.0, 400.0])
def test_coefficients_are_trained_too(hidden, size, net_for):
    k = torch.nn.Parameter(torch.tensor(3 * size))
    residuals = {
        "pde": ff.Residual(lambda x, j: j.d(0) - k / size * j.value, X),
        "data": ff.Residual(lambda x, j: j.value - (x / 2).exp(), X),
    }
    loss = ff.ResidualLoss(residuals)
    ff.train(net_for(loss, *hidden).float(), loss, 30)
    assert k.dtype == torch.float32 and k.item() == pytest.approx(size / 2, rel=1e-3)


@pytest.mark.parametrize("hidden", [SMALL, LARGE])
def test_max_seconds_holds_within_an_iteration(hidden, monkeypatch, net_for):
    """The clock advances by a second with each block of the Jacobian."""
    loss, blocks = ff.FoslsLoss(LOSS.problem, 2000), []
    jacobian, net = loss.objective.jacobian, net_for(loss, *hidden)
    before = copy.deepcopy(net.state_dict())
    monkeypatch.setattr(base, "ENTRIES", 1)
    monkeypatch.setattr(time, "perf_counter", lambda: len(blocks))
    monkeypatch.setattr(loss.objective, "jacobian", lambda *a: blocks.append(1) or jacobian(*a))
    history = ff.train(net, loss, max_seconds=2.5, damping=1.0)
    assert (history.reason, history.seconds, len(history.losses)) == ("max_seconds", 3, 1)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


@EACH_METHOD
def test_a_callback_sees_the_network_and_may_stop_training(hidden, optimizer, net_for):
    net, seen = net_for(LOSS, *hidden).float(), []

    def callback(iteration, value):
        seen.append((iteration, net[0].weight.dtype, LOSS(net).item()))
        return iteration == 3

    history = ff.train(net, LOSS, 10, optimizer, callback)
    assert history.reason == "callback"
    assert seen == [(i, torch.float32, pytest.approx(history.losses[i], 1e-3)) for i in (1, 2, 3)]


@EACH_METHOD
def test_a_callback_may_resample(hidden, optimizer, net_for):
    loss = ff.FoslsLoss(LOSS.problem, 200)
    net = net_for(loss, *hidden)
    history = ff.train(net, loss, 8, optimizer, lambda *_: loss.resample())
    assert loss.state_dict()["draws"] == 8 and loss(net) < 0.9 * history.losses[0]


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.Adam,
        lambda parameters: torch.optim.SGD(parameters, 1e-3, 0.9),
        lambda parameters: torch.optim.LBFGS(parameters, max_iter=3, line_search_fn="strong_wolfe"),
    ],
)
def test_an_optimizer_takes_the_steps_of_a_plain_loop(make, net_for):
    nets, expected = [net_for(LOSS), net_for(LOSS)], []
    plain, given = (make(net.parameters()) for net in nets)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in (plain, given)]

    def closure():
        plain.zero_grad()
        (value := LOSS(nets[0])).backward()
        return value

    for _ in range(6):
        expected.append(plain.step(closure).item())
        schedules[0].step()
    history = ff.train(nets[1], LOSS, 6, given, lambda *_: schedules[1].step())
    assert history.losses == pytest.approx([*expected, LOSS(nets[0]).item()], rel=1e-9)
    assert given.state_dict()["param_groups"] == plain.state_dict()["param_groups"]


def test_a_class_of_optimizer_gets_the_coefficients(net_for):
    c = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
    loss = ff.ResidualLoss({"fit": ff.Residual(lambda x, j: j.value + c - 5, X)})
    ff.train(net_for(loss), loss, 1, torch.optim.Adam)
    assert c.item() == pytest.approx(1e-3)


def test_divergence_is_reported(net_for):
    with pytest.warns(UserWarning, match="diverged"):
        history = ff.train(net_for(LOSS), LOSS, 999, lambda p: torch.optim.SGD(p, 1e6))
    assert history.reason == "diverged" and len(history.losses) < 999
