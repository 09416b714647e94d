"""What only a card can show. The tests in tests/kernels also run on every GPU present."""

import copy
import math

import manufactured
import pytest
import torch
from cases import CASES
from networks import PINNS

import fosls_fast as ff
from fosls_fast._kernels import backend, cuda, loss_and_gradient

from ..kernels import test_jet
from ..kernels.test_operations import check
from ..kernels.truth import assert_agree, gradient, shaped_case, trained

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

F32, F64 = torch.float32, torch.float64
DEVICE = torch.device("cuda", 0)


def bump(x):
    return torch.sin(math.pi * x).prod(1)


def poisson():
    source = lambda x: 2 * math.pi**2 * bump(x)  # noqa: E731
    return ff.Diffusion(ff.Box([0, 0], [1, 1]), 1.0, source=source, boundary=ff.Dirichlet(0.0))


@pytest.fixture
def loss_and_net():
    torch.manual_seed(0)
    loss = ff.FoslsLoss(poisson(), points=1000, backend="fused")
    return loss, ff.MLP([loss.inputs, 16, 16, 16, loss.outputs]).to(DEVICE)


def step(loss, net):
    value = loss(net)
    return torch.cat([value.detach()[None], gradient(value, trained(net))])


@pytest.mark.parametrize("engine", ["wgmma", "mma", "fma"])
@pytest.mark.parametrize(("dtype", "tf32"), [(F32, False), (F32, True), (F64, False)], ids=str)
def test_trial(engine, dtype, tf32):
    if engine == "wgmma" and backend.cards.variant(DEVICE, dtype).engine != engine:
        pytest.skip("wgmma is for float32 on compute capability 9.0")
    for programs in (False, True):
        variant = cuda.Variant(DEVICE, dtype, engine, tf32, programs)
        assert cuda._check(backend.native, variant) is None


@pytest.mark.parametrize("name", PINNS)
def test_pinns(name):
    with torch.device(DEVICE):
        pinn = PINNS[name]()
    exact = copy.deepcopy(pinn.net).double()
    truth = step(pinn.loss(backend="reference"), exact)
    loss = pinn.loss(backend="fused")
    routes = loss, loss, lambda net: pinn.nested(ff.fuse(net, "fused")), pinn.by_jet
    results = [step(route, pinn.net) for route in routes]
    for result in results:
        assert (result - truth).norm() < 1e-4 * truth.norm()
    assert name == "N3" or torch.equal(*results[:2])  # torch's cumsum need not repeat


@pytest.mark.parametrize(
    ("constant", "capturable"),
    [(lambda x: torch.tensor(2.0), True), (lambda x: torch.tensor([2.0], device=x.device), False)],
)
def test_a_residual_that_waits_for_the_card_is_not_captured(constant, capturable):
    residual = ff.Residual(lambda x, j: j.d(0) - constant(x) * j.value, torch.rand(99, 2))
    loss, net = ff.ResidualLoss({"r": residual}), ff.MLP([2, 8, 8, 1]).to(DEVICE)
    assert loss.objective.capturable(net) == capturable
    losses = ff.train(net, loss, 20, optimizer=torch.optim.Adam).losses
    assert losses[-1] < losses[5] < losses[0]


def test_a_captured_step_follows_a_coefficient_and_the_weights():
    with torch.device(DEVICE):
        pinn = PINNS["N2"]()
    loss, stream, graph = pinn.loss(backend="fused"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(loss, pinn.net)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(loss, pinn.net)
    pinn.coefficients[0].detach().add_(3)
    loss.objective.weights["data"] = 2.0
    loss.objective.reweigh()
    graph.replay()
    assert torch.equal(captured, step(loss, pinn.net))


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize(("depth", "width"), [(3, 32), (4, 64), (10, 128)])
def test_several_tiles_for_each_block(depth, width, dtype):
    torch.manual_seed(0)
    source = shaped_case([2, *[width] * depth, 3], 20_001)
    case, exact = source.to(dtype, DEVICE), source.to(F64, DEVICE)
    first, again = (
        step(lambda _: loss_and_gradient(case.layers, [case.batch], "fused"), case.net)
        for _ in "12"
    )
    reference = step(
        lambda _: loss_and_gradient(exact.layers, [exact.batch], "reference"), exact.net
    )
    assert_agree(first[:1], reference[:1])
    assert_agree(first[1:], reference[1:])
    assert torch.equal(first, again)


def test_the_ops_compile_and_differentiate_twice():
    with torch.device(DEVICE):
        test_jet.test_compiles_to_one_graph("aot_eager")
        test_jet.test_derivatives_of_any_order_are_right()


def test_moving_the_network_is_all_it_takes(loss_and_net):
    loss, net = loss_and_net
    on_cpu = step(loss, copy.deepcopy(net).to("cpu", F64))
    assert_agree(step(loss, net).cpu(), on_cpu)


def test_a_busy_stream_orders_the_kernels(loss_and_net):
    loss, net = loss_and_net
    expected, weight = step(loss, net), net[0].weight.detach()
    right = weight.clone()
    weight.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a launch on any other stream would see the zeros
        weight.copy_(right)
        assert torch.equal(step(loss, net), expected)
        with torch.device(DEVICE):
            check(shaped_case([2, 40, 40, 3], 50), F32, "fused")


def test_a_step_does_not_wait_for_the_card(loss_and_net):
    step(*loss_and_net)
    torch.cuda._sleep(2_000_000_000)
    (slept := torch.cuda.Event()).record()
    step(*loss_and_net)
    assert not slept.query()
    torch.cuda.synchronize()


def test_a_captured_step_follows_the_parameters(loss_and_net):
    loss, net = loss_and_net
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(loss, net)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(loss, net)
    for _ in range(2):
        net[0].weight.detach().mul_(0.5)
        graph.replay()
        assert torch.equal(captured, step(loss, net))


def test_train(loss_and_net):
    loss, net = loss_and_net
    ff.train(net, loss, iterations=30)
    x = torch.rand(200, 2, dtype=F64)
    assert (loss.solution(net)(x) - bump(x)).abs().max() < 1e-2


@pytest.mark.parametrize("name", ["S2-1e+09", "S6", "S8", "H1", "R10"])
def test_solve(name):
    case = CASES[name]()
    manufactured.check(case, ff.solve(case.problem, case.tol, device=DEVICE))
