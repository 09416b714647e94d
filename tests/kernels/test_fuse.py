"""A fused model is the model, in all that autograd can ask of it."""

import copy
import gc
import io
import pickle

import pytest
import torch
from networks import Net, grad
from torch import nn
from torch.utils.checkpoint import checkpoint

import fosls_fast as ff
from fosls_fast._kernels import backend, fusion
from fosls_fast._kernels.compiler.trace import Trace

from .truth import assert_agree, gradient


def bend(net, x):
    return grad(grad(net(x)[:, :1], x)[:, :1], x)


def total(out, net, x):
    """A result with its gradient in the parameters and points."""
    return out, gradient(out.square().sum(), [*net.parameters(), x])


def late(net, x):
    row = bend(net, x)
    with torch.no_grad():
        net.layers[0].weight.mul_(2)
        result = row[:, 1].clone(), torch.tensor(row.tolist(), dtype=row.dtype)
        net.layers[0].weight.div_(2)
    return result


def backward(net, x):
    loss = bend(net, x)[:, 0].square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return x.grad, *[p.grad for p in net.layers[0].parameters()]


def curvature(net, x):
    slope = gradient(bend(net, x).square().sum(), [*net.parameters()], create_graph=True)
    return total(slope, net, x)


def overwritten(net, x):
    u = net(x)
    u[:, 0] *= 3
    row = grad(grad(u, x)[:, 0], x)
    row[:, 0] += 1
    return total(row, net, x)


def anomalies(net, x):
    with torch.autograd.set_detect_anomaly(True):
        return total(bend(net, x)[:, 0], net, x)


def separate(net, x):
    a, b = x[:, :1], x[:, 1:]
    u = net(torch.cat([a, b], 1))[:, :1]
    return total(grad(grad(grad(u, a), a), b), net, x)


def direction(net, x):
    v = torch.zeros_like(x, requires_grad=True)
    product = torch.autograd.grad(grad(net(x), x), x, v, create_graph=True)[0]
    return torch.autograd.grad(product.sum(), v)


def batched(net, x):
    cotangents = torch.arange(4.0 * len(x), dtype=x.dtype).view(2, -1, 2)
    inputs = x, net.layers[0].weight
    return torch.autograd.grad(grad(net(x), x), inputs, cotangents, is_grads_batched=True)


PROGRAMS = {
    "a whole row": lambda net, x: total(bend(net, x), net, x),
    "no graph": lambda net, x: torch.autograd.grad(grad(net(x), x)[:, 1].sum(), x),
    "scaled outside": lambda net, x: total(grad(grad(x * net(2 * x.sin()), x)[:, 0], x), net, x),
    "nonlinear flux": lambda net, x: total(grad((u := net(x)) ** 2 * grad(u, x), x), net, x),
    "twice": lambda net, x: total(bend(lambda y: net(net(y)), x), net, x),
    "plain points": lambda net, x: total(net(x.detach()), net, x),
    "no points": lambda net, x: total(bend(net, x[:0]), net, x),
    "checkpointed": lambda net, x: total(
        bend(lambda y: checkpoint(net, y, use_reentrant=False), x), net, x
    ),
    **{f.__name__: f for f in (late, backward, curvature, overwritten, anomalies, separate)},
    **{f.__name__: f for f in (direction, batched)},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_give_what_they_did(name, monkeypatch):
    monkeypatch.setattr(fusion, "FEW", 0)
    net, x = Net([2, 7, 7, 2]).double(), torch.rand(9, 2).double()
    exact = PROGRAMS[name](net, x.clone().requires_grad_())
    for _ in range(2):  # the second call foresees what the first read
        net.zero_grad()
        actual = PROGRAMS[name](ff.fuse(net, "fused"), x.clone().requires_grad_())
        for a, b in zip(actual, exact, strict=True):
            assert_agree(a, b)


def test_later_steps_take_one_pass_with_only_what_is_read(passes):
    net = ff.fuse(Net([2, 7, 1]))
    for _ in range(2):
        passes.clear()
        for count in (9, 5):
            x = torch.rand(count, 2, requires_grad=True)
            (bend(net, x)[:, 0] if count == 9 else net(x)).sum().backward()
    assert passes == [((), (0,), (0, 0)), ((),)]


def test_a_step_leaves_nothing_for_the_garbage_collector():
    net, x = ff.fuse(Net([2, 7, 2])), torch.rand(9, 2, requires_grad=True)
    gc.collect()
    others = [thing for thing in gc.get_objects() if type(thing) is Trace]  # other tests' fixtures
    gc.disable()
    try:
        for _ in range(3):
            grad((u := net(x)) * grad(u, x), x)[:, 0].sum().backward()
            bend(net, x)
        del u
        assert sum(type(thing) is Trace for thing in gc.get_objects()) == len(others)
    finally:
        gc.enable()


def test_several_arguments_and_results():
    class Pair(Net):
        def forward(self, x, t, shift=0.0):
            out = super().forward(torch.stack([x[:, 0], t + shift], 1))
            return out[:, 0], out[:, 1:]

    net, results = Pair([2, 7, 2]).double(), []
    x, t = torch.rand(9, 1).double().requires_grad_(), torch.rand(9).double().requires_grad_()
    for model in (ff.fuse(net, "fused"), net):
        u, v = model(x, t=t, shift=0.5)
        results.append([v, *total(grad(grad(u, x), x)[:, 0] + grad(v, t), net, x)])
    for actual, exact in zip(*results, strict=True):
        assert_agree(actual, exact)


def test_it_is_the_same_module():
    net, x = Net([2, 7, 1]), torch.rand(9, 2)
    fused = ff.fuse(net)
    assert isinstance(fused, Net) and repr(fused) == repr(net)
    assert [*map(id, fused.parameters())] == [*map(id, net.parameters())]
    torch.save(fused.state_dict(), file := io.BytesIO())
    net.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert not fused.eval().training and not net.training
    for other in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)), ff.fuse(fused)):
        assert type(other) is type(fused)
        assert torch.equal(other(x), fused(x))
    with torch.no_grad():
        assert torch.equal(fused(x[None]), net(x[None]))
    assert_agree(ff.jet(fused, x, backend="fused").first, ff.jet(net, x).first.double())
    assert_agree(ff.fuse(lambda y: net(y), "fused")(x), net(x).double())


def test_a_parameter_changed_before_backward_is_an_error():
    net = ff.fuse(Net([2, 7, 1]))
    u = net(torch.rand(9, 2, requires_grad=True))
    nn.init.zeros_(net.layers[0].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        u.sum().backward()


def test_a_model_that_cannot_be_traced_is_traced_again_in_another_mode(monkeypatch):
    monkeypatch.setattr(backend, "_warned", set())
    net, x = nn.Sequential(nn.Linear(2, 50), nn.Dropout()), torch.rand(9, 2, requires_grad=True)
    fused = ff.fuse(net)
    with pytest.warns(UserWarning, match="the network uses bernoulli"):
        assert (fused(x) == 0).any()
    assert "Entries" in fused.eval()(x).grad_fn.name()


class Own(Net):
    """Takes its derivatives in a tensor that it returns."""

    def forward(self, x):
        x = self.prepare(x)
        return super().forward(x), x


@pytest.mark.parametrize(
    ("prepare", "requires_grad", "reason"),
    [
        (lambda x: x.clone().detach().requires_grad_(), True, "require grad"),
        (lambda x: x.requires_grad_(), False, "require grad"),
        (lambda x: 2 * x, True, "computed from it"),
    ],
)
def test_a_model_with_variables_of_its_own_runs_as_written(
    prepare, requires_grad, reason, monkeypatch
):
    monkeypatch.setattr(backend, "_warned", set())
    net, x, results = Own([2, 7, 1]), torch.rand(9, 2), []
    net.prepare = prepare
    with pytest.warns(UserWarning, match=reason):
        for model in (ff.fuse(net), net):
            u, own = model(x.clone().requires_grad_(requires_grad))
            results.append(grad(u * own, own))
    assert torch.equal(*results)


def test_a_model_may_cast_its_points():
    net, x = Net([2, 7, 1]), torch.rand(9, 2).double().requires_grad_()
    net.forward = lambda x: Net.forward(net, x.requires_grad_().float())
    torch.testing.assert_close(*[bend(m, x).float() for m in (ff.fuse(net, "fused"), net)])


def test_lbfgs_takes_the_same_steps():
    x, results = torch.rand(30, 2).double().requires_grad_(), []
    for wrap in (ff.fuse, lambda net: net):
        net = wrap(Net([2, 7, 1]).double())
        optimiser = torch.optim.LBFGS(net.parameters(), max_iter=5, line_search_fn="strong_wolfe")

        def closure(net=net):
            net.zero_grad()
            (loss := (bend(net, x)[:, :1] + net(x) - x[:, :1]).square().mean()).backward()
            return loss

        optimiser.step(closure)
        results.append(closure())
    torch.testing.assert_close(*results)


@pytest.fixture
def passes(monkeypatch):
    """The derivatives of each forward pass on the kernels. Warnings are given afresh."""
    seen, values = [], Trace.values
    monkeypatch.setattr(Trace, "values", lambda self, keys: seen.append(keys) or values(self, keys))
    monkeypatch.setattr(backend, "_warned", set())
    return seen


def compare(net, loss, *points):
    fused = ff.fuse(net)
    for _ in range(3):
        results = [total(loss(model, *points), net, points[0]) for model in (fused, net)]
        for actual, exact in zip(*results, strict=True):
            assert_agree(actual, exact)


def heat(model, x, t, *more):
    u = model(x, t, *more)
    return grad(u, t) - grad(grad(u, x), x)


class Labelled(torch.Tensor):
    """As PINA's, whose columns stay columns."""

    def __getitem__(self, index):
        return super().__getitem__(index).unsqueeze(1)


class Variant(nn.Module):
    def __init__(self, body, inputs=2):
        super().__init__()
        self.body, self.nets = body, nn.ModuleList([Net([inputs, 7, 7, 1]).double()])

    def forward(self, *points):
        return self.body(self.nets[0], *points)


def draw(*shape):
    return torch.rand(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ((3, 5, 1), lambda net, x, t: net(torch.cat([x, t], -1))),
        ((6, 9), lambda net, x, t: net(torch.stack([x, t], -1)).squeeze(-1)),
        ((9, 1), lambda net, x, t: net(torch.cat([x, t], 1) * torch.ones(1, 2).repeat(len(x), 1))),
    ],
)
def test_points_of_any_shape(shape, body, passes):
    compare(Variant(body), heat, draw(*shape), draw(*shape))
    assert passes


def test_a_model_that_mixes_a_sequence_of_points_is_not_flattened(passes):
    net = Variant(lambda net, x, t: net(torch.cat([x, t], -1)).cumsum(1))
    with pytest.warns(UserWarning, match="mixes points"):
        compare(net, heat, draw(3, 2, 1), draw(3, 2, 1))


def test_arguments_that_need_no_gradient_get_no_streams(passes):
    net = Variant(lambda net, *parts: net(torch.cat(parts, 1)), 32)
    compare(net, heat, draw(9, 1), draw(9, 1), draw(9, 30).detach())
    assert passes[-1] == ((), (0,), (0, 0), (1,))


@pytest.mark.parametrize("rows", [1, 40])
def test_many_inputs_are_fused_only_if_many_derivatives_are_taken(rows, passes, recwarn):
    def laplacian(model, x):
        slope = grad(model(x), x)
        return sum(grad(slope[:, i], x)[:, i] for i in range(rows))

    compare(Net([40, 7, 1]).double(), laplacian, draw(9, 40))
    assert bool(passes) == (rows == 40) != any("many inputs" in str(w.message) for w in recwarn)


@pytest.mark.parametrize(
    ("fused", "inputs", "body"),
    [
        (True, 2, lambda net, x: net(x - x.mean(0))),
        (True, 2, lambda net, x: grad(net(x), x)),
        (False, 6, lambda net, x: net(x.repeat(1, 3) - x.mean())),
        (False, 2, lambda net, x: checkpoint(net, x - x.mean(), use_reentrant=False)),
    ],
)
def test_the_networks_within_an_untraceable_model_are_fused(fused, inputs, body, passes):
    net = Variant(body, inputs)
    with pytest.warns(UserWarning, match="mixes points|autograd.grad"):
        compare(net, bend, draw(9, 2))
    assert bool(passes) == fused and type(net.nets[0]) is Net


def test_a_class_of_tensors_keeps_its_own_meaning(passes):
    net = Variant(lambda net, x: torch.stack([x[:, 0], net(x).view_as(x[:, 0])], 1))
    x = draw(9, 2).as_subclass(Labelled)
    with pytest.warns(UserWarning, match="otherwise than its own"):
        assert ff.fuse(net)(x).shape == net(x).shape == (9, 2, 1)


def test_a_residual_with_nothing_beside_the_jet():
    net, x = Net([4, 7, 7, 1]).double(), draw(9, 4)
    compare(net, lambda model, x: grad(model(x), x), x)
