"""Levenberg-Marquardt."""

import cases
import pytest
import torch

import fosls_fast as ff
from fosls_fast._training import marquardt

LOSS = ff.FoslsLoss(cases.s5().problem, 200)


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
    monkeypatch.setattr(marquardt, "ENTRIES", 1)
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
    with pytest.raises(ValueError, match="at most 15,000.*Adam.*LBFGS"):
        ff.train(net_for(LOSS, 128, 128), LOSS)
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
