"""What is compiled once and used again must give what torch gives, and must not go stale."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cases import SQUARE

import fosls_fast as ff
from fosls_fast._kernels.compiler.trace import Trace
from fosls_fast._lsq import derivatives
from fosls_fast._training import library_terms

X = ff.sample(SQUARE, 40)
ROD, COLD = ff.Interval(0, 1), ff.Dirichlet(0.0)


def bump(x):
    return torch.sin(math.pi * x).prod(1)


def steady(conductivity=1.0, source=5.0, boundary=COLD):
    return ff.Diffusion(SQUARE, conductivity, source=source, boundary=boundary)


def transient(domain, conductivity=1.0, boundary=COLD, initial=bump):
    return ff.Heat(domain, conductivity, boundary=boundary, initial=initial, duration=0.2)


def assert_same(loss, reference, net, rtol):
    values = [each(net) for each in (loss, reference)]
    slopes = [torch.autograd.grad(value, list(net.parameters())) for value in values]
    actual, exact = map(torch.nn.utils.parameters_to_vector, slopes)
    torch.testing.assert_close(*values, rtol=rtol, atol=0)
    assert (actual - exact).norm() <= rtol * exact.norm()


ALIGNED = ff.FieldAligned(
    lambda x: 1 + x.flip(1), ff.Nonlinear(lambda x, u: 9 * (1 + u**2) ** 1.25)
)
NONLINEAR = {
    "conductivity": (ff.FoslsLoss, steady(ff.Nonlinear(lambda x, u: 1 + u**2 + np.sin(x[:, 0])))),
    "source": (ff.EigenframeLoss, steady(source=ff.Nonlinear(lambda x, u: u.exp()))),
    "aligned": (ff.FoslsLoss, steady(ALIGNED)),
    "radiation": (ff.FoslsLoss, steady(20.0, 1e5, ff.Radiation(0.8, 300.0))),
    "second order": (
        ff.HeatLoss,
        transient(SQUARE, ff.Nonlinear(lambda x, t, u: 1 + u**2 + t * x[:, 0]), ff.Robin(2, 0.0)),
    ),
}


@pytest.mark.parametrize("name", NONLINEAR)
def test_nonlinear_losses_take_one_pass(name, net_for):
    kind, problem = NONLINEAR[name]
    loss, reference = kind(problem, 100), kind(problem, 100, backend="reference")
    net = net_for(loss)
    assert loss.objective.capturable(net) and not reference.objective.capturable(net)
    assert_same(loss, reference, net, 1e-7)  # the reference takes finite differences
    for k in range(len(loss.objective.terms)):
        jacobians = [x.objective.jacobian(net, k, [*net.parameters()]) for x in (loss, reference)]
        for actual, exact in zip(*jacobians, strict=True):
            assert (actual - exact).norm() <= 1e-6 * exact.norm()
    assert loss.objective.capturable(net.float())
    assert_same(loss, reference, net, 1e-5)


@pytest.mark.parametrize(
    "problem",
    [
        steady(ff.Nonlinear(lambda x, u: 1 + np.asarray(u) ** 2)),
        steady(20.0, 1e-2, ff.Radiation(0.8, 300.0)),  # float32 cannot resolve u about 300
    ],
)
def test_what_one_pass_cannot_do_stays_in_float64(problem, net_for):
    loss, reference = (ff.FoslsLoss(problem, 100, backend=b) for b in ("auto", "reference"))
    assert_same(loss, reference, net := net_for(loss).float(), 1e-5)
    assert not loss.objective.capturable(net)


def test_nonlinear_data_may_change_and_are_still_checked(net_for):
    law = SimpleNamespace(slope=1.0)
    problem = steady(ff.Nonlinear(lambda x, u: 1 + law.slope * u**2))
    loss, reference = (ff.FoslsLoss(problem, 100, backend=b) for b in ("auto", "reference"))
    net = net_for(loss)
    for law.slope in (1.0, 3.0):  # noqa: B020
        assert_same(loss, reference, net, 1e-7)
    law.slope = -1e9
    with pytest.raises(ValueError, match="conductivity is not positive at"):
        loss(net)


@pytest.mark.parametrize(
    ("kind", "problem"),
    [
        (ff.FoslsLoss, steady(ff.FieldAligned(lambda x: 1 + x.flip(1), 1e9))),
        (ff.HeatLoss, transient(SQUARE, lambda x: 1 + x[:, 0])),
        (ff.HeatLoss, transient(ROD, boundary=ff.Robin(5, 0.0), initial=1.0)),
        (ff.FoslsLoss, transient(ROD, boundary=ff.Neumann(lambda x, t: t.sin()))),
    ],
)
def test_new_points_get_the_same_rows_without_autograd(kind, problem, net_for, monkeypatch):
    loss, reference = kind(problem, 100), kind(problem, 100, backend="reference")
    for _ in range(2):
        reference.resample()
        with monkeypatch.context() as patch:
            patch.delattr(library_terms, "linearise")
            patch.delattr(derivatives, "derive")
            loss.resample()
        assert_same(loss, reference, net_for(loss), 1e-10)


def test_tensors_with_a_row_for_each_point_join_the_pass(net_for, grad, agree):
    """As many points as units, so that weights look like data."""
    target, mask, columns = X[:, 0].cos(), X[:, 1] > 0.5, X.exp()

    def rows(u, u_x):
        return torch.where(mask, u[:, 0] - target, (torch.cat([u_x, columns], 1) ** 2).sum(1))

    loss = ff.ResidualLoss({"r": ff.Residual(lambda x, j: rows(j.value, j.d(0)), X)})
    net, x = net_for(loss, 40, 40), X.clone().requires_grad_()
    for _ in range(4):
        target += 1
        agree(loss, net, {"r": rows(u := net(x), grad(u, x)[:, :1]).square().mean()}, rtol=1e-12)
    assert loss.objective.capturable(net)


SHIFT = 0.0


def shifted(u):
    return u - SHIFT


def changing(kind, monkeypatch):
    """A function of u, and a way to make it u - 1."""
    number, tensor, single = 0.0, torch.zeros((), dtype=torch.float64), torch.zeros(())
    holder, items = SimpleNamespace(shift=0.0), [0.0]

    def rebind():
        nonlocal number
        number = 1.0

    return {
        "closure": (lambda u: u - number, rebind),
        "global": (lambda u: shifted(u), lambda: monkeypatch.setitem(globals(), "SHIFT", 1.0)),
        "tensor": (lambda u: u - tensor, lambda: tensor.data.add_(1)),
        "cast": (lambda u: u - single, lambda: single.add_(1)),
        "computed": (lambda u: u - tensor.abs(), lambda: tensor.add_(1)),
        "item": (lambda u: u - float(tensor), lambda: tensor.add_(1)),
        "attribute": (lambda u: u - holder.shift, lambda: setattr(holder, "shift", 1.0)),
        "list": (lambda u: u - items[0], lambda: items.insert(0, 1.0)),
    }[kind]


@pytest.mark.parametrize(
    "kind", ["closure", "global", "tensor", "cast", "computed", "item", "attribute", "list"]
)
def test_a_residual_is_traced_again_unless_it_cannot_have_changed(kind, net_for, monkeypatch):
    function, change = changing(kind, monkeypatch)
    loss = ff.ResidualLoss({"r": ff.Residual(lambda x, j: function(j.value), X)})
    net, traces, trace = net_for(loss), [], Trace.__init__
    monkeypatch.setattr(Trace, "__init__", lambda *arguments: traces.append(trace(*arguments)))
    for _ in range(5):
        torch.testing.assert_close(loss(net), net(X).square().mean())
    assert len(traces) == (2 if kind in ("closure", "global", "tensor") else 5)
    net[1] = torch.nn.Sigmoid()
    for _ in range(3):
        torch.testing.assert_close(loss(net), net(X).square().mean())
    change()
    torch.testing.assert_close(loss(net), (net(X) - 1).square().mean())


@pytest.mark.parametrize(
    ("affine", "reaction"),
    [
        (True, lambda u: 3 * u - 1),
        (False, lambda u: u * u),
        (False, lambda u: u + u.floor()),
        (False, lambda u: u + u.detach()),
        (False, lambda u: u.clamp(max=1e12)),
    ],
)
def test_affine_rows_are_built_once_and_follow_all_changes(affine, reaction, net_for, grad, agree):
    def pde(x, j, f):
        return torch.cat([j.d(1) - x[:, :1] * j.d(0, 0) + reaction(j.value), j.d(0) - f], 1)

    source = X[:, :1].cos().float()
    loss = ff.ResidualLoss({"r": ff.Residual(pde, X, data=source)})
    net, x = net_for(loss), X.clone().requires_grad_()
    for step in range(5):
        loss.weights["r"] = 1 + step // 2
        source.data += step == 3
        u_x, u_t = grad(u := net(x), x).split(1, 1)
        rows = [u_t - x[:, :1] * grad(u_x, x)[:, :1] + reaction(u), u_x - source]
        agree(loss, net, {"r": torch.cat(rows, 1).square().sum(1).mean()}, loss.weights, 1e-12)
        assert ("LossAndGradient" in loss(net).grad_fn.name()) == (affine and step < 3)
