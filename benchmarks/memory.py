"""The memory of a loss on 5 million points, and of a step on it. Linux only."""

import re
import time
from pathlib import Path

import fosls_fast as ff


def megabytes(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(name, work):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = megabytes("VmRSS"), time.perf_counter()
    result = work()
    print(
        f"{name}: {time.perf_counter() - start:.2f} s, peak +{megabytes('VmHWM') - before:.0f} MB"
    )
    return result


plate = ff.Diffusion(ff.Box([0, 0], [1, 1]), 1.0, 1.0, boundary=ff.Dirichlet(0.0))
net = ff.MLP([2, 20, 20, 20, 3])
loss = measure("drawing points", lambda: ff.FoslsLoss(plate, 5_000_000))
measure("first step, which builds the rows", lambda: loss(net).backward())
measure("next step", lambda: loss(net).backward())
