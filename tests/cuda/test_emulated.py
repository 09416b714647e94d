"""The CUDA kernels on the shim, held to the CPU kernels' checks against nested autograd."""

import subprocess

import pytest
import torch

from fosls_fast._kernels import MLP, Batch, Layers, Seeds, jet_forward, loss_and_gradient
from fosls_fast._kernels.network import ACTIVATIONS

from ..kernels import test_pinns, test_tracing
from ..kernels.modules import check_random
from ..kernels.test_operations import check
from ..kernels.truth import (
    assert_agree,
    gradient,
    nested_rows,
    random_batch,
    random_case,
    shaped_case,
    trained,
)
from ..losses import test_one_pass

F32, F64 = torch.float32, torch.float64
WGMMA = ""  # the engine is not forced
VARIANTS = [("mma", F32), ("fma", F64), ("fma", F32), ("mma", F64), (WGMMA, F32)]
# Width, precision and the points of a tile, at four streams.
TILES = [(32, F32, 8), (32, F64, 8), (64, F32, 16), (128, F32, 32), (128, F64, 16)]


@pytest.fixture(params=VARIANTS, ids=str)
def dtype(request, trusted):
    trusted.cards.forced, dtype = request.param
    return dtype


def launch_of(gpu, widths, points, dtype, **structure):
    """The fused kernel's launch for one step on an H100, which is not run."""
    gpu.card.multiprocessors, gpu.card.idle, gpu.card.launches = 132, True, 0
    case = shaped_case(widths, points, **structure).to(dtype)
    loss_and_gradient(case.layers, [case.batch], "fused")
    assert gpu.card.launches == 3
    return gpu.card.log[1]


@pytest.mark.parametrize(("width", "dtype", "tile"), TILES, ids=str)
def test_tile_sizes(trusted, width, dtype, tile):
    trusted.cards.forced = "mma"
    tiles = 120 if width == 128 else 200
    for extra in (0, 1):
        launch = launch_of(trusted, [2, width, width, 3], tiles * tile + extra, dtype)
        assert launch.blocks == tiles + extra


@pytest.mark.parametrize("engine", ["mma", "fma"])
@pytest.mark.parametrize(("width", "dtype", "tile"), TILES, ids=str)
def test_points_around_a_tile(trusted, engine, width, dtype, tile):
    trusted.cards.forced, trusted.card.multiprocessors = engine, 1
    for points in (0, 1, tile - 1, tile, tile + 1):
        check(shaped_case([2, width, 31, 3], points, rows=1), dtype, "fused")


@pytest.mark.parametrize(("width", "tile"), [(32, 48), (64, 24), (96, 24), (128, 24)])
def test_points_around_a_tile_of_wgmma(trusted, width, tile):
    for points in (0, 1, tile - 1, tile, tile + 1):
        check(shaped_case([2, width, 31, 3], points, rows=1), F32, "fused")
    for extra in (0, 1):
        assert launch_of(trusted, [2, width, 31, 3], 99 * tile + extra, F32).blocks == 99 + extra


@pytest.mark.parametrize("activation", ["tanh", "silu"])
@pytest.mark.parametrize(
    ("first", "second"), [(0, 0), (1, 0), (1, 1), (2, 1), (1, 2), (4, 0), (2, 2), (4, 1), (2, 3)]
)
def test_each_number_of_streams_in_registers(trusted, activation, first, second):
    trusted.card.multiprocessors = 1
    width = 20 if (first + second) % 2 else 40
    case = shaped_case([3, width, 17, 10], 70, activation, first=first, second=second, terms=3)
    case, exact = case.to(F32), case.to(F64)
    loss = loss_and_gradient(case.layers, [case.batch], "fused")
    exact_loss = nested_rows(exact.net, exact.batch).square().sum()
    assert_agree(loss, exact_loss)
    assert_agree(gradient(loss, trained(case.net)), gradient(exact_loss, trained(exact.net)))


@pytest.mark.parametrize(
    "seed", [*range(7), *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(7, 200)]]
)
def test_random_shapes(trusted, seed):
    trusted.cards.forced, dtype = VARIANTS[seed % len(VARIANTS)]
    trusted.card.block_memory = [227, 64, 99][seed % 3] * 1024
    case = random_case(seed)
    case.batch = case.batch[:33]
    check(case, dtype, "fused")


@pytest.mark.parametrize(
    "seed", [*range(5), *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 100)]]
)
def test_random_modules_and_residuals(trusted, seed):
    trusted.cards.forced, dtype = VARIANTS[seed % len(VARIANTS)]
    trusted.card.multiprocessors = 1
    trusted.card.block_memory = [227, 16][seed % 2] * 1024  # the temporaries then overflow
    check_random(seed, dtype, "fused", points=[5, 130][seed % 4 == 1])


@pytest.mark.parametrize("seed", range(10))
def test_random_residuals_around_a_perceptron(trusted, seed):
    trusted.cards.forced, dtype = VARIANTS[-1 - seed % 4]
    check_random(seed, dtype, "fused", [5, 230][seed % 3 == 0], test_pinns.Wrapped, most_order=2)


def test_a_nonlinear_loss_of_the_library(trusted):
    kind, problem = test_one_pass.NONLINEAR["conductivity"]
    loss, reference = (kind(problem, 20, backend=backend) for backend in ("fused", "reference"))
    test_one_pass.assert_same(loss, reference, net := MLP([2, 9, 9, 3]), 1e-5)
    assert loss.objective.capturable(net)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_the_functions_of_programs(trusted, dtype):
    test_tracing.test_the_functions_of_each_back_end(dtype, "fused")


@pytest.mark.parametrize(
    "widths", [[2, 3], [2, 1, 1], [2, 700, 9, 1], [2, *[6] * 12, 1], [40, 9, 35]], ids=str
)
def test_extreme_shapes(widths, dtype):
    check(shaped_case(widths, 9, rows=1), dtype, "fused")


def test_most_layers_streams_and_products(trusted):
    trusted.cards.forced = "fma"
    check(shaped_case([1, *[3] * 99, 1], 2, rows=1), F64, "fused")
    check(shaped_case([2, 5, 5, 1], 2, first=55, second=200, terms=256, rows=1), F64, "fused")


def test_no_rows(dtype):
    check(shaped_case([2, 20, 3], 5, rows=0), dtype, "fused")


def test_many_batches_and_tiles_repeat_bit_for_bit(dtype):
    case = shaped_case([2, 20, 20, 2], 250).to(dtype)
    sizes = [(0, 1), (40, 0), (3, 7), *[(2, 2)] * 6]
    others = [random_batch(n, 2, 2, first=first, second=0, rows=1) for n, first in sizes]
    others += [random_batch(1, 2, 2, terms=200) for _ in range(2)]
    batches = [batch.to(dtype) for batch in others]
    batches.insert(8, case.batch)  # the second launch has more blocks than the first and third
    exact = case.to(F64).net
    exact_loss = sum(nested_rows(exact, batch.to(F64)).square().sum() for batch in batches)
    losses = [loss_and_gradient(case.layers, batches, "fused") for _ in range(2)]
    gradients = [gradient(loss, trained(case.net)) for loss in losses]
    assert_agree(losses[0], exact_loss)
    assert_agree(gradients[0], gradient(exact_loss, trained(exact)))
    assert torch.equal(*losses) and torch.equal(*gradients)
    with torch.no_grad():
        assert_agree(loss_and_gradient(case.layers, batches, "fused"), exact_loss)
    assert loss_and_gradient(case.layers, [], "fused") == 0


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(trusted, activation):
    for dtype in (F32, F64):
        check(
            shaped_case([3, 37, 2], 30, activation, second=int(activation != "relu")),
            dtype,
            "fused",
        )


def long_sum_error(terms):
    """In epsilons, of sums of positive terms, whose errors a truncating adder would pile up."""
    net = MLP([1, terms, 32, 1], "relu")
    for parameter in net.parameters():
        parameter.data.uniform_(0.5, 1)
    x = torch.rand(32, 1)
    out = jet_forward(Layers.of(net), Seeds.values(x), "fused")[:, 0]
    return (out / net.double()(x.double()) - 1).abs().max() / torch.finfo(F32).eps


@pytest.mark.parametrize("terms", [128, 512])  # the second is too wide for wgmma
def test_tensor_cores_keep_float32_accuracy_unless_tf32_is_allowed(trusted, allow_tf32, terms):
    assert long_sum_error(terms) < 4
    allow_tf32()
    assert 16 < long_sum_error(terms) < 2**-11 / torch.finfo(F32).eps


@pytest.mark.parametrize("bits", [0x7FC00000, 0x7FFFFFFF])  # the second is the one GPUs produce
@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("engine", ["mma", WGMMA])
def test_nan_reaches_only_its_own_point(trusted, allow_tf32, bits, tf32, engine):
    trusted.cards.forced = engine
    if tf32:
        allow_tf32()
    trusted.card.multiprocessors = 1
    layers, x = Layers.of(MLP([2, 20, 20, 1], "relu")), torch.randn(500, 2)
    x.view(torch.int32)[3, 0] = bits
    out = jet_forward(layers, Seeds.values(x), "fused")
    assert out.isnan().nonzero()[:, 0].tolist() == [3]


def test_workspace_does_not_grow_with_the_points(trusted, monkeypatch):
    trusted.card.multiprocessors, trusted.card.idle = 132, True
    empty = torch.empty

    def workspace(widths, points, batches=1):
        layers, sizes = Layers.of(MLP(widths)), []
        batch = Batch(Seeds(empty(points, 3, 2), 2), empty(points, 1, 3, 1), empty(points, 1))
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty", lambda n, **kind: sizes.append(n) or empty(n, **kind))
            loss_and_gradient(layers, [batch] * batches, "fused")
        return sum(sizes)

    deep = [2, *[128] * 10, 1]
    assert workspace(deep, 10**5) == workspace(deep, 10**7) == workspace(deep, 10**5, 100) < 160e6
    assert workspace([2, *[2048] * 4, 1], 10**5) < 132 * 2**25 + 110e6  # and the packed weights


@pytest.mark.parametrize(
    "arguments",
    [
        "fma 32 227 0 3 2 20 3",
        "mma 32 227 22 3 2 40 33 17 9 8 3",  # several warps; pre-activations in the stash
        "mma-tf32 32 227 1 4 3 9 20 2",
        "mma 64 227 11 3 2 20 32 7 3",
        "fma 32 227 43 3 2 100 33 1",
        "fma 32 48 100 3 2 9 9 9 9 2",  # several tiles for each block
        "fma 64 227 400 3 1 4 1",  # enough blocks for several warps to add up their sums
        "fma 64 32 70 5 2 65 7 3",  # too wide for shared memory
        "fma 64 227 7 3 2 3",
        "wgmma 32 227 300 3 2 9 20 9 2",  # two copies; several tiles for each block
        "wgmma 32 227 35 5 3 100 33 70 9",
        "wgmma-tf32 32 227 25 4 2 40 9 1",
        "wgmma 32 227 9 6 16 5 16",
    ],
)
def test_clean_under_sanitizers(sanitized, arguments):
    result = subprocess.run([sanitized, *arguments.split()], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
