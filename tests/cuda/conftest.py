"""The real CUDA source and its Python glue, on the host: see shim/shim.h."""

import ctypes
import importlib.util
import shutil
import subprocess
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fosls_fast._kernels import backend, cuda, ops

ROOT = Path(__file__).resolve().parents[2]
SHIM = ROOT / "tests" / "cuda" / "shim"
ON_SHIM = ["-Wno-unknown-pragmas", "-include", SHIM / "shim.h", f"-I{ROOT}/csrc/cuda"]


class Launch(ctypes.Structure):
    _fields_ = [
        *[(name, ctypes.c_int) for name in ("blocks", "threads", "shared_bytes")],
        ("stream", ctypes.c_void_p),
    ]


class Card(ctypes.Structure):
    _fields_ = [
        *[(name, ctypes.c_int) for name in ("multiprocessors", "block_memory", "error")],
        ("idle", ctypes.c_bool),
        ("launches", ctypes.c_int),
        ("log", Launch * 3),
    ]


def compile_on_host(output, *options):
    if sysconfig.get_platform().split("-")[0] != "linux" or not shutil.which("c++"):
        pytest.skip("the host shim needs Linux and a C++ compiler")
    common = ["-std=c++17", "-pthread", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]
    subprocess.run(["c++", *common, f"-I{ROOT}/csrc", *options, "-o", output], check=True)
    return output


@pytest.fixture(scope="session", params=["address,undefined", "thread"])
def sanitized(request, tmp_path_factory):
    """shim/driver.cpp under each sanitizer."""
    options = f"-fsanitize={request.param}", "-fno-sanitize-recover=all", "-g1", "-Og"
    program = tmp_path_factory.mktemp("sanitized") / "driver"
    return compile_on_host(program, *options, *ON_SHIM, SHIM / "driver.cpp")


@pytest.fixture(scope="session")
def emulated_extension(tmp_path_factory):
    """The extension with only its CUDA back ends, which take CPU tensors."""
    includes = pytest.importorskip("pybind11").get_include(), sysconfig.get_path("include")
    folder = tmp_path_factory.mktemp("emulated")
    sources = [ROOT / "csrc" / "cuda" / name for name in ("backend.cu", "hopper/kernel.cu")]
    library = compile_on_host(
        folder / "_native.so",
        *[
            "-shared",
            "-DFOSLS_CUDA=kCpu",
            "-DFOSLS_HOPPER",
            *[f"-isystem{path}" for path in includes],
        ],
        *[f"-D{name}_backend=cuda_fma_backend" for name in ("baseline", "avx2", "avx512")],
        ROOT / "csrc" / "bindings.cpp",
        *[
            compile_on_host(folder / f"{s.stem}.o", "-c", "-O1", *ON_SHIM, "-xc++", s)
            for s in sources
        ],
        "-ldl",
    )
    spec = importlib.util.spec_from_file_location("emulated._native", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def gpu(emulated_extension, monkeypatch):
    """Sends CPU tensors the way of CUDA ones, to an H100 with two multiprocessors.

    Change its `capability`, `stream`, `capturing` or `card` to be another.
    """
    card = Card.in_dll(ctypes.CDLL(emulated_extension.__file__), "shim_card")
    card.__init__(multiprocessors=2, block_memory=227 * 1024, error=0, idle=False, launches=0)
    cards = cuda.Cards(emulated_extension)
    gpu = SimpleNamespace(card=card, cards=cards, capability=(9, 0), stream=0, capturing=False)
    properties = SimpleNamespace(multi_processor_count=1)
    monkeypatch.setattr(cards, "forced", "")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: gpu.capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.capturing)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: gpu.stream, raising=False)
    monkeypatch.setattr(backend, "cards", cards)
    monkeypatch.setattr(backend, "_obstacle", cards.obstacle)
    monkeypatch.setattr(backend, "_warned", set())
    monkeypatch.setattr(ops, "native", emulated_extension)
    monkeypatch.setattr(ops, "target", cards.target)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield gpu


@pytest.fixture
def trusted(gpu, monkeypatch):
    """`gpu` without the trials at first use."""
    monkeypatch.setattr(cuda, "_check", lambda native, variant: None)
    return gpu


@pytest.fixture
def allow_tf32():
    """A function that changes torch's setting for the length of the test."""
    before = torch.backends.cuda.matmul.fp32_precision
    yield lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    torch.backends.cuda.matmul.fp32_precision = before
