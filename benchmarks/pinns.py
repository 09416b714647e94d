"""Whole iterations with Adam on the PINNs of tests/networks.py, by each route and on each peer.

    python -m benchmarks.pinns [--device cuda] [--methods nested fuse loss] [--cases N1 N4]

A case such as 4x256-16384 is Burgers' equation on that network, at that many points. On a CPU the
times are the process's own, so use one thread.
"""

import argparse
import dataclasses
import json
import math
import statistics
import sys
import time
from pathlib import Path

import torch

import fosls_fast as ff
from benchmarks.forward_mode import source
from benchmarks.gpu_steps import captured
from fosls_fast._kernels.compiler.trace import Trace

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import networks

PEERS = ["jax-rows", "jax-columns", "compile"]
METHODS = ["nested", "fuse", "jet", "loss", "train", *PEERS]
RATE = 1e-5
ITERATIONS = 300  # of a call of `ff.train` that are timed


def make(case):
    if case in networks.PINNS:
        return networks.PINNS[case]()
    depth, width, points = map(int, case.replace("x", "-").split("-"))
    pinn = networks.burgers(points / 10_000)
    return dataclasses.replace(pinn, net=networks.Net([2, *[width] * depth, 1], *pinn.bounds))


def torch_step(parameters, loss, graph=False):
    on_gpu = parameters[0].is_cuda
    adam = torch.optim.Adam(parameters, RATE, fused=on_gpu, capturable=graph and on_gpu)

    def step():
        adam.zero_grad()
        value = loss()
        value.backward()
        adam.step()
        return value

    return captured(step) if graph and on_gpu else step


def traced(pinn, columns):
    """The loss as `f(xp, nn, tensors, inputs)`, with those tensors and inputs."""
    terms, tensors, arrays = [], {}, []
    for r in pinn.residuals.values():
        groups = list(r.points) if isinstance(r.points, tuple) else [r.points]
        function = r.function
        if isinstance(pinn.net, networks.Periodic):  # the peers are spared the causal weights
            function = networks.phase_field

        def rows(*inputs, function=function, count=len(groups)):  # noqa: B008
            jets = [ff.jet(pinn.net, x) for x in inputs[:count]]
            return function(inputs[0], *jets, *inputs[count:])

        trace, names = Trace(rows, groups + [r.data] * (r.data is not None)), {}
        exec(source(trace.graph.outputs, columns), names)
        slots = [tensors.setdefault(id(t), (len(tensors), t))[0] for t in trace.uniforms]
        terms.append((names["f"], r.weight, slots))
        arrays.append(trace.inputs)

    def loss(xp, nn, tensors, arrays):
        parts = zip(terms, arrays, strict=True)
        return sum(w * f(xp, nn, x, [tensors[i] for i in slots]) for (f, w, slots), x in parts)

    return (
        loss,
        [t.detach().clone().requires_grad_(t.requires_grad) for _, t in tensors.values()],
        arrays,
    )


def jax_step(pinn, columns):
    import jax
    import jax.numpy as jnp

    loss, tensors, arrays = traced(pinn, columns)
    jax.config.update("jax_platforms", tensors[0].device.type)
    jax.config.update("jax_enable_x64", tensors[0].dtype == torch.float64)
    jax.config.update("jax_default_matmul_precision", "highest")
    trained = [i for i, t in enumerate(tensors) if t.requires_grad]
    tensors, arrays = jax.tree.map(
        lambda t: jnp.asarray(t.detach().cpu().numpy()), (tensors, arrays)
    )

    @jax.jit
    def update(state, arrays):
        def value(own):
            return loss(jnp, jax.nn, [own.get(i, t) for i, t in enumerate(tensors)], arrays)

        (p, m, v, n), each = state, jax.tree.map
        total, g = jax.value_and_grad(value)(p)
        m, v = (
            each(lambda m, g: 0.9 * m + 0.1 * g, m, g),
            each(lambda v, g: 0.999 * v + 0.001 * g * g, v, g),
        )
        size = RATE * jnp.sqrt(1 - 0.999**n) / (1 - 0.9**n)
        return total, (
            each(lambda p, m, v: p - size * m / (jnp.sqrt(v) + 1e-8), p, m, v),
            m,
            v,
            n + 1,
        )

    own = {i: tensors[i] for i in trained}
    state = [(own, *[jax.tree.map(jnp.zeros_like, own)] * 2, jnp.ones((), tensors[0].dtype))]

    def step():
        total, state[0] = update(state[0], arrays)
        return total

    return step


def make_step(method, pinn):
    if method.startswith("jax"):
        return jax_step(pinn, method == "jax-columns")
    if method == "compile":
        loss, tensors, arrays = traced(pinn, False)
        torch.compiler.reset()
        compiled = torch.compile(
            lambda: loss(torch, torch.nn.functional, tensors, arrays), fullgraph=True, dynamic=False
        )
        return torch_step([t for t in tensors if t.requires_grad], compiled, graph=True)
    loss, fused = pinn.loss(backend="fused"), ff.fuse(pinn.net, "fused")
    routes = {
        "nested": lambda: pinn.nested(pinn.net),
        "fuse": lambda: pinn.nested(fused),
        "jet": lambda: pinn.by_jet(pinn.net, "fused"),
        "loss": lambda: loss(pinn.net),
    }
    return torch_step(pinn.parameters, routes[method])


def seconds(method, pinn, device, least):
    """The median time of an iteration. On a GPU, ten at a time are queued and then awaited."""
    clock, batch = (time.perf_counter, 10) if device == "cuda" else (time.process_time, 1)
    truth, times = pinn.nested(pinn.net).item(), []
    if method == "train":  # less a short call, which captures its graph too
        loss = pinn.loss(backend="fused")
        for iterations in (10, 10, 10 + ITERATIONS):
            adam, start = torch.optim.Adam(pinn.parameters, RATE, fused=True), clock()
            ff.train(pinn.net, loss, iterations, optimizer=adam, progress=False)
            times.append(clock() - start)
        return (times[2] - times[1]) / ITERATIONS
    step = make_step(method, pinn)
    spared = method in PEERS and isinstance(pinn.net, networks.Periodic)
    # A graph has taken a few steps by the time that it is captured.
    assert math.isclose(step().item(), truth, rel_tol=0.05) or spared, method
    step().item()
    while len(times) < 3 or sum(times) * batch < least:
        start = clock()
        [step() for _ in range(batch)][-1].item()
        times.append((clock() - start) / batch)
    return statistics.median(times)


def report(rows):
    """A table in ms, with the geometric means and least values of the ratios."""
    methods = [m for m in METHODS if any(m in row for row in rows.values())]
    print(f"{'':14}", *[f"{m:>11}" for m in methods])
    for case, row in rows.items():
        print(f"{case:14}", *[f"{1e3 * row.get(m, math.nan):11.4g}" for m in methods])
    for ours in ("fuse", "jet", "loss", "train"):
        for name, others in (("nested autograd", ["nested"]), ("the fastest peer", PEERS)):
            timed = [r for r in rows.values() if ours in r and r.keys() & others]
            if ratios := [min(r[m] for m in r.keys() & others) / r[ours] for r in timed]:
                mean = statistics.geometric_mean(ratios)
                print(f"{ours}: {mean:.2f} times {name} on {len(ratios)}, least {min(ratios):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS[:4] + PEERS)
    parser.add_argument("--cases", nargs="+", default=list(networks.PINNS))
    parser.add_argument("--seconds", type=float, default=0.5, help="the least for a measurement")
    parser.add_argument("--record", type=Path, help="a file of times to add to, and to report")
    options = parser.parse_args()
    torch.set_default_dtype(getattr(torch, options.dtype))
    rows = {}
    if options.record and options.record.exists():
        rows = json.loads(options.record.read_text())
    for case in options.cases:
        for method in options.methods:
            with torch.device(options.device):
                pinn = make(case)
            rows.setdefault(case, {})[method] = seconds(
                method, pinn, options.device, options.seconds
            )
            if options.record:
                options.record.write_text(json.dumps(rows))
    report(rows)


if __name__ == "__main__":
    main()
