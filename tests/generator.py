"""Seeded random problems with exact solutions, in random units."""

from dataclasses import dataclass

import numpy as np
import sympy as sp
from manufactured import Case, contours, div, grad, inflow, numeric, t, x, y, z
from scipy.special import iv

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


def random_problem(seed):
    """The kind and the case. A fifth each are 3-D, thin or of high contrast, and shaped."""
    rng, (n, fifth) = np.random.default_rng([8, seed]), divmod(seed, 5)
    if fifth > 2:
        return random_case(2 * n + fifth - 3)
    kinds = [
        ("plain", "transient", "holes", "edge", "peak", "coated", "layers"),
        ("layers", "coated", "slanted layers", "transient layers", "chequers"),
        ("holes", "wedge"),
    ][fifth]
    kind, d = kinds[n % len(kinds)], 2 + (fifth == 0)
    tol, units = 10.0 ** -int(rng.integers(2, [6, 8, 9][fifth])), Units.random(rng, d)
    severity = 8 if fifth == 1 else 2  # decades of contrast
    if "layers" in kind:
        problem, u = _layers(rng, kind, d, units, severity)
    elif kind in ("coated", "chequers", "wedge", "edge"):
        make = {"coated": _coated, "chequers": _chequers}.get(kind, _wedge)
        problem, u = make(rng, d, units, severity)
    else:
        case = _in_units(rng, d, *_general(rng, kind, d), kind == "transient", kind == "holes")
        problem, u = case.problem, case.exact
    return f"{kind}, 3-D" if d == 3 else kind, Case(problem, tol, u)


@dataclass
class Units:
    """From a problem of order one to one that is moved and rescaled."""

    length: float
    kelvin: float
    k: float
    c: float
    origin: np.ndarray
    offset: float

    @classmethod
    def random(cls, rng, d):
        length, kelvin, k, c = 10 ** rng.uniform(-6, 6, 4)
        origin = length * rng.uniform(-3, 3, d)
        return cls(length, kelvin, k, c, origin, kelvin * rng.choice([0, 0, 300]))

    @property
    def duration(self):
        return self.c * self.length**2 / self.k

    def at(self, points):
        return self.origin + self.length * np.asarray(points)

    def box(self, lo, hi, **names):
        return ff.Box(self.at(lo), self.at(hi), **names)

    def ball(self, centre, radius, **names):
        shape = ff.Disk if len(self.origin) == 2 else ff.Ball
        return shape(self.at(centre), self.length * radius, **names)

    def scaled(self, f, unit, shift=0.0):
        def function(p, *s):
            times = (np.asarray(v) / self.duration for v in s)
            return shift + unit * f((np.asarray(p) - self.origin) / self.length, *times)

        return function

    def temperature(self, f):
        return self.scaled(f, self.kelvin, self.offset)


def _wave(rng, d, frequency):
    k = rng.normal(size=d)
    k *= frequency * rng.uniform(0.5, 1) / np.linalg.norm(k)
    return sp.sin(sum(c * s for c, s in zip(k, (x, y, z), strict=False)) + rng.uniform(0, 6))


def _smooth(rng, d):
    return _wave(rng, d, 6) + rng.normal() * _wave(rng, d, 3) * sp.exp(_wave(rng, d, 2))


def _general(rng, kind, d):
    """An isotropic or mildly anisotropic conductivity, under a solution of the given kind."""
    u, centre = _smooth(rng, d), rng.uniform(0.1, 0.9, max(d, 2))
    r2 = sum((s - c) ** 2 for s, c in zip((x, y, z)[:d], centre, strict=False))
    if kind == "peak":
        u += 10 ** rng.uniform(0, 1) * sp.exp(-r2 / (10 ** rng.uniform(-2.5, -1)) ** 2)
    elif kind == "front":
        level = _wave(rng, d, 1.5)
        level -= level.subs(dict(zip((x, y, z), centre, strict=False)))
        u += 2 * sp.tanh(level / 10 ** rng.uniform(-1.7, -1))
    elif kind == "waves":
        u += _wave(rng, d, rng.uniform(20, 70))
    elif kind == "transient":
        u = u * sp.exp(-rng.uniform(0, 8) * t) + _smooth(rng, d) * sp.sin(rng.uniform(1, 20) * t)
    scalar = sp.exp(rng.choice([0, 1, 2]) * _wave(rng, d, 3))
    if d == 1 or rng.random() < 0.5:
        return u, scalar * grad(u, d), numeric(scalar, d), None
    root = rng.normal(size=(d, d))
    matrix, factor = root @ root.T + 0.1 * np.eye(d), numeric(scalar, d)
    return (
        u,
        scalar * sp.Matrix(matrix) * grad(u, d),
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


def _in_units(rng, d, u, sigma, conductivity, walls, transient, holes=False):
    """The problem on the unit box, moved and rescaled in length, temperature and conductivity."""
    units = Units.random(rng, d)
    length, kelvin, k, c, origin, offset = vars(units).values()

    def physical(expression, unit, shift=0.0):
        return units.scaled(numeric(expression, d, transient), unit, shift)

    domain = units.box([0] * d, [1] * d) if d > 1 else ff.Interval(origin[0], origin[0] + length)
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

    for n in range(rng.integers(1, 5 if d == 2 else 3) if holes else 0):
        # Holes may cut the walls and one another, but leave some of each wall.
        centre, radius, side = rng.uniform(0, 1, d), 10 ** rng.uniform(-2, -0.6), f"hole{n}"
        boundary[side] = ff.Dirichlet(physical(u, kelvin, offset))
        if rng.random() < 0.4:
            domain -= units.box(centre - radius, centre + rng.uniform(0.01, 0.2, d), name=side)
            continue
        domain -= units.ball(centre, radius, name=side)
        if rng.random() < 0.5:
            normal = (sp.Matrix(centre) - sp.Matrix([x, y, z][:d])) / radius
            boundary[side] = ff.Neumann(physical(sigma.dot(normal), k * kelvin / length))
    boundary = {side: boundary[side] for side in domain.sides}

    if isinstance(conductivity, tuple):
        tensor = ff.FieldAligned(units.scaled(conductivity[0], 1), k * conductivity[1], k)
    else:
        tensor = units.scaled(conductivity, k)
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
            duration=units.duration,
        )
    else:
        problem = ff.Diffusion(domain, tensor, source, boundary=boundary)
    return Case(problem, 10.0 ** -int(rng.integers(2, 9)), exact, flux)


def _stack(rng, count, severity):
    """Thicknesses that sum to 1, every second of them thin, and conductivities."""
    thin = 10 ** rng.uniform(-0.75 * severity, -1, count)
    widths = np.where(np.arange(count) % 2, thin, rng.uniform(0.2, 1, count))
    exponents = rng.uniform(0, 1, count)
    exponents *= rng.uniform(severity / 2, severity) / np.ptp(exponents)
    return widths / widths.sum(), 10 ** (exponents - exponents[0])


def _profile(widths, ks, rates):
    """Y on (0, Σ widths), from 0 to 1, with Y'' = rate² Y in each layer and k Y' continuous."""
    starts, states = np.r_[0, widths.cumsum()[:-1]], [(0.0, 1.0)]

    def carry(value, flux, k, rate, s):
        cosh, sinh = np.cosh(rate * s), np.sinh(rate * s)
        return value * cosh + flux * sinh / (k * rate), flux * cosh + value * k * rate * sinh

    for layer in zip(ks, rates, widths, strict=True):
        states.append(carry(*states[-1], *layer))
    states = np.array(states) / states[-1][0]

    def profile(s):
        i = np.searchsorted(starts[1:], s)
        return carry(*states[i].T, ks[i], rates[i], s - starts[i])[0]

    return profile


def _layers(rng, kind, d, units, severity):
    """Layers across the last axis, or slanted, under a mean flow and a wave along them."""
    transient, slanted = "transient" in kind, "slanted" in kind
    widths, ks = _stack(rng, rng.integers(2, 8), severity)
    height = 1 if slanted else 10 ** rng.choice([0, rng.uniform(-severity / 3, 0)])
    widths, slowness = height * widths, rng.uniform(0.3, 3, len(ks))
    growth = rng.uniform(0.5, 3) * transient
    waves = np.pi * rng.integers(1, 3, d - 1)
    mean, wave = (
        _profile(widths, ks, np.sqrt(w + growth * slowness)) for w in (1e-30, waves @ waves)
    )
    angle, weight = rng.uniform(0.05, 1.5) * slanted, rng.normal()
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])

    def u(p, s=0):
        p = (p - 0.5) @ turn.T + 0.5 if slanted else p
        along = weight * np.cos(waves * p[:, :-1]).prod(1)
        return (mean(p[:, -1]) + along * wave(p[:, -1])) * np.exp(growth * s)

    def above(level):
        if slanted:
            corners = np.array([(-1, level), (2, level), (2, 2), (-1, 2)])
            return ff.Polygon(units.at((corners - 0.5) @ turn + 0.5))
        return units.box([0] * (d - 1) + [level], [1] * (d - 1) + [height])

    exact, capacities = units.temperature(u), units.c * ks * slowness
    levels = zip(widths.cumsum(), units.k * ks[1:], capacities[1:], strict=False)
    materials = [ff.Material(above(level), k, c if transient else None) for level, k, c in levels]
    held = ff.Dirichlet(exact)
    walls = {f"{'xyz'[d - 1]}{end}": held for end in ("min", "max")}
    walls["rest"] = held if slanted or rng.random() < 0.3 else ff.Neumann(0)
    rest = {"boundary": walls, "materials": materials}
    domain = units.box([0] * d, [1] * (d - 1) + [height])
    if not transient:
        return ff.Diffusion(domain, units.k, **rest), exact
    rest |= {"initial": lambda p: exact(p, np.zeros(len(p))), "duration": units.duration}
    return ff.Heat(domain, units.k, capacities[0], **rest), exact


def _coated(rng, d, units, severity):
    """A disc or ball with coats, in a field that is uniform far away: u = R(r) cos θ."""
    count, centre, direction = rng.integers(2, 5), rng.uniform(0.4, 0.6, d), rng.normal(size=d)
    widths, ks = _stack(rng, count, severity)
    radii = widths.cumsum()[:-1] / widths[:-1].sum() * rng.uniform(0.05, 0.35)
    terms = [(1.0, 0.0)]  # of R = a r + b r^(1 - d)
    for r, inner, outer in zip(radii, ks, ks[1:], strict=False):
        a, b = terms[-1]
        value, slope = a + b / r**d, (a + (1 - d) * b / r**d) * inner / outer
        terms.append((((d - 1) * value + slope) / d, (value - slope) / d * r**d))
    terms = np.array(terms) / terms[-1][0]

    def u(p):
        r = np.linalg.norm(p - centre, axis=1)
        a, b = terms[np.searchsorted(radii, r)].T
        return (p - centre) @ direction * (a + b / r.clip(radii[0]) ** d)

    coats = [
        ff.Material(units.ball(centre, r), units.k * k) for r, k in zip(radii, ks, strict=False)
    ]
    return _held(units, units.box([0] * d, [1] * d), ks[-1], u, coats[::-1])


def _chequers(rng, d, units, severity):
    """Kellogg's four squares."""
    k, centre = 10 ** rng.uniform(1, severity), rng.uniform(0.3, 0.7, 2)
    power = 4 / np.pi * np.arctan(k**-0.5)

    def u(p):
        w = (p - centre) @ [1, 1j]
        quadrant, angle = np.divmod(np.angle(w), np.pi / 2)
        angle = power * (angle - np.pi / 4)
        shape = np.where(quadrant % 2, -np.sqrt(k) * np.sin(angle), np.cos(angle))
        return abs(w) ** power * shape * np.where(quadrant % 4 < 2, 1, -1)

    squares = units.box([0, 0], centre), units.box(centre, [1, 1])
    materials = [ff.Material(square, units.k * k) for square in squares]
    return _held(units, units.box([0, 0], [1, 1]), 1, u, materials)


def _wedge(rng, d, units, severity):
    """A re-entrant corner, or in 3-D an edge, with one face held and one held or insulated."""
    opening = np.pi * (rng.uniform(1.1, 1.99) if d == 2 else 1.5)
    mixed, wave = rng.random() < 0.5, rng.uniform(1, 3)
    power = np.pi / opening / (1 + mixed)

    def u(p):
        w = p[:, :2] @ [1, 1j]
        angle = np.angle(w * np.exp(-0.5j * opening)) + opening / 2
        radial = abs(w) ** power if d == 2 else iv(power, wave * abs(w)) * np.cos(wave * p[:, 2])
        return radial * np.sin(power * angle)

    if d == 2:
        angles = np.linspace(0, opening, rng.integers(4, 10))
        rim = rng.uniform(0.5, 1, (len(angles), 1)) * np.column_stack(
            [np.cos(angles), np.sin(angles)]
        )
        names = ["first"] + ["rim"] * (len(rim) - 1) + ["last"]
        domain = ff.Polygon(units.at([(0, 0), *rim]), sides=names)
    else:
        domain = units.box(-rng.uniform(0.3, 1, 3), rng.uniform(0.3, 1, 3))
        domain -= units.box([0, -2, -2], [2, 0, 2], sides=["last"] + ["first"] * 5)
    walls = {"first": ff.Dirichlet(units.offset)} | ({"last": ff.Neumann(0)} if mixed else {})
    return _held(units, domain, 1, u, [], walls)


def _held(units, domain, k, u, materials, walls=()):
    """The problem with no source that is solved by u, which is given on all sides but `walls`."""
    exact = units.temperature(u)
    walls = dict(walls, rest=ff.Dirichlet(exact))
    return ff.Diffusion(domain, units.k * k, boundary=walls, materials=materials), exact
