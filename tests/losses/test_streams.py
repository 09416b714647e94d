"""Compression keeps the rows and drops the streams that they do not need."""

import cases
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fosls_fast as ff
from fosls_fast._kernels import Layers, residuals
from fosls_fast._lsq.derivatives import derive
from fosls_fast._lsq.rows import Rows
from fosls_fast._lsq.streams import compress
from fosls_fast._training import library_terms


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.tuples(*[st.integers(1, 3)] * 3), st.integers(0, 3), st.floats(0, 1), st.integers(0, 999))
def test_any_rows_survive_compression(sizes, count, density, seed):
    torch.manual_seed(seed)
    rows, outputs, axes = sizes
    pairs = [tuple(pair) for pair in torch.randint(axes, (count, 2)).tolist()]

    def sparse(*shape):
        return torch.randn(5, *shape).double() * (torch.rand(shape) < density)

    def inputs(p):
        return torch.stack([p.sum(1).sin(), p.prod(1), p[:, 0].exp()], 1)

    shapes = (outputs,), (outputs, axes), (outputs, count), ()
    wanted = Rows(*(sparse(rows, *shape) for shape in shapes))
    net, p = ff.MLP([3, 7, 6, outputs]).double(), torch.rand(5, axes).double()
    batch = compress(wanted, derive(inputs, p, pairs), pairs)
    truth = wanted.times(derive(lambda p: net(inputs(p)), p, pairs)) - wanted.target
    torch.testing.assert_close(residuals(Layers.of(net), batch), truth, rtol=0, atol=1e-12)
    assert batch.a.shape[2] <= 1 + axes + count


@pytest.mark.parametrize(
    ("make", "streams"),
    [
        (lambda: ff.HeatLoss(cases.h1().problem, 50), [3]),
        (lambda: ff.HeatLoss(cases.h1().problem, 50, weights=(0.2, 0.3, 0.5)), [3, 2, 1]),
        (lambda: ff.HeatLoss(cases.h8().problem, 50), [4, 1]),
        (lambda: ff.FoslsLoss(cases.s3(1e6).problem, 50, flux_scale=1), [3, 1]),
    ],
)
def test_the_losses_take_few_batches_and_streams(make, streams, net_for):
    loss = make()
    batches = loss.objective.batches(net_for(loss))
    assert [batch.a.shape[2] for batch in batches] == streams


class Opaque(torch.nn.Module):
    """A perceptron that only a trace, or only torch, can see into."""

    def __init__(self, net, traceable):
        super().__init__()
        self.net, self.traceable = net, traceable

    def forward(self, x):
        return self.net(x if self.traceable else x.cumprod(1) * 0 + x)


@pytest.mark.filterwarnings("ignore:fosls_fast runs on its slower")
@pytest.mark.parametrize("traceable", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda backend: ff.HeatLoss(cases.h8().problem, 50, backend=backend),
        lambda backend: ff.FoslsLoss(cases.s3(1e6).problem, 50, flux_scale=1, backend=backend),
        lambda backend: ff.FoslsLoss(cases.r10().problem, 50, backend=backend),
    ],
)
def test_any_network_gets_the_rows_of_a_perceptron(make, traceable, net_for, monkeypatch):
    monkeypatch.setattr(library_terms, "BLOCK", 32)
    loss = make("fused" if traceable else "auto")
    net, objective, results = net_for(loss), loss.objective, []
    objective.weights[objective.terms[0].names[-1]] = 3.0
    parameters, some = [*net.parameters()][::-1], torch.tensor([40, 2, 33, 7])
    for model in (Opaque(net, traceable), net):
        r, matrix = objective.jacobian(model, 0, parameters, some)
        torch.testing.assert_close(r, objective.rows(model, 0)[some].flatten())
        torch.testing.assert_close(objective.pullback(model, 0, parameters, r, some), r @ matrix)
        results.append([matrix, loss.terms(model), torch.autograd.grad(loss(model), parameters)])
    torch.testing.assert_close(*results)
