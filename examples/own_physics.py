"""Your own physics: advection, diffusion and a nonlinear reaction, on the fused kernels."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch

import fosls_fast as ff

square = ff.Box([0, 0], [1, 1])
wind = torch.tensor([1.0, 0.5])


def transport(x, jet):
    """wind·∇u - 0.1 Δu + 2u² = a source centred on (0.3, 0.35)."""
    u, gradient, laplacian = jet.value[:, 0], jet.first[:, 0], jet.second[:, 0].sum(1)
    source = 5 * torch.exp(-40 * (x - torch.tensor([0.3, 0.35])).square().sum(1))
    return (wind * gradient).sum(1) - 0.1 * laplacian + 2 * u**2 - source


walls = torch.cat([side.points for side in ff.sample_boundary(square, 256).values()])
residuals = {
    "pde": ff.Residual(transport, ff.sample(square, 1024), second=[(0, 0), (1, 1)]),
    "walls": ff.Residual(lambda x, jet: jet.value, walls, weight=100),
}
loss = ff.ResidualLoss(residuals)
torch.manual_seed(0)
net = ff.MLP([2, 16, 16, 16, 1])
print(ff.train(net, loss, iterations=100))

x = ff.sample(square, ff.Grid(101, 101))
with torch.no_grad():
    fresh = transport(x, ff.jet(net, x, second=[(0, 0), (1, 1)]))
    print(f"RMS residual on a fresh grid: {fresh.square().mean().sqrt():.1e}")
    figure, ax = plt.subplots(layout="constrained")
    figure.colorbar(ax.tricontourf(*x.T, net(x.float())[:, 0], 20), label="u")
ax.set(xlabel="x", ylabel="y", aspect="equal", title="A plume carried by the wind")
Path("out").mkdir(exist_ok=True)
figure.savefig("out/own_physics.png")
