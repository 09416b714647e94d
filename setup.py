"""Compiles the extension through ninja. All other packaging is in pyproject.toml."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

SOURCES = Path(__file__).resolve().parent / "csrc"
FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", f"-I{SOURCES}"]
# Contraction into FMAs is the only liberty taken with floating point.
KERNEL_FLAGS = ["-O2", "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"]
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx2", "-mfma", "-mavx512f", "-mavx512dq"]

PROBE = """
#include <string>
#if defined(__clang__) ? __clang_major__ < 12 : __GNUC__ < 9
#error too old
#endif
"""


def from_environment(name: str) -> list[str]:
    return shlex.split(os.environ.get(name, ""))


def obstacle(compiler: list[str]) -> str | None:
    """Why the extension cannot be built here. Past this check, any failure is an error."""
    if os.name != "posix":
        return "the kernels build on Linux and macOS only"
    if not shutil.which(compiler[0]):
        return f"no C++ compiler ({compiler[0]}) was found"
    probe = [*compiler, "-std=c++17", "-fsyntax-only", "-xc++", "-"]
    if subprocess.run(probe, input=PROBE, text=True, capture_output=True).returncode:
        return f"{compiler[0]} is not a working GCC 9, Clang 12 or later"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's development headers (Python.h) were not found"
    return None


def compile_commands(compiler: list[str]) -> dict[str, list[str]]:
    """The command that compiles each object file, but for its output."""
    common = [*compiler, *FLAGS, *from_environment("CXXFLAGS")]
    includes = [
        f"-isystem{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))
    ]
    commands = {"bindings.o": [*common, "-O2", *includes, str(SOURCES / "bindings.cpp")]}
    for name, flags in INSTRUCTION_SETS.items():
        kernels = [f"-DFOSLS_BACKEND={name}_backend", str(SOURCES / "cpu" / "backend.cpp")]
        commands[f"{name}.o"] = [*common, *KERNEL_FLAGS, *flags, *kernels]
    return commands


def link_command(compiler: list[str], objects: list[str]) -> list[str]:
    system = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-ldl"]
    return [*compiler, "-shared", *objects, *system, *from_environment("LDFLAGS")]


def ninja_file(compiler: list[str]) -> str:
    def quoted(command: list[str]) -> str:
        return shlex.join(command).replace("$", "$$")

    commands = compile_commands(compiler)
    lines = [
        "rule compile\n  command = $run -MD -MF $out.d -c -o $out\n  depfile = $out.d",
        "rule link\n  command = $run -o $out",
        *[f"build {name}: compile\n  run = {quoted(run)}" for name, run in commands.items()],
        f"build native.so: link {' '.join(commands)}",
        f"  run = {quoted(link_command(compiler, list(commands)))}",
    ]
    return "\n".join(lines) + "\n"


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(ninja_file(COMPILER))
        jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
        program = shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja")
        subprocess.run([program, *jobs], cwd=folder, check=True)
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "native.so", target)


class BuildPython(build_py):
    def run(self) -> None:
        """Leave a note of why there is no extension, for the warning at first use."""
        super().run()
        package = Path("." if self.editable_mode else self.build_lib, "fosls_fast")
        note = package / "_kernels" / "not_built.txt"
        note.unlink(missing_ok=True)
        if OBSTACLE:
            print(f"fosls_fast: building without the fused kernels: {OBSTACLE}", file=sys.stderr)
            note.write_text(OBSTACLE)


COMPILER = from_environment("CXX") or ["c++"]
OBSTACLE = obstacle(COMPILER)

setup(
    ext_modules=[] if OBSTACLE else [Extension("fosls_fast._native", sources=[])],
    cmdclass={"build_ext": NinjaBuild, "build_py": BuildPython},
)
