"""Compiles the extension through ninja. All other packaging is in pyproject.toml."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

SOURCES = Path(__file__).resolve().parent / "csrc"
FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", f"-I{SOURCES}"]
# Contraction into FMAs is the only liberty taken with floating point.
KERNEL_FLAGS = ["-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"]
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

# Code for 8.0 also runs on 8.6 to 8.9; on newer cards the driver compiles the PTX.
ARCHITECTURES = "7.5 8.0 9.0+PTX"
HOPPER = "-gencode=arch=compute_90a,code=sm_90a"  # wgmma runs on 9.0 and nothing later
NAMED_ARCHITECTURES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
    "Blackwell+Tegra": "11.0",
    "native": ARCHITECTURES,
}
OLDEST_CARD = 70  # the compute capability that the kernels need
CUDA_PROBE = """
#include <string>
#if 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ < 1201
#error nvcc is older than 12.1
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


def architecture_flags(known: list[int]) -> list[str]:
    """nvcc's options for TORCH_CUDA_ARCH_LIST, given the compute capabilities that it knows.

    The variable is often set for a whole machine or image, so an entry that cannot be built is
    no error. PTX for an older card serves a newer one, and stands in wherever it can.
    """
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split() or ["native"]
    known, codes = sorted(card for card in known if card >= OLDEST_CARD), set()
    for entry in " ".join(NAMED_ARCHITECTURES.get(name, name) for name in listed).split():
        if not (match := re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)):
            raise ValueError(f"TORCH_CUDA_ARCH_LIST must be like '8.0 9.0+PTX'; it has {entry!r}")
        card, suffix, ptx = int(match[1] + match[2]), match[3], match[4]
        if card in known:
            codes |= {(f"{card}{suffix}", code) for code in ("sm", "compute")[: 2 if ptx else 1]}
        elif older := [other for other in known if other < card]:
            codes.add((str(older[-1]), "compute"))
        else:
            print(f"fosls_fast: no CUDA kernels for {entry}, which is too old", file=sys.stderr)
            if ptx:  # which asks for all later cards too
                codes.add((str(known[0]), "compute"))
    return sorted(f"-gencode=arch=compute_{card},code={code}_{card}" for card, code in codes)


def find_cuda(compiler: list[str]) -> tuple[list[str], list[str], list[str]] | None:
    """The nvcc command, its options for the cards, and those that link its static runtime."""
    wanted = os.environ.get("FOSLS_FAST_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise ValueError(f"FOSLS_FAST_CUDA must be 0, 1 or unset; got {wanted!r}")
    if wanted == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    places = [*([f"{home}/bin/nvcc"] if home else []), "nvcc", "/usr/local/cuda/bin/nvcc"]
    trouble = "no nvcc was found"
    if program := next(filter(None, map(shutil.which, places)), None):
        # nvcc takes a bare compiler, so the last word drops a wrapper such as ccache.
        host = [word for word in compiler if not word.startswith("-")][-1]
        nvcc = [program, "-std=c++17", *([] if "NVCC_CCBIN" in os.environ else ["-ccbin", host])]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "probe.cu").write_text(CUDA_PROBE)
            probe = [*nvcc, "-v", "-ptx", "probe.cu"]
            result = subprocess.run(probe, cwd=folder, text=True, capture_output=True)
        if result.returncode == 0:
            known = subprocess.check_output([program, "--list-gpu-arch"], text=True)
            if cards := architecture_flags(list(map(int, re.findall(r"compute_(\d+)", known)))):
                folders = re.findall(r"^#\$ LIBRARIES=(.*)", result.stderr, re.MULTILINE)
                # Hidden, so that neither this runtime nor torch's own stands in for the other.
                runtime = ["-lcudart_static", "-Wl,--exclude-libs,ALL", "-lrt", "-pthread"]
                return nvcc, cards, [*shlex.split(" ".join(folders)), *runtime]
            trouble = f"every card in TORCH_CUDA_ARCH_LIST is too old for the kernels or {program}"
        else:
            errors = [line for line in result.stderr.splitlines() if not line.startswith("#$")]
            trouble = f"{program} does not work with {host}: " + "\n".join(errors)
    if wanted:
        raise RuntimeError(f"FOSLS_FAST_CUDA is 1, but {trouble}")
    print(f"fosls_fast: building without the CUDA kernels: {trouble}", file=sys.stderr)
    return None


def compile_commands(compiler: list[str]) -> dict[str, list[str]]:
    """The command that compiles each object file, but for its output."""
    common = [*compiler, *FLAGS, "-O2", *from_environment("CXXFLAGS")]
    includes = [
        f"-isystem{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))
    ]
    commands = {"bindings.o": [*common, *includes, str(SOURCES / "bindings.cpp")]}
    for name, flags in INSTRUCTION_SETS.items():
        kernels = [f"-DFOSLS_BACKEND={name}_backend", str(SOURCES / "cpu" / "backend.cpp")]
        commands[f"{name}.o"] = [*common, *KERNEL_FLAGS, *flags, *kernels]
    solver = str(SOURCES / "solver" / "bindings.cpp")
    unrolled = ["-O3" if flag == "-O2" else flag for flag in common]
    commands["blocks.o"] = [*unrolled, *KERNEL_FLAGS, *includes, solver]
    if CUDA:
        host = "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra"
        nvcc, cards, cuda = [*CUDA[0], "-O2", host, f"-I{SOURCES}"], CUDA[1], {}
        commands["bindings.o"].append("-DFOSLS_CUDA=kCuda")
        if any("code=sm_90" in flag for flag in cards):
            for command in (nvcc, commands["bindings.o"]):
                command.append("-DFOSLS_HOPPER")
            cuda["hopper.o"] = [*nvcc, HOPPER, str(SOURCES / "cuda" / "hopper" / "kernel.cu")]
        cuda["cuda.o"] = [*nvcc, *cards, str(SOURCES / "cuda" / "backend.cu")]
        commands = cuda | commands  # the slowest first
    return commands


def link_command(compiler: list[str], objects: list[str]) -> list[str]:
    system = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-ldl"]
    runtime = CUDA[2] if CUDA and "cuda.o" in objects else []
    return [*compiler, "-shared", *objects, *runtime, *system, *from_environment("LDFLAGS")]


def ninja_file(compiler: list[str]) -> str:
    def quoted(command: list[str]) -> str:
        return shlex.join(command).replace("$", "$$")

    commands = compile_commands(compiler)
    lines = [
        "rule compile\n  command = $run -MD -MF $out.d -c -o $out\n  depfile = $out.d",
        "rule link\n  command = $run -o $out",
        *[f"build {name}: compile\n  run = {quoted(run)}" for name, run in commands.items()],
    ]
    kernels = [name for name in commands if name != "blocks.o"]
    for module, objects in ("_native", kernels), ("_blocks", ["blocks.o"]):
        run = quoted(link_command(compiler, objects))
        lines.append(f"build {module}.so: link {' '.join(objects)}\n  run = {run}")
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
        shutil.copy(folder / f"{extension.name.rpartition('.')[2]}.so", target)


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


MODULES = "_native", "_blocks"  # the kernels, and the solver's tables and factors
COMPILER = from_environment("CXX") or ["c++"]
OBSTACLE = obstacle(COMPILER)
CUDA = None if OBSTACLE else find_cuda(COMPILER)

setup(
    ext_modules=[]
    if OBSTACLE
    else [Extension(f"fosls_fast.{name}", sources=[]) for name in MODULES],
    cmdclass={"build_ext": NinjaBuild, "build_py": BuildPython},
)
