"""Nonlinear problems, and transients whose operator changes."""

import numpy as np
import pytest
import sympy as sp
from cases import BUMP, SQUARE
from manufactured import Case, contours, div, error, grad, numeric, steady, t, x, y
from scipy.integrate import solve_bvp, solve_ivp
from scipy.special import erf

import fosls_fast as ff

ROD = ff.Interval(0, 1)


def solved(case):
    return error(ff.solve(case.problem, case.tol, max_seconds=900), case)


@pytest.mark.parametrize(
    ("law", "u"), [(lambda u: 1 + u**2, 3 * BUMP + x), (lambda u: u**2.5, 0.3 + 3 * BUMP)]
)
def test_conductivity_that_depends_on_u(law, u):
    assert (
        solved(steady(SQUARE, ff.Nonlinear(lambda _, u: law(u)), u, law(u) * grad(u), 1e-7)) < 1e-7
    )


def test_plasma_on_open_field_lines():
    b, u = sp.Matrix([np.cos(0.5), np.sin(0.5)]), 1 + BUMP + x
    field = ff.FieldAligned([np.cos(0.5), np.sin(0.5)], ff.Nonlinear(lambda _, u: 1e6 * u**2.5))
    sigma = grad(u) + (1e6 * u**2.5 - 1) * b * b.dot(grad(u))
    assert solved(steady(SQUARE, field, u, sigma, 1e-7)) < 1e-7


@pytest.mark.parametrize("tol", [1e-2, 1e-4])
def test_plasma_from_a_first_guess_that_newton_cannot_leave(tol):
    b, u = sp.Matrix([np.cos(0.5), np.sin(0.5)]), 1 + sp.sin(sp.pi * x) * y
    field = ff.FieldAligned([np.cos(0.5), np.sin(0.5)], ff.Nonlinear(lambda _, u: 1e6 * u**2.5))
    sigma = grad(u) + (1e6 * u**2.5 - 1) * b * b.dot(grad(u))
    assert solved(steady(SQUARE, field, u, sigma, tol)) < tol


def test_plasma_on_closed_field_lines():
    psi = (x - 0.5) ** 2 + (y - 0.5) ** 2
    b, u1 = contours(psi), psi**2 * sp.sin(3 * x + y)
    u = 2 + sp.cos(5 * psi) + u1 / 1e6
    field = ff.FieldAligned(numeric(b, 2), ff.Nonlinear(lambda _, u: 1e6 * u**2.5))
    sigma = grad(u) + (u**2.5 - 1e-6) * b * b.dot(grad(u1)) / b.dot(b)
    assert solved(steady(SQUARE, field, u, sigma, 1e-7)) < 1e-7


def bratu(strength):
    return ff.Diffusion(
        ROD, 1, ff.Nonlinear(lambda _, u: strength * u.exp()), boundary=ff.Dirichlet(0)
    )


def test_source_that_depends_on_u():
    def exact(p):
        return -2 * np.log(np.cosh(2 * (p[:, 0] - 0.5)) / np.cosh(1))

    assert solved(Case(bratu(8 / np.cosh(1) ** 2), 1e-9, exact)) < 1e-9


def test_runaway_has_no_steady_state():
    with pytest.raises(ff.NotConverged, match="Newton.*no steady state"):
        ff.solve(bratu(4.0), max_seconds=900)


def test_radiation_alone_fixes_the_level():
    problem = ff.Diffusion(ff.Disk([0, 0], 0.1), 20, 1e5, boundary=ff.Radiation(0.9, 3))
    surface = (5e3 / (0.9 * 5.670374419e-8) + 3**4) ** 0.25
    case = Case(problem, 1e-7, lambda p: surface + 1250 * (0.01 - (p**2).sum(1)))
    assert solved(case) < 1e-7


def test_a_solution_beyond_the_range_of_its_conductivity_is_refused():
    # The integral of 1 - u is at most 1/2, and this source needs 5/8.
    law = ff.Nonlinear(lambda _, u: 1 - u)
    with pytest.raises(ff.NotConverged, match="u leaves the range from -inf to 0.99"):
        ff.solve(ff.Diffusion(ROD, law, 5.0, boundary=ff.Dirichlet(0)), 1e-2, max_seconds=900)


@pytest.mark.parametrize("d", [1, 2])
def test_nonlinear_transient(d):
    u = 1 + sp.sin(2 * x + y * (d - 1)) * sp.exp(-t) + t * x
    exact = numeric(u, d, True)
    problem = ff.Heat(
        ROD if d == 1 else SQUARE,
        ff.Nonlinear(lambda x, t, u: 1 + u**2),
        source=numeric(u.diff(t) - div((1 + u**2) * grad(u, d)), d, True),
        boundary=ff.Dirichlet(exact),
        initial=lambda p: exact(p, 0.0),
        duration=1,
    )
    assert solved(Case(problem, 1e-4, exact)) < 1e-4


def test_heat_transfer_coefficient_that_changes_in_time():
    wall = ff.Robin(
        lambda p, t: 1 + 5 * t, lambda p, t: (np.cos(1) - np.sin(1) / (1 + 5 * t)) / t.exp()
    )
    walls = {"xmin": ff.Neumann(0), "xmax": wall}
    problem = ff.Heat(ROD, 1, boundary=walls, initial=lambda p: p.cos(), duration=1)
    assert solved(Case(problem, 1e-5, lambda p, t: np.cos(p[:, 0]) * np.exp(-t))) < 1e-5


def test_a_brief_pulse_in_a_nonlinear_source_is_not_stepped_over():
    source = ff.Nonlinear(lambda x, t, u: -u * 300 * (-(((t - 0.7) / 1e-3) ** 2)).exp())
    problem = ff.Heat(
        ROD,
        0.1,
        source=source,
        boundary=ff.Neumann(0),
        initial=lambda p: (np.pi * p).cos(),
        duration=1,
    )

    def exact(p, t):
        lost = 0.15 * np.pi**0.5 * (1 + erf((t - 0.7) / 1e-3))
        return np.cos(np.pi * p[:, 0]) * np.exp(-0.1 * np.pi**2 * t - lost)

    assert solved(Case(problem, 1e-3, exact)) < 1e-3


def test_a_source_that_switches_at_half_time_and_at_the_end():
    source = ff.Nonlinear(lambda x, t, u: (np.pi * x[:, 0]).cos() * (t % 1 < 0.5) - u)
    problem = ff.Heat(ROD, np.pi**-2, source=source, boundary=ff.Neumann(0), initial=0, duration=1)

    def exact(p, t):
        return np.cos(np.pi * p[:, 0]) * (np.exp(-2 * (t - 0.5).clip(0)) - np.exp(-2 * t)) / 2

    assert solved(Case(problem, 1e-3, exact)) < 1e-3


def test_a_quench_of_steel_matches_its_similarity_solution():
    def k(u):
        return 54 - (u - 273) / 30

    # u and k u′ as functions of s = x/√t, while the far wall is not yet felt.
    s = np.linspace(0, 0.04, 200)
    profile = solve_bvp(
        lambda s, v: np.stack([v[1], -2e6 * s * v[1]]) / k(v[0]),
        lambda wall, far: [wall[0] - 300, far[0] - 1050],
        s,
        np.stack([1050 - 750 * np.exp(-300 * s), 1e7 * np.exp(-300 * s)]),
        tol=1e-6,
        max_nodes=10**5,
    )
    assert profile.success
    walls = {"xmin": ff.Dirichlet(300), "xmax": ff.Neumann(0)}
    law = ff.Nonlinear(lambda x, t, u: k(u))
    problem = ff.Heat(ff.Interval(0, 0.05), law, 4e6, boundary=walls, initial=1050, duration=5)
    case = Case(problem, 1e-3, lambda p, t: profile.sol(np.minimum(p[:, 0] / t**0.5, 0.04))[0])
    assert solved(case) < 1e-3


def test_radiative_cooling_matches_finite_volumes():
    walls = {"xmin": ff.Neumann(0), "xmax": ff.Radiation(0.9, 3)}
    problem = ff.Heat(ff.Interval(0, 0.05), 20, 4e6, boundary=walls, initial=1500, duration=3600)
    nodes = np.linspace(0, 0.05, 201)
    h, times = nodes[1], [100, 1000, 3600]
    volumes = h * np.r_[0.5, np.ones(199), 0.5]

    def rate(_, u):
        flux = np.r_[0, -20 * np.diff(u) / h, 0.9 * 5.670374419e-8 * (u[-1] ** 4 - 81)]
        return -np.diff(flux) / (4e6 * volumes)

    reference = solve_ivp(rate, (0, 3600), np.full(201, 1500.0), "LSODA", times, rtol=1e-9).y
    solution = ff.solve(problem, 1e-3, max_seconds=900)
    for u, time in zip(reference.T, times, strict=True):
        assert np.abs(solution(nodes, time).numpy() - u).max() < 3e-3 * 250
