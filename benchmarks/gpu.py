"""Builds, tests, sanitizes and benchmarks the CUDA kernels, with no network, in ten minutes.

    python benchmarks/gpu.py [--out FOLDER] [--dtype float64] [--tf32]

Each stage has its own time, plus what the earlier ones left, and is cut off after that.
`--device cpu` rehearses all but the sanitizers on small shapes, for a machine with no GPU.
"""

import argparse
import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from peers import COMPILED

ROOT = Path(__file__).resolve().parents[1]
SECONDS = {"build": 60, "check": 200, "compile": 130, "time": 170}
PEERS = list(COMPILED)
METHODS = ["fused", "fused-graph", "nested", *PEERS]
NETWORKS, POINTS = ["3x32", "4x64", "10x128"], [4096, 65536, 1 << 20]
SANITIZERS = ["memcheck", "racecheck", "synccheck", "initcheck"]


class Session:
    """Runs commands in an installed copy of the package, each with a log under `out`."""

    def __init__(self, options, site):
        self.options, self.site, self.failed = options, site, []
        self.deadline = time.monotonic()
        self.environment = {
            **os.environ,
            "PYTHONPATH": str(site),
            "PYTHONUNBUFFERED": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(site / "inductor"),
            "JAX_COMPILATION_CACHE_DIR": str(site / "xla"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95",
        }

    def begin(self, stage):
        self.deadline += SECONDS[stage] * self.options.patience

    def run(self, name, *command, needed=True, **variables):
        start = time.monotonic()
        with (self.options.out / f"{name}.log").open("w") as log:
            where = {"cwd": self.site, "env": self.environment | variables, "process_group": 0}
            process = subprocess.Popen(command, stdout=log, stderr=log, **where)
            try:
                outcome = "failed" if process.wait(max(self.deadline - start, 0)) else "passed"
            except subprocess.TimeoutExpired:
                outcome = "ran out of time"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
        print(f"{name}: {outcome} in {time.monotonic() - start:.0f} s", flush=True)
        if needed and outcome != "passed":
            self.failed.append(name)

    def steps(self, name, method, cases, *more, **settings):
        options = self.options
        common = ["--device", options.device, "--dtype", options.dtype, *["--tf32"] * options.tf32]
        worker = [sys.executable, "-m", "benchmarks.gpu_steps", method, *cases, *common, *more]
        self.run(name, *worker, **settings)


def build(session):
    session.begin("build")
    card = torch.cuda.get_device_capability() if session.options.device == "cuda" else (9, 0)
    offline = ["--no-build-isolation", "--no-deps", "--no-index", "--target", session.site]
    cuda = {"FOSLS_FAST_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "{}.{}".format(*card)}
    session.run("build", sys.executable, "-m", "pip", "install", "-v", *offline, ROOT, **cuda)
    for folder in ("tests", "benchmarks"):
        shutil.copytree(ROOT / folder, session.site / folder)
    shutil.copy(ROOT / "pyproject.toml", session.site)


def check(session):
    session.begin("check")
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    on_gpu = session.options.device == "cuda"
    # Alone on the card, as some of these tests tell by the order of events that nothing waits.
    session.run("streams-and-graphs", *pytest, "tests/cuda/test_gpu.py", "-k", "not trial")
    with ThreadPoolExecutor(8) as pool:
        pool.submit(session.run, "train", *pytest, "tests/cuda/test_train.py", OMP_NUM_THREADS="2")
        for engine in ["default", "mma", "fma"] if on_gpu else ["baseline"]:
            kernels = ["tests/kernels", "-k", f"cuda:0-{engine}" if on_gpu else engine]
            pool.submit(session.run, f"kernels-{engine}", *pytest, *kernels, OMP_NUM_THREADS="2")
        for tool in SANITIZERS if on_gpu else []:
            # initcheck must see torch's kernels write the inputs.
            ours = [] if tool == "initcheck" else ["--kernel-name", "kns=fosls"]
            command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *ours]
            trials = [*pytest, "tests/cuda/test_gpu.py::test_trial"]
            pool.submit(session.run, tool, *command, *trials, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def warm_caches(session, cases):
    """Compile the peers side by side. The last case needs half the card, so it goes one by one."""
    session.begin("compile")
    peers = [method for method in session.options.methods if method in PEERS]
    workers = max(1, min(8, len(os.sched_getaffinity(0)) // 2))
    settings = {"needed": False, "OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    with ThreadPoolExecutor(workers) as light, ThreadPoolExecutor(1) as heavy:
        for case in sorted(cases, key=lambda case: -int(case.split("x")[0])):
            for peer in peers:
                pool = heavy if case == cases[-1] else light
                pool.submit(session.steps, f"compile-{peer}-{case}", peer, [case], **settings)


def time_steps(session, cases):
    session.begin("time")
    record = session.options.out / "steps.jsonl"
    record.write_text("")
    for method in session.options.methods:
        session.steps(f"time-{method}", method, cases, "--record", record)
    return [json.loads(line) for line in record.read_text().splitlines()]


def report(session, rows, cases):
    """Print the table. A method whose loss or gradient is not the fused one's is a failure."""
    results = {(row["case"], row["method"]): row for row in rows}
    tolerance = 1e-2 if session.options.tf32 else 1e-4
    ratios = {"fused": [], "fused-graph": []}
    header = [*METHODS, "ratio", "graph ratio", "of peak", "MB", "nested MB"]
    print(f"\nmedian ms of a step in {session.options.dtype}; ratio: fastest peer over fused")
    print(" " * 15, *[f"{name:>15}" for name in header])
    for case in cases:
        found = {method: results[case, method] for method in METHODS if (case, method) in results}
        ms = {method: 1e3 * row["seconds"] for method, row in found.items()}
        cells = [ms.get(method, math.nan) for method in METHODS]
        if "fused" in found:
            ours = found["fused"]
            for method, row in found.items():
                scales = [ours["answer"][0], *[max(map(abs, ours["answer"][1:]))] * 8]
                pairs = zip(row["answer"], ours["answer"], scales, strict=True)
                if not all(abs(a - b) <= tolerance * scale for a, b, scale in pairs):
                    session.failed.append(f"agreement of {method} on {case}")
            best = min([ms[peer] for peer in PEERS if peer in ms], default=math.nan)
            for method, values in ratios.items():
                values.append(best / ms.get(method, math.nan))
                cells.append(values[-1])
            nested = found.get("nested", {"bytes": math.nan})
            cells += [ours["share"], ours["bytes"] / 1e6, nested["bytes"] / 1e6]
        print(f"{case:>15}", *[f"{cell:15.4g}" for cell in cells])
    for method, values in ratios.items():
        if known := [value for value in values if not math.isnan(value)]:
            summary = (
                f"geometric mean {statistics.geometric_mean(known):.2f}, least {min(known):.2f}"
            )
            print(f"{method} over {len(known)} of {len(cases)} cases: {summary}")
    print(*sorted({row["machine"] for row in rows}), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--out", type=Path, default=ROOT / "out" / "gpu", help="for the logs")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--tf32", action="store_true", help="allow plain TF32 to every method")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="to time")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; pass --device cpu for a rehearsal")
    if options.device == "cuda" and not shutil.which("compute-sanitizer"):
        parser.error("compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")
    options.out = options.out.resolve()
    options.out.mkdir(parents=True, exist_ok=True)
    cases = [f"{network}-{points}" for points in POINTS for network in NETWORKS]
    cases = cases if options.device == "cuda" else ["2x16-256", "1x8-512"]
    with tempfile.TemporaryDirectory() as folder:
        session = Session(options, Path(folder))
        build(session)
        if not session.failed:
            check(session)
            warm_caches(session, cases)
            report(session, time_steps(session, cases), cases)
    if session.failed:
        sys.exit(f"not passed: {', '.join(session.failed)}; the logs are in {options.out}")


if __name__ == "__main__":
    main()
