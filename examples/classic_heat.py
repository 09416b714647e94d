"""The classic recipe for an insulated rod: u = G + D·net, pre-trained G and D, a grid, and Adam.

The D of `ff.pretrain` vanishes only at t = 0, and is flat at the walls. With --textbook it is
D = min t (x ± 1)² instead. That vanishes at the walls, which pins u there to G, and has a kink at
x = 0, through which heat leaks unseen. `HeatLoss` refuses it, so its residual is written out here.

With --full, G and D are 6×128 on a grid of 101 times by 201 positions, and the network is 10×128
on a grid of 201 by 401.
"""

import argparse
import math
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import fosls_fast as ff

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--full", action="store_true", help="the full sizes")
parser.add_argument("--steps", type=int, default=6000, help="steps of Adam")
parser.add_argument("--textbook", action="store_true", help="the D that vanishes at the walls")
arguments = parser.parse_args()
if arguments.full:
    parts, hidden, rate, coarse, fine = [128] * 6, [128] * 10, 1e-3, (201, 101), (401, 201)
else:
    parts, hidden, rate, coarse, fine = [16] * 2, [24] * 3, 1e-2, (41, 26), (41, 101)
between = (fine[0] - 1, fine[1] - 1)  # a test grid whose inner points are all new


def gaussian(x):
    return torch.exp(-(x[:, 0] ** 2) / 0.2) / math.sqrt(0.2 * math.pi)


def series(x, t):
    """The cosine series, with its coefficients by the midpoint rule."""
    nodes = (torch.arange(20_000, dtype=torch.float64)[:, None] + 0.5) / 10_000 - 1
    k = math.pi * torch.arange(200, dtype=torch.float64)
    a = gaussian(nodes) @ torch.cos(k * nodes) / 10_000 / (1 + (k == 0))
    return (torch.cos(k * x[:, None]) * torch.exp(-(k**2) * t[:, None])) @ a


def textbook(p):
    return p[:, 1:] * (1 - p[:, :1].abs()) ** 2


def textbook_loss(counts):
    """u_t - u_xx for u = G + D·net, with the derivatives of G and D at the points as data."""
    p = ff.sample(rod.domain, ff.Grid(*counts), duration=1.0)
    g, (x, t) = ff.jet(ansatz.G, p, second=[(0, 0)]), p.split(1, 1)
    gap = 1 - x.abs()
    known = torch.cat([g.d(1) - g.d(0, 0), gap**2 - 2 * t, 4 * t * gap * x.sign()], 1).detach()

    def pde(p, j, known):
        of_g, of_d, cross = known.split(1, 1)
        return of_g + of_d * j.value + cross * j.d(0) + textbook(p) * (j.d(1) - j.d(0, 0))

    return ff.ResidualLoss({"pde": ff.Residual(pde, p, [(0, 0)], data=known, linear=True)})


rod = ff.Heat(ff.Interval(-1, 1), 1.0, boundary=ff.Neumann(0.0), initial=gaussian, duration=1.0)
ansatz = ff.pretrain(rod, parts, threshold=1e-6, points=ff.Grid(*coarse))
training, testing = (
    textbook_loss(counts)
    if arguments.textbook
    else ff.HeatLoss(rod, ff.Grid(*counts), ansatz=ansatz)
    for counts in (fine, between)
)

torch.manual_seed(0)
net = ff.MLP([training.inputs, *hidden, training.outputs])
adam = torch.optim.Adam(net.parameters(), rate)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, arguments.steps)
tests = {}


@torch.no_grad()
def after(step, loss):
    schedule.step()
    if step % 50 == 0:
        tests[step] = testing(net).item()


history = ff.train(net, training, arguments.steps, adam, after)

points = ff.sample(rod.domain, ff.Grid(*between), duration=1.0)
with torch.no_grad():
    u = training.model(net.double())(points)
    u = (ansatz.G(points) + textbook(points) * u if arguments.textbook else u)[:, 0]
x, t = points.T
exact = series(x, t)
print(f"error against the series: {(u - exact).square().mean().sqrt() / exact.std():.1e}")
print(f"heat at t = 1: {2 * u[t == 1].mean():.4f} (exact: {2 * exact[t == 1].mean():.4f})")

figure, (first, left, middle, right) = plt.subplots(1, 4, figsize=(18, 3.8), layout="constrained")
for name, curve in ansatz.histories.items():
    curve.plot(first, label=name)
history.plot(left, label="training grid")
left.plot(list(tests), list(tests.values()), label="test grid")
for ax, title in ((first, "pre-training"), (left, "Adam")):
    ax.set(title=title)
    ax.legend()
for ax, values, title in ((middle, u, "u"), (right, u - exact, "u - series")):
    mesh = ax.pcolormesh(*(v.reshape(between) for v in (t, x, values)), cmap="inferno")
    figure.colorbar(mesh)
    ax.set(xlabel="t", ylabel="x", title=title)
Path("out").mkdir(exist_ok=True)
figure.savefig("out/classic_heat.png")
