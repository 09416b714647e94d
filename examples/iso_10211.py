"""The four validation cases of ISO 10211, on thermal bridges. Fails if a value misses the standard.

A miss is more than 0.1 K in temperatures (0.005 K in case 4), and in heat flows 0.1 W/m in case 2
and 1% in cases 3 and 4.
"""

import numpy as np

import fosls_fast as ff

TOL = 1e-3
INSULATED = ff.Neumann(0)


def compare(name, found, expected, allowance):
    miss = np.abs(np.asarray(found) - expected).max()
    print(f"{name}: off by {miss:.4f}, of {allowance:.3g} allowed")
    if not miss <= allowance:
        raise SystemExit(f"{name} misses the standard: {found} for {expected}")


# Case 1: half a square column, against its Fourier series on a grid of 4 × 7 points.
walls = {"ymax": ff.Dirichlet(20), "xmax": INSULATED, "rest": ff.Dirichlet(0)}
column = ff.solve(ff.Diffusion(ff.Box([0, 0], [0.5, 1]), 1, boundary=walls), TOL)
x, y = np.mgrid[1:5, 1:8].reshape(2, -1, 1) / 8
k = np.pi * np.arange(1, 100, 2)
series = (80 / k * np.sin(k * x) * np.sinh(k * y) / np.sinh(k)).sum(1)
compare("Case 1, temperatures", column(np.hstack([x, y])), series, 0.1)

# Case 2: a roof of concrete on insulation, with a wooden batten and an aluminium profile.
mm = 1e-3
profile = [(0, 0), (500, 0), (500, 1.5), (1.5, 1.5), (1.5, 35), (15, 35), (15, 36.5), (0, 36.5)]
materials = [
    ff.Material(ff.Box([0, 41.5 * mm], [500 * mm, 47.5 * mm]), 1.15),
    ff.Material(ff.Box([0, 36.5 * mm], [15 * mm, 41.5 * mm]), 0.12),
    ff.Material(ff.Polygon(mm * np.array(profile)), 230),
]
walls = {"ymax": ff.Robin(1 / 0.06, 0), "ymin": ff.Robin(1 / 0.11, 20), "rest": INSULATED}
section = ff.Box([0, 0], [500 * mm, 47.5 * mm])
roof = ff.solve(ff.Diffusion(section, 0.029, boundary=walls, materials=materials), TOL)
points = mm * np.array([(0, 47.5), (0, 0), (500, 0)])
compare("Case 2, temperatures", roof(points), [7.1, 16.8, 18.3], 0.1)
compare("Case 2, heat flow", roof.outflow("ymax"), 9.5, 0.1)

# Case 3: two walls meet in a corner, and the floor between two rooms runs out into a balcony.
shape = ff.Box([-0.1, -0.7, 0], [1.2, 1.2, 2.15], sides=["out", "cut", "out", "cut", "cut", "cut"])
balcony = ff.Box([0.05, -2, 1], [3, 0, 1.15], name="out")
shape -= ff.Box([-1, -1, -1], [2, -0.1, 3], name="out") - balcony
shape -= ff.Box([0.2, 0.2, -1], [2, 2, 1], name="lower")
shape -= ff.Box([0.2, 0.2, 1.2], [2, 2, 3], name="upper")
materials = [
    ff.Material(ff.Box([0, 0, 0], [1.2, 1.2, 2.15]), 0.04),
    ff.Material(ff.Box([0.05, 0.05, 0], [1.2, 1.2, 2.15]), 0.7),
    ff.Material(ff.Box([0.05, -0.7, 1], [1.2, 1.2, 1.15]), 2.5),
    ff.Material(ff.Box([0.2, 0.2, 1.15], [1.2, 1.2, 1.2]), 1.0),
]
walls = {
    "lower": ff.Robin(5, 20),
    "upper": ff.Robin(5, 15),
    "out": ff.Robin(20, 0),
    "cut": INSULATED,
}
corner = ff.solve(ff.Diffusion(shape, 1, boundary=walls, materials=materials), TOL)
compare("Case 3, temperatures", corner([[0.2, 0.2, 1], [0.2, 0.2, 1.2]]), [11.32, 11.11], 0.1)
for side, watts in {"lower": -46.09, "upper": -13.89, "out": 59.98}.items():
    compare(f"Case 3, heat flow ({side})", corner.outflow(side), watts, 0.01 * abs(watts))

# Case 4: an iron bar through a layer of insulation.
bar = ff.Box([0.45, 0, 0.475], [0.55, 0.6, 0.525], name="inside")
shape = ff.Box([0, 0, 0], [1, 0.6, 1], sides=["cut", "cut", "outside", "inside", "cut", "cut"])
shape -= ff.Box([-1, 0.2, -1], [2, 1, 2], name="inside") - bar
walls = {"outside": ff.Robin(10, 0), "inside": ff.Robin(10, 1), "cut": INSULATED}
layer = ff.solve(ff.Diffusion(shape, 0.1, boundary=walls, materials=[ff.Material(bar, 50)]), TOL)
compare("Case 4, highest outer temperature", layer([0.5, 0, 0.5]), 0.805, 0.005)
compare("Case 4, heat flow", layer.outflow("outside"), 0.540, 0.0054)
