"""Seeded random problems with exact solutions, in random units."""

import numpy as np
import sympy as sp
from manufactured import Case, contours, div, grad, inflow, numeric, t, x, y

import fosls_fast as ff

SMOOTH = ("plain", "open", "closed", "mixed", "peak", "front", "waves", "transient")
KINDS = (*SMOOTH, "plain", "jump")


def random_case(seed):
    """The kind of problem, and the case. All kinds but "jump" are smooth."""
    rng = np.random.default_rng([7, seed])
    kind = KINDS[seed % len(KINDS)]
    d = 1 if kind in ("transient", "jump", "front", "peak") and rng.random() < 0.4 else 2
    make = {"open": _field, "closed": _field, "mixed": _field, "jump": _jump}.get(kind, _general)
    u, sigma, conductivity, walls = make(rng, kind, d)
    return kind, _in_units(rng, d, u, sigma, conductivity, walls, kind == "transient")


def _wave(rng, d, frequency):
    k = rng.normal(size=d)
    k *= frequency * rng.uniform(0.5, 1) / np.linalg.norm(k)
    return sp.sin(sum(c * s for c, s in zip(k, (x, y), strict=False)) + rng.uniform(0, 6))


def _smooth(rng, d):
    return _wave(rng, d, 6) + rng.normal() * _wave(rng, d, 3) * sp.exp(_wave(rng, d, 2))


def _general(rng, kind, d):
    """An isotropic or mildly anisotropic conductivity, under a solution of the given kind."""
    u, centre = _smooth(rng, d), rng.uniform(0.1, 0.9, 2)
    r2 = sum((s - c) ** 2 for s, c in zip((x, y)[:d], centre, strict=False))
    if kind == "peak":
        u += 10 ** rng.uniform(0, 1) * sp.exp(-r2 / (10 ** rng.uniform(-2.5, -1)) ** 2)
    elif kind == "front":
        level = _wave(rng, d, 1.5)
        level -= level.subs({x: centre[0], y: centre[1]})
        u += 2 * sp.tanh(level / 10 ** rng.uniform(-1.7, -1))
    elif kind == "waves":
        u += _wave(rng, d, rng.uniform(20, 70))
    elif kind == "transient":
        u = u * sp.exp(-rng.uniform(0, 8) * t) + _smooth(rng, d) * sp.sin(rng.uniform(1, 20) * t)
    scalar = sp.exp(rng.choice([0, 1, 2]) * _wave(rng, d, 3))
    if d == 1 or rng.random() < 0.5:
        return u, scalar * grad(u, d), numeric(scalar, d), None
    root = rng.normal(size=(2, 2))
    matrix, factor = root @ root.T + 0.1 * np.eye(2), numeric(scalar, d)
    return (
        u,
        scalar * sp.Matrix(matrix) * grad(u),
        lambda p: factor(p)[:, None, None] * matrix,
        None,
    )


def _field(rng, kind, d):
    """Field lines that cross the square, close inside it, or do both round an island."""
    k, (a, b) = 10 ** rng.uniform(0, 12), rng.uniform(0.35, 0.65, 2)
    if kind == "open":
        angle = rng.uniform(0, np.pi)
        psi = np.cos(angle) * x + np.sin(angle) * y + 0.08 * _wave(rng, 2, 4)
    elif kind == "closed":
        psi = (x - a) ** 2 + rng.uniform(0.5, 2) * (y - b) ** 2 + 0.3 * (x - a) * (y - b)
    else:
        psi = (y - b) ** 2 + rng.uniform(0.01, 0.06) * sp.cos(2 * sp.pi * (x - a + 0.5))
    field, u1 = contours(psi), _smooth(rng, 2)
    # Only on open lines can u vary along the field by order one and still be well determined.
    u0, small = (0, 1) if kind == "open" and rng.random() < 0.6 else (sp.sin(3 * psi + 1), 1 / k)
    if kind != "open":
        u1 *= field.dot(field) ** 2  # keeps the flux smooth where the field vanishes
    along = field.dot(grad(u1)) / field.dot(field)
    u = u0 + small * u1
    sigma = grad(u) + (k - 1) * small * field * along
    direction = numeric(field, 2)
    return u, sigma, (direction, k), ["Dirichlet"] * 4


def _jump(rng, kind, d):
    """A conductivity that jumps across a line, aligned with an axis or not."""
    angle = rng.choice([0.0, rng.uniform(0, np.pi)]) if d == 2 else 0.0
    s = np.cos(angle) * (x - rng.uniform(0.3, 0.7)) + np.sin(angle) * (y - 0.5) * (d - 1)
    k = sp.Piecewise((10 ** rng.uniform(-3, 3), s > 0), (1, True))
    w = sp.sin(2 * s) * (1.5 + _wave(rng, d, 3))
    return w / k, grad(w, d), numeric(k, d), None


def _in_units(rng, d, u, sigma, conductivity, walls, transient):
    """The problem on the unit box, moved and rescaled in length, temperature and conductivity."""
    length, kelvin, k, c = 10 ** rng.uniform(-6, 6, 4)
    origin = length * rng.uniform(-3, 3, d)
    offset = kelvin * rng.choice([0, 0, 300])
    duration = c * length**2 / k

    def physical(expression, unit, shift=0.0):
        f = numeric(expression, d, transient)
        return lambda p, *s: (
            shift
            + unit * f((np.asarray(p) - origin) / length, *(np.asarray(v) / duration for v in s))
        )

    domain = (
        ff.Box(origin, origin + length) if d == 2 else ff.Interval(origin[0], origin[0] + length)
    )
    kinds = walls or rng.choice(["Dirichlet", "Neumann", "Robin"], 2 * d).tolist()
    if not transient and set(kinds) == {"Neumann"}:
        kinds[0] = "Robin"
    boundary = {}
    for side, name in zip(domain.sides, kinds, strict=True):
        biot = 10 ** rng.uniform(-1, 2)
        boundary[side] = {
            "Dirichlet": lambda: ff.Dirichlet(physical(u, kelvin, offset)),
            "Neumann": lambda side=side: ff.Neumann(
                physical(inflow(sigma, side), k * kelvin / length)
            ),
            "Robin": lambda side=side, biot=biot: ff.Robin(
                biot * k / length, physical(u + inflow(sigma, side) / biot, kelvin, offset)
            ),
        }[name]()

    def unit_box(f, unit):
        return lambda p: unit * f((np.asarray(p) - origin) / length)

    if isinstance(conductivity, tuple):
        tensor = ff.FieldAligned(unit_box(conductivity[0], 1), k * conductivity[1], k)
    else:
        tensor = unit_box(conductivity, k)
    source = physical((sp.diff(u, t) if transient else 0) - div(sigma), k * kelvin / length**2)
    exact, flux = physical(u, kelvin, offset), physical(-sigma, k * kelvin / length)
    if transient:
        problem = ff.Heat(
            domain,
            tensor,
            c,
            source,
            boundary=boundary,
            initial=lambda p: exact(p, np.zeros(len(p))),
            duration=duration,
        )
    else:
        problem = ff.Diffusion(domain, tensor, source, boundary=boundary)
    return Case(problem, 10.0 ** -int(rng.integers(2, 9)), exact, flux)
