"""Times one method's step on `FoslsLoss`, in a process of its own, for gpu.py."""

import argparse
import copy
import functools
import json
import math
import statistics
import sys
import time

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

import fosls_fast as ff
from benchmarks import peers
from benchmarks.test_step import as_task, plasma, step_flops
from fosls_fast._kernels import Layers, backend

SECONDS = 0.3  # the least time to spend on a measurement


@functools.lru_cache(maxsize=1)
def make_loss(points):
    return ff.FoslsLoss(plasma(), points=points, backend="fused")


def captured(step):
    """`step` as the replay of one CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()

    def replay(step=step):  # which holds the tensors that the graph reads
        graph.replay()
        return results

    return replay


def make_step(method, net, loss, device):
    if method.startswith("fused"):
        net.to(device)
        step = peers.torch_step(net, lambda: loss(net))
    else:
        # One batch of each kind, as a peer has no reason to split the points.
        task, data = as_task(loss.objective.batches(net))
        if method.startswith("jax"):
            return peers.COMPILED[method](net, task, data)
        data = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), data)
        step = peers.COMPILED.get(method, peers.nested)(net.to(device), task, data)
    return captured(step) if device == "cuda" and method not in ("fused", "nested") else step


def median_seconds(step, device):
    """Each step is awaited, as JAX's is."""
    times = []
    while len(times) < 5 or sum(times) < SECONDS:
        start = time.perf_counter()
        step()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def digest(loss, gradients):
    """The loss, and its slope in eight fixed directions."""
    parts = [part.cpu() if torch.is_tensor(part) else part for part in gradients]
    gradient = np.concatenate([np.asarray(part).ravel() for part in parts])
    directions = np.random.default_rng(0).standard_normal((8, len(gradient)))
    return [loss.item(), *(directions @ gradient).tolist()]


@functools.cache
def peak(device, dtype):
    """FLOP/s of a large matmul on the units that the kernels use; three TF32 terms count once."""
    on_gpu, matmul = device == "cuda", torch.backends.cuda.matmul
    engine = backend.cards.variant(torch.device(device, 0), dtype).engine if on_gpu else "fma"
    before = matmul.allow_tf32
    split = engine != "fma" and dtype == torch.float32 and not before
    matmul.allow_tf32 = before or split
    size = 8192 if on_gpu else 256
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    rate = 2 * size**3 / median_seconds(lambda: matrix @ matrix, device)
    matmul.allow_tf32 = before
    print(f"matmul for engine {engine}: {rate / 1e12:.3g} TFLOP/s")
    return rate / 3 if split else rate


def measure(method, case, device, dtype):
    depth, width, points = map(int, case.replace("x", "-").split("-"))
    loss, on_gpu = make_loss(points), device == "cuda"
    torch.manual_seed(0)
    net = ff.MLP([loss.inputs, *[width] * depth, loss.outputs]).to(dtype)
    step = make_step(method, copy.deepcopy(net), loss, device)
    row = {"case": case, "method": method, "answer": digest(*step()), "bytes": math.nan}
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    row["seconds"] = median_seconds(step, device)
    if on_gpu:
        row["bytes"] = torch.cuda.max_memory_allocated()
    if method == "fused":
        layers = Layers.of(net.to(device))
        flops = step_flops(layers, loss.objective.batches(net))
        row["share"] = flops / row["seconds"] / peak(device, dtype)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method")
    parser.add_argument("cases", nargs="+", help="such as 4x64-65536")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tf32", action="store_true")
    parser.add_argument("--record", type=argparse.FileType("a"), default=sys.stdout)
    options = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = options.tf32
    version = f"torch {torch.__version__}"
    if options.method.startswith("jax"):
        import jax

        jax.config.update("jax_platforms", options.device)  # never the CPU in the GPU's place
        precision = "tensorfloat32" if options.tf32 else "highest"
        jax.config.update("jax_default_matmul_precision", precision)
        version = f"JAX {jax.__version__}"
    machine = f"{torch.cuda.get_device_name() if options.device == 'cuda' else 'CPU'}, {version}"
    for case in options.cases:
        try:
            row = measure(options.method, case, options.device, getattr(torch, options.dtype))
        except torch.OutOfMemoryError:
            if options.method != "nested":
                raise
            print(f"{case} does not fit in the card's memory")
        else:
            print(json.dumps(row | {"machine": machine}), file=options.record, flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
