"""`ff.jet` and `loss_and_gradient` as citizens of torch."""

import copy
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call, hessian, jacrev, vmap

import fosls_fast as ff
from fosls_fast._kernels import Batch, Layers, Seeds, backend, jet_forward, loss_and_gradient, ops
from fosls_fast._kernels.autograd import flatten

from .truth import assert_agree, gradient, nested_rows, shaped_case, trained


def own_net():
    block = nn.Sequential(nn.Linear(9, 7, bias=False), nn.GELU())
    return nn.Sequential(nn.Linear(3, 9), ff.Sine(), block, nn.Identity(), nn.Linear(7, 2)).double()


def points(count=11):
    return torch.randn(count, 3, dtype=torch.float64)


def burgers(net, x, backend="auto"):
    j = ff.jet(net, x, second=[(1, 1)], backend=backend)
    return (j.first[:, 0, 0] + j.value[:, 0] * j.first[:, 0, 1] - j.second[:, 0, 0]).square().mean()


def test_jet_holds_the_jacobian_and_hessian(engine):
    net, x = own_net(), points()
    j = ff.jet(net, x, second=[(0, 0), (2, 1), (1, -1)], backend=engine)
    assert_agree(j.value, net(x))
    assert_agree(j.first, vmap(jacrev(net))(x))
    assert_agree(j.second, vmap(hessian(net))(x)[:, :, [0, 2, 1], [0, 1, 2]])
    assert ff.jet(net, x, backend=engine).second.shape == (11, 2, 0)


def test_points_as_users_type_them():
    net, grid = own_net(), np.arange(12).reshape(4, 3)
    expected = ff.jet(net, torch.tensor(grid, dtype=torch.float64)).first
    for x in (grid, grid.tolist(), grid[::-1].copy()[::-1], torch.tensor(grid).float()):
        assert torch.equal(ff.jet(net, x).first, expected)


def test_results_can_be_changed_in_place(engine):
    net, x = own_net(), points()
    value = ff.jet(net, x, backend=engine).value
    value *= 2
    assert_agree(gradient(value.sum(), trained(net)), gradient(2 * net(x).sum(), trained(net)))


def test_derivatives_of_any_order_are_right():
    net, x = own_net(), points().requires_grad_()

    def third(first):
        for axis in (1, 2):
            first = torch.autograd.grad(first.sum(), x, create_graph=True)[0][:, axis]
        return first

    actual = third(ff.jet(net, x, backend="fused").first[:, 0, 0])
    exact = third(torch.autograd.grad(net(x)[:, 0].sum(), x, create_graph=True)[0][:, 0])
    assert_agree(actual, exact)
    assert_agree(gradient(actual.sum(), trained(net)), gradient(exact.sum(), trained(net)))


def test_a_batch_of_cotangents():
    net, x = own_net(), points()
    actual = torch.autograd.functional.jacobian(lambda x: ff.jet(net, x).value, x, vectorize=True)
    assert_agree(actual, torch.autograd.functional.jacobian(net, x))


def test_hessian_of_squares_with_tied_weights():
    case = shaped_case([2, 6, 6, 6, 1], 9).to(torch.float64)
    case.net[4].weight = case.net[2].weight
    products = []
    for loss in (
        loss_and_gradient(case.layers, [case.batch]),
        nested_rows(case.net, case.batch).square().sum(),
    ):
        slope = gradient(loss, trained(case.net), create_graph=True)
        products.append(gradient(slope.sin().sum(), trained(case.net)))
    assert_agree(*products, multiple=1024)  # the sine magnifies the error of a large slope


def test_squares_is_differentiable_in_its_rows():
    case = shaped_case([2, 6, 1], 9).to(torch.float64)
    inputs = [tensor.requires_grad_() for tensor in flatten([case.batch])[0]] + trained(case.net)
    exact = nested_rows(case.net, case.batch).square().sum()
    assert_agree(
        gradient(loss_and_gradient(case.layers, [case.batch]), inputs), gradient(exact, inputs)
    )


def test_gradients_accumulate_and_a_graph_can_be_reused():
    case = shaped_case([2, 6, 1], 9).to(torch.float64)
    exact = gradient(nested_rows(case.net, case.batch).square().sum(), trained(case.net))
    loss = loss_and_gradient(case.layers, [case.batch])
    loss.backward(retain_graph=True)
    loss.backward()
    assert_agree(torch.cat([p.grad.flatten() for p in case.net.parameters()]), 2 * exact)
    with torch.no_grad():
        assert torch.equal(loss_and_gradient(case.layers, [case.batch]), loss)


def test_a_parameter_changed_before_backward_is_an_error():
    net = own_net()
    loss = burgers(net, points())
    nn.init.zeros_(net[0].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Step(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.net, self.batch = case.net, case.batch

    def forward(self, x):
        return burgers(self.net, x) + loss_and_gradient(Layers.of(self.net), [self.batch])


def step_and_gradient():
    step, x = Step(shaped_case([3, 8, 8, 2], 9).to(torch.float64)), points()
    return step, x, gradient(step(x), trained(step))


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiles_to_one_graph(compiler):
    step, _, _ = step_and_gradient()
    compiled = torch.compile(step, fullgraph=True, backend=compiler)
    for count in (11, 5, 40):
        x = points(count).requires_grad_()
        inputs = [x, *trained(step)]
        assert_agree(gradient(compiled(x), inputs), gradient(step(x), inputs))


def test_distributed_data_parallel_sees_the_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    step, x, expected = step_and_gradient()
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(step)

        def doubled(_, bucket):
            future = torch.futures.Future()
            future.set_result(2 * bucket.buffer())
            return future

        wrapped.register_comm_hook(None, doubled)
        for _ in range(2):
            step.zero_grad()
            wrapped(x).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_agree(torch.cat([p.grad.flatten() for p in step.parameters()]), 2 * expected)


def test_torch_func_takes_the_reference(monkeypatch):
    monkeypatch.setattr(backend, "_warned", set())
    step, x, expected = step_and_gradient()
    with pytest.warns(UserWarning, match="torch.func"):
        parts = torch.func.grad(lambda p: functional_call(step, p, x))(
            dict(step.named_parameters())
        )
    assert_agree(torch.cat([part.flatten() for part in parts.values()]), expected)


def test_opcheck(dtype):
    case = shaped_case([2, 5, 3], 7).to(dtype)
    tensors, codes, wanted = case.layers.tensors, case.layers.codes, [True, False, True, True]
    rows, plan = flatten([case.batch])
    seeds = rows[0].clone().requires_grad_(), rows[1], plan
    for op, arguments in [
        (ops.jet_forward, (tensors, codes, *seeds)),
        (
            ops.jet_backward,
            (tensors, codes, wanted, True, *seeds, torch.randn(7, 4, 3, dtype=dtype)),
        ),
        (ops.loss_and_gradient, (tensors, codes, wanted, rows, plan)),
        (ops.jacobian, (tensors, codes, wanted, rows, plan)),
        (ops.gram, (torch.randn(9, 4, dtype=dtype), torch.zeros(4, 4, dtype=dtype))),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_other_dtypes_warn_once_and_take_the_reference(monkeypatch):
    monkeypatch.setattr(backend, "_warned", set())
    net, x = ff.MLP([3, 8, 1]).bfloat16(), points().bfloat16()
    with pytest.warns(UserWarning, match="not torch.bfloat16") as caught:
        first, _ = ff.jet(net, x).first, ff.jet(net, x)
    assert len(caught) == 1
    assert_agree(first, ff.jet(copy.deepcopy(net).double(), x).first, multiple=4)
    with pytest.raises(RuntimeError, match="not torch.bfloat16"):
        ff.jet(net, x, backend="fused")


def test_backend_info_names_the_instruction_set(monkeypatch):
    monkeypatch.setattr(backend, "instruction_set", "baseline")
    assert ff.backend_info().items() >= {"backend": "fused", "instruction_set": "baseline"}.items()
    monkeypatch.setattr(backend, "instruction_set", "mmx")
    assert ff.backend_info()["backend"] == "reference" and "mmx" in ff.backend_info()["reason"]


def test_workspace_does_not_grow_with_the_points(monkeypatch):
    sizes, allocate = [], backend._allocate_on_cpu
    monkeypatch.setattr(backend, "_allocate_on_cpu", lambda n: sizes.append(n) or allocate(n))
    layers = Layers.of(ff.MLP([1, 16, 16, 1]))
    for count in (50_000, 5_000_000):
        x = torch.ones(count, 1)
        loss_and_gradient(layers, [Batch(Seeds.values(x), x[:, :, None, None], x)]).backward()
    assert sizes[0] == sizes[1]


def test_mlp_is_an_ordinary_sequential():
    net, x = ff.MLP(np.array([3, 8, 8, 2]), "silu").double(), points()
    assert torch.equal(net[2:](net[:2](x)), net(x))
    assert Layers.of(net).parameters == tuple(net.parameters())
    assert_agree(jet_forward(Layers.of(copy.deepcopy(net)), Seeds.values(x))[:, 0], net(x))
