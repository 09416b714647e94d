"""The share of the FMA peak that `loss(net).backward()` reaches, on widths of every kind.

OMP_NUM_THREADS=1 python -m benchmarks.share
"""

import time

import torch

import fosls_fast as ff
from benchmarks.conftest import peak
from benchmarks.test_step import make_loss, step_flops
from fosls_fast._kernels import Layers

SHAPES = [(3, 20), (5, 40), (4, 50), (4, 64), (3, 80), (6, 96), (4, 128)]


def share(loss, depth, width, dtype):
    net, times = ff.MLP([loss.inputs, *[width] * depth, loss.outputs]).to(dtype), []
    while len(times) < 10 or sum(times) < 0.5:
        net.zero_grad()
        start = time.process_time()
        loss(net).backward()
        times.append((time.process_time() - start) / torch.get_num_threads())
    flops = step_flops(Layers.of(net), loss.objective.batches(net))
    return flops / min(times) / peak(torch.finfo(dtype).bits)


if __name__ == "__main__":
    for dtype in (torch.float32, torch.float64):
        print(f"{dtype}: {peak(torch.finfo(dtype).bits) / 1e9:.0f} GFLOP/s")
        for name in ("FoslsLoss", "HeatLoss"):
            shares = [f"{d}x{w} {share(make_loss(name, 8192), d, w, dtype):.0%}" for d, w in SHAPES]
            print(name, *shares, flush=True)
