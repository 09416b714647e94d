"""Problems with exact solutions, of the kinds on which solvers go quietly wrong."""

import numpy as np
import sympy as sp
from cases import BUMP, SQUARE, _series, r1, r4
from manufactured import Case, div, grad, numeric, steady, t, x, y, z
from scipy.special import erf, exp1, j0, j1, jn_zeros
from sympy import cos, exp, pi, sin

import fosls_fast as ff

D, N = ff.Dirichlet, ff.Neumann
ROD, DISK = ff.Interval(0, 1), ff.Disk([0, 0], 1)
CUBE = ff.Box([0, 0, 0], [1, 1, 1])
HARD = {}


def case(make):
    HARD[make.__name__] = make
    return make


def polar(p):
    p = np.asarray(p)
    return np.hypot(*p.T), np.arctan2(p[:, 1], p[:, 0])


@case
def thin_plate_held_on_its_faces():
    u = 300 + sin(3 * x) * cos(2000 * y)
    return steady(ff.Box([0, 0], [1, 1e-3]), 1.0, u, grad(u), 1e-7)


@case
def thin_fin_insulated_on_its_faces():
    u = 300 + cos(3 * x) + (1e-4 * y) * sin(x)
    return steady(ff.Box([0, 0], [1, 1e-4]), 1.0, u, grad(u), 1e-6, ("ymin", "ymax", "xmax"))


@case
def small_biot_number():
    walls = ff.Robin(1e-4, 300)
    problem = ff.Diffusion(DISK, 1.0, 4.0, boundary=walls)
    return Case(problem, 1e-6, lambda p: 300 + 2e4 + 1 - polar(p)[0] ** 2)


@case
def doubly_periodic():
    u = exp(sin(2 * pi * x)) * cos(2 * pi * y + 1)
    problem = ff.Diffusion(SQUARE, 1.0, numeric(-div(grad(u)), 2), boundary=ff.Periodic())
    return Case(problem, 1e-8, numeric(u, 2), numeric(-grad(u), 2))


@case
def periodic_field_lines():
    u = sin(pi * y) + sin(2 * pi * x) * BUMP.subs(x, 0.5) / 1e9
    sigma = sp.Matrix([1e9 * u.diff(x), u.diff(y)])
    walls = {"xmin": ff.Periodic(), "xmax": ff.Periodic(), "rest": D(0)}
    field = ff.FieldAligned([1, 0], 1e9)
    problem = ff.Diffusion(SQUARE, field, numeric(-div(sigma), 2), boundary=walls)
    return Case(problem, 1e-8, numeric(u, 2), numeric(-sigma, 2))


@case
def periodic_ring_of_heat():
    def u(p, s):
        return 1 + np.exp(-4 * np.pi**2 * s) * np.sin(2 * np.pi * np.asarray(p)[:, 0] + 1)

    return Case(
        ff.Heat(ROD, 1, boundary=ff.Periodic(), initial=lambda p: u(p, 0), duration=1), 1e-7, u
    )


@case
def narrow_source():
    u = BUMP + exp(-((x - 0.637) ** 2 + (y - 0.291) ** 2) / 2e-3**2)
    return steady(SQUARE, 1.0, u, grad(u), 1e-4)


@case
def narrow_heater():
    """Nearly all of u comes from a source that 400 points would miss."""
    r2 = (x - 0.637) ** 2 + (y - 0.291) ** 2

    def u(p):
        from scipy.special import exp1

        s = numeric(r2, 2)(p)
        return -np.log(s) - exp1(s / 3e-3**2)

    source = numeric(4 / 3e-3**2 * exp(-r2 / 3e-3**2), 2)
    return Case(ff.Diffusion(SQUARE, 1.0, source, boundary=D(u)), 1e-3, u)


@case
def heated_strip():
    def u(p):
        s = np.asarray(p)[:, 0]
        return s - (s.clip(0.31, 0.43) - 0.31) ** 2 * 50 - 12 * (s - 0.43).clip(0)

    def source(p):
        return 100.0 * ((p[:, 0] > 0.31) & (p[:, 0] < 0.43))

    return Case(ff.Diffusion(SQUARE, 1.0, source, boundary=D(u)), 1e-7, u)


@case
def heated_spot():
    def u(p):
        r = polar(p)[0]
        return np.where(r < 0.3, (0.09 - r**2) / 4, -0.045 * np.log(r / 0.3))

    return Case(ff.Diffusion(DISK, 1.0, lambda p: polar(p)[0] < 0.3, boundary=D(u)), 1e-3, u)


@case
def jump_along_a_wall():
    def u(p):
        return polar(np.asarray(p) - [0.37, 0])[1] % (2 * np.pi)

    def g(p):
        p = np.asarray(p)
        return np.where(p[:, 1] < 1e-12, np.pi * (p[:, 0] < 0.37), u(p))

    return Case(ff.Diffusion(SQUARE, 1.0, boundary=D(g)), 1e-7, u)


@case
def jump_at_the_seam_of_a_circle():
    def u(p):
        return 0.5 + np.arctan2(2 * p[:, 1], 1 - (p**2).sum(1)) / np.pi

    return Case(ff.Diffusion(DISK, 1.0, boundary=D(lambda p: p[:, 1] > 0)), 1e-8, u)


@case
def change_of_condition():
    shape = ff.Polygon([(-1, 0), (0, 0), (1, 0), (1, 1), (-1, 1)], sides=["n", "d", "d", "d", "d"])

    def u(p):
        r, angle = polar(p)
        return np.sqrt(r) * np.sin(abs(angle) / 2)

    problem = ff.Diffusion(shape, 1.0, boundary={"n": N(0), "d": D(u)})
    return Case(problem, 1e-8, u, outflows={"n": 0.0})


@case
def pipe():
    shape = ff.Disk([0, 0], 1, name="out") - ff.Disk([0, 0], 0.02, name="in")
    problem = ff.Diffusion(shape, 2.0, boundary={"in": D(1), "out": D(0)})
    outflows = {"out": -4 * np.pi / np.log(0.02)}
    return Case(problem, 1e-8, lambda p: np.log(polar(p)[0]) / np.log(0.02), outflows=outflows)


@case
def anisotropic_round_a_hole():
    u = sp.log(x**2 / 30 + y**2)
    sigma = sp.diag(30, 1) * grad(u)
    return steady(
        ff.Box([-1, -1], [1, 1]) - ff.Disk([0, 0], 0.3), [[30, 0], [0, 1]], u, sigma, 1e-6
    )


@case
def inclusion_of_contrast_1e8():
    return r4(1e8)


@case
def void_of_contrast_1e8():
    return r4(1e-8)


@case
def heated_conductor_in_an_insulator():
    def u(p):
        r = polar(p)[0]
        return -np.log(np.maximum(r, 0.3)) + (1 - np.minimum(r / 0.3, 1) ** 2) / 2e8

    core = ff.Material(ff.Disk([0, 0], 0.3), conductivity=1e8, source=2 / 0.09)
    box = ff.Box([-1, -0.8], [0.7, 1])
    return Case(ff.Diffusion(box, 1.0, boundary=D(u), materials=[core]), 1e-6, u)


@case
def checkerboard():
    """Kellogg's solution with the exponent 0.1."""
    a, rho, s, k = 0.1, np.pi / 4, -14.92256510455152, 161.4476387975881

    def u(p):
        r, angle = polar(p)
        angle = angle % (2 * np.pi)
        quadrant = np.minimum(angle // (np.pi / 2), 3).astype(int)
        size = np.cos(a * np.array([np.pi / 2 - s, rho, s, np.pi / 2 - rho]))
        phase = np.array([rho - np.pi / 2, s - np.pi, -np.pi - rho, -1.5 * np.pi - s])
        return r**a * size[quadrant] * np.cos(a * (angle + phase[quadrant]))

    materials = [ff.Material(ff.Box(lo, np.add(lo, 1)), k) for lo in ([0, 0], [-1, -1])]
    box = ff.Box([-1, -1], [1, 1])
    return Case(ff.Diffusion(box, 1.0, boundary=D(u), materials=materials), 1e-6, u)


@case
def step_in_initial_data():
    def u(p, s):
        p, width = np.asarray(p)[:, 0], 2 * np.sqrt(s)
        return (
            sum(erf((p - c + 0.37) / width) - erf((p - c - 0.37) / width) for c in (-2, 0, 2)) / 2
        )

    problem = ff.Heat(ROD, 1, boundary=N(0), initial=lambda p: p < 0.37, duration=0.05)
    return Case(problem, 1e-5, u)


def _ramp_response(p, s):
    """u in a rod held at 1 on the left from s = 0, and at 0 on the right."""
    k = np.pi * np.arange(1, 2000)
    u = 1 - p[:, 0] + _series(-2 / k, lambda q: np.sin(k * q), k**2)(p[:, 0], s.clip(0))
    return u * (s > 0)


@case
def wall_switched_on_and_off():
    walls = {"xmin": D(lambda p, s: (s > 0.25) & (s < 0.61)), "xmax": D(0)}
    problem = ff.Heat(ROD, 1, boundary=walls, initial=0, duration=1)
    return Case(
        problem, 1e-3, lambda p, s: _ramp_response(p, s - 0.25) - _ramp_response(p, s - 0.61)
    )


@case
def short_pulse():
    def source(p, s):
        return np.cos(np.pi * np.asarray(p)[:, 0]) * np.exp(-(((np.asarray(s) - 0.43) / 5e-4) ** 2))

    def u(p, s):
        z, rate = (s - 0.43) / 5e-4, np.pi**2 * 5e-4
        dose = 2.5e-4 * np.sqrt(np.pi) * (1 + erf(z - rate / 2)) * np.exp(rate**2 / 4 - rate * z)
        return np.cos(np.pi * p[:, 0]) * dose

    return Case(ff.Heat(ROD, 1, source=source, boundary=N(0), initial=0, duration=1), 1e-4, u)


@case
def sixty_cycles():
    u = numeric(exp(-14 * x) * cos(392 * t - 14 * x), 1, True)
    problem = ff.Heat(ROD, 1, boundary=D(u), initial=lambda p: u(p, 0.0), duration=1)
    return Case(problem, 1e-5, u)


@case
def decay_to_a_constant():
    def u(p, s):
        return 300 + np.cos(np.pi * np.asarray(p)[:, 0]) * np.exp(-(np.pi**2) * s)

    problem = ff.Heat(ROD, 1, boundary=N(0), initial=lambda p: u(p, 0), duration=1e4)
    return Case(problem, 1e-5, u)


@case
def uniform_heating():
    problem = ff.Heat(SQUARE, 3, 2, 5, boundary=N(0), initial=300, duration=100)
    return Case(problem, 1e-8, lambda p, s: 300 + 2.5 * s)


@case
def barely_begun():
    problem = ff.Heat(ROD, 1, boundary={"xmin": D(0), "xmax": N(0)}, initial=1, duration=1e-4)
    return Case(problem, 1e-4, lambda p, s: erf(p[:, 0] / 2 / np.sqrt(s)))


@case
def quenched_cylinder():
    k = jn_zeros(0, 300)
    u = _series(2 / (k * j1(k)), lambda r: j0(k * r), k**2)
    problem = ff.Heat(DISK, 1, boundary=D(0), initial=1, duration=0.5)
    return Case(problem, 1e-3, lambda p, s: u(polar(p)[0], s))


@case
def two_bodies_in_contact():
    def u(p, s):
        p = np.asarray(p)[:, 0]
        return np.where(p < 0, 20 * erf(-p / 2 / np.sqrt(s)), -erf(p / 2 / np.sqrt(25 * s)))

    metal = ff.Material(ff.Interval(0, 5), conductivity=100, capacity=4)
    problem = ff.Heat(
        ff.Interval(-1, 5),
        1,
        boundary=N(0),
        initial=lambda p: np.where(p < 0, 20, -1),
        duration=0.01,
        materials=[metal],
    )
    return Case(problem, 1e-4, u)


@case
def moving_spot():
    u = exp(-((x - 0.3 - 0.4 * t) ** 2 + (y - 0.5) ** 2) / 0.02)
    exact, source = numeric(u, 2, True), numeric(u.diff(t) - div(grad(u)), 2, True)
    problem = ff.Heat(
        SQUARE, 1, source=source, boundary=D(exact), initial=lambda p: exact(p, 0.0), duration=1
    )
    return Case(problem, 1e-3, exact)


@case
def transient_on_closed_field_lines():
    field = ff.FieldAligned(numeric([-BUMP.diff(y), BUMP.diff(x)], 2), 1e9)
    problem = ff.Heat(SQUARE, field, boundary=D(0), initial=numeric(BUMP, 2), duration=0.1)
    return Case(problem, 1e-4, numeric(BUMP * exp(-2 * pi**2 * t), 2, True))


@case
def conducting_ball():
    def u(p):
        p = np.asarray(p) - 0.5
        return p[:, 0] * (1 - 999 / 1002 * (0.25 / np.linalg.norm(p, axis=1).clip(0.25)) ** 3)

    ball = ff.Material(ff.Ball([0.5] * 3, 0.25), 1e3)
    return Case(ff.Diffusion(CUBE, 1.0, boundary=D(u), materials=[ball]), 1e-4, u)


@case
def reentrant_edge():
    planar = r1().exact

    def u(p):
        return planar(np.asarray(p)[:, :2]) * (1 + np.asarray(p)[:, 2])

    shape = ff.Box([-1, -1, 0], [1, 1, 1]) - ff.Box([0, -2, -1], [2, 0, 2])
    return Case(ff.Diffusion(shape, 1.0, boundary=D(u)), 1e-4, u)


@case
def cube_with_a_box_hole():
    u = exp(x) * sin(2 * y + z)
    return steady(CUBE - ff.Box([0.3] * 3, [0.6] * 3), 1.0, u, grad(u, 3), 1e-4)


@case
def cube_of_varying_conductivity():
    u, k = sin(x + 2 * y) * exp(z), 1 + x * y + z
    return steady(CUBE, numeric(k, 3), u, k * grad(u, 3), 1e-4)


@case
def cooling_cube():
    u = numeric(BUMP * sin(pi * z) * exp(-3 * pi**2 * t), 3, True)
    problem = ff.Heat(CUBE, 1.0, boundary=D(0), initial=lambda p: u(p, 0.0), duration=0.1)
    return Case(problem, 1e-4, u)


def pumped_well(lo, insulated):
    """Theis's drawdown round a well of 1/3,000 of the aquifer's width."""

    def u(p, t):
        return 50 - 0.75 * exp1((np.asarray(p) ** 2).sum(1) / (40 * np.asarray(t) + 1e-300))

    aquifer = ff.Box(lo, [500, 500]) - ff.Disk([0, 0], 0.15, name="well")
    walls = {"well": N(-0.01), **dict.fromkeys(insulated, N(0)), "rest": D(u)}
    return Case(ff.Heat(aquifer, 1e-3, 1e-4, boundary=walls, initial=50, duration=86400), 1e-3, u)


HARD["well_in_a_corner"] = lambda: pumped_well([0, 0], ("xmin", "ymin"))
HARD["well_off_centre"] = lambda: pumped_well([-300, -500], ())


def chequered(k):
    """Keller and Dykhne: heat crosses a square of four chequers as if its conductivity were √k."""
    materials = [ff.Material(ff.Box(lo, np.add(lo, 0.5)), k) for lo in ([0, 0], [0.5, 0.5])]
    walls = {"xmin": D(1), "xmax": D(0), "rest": N(0)}
    problem = ff.Diffusion(SQUARE, 1.0, boundary=walls, materials=materials)
    return Case(problem, 1e-6, values=[(([0.5, 0.5],), 0.5, 0)], outflows={"xmax": k**0.5})


for contrast in (1e2, 1e4, 1e8):
    HARD[f"chequers_of_contrast_{contrast:.0e}"] = lambda k=contrast: chequered(k)
