"""The choice of a variant, its trial at first use, streams and errors, on the shim."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fosls_fast as ff
from fosls_fast._kernels import MLP, Layers, Seeds, backend, cuda, operations

from ..kernels.truth import assert_agree, random_batch

CPU, F32, F64 = torch.device("cpu"), torch.float32, torch.float64


def value(net, backend="auto"):
    return ff.jet(net, torch.ones(3, 2), backend=backend).value


@pytest.mark.parametrize(
    ("capability", "tf32", "float32", "float64"),
    [
        ((7, 5), True, "fma", "fma"),
        ((8, 0), False, "mma", "mma"),
        ((8, 9), False, "fma", "fma"),
        ((8, 9), True, "mma in TF32", "fma"),
        ((9, 0), False, "wgmma", "mma"),
        ((9, 0), True, "wgmma in TF32", "mma"),
        ((10, 0), False, "mma", "mma"),
    ],
)
def test_engine_follows_the_card_and_torch(gpu, allow_tf32, capability, tf32, float32, float64):
    gpu.capability = capability
    if tf32:
        allow_tf32()
    for dtype, engine in ((F32, float32), (F64, float64)):
        assert str(gpu.cards.variant(CPU, dtype)) == f"{engine} for {dtype} on cpu"


@pytest.mark.parametrize(
    ("dtype", "engine"),
    [(F32, "wgmma"), (F32, "wgmma in TF32"), (F32, "mma in TF32"), (F64, "fma")],
    ids=str,
)
def test_trial_passes_once_whatever_the_callers_modes(gpu, allow_tf32, dtype, engine):
    if "TF32" in engine:
        allow_tf32()
    gpu.cards.forced = "" if "wgmma" in engine else engine[:3]
    net = MLP([2, 5, 1]).to(dtype)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        value(net, "fused")
    assert torch.equal(state, torch.get_rng_state())
    assert ff.backend_info()["cuda_variants"][f"{engine} for {dtype} on cpu"] == "passed"
    gpu.card.launches = 0
    value(net, "fused")
    assert gpu.card.launches == 2


def test_a_card_that_computes_wrongly_is_refused(gpu, monkeypatch):
    # This one rounds to TF32 unasked.
    target = cuda._target
    monkeypatch.setattr(cuda, "_target", lambda variant: (*target(variant)[:4], True))
    net = MLP([2, 5, 1])
    with pytest.warns(UserWarning, match="trial of wgmma for torch.float32 .* was off by"):
        assert_agree(value(net), net(torch.ones(3, 2)).double())
    with pytest.raises(RuntimeError, match="was off by"):
        value(net, "fused")
    with pytest.raises(RuntimeError, match="was off by"):  # as a compiled graph would ask
        gpu.cards.target(torch.ones(1))


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_programs_have_a_trial_of_their_own(gpu, dtype):
    gpu.card.idle = True
    assert "program's output was off by nan" in gpu.cards.obstacle(CPU, dtype, programs=True)
    gpu.card.idle, gpu.cards.verdicts = False, {}
    ff.jet(torch.sin, torch.ones(3, 2, dtype=dtype), backend="fused")
    verdicts = {str(variant): refusal for variant, refusal in gpu.cards.verdicts.items()}
    assert verdicts == {f"programs by mma for {dtype} on cpu": None}


def test_a_card_that_does_nothing_is_refused(gpu):
    gpu.card.idle = True
    assert "jet was off by nan" in gpu.cards.obstacle(CPU, F64)


def test_a_card_that_cannot_launch_is_refused(gpu):
    gpu.card.error = 1
    with pytest.raises(RuntimeError, match="failed to launch a kernel.*TORCH_CUDA_ARCH_LIST"):
        value(MLP([2, 5, 1]), "fused")


def test_a_later_launch_error_is_raised(trusted):
    trusted.card.error = 1
    with pytest.raises(RuntimeError, match="CUDA failed to launch a kernel"):
        value(MLP([2, 5, 1]))


def test_capture_needs_a_warm_up(trusted):
    net = MLP([2, 5, 1])
    trusted.capturing = True
    with pytest.raises(RuntimeError, match="run one step before capturing"):
        value(net)
    trusted.capturing = False
    warm = value(net)
    trusted.capturing = True
    assert torch.equal(value(net), warm)


def test_launches_take_the_current_stream(trusted):
    trusted.stream = 0x7F12_3456_7890
    operations.loss_and_gradient(
        Layers.of(MLP([2, 5, 1])), [random_batch(3, 2, 1)], "fused"
    ).backward()
    assert trusted.card.launches == 3
    assert {launch.stream for launch in trusted.card.log} == {trusted.stream}


def test_compiled_graphs_make_the_trial_when_they_run(gpu):
    gpu.cards.forced = "fma"
    net = MLP([2, 5, 1])
    compiled = torch.compile(lambda: value(net, "fused"), fullgraph=True, backend="aot_eager")
    assert_agree(compiled(), net(torch.ones(3, 2)).double())
    assert list(gpu.cards.verdicts.values()) == [None]


@pytest.mark.parametrize(
    ("layers", "structure", "limit"),
    [
        (101, {}, "100 .*layers"),
        (2, {"first": 255}, "256 streams"),
        (2, {"terms": 257}, "256 products"),
    ],
)
def test_limits_are_refused_on_both_sides(trusted, layers, structure, limit):
    net, batch = Layers.of(MLP([2] * (layers + 1))), random_batch(1, 2, 2, **structure)
    with pytest.raises(ValueError, match=limit):
        operations.loss_and_gradient(net, [batch], "fused")
    with FakeTensorMode(), torch.device("cuda"), pytest.raises(RuntimeError, match=limit):
        net = Layers([torch.ones(2, 2)] * layers, [None] * layers, ["tanh"] * (layers - 1))
        count, products = batch.seeds.streams.shape[1], batch.seeds.products
        operations.jet_forward(
            net, Seeds(torch.ones(1, count, 2), batch.seeds.first, products), "fused"
        )


def test_cuda_tensors_reach_the_cards(monkeypatch):
    pytest.importorskip("fosls_fast._native")
    monkeypatch.setattr(backend.cards, "built", False)
    with pytest.raises(RuntimeError, match="built without CUDA"):
        backend.is_fused("fused", torch.device("cuda", 0), F32)
    monkeypatch.setattr(backend.cards, "target", lambda like, programs: "a card")
    with FakeTensorMode():
        assert backend.target(torch.ones(1, device="cuda")) == "a card"


def test_an_unknown_engine_is_refused(gpu):
    gpu.cards.forced = "tensor"
    assert "FOSLS_FAST_CUDA_ENGINE" in gpu.cards.obstacle(CPU, F32)
