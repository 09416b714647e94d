"""Groundwater under a weir, through sand and gravel with a clay lens between them.

Darcy's law is diffusion: u is the hydraulic head in metres, and the flux is the discharge in m/day.
"""

from pathlib import Path

import matplotlib.pyplot as plt

import fosls_fast as ff

ground = ff.Polygon(
    [(0, -30), (120, -30), (120, 0), (70, 0), (50, 0), (0, 0)],
    sides=["sealed", "sealed", "downstream", "weir", "upstream", "sealed"],
)
gravel = ff.Polygon([(0, -30), (120, -30), (120, -22), (0, -16)])
clay = ff.Box([30, -12], [95, -9])

problem = ff.Diffusion(
    ground,
    conductivity=[[10.0, 0.0], [0.0, 2.0]],  # bedded sand, in m/day
    materials=[ff.Material(gravel, conductivity=100.0), ff.Material(clay, conductivity=1e-3)],
    boundary={
        "upstream": ff.Dirichlet(6.0),
        "downstream": ff.Dirichlet(1.0),
        "rest": ff.Neumann(0),
    },
)
solution = ff.solve(problem)
print(solution)
print(f"Seepage: {solution.outflow('downstream'):.2f} m³/day for each metre of weir")
print(f"Head under the middle of the weir: {solution([60, 0]).item():.3f} m")

figure, axes = plt.subplots(3, 1, figsize=(9, 8), layout="constrained")
ff.plot(problem, ax=axes[0])
solution.plot(ax=axes[1], cmap="viridis")
solution.plot("flux", ax=axes[2])
Path("out").mkdir(exist_ok=True)
figure.savefig("out/aquifer.png")
