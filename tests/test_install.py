"""The committed package, installed as users install it, solves the demo on the fused kernels.

Each test makes a new environment from the package index, which can take several GB.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[1]
PINNED = ["--constraint", ROOT / "constraints.txt"]


def run(folder, *command):
    variables = {"FOSLS_FAST_CUDA": "0", **os.environ, "PYTHONPATH": ""}
    ran = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-3000:] + ran.stderr[-3000:]
    return ran.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What to hand to pip, by kind. The wheel is built from the sdist."""
    clone = tmp_path_factory.mktemp("clone")
    run(clone, "git", "clone", ROOT, ".")
    run(clone, sys.executable, "-m", "build")
    [wheel], [sdist] = clone.glob("dist/*.whl"), clone.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


@pytest.fixture
def python(tmp_path):
    run(tmp_path, sys.executable, "-m", "venv", "venv")
    yield tmp_path / "venv" / "bin" / "python"
    shutil.rmtree(tmp_path / "venv")


def check_demo(python, folder):
    printed = run(folder, python, shutil.copy(ROOT / "examples" / "demo.py", folder))
    assert "Back end: fused" in printed
    plasma, rod = map(float, re.findall(r"error (\S+),", printed))
    assert plasma < 1e-10 and rod < 1e-6
    assert len(list(folder.glob("out/*.png"))) == 2


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_each_kind_of_install(sources, kind, python, tmp_path):
    run(tmp_path, python, "-m", "pip", "install", "--no-compile", *PINNED, sources[kind])
    check_demo(python, tmp_path)


@pytest.mark.parametrize("version", ["2.11.0", "2.14.1"])
def test_one_wheel_serves_other_torches(sources, version, python, tmp_path):
    packages = [sources["wheel"], f"torch=={version}", "pytest", "hypothesis", "mpmath", "sympy"]
    run(tmp_path, python, "-m", "pip", "install", "--no-compile", *packages)
    check_demo(python, tmp_path)
    shutil.copytree(ROOT / "tests", tmp_path / "tests")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    tests = ["tests/kernels", "tests/losses", "--ignore=tests/kernels/test_build.py"]
    run(tmp_path, python, "-m", "pytest", "-q", *tests)
