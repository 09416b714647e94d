"""The eigenframe loss on a tensor that jumps at x = ½, with and without a ζ that decays there.

On the right the strong direction turns by 45° and is ten times stronger. The exact u kinks at the
jump, and τ and φ jump, so a smooth network has to be excused in a thin strip around it.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch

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


square = ff.Box([0, 0], [1, 1])
problem = ff.Diffusion(square, conductivity, boundary=ff.Dirichlet(exact))
x = ff.sample(square, ff.Grid(100, 100))
figure, axes = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
for ax, (name, zeta) in zip(axes[1:], {"ζ = 1": 1.0, "decaying ζ": decaying}.items(), strict=True):
    loss = ff.EigenframeLoss(problem, 2048, 512, zeta=zeta, boundary_weight=100)
    torch.manual_seed(0)
    net = ff.MLP([2, 16, 16, 3])
    history = ff.train(net, loss, iterations=100)
    u = loss.solution(net)(x)
    error = (u - exact(x)).square().mean().sqrt() / exact(x).std()
    print(f"{name}: error {error:.1e}, {history}")
    figure.colorbar(ax.tricontourf(*x.T, (u - exact(x)).abs(), 20, cmap="magma"))
    ax.set(title=f"|u - exact| with {name}", xlabel="x", aspect="equal")
figure.colorbar(axes[0].tricontourf(*x.T, u, 20))
axes[0].set(title="u with decaying ζ", xlabel="x", ylabel="y", aspect="equal")
Path("out").mkdir(exist_ok=True)
figure.savefig("out/eigenframe_jump.png")
