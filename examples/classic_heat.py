"""The classic recipe for an insulated rod: u = G + D·net, pre-trained G and D, a grid, and Adam.

The textbook D vanishes at the walls, which pins u there and loses the rod's heat. The D of
`ff.pretrain` vanishes only at t = 0, and is flat at the walls.

With --full, G and D are 6×128, the network is 10×128, and the grids are 101×201 for training and
201×401 for testing.
"""

import argparse
import math
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from tqdm import trange

import fosls_fast as ff

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--full", action="store_true", help="the full sizes")
parser.add_argument("--steps", type=int, default=6000, help="steps of Adam")
arguments = parser.parse_args()
if arguments.full:
    parts, hidden, rate, grids = [128] * 6, [128] * 10, 1e-3, [(201, 101), (401, 201)]
else:
    parts, hidden, rate, grids = [16] * 2, [24] * 3, 1e-2, [(41, 101), (81, 201)]


def gaussian(x):
    return torch.exp(-(x[:, 0] ** 2) / 0.2) / math.sqrt(0.2 * math.pi)


def series(x, t):
    """The cosine series, with its coefficients by the midpoint rule."""
    nodes = (torch.arange(20_000, dtype=torch.float64)[:, None] + 0.5) / 10_000 - 1
    k = math.pi * torch.arange(200, dtype=torch.float64)
    a = gaussian(nodes) @ torch.cos(k * nodes) / 10_000 / (1 + (k == 0))
    return (torch.cos(k * x[:, None]) * torch.exp(-(k**2) * t[:, None])) @ a


rod = ff.Heat(ff.Interval(-1, 1), 1.0, boundary=ff.Neumann(0.0), initial=gaussian, duration=1.0)
ansatz = ff.pretrain(rod, parts, threshold=1e-6)
training, testing = (ff.HeatLoss(rod, ff.Grid(*counts), ansatz=ansatz) for counts in grids)

torch.manual_seed(0)
net = ff.MLP([training.inputs, *hidden, training.outputs])
adam = torch.optim.Adam(net.parameters(), rate)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, arguments.steps)
curves = []
for step in trange(arguments.steps, disable=None):
    adam.zero_grad()
    value = training(net)
    value.backward()
    if step % 50 == 0:
        with torch.no_grad():
            curves.append((step, value.item(), testing(net).item()))
    adam.step()
    schedule.step()

x, t = testing.points.T
u, exact = training.solution(net)(x, t), series(x, t)
print(f"error against the series: {(u - exact).square().mean().sqrt() / exact.std():.1e}")
print(f"heat at t = 1: {2 * u[t == 1].mean():.4f} (exact: {2 * exact[t == 1].mean():.4f})")

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(14, 3.8), layout="constrained")
steps, *losses = zip(*curves, strict=True)
for values, label in zip(losses, ("training grid", "test grid"), strict=True):
    left.semilogy(steps, values, label=label)
left.set(xlabel="Adam step", ylabel="loss")
left.legend()
for ax, values, title in ((middle, u, "u"), (right, u - exact, "u - series")):
    mesh = ax.pcolormesh(*(v.reshape(grids[1]) for v in (t, x, values)), cmap="inferno")
    figure.colorbar(mesh)
    ax.set(xlabel="t", ylabel="x", title=title)
Path("out").mkdir(exist_ok=True)
figure.savefig("out/classic_heat.png")
