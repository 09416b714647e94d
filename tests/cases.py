"""The reference problems: smooth (S), transient (H), and with corners, holes or materials (R).

S2 is Sovinec's test, S3 follows Degond et al., S5 to S7 and R5 to R8 are from the FVCA5
benchmark, S8 from FVCA6, H3, R2 and R10 from NAFEMS, and H8 from PINNacle.
"""

import numpy as np
import sympy as sp
from manufactured import Case, aligned_flux, contours, grad, numeric, steady, x, y, z
from scipy.optimize import brentq
from scipy.special import wofz
from sympy import cos, exp, pi, sin

import fosls_fast as ff

SQUARE = ff.Box([0, 0], [1, 1])
ANISOTROPIES = (1.0, 1e3, 1e6, 1e9, 1e12)
BUMP = sin(pi * x) * sin(pi * y)


def s1(k):
    b = sp.Matrix([np.cos(0.5), np.sin(0.5)])
    sigma = grad(BUMP) + (k - 1) * b * b.dot(grad(BUMP))
    return steady(SQUARE, ff.FieldAligned([np.cos(0.5), np.sin(0.5)], k), BUMP, sigma, 1e-10)


def _along_contours(psi, k, u0, u1, tol, neumann=()):
    b = contours(psi)
    sigma = aligned_flux(b, k, u0, u1)
    return steady(SQUARE, ff.FieldAligned(numeric(b, 2), k), u0 + u1 / k, sigma, tol, neumann)


def s2(k):
    return _along_contours(BUMP, k, BUMP, sp.S(0), 1e-10)


def s3(k):
    psi = pi * y + 2 * (y**2 - y) * cos(pi * x)
    return _along_contours(psi, k, sin(psi), cos(2 * pi * x) * sin(pi * y), 1e-8, ("xmin", "xmax"))


def s4(k):
    psi = (x - 0.5) ** 2 + (y - 0.5) ** 2
    return _along_contours(psi, k, cos(5 * psi) + psi, psi**2 * sin(3 * x + y), 1e-10)


def _constant(domain, matrix, u, tol, neumann=()):
    return steady(domain, matrix, u, sp.Matrix(matrix) * grad(u, len(matrix)), tol, neumann)


def s5():
    u = sin((1 - x) * (1 - y)) + (1 - x) ** 3 * (1 - y) ** 2
    return _constant(SQUARE, [[1.5, 0.5], [0.5, 1.5]], u, 1e-10)


def s6():
    u = sin(2 * pi * x) * exp(-2 * pi * y / 1000)
    return _constant(SQUARE, [[1, 0], [0, 1e6]], u, 1e-6, SQUARE.sides)


def s7():
    r = sp.Matrix([x, y])
    sigma = grad(BUMP) + (1e-3 - 1) * r * r.dot(grad(BUMP)) / r.dot(r)
    return steady(SQUARE, ff.FieldAligned(lambda p: p, 1e-3, 1.0), BUMP, sigma, 1e-5)


def s8():
    u = 1 + sin(pi * x) * sin(pi * (y + 0.5)) * sin(pi * (z + sp.Rational(1, 3)))
    matrix = [[1, 0.5, 0], [0.5, 1, 0.5], [0, 0.5, 1]]
    return _constant(ff.Box([0, 0, 0], [1, 1, 1]), matrix, u, 1e-6)


def _series(amplitudes, modes, rates):
    """Σ a_n mode_n(x) exp(-rate_n t) for points [N] and times [N]."""
    return lambda p, t: (
        (modes(np.asarray(p)[:, None]) * np.exp(-rates * np.asarray(t)[:, None])) @ amplitudes
    )


def h1():
    w = np.pi * np.arange(400)
    # ∫ f cos(wx) over [-1, 1], by the Faddeeva function.
    tail = np.exp(-5 + 1j * w) * wofz(w * np.sqrt(0.05) + 1j * np.sqrt(5))
    a = (np.exp(-0.05 * w**2) - tail.real) / np.where(w == 0, 2, 1)
    u = _series(a, lambda p: np.cos(w * p), w**2)
    problem = ff.Heat(
        ff.Interval(-1, 1),
        1.0,
        boundary=ff.Neumann(0.0),
        initial=lambda p: (-(p[:, 0] ** 2) / 0.2).exp() / np.sqrt(0.2 * np.pi),
        duration=1.0,
    )
    values = [((0, 0.1), 0.729959, 1e-6), ((1, 0.1), 0.273790, 1e-6), ((1, 1), 0.499186, 1e-6)]
    return Case(problem, 1e-6, lambda p, t: u(p[:, 0], t), values=values)


def h2():
    boundary = {"xmin": ff.Neumann(0.0), "xmax": ff.Neumann(lambda p, t: -np.sin(1) * (-t).exp())}
    problem = ff.Heat(
        ff.Interval(0, 1), 1.0, boundary=boundary, initial=lambda p: p.cos(), duration=1.0
    )
    return Case(
        problem,
        1e-9,
        lambda p, t: np.exp(-t) * np.cos(p[:, 0]),
        lambda p, t: np.exp(-t)[:, None] * np.sin(p),
    )


def h3():
    capacity, w, k = 7200 * 440.5, np.pi / 40, np.pi * np.arange(1, 1000) / 0.1
    alpha = 35 / capacity
    rates = alpha * k**2
    a = 200 * alpha * w * k / 0.1 * (-1.0) ** np.arange(len(k)) / (w**2 + rates**2)
    decaying = _series(a, lambda p: np.sin(k * p), rates)
    m = np.sqrt(1j * w / alpha)

    def exact(p, t):
        periodic = 100 * np.sinh(m * p[:, 0]) / np.sinh(m * 0.1) * np.exp(1j * w * t)
        return periodic.imag + decaying(p[:, 0], t)

    boundary = {"xmin": ff.Dirichlet(0), "xmax": ff.Dirichlet(lambda p, t: 100 * (w * t).sin())}
    problem = ff.Heat(ff.Interval(0, 0.1), 35, capacity, boundary=boundary, initial=0, duration=32)
    return Case(problem, 1e-5, exact, values=[((0.08, 32), 36.6031, 1e-4)])


def h4():
    def equation(k):
        return k * np.sin(k) - 2 * np.cos(k)

    k = np.array([brentq(equation, n * np.pi, (n + 0.5) * np.pi, xtol=1e-14) for n in range(600)])
    u = _series(4 * np.sin(k) / (2 * k + np.sin(2 * k)), lambda p: np.cos(k * p), k**2)
    boundary = {"xmin": ff.Neumann(0), "xmax": ff.Robin(2, 0)}
    problem = ff.Heat(ff.Interval(0, 1), 1.0, boundary=boundary, initial=1.0, duration=1.0)
    values = [((1, 0.1), 0.553604, 1e-6), ((0, 1), 0.369556, 1e-6)]
    return Case(problem, 1e-5, lambda p, t: u(p[:, 0], t), values=values)


def h5():
    n = np.arange(1, 600)
    k = np.pi * n / 0.1
    u = _series(2 * (-20 - 10 * (-1.0) ** n) / (np.pi * n), lambda p: np.sin(k * p), k**2)
    boundary = {"xmin": ff.Dirichlet(70), "xmax": ff.Dirichlet(40)}
    problem = ff.Heat(ff.Interval(0, 0.1), 1.0, boundary=boundary, initial=50, duration=60)
    values = [((0.05, 0.001), 52.6276, 1e-4)]
    return Case(problem, 1e-4, lambda p, t: 70 - 300 * p[:, 0] + u(p[:, 0], t), values=values)


def h6():
    k = np.pi * (np.arange(600) + 0.5) / 0.02
    u = _series(1400 / (0.02 * k), lambda p: np.sin(k * p), 200 / 4e6 * k**2)
    boundary = {"ymin": ff.Dirichlet(300), "rest": ff.Neumann(0)}
    plate = ff.Box([0, 0], [0.04, 0.02])
    problem = ff.Heat(plate, 200, 4e6, boundary=boundary, initial=1000, duration=30)
    values = [(([0.01, 0.02], 5), 490.665, 1e-3)]
    return Case(problem, 1e-4, lambda p, t: 300 + u(p[:, 1], t), values=values)


def h7():
    m, n = np.pi * np.arange(1, 160, 2), np.pi * np.arange(1, 160)
    a = 800 * n * (-1.0) ** np.arange(len(n)) / (m[:, None] * (m[:, None] ** 2 + n**2))

    def exact(p, t):
        px, py, s = p[:, :1], p[:, 1:], 15 * t[:, None]
        # The half-infinite strip in closed form, then a fast series for the far wall.
        strip = 200 / np.pi * np.arctan2(np.sin(np.pi * px), np.sinh(np.pi * (1 - py)))[:, 0]
        rest = (np.exp(-m * (3 - py)) - np.exp(-m * (1 + py))) / (1 - np.exp(-2 * m))
        along, across = np.sin(m * px) * np.exp(-(m**2) * s), np.sin(n * py) * np.exp(-(n**2) * s)
        return strip + (400 / m * np.sin(m * px) * rest).sum(1) - (along @ a * across).sum(1)

    boundary = {"ymax": ff.Dirichlet(100), "rest": ff.Dirichlet(0)}
    problem = ff.Heat(SQUARE, 15, boundary=boundary, initial=0, duration=1)
    values = [(([0.5, 0.5], 0.005), 15.7947, 1e-4), (([0.5, 0.5], 1), 25, 0)]
    return Case(problem, 1e-3, exact, values=values)


def h8():
    start = numeric(sin(20 * pi * x) * sin(pi * y), 2)
    matrix = np.diag([1 / (500 * np.pi) ** 2, 1 / np.pi**2])
    problem = ff.Heat(SQUARE, matrix, boundary=ff.Dirichlet(0), initial=start, duration=5)
    return Case(problem, 1e-4, lambda p, t: start(p) * np.exp(-1.0016 * t))


def r1():
    def exact(p):
        p = np.asarray(p)
        angle = (np.arctan2(p[:, 1], p[:, 0]) + np.pi / 4) % (2 * np.pi) - np.pi / 4
        return np.hypot(*p.T) ** (2 / 3) * np.sin(2 / 3 * angle)

    shape = ff.Polygon([(0, 0), (1, 0), (1, 1), (-1, 1), (-1, -1), (0, -1)])
    return Case(ff.Diffusion(shape, 1.0, boundary=ff.Dirichlet(exact)), 1e-6, exact)


def r2():
    boundary = {"ymin": ff.Dirichlet(100), "xmin": ff.Neumann(0), "rest": ff.Robin(750, 0)}
    problem = ff.Diffusion(ff.Box([0, 0], [0.6, 1.0]), 52, boundary=boundary)
    return Case(problem, 1e-6, values=[(([0.6, 0.2],), 18.253757, 1e-6)])


def r3():
    shape = ff.Polygon([(0, 0), (1, 0), (1, 0.5), (0.5, 0.5), (0.5, 1), (0, 1)])
    u = 0.1 / sp.sqrt((x - 0.25) ** 2 + (y - 0.5) ** 2)
    return steady(shape - ff.Disk([0.25, 0.5], 0.125), 1.0, u, grad(u), 1e-7)


def r4(kappa):
    def exact(p):
        p = np.asarray(p)
        r2 = np.maximum((p**2).sum(1), 0.16)
        return p[:, 0] * (1 + 0.16 * (1 - kappa) / ((1 + kappa) * r2))

    materials = [ff.Material(ff.Disk([0, 0], 0.4), conductivity=kappa)]
    box = ff.Box([-1, -1], [1, 1])
    problem = ff.Diffusion(box, 1.0, boundary=ff.Dirichlet(exact), materials=materials)
    return Case(problem, 1e-7, exact)


def _strip(outside, inside, exact, outflows):
    strip = ff.Polygon([(0, 0.375), (1, 0.575), (1, 0.625), (0, 0.425)])
    materials = [ff.Material(strip, conductivity=inside)]
    problem = ff.Diffusion(SQUARE, outside, boundary=ff.Dirichlet(exact), materials=materials)
    return Case(problem, 1e-8, exact, outflows=dict(zip(SQUARE.sides, outflows, strict=True)))


def r5():
    media = ff.FieldAligned([1, 0.2], 1, 0.1), ff.FieldAligned([1, 0.2], 100, 10)
    return _strip(*media, lambda p: -p[:, 0] - 0.2 * p[:, 1], (-5.95, 5.95, -0.2, 0.2))


def r6():
    def exact(p):
        height = np.asarray(p[:, 1] - 0.2 * (p[:, 0] - 0.5) - 0.475)
        return -height - 99 * height.clip(0, 0.05)

    return _strip(1.0, 0.01, exact, (0.2, -0.2, -1, 1))


def r7():
    walls = ff.Dirichlet(lambda p: np.interp(p.sum(1), [0.2, 0.3, 1.7, 1.8], [1, 0.5, 0.5, 0]))
    along = [np.cos(np.radians(40)), np.sin(np.radians(40))]
    problem = ff.Diffusion(SQUARE, ff.FieldAligned(along, 1, 1e-3), boundary=walls)
    outflows = {"xmin": -0.193, "xmax": 0.193, "ymin": -0.0987, "ymax": 0.0987}
    return Case(problem, 1e-3, outflows=outflows)


def r8():
    layers = [ff.Box([0, 0.05 + 0.2 * j], [0.5, 0.15 + 0.2 * j]) for j in range(5)]
    layers += [ff.Box([0.5, 0.2 * j], [1, 0.1 + 0.2 * j]) for j in range(5)]
    problem = ff.Diffusion(
        SQUARE,
        np.diag([1e-2, 1e-3]),
        boundary=ff.Dirichlet(lambda p: 1 - p[:, 0]),
        materials=[ff.Material(layer, conductivity=np.diag([100, 10])) for layer in layers],
    )
    return Case(problem, 1e-3, outflows={"xmin": -42.1, "xmax": 44.4, "ymin": -2.33})


def r9():
    def exact(p):
        return 293.15 + 200 * (np.minimum(p[:, 1], 0.5) / 1.38 + np.maximum(p[:, 1] - 0.5, 0) / 400)

    boundary = {"ymin": ff.Dirichlet(293.15), "ymax": ff.Neumann(200), "rest": ff.Neumann(0)}
    materials = [ff.Material(ff.Box([0, 0.5], [1, 1]), conductivity=400)]
    problem = ff.Diffusion(SQUARE, 1.38, boundary=boundary, materials=materials)
    values = [(([0.3, 0.5],), 365.6138, 1e-4), (([0.3, 1],), 365.8638, 1e-4)]
    return Case(problem, 1e-8, exact, values=values)


def r10():
    end = brentq(lambda u: 556 * (1000 - u) - 0.98 * 5.670374419e-8 * (u**4 - 300**4), 300, 1000)
    boundary = {"xmin": ff.Dirichlet(1000), "xmax": ff.Radiation(0.98, 300)}
    problem = ff.Diffusion(ff.Interval(0, 0.1), 55.6, boundary=boundary)
    values = [((0.1,), 927.01, 1e-2)]
    return Case(problem, 1e-8, lambda p: 1000 + (end - 1000) * p[:, 0] / 0.1, values=values)


def _all():
    for make in (s1, s2, s3, s4):
        for k in ANISOTROPIES:
            yield f"{make.__name__.upper()}-{k:.0e}", lambda make=make, k=k: make(k)
    for kappa in (1e-4, 1e4):
        yield f"R4-{kappa:.0e}", lambda kappa=kappa: r4(kappa)
    for make in (s5, s6, s7, s8, h1, h2, h3, h4, h5, h6, h7, h8):
        yield make.__name__.upper(), make
    for make in (r1, r2, r3, r5, r6, r7, r8, r9, r10):
        yield make.__name__.upper(), make


CASES = dict(_all())  # name -> function that builds the case
