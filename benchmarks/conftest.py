"""Times the fused kernels beside their peers, and ends the run with a table of ratios."""

import functools
import math
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

import fosls_fast as ff

# Hidden layers, their width, and points.
SHAPES = [(3, 20, 1000), (4, 32, 8192), (4, 64, 16384), (5, 100, 10000), (10, 128, 80601)]
SECONDS = 0.4  # the least time to spend on a measurement

_times = defaultdict(lambda: defaultdict(dict))  # table -> case -> method -> median seconds
_flops = {}  # (table, case) -> (bits, floating-point operations in a step)
_answers = {}  # (table, case) -> the loss and gradient of the first method to run


@pytest.fixture(params=SHAPES, ids=lambda shape: "{}x{}-{}".format(*shape), scope="module")
def shape(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"], scope="module")
def dtype(request):
    return request.param


@pytest.fixture
def make_net(shape, dtype):
    def make(inputs, outputs):
        torch.manual_seed(0)
        return ff.MLP([inputs, *[shape[1]] * shape[0], outputs]).to(dtype)

    return make


@pytest.fixture
def race(benchmark, request, shape, dtype):
    """race(table, name, method, step) checks a step against the other methods', and times it."""

    def run(table, name, method, step, flops=None):
        case = "{} {}x{}, {} points, {}".format(name, *shape, str(dtype).removeprefix("torch."))
        start = time.perf_counter()
        loss, gradients = step()
        once = time.perf_counter() - start
        gradient = np.concatenate([np.asarray(part).ravel() for part in gradients])
        answer = np.array(loss.item()), gradient
        for actual, expected in zip(
            answer, _answers.setdefault((table, case), answer), strict=True
        ):
            # torch.compile adds some float32 gradients point after point, and drifts accordingly.
            eps = torch.finfo(dtype).eps
            limit = max(math.sqrt(eps), shape[2] * eps / 4) * np.abs(expected).max()
            np.testing.assert_allclose(actual, expected, rtol=0, atol=limit)
        if benchmark.disabled:
            return benchmark(lambda: None)
        if math.prod(shape) < 1e7:  # a longer step needs no more warming up than its first call
            start, calls = time.perf_counter(), 0
            while time.perf_counter() - start < SECONDS / 4:
                step()
                calls += 1
            once = (time.perf_counter() - start) / calls
        rounds = max(request.config.getoption("benchmark_min_rounds"), math.ceil(SECONDS / once))
        benchmark.group = f"{table}: {case}"
        benchmark.pedantic(step, rounds=rounds)
        _times[table][case][method] = benchmark.stats["median"]
        if flops:
            _flops[table, case] = torch.finfo(dtype).bits, flops

    return run


@functools.cache
def peak(bits):
    """The FLOP/s of fused multiply-adds, on torch's threads and the kernels' instruction set."""
    here = Path(__file__).parent
    flags = ["-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
    flags += ["-mno-avx512f"] * (ff.backend_info()["instruction_set"] == "avx2")
    with tempfile.TemporaryDirectory() as folder:
        program, compiler = Path(folder, "peak"), shlex.split(os.environ.get("CXX", "c++"))
        sources = [f"-I{here.parent / 'csrc'}", here / "peak.cpp"]
        subprocess.run([*compiler, *flags, *sources, "-o", program], check=True)
        arguments = str(torch.get_num_threads()), str(bits)
        return 1e9 * float(subprocess.check_output([program, *arguments]))


def _table(table, cases):
    methods = list(dict.fromkeys(method for times in cases.values() for method in times))
    rows, ratios = [["case", *methods, "ratio", "share of peak"]], []
    for case, times in cases.items():
        row = [case, *[f"{1e3 * times[m]:.4g}" if m in times else "" for m in methods], "", ""]
        peers = [seconds for method, seconds in times.items() if method not in ("fused", "nested")]
        if peers and "fused" in times:
            ratios.append(min(peers) / times["fused"])
            row[-2] = f"{ratios[-1]:.2f}"
        if (table, case) in _flops:
            bits, flops = _flops[table, case]
            row[-1] = f"{flops / times['fused'] / peak(bits):.0%} of {peak(bits) / 1e9:.0f} GFLOP/s"
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from (" | ".join(map(str.ljust, row, widths)) for row in rows)
    if ratios:
        mean = statistics.geometric_mean(ratios)
        yield f"ratio: geometric mean {mean:.2f}, least {min(ratios):.2f}"


def pytest_terminal_summary(terminalreporter):
    for table, cases in _times.items():
        terminalreporter.section(f"{table}: median ms, and the fastest compiled peer over fused")
        for line in _table(table, cases):
            terminalreporter.write_line(line)
