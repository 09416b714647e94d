"""The build, each time in a copy of the sources."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def project(tmp_path):
    project = tmp_path / "project"
    for folder in ("csrc", "fosls_fast", "tests/kernels", "tests/solve"):
        ignored = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / folder, project / folder, ignore=ignored)
    for file in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "tests/networks.py"):
        if (ROOT / file).exists():
            shutil.copy(ROOT / file, project / file)
    return project


def python(folder, *arguments, **variables):
    environment = {**os.environ, "PYTHONPATH": str(folder), "FOSLS_FAST_CUDA": "0", **variables}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, **options)


def install(project, site, **variables):
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--target", site]
    return python(project, "-m", "pip", "install", *options, ".", **variables)


FIRST_USE = """
import torch, fosls_fast as ff
net, x = ff.MLP([2, 8, 1]), torch.rand(5, 2)
torch.testing.assert_close(ff.jet(net, x).value, net(x))
ff.jet(net, x)
print("runs on", ff.backend_info()["backend"])
"""


def test_installs_without_a_compiler_and_says_why_it_is_slow(project, tmp_path):
    site = tmp_path / "site"
    installed = install(project, site, CXX="absent-c++")
    assert installed.returncode == 0, installed.stdout
    # -S keeps an editable install of the package, and so its extension, out of sight.
    path = os.pathsep.join([str(site), *filter(lambda p: "-packages" in p, sys.path)])
    used = python(site, "-S", "-c", FIRST_USE, PYTHONPATH=path).stdout
    assert "runs on reference" in used
    assert used.count("no C++ compiler (absent-c++) was found") == 1


def test_a_compile_error_fails_the_install(project, tmp_path):
    for source in (project / "csrc").rglob("*.cpp"):
        source.write_text("#error broken on purpose\n")
    installed = install(project, tmp_path / "site")
    assert installed.returncode != 0 and "broken on purpose" in installed.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer runtime")
def test_clean_under_address_sanitizer(project):
    flags = "-fsanitize=address -Og"  # which compiles four times as fast as -O2
    build = ["setup.py", "build_ext", "--inplace"]
    built = python(project, *build, CXX="g++", CXXFLAGS=flags, LDFLAGS=flags)
    assert built.returncode == 0, built.stdout
    assert b"__asan_report" in next(project.glob("fosls_fast/_native*.so")).read_bytes()
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    tests = ["tests/kernels/test_operations.py", "tests/kernels/test_bad_input.py"]
    programs = (
        "the_extension_survives_any_program",
        "the_extension_survives_any_formula",
        "random_modules_and_residuals",
    )
    tests += [f"tests/kernels/test_tracing.py::test_{name}" for name in programs]
    tests.append("tests/kernels/test_pinns.py::test_random_residuals_around_a_perceptron")
    solver = (
        "cholesky_solves_a_matrix_of_blocks_or_their_leading_parts",
        "every_cell_conserves_heat",
    )
    tests += [f"tests/solve/test_parts.py::test_{name}" for name in solver]
    tests.append("tests/solve/test_parts.py::test_the_extension_and_its_twins_give_one_solution")
    ran = python(
        project,
        *["-m", "pytest", "-qs", "-k", "not reference and not cuda and not many", *tests],
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1",
    )
    assert ran.returncode == 0, ran.stdout[-5000:]
