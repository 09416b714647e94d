"""Queries, files and pictures of a solution with 4 inclusions, and of one with 64."""

import io

import pytest
from matplotlib.figure import Figure

import fosls_fast as ff
from benchmarks.inclusions import array


@pytest.fixture(params=[2, 8], ids=lambda n: f"{n * n}-discs", scope="module")
def solution(request):
    return ff.solve(array(request.param), 1e-3)


@pytest.fixture
def timed(benchmark):
    return lambda *call: benchmark.pedantic(call[0], call[1:], rounds=3, warmup_rounds=1)


def test_a_million_points(solution, timed):
    u = timed(solution, solution.layout.sample(10**6))
    assert u.mean() == pytest.approx(0.5, abs=1e-3)


def test_save(solution, timed, tmp_path):
    timed(solution.save, tmp_path / "u.safetensors")


def test_load(solution, timed, tmp_path):
    solution.save(tmp_path / "u.safetensors")
    assert timed(ff.load, tmp_path / "u.safetensors").accuracy == solution.accuracy


def test_plot(solution, timed):
    timed(lambda: solution.plot(ax=Figure().subplots()).figure.savefig(io.BytesIO()))


def test_write(solution, timed, tmp_path):
    timed(solution.write, tmp_path / "u.vtu")
