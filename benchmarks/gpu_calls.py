"""Times `ff.jet` and `ff.train` on the CPU and on a GPU.

python -m benchmarks.gpu_calls [DEVICE ...]
"""

import sys
import time
from pathlib import Path

import torch

import fosls_fast as ff
from benchmarks.test_step import plasma
from fosls_fast._training import train

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

train.EXACT_WORK = float("inf")  # time exact iterations, at any size


def laplacian(device, depth, width, points):
    net, x = ff.MLP([2, *[width] * depth, 1]).to(device), torch.rand(points, 2, device=device)
    return lambda: ff.jet(net, x, [(0, 0), (1, 1)]).second.sum(2).square().mean().backward()


def iteration(device, depth, width, points):
    net, loss = ff.MLP([2, *[width] * depth, 3]).to(device), ff.FoslsLoss(plasma(), points=points)
    return lambda: ff.train(net, loss, iterations=1)


def least_seconds(call, device):
    """Of up to 20 calls in about a second, after a first that is not timed."""
    times = []
    while len(times) < 2 or (sum(times[1:]) < 0.5 and len(times) <= 20):
        start = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def main():
    devices = sys.argv[1:] or ["cpu", "cuda"]
    print(f"ms on {' and '.join(devices)}, with {torch.get_num_threads()} threads")
    for make, *arguments in [
        (laplacian, 4, 64, 4096),
        (laplacian, 4, 64, 262144),
        (iteration, 3, 16, 1024),
        (iteration, 3, 32, 16384),
    ]:
        torch.manual_seed(0)
        times = [least_seconds(make(device, *arguments), device) for device in devices]
        print(make.__name__, *arguments, *[f"{1e3 * t:.4g}" for t in times], flush=True)


if __name__ == "__main__":
    main()
