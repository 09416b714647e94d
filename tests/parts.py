"""Real parts, steady (P) and transient (T). P1 to P3 are cases 2 to 4 of ISO 10211.

P8 follows Geiger et al. The tables of values, and the outflows with five digits, are from finite
elements of order 2 to 12 (scikit-fem, and NGSolve in 3-D) on the graded meshes of
benchmarks/time_to_error_meshes.py. Other values are the standard's, or from series.
"""

import numpy as np
import torch
from manufactured import Case
from numpy.polynomial.legendre import leggauss
from scipy.integrate import cumulative_trapezoid
from scipy.ndimage import gaussian_filter
from scipy.special import j0, j1, jn_zeros

import fosls_fast as ff

D, N, R, M = ff.Dirichlet, ff.Neumann, ff.Robin, ff.Material
MM = 1e-3
PARTS = {}


def part(make):
    PARTS[make.__name__.capitalize().replace("_", "-")] = make
    return make


def box(lo, hi, unit=1.0, **names):
    return ff.Box(np.multiply(lo, unit), np.multiply(hi, unit), **names)


def table(text):
    return np.array([row.split() for row in text.split(";")], dtype=float)


def known(text, slack, unit=1.0, timed=False):
    """Values for `check`, from rows of a point, its time if `timed`, and u."""
    return [
        ((unit * row[: -1 - timed], *row[-1 - timed : -1]), row[-1], slack) for row in table(text)
    ]


@part
def p1():
    metal = [(0, 0), (500, 0), (500, 1.5), (1.5, 1.5), (1.5, 35), (15, 35), (15, 36.5), (0, 36.5)]
    materials = [
        M(box([0, 41.5], [500, 47.5], MM), 1.15),
        M(box([0, 36.5], [15, 41.5], MM), 0.12),
        M(ff.Polygon(MM * np.array(metal)), 230),
    ]
    walls = {"ymax": R(1 / 0.06, 0), "ymin": R(1 / 0.11, 20), "rest": N(0)}
    problem = ff.Diffusion(box([0, 0], [500, 47.5], MM), 0.029, boundary=walls, materials=materials)
    values = [(([0, 0.0475],), 7.1, 0.05), (([0, 0],), 16.8, 0.05), (([0.5, 0],), 18.3, 0.05)]
    finer = "0 47.5 7.06417; 0 0 16.7672; 500 0 18.3337; 250 20 10.0919"
    return Case(problem, 1e-4, values=values + known(finer, 0, MM), outflows={"ymax": 9.4915})


@part
def p2():
    names = ["out", "cut", "out", "cut", "cut", "cut"]
    shape = ff.Box([-0.1, -0.7, 0], [1.2, 1.2, 2.15], sides=names)
    beyond = ff.Box([-1, -1, -1], [2, -0.1, 3], name="out")
    shape -= beyond - ff.Box([0.05, -2, 1], [3, 0, 1.15], name="out")
    shape -= ff.Box([0.2, 0.2, -1], [2, 2, 1], name="lower")
    shape -= ff.Box([0.2, 0.2, 1.2], [2, 2, 3], name="upper")
    materials = [
        M(ff.Box([0, 0, 0], [1.2, 1.2, 2.15]), 0.04),
        M(ff.Box([0.05, 0.05, 0], [1.2, 1.2, 2.15]), 0.7),
        M(ff.Box([0.05, -0.7, 1], [1.2, 1.2, 1.15]), 2.5),
        M(ff.Box([0.2, 0.2, 1.15], [1.2, 1.2, 1.2]), 1.0),
    ]
    walls = {"lower": R(5, 20), "upper": R(5, 15), "out": R(20, 0), "cut": N(0)}
    values = [(([0.2, 0.2, 1],), 11.32, 0.05), (([0.2, 0.2, 1.2],), 11.11, 0.05)]
    values += known(".2 .2 1 11.3218; .2 .2 1.2 11.1147", 0.01)  # at singular vertices
    values += known(".1 .6 .5 15.9683; .7 .7 1.17 16.5897", 0)
    values += known(".6 -.1 1.1 2.5397", 1e-3)
    outflows = {"lower": -46.09, "upper": -13.89, "out": 59.98}
    problem = ff.Diffusion(shape, 1.0, boundary=walls, materials=materials)
    return Case(problem, 1e-4, values=values, outflows=outflows)


@part
def p3():
    bar = ff.Box([0.45, 0, 0.475], [0.55, 0.6, 0.525], name="inside")
    names = ["cut", "cut", "outside", "inside", "cut", "cut"]
    air = ff.Box([-1, 0.2, -1], [2, 1, 2], name="inside") - bar
    walls = {"outside": R(10, 0), "inside": R(10, 1), "cut": N(0)}
    shape = ff.Box([0, 0, 0], [1, 0.6, 1], sides=names) - air
    problem = ff.Diffusion(shape, 0.1, boundary=walls, materials=[M(bar, 50)])
    finer = ".5 0 .5 .80410; .5 .2 .5 .87429; .5 .6 .5 .94356; .4 .1 .45 .60989; .1 .1 .9 .50009"
    values = [(([0.5, 0, 0.5],), 0.805, 0.002), *known(finer, 0)]
    return Case(problem, 1e-4, values=values, outflows={"outside": 0.540})


@part
def p4():
    outline = [(0, 0), (82, 0), (82, 22), (272, 22), (272, 46), (82, 46), (82, 70), (0, 70)]
    shape = ff.Polygon(MM * np.array(outline), sides=["out"] * 3 + ["cut"] + ["in"] * 3 + ["cut"])
    rows = """0 0 60 22 160; 2 2 58 20 .11; 0 46 60 70 160; 2 48 58 68 .12; 4 22 56 46 .1;
        4 20 6 48 .3; 54 20 56 48 .3; 29 22 31 46 .3; 60 0 82 2 160; 80 0 82 18 160;
        60 68 82 70 160; 80 50 82 70 160; 60 2 80 68 .16; 56 22 60 46 .16; 0 22 4 46 .07;
        67 22 272 46 .035; 74 18 82 22 .25; 74 46 82 50 .25"""
    materials = [M(box(row[:2], row[2:4], MM), row[4]) for row in table(rows)]
    walls = {"out": R(25, 0), "in": R(1 / 0.13, 20), "cut": N(0)}
    problem = ff.Diffusion(shape, 0.16, boundary=walls, materials=materials)
    values = "30 10 2.36959; 30 35 8.76361; 30 60 14.4183; 70 30 6.43745; 180 40 12.9549"
    return Case(problem, 1e-4, values=known(values, 0, MM), outflows={"out": 8.426})


@part
def p5():
    walls = {
        "zmin": N(lambda x: 2e5 + 5e6 * (x[:, :2] < 0.5 * MM).all(1).double()),
        "zmax": R(1e4, 25),
        "rest": N(0),
    }
    materials = [M(box([0, 0, 0], [5, 5, 0.55], MM), 4), M(box([0, 0, 0], [5, 5, 0.5], MM), 130)]
    problem = ff.Diffusion(box([0] * 3, [5, 5, 2.05], MM), 390, boundary=walls, materials=materials)
    values = "0 0 0 77.14; .4 .4 .25 64.9383; 1 1 .5 56.6774; 5 5 0 53.9183; 2 0 2.05 50.3321"
    return Case(problem, 1e-4, values=known(values, 0, MM), outflows={"zmax": 6.25})


@part
def p6():
    shape = box([0, 0, 0], [30, 30, 30], MM, sides=["cut", "air", "cut", "air", "chip", "air"])
    for left, right in (-1, 4), (6, 12), (14, 20), (22, 28):
        shape -= box([left, -1, 5], [right, 31, 31], MM, name="air")
    chip = N(lambda x: 7.5e4 * (x[:, :2] < 10 * MM).all(1).double())
    problem = ff.Diffusion(shape, 200, boundary={"chip": chip, "air": R(40, 25), "cut": N(0)})
    values = "0 0 0 56.223; 30 30 0 50.206; 5 0 30 51.146; 29 30 30 48.513; 13 15 5 51.606"
    return Case(problem, 1e-4, values=known(values, 0, MM), outflows={"air": 7.5})


@part
def p7():
    def u(x):
        return np.linalg.norm(np.asarray(x), axis=1) ** 0.5

    shape = ff.Box([-1] * 3, [1] * 3) - ff.Box([0] * 3, [2] * 3)
    return Case(ff.Diffusion(shape, 1.0, lambda x: -0.75 / u(x) ** 3, boundary=D(u)), 1e-3, u)


def p8(k, values):
    strips = [
        ([a, y - 5e-5], [b, y + 5e-5])
        for y, a, b in ((0.5, 0, 1), (0.75, 0.5, 1), (0.625, 0.5, 0.75))
    ]
    materials = [M(ff.Box(lo[::way], hi[::way]), k) for lo, hi in strips for way in (1, -1)]
    walls = {"xmin": N(1), "xmax": D(1), "rest": N(0)}
    problem = ff.Diffusion(ff.Box([0, 0], [1, 1]), 1.0, boundary=walls, materials=materials)
    return Case(problem, 1e-4, values=known(values, 0), outflows={"xmax": 1})


PARTS["P8-open"] = lambda: p8(
    1e4, ".25488 .06984 1.34592; 0 1 1.54789; .6 .6 1.1217; .9 .3 1.03466; .3 .8 1.27797"
)
PARTS["P8-sealed"] = lambda: p8(
    1e-4, ".25488 .06984 3.07335; 0 1 3.56074; .6 .6 2.14959; .9 .3 1.13099; .3 .8 3.2687"
)


def through(edges, values, holes=()):
    """A drop of 1 along the last axis, through cells of these conductivities."""
    shape, last = ff.Box(*np.array([axis[[0, -1]] for axis in edges]).T), "xyz"[len(edges) - 1]
    walls = {f"{last}min": D(1), f"{last}max": D(0), "rest": N(0)}
    for hole in holes:
        shape, walls = shape - hole, walls | {"well": D(0.2)}
    return ff.Diffusion(shape, ff.Gridded(edges, values, "cells"), boundary=walls)


def aquifer(cells=(60, 220)):
    g = gaussian_filter(np.random.default_rng(0).normal(size=cells), (2, 4))
    return [
        np.linspace(0, end, n + 1) for end, n in zip((365.76, 670.56), cells, strict=True)
    ], np.exp(2 * g / g.std())


def image(n, d=2):
    g = gaussian_filter(np.random.default_rng(1).normal(size=[n] * d), 2)
    return [np.linspace(0, 1, n + 1)] * d, np.where(g > 0, 20.0, 1.0)


WELLS = [
    ff.Disk(c, 0.1, name="well") for c in ([50, 100], [300, 110], [180, 330], [60, 560], [310, 590])
]


@part
def p9():
    values = "50 100 .757693; 300 110 .753136; 180 330 .468472; 60 560 .091566; 310 590 .094882"
    return Case(through(*aquifer()), 1e-4, values=known(values, 5e-5), outflows={"ymax": 0.62707})


@part
def p9_wells():
    values = "52 100 .39597; 200 50 .88104; 180 300 .23706; 20 400 .19001; 250 600 .01366"
    outflows = {"ymin": -1.5111, "ymax": 0.36852, "well": 1.1426}
    return Case(through(*aquifer(), WELLS), 1e-4, values=known(values, 5e-5), outflows=outflows)


@part
def p10():
    values = ".1 .2 .73668; .7 .3 .62615; .4 .55 .40321; .9 .7 .2715; .2 .8 .2506"
    return Case(through(*image(64)), 1e-3, values=known(values, 0), outflows={"ymax": 4.6834})


@part
def p10_512():
    values = ".1 .2 .8283; .7 .3 .7197; .4 .55 .4486; .9 .7 .2902; .2 .8 .2084"
    return Case(through(*image(512)), 1e-2, values=known(values, 0))


@part
def p10_cube():
    values = ".1 .5 .2 .745; .7 .2 .3 .687; .4 .9 .55 .412; .9 .6 .7 .254; .2 .3 .8 .164"
    return Case(through(*image(64, 3)), 1e-2, values=known(values, 3e-3))


def p11(centres, values, outflow):
    materials = [M(ff.Disk(c, 0.038), 1 / 3.5) for c in centres]
    materials += [M(ff.Disk(c, 0.015), 400, source=30 / (np.pi * 0.015**2)) for c in centres]
    problem = ff.Diffusion(ff.Box([-50, -50], [50, 0]), 1.0, boundary=D(15), materials=materials)
    return Case(problem, 1e-4, values=known(values, 0), outflows={"ymax": outflow})


PARTS["P11"] = lambda: p11(
    [[0, -1]], "0 -1 49.4606; .03 -1 37.8721; .5 -.5 18.84; 0 -3 18.3008; 5 -5 15.9324", 29.292
)
PARTS["P11-three"] = lambda: p11(
    [[-0.076, -1], [0, -1], [0.076, -1]],
    "0 -1 82.8093; .076 -1 78.1608; .5 -.5 26.5215; 0 -3 24.9076; 5 -5 17.7997",
    87.873,
)


def p12(width):
    def u(x):
        z = np.asarray(x) @ [1, 1j]
        return abs(z) ** 0.5 * np.sin((np.angle(-z * np.exp(1e-12j)) + np.pi) / 2)

    shape = ff.Box([-1, -1], [1, 1]) - ff.Box([0, -width], [2, 0])
    return Case(ff.Diffusion(shape, 1.0, boundary=D(u)), 1e-4, u)


for exponent in (2, 5, 9):
    PARTS[f"P12-1e-{exponent}"] = lambda width=10.0**-exponent: p12(width)

LAYERS = np.array([[10, 0.8, 1.6e6], [120, 0.035, 3e4], [200, 2, 2.3e6], [15, 0.5, 1.2e6]])


def wall(count):
    """A wall under this many hours of noisy weather."""
    hours = np.arange(count + 1.0)
    weather = 10 - 10 * np.cos(2 * np.pi * hours / 8760) - 4 * np.cos(2 * np.pi * hours / 24)
    weather += np.random.default_rng(2).normal(size=len(hours))
    ends = MM * np.r_[0, LAYERS[:, 0].cumsum()]
    materials = [M(ff.Interval(*ends[i : i + 2]), k, c) for i, (_, k, c) in enumerate(LAYERS)]
    walls = {
        "xmin": R(25, ff.Gridded(3600 * hours, weather, "linear", time=True)),
        "xmax": R(7.7, 20),
    }
    year = {"initial": 20, "duration": 3600 * hours[-1], "materials": materials}
    return ff.Heat(ff.Interval(0, ends[-1]), 1, boundary=walls, **year)


@part
def t1():
    values = """0 361800 -2.54568; .07 7200000 15.3247; .13 15768900 20.037; .345 31536000 19.3217;
        .2 86400 19.2512"""
    return Case(wall(8760), 1e-4, values=known(values, 2e-3, timed=True))


@part
def t2():
    shape, materials = ff.Disk([0, 0], 10), [M(ff.Disk([0, 0], 0.075), 1.5, 3e6)]
    for x in (-0.04, 0.04):
        shape -= ff.Disk([x, 0], 0.013, name="pipe")
        materials.append(M(ff.Disk([x, 0], 0.016), 0.4, 1.8e6))
    walls = {"circle": D(10), "pipe": N(25 / (2 * np.pi * 0.013))}
    days = {"initial": 10, "duration": 72 * 3600, "materials": materials}
    values = """.053 0 259200 22.5941; 0 0 259200 21.3264; 0 .075 36000 13.9627;
        .3 .1 259200 13.1456; 0 0 600 10.6158"""
    problem = ff.Heat(shape, 2.5, 2.2e6, boundary=walls, **days)
    return Case(problem, 1e-4, values=known(values, 0, timed=True))


def travelling(start, speed, sigma, lengths, diffusivity, across=lambda x, age: 1):
    """u(x, t) for a unit Gaussian source that runs along x on an insulated rectangle, by images.

    `across` is the heat kernel along any further axis.
    """
    roots, weights = leggauss(160)
    roots = (roots + 1) / 2

    def u(x, t):
        age = t[:, None] * roots**4  # crowds the points where the kernels are narrow
        variance, product = sigma**2 + 2 * diffusivity * age, across(x, age)
        centres = start[0] + speed * (t[:, None] - age), start[1]
        for s, centre, length in zip(x.T[..., None], centres, lengths, strict=False):
            images = [way * centre + 2 * n * length for way in (1, -1) for n in range(-1, 3)]
            bells = sum(np.exp(-((s - image) ** 2) / (2 * variance)) for image in images)
            product = product * bells / np.sqrt(2 * np.pi * variance)
        return t * (product @ (2 * weights * roots**3))

    return u


@part
def t3():
    def beam(x, t):
        square = (x[:, 0] - 0.01 - 0.01 * t) ** 2 + x[:, 1] ** 2
        return 100 / (2 * np.pi * 0.25e-6 * MM) * torch.exp(-square / 0.5e-6)

    problem = ff.Heat(
        box([0, 0], [40, 15], MM), 20, 4e6, beam, boundary=N(0), initial=20, duration=2
    )
    rise = travelling([0.01, 0], 0.01, 0.5 * MM, [0.04, 0.015], 5e-6)
    return Case(problem, 1e-4, lambda x, t: 20 + 50 / (4e6 * MM) * rise(x, t))


@part
def t4():
    def laser(x, t):
        square = (x[:, 0] - 5 - 10 * t) ** 2 + (x[:, 1] - 5) ** 2
        return 400 / (2.25 * np.pi) * torch.exp(-2 * square / 2.25)

    walls = {"zmax": N(laser), "zmin": D(298), "rest": N(0)}
    problem = ff.Heat(
        ff.Box([0] * 3, [40, 10, 6]), 0.01, 4e-3, boundary=walls, initial=298, duration=3
    )

    def downwards(x, age):
        depth = 6 - x[:, 2:]
        images = [
            (-1) ** abs(n) * np.exp(-((depth - 12 * n) ** 2) / (10 * age)) for n in range(-2, 3)
        ]
        return sum(images) / np.sqrt(2.5 * np.pi * age)

    rise = travelling([5, 5], 10, 0.75, [40, 10], 2.5, downwards)
    values = [(([20, 5, 6], 1.5), 3007.6, 0)]
    return Case(problem, 1e-3, lambda x, t: 298 + 200 / 4e-3 * rise(x, t), values=values)


@part
def t5():
    def source(x, t):
        return (
            1e20
            / (1.5e-9 * (2 * np.pi) ** 0.5)
            * torch.exp(-0.5 * ((x[:, 0] - 2.5e-9) / 1.5e-9) ** 2)
        )

    x = np.linspace(0, 2e-8, 20001)
    f, k = source(torch.tensor(x[:, None]), 0).numpy() / 1e-9, np.pi * np.arange(1, 200) / 1e-4
    bend = (
        cumulative_trapezoid(cumulative_trapezoid(f[::-1], initial=0), initial=0)[::-1] * x[1] ** 2
    )

    def u(p, t):
        # The modes that are left at the times of interest see the source as a dipole at the wall.
        series = (np.sin(k * p) * np.exp(-1e-9 * k**2 * t[:, None])) @ (2e4 / k)
        return bend[0] * (1 - p[:, 0] / 1e-4 - series) - np.interp(p[:, 0], x, bend)

    problem = ff.Heat(
        ff.Interval(0, 1e-4), 1e-9, source=source, boundary=D(0), initial=0, duration=10
    )
    return Case(problem, 1e-4, u)


@part
def t6_disc():
    k = jn_zeros(0, 300)

    def u(x, t):
        return j0(k * np.hypot(*x.T)[:, None]) * np.exp(-(k**2) * t[:, None]) @ (2 / (k * j1(k)))

    return Case(ff.Heat(ff.Disk([0, 0], 1), 1, boundary=D(0), initial=1, duration=0.5), 1e-4, u)


@part
def t6_cube():
    k = np.pi * np.arange(1, 400, 2)

    def u(x, t):
        return np.prod(
            [np.sin(k * s[:, None]) * np.exp(-(k**2) * t[:, None]) @ (4 / k) for s in x.T], 0
        )

    return Case(
        ff.Heat(ff.Box([0] * 3, [1] * 3), 1, boundary=D(0), initial=1, duration=0.1), 1e-3, u
    )
