"""Each operation against float64 nested autograd, on every instruction set and on the reference."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from fosls_fast._kernels import (
    MLP,
    Batch,
    Seeds,
    backend,
    cholesky,
    gram,
    jacobian,
    jet_forward,
    loss_and_gradient,
    residuals,
)
from fosls_fast._kernels.network import ACTIVATIONS

from .truth import (
    Case,
    assert_agree,
    gradient,
    nested_jet_forward,
    nested_rows,
    random_batch,
    random_case,
    shaped_case,
    trained,
)


def check_jet_forward(case, exact, engine):
    cotangent = torch.randn(*exact.batch.seeds.streams.shape[:2], exact.layers.outputs)
    results = []
    for c in (case, exact):
        seeds = replace(c.batch.seeds, streams=c.batch.seeds.streams.detach().requires_grad_())
        out = (
            jet_forward(c.layers, seeds, engine) if c is case else nested_jet_forward(c.net, seeds)
        )
        scalar = (out * cotangent.to(out)).sum()
        pulled = gradient(scalar, [seeds.streams], retain_graph=True)
        results.append((out, pulled, gradient(scalar, trained(c.net))))
    for actual, expected in zip(*results, strict=True):
        assert_agree(actual, expected)


def check_rows(case, exact, engine):
    rows = nested_rows(exact.net, exact.batch)
    assert_agree(residuals(case.layers, case.batch, engine), rows)

    loss, exact_loss = loss_and_gradient(case.layers, [case.batch], engine), rows.square().sum()
    assert_agree(loss, exact_loss)
    expected = gradient(3 * exact_loss, trained(exact.net), retain_graph=True)
    assert_agree(gradient(3 * loss, trained(case.net)), expected)

    # A random combination of the Jacobian's rows shows an error in any one of them.
    r, matrix = jacobian(case.layers, case.batch, engine)
    assert_agree(r, rows.flatten())
    mix = torch.randn(len(r), dtype=torch.float64)
    expected = gradient(mix @ rows.flatten(), trained(exact.net))
    assert_agree((mix @ matrix.double()).to(r.dtype), expected)


def check(case, dtype, engine):
    case, exact = case.to(dtype), case.to(torch.float64)
    check_jet_forward(case, exact, engine)
    check_rows(case, exact, engine)


@pytest.mark.parametrize("seed", range(28))
def test_random_shapes(seed, dtype, engine):
    check(random_case(seed), dtype, engine)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(28, 500))
def test_many_random_shapes(seed, dtype, engine):
    check(random_case(seed), dtype, engine)


@pytest.mark.parametrize(
    "widths", [[2, 3], [2, 2048, 9, 1], [3, 300, 261, 2], [2, *[6] * 40, 1]], ids=len
)
def test_extreme_shapes(widths, dtype, engine):
    check(shaped_case(widths, 35), dtype, engine)


@pytest.mark.parametrize("activation", ["tanh", "sin", "silu"])
@pytest.mark.parametrize(
    ("first", "squares"), [(1, 0), (2, 0), (3, 0), (1, 1), (2, 1), (2, 2), (3, 3)]
)
@pytest.mark.parametrize("engine", backend.INSTRUCTION_SETS, indirect=True)
def test_streams_that_have_routines_of_their_own(first, squares, activation, engine):
    """Between them, the widths take blocks of every size."""
    case = shaped_case(
        [2, 15, 20, 9, 11, 2], 19, activation, first=first, second=int(squares > 0), terms=squares
    )
    products = tuple((1 + first, s, s) for s in range(1, 1 + squares))
    case.batch = replace(case.batch, seeds=replace(case.batch.seeds, products=products))
    check(case, (torch.float32, torch.float64)[(first + squares) % 2], engine)


def test_no_points(dtype, engine):
    check(shaped_case([2, 20, 3], 0), dtype, engine)


def test_no_rows(dtype, engine):
    check(shaped_case([2, 20, 3], 5, rows=0), dtype, engine)


def test_tied_layers(dtype, engine):
    first, _, shared, _, last = MLP([2, 12, 12, 1])
    net = nn.Sequential(first, nn.Tanh(), shared, nn.SiLU(), shared, nn.Sigmoid(), last)
    check(Case(net, random_batch(19, 2, 1)), dtype, engine)


def test_strided_tensors(dtype, engine):
    def strided(tensor):
        return torch.stack([tensor, tensor], dim=-1)[..., 0]

    source = shaped_case([3, 20, 17, 2], 41)
    case, exact = source.to(dtype), source.to(torch.float64)
    for parameter in case.net.parameters():
        parameter.data = strided(parameter.data)
    old = case.batch.seeds
    seeds = Seeds(strided(old.streams), old.first, old.products, strided(old.coefficients))
    case.batch = Batch(seeds, strided(case.batch.a), strided(case.batch.b))
    check_jet_forward(case, exact, engine)
    check_rows(case, exact, engine)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_several_batches_on_threads(threads, dtype, engine, set_threads):
    set_threads(threads)
    source = shaped_case([2, 40, 200, 3], 500)
    others = [
        random_batch(n, 2, 3, first=f, second=0, rows=1) for n, f in [(0, 1), (90, 0), (3, 7)]
    ]
    case, exact = source.to(dtype), source.to(torch.float64)
    batches = [source.batch, *others]
    exact_loss = sum(nested_rows(exact.net, b.to(torch.float64)).square().sum() for b in batches)
    losses = [
        loss_and_gradient(case.layers, [b.to(dtype) for b in batches], engine) for _ in range(2)
    ]
    gradients = [gradient(loss, trained(case.net)) for loss in losses]
    assert_agree(losses[0], exact_loss)
    assert_agree(gradients[0], gradient(exact_loss, trained(exact.net)))
    assert torch.equal(*losses) and torch.equal(*gradients)


def test_float32_sums_stay_accurate_over_many_points():
    source = shaped_case([1, 4, 1], 1, first=0, second=0, rows=1)
    copies = 1 << 21  # equal terms are the worst case: their rounding errors do not cancel
    loss = loss_and_gradient(
        source.layers, [source.batch[torch.zeros(copies, dtype=torch.int64)]], "fused"
    )
    exact = source.to(torch.float64)
    exact_loss = copies * nested_rows(exact.net, exact.batch).square().sum()
    assert_agree(loss, exact_loss)
    assert_agree(gradient(loss, trained(source.net)), gradient(exact_loss, trained(exact.net)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation, dtype, engine):
    check(shaped_case([3, 37, 2], 50, activation, second=int(activation != "relu")), dtype, engine)


@pytest.mark.parametrize(
    "shape", [(0, 4), (4, 0), (1, 1), (7, 49), (129, 97), (300, 517), (1301, 60)], ids=str
)
def test_gram(shape, dtype, engine, set_threads):
    set_threads(2)
    matrix, start = torch.randn(shape), torch.randn(shape[1], shape[1])
    exact = start.double() + matrix.double().T @ matrix.double()
    for out in (start.to(dtype, copy=True), start.T.to(dtype, copy=True).contiguous().T):
        gram(matrix.to(dtype), out, engine)
        assert_agree(out.tril(), exact.tril())


@pytest.mark.parametrize("size", [1, 7, 48, 49, 100, 333])
def test_cholesky(size, dtype, engine, set_threads):
    set_threads(2)
    exact = torch.randn(size, size).double().tril(-1) / size + torch.rand(size).add(1).diag()
    matrix = (exact @ exact.T).to(dtype)
    matrix += torch.full_like(matrix, torch.nan).triu(1)
    assert_agree(cholesky(matrix, engine).tril(), exact)
    matrix[size // 2, size // 2] = 0
    assert cholesky(matrix, engine) is None
