"""Training reaches exact solutions, with default settings and in the user's units."""

import cases
import numpy as np
import pytest
import sympy as sp
from cases import SQUARE
from manufactured import Case, div, error, flux_error, grad, inflow, numeric, steady, t, x, y
from sympy import cos, exp, pi, sin

import fosls_fast as ff

ROD = ff.Interval(0, 1)
MODES = np.pi * np.arange(1, 120)
BOTH = pytest.mark.parametrize("kind", [ff.FoslsLoss, ff.HeatLoss])


def isotropic(domain, conductivity, u, neumann=(), law=None):
    sigma = conductivity * grad(u, domain.dimension)
    return steady(domain, law or conductivity, u, sigma, 0, neumann)


def transient(domain, conductivity, u, duration, neumann=(), law=None, capacity=1, periodic=()):
    d = domain.dimension
    sigma = conductivity * grad(u, d)
    boundary = dict.fromkeys(domain.sides, ff.Dirichlet(numeric(u, d, True)))
    boundary |= {side: ff.Neumann(numeric(inflow(sigma, side), d, True)) for side in neumann}
    boundary |= dict.fromkeys(periodic, ff.Periodic())
    source = numeric(capacity * sp.diff(u, t) - div(sigma), d, True)
    data = {"boundary": boundary, "initial": numeric(u.subs(t, 0), d), "duration": duration}
    problem = ff.Heat(domain, law or conductivity, capacity, source, **data)
    return Case(problem, 0, numeric(u, d, True), numeric(-sigma, d, True))


def rod(boundary, initial, mean, amplitudes, mode):
    def exact(p, s):
        return mean + (mode(p * MODES) * np.exp(-(MODES**2) * s[:, None])) @ amplitudes

    return Case(ff.Heat(ROD, 1, boundary=boundary, initial=initial, duration=0.5), 0, exact)


def periodic():
    u = sin(2 * pi * x + 1) * y
    sides = {"xmin": ff.Periodic(), "xmax": ff.Periodic(), "rest": ff.Dirichlet(numeric(u, 2))}
    return Case(
        ff.Diffusion(SQUARE, 1, numeric(4 * pi**2 * u, 2), boundary=sides), 0, numeric(u, 2)
    )


def fin():
    sides = {"xmin": ff.Dirichlet(400), "xmax": ff.Neumann(0), "rest": ff.Robin(20, 300)}
    problem, m = ff.Diffusion(ff.Box([0, 0], [0.2, 1e-3]), 200, boundary=sides), np.sqrt(200)
    return Case(problem, 0, lambda p: 300 + 100 * np.cosh(m * (0.2 - p[:, 0])) / np.cosh(m * 0.2))


def lid():
    problem = ff.Diffusion(SQUARE, 1, boundary={"ymax": ff.Dirichlet(100), "rest": ff.Dirichlet(0)})
    return Case(problem, 0, lambda p: cases.h7().exact(p, np.ones(len(p))))


def plasma():
    u, b = 1 + sin(pi * x) * y, sp.Matrix([np.cos(0.5), np.sin(0.5)])
    law = ff.FieldAligned([np.cos(0.5), np.sin(0.5)], ff.Nonlinear(lambda p, u: 1e6 * u**2.5))
    return steady(SQUARE, law, u, grad(u) + (1e6 * u**2.5 - 1) * b * b.dot(grad(u)), 0)


def lumped():
    sides = {"xmin": ff.Neumann(0), "xmax": ff.Robin(0.03 * np.tan(0.03), 300)}

    def exact(p, s=0.0):
        return 300 + np.cos(0.03 * p[:, 0]) * np.exp(-9e-4 * s)

    return Case(ff.Heat(ROD, 1, boundary=sides, initial=exact, duration=3000), 0, exact)


WAVY, DECAYING = sin(2 * x) * cos(y) + 1.5, 1 + exp(-t) * sin(2 * x + 1)
STEADY = {
    "millimetres at 300 K": lambda: isotropic(
        ff.Box([1, 1], [1.002, 1.001]), 400, 300 + sin(2e3 * x) * cos(3e3 * y) / 2, ["ymax"]
    ),
    "thin": lambda: isotropic(ff.Box([0, 0], [1, 1e-3]), 2, 300 + sin(3 * x) * cos(2e3 * y)),
    "fin": fin,
    "hot lid": lid,
    "weakly cooled": lambda: Case(
        ff.Diffusion(ROD, 400, 1e3, boundary=ff.Robin(1, 300)),
        0,
        lambda p: 800 + 1.25 * p[:, 0] * (1 - p[:, 0]),
    ),
    "pure Neumann": lambda: isotropic(SQUARE, 3, cos(pi * x) * exp(y), SQUARE.sides),
    "periodic": periodic,
    "disk": lambda: isotropic(ff.Disk([1, 0], 0.7), 2, WAVY),
    "four decades": lambda: isotropic(SQUARE, exp(9 * x), WAVY, law=numeric(exp(9 * x), 2)),
    "1 + u²": lambda: isotropic(
        SQUARE, 1 + WAVY**2, WAVY, ["xmax"], ff.Nonlinear(lambda p, u: 1 + u**2)
    ),
    "plasma": plasma,
    "radiation": cases.r10,
}
TRANSIENT = {
    "H2": cases.h2,
    "H3": cases.h3,
    "H4": cases.h4,
    "H5": cases.h5,
    "H6": cases.h6,
    "hours": lambda: transient(
        ff.Interval(0, 0.3), 1.4, 293 + 9 * exp(-7 * x) * sin(t / 1e4 - 7 * x), 4e4, capacity=2e6
    ),
    "varying": lambda: transient(ROD, 1 + x**2, DECAYING, 1, ["xmin"], lambda p: 1 + p**2),
    "nonlinear": lambda: transient(
        ROD, 1 + DECAYING**2, DECAYING, 1, ["xmin"], ff.Nonlinear(lambda p, s, u: 1 + u**2)
    ),
    "periodic": lambda: transient(ROD, 0.1, exp(-t) * sin(2 * pi * x + t), 1, periodic=ROD.sides),
    "plate": lambda: transient(SQUARE, 1, exp(-t) * sin(2 * x + y), 1, ["ymin"]),
    "step": lambda: rod(
        ff.Neumann(0), lambda p: p < 0.4, 0.4, 2 * np.sin(0.4 * MODES) / MODES, np.cos
    ),
    "hat": lambda: rod(
        ff.Dirichlet(0), lambda p: 0.5 - abs(p - 0.5), 0, 4 * np.sin(MODES / 2) / MODES**2, np.sin
    ),
    "switched on": lambda: rod(
        ff.Dirichlet(lambda p, s: s > 0), 0, 1, 2 * (np.cos(MODES) - 1) / MODES, np.sin
    ),
    "lumped": lumped,
    "strongly cooled": lambda: rod(ff.Robin(1e7, 1), 0, 1, 2 * (np.cos(MODES) - 1) / MODES, np.sin),
}


@pytest.mark.parametrize(
    "k", [pytest.param(k, marks=[pytest.mark.slow] * (k < 1e12)) for k in cases.ANISOTROPIES]
)
@pytest.mark.parametrize("make", [cases.s1, cases.s2, cases.s3, cases.s4])
def test_anisotropic(make, k, trained):
    case = make(k)
    assert error(trained(ff.FoslsLoss(case.problem, 1024), hidden=(16, 16, 16)), case) < 1e-4


def ellipses(k, parallel):
    """Closed, tilted field lines, along which the flux is about `parallel` times that across."""
    psi = (0.8 * x + 0.6 * y - 0.7) ** 2 + 2.5 * (0.8 * y - 0.6 * x - 0.1) ** 2
    return cases._along_contours(psi, k, cos(4 * psi), 5 * parallel * psi**2 * sin(3 * x + y), 0)


@pytest.mark.parametrize("parallel", [1, 60])
def test_a_parallel_flux_does_not_inflate_the_flux_scale(parallel):
    """At a scale of √k, conduction across closed lines, which alone sets u, has no weight."""
    assert ff.FoslsLoss(ellipses(1e10, parallel).problem, 64).flux_scale < 10


@BOTH
def test_h1(kind, trained):
    case = cases.h1()
    solution = trained(kind(case.problem, 2048), hidden=(16, 16, 16))
    assert (true := error(solution, case)) < 1e-4
    assert true / 3 < solution.error_estimate < 3 * true


@pytest.mark.parametrize("name", STEADY)
def test_steady(name, trained):
    case = STEADY[name]()
    solution = trained(ff.FoslsLoss(case.problem, 512))
    assert error(solution, case) < 1e-4
    assert case.flux is None or flux_error(solution, case) < 1e-3


@BOTH
@pytest.mark.parametrize("name", TRANSIENT)
def test_transient(name, kind, trained):
    case = TRANSIENT[name]()
    solution = trained(kind(case.problem, 1024), 80)
    assert error(solution, case) < 1e-3
    assert case.flux is None or flux_error(solution, case) < 1e-2


def test_eigenframe_solves_a_mild_problem(trained):
    case = cases.s3(1.0)
    assert error(trained(ff.EigenframeLoss(case.problem, 512)), case) < 1e-3


def _tensor(b):
    return sp.eye(2) + 4 * sp.Matrix(b) * sp.Matrix(b).T


TURNING = [cos(2 * x + y), sin(2 * x + y)]
FLIPPING = {
    "a turning matrix": (_tensor(TURNING), None),
    "eigenvalues that cross": (sp.diag(1 + x, 1.5), None),
    "half a turn about a point": (sp.Matrix([[1.5 + x, y - 0.5], [y - 0.5, 2.5 - x]]), None),
    "a field that reverses": (
        _tensor([0.6, 0.8]),
        ff.FieldAligned(lambda p: (p[:, :1] - 0.4) * p.new_tensor([0.6, 0.8]), 5),
    ),
}


@pytest.mark.parametrize("name", FLIPPING)
def test_eigenframe_where_the_frame_flips(name, trained):
    matrix, law = FLIPPING[name]

    def entries(p):
        return np.stack([numeric(entry, 2)(p) for entry in matrix], 1).reshape(-1, 2, 2)

    case = steady(SQUARE, law or entries, WAVY, matrix * grad(WAVY), 0)
    loss = ff.EigenframeLoss(case.problem, 256)
    assert loss.cartesian == (name in ("eigenvalues that cross", "half a turn about a point"))
    solution = trained(loss, 80)
    assert error(solution, case) < 2e-3 and flux_error(solution, case) < 1e-2


@BOTH
def test_a_quench_with_jumps_at_its_corners(kind, trained):
    case = cases.h7()
    assert error(trained(kind(case.problem, 1024)), case) < 2e-2


def test_h1_on_an_even_grid(trained):
    case = cases.h1()
    assert error(trained(ff.HeatLoss(case.problem, ff.Grid(31, 101)), 40), case) < 1e-2


def test_a_constant_solution(trained):
    problem = ff.Diffusion(SQUARE, 2, boundary=ff.Dirichlet(300))
    assert abs(trained(ff.FoslsLoss(problem, 64), 10)([0.3, 0.4]) - 300) < 1e-6
