"""The cross-section of an aluminium heat sink with five fins, over a chip and a copper spreader."""

from pathlib import Path

import matplotlib.pyplot as plt

import fosls_fast as ff

mm = 1e-3
base = [(0, 0), (15 * mm, 0), (27 * mm, 0), (42 * mm, 0), (42 * mm, 25 * mm), (0, 25 * mm)]
sink = ff.Polygon(base, sides=["board", "chip", "board", "air", "air", "air"])
for left in (2, 12, 22, 32):
    sink -= ff.Box([left * mm, 5 * mm], [(left + 8) * mm, 25 * mm], name="air")
spreader = ff.Box([11 * mm, 0], [31 * mm, 2 * mm])

problem = ff.Diffusion(
    sink,
    conductivity=200.0,  # W/(m K)
    materials=[ff.Material(spreader, conductivity=400.0)],
    boundary={
        "chip": ff.Neumann(5e4),  # W/m²
        "air": ff.Robin(50.0, ambient=25.0),  # W/(m² K) and °C
        "board": ff.Neumann(0.0),
    },
)
solution = ff.solve(problem)
print(solution)
print(f"The chip reaches {solution([21 * mm, 0]).item():.2f} °C")
print(f"The air takes {solution.outflow('air'):.1f} W/m of the chip's {5e4 * 12 * mm:.1f}")

figure, axes = plt.subplots(1, 3, figsize=(16, 3.6), layout="constrained")
ff.plot(problem, ax=axes[0])
solution.plot(ax=axes[1])
solution.plot("flux", ax=axes[2])
Path("out").mkdir(exist_ok=True)
figure.savefig("out/heat_sink.png")
