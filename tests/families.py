"""Problems with parameters whose solutions are known without the solver."""

import numpy as np
from scipy.optimize import brentq

import fosls_fast as ff

SQUARE, ROD = ff.Box([0, 0], [1, 1]), ff.Interval(0, 1)


def _ripple(x, k, angle):
    """Coordinates along and across the field, the first shrunk so that Λ becomes the identity."""
    c, s = np.cos(angle), np.sin(angle)
    return (c * x[:, 0] + s * x[:, 1]) / np.sqrt(k), c * x[:, 1] - s * x[:, 0]


def wave(x, k, angle):
    """A smooth solution of `channel`, whose shape changes with both parameters."""
    along, across = _ripple(np.asarray(x), k, angle)
    return np.sin(3 * across) * np.exp(-3 * along) + np.cos(2 * across) / 4


def channel(k, angle):
    """Anisotropy k along a straight field, with the wall values and source of `wave`."""
    return ff.Diffusion(
        SQUARE,
        ff.FieldAligned([np.cos(angle), np.sin(angle)], k),
        source=lambda x: np.cos(2 * _ripple(np.asarray(x), k, angle)[1]),
        boundary=ff.Dirichlet(lambda x: wave(x, k, angle)),
    )


K, ANGLE = 10.0, 0.5
MODES = (1, 1, 1.0), (2, 1, 0.5)  # half-waves along x and y, and amplitude


def bump(x):
    """The solution of `plasma` at K and ANGLE."""
    x, y = np.pi * np.asarray(x).T
    return sum(a * np.sin(m * x) * np.sin(n * y) for m, n, a in MODES)


def heating(x):
    """-div(Λ ∇bump) at K and ANGLE."""
    (x, y), c, s = np.pi * np.asarray(x).T, np.cos(ANGLE), np.sin(ANGLE)
    total = 0
    for m, n, a in MODES:
        straight = m**2 + n**2 + (K - 1) * ((m * c) ** 2 + (n * s) ** 2)
        total += a * straight * np.sin(m * x) * np.sin(n * y)
        total -= a * 2 * (K - 1) * m * n * c * s * np.cos(m * x) * np.cos(n * y)
    return np.pi**2 * total


def plasma(k, angle):
    """A fixed source between cold walls, so that the parameters act through Λ alone."""
    field = ff.FieldAligned([np.cos(angle), np.sin(angle)], k)
    return ff.Diffusion(SQUARE, field, heating, boundary=ff.Dirichlet(0.0))


def slab(h, k=1.0, c=1.0):
    """A slab at 1, insulated on the left, that cools through its right face."""
    boundary = {"xmin": ff.Neumann(0.0), "xmax": ff.Robin(h, 0.0)}
    return ff.Heat(ROD, k, c, boundary=boundary, initial=1.0, duration=1.0)


def cooling(x, t, h):
    """The solution of `slab(h)` by its series, for t above 1e-5."""
    w = np.array(
        [
            brentq(
                lambda w: w * np.sin(w) - h * np.cos(w), n * np.pi, (n + 0.5) * np.pi, xtol=1e-14
            )
            for n in range(500)
        ]
    )
    amplitudes = 4 * np.sin(w) / (2 * w + np.sin(2 * w))
    return np.cos(np.outer(x, w)) * np.exp(-np.outer(t, w**2)) @ amplitudes


def mound(x, t, k):
    """Barenblatt's spreading mound of groundwater, the solution of `aquifer(k)`."""
    t = 1 + np.asarray(t)
    return 2 * t ** (-1 / 3) - np.asarray(x)[:, 0] ** 2 / (6 * k * t)


def aquifer(k, wall=None):
    """A conductivity of k·u, with the data of the mound for the k of `wall`."""
    held = ff.Dirichlet(lambda x, t: mound(x, t, wall or k))
    return ff.Heat(
        ROD,
        ff.Nonlinear(lambda x, t, u: k * u),
        boundary={"xmin": ff.Neumann(0.0), "xmax": held},
        initial=lambda x: mound(x, 0.0, wall or k),
        duration=1.0,
    )


def bar(h):
    """`slab` across both axes, so that u is the product of two of its solutions."""
    boundary = {"xmin": ff.Neumann(0.0), "ymin": ff.Neumann(0.0), "rest": ff.Robin(h, 0.0)}
    return ff.Heat(SQUARE, 1.0, boundary=boundary, initial=1.0, duration=1.0)


def swell(x, k):
    """The solution of `block(k)`."""
    x, y, z = np.asarray(x).T
    return np.exp(x / k**0.5) * np.cos(y) + z


def block(k, wall=None):
    """A cube that conducts k times as well along x, held as `swell` for the k of `wall`."""
    held = ff.Dirichlet(lambda x: swell(x, wall or k))
    return ff.Diffusion(ff.Box([0] * 3, [1] * 3), np.diag([k, 1, 1]), boundary=held)


def sensors(n=50, dimension=2, seed=0):
    return np.random.default_rng(seed).uniform(0.05, 0.95, (n, dimension))
