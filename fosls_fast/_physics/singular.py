"""Local solutions that sines cannot resolve: at corners, and round holes and inclusions.

With Λ frozen, z = g·(x - centre) for a complex vector with gᵀΛg = 0 makes every analytic F(z) a
solution. Each mode carries its exact flux, so one weight serves u and σ and the infinite parts of
its residual cancel. The exponents are the corner's own, which takes a few modes where random
exponents take dozens.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._problems.geometry import Sector

HIGHEST = 4.2  # exponents above this are smooth enough for sines


@dataclass(frozen=True, eq=False)
class Powers:
    """Modes u = z^exponent · log^logs z: the real part, or if `part` the imaginary.

    The logarithm's cut is the negative real z axis; `g` is turned to keep it off the patch.
    """

    centres: Tensor  # [V, d]
    g: Tensor  # [V, 2, d]: its real and imaginary parts
    conductivity: Tensor  # [V, d, d]
    terms: Tensor  # [m, 5]: index of the centre, Re and Im of the exponent, logs, part

    def __len__(self) -> int:
        return len(self.terms)

    def jets(self, x: Tensor, derivatives: bool) -> Tensor:
        functions, mixing = self._functions(x, derivatives), self._mixing(derivatives)
        jets = functions[self._distinct[1]].mT @ mixing.flatten(2)
        return jets.permute(1, 2, 0).unflatten(1, mixing.shape[2:])

    def combine(self, x: Tensor, amplitudes: Tensor, derivatives: bool) -> Tensor:
        functions = self._functions(x, derivatives)
        each = self._mixing(derivatives)[..., None] * amplitudes[:, None, None, None]
        total = each.new_zeros(len(functions), *each.shape[1:])
        total.index_add_(0, self._distinct[1], each)
        return torch.tensordot(functions, total, ([0, 1], [0, 1]))

    @functools.cached_property
    def _distinct(self) -> tuple[Tensor, Tensor]:
        """The f functions F(z) of which the terms are parts, [f, 4], and that of each term."""
        return self.terms[:, :4].unique(dim=0, return_inverse=True)

    def _functions(self, x: Tensor, derivatives: bool) -> Tensor:
        """The real and imaginary parts of F, F′ and, for derivatives, F″: [f, 4 or 6, N]."""
        which, real, imaginary, logs = self._distinct[0].T[..., None]
        which, a = which[:, 0].long(), torch.complex(real, imaginary)
        across, up = (self.g @ (x.T - self.centres[..., None])).unbind(1)
        square = (across**2 + up**2).clamp(min=1e-28)
        log_r, angle = (square.log() / 2)[which], torch.atan2(up, across + 0.0)[which]
        # At the corner itself a mode is zero, however small its exponent, and adds no flux.
        size = (real * log_r - imaginary * angle).exp() * (square > 1e-28)[which]
        turn = real * angle + imaginary * log_r
        power = torch.complex(size * turn.cos(), size * turn.sin())
        inverse = torch.complex(across / square, -up / square)[which]
        factor = torch.complex(logs * log_r + (1 - logs), logs * angle)
        functions, rest = [power * factor], logs + 0j
        for n in range(1 + derivatives):  # F⁽ⁿ⁾ = z^(a - n)·factor, and rest = z·factor′
            power, factor, rest = power * inverse, (a - n) * factor + rest, (a - n) * rest
            functions.append(power * factor)
        return torch.stack([part for f in functions for part in (f.real, f.imag)], 1)

    def _mixing(self, derivatives: bool) -> Tensor:
        """What takes each term's `_functions` to its jet, [m, 4 or 6, S, 1 + d]."""
        return self._mixings if derivatives else self._mixings[:, :4, :1]

    @functools.cached_property
    def _mixings(self) -> Tensor:
        which, d = self.terms[:, 0].long(), self.centres.shape[1]
        g = torch.complex(self.g[:, 0], self.g[:, 1])[which]
        lg = (self.conductivity[which] * g[:, None]).sum(2)
        c = g.new_zeros(len(g), 3, 1 + d, 1 + d)
        c[:, 0, 0, 0], c[:, 1, 0, 1:], c[:, 1, 1:, 0] = 1, lg, g
        c[:, 2, 1:, 1:] = g[:, :, None] * lg[:, None]
        c *= torch.complex(1 - self.terms[:, 4], -self.terms[:, 4])[:, None, None, None]
        return torch.stack([c.real, -c.imag], 2).flatten(1, 2)


@dataclass(frozen=True, eq=False)
class Ridges:
    """Modes at edges in space: `powers` times s^j for j < order, with s = along·(x - centre)."""

    powers: Powers
    along: Tensor  # [V, 3]
    order: int

    def __len__(self) -> int:
        return len(self.powers) * self.order

    def jets(self, x: Tensor, derivatives: bool) -> Tensor:
        which, across = self.powers.terms[:, 0].long(), self.powers.jets(x, derivatives)[..., None]
        s = ((x[:, None] - self.powers.centres) * self.along).sum(2)[:, None, None, which, None]
        j = torch.arange(self.order, dtype=x.dtype)
        p, slope = s**j, j * s ** (j - 1).clamp(min=0)
        # σ = Λ∇u gains u·p'·Λe, which `pull` places among the outputs.
        pull = (self.powers.conductivity * self.along[:, None]).sum(2)[which].T
        gained = across[:, :, :1] * torch.cat([torch.zeros_like(pull[:1]), pull])[..., None]
        jets = across * p + gained * slope
        if derivatives:
            bend = j * (j - 1) * s ** (j - 2).clamp(min=0)
            e = self.along[which].T[:, None, :, None]
            jets[:, 1:] += e * (across[:, :1] * slope + gained[:, :1] * bend)
        return jets.flatten(3)

    def combine(self, x: Tensor, amplitudes: Tensor, derivatives: bool) -> Tensor:
        return self.jets(x, derivatives) @ amplitudes


@dataclass(frozen=True, eq=False)
class Poles:
    """Point sources u = 1/|x - centre| in the metric of Λ⁻¹, in space, with σ = Λ∇u."""

    centres: Tensor  # [m, 3]
    resistivity: Tensor  # Λ⁻¹, [3, 3]

    def __len__(self) -> int:
        return len(self.centres)

    def jets(self, x: Tensor, derivatives: bool) -> Tensor:
        y = x[:, :, None] - self.centres.T.contiguous()
        pull = self.resistivity @ y
        u = (y * pull).sum(1, keepdim=True).rsqrt()
        value = torch.cat([u, -y * u**3], 1)[:, None]
        if not derivatives:
            return value
        identity = torch.eye(3, dtype=x.dtype)[:, :, None]
        flux = (3 * pull[:, :, None] * (y * u**2)[:, None] - identity) * u[:, None] ** 3
        return torch.cat([value, torch.cat([(-pull * u**3)[:, :, None], flux], 2)], 1)

    def combine(self, x: Tensor, amplitudes: Tensor, derivatives: bool) -> Tensor:
        if derivatives:
            return self.jets(x, True) @ amplitudes
        # Measured from among the poles, which x stays clear of, the squares lose no digits.
        x, c = x - self.centres[0], self.centres - self.centres[0]
        own, theirs = ((y @ self.resistivity * y).sum(1) for y in (x, c))
        u = torch.addmm(own[:, None] + theirs, x @ self.resistivity, c.T, alpha=-2).rsqrt_()
        cube = u**3
        moments = torch.tensordot(cube, c[:, :, None] * amplitudes[:, None], 1)
        flux = moments - x[:, :, None] * (cube @ amplitudes)[:, None]
        return torch.cat([(u @ amplitudes)[:, None], flux], 1)[:, None]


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
        transfer = np.eye(2)
        for turn, k in zip(turns, np.array(strengths) / max(strengths), strict=True):
            c, s = np.cos(a * turn), np.sin(a * turn)
            transfer = np.moveaxis(np.array([[c, -s / k], [s * k, c]]), (0, 1), (-2, -1)) @ transfer
        if ends is None:
            return transfer[..., 0, 0] + transfer[..., 1, 1] - 2 * np.cosh(a * growth)
        return transfer[..., 0 if ends[1] else 1, 1 if ends[0] else 0]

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


def corner_terms(roots: np.ndarray, jump: bool) -> list[tuple[complex, int]]:
    """(exponent, logs) of the modes at a corner with these exponents.

    An integer exponent resonates with smooth data and gives a logarithm; a jump in Dirichlet
    data adds the angle itself.
    """
    terms = [(0j, 1)] if jump else []
    for a in sorted(map(complex, roots), key=lambda a: a.real):
        whole = abs(a - round(a.real)) < 1e-5 and a.real > 0.5
        term = (complex(round(a.real)), 1) if whole else (a, 0)
        if a.real < HIGHEST and all(abs(term[0] - other) > 1e-9 for other, _ in terms):
            terms.append(term)
    return terms
