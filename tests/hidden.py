"""Seeded problems whose data hide a small feature, each with a truth that needs no solver.

The feature is a patch, a pulse, both at once, or a spike in an array. It sits on a source, a wall's
flux, temperature or ambient, a Robin coefficient, or the initial state, in random units and with
any offset. The body is a box whose other walls are insulated, so u's mean over each cross-section
obeys the equation on a line, which has a closed form.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import erf

import fosls_fast as ff

# The least sizes that docs/problems.md promises: of a region or wall, of the duration, and of both.
SPACE, TIME, BOTH = 1 / 2000, 1 / 4000, 1 / 20_000
FEATURES = ("patch", "pulse", "both", "array")


@dataclass
class Hidden:
    """`measure(solution)` should be `truth`, of which the feature gives `signal`."""

    name: str
    problem: object
    measure: object
    truth: float
    signal: float


def bump(rng, share, count):
    """A function of [N, count] in the unit cube that fills this share of it, and its integral.

    Its sides are unlike. Also returns its centre.
    """
    widths = share ** rng.dirichlet(np.full(count, 4.0)) if count else np.ones(0)
    centre = rng.uniform(widths / 2, 1 - widths / 2)
    if rng.random() < 0.6:
        return lambda s: (abs(s - centre) < widths / 2).all(1), widths.prod(), centre
    reach = widths / 2
    total = (np.pi**0.5 / 2 * reach * (erf((1 - centre) / reach) + erf(centre / reach))).prod()
    return lambda s: np.exp(-(((s - centre) / reach) ** 2).sum(1)), total, centre


def hidden(seed):
    rng = np.random.default_rng([11, seed])
    d, feature = 1 + seed % 3, FEATURES[seed // 3 % 4]
    timed = feature in ("pulse", "both") or rng.random() < 0.25 * (d < 3)
    kinds = ["source", "Neumann"] + (["initial"] * (feature == "patch") if timed else [])
    kinds += ["Dirichlet", "ambient"] * (not timed or (d == 1 and feature != "array"))
    kind = rng.choice(
        [k for k in kinds if d > 1 or feature in ("pulse", "both") or k in ("source", "initial")]
    )
    length, kelvin, k, c = 10 ** rng.uniform(-3, 3, 4)
    origin, offset = length * rng.uniform(-2, 2, d), kelvin * rng.choice([0, 293.15])
    duration = c * length**2 / k * 10 ** rng.uniform(-1, 1)
    domain, last = ff.Box(origin, origin + length), "xyz"[d - 1]
    m = d if kind in ("source", "initial") else d - 1

    # The feature, as a function of the unit cube and unit time, with a unit integral.
    least = {"patch": SPACE, "pulse": 1, "both": 0.01, "array": 1}[feature]
    share = least ** rng.uniform(0.4, 1) if m else 1.0
    shape, total, _ = bump(rng, share, m) if share < 1 else (lambda s: np.ones(len(s)), 1.0, 0)
    brief = max(TIME, BOTH / share) ** rng.uniform(0.4, 1)
    pulse, dose, _ = (
        bump(rng, brief, 1) if feature in ("pulse", "both") else (lambda s: 1.0, 1.0, 0)
    )
    base = rng.choice([0.0, 1.0, 30.0])
    unit = {"source": k * kelvin / length**2, "Neumann": k * kelvin / length}.get(kind, kelvin)
    level = offset * (unit == kelvin)

    def datum(x, t=None):
        s = (np.asarray(x) - origin)[:, :m] / length
        now = 1.0 if t is None else pulse(np.asarray(t)[:, None] / duration)
        return level + unit * (base + shape(s) / total * now / dose)

    if feature == "array":  # one entry of a map, with an integral of 1 by any of the interpolants
        n = (4000, 300, 40)[m - 1]
        values, axes = (
            np.full([n] * m + [2] * (d - m), base),
            np.linspace(origin, origin + length, n).T,
        )
        values[tuple(rng.integers(2, n - 2, m))] += (n - 1) ** m
        axes = [*axes[:m], *axes[m:, [0, -1]]]
        datum = ff.Gridded(axes, level + unit * values, rng.choice(["nearest", "linear"]))

    low, high, sides = f"{last}min", f"{last}max", {"rest": ff.Neumann(0)}
    data = {"source": datum} if kind == "source" else {}
    walls = {
        "Neumann": ff.Neumann,
        "Dirichlet": ff.Dirichlet,
        "ambient": lambda g: ff.Robin(k / length, g),
    }
    sides |= {high: walls[kind](datum)} if kind in walls else {}
    area, name = length ** (d - 1), f"{d}-D {feature} in {kind}" + " in time" * timed
    if not timed:  # all the heat leaves through one cold wall
        problem = ff.Diffusion(domain, k, boundary=sides | {low: ff.Dirichlet(offset)}, **data)
        signal = k * kelvin / length * area / (2 if kind == "ambient" else 1)
        return Hidden(name, problem, lambda s: s.outflow(low).item(), signal * (1 + base), signal)
    initial = datum if kind == "initial" else offset
    problem = ff.Heat(domain, k, c, boundary=sides, initial=initial, duration=duration, **data)
    fourier, x = k * duration / c / length**2, ff.sample(domain, 1 << 15)
    if kind in ("Dirichlet", "ambient"):  # the slowest mode of a rod, under the same forcing
        root, t = (
            np.pi / 2 if kind == "Dirichlet" else 0.8603335890193797,
            np.linspace(0, 1, 2_000_001),
        )
        fading = np.exp(-(root**2) * fourier * (1 - t)) * root * np.sin(root) * fourier * kelvin
        signal, rest = np.trapezoid(fading * pulse(t[:, None]) / dose, t), np.trapezoid(fading, t)
        mode = torch.cos(root * (x[:, 0] - origin[0]) / length)
        truth, size = signal + base * rest, max(signal, kelvin * 0.3)
        return Hidden(
            name, problem, lambda s: ((s(x, duration) - offset) @ mode / len(x)).item(), truth, size
        )
    signal = kelvin * (1 if kind == "initial" else fourier)  # an insulated body keeps its heat
    return Hidden(name, problem, lambda s: mean(s, duration) - offset, signal * (1 + base), signal)


def mean(solution, t):
    """u's mean over a box, by a Gauss rule on each of the pieces that it is smooth on."""
    rules = [solution.layout.quadrature(*piece, 8) for piece in solution.field.pieces(t)]
    x, w = map(np.concatenate, zip(*rules, strict=True))
    return solution(x, t).numpy() @ w / w.sum()


def outcome(seed, tol=1e-3, seconds=60):
    """The case's name, and its error as a share of its feature's effect; None if it was refused."""
    case = hidden(seed)
    try:
        found = case.measure(ff.solve(case.problem, tol, max_seconds=seconds))
    except ff.NotConverged:
        return case.name, None
    return case.name, abs(found - case.truth) / case.signal
