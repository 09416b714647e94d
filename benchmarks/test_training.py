"""What each call on a loss costs, and the time from a problem to an error of 1e-4."""

import statistics
import time

import cases
import pytest
import torch
from manufactured import error, remembered

import fosls_fast as ff

TARGET, SEEDS, STRIDE, MOST = 1e-4, 3, 5, 300
ROWS = [(name, "FoslsLoss") for name in cases.CASES if name[:3] in ("S1-", "S2-", "S3-", "S4-")]
ROWS += [("H1", "FoslsLoss"), ("H1", "HeatLoss")]


@pytest.fixture(autouse=True)
def exact_steps(monkeypatch):
    """These figures are of exact iterations, at any size."""
    monkeypatch.setattr("fosls_fast._training.train.EXACT_WORK", float("inf"))


def to_target(case, kind, seed):
    """CPU seconds and iterations until the true error is on target; measuring it is not timed."""
    start = time.process_time()
    loss = getattr(ff, kind)(case.problem, points=1024, seed=seed)
    torch.manual_seed(seed)
    net = ff.MLP([loss.inputs, 16, 16, 16, loss.outputs])
    net, seconds, damping = net.double(), time.process_time() - start, None
    for iterations in range(STRIDE, MOST + 1, STRIDE):
        start = time.process_time()
        history = ff.train(net, loss, STRIDE, damping=damping, progress=False)
        seconds, damping = seconds + time.process_time() - start, history.damping
        if error(loss.solution(net), case) <= TARGET:
            return seconds, iterations
    pytest.fail(f"seed {seed} missed {TARGET} in {MOST} iterations")


@pytest.mark.parametrize(("name", "kind"), ROWS)
def test_time_to_target(name, kind, capsys):
    case = cases.CASES[name]()
    case.exact = remembered(case.exact)
    seconds, iterations = zip(*[to_target(case, kind, s) for s in range(SEEDS)], strict=True)
    with capsys.disabled():
        print(
            f"\n{name} {kind}: median {statistics.median(seconds):.2f} s, "
            f"longest {max(seconds):.2f} s, iterations {sorted(iterations)}"
        )


LOSSES = {"FoslsLoss": cases.s2(1e9).problem, "HeatLoss": cases.h1().problem}
CALLS = {
    "build": lambda loss, net: type(loss)(loss.problem, len(loss.points))(net),
    "resample": lambda loss, net: (loss.resample(), loss(net)),
    "step": lambda loss, net: loss(net).backward(),
    "terms": torch.no_grad()(lambda loss, net: loss.terms(net)),
    "iteration": lambda loss, net: ff.train(net, loss, 1, progress=False),
}


@pytest.mark.parametrize("points", [4096, 40960])
@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("call", CALLS)
def test_cost(call, kind, points, benchmark):
    """Building and resampling include the first value, which casts the rows to float32."""
    loss = getattr(ff, kind)(LOSSES[kind], points)
    torch.manual_seed(0)
    net = ff.MLP([loss.inputs, 16, 16, 16, loss.outputs])
    benchmark.group = call
    benchmark.pedantic(
        CALLS[call], (loss, net), rounds=21 if call in ("resample", "step", "terms") else 3
    )


def test_pretrain(benchmark):
    benchmark.pedantic(ff.pretrain, (cases.h2().problem,), rounds=3)
