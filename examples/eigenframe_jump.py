"""The eigenframe loss on a tensor that jumps at x = ½, in three ways.

On the right the strong direction turns by 45° and is ten times stronger. The exact u kinks at the
jump, and τ and φ jump. One smooth network has to be excused in a thin strip around it: by a ζ that
decays there, and by a regular grid with no point close to it. Given as materials, each half has
outputs of its own, and nothing needs excusing.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from matplotlib.colors import LogNorm

import fosls_fast as ff

LEFT = torch.tensor([[2.0, 0.0], [0.0, 1.0]], dtype=torch.float64)
RIGHT = torch.tensor([[10.5, 9.5], [9.5, 10.5]], dtype=torch.float64)


def conductivity(x):
    return torch.where(x[:, 0, None, None] < 0.5, LEFT, RIGHT)


def exact(x):
    """Linear on each side, with u and the normal flux continuous."""
    slope = torch.where(x[:, 0] < 0.5, 1.0, (LEFT[0].sum() - RIGHT[0, 1]) / RIGHT[0, 0])
    return slope * (x[:, 0] - 0.5) + x[:, 1]


def decaying(x):
    return torch.tanh(10 * (x[:, 0] - 0.5).abs())


square, walls = ff.Box([0, 0], [1, 1]), ff.Dirichlet(exact)
whole = ff.Diffusion(square, conductivity, boundary=walls)
right = ff.Material(ff.Box([0.5, 0], [1, 1]), RIGHT)
halves = ff.Diffusion(square, LEFT, boundary=walls, materials=[right])
ways = {"ζ = 1": (whole, 1.0), "decaying ζ": (whole, decaying), "materials": (halves, 1.0)}

x, errors = ff.sample(square, ff.Grid(100, 100)), {}
for name, (problem, zeta) in ways.items():
    loss = ff.EigenframeLoss(problem, ff.Grid(64, 14), zeta=zeta, boundary_weight=100)
    torch.manual_seed(0)
    net = ff.MLP([loss.inputs, 16, 16, loss.outputs])
    history = ff.train(net, loss, iterations=150)
    u = loss.solution(net)(x)
    errors[name] = (u - exact(x)).abs() / exact(x).std()
    print(f"{name}: error {errors[name].square().mean().sqrt():.1e}, {history}")

figure, (first, *axes) = plt.subplots(1, 4, figsize=(16, 3.8), layout="constrained")
figure.colorbar(first.tricontourf(*x.T, u, 20))
first.set(title="u", xlabel="x", ylabel="y", aspect="equal")
scale = LogNorm(1e-7, max(error.max().item() for error in errors.values()), clip=True)
for ax, (name, error) in zip(axes, errors.items(), strict=True):
    mesh = ax.pcolormesh(
        *(v.view(100, 100).numpy() for v in (*x.T, error)), norm=scale, cmap="magma"
    )
    ax.set(title=f"relative error with {name}", xlabel="x", aspect="equal")
figure.colorbar(mesh, ax=axes)
Path("out").mkdir(exist_ok=True)
figure.savefig("out/eigenframe_jump.png")
