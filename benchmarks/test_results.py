"""Importing the package, and the queries, files and pictures of each kind of solution."""

import functools
import io
import os
import statistics
import subprocess
import sys

import cases
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import fosls_fast as ff
from benchmarks.inclusions import array


def trained():
    loss = ff.HeatLoss(cases.h1().problem, 1024)
    torch.manual_seed(0)
    net = ff.MLP([loss.inputs, 16, 16, 16, loss.outputs])
    ff.train(net, loss, 40, progress=False)
    return loss.solution(net)


def cooled_plate():
    walls = {"ymin": ff.Robin(20, 0), "xmax": ff.Robin(2, 0), "rest": ff.Neumann(0)}
    return ff.solve(ff.Heat(cases.SQUARE, 1, boundary=walls, initial=1, duration=1), 1e-3)


SOLUTIONS = {
    "4-discs": functools.cache(lambda: ff.solve(array(2), 1e-3)),
    "64-discs": functools.cache(lambda: ff.solve(array(8), 1e-3)),
    "transient": functools.cache(cooled_plate),
    "trained": functools.cache(trained),
}
TRANSIENTS = pytest.mark.parametrize("solution", ["transient", "trained"], indirect=True)


@pytest.fixture(params=SOLUTIONS)
def solution(request):
    return SOLUTIONS[request.param]()


@pytest.fixture
def timed(benchmark, request):
    """The median of three rounds leaves out what only a first call pays."""
    benchmark.group = request.node.originalname
    return lambda *call, rounds=3: benchmark.pedantic(call[0], call[1:], rounds=rounds)


def points(solution, n):
    """Points, each with a time of its own if there is time."""
    times = solution.duration and solution.duration * np.random.default_rng(0).random(n)
    return solution.layout.sample(n), times


def test_import(capsys):
    script = "import numpy, time, torch; t = time.perf_counter(); import fosls_fast; "
    command = [sys.executable, "-c", script + "print(time.perf_counter() - t)"]
    cached = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # as an installed package is
    seconds = statistics.median(
        float(subprocess.check_output(command, env=cached)) for _ in range(3)
    )
    with capsys.disabled():
        print(f"\nimport fosls_fast, after torch and NumPy: {seconds:.2f} s")


def test_u_at_one_point(solution, timed):
    assert timed(solution, *points(solution, 1), rounds=100).isfinite()


def test_u_at_a_million_points(solution, timed):
    assert timed(solution, *points(solution, 10**6)).mean() > 0.1


def test_flux_at_a_million_points(solution, timed):
    assert timed(solution.flux, *points(solution, 10**6)).isfinite().all()


def test_outflow(solution, timed):
    assert timed(solution.outflow, "xmax", solution.duration, rounds=10).isfinite()


@TRANSIENTS
def test_outflow_at_a_thousand_times(solution, timed):
    assert timed(solution.outflow, "xmax", np.linspace(0, 1, 1000)).isfinite().all()


def test_save(solution, timed, tmp_path):
    timed(solution.save, tmp_path / "u.safetensors")


def test_load(solution, timed, tmp_path):
    solution.save(tmp_path / "u.safetensors")
    assert timed(ff.load, tmp_path / "u.safetensors").accuracy == solution.accuracy


def test_plot(solution, timed):
    timed(lambda: solution.plot(ax=Figure().subplots()).figure.savefig(io.BytesIO()))


def test_write(solution, timed, tmp_path):
    timed(solution.write, tmp_path / "u.vtu")


@TRANSIENTS
def test_write_a_series(solution, timed, tmp_path):
    timed(solution.write, tmp_path / "u.pvd")
