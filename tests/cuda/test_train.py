"""`train` on a card: captured steps against plain loops, and Gauss-Newton against exact answers."""

import copy

import cases
import pytest
import torch
from manufactured import error
from networks import PINNS

import fosls_fast as ff

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

OPTIMIZERS = {
    "Adam": torch.optim.Adam,
    "AdamW": lambda p: torch.optim.AdamW([{"params": p[:2], "lr": 3e-3}, {"params": p[2:]}]),
    "SGD": lambda p: torch.optim.SGD(p, 1e-3, 0.9),
    "L-BFGS": lambda p: torch.optim.LBFGS(p, max_iter=2, line_search_fn="strong_wolfe"),
}


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with each replay of a graph."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: seen.append(0) or replay(g))
    return seen


def plain_loop(net, loss, optimizer, steps, callback=None):
    def closure():
        optimizer.zero_grad()
        (value := loss(net)).backward()
        return value

    losses = []
    for step in range(1, steps + 1):
        losses.append(optimizer.step(closure).item())
        if callback:
            callback(step, losses[-1])
    return [*losses, loss(net).item()]


@pytest.mark.parametrize("meddle", [False, True])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_graph_takes_the_steps_of_a_plain_loop(make, meddle, replays):
    def run(train):
        torch.manual_seed(0)
        loss = ff.FoslsLoss(cases.s5().problem, 500)
        net = ff.MLP([loss.inputs, 16, 16, loss.outputs]).to("cuda", torch.float64)
        optimizer = make(list(net.parameters()))
        plain_loop(net, loss, optimizer, 1)  # so that its state begins as plain torch leaves it

        def callback(step, value):
            optimizer.param_groups[0]["lr"] *= 0.95
            optimizer.zero_grad()
            if step == 6:
                loss.weights["balance"] = 3.0
            if step == 10:
                loss.resample()
            if step == 16:
                net[0].bias.data = net[0].bias.data / 2

        losses = train(net, loss, optimizer, callback if meddle else None)
        return losses + plain_loop(net, loss, optimizer, 2)

    expected = run(lambda net, loss, o, callback: plain_loop(net, loss, o, 24, callback))
    actual = run(lambda net, loss, o, callback: ff.train(net, loss, 24, o, callback).losses)
    assert actual == pytest.approx(expected, rel=1e-5) and len(replays) >= 15


@pytest.mark.parametrize("name", ["N2", "N3", "N4", "N5-factorised", "N6"])
def test_own_networks_and_residuals(name, replays):
    with torch.device("cuda"):
        first, second = PINNS[name](0.2), PINNS[name](0.2)
        second.net.load_state_dict(first.net.state_dict())
        expected = plain_loop(first.net, first.loss(), torch.optim.Adam(first.parameters), 12)
        actual = ff.train(second.net, second.loss(), 12, torch.optim.Adam).losses
    assert actual == pytest.approx(expected, rel=2e-3)
    assert bool(replays) == (name != "N3")  # causal weights mix the points, which torch does
    torch.testing.assert_close(second.coefficients, first.coefficients)


@pytest.mark.parametrize("hidden", [(16, 16), (128,) * 4], ids=["exact", "sketched"])
@pytest.mark.parametrize("make", [lambda: cases.s2(1e9), cases.r9, cases.r10])
def test_gauss_newton(make, hidden):
    torch.manual_seed(0)
    case = make()
    loss = ff.FoslsLoss(case.problem, 2048)
    net = ff.MLP([loss.inputs, *hidden, loss.outputs]).cuda()
    ff.train(net, loss, 80)
    assert error(loss.solution(net), case) < 1e-4


def test_gauss_newton_finds_a_coefficient():
    with torch.device("cuda"):
        pinn = PINNS["N2"]()
        ff.train(pinn.net, pinn.loss(), 80)
    assert pinn.coefficients[0].exp().item() == pytest.approx(0.01 / torch.pi, rel=1e-3)


def test_cuda_as_the_default_device():
    case = cases.h4()
    with torch.device("cuda"):
        probe = ff.Residual(lambda x, j: j.value - 0.553604, [[1.0, 0.1]])
        loss = ff.HeatLoss(case.problem, 512, residuals={"probe": probe})
        net = ff.MLP([loss.inputs, 16, 16, loss.outputs])
        ff.train(net, loss, 5, torch.optim.Adam)
        ff.train(net, copy.deepcopy(loss), 60)
        u = loss.model(net)(torch.tensor([[0.0, 1.0]]))
        solution = loss.solution(net)
    assert u.is_cuda and u.item() == pytest.approx(0.369556, abs=1e-3)
    assert error(solution, case) < 1e-3
