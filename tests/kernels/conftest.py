import pytest
import torch

from fosls_fast._kernels import backend

from .truth import CARDS


@pytest.fixture(params=[*backend.INSTRUCTION_SETS, *CARDS, "reference"])
def engine(request, monkeypatch):
    """The `backend=` argument, with each instruction set forced in turn, then the reference.

    For each engine of each GPU, that GPU is the default device during the test.
    """
    if request.param in CARDS:
        device, forced = request.param.split("-")
        monkeypatch.setattr(backend.cards, "forced", forced.removeprefix("default"))
        with torch.device(device):
            yield "fused"
    elif request.param == "reference":
        yield "reference"
    else:
        monkeypatch.setattr(backend, "instruction_set", request.param)
        yield "fused"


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
