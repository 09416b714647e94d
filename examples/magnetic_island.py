"""Heat crossing a sheared magnetic field with an island in it.

In the plane, field lines follow the contours of ψ, which close into an island about (0, ½). The
faster heat runs along them, the flatter the temperature inside the island.
"""

from math import pi
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import fosls_fast as ff


def psi(x):
    return x[:, 0] ** 2 / 2 + 0.01 * torch.cos(pi * x[:, 0]) * torch.cos(2 * pi * x[:, 1])


def field(x):
    gradient = torch.autograd.grad(psi(x.requires_grad_()).sum(), x)[0]
    return torch.stack([-gradient[:, 1], gradient[:, 0]], 1)


def plasma(anisotropy):
    def parallel(x):
        """The field also has a component of 1 out of the plane, along which u is constant."""
        square = field(x).square().sum(1)
        return 1 + (anisotropy - 1) * square / (1 + square)

    return ff.Diffusion(
        ff.Box([-0.5, 0], [0.5, 1]),
        conductivity=ff.FieldAligned(field, parallel, perpendicular=1.0),
        boundary={"xmin": ff.Dirichlet(1.0), "xmax": ff.Dirichlet(0.0), "rest": ff.Periodic()},
    )


figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
x = torch.linspace(-0.5, 0.5, 201)
for anisotropy in (1e2, 1e3, 1e4):
    solution = ff.solve(plasma(anisotropy))
    drop = solution([-0.1, 0.5]) - solution([0.1, 0.5])
    print(f"At anisotropy {anisotropy:.0e}, u drops by {drop.item():.4f} across the island's core")
    profile = solution(torch.stack([x, torch.full_like(x, 0.5)], 1))
    right.plot(x, profile, label=f"anisotropy {anisotropy:.0e}")
right.set(xlabel="x", ylabel="u", title="Through the island's centre")
right.legend()

grid = ff.sample(ff.Box([-0.5, 0], [0.5, 1]), ff.Grid(101, 101))
solution.plot(ax=left).set_title("u and field lines at anisotropy 1e+04")
levels = [-0.007, 0, 0.01, 0.03, 0.06, 0.1]
left.tricontour(*grid.T, psi(grid), levels, colors="white", linewidths=0.6, linestyles="solid")
Path("out").mkdir(exist_ok=True)
figure.savefig("out/magnetic_island.png")
