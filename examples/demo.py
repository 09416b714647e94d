"""The two base problems, each solved in one call and measured against its exact solution."""

import time
from math import pi, sqrt
from pathlib import Path

import numpy as np
import torch

import fosls_fast as ff


def psi(x):
    return torch.sin(pi * x[:, 0]) * torch.sin(pi * x[:, 1])


def field(x):
    """Along the contours of ψ."""
    sin, cos = torch.sin(pi * x), torch.cos(pi * x)
    return torch.stack([sin[:, 0] * cos[:, 1], -cos[:, 0] * sin[:, 1]], 1)


def gaussian(x):
    return torch.exp(-(x[:, 0] ** 2) / 0.2) / sqrt(0.2 * pi)


def series(x, t):
    """The rod's exact temperature: a cosine series, with coefficients by Gauss quadrature."""
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(500))
    k = pi * torch.arange(200, dtype=torch.float64)
    a = (weights * gaussian(nodes[:, None])) @ torch.cos(k * nodes[:, None]) / (1 + (k == 0))
    return (torch.cos(k * x) * torch.exp(-(k**2) * t[:, None])) @ a


def demonstrate(name, title, problem, tol, exact, *points):
    start = time.perf_counter()
    solution = ff.solve(problem, tol=tol)
    seconds = time.perf_counter() - start
    u = exact(*points)
    error = (solution(*points) - u).square().mean().sqrt() / u.std()
    path = Path("out", f"{name}.png")
    path.parent.mkdir(exist_ok=True)
    ax = solution.plot()
    ax.set_title(title)
    ax.figure.savefig(path)
    print(f"{title}, to {tol:.0e} in {seconds:.1f} s")
    print(f"  error {error:.1e}, estimated as {solution.error_estimate:.1e}; plot in {path}")


print(f"Back end: {ff.backend_info()['backend']}")

# Sovinec's problem: heat runs along closed field lines 1e9 times as readily as across them.
plasma = ff.Diffusion(
    ff.Box([0, 0], [1, 1]),
    conductivity=ff.FieldAligned(field, parallel=1e9, perpendicular=1.0),
    source=lambda x: 2 * pi**2 * psi(x),
    boundary=ff.Dirichlet(0.0),
)
x = ff.sample(plasma.domain, 10_000)
demonstrate("plasma", "S2: closed field lines at anisotropy 1e9", plasma, 1e-10, psi, x)

rod = ff.Heat(ff.Interval(-1, 1), 1.0, boundary=ff.Neumann(0.0), initial=gaussian, duration=1.0)
xt = ff.sample(rod.domain, 10_000, duration=rod.duration)
demonstrate("rod", "H1: a Gaussian in an insulated rod", rod, 1e-6, series, xt[:, :1], xt[:, 1])
