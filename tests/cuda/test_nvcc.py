"""The nvcc step of setup.py, and what ptxas makes of the kernels."""

import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")


@pytest.fixture
def build(monkeypatch):
    """A function from environment variables to the names in setup.py. It builds nothing."""
    for requirement in ("ninja", "pybind11"):
        pytest.importorskip(requirement)
    monkeypatch.setattr("setuptools.setup", lambda **options: None)

    def load(**environment):
        for name, value in {"FOSLS_FAST_CUDA": "", **environment}.items():
            monkeypatch.setenv(name, value)
        return runpy.run_path(str(Path(__file__).resolve().parents[2] / "setup.py"))

    return load


@needs_nvcc
@pytest.mark.parametrize(
    ("architecture", "target"),
    [("7.5", "cuda.o"), ("8.0", "cuda.o"), ("9.0", "cuda.o"), ("9.0", "hopper.o")],
)
def test_no_warnings_and_no_spills(build, architecture, target, tmp_path):
    setup = build(FOSLS_FAST_CUDA="1", TORCH_CUDA_ARCH_LIST=architecture)
    command = setup["compile_commands"](setup["COMPILER"])[target]
    output = ["-Xptxas=-v", "-c", "-o", tmp_path / "cuda.o"]
    report = subprocess.run([*command, *output], capture_output=True, text=True)
    assert report.returncode == 0 and "warning" not in report.stderr, report.stderr
    assert "Performance Loss" not in report.stderr  # as when ptxas serialises wgmma
    assert len(re.findall(r"entry function '\w*fused", report.stderr)) == 4
    assert set(re.findall(r"(\d+) bytes spill", report.stderr)) == {"0"}, report.stderr


@pytest.mark.parametrize(
    ("listed", "codes"),
    [
        ("", "sm_75 sm_80 compute_90 sm_90"),
        ("6.1;8.6+PTX 9.0a", "compute_86 sm_86 sm_90a"),
        ("Hopper;12.0", "sm_120 compute_90 sm_90"),
        ("7.0 8.0", "sm_80"),
        ("Pascal;Maxwell+Tegra;8.0", "compute_75 sm_80"),
        ("7.0+PTX", "compute_75"),
        ("10.3", "compute_90"),
    ],
)
def test_architecture_list(build, listed, codes):
    setup = build(FOSLS_FAST_CUDA="0", TORCH_CUDA_ARCH_LIST=listed)
    flags = setup["architecture_flags"]([75, 80, 86, 90, 120])
    assert [flag.split(",code=")[1] for flag in flags] == codes.split()


def test_a_bad_architecture_list_is_refused(build):
    with pytest.raises(ValueError, match="TORCH_CUDA_ARCH_LIST"):
        build(FOSLS_FAST_CUDA="0", TORCH_CUDA_ARCH_LIST="sm_90")["architecture_flags"]([90])


@needs_nvcc
@pytest.mark.parametrize("listed", ["7.0 7.5", "Pascal", "Volta", "Blackwell"])
def test_nvcc_takes_what_any_list_asks_of_it(build, listed, tmp_path):
    nvcc, cards, _ = build(FOSLS_FAST_CUDA="1", TORCH_CUDA_ARCH_LIST=listed)["CUDA"]
    (tmp_path / "empty.cu").touch()
    subprocess.run([*nvcc, *cards, "--dryrun", "-c", "empty.cu"], cwd=tmp_path, check=True)


@needs_nvcc
def test_old_cards_alone_fail_the_build_only_if_cuda_is_required(build):
    assert build(TORCH_CUDA_ARCH_LIST="6.1")["CUDA"] is None
    with pytest.raises(RuntimeError, match="too old"):
        build(FOSLS_FAST_CUDA="1", TORCH_CUDA_ARCH_LIST="6.1")


def test_cuda_can_be_switched_off(build):
    setup = build(FOSLS_FAST_CUDA="0")
    assert not re.search("nvcc|cudart|FOSLS_CUDA", setup["ninja_file"](setup["COMPILER"]))


def test_a_broken_nvcc_fails_the_build_only_if_cuda_is_required(build, tmp_path, capsys):
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho unsupported GNU version >&2; exit 1\n")
    nvcc.chmod(0o755)
    assert build(CUDA_HOME=str(tmp_path))["CUDA"] is None
    assert "unsupported GNU version" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="unsupported GNU version"):
        build(CUDA_HOME=str(tmp_path), FOSLS_FAST_CUDA="1")
