"""The Makefile, in an empty folder with a stand-in for Python that records how it is called."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
STAND_IN = """#!/bin/sh
echo "$(basename "$0") $*" >> calls
case "$*" in
  *version_info*) exit {too_old} ;;
  "-m venv"*)
    rm -rf .venv && mkdir -p .venv/bin
    for tool in python pip pytest ruff mypy clang-format; do cp "$0" .venv/bin/$tool; done ;;
esac
"""


@pytest.fixture
def make(tmp_path):
    """Runs make, and returns its result and the commands that it ran."""
    shutil.copy(ROOT / "Makefile", tmp_path)
    for name in ("pyproject.toml", "setup.py", "constraints.txt"):
        (tmp_path / name).touch()
    for name in ("old", "new"):
        (tmp_path / name).write_text(STAND_IN.format(too_old=int(name == "old")))
        (tmp_path / name).chmod(0o755)

    def run(*arguments):
        (tmp_path / "calls").write_text("")
        options = {"env": {"PATH": os.environ["PATH"]}, "capture_output": True, "text": True}
        ran = subprocess.run(["make", *arguments], cwd=tmp_path, **options)
        return ran, (tmp_path / "calls").read_text()

    return run


def test_the_demo_installs_the_package_alone_and_once(make):
    ran, calls = make("demo", "PYTHON=./new")
    assert "3 GB" in ran.stdout and "--editable .\n" in calls and "[dev]" not in calls
    assert "pip install" not in make("demo", "PYTHON=./new")[1]


def test_an_old_python_is_refused_and_its_environment_replaced(make, tmp_path):
    ran, _ = make("demo", "PYTHON=./old")
    assert ran.returncode and "3.11 or later" in ran.stdout and not (tmp_path / ".venv").exists()
    subprocess.run(["./old", "-m", "venv"], cwd=tmp_path, check=True)
    (tmp_path / ".venv" / "package").touch()
    ran, calls = make("demo", "PYTHON=./new")
    assert not ran.returncode and "new -m venv --clear" in calls and "pip install" in calls


def test_the_tests_use_every_core(make):
    assert "pytest --numprocesses=auto" in make("test", "PYTHON=./new")[1]


def test_meshio_is_recent_enough_for_numpy_2():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert "meshio>=5.3.5" in project["dependencies"]
