"""The exponents a of the solutions r^a Θ(θ) at a corner of the plane, or across an edge in space.

With Λ frozen, z = g·(x - corner) for a complex vector with gᵀΛg = 0 makes every analytic function
of z a solution within one wedge. A transfer matrix joins the wedges (Kellogg, Appl. Anal. 4, 1974).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._problems.geometry import Sector

HIGHEST = 4.2  # exponents above this are smooth enough for polynomials


class Wedge(NamedTuple):
    """A sector at a corner with its frozen conductivity [2, 2]."""

    sector: Sector
    conductivity: np.ndarray


def isotropic_axes(conductivity: np.ndarray) -> np.ndarray:
    """A complex g, of about unit length, such that z = g·x turns div Λ∇ into the Laplacian."""
    values, vectors = np.linalg.eigh(conductivity)
    root = vectors * np.sqrt(values[0] / values) @ vectors.T
    return root[0] + 1j * root[1]


def exponents(wedges: Sequence[Wedge], ends: tuple[bool, bool] | None) -> np.ndarray:
    """The a, up to HIGHEST, for which r^a Θ(θ) solves the problem in adjacent wedges.

    `ends` says whether the first and last ray are Dirichlet rather than flux sides; None means
    the wedges go all the way round. Across a wedge, u and its stream function turn through a
    times the wedge's angle in z and grow by the ratio of its rays' lengths to the power a.
    """
    turns, growth, strengths = [], 0.0, []
    for sector, conductivity in wedges:
        g = isotropic_axes(conductivity)
        start, middle, stop = (
            g @ [np.cos(angle), np.sin(angle)]
            for angle in np.linspace(sector.start, sector.stop, 3)
        )
        turns.append(np.angle(middle / start) % (2 * np.pi) + np.angle(stop / middle) % (2 * np.pi))
        growth += np.log(abs(stop / start))
        strengths.append(np.sqrt(np.linalg.det(conductivity)))
    if ends is not None and len(wedges) == 1:
        roots = (np.arange(1, 12) - (ends[0] != ends[1]) / 2) * np.pi / turns[0]
        return roots[roots < HIGHEST]

    def mismatch(a: np.ndarray) -> np.ndarray:
        u, stream = np.eye(2)[..., None] if ends is None else np.eye(2)[:, [int(ends[0])], None]
        for turn, k in zip(turns, np.array(strengths) / max(strengths), strict=True):
            c, s = np.cos(a.ravel() * turn), np.sin(a.ravel() * turn)
            u, stream = c * u - s / k * stream, s * k * u + c * stream
        if ends is None:
            return (u[0] + stream[1]).reshape(a.shape) - 2 * np.cosh(a * growth)
        return (u if ends[1] else stream).reshape(a.shape)

    a = np.concatenate([np.geomspace(1e-6, 0.02, 40), np.arange(0.0213, HIGHEST, 0.004)])
    f = mismatch(a)
    i = np.flatnonzero(f[:-1] * f[1:] < 0)
    guesses = [a[i] + (a[i + 1] - a[i]) * f[i] / (f[i] - f[i + 1])]
    # A dip that stays clear of zero marks two close roots, or a complex pair, which unlike
    # tensors on the two sides of a bend often have. Start from the roots of its parabola.
    i = 1 + np.flatnonzero((f[:-2] / f[1:-1] > 1) & (f[2:] / f[1:-1] >= 1) & (a[1:-1] > 0.03))
    slope, bend = (f[i + 1] - f[i - 1]) / 2, f[i + 1] - 2 * f[i] + f[i - 1]
    width = np.sqrt(slope**2 - 2 * bend * f[i] + 0j)
    guesses += [a[i] + 0.004 * (sign * width - slope) / bend for sign in (1, -1)]
    roots = np.concatenate(guesses)
    with np.errstate(all="ignore"):
        for _ in range(20):
            below, here, above = mismatch(np.outer([1 - 1e-7, 1, 1 + 1e-7], roots))
            step = np.nan_to_num(2e-7 * roots * here / (above - below))
            roots = roots - step
            if (abs(step) < 1e-9).all():
                break
    return roots[(abs(step) < 1e-5) & (roots.real > 0) & (abs(roots.imag) < 1)]
