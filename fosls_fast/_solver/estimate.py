"""The error of a solution, from its gap e to a coarse one of lower degrees on the same mesh.

Where the error arises is told by duality. If z solves the problem with e as its source, and ζ is
the gap between z on the two spaces, then ‖e‖² = a(e, ζ). So a cell's share is at most the product
of its energies of e and of ζ (Becker and Rannacher, Acta Numerica 10, 2001). That finds a corner
which spoils u far away, and leaves alone one that does not.

How much of the gap remains in the finer solution is told by the decay of its coefficients.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._problems.geometry.records import Array
from .._spaces.basis import Basis
from .approximation import Approximation, norms
from .indicators import energies, exposure, jump_errors, laggards, quadrature_error, straddling
from .regularity import Regularity, regularity
from .settings import SETTINGS


class Estimate(NamedTuple):
    """Errors of u and of the flux, as roots of weighted sums over time of mean squares in space."""

    gaps: Array  # [m]: the RMS of e at each time
    factor: float  # the share of a gap that counts as error
    noise: float  # the error that the gap does not show: of quadrature, and of the tiniest features
    shares: Array  # [C], which sum to 1
    exposure: Array  # [C]; see the function
    explained: float  # the share of the gap that the cells account for; the rest is the steps'
    spread: float  # the share of the gap that the coarse space could hold
    flux: float
    flux_error: float
    flux_shares: Array
    regularity: Regularity
    differences: Array  # [k, N] of the fine basis, whose amplitudes [m, k] give e
    amplitudes: Array


def estimate(
    fine: Approximation,
    coarse: Approximation,
    times: Array | None,
    weights: Array,
    flux_weights: Array,
    flux_cells: Array,
    probes: Sequence[float | None],
    rates: Array,
) -> Estimate:
    """Compare two solutions at m times with these weights.

    The flux has its own weights in time and by cell. Varying data are checked at the `probes`.
    At a singular site the error of a cell goes as (size/p²)^`rates`.
    """
    form, basis, lower = fine.form, fine.form.basis, coarse.form.basis
    a, b = fine.at(times), coarse.at(times)
    differences = np.vstack([fine.functions, -basis.embed(lower, coarse.functions)])
    amplitudes, volumes = np.hstack([a, b]), basis.shares
    seen = basis.visible(differences)
    gaps = norms(form, amplitudes, seen)

    mix = _sketch(weights)
    e = mix @ amplitudes @ seen
    unit = abs(e).max() or 1.0
    e /= unit
    z = fine.factors.solve(e * volumes, SETTINGS.dual)
    loads, guess = basis.restrict(lower, e * volumes), basis.truncate(lower, z)
    zeta = z - basis.embed(lower, coarse.factors.solve(loads, SETTINGS.dual**0.5, 0.0, guess))
    dropped = ~basis.space.leading(coarse.form.degrees)
    local = np.sqrt(energies(fine, e, dropped) * energies(fine, zeta, dropped))
    square = (e**2 @ volumes).sum()
    shares = local + np.bincount(basis.cell_of, (e**2).sum(0) * volumes)
    shares = shares / shares.sum() if shares.any() else np.full(len(shares), 1 / len(shares))

    found = regularity(basis, basis.visible(mix @ a @ fine.functions))
    drops = form.degrees - coarse.form.degrees
    left = found.decay.clip(max=0.99) ** drops
    least = np.array(SETTINGS.least_factor)[drops - 1]
    explained = local.sum() / square if square else 1.0
    if fine.conduction.parallel is not None:
        # A space that locks has smooth solutions all the same. A gap that the cells do not explain
        # comes from the sweeps, which may lead both solutions astray alike.
        least = least.clip(SETTINGS.locked_factor / np.clip(explained, 0.15, 1))
    # The gaps still to come add up where they have spread, and as squares where they stay local.
    spread = (e**2 @ (volumes * ~dropped)).sum() / (square or 1.0)
    factors = SETTINGS.safety * left / (1 - left ** (2 - spread)) ** (1 / (2 - spread))
    if not basis.isotropic:  # across the axes, even a little locking hides some of the error
        law = fine.conduction.capped.tensors.part(basis.last_points)
        locking = (found.decay > SETTINGS.unknown_decay) & law.skew
        anisotropy = (law.values.max(0) / law.values.min(0)).clip(max=SETTINGS.cap)
        factors *= anisotropy ** (SETTINGS.locking * locking)
    powered = (coarse.form.degrees / form.degrees) ** (2 * rates) * (found.decay > SETTINGS.idle)
    if lower is not basis:  # across a kink the error falls only as 1/p
        powered = np.where(straddling(fine, coarse), coarse.form.degrees / form.degrees, powered)
    factors = factors.clip(np.maximum(least, powered / (1 - powered)), SETTINGS.most_factor)
    factors /= rates.clip(max=1) ** SETTINGS.severity

    factor, shares = float(shares @ factors), shares * factors
    noise, noisy = quadrature_error(fine, coarse, probes)
    unseen = np.zeros(len(shares))
    if times is None and square:
        unseen = jump_errors(fine, z) / math.sqrt(square)
    # Each kind of error has its part of the shares.
    sizes = np.array([factor * unit * math.sqrt(square), noise, unseen.sum()])
    sizes = (sizes / sizes.max()) ** 2 if sizes.any() else np.eye(3)[0]
    shares, noisy = sizes[0] * shares / shares.sum(), sizes[1] * noisy
    small = sizes[2] * unseen / (unseen.sum() or 1.0)
    found.decay[small > shares] = found.decay[small > shares].clip(SETTINGS.smooth)
    found.roughen(noisy > shares + small)  # only smaller cells sum rough data better
    shares, noise = shares + noisy + small, math.hypot(noise, unseen.sum())
    thin, thick = laggards(basis)
    order = np.argsort(shares[thick])  # so that the worst neighbour is the last to be copied
    thin, thick = (part[order][(shares[thick] > shares[thin])[order]] for part in (thin, thick))
    shares[thin] = shares[thick] / 2
    found.follow(thin, thick, basis.space.mesh.extents)

    flux_mix = _sketch(flux_weights)
    sigma = _flux(fine, basis, flux_mix @ a)
    scale = abs(sigma).max() or 1.0
    w = basis.inside.w * flux_cells[basis.inside.cells] / basis.volumes.sum()
    gap = (sigma - _flux(coarse, basis, flux_mix @ b)) / scale
    flux_shares = (
        np.bincount(basis.inside.cells, w * (gap**2).sum((0, 1))) * factors.clip(max=1.0) ** 2
    )
    return Estimate(
        gaps,
        factor,
        noise,
        shares / shares.sum(),
        exposure(basis, shares),
        explained,
        spread,
        form.unit * scale * math.sqrt(w @ ((sigma / scale) ** 2).sum((0, 1))),
        form.unit * scale * math.sqrt(flux_shares.sum()),
        flux_shares / (flux_shares.sum() or 1.0),
        found,
        seen,
        amplitudes,
    )


def _sketch(weights: Array) -> Array:
    """A few mixes [s, m] of m snapshots whose squares sum, on average, to the weighted ones."""
    if len(weights) <= SETTINGS.sketch:
        return np.diag(np.sqrt(weights))
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (SETTINGS.sketch, len(weights)))
    return signs * np.sqrt(weights / SETTINGS.sketch)


def _flux(solution: Approximation, basis: Basis, weights: Array) -> Array:
    """σ [s, d, P] of some mixes of a solution, at the points inside a basis that holds it."""
    own, d = solution.form.basis, basis.space.dimension

    def jets(functions: Array) -> Array:
        mixed = np.tensordot(weights, functions, 1).reshape(-1, own.space.size)
        return basis.inside.jets(mixed if own is basis else basis.embed(own, mixed))

    sigma = np.zeros((len(weights), d, len(basis.inside.w)))
    if solution.tensors.any():
        slopes = jets(solution.functions)[:, 1:]
        for i, j in np.argwhere(solution.tensors.any(0)):
            sigma[:, i] += solution.tensors[basis.inside.cells, i, j] * slopes[:, j]
    if solution.corrections is not None:
        sigma += jets(solution.corrections)[:, 0].reshape(sigma.shape)
    return sigma
