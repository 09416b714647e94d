"""Problems made from exact solutions with sympy, and the error measure they are judged by."""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest
import sympy as sp
import torch

import fosls_fast as ff

x, y, z, t = sp.symbols("x y z t", real=True)


@dataclass
class Case:
    """A problem with its target and whatever is known of its solution."""

    problem: object
    tol: float
    exact: object = None  # u(x) or u(x, t)
    flux: object = None  # -Λ∇u
    values: list = field(default_factory=list)  # (query arguments, u, digits' worth of slack)
    outflows: dict = field(default_factory=dict)


def numeric(expression, dimension, transient=False):
    """A NumPy function of x [N, d] (and t) from an expression or a list of them."""
    vector = isinstance(expression, list | sp.MatrixBase)
    symbols = [x, y, z][:dimension] + [t] * transient
    parts = sp.lambdify(symbols, list(expression) if vector else [expression], cse=True)

    def function(points, *time):
        points = np.asarray(points)
        columns = parts(*points.T, *(np.asarray(s) for s in time))
        result = np.stack([np.broadcast_to(c, len(points)) for c in columns], 1).astype(float)
        return result if vector else result[:, 0]

    return function


def grad(u, dimension=2):
    return sp.Matrix([sp.diff(u, s) for s in (x, y, z)[:dimension]])


def div(sigma):
    return sum(sp.diff(part, s) for part, s in zip(sigma, (x, y, z), strict=False))


def inflow(sigma, side):
    """σ·n on a side of a box."""
    return sigma["xyz".index(side[0])] * (1 if side.endswith("max") else -1)


def steady(domain, conductivity, u, sigma, tol, neumann=(), **more):
    """The `Diffusion` solved by u with σ = Λ∇u; Dirichlet data except on the sides `neumann`."""
    d = domain.dimension
    boundary = {side: ff.Neumann(numeric(inflow(sigma, side), d)) for side in neumann}
    boundary["rest"] = ff.Dirichlet(numeric(u, d))
    problem = ff.Diffusion(domain, conductivity, numeric(-div(sigma), d), boundary=boundary, **more)
    return Case(problem, tol, numeric(u, d), numeric(-sigma, d))


def aligned_flux(b, k, u0, u1):
    """σ for u = u0 + u1/k with u0 constant along b. Built from u1, rounding is not times k."""
    return grad(u0 + u1 / k) + (1 - 1 / k) * b * b.dot(grad(u1)) / b.dot(b)


def contours(psi):
    """The field along the contours of ψ."""
    return sp.Matrix([-sp.diff(psi, y), sp.diff(psi, x)])


def earliest(problem):
    """The first time at which `tol` holds. Media that are not plain numbers do not bring it on."""
    lo, hi = problem.domain.bounds
    pairs = [
        (problem.media[i].capacity, problem.media[i].conductivity) for i in problem.layout.present
    ]
    slowness = [c / k for c, k in pairs if isinstance(c, float) and isinstance(k, float)]
    return 1e-3 * min([problem.duration, *(s * (min(hi - lo) / np.pi) ** 2 for s in slowness)])


def samples(problem, n=20_000, seed=99):
    """The sets of query arguments over which errors are measured."""
    lo, hi = problem.domain.bounds
    rng = np.random.default_rng(seed)
    points = rng.uniform(lo, hi, (n, len(lo)))
    points = points[problem.domain.contains(points)]
    if problem.duration is None:
        return [(points,)]
    end, s = problem.duration, rng.random(len(points))
    return [(points, end * s), (points, end * (earliest(problem) / end) ** s)]


def remembered(exact):
    """An exact solution that keeps its values: a series is slow, and `error` repeats its points."""
    known = {}

    def function(*at):
        key = at[-1].tobytes()
        return known[key] if key in known else known.setdefault(key, exact(*at))

    return function


def error(solution, case):
    """RMS error over the RMS of the exact solution about its mean; the worse of the time scales."""
    pairs = [(solution(*at), torch.as_tensor(case.exact(*at))) for at in samples(case.problem)]
    return max(((u - exact).square().mean().sqrt() / exact.std()).item() for u, exact in pairs)


def flux_error(solution, case):
    at = samples(case.problem)[0]
    exact = torch.as_tensor(case.flux(*at))
    return ((solution.flux(*at) - exact).norm() / exact.norm()).item()


def check(case, solution):
    """Every known fact about a case holds to its target."""
    tol = case.tol
    assert solution.error_estimate <= tol
    if case.exact is not None:
        assert error(solution, case) <= tol
    for where, value, digits in case.values:
        assert solution(*where).item() == pytest.approx(value, abs=digits + 5 * tol * abs(value))
    for side, value in case.outflows.items():
        slack = 0.01 if tol >= 1e-3 else math.sqrt(tol)
        assert solution.outflow(side).item() == pytest.approx(value, rel=slack, abs=1e-9)
