import pytest
import torch

from fosls_fast._kernels import backend


@pytest.fixture(params=[*backend.INSTRUCTION_SETS, "reference"])
def engine(request, monkeypatch):
    """The `backend=` argument, with each instruction set forced in turn, then the twin."""
    if request.param == "reference":
        return "reference"
    monkeypatch.setattr(backend, "instruction_set", request.param)
    return "fused"


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
