"""The error of a solution, from its gap e to a coarse one of lower degrees on the same mesh.

Where the error arises is told by duality. If z solves the problem with e as its source, and ζ is
the gap between z on the two spaces, then ‖e‖² = a(e, ζ). So a cell's share is at most the product
of its energies of e and of ζ (Becker and Rannacher, Acta Numerica 10, 2001). That finds a corner
which spoils u far away, and leaves alone one that does not.

How much of the gap remains in the finer solution is told by the decay of its coefficients.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._problems.geometry.records import Array, Indices, Mask
from .._problems.geometry.rules import exponents, groups
from .._spaces.basis import Basis
from .._spaces.space import SLOTS
from .approximation import Approximation, norms
from .settings import SETTINGS


class Regularity(NamedTuple):
    """What the coefficients of each cell say (Houston and Süli, CMAME 194, 2005)."""

    decay: Array  # [C]: their ratio from one degree to the next
    decays: Array  # [C, d]: the same along each of the cell's axes
    roughness: Array  # [C, d]: the share of the error that arises along each
    lean: Array  # [C, d]: near 1 or -1 if the trouble is at the upper or lower end of that axis

    def roughen(self, cells: Mask) -> None:
        """Note that these cells hold something that their coefficients do not show."""
        self.decay[cells], self.decays[cells] = 1.0, np.inf
        self.roughness[cells], self.lean[cells] = 1 / self.lean.shape[1], 0.0


class Estimate(NamedTuple):
    """Errors of u and of the flux, as roots of weighted sums over time of mean squares in space."""

    gaps: Array  # [m]: the RMS of e at each time
    factor: float  # the share of a gap that counts as error
    noise: float  # the error that the gap does not show: of quadrature, and of the tiniest features
    shares: Array  # [C], which sum to 1
    exposure: Array  # [C]: the shares that would suffer if a cell lost degrees, over its own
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
) -> Estimate:
    """Compare two solutions at m times with these weights.

    The flux has its own weights in time and by cell. Varying data are checked at the `probes`.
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
    local = np.sqrt(_energies(fine, e, dropped) * _energies(fine, zeta, dropped))
    square = (e**2 @ volumes).sum()
    shares = local + np.bincount(basis.cell_of, (e**2).sum(0) * volumes)
    shares = shares / shares.sum() if shares.any() else np.full(len(shares), 1 / len(shares))

    found = regularity(basis, basis.visible(mix @ a @ fine.functions))
    drops = form.degrees - coarse.form.degrees
    left = found.decay.clip(max=0.99) ** drops
    least = np.array(SETTINGS.least_factor)[drops - 1]
    if fine.conduction.parallel is not None:  # a space that locks has smooth solutions all the same
        least = least.clip(SETTINGS.locked_factor)
    # The gaps still to come add up where they have spread, and as squares where they stay local.
    spread = (e**2 @ (volumes * ~dropped)).sum() / (square or 1.0)
    factors = SETTINGS.safety * left / (1 - left ** (2 - spread)) ** (1 / (2 - spread))
    factors = factors.clip(least, SETTINGS.most_factor)

    factor, shares = float(shares @ factors), shares * factors
    noise, noisy = _quadrature_error(fine, coarse, probes)
    unseen = np.zeros(len(shares))
    if times is None and square:
        unseen = SETTINGS.unseen * _jump_errors(fine, z) / math.sqrt(square)
    # Each kind of error has its part of the shares.
    sizes = np.array([factor * unit * math.sqrt(square), noise, unseen.sum()])
    sizes = (sizes / sizes.max()) ** 2 if sizes.any() else np.eye(3)[0]
    shares, noisy = sizes[0] * shares / shares.sum(), sizes[1] * noisy
    small = sizes[2] * unseen / (unseen.sum() or 1.0)
    found.decay[small > shares] = found.decay[small > shares].clip(SETTINGS.smooth)
    found.roughen(noisy > shares + small)  # only smaller cells sum rough data better
    shares, noise = shares + noisy + small, math.hypot(noise, unseen.sum())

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
        _exposure(basis, shares),
        local.sum() / square if square else 1.0,
        spread,
        form.unit * scale * math.sqrt(w @ ((sigma / scale) ** 2).sum((0, 1))),
        form.unit * scale * math.sqrt(flux_shares.sum()),
        flux_shares / (flux_shares.sum() or 1.0),
        found,
        seen,
        amplitudes,
    )


def _quadrature_error(
    fine: Approximation, coarse: Approximation, probes: Sequence[float | None]
) -> tuple[float, Array]:
    """The error in u from summing rough data, and each cell's share of that.

    The two spaces' Gauss points find different heats in a cell. Those differences have random
    signs, so their sum may be small by luck; their sizes are used instead.
    """
    form, worst = fine.form, (0.0, np.zeros(len(fine.form.basis.volumes)))
    constants = form.basis.space.starts
    for t in probes:
        u = fine.at(None if t is None else np.array([t])) @ fine.functions
        loads, heat = np.zeros((2, u.shape[1])), form.heat(t, u[0, constants])
        loads[0, constants] = missed = abs(heat - coarse.form.heat(t, u[0, constants]))
        if missed.sum() > 1e-13 * abs(heat).sum():
            loads[1, constants] = heat
            spoilt, whole = fine.factors.solve(loads, 0.3)
            parts = (
                missed / missed.max() * (abs(spoilt[constants]) / (abs(spoilt).max() or 1.0) + 1e-9)
            ) ** 2
            scatter = min(SETTINGS.luck * math.sqrt(parts.sum()) / np.sqrt(parts).sum(), 1.0)
            # A pulse does not last until its whole response is felt.
            brief = (
                1.0
                if t is None
                else min(
                    form.norm(fine.at(np.array([t, fine.end])) @ fine.functions)
                    / (form.norm(whole) or 1.0),
                    1.0,
                )
            )
            worst = max(
                worst,
                (SETTINGS.missed_heat * form.norm(spoilt) * scatter * brief, parts / parts.sum()),
                key=lambda pair: pair[0],
            )
    return worst


def _jump_errors(solution: Approximation, z: Array) -> Array:
    """What the jumps of u cost each cell in the functional whose dual solution is z.

    A cell that is far longer than a face of it has the same jump there at any degree, so no gap
    shows it. Closing a jump takes an energy of about λ ∮ [u]² over the size of the smaller cell.
    """
    basis, tensors = solution.form.basis, solution.conduction.capped.tensors
    near, far, count = basis.near, basis.far, len(basis.volumes)
    if basis.space.dimension == 1 or not len(far.w):
        return np.zeros(count)
    both, least = np.vstack([solution.functions, z]), np.empty(count)
    least[basis.inside.owners] = tensors.values[:, basis.inside.firsts[:-1]].min(0)
    jumps = near.values(both)[:, : len(far.w)] - far.values(both)
    scales = abs(jumps).max(1, keepdims=True).clip(1e-300)
    norms = scales * np.sqrt(np.add.reduceat((jumps / scales) ** 2 * far.w, far.firsts[:-1], 1))
    a, b, sizes = near.owners[: len(far.owners)], far.owners, basis.space.mesh.extents
    along = 1 - abs(basis.normals[:, far.firsts[:-1]].T)
    widths = np.minimum(sizes[a], sizes[b]).min(1, where=along > 0.2, initial=np.inf)
    widths = np.maximum(widths, (np.minimum(sizes[a], sizes[b]) * (1 - along)).sum(1))
    longer = np.where((sizes[a] * along).max(1) > (sizes[b] * along).max(1), a, b)
    errors = np.minimum(least[a], least[b]) * norms.prod(0) / (2 * widths)
    return np.bincount(longer, errors, count).astype(float)


def _exposure(basis: Basis, shares: Array) -> Array:
    """A thin cell has next to no error of its own, but holds its neighbours to its degree."""
    a, b, extents = (
        basis.near.owners[: len(basis.far.owners)],
        basis.far.owners,
        basis.space.mesh.extents,
    )
    normals, worst = abs(basis.normals[:, basis.far.firsts[:-1]].T), shares.clip(1e-300)
    areas = np.add.reduceat(basis.far.w, basis.far.firsts[:-1]) if len(b) else np.empty(0)
    for cell, other in (a, b), (b, a):
        covered = (areas * 2 * (extents[other] * normals).sum(1) / basis.volumes[other]).clip(max=1)
        np.maximum.at(worst, cell, shares[other] * covered**3 / 2)
    return worst / shares.clip(1e-300)


def _sketch(weights: Array) -> Array:
    """A few mixes [s, m] of m snapshots whose squares sum, on average, to the weighted ones."""
    if len(weights) <= SETTINGS.sketch:
        return np.diag(np.sqrt(weights))
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (SETTINGS.sketch, len(weights)))
    return signs * np.sqrt(weights / SETTINGS.sketch)


def _energies(solution: Approximation, functions: Array, dropped: Mask) -> Array:
    """Each cell's part of the functions' energy.

    A jump is shared as the cells' `dropped` coefficients are, since it may be the fault of a thin
    or well-conducting cell that has next to no energy of its own.
    """
    form, stiffness = solution.form, solution.conduction.capped
    basis, faces = form.basis, len(form.basis.far.w)
    density, jumps = np.zeros(len(basis.inside.w)), np.zeros(len(basis.near.w))
    for some in basis.batches(functions):
        inside, near = basis.inside.jets(some), basis.near.values(some)
        density += np.einsum("kap,kap->p", inside[:, 1:], stiffness.tensors.times(inside[:, 1:]))
        if solution.shift:
            density += solution.shift * form.capacity * (inside[:, 0] ** 2).sum(0)
        near[:, :faces] -= basis.far.values(some)
        jumps += (near**2).sum(0)
    jumps *= stiffness.penalty(0.0)
    tails = np.bincount(basis.cell_of, (functions**2).sum(0) * dropped) + 1e-300
    own, other = tails[basis.near.cells[:faces]], tails[basis.far.cells]
    beyond = jumps[:faces] * other / (own + other)
    jumps[:faces] -= beyond
    return (basis.inside.sums(density) + basis.near.sums(jumps) + basis.far.sums(beyond)).clip(0)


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


def regularity(basis: Basis, functions: Array) -> Regularity:
    """That of some functions [k, N] taken together."""
    space, d = basis.space, basis.space.dimension
    count, functions = len(space.mesh), functions / (abs(functions).max() or 1.0)
    decay, (decays, roughness, lean) = np.empty(count), np.empty((3, count, d))
    stiffness = (space.mesh.frames**2).sum(2)
    stiffness /= stiffness.max(1, keepdims=True)
    for p, cells in groups(space.degrees):
        (last, before, gap, lower, upper), powers = _shells(d, p), exponents(d, p)
        first = (space.starts + SLOTS * (space.corner_of >= 0))[cells, None]
        c = functions[:, first + np.arange(len(powers))]
        squares = (c**2).sum(0)
        tail, head = squares @ last + 1e-300, squares @ before + 1e-30
        decay[cells] = (tail.sum(1) / head.sum(1)) ** (0.5 / gap)
        decays[cells] = (tail / head) ** (0.5 / gap)
        energy = (squares * (stiffness[cells] @ powers.T**3)) @ last + 1e-300
        # A thin cell has its energy across it, but forces a jump wherever it is too long.
        roughness[cells] = sum(part / part.sum(1, keepdims=True) for part in (tail, energy)) / 2
        # A singularity beyond the upper end gives coefficients of one sign; the lower, alternating.
        sizes = np.sqrt(squares[:, lower].sum(2) * squares[:, upper].sum(2))
        lean[cells] = (c[..., lower] * c[..., upper]).sum((0, 3)) / (sizes + 1e-300)
    return Regularity(decay, decays, roughness, lean)


@functools.cache
def _shells(d: int, p: int) -> tuple[Array, Array, int, Indices, Indices]:
    """Weights [n, d] that sum the last polynomials by axis, and those a gap of degrees before.

    Two degrees go together, since symmetry may leave every other one empty. Also pairs [d, m] of
    late polynomials that are a degree apart along each axis.
    """
    powers, width = exponents(d, p), 2 if p > 3 else 1
    total, gap = powers.sum(1)[:, None], min(p - width, 2)
    parts = powers**4 / (powers**4).sum(1, keepdims=True).clip(1)  # x y⁴ asks for a cut in y
    last, before = (parts * (total > top - width) * (total <= top) for top in (p, p - gap))
    place = {tuple(power): i for i, power in enumerate(powers.tolist())}
    lower = np.array(
        [np.flatnonzero(own) for own in ((total >= p - 2) & (total < p) & (powers > 0)).T]
    )
    pairs = zip(lower, np.eye(d, dtype=int), strict=True)
    upper = np.array([[place[tuple(power)] for power in powers[own] + unit] for own, unit in pairs])
    return last, before, gap, lower, upper
