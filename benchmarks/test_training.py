"""From a problem to an error of 1e-4 with `ff.train`, building the loss included."""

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


def to_target(case, kind, seed):
    """Seconds and iterations until the true error is on target; measuring it is not timed."""
    start = time.perf_counter()
    loss = getattr(ff, kind)(case.problem, points=1024, seed=seed)
    torch.manual_seed(seed)
    net = ff.MLP([loss.inputs, 16, 16, 16, loss.outputs])
    net, seconds, damping = net.double(), time.perf_counter() - start, None
    for iterations in range(STRIDE, MOST + 1, STRIDE):
        history = ff.train(net, loss, STRIDE, damping=damping, progress=False)
        seconds, damping = seconds + history.seconds, history.damping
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
