"""Jobs side by side on torch's threads."""

import threading

import pytest
import torch

from fosls_fast._kernels import backend_info, side_by_side


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.skipif(backend_info()["backend"] != "fused", reason="needs the extension")
def test_jobs_overlap_and_results_keep_their_order():
    both = threading.Barrier(2, timeout=30)

    def job(n):
        both.wait()
        return torch.arange(n).sum().item()

    assert side_by_side(job, range(6)) == [0, 0, 1, 3, 6, 10]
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
