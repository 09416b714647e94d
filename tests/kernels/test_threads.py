"""Jobs side by side on torch's threads."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fosls_fast._kernels import one_thread, side_by_side, threads_for


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_jobs_overlap_and_results_keep_their_order():
    both = threading.Barrier(2, timeout=30)

    def job(n):
        both.wait()
        return torch.arange(n).sum().item()

    assert side_by_side(job, range(6)) == [0, 0, 1, 3, 6, 10]
    with one_thread():
        assert side_by_side(job, range(2)) == [0, 0]
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_reaches_the_caller_and_stops_the_rest(error):
    started = []

    def job(n):
        started.append(n)
        raise error

    with pytest.raises(error):
        side_by_side(job, range(100))
    assert len(started) <= 2


def test_only_large_work_takes_the_threads_held_back():
    def count(flops):
        with threads_for(flops):
            return torch.get_num_threads()

    with pytest.raises(ZeroDivisionError), one_thread(), one_thread():
        assert [torch.get_num_threads(), count(1e3), count(1e15)] == [1, 1, 2]
        assert side_by_side(count, [1e15] * 4) == [1] * 4
        with ThreadPoolExecutor(1) as other:
            assert other.submit(torch.get_num_threads).result() == 2
        _ = 1 / 0
    assert torch.get_num_threads() == 2


def test_factorisations_side_by_side_end_after_the_user_has_set_the_threads():
    program = """
import torch
from fosls_fast._kernels import side_by_side
torch.set_num_threads(2)
shapes = [(rows, columns) for rows in (200, 400, 900) for columns in (30, 60, 200)]
for shape in shapes:
    side_by_side(torch.geqrf, [torch.rand(shape, dtype=torch.float64)] * 4)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
