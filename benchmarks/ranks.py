"""A step and a Gauss-Newton iteration on any number of ranks, at one thread each.

torchrun --nnodes 1 --master-addr 127.0.0.1 --nproc-per-node 2 benchmarks/ranks.py
"""

import time

import torch
import torch.distributed as dist

import fosls_fast as ff
from fosls_fast._training import train

train.EXACT_WORK = float("inf")  # time exact iterations, at any size


def seconds(work, repeats):
    times = []
    for _ in range(repeats + 1):
        dist.barrier()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return sorted(times[1:])[repeats // 2]


torch.set_num_threads(1)
torch.manual_seed(0)
dist.init_process_group("gloo")
plate = ff.Diffusion(ff.Box([0, 0], [1, 1]), 1.0, 1.0, boundary=ff.Dirichlet(0.0))
loss, large, small = (
    ff.FoslsLoss(plate, 16384),
    ff.MLP([2, *[64] * 4, 3]),
    ff.MLP([2, *[16] * 3, 3]),
)
step = seconds(lambda: loss(large).backward(), 21)
iteration = seconds(lambda: ff.train(small, loss, 1, damping=1.0, progress=False), 7)
if dist.get_rank() == 0:
    print(f"step {1e3 * step:.1f} ms, Gauss-Newton iteration {1e3 * iteration:.0f} ms")
dist.destroy_process_group()
