"""Whole iterations of `ff.train` on a GPU: Adam beside compiled peers, and Gauss-Newton.

    python -m benchmarks.gpu_train [--device cuda] [--cases fosls-3x32-4096 ...]

A peer runs hand-written forward mode and Adam: under `jax.jit`, with 50 iterations in one
`fori_loop`, or under `torch.compile` in one CUDA graph with fused Adam. Each method is compiled
in a process of its own, and they take turns on the card. All is in full float32.
"""

import argparse
import fcntl
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

import fosls_fast as ff
from benchmarks import peers
from benchmarks.gpu_steps import captured
from benchmarks.test_step import as_task, plasma

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from networks import PINNS  # noqa: E402

CASES = ["fosls-3x32-4096", "fosls-8x20-10000", "fosls-4x50-20000", "fosls-5x96-200000"]
CASES += ["fosls-4x256-16384", "burgers-8x20-10000", "burgers-4x64-65536", "burgers-4x256-16384"]
METHODS = ["compile-rows", "jax-rows", "jax-columns", "train"]
NU, RATE, BURST, SECONDS = 0.01 / math.pi, 1e-3, 50, 0.4


def burgers(points):
    """The loss, and the same as a peer's task with its data."""
    inside, edge = torch.rand(points, 2), torch.rand(200, 2) * torch.tensor([1.0, 0.0])
    start = -torch.sin(math.pi * edge[:, 0])
    residuals = {
        "pde": ff.Residual(lambda x, j: j.d(1) + j.value * j.d(0) - NU * j.d(0, 0), inside),
        "start": ff.Residual(lambda x, j, u: j.value[:, 0] - u, edge, data=start),
    }

    def task(push, data):
        d, first = push(peers.Inputs(data[0], ((3, 1, 1),))), push(peers.Inputs([data[1]]))
        r = d(2, 0) + d(0, 0) * d(1, 0) - NU * d(3, 0)
        return (r * r).mean() + ((first(0, 0) - data[2]) ** 2).mean()

    return ff.ResidualLoss(residuals), task, [[inside, *torch.eye(3, 2)[:, None]], edge, start]


def by_jax(net, task, data, layout):
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")
    xp, tree = jax.numpy, jax.tree.map
    theta, arrays = tree(lambda t: xp.asarray(t.detach().numpy()), (list(net.parameters()), data))

    def loss(theta, arrays):
        return task(lambda inputs: peers.forward_mode(xp, theta, inputs, layout), arrays)

    @jax.jit
    def burst(state, arrays):
        def step(_, state):
            theta, m, v, t, _ = state
            value, g = jax.value_and_grad(loss)(theta, arrays)
            m = tree(lambda m, g: 0.9 * m + 0.1 * g, m, g)
            v = tree(lambda v, g: 0.999 * v + 0.001 * g * g, v, g)
            a, b = 1 - 0.9**t, 1 - 0.999**t
            theta = tree(lambda p, m, v: p - RATE * m / a / (xp.sqrt(v / b) + 1e-8), theta, m, v)
            return theta, m, v, t + 1, value

        return jax.lax.fori_loop(0, BURST, step, state)

    state = [(theta, *[tree(xp.zeros_like, theta)] * 2, xp.float32(1), xp.float32(0))]

    def run(bursts):
        for _ in range(bursts):
            state[0] = burst(state[0], arrays)
        return float(state[0][-1])

    return run


def by_compile(net, task, data, layout, device):
    data = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), data)
    gradients = peers.compiled(net.to(device), task, data, layout)
    adam = torch.optim.Adam(net.parameters(), RATE, fused=True, capturable=device == "cuda")

    def step():
        value = gradients()[0]
        adam.step()
        return value

    step = captured(step) if device == "cuda" else step
    return lambda bursts: [step() for _ in range(bursts * BURST)][-1].item()


def by_train(net, loss, device):
    adam = torch.optim.Adam(net.to(device).parameters(), RATE)
    return lambda bursts: ff.train(net, loss, bursts * BURST, adam, progress=False).losses[-2]


def measure(method, case, device, lock):
    """Seconds an iteration, with the capture in each call of `ff.train`, and the 50th loss."""
    kind, depth, width, points = case.replace("x", "-").split("-")
    torch.manual_seed(0)
    loss, *task = (
        burgers(int(points)) if kind == "burgers" else [ff.FoslsLoss(plasma(), int(points))]
    )
    net = ff.MLP([loss.inputs, *[int(width)] * int(depth), loss.outputs])
    if method == "train":
        run = by_train(net, loss, device)
    else:
        make = by_jax if method.startswith("jax") else partial(by_compile, device=device)
        run = make(net, *(task or as_task(loss.objective.batches(net))), method.split("-")[1])
    value = run(1)
    Path(f"{lock}-{method}-{case}").touch()
    while not Path(lock).exists():  # until every process has compiled
        time.sleep(0.1)
    with open(lock) as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        bursts, seconds = 1, 0.0
        while seconds < SECONDS:
            bursts = math.ceil(1.3 * bursts * SECONDS / seconds) if seconds else 1
            start = time.perf_counter()
            run(bursts)
            seconds = time.perf_counter() - start
    return seconds / bursts / BURST, value


def compare(cases, device):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    jobs = [(method, case) for method in METHODS for case in cases]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(jobs)) as pool:
        lock = Path(folder, "lock")

        def child(method, case):
            command = [sys.executable, "-m", __spec__.name, "--device", device, "--cases", case]
            command += ["--method", method, "--lock", lock]
            ran = subprocess.run(command, env=environment, capture_output=True, text=True)
            Path(f"{lock}-{method}-{case}").touch()
            if ran.returncode:
                print(method, case, "failed:", ran.stderr[-600:])
            return (
                (math.inf, math.nan) if ran.returncode else json.loads(ran.stdout.splitlines()[-1])
            )

        running = {job: pool.submit(child, *job) for job in jobs}
        while len(os.listdir(folder)) < len(jobs):
            time.sleep(0.1)
        lock.touch()
    print(f"Adam, ms an iteration (the 50th loss): {', '.join(METHODS)}; ratio to the best peer")
    for case in cases:
        rows = [running[method, case].result() for method in METHODS]
        cells = [f"{1e3 * seconds:.3f} ({value:.2e})" for seconds, value in rows]
        print(case, *cells, f"{min(row[0] for row in rows[:-1]) / rows[-1][0]:.1f}", flush=True)


def gauss_newton(device, iterations=60):
    print(f"Gauss-Newton: ms an iteration, and the error after {iterations}")
    for name in ("N1", "N4", "N5-fourier", "N8-5", "N8-20"):
        for dtype in (torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            with torch.device(device):
                ff.train((pinn := PINNS[name]()).net, pinn.loss(), 1, progress=False)
                pinn = PINNS[name]()
                history = ff.train(pinn.net, pinn.loss(), iterations, max_seconds=4, progress=False)
                each = 1e3 * history.seconds / (len(history.losses) - 1)
                print(name, dtype, f"{each:.1f}", f"{pinn.error():.1e}", history, flush=True)
    torch.set_default_dtype(torch.float32)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--cases", nargs="*", default=CASES)
    parser.add_argument("--only", choices=["adam", "gauss-newton"])
    parser.add_argument("--method", help=argparse.SUPPRESS)
    parser.add_argument("--lock", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.method:
        print(json.dumps(measure(options.method, *options.cases, options.device, options.lock)))
    else:
        if options.only != "gauss-newton":
            compare(options.cases, options.device)
        if options.only != "adam":
            gauss_newton(options.device)
