"""What is kept of each window once its matrices are gone, and the sizes that it is judged by."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from .._physics.scales import Scales
from .._problems.conditions import Radiation
from .._problems.geometry.records import Array, Mask
from .._results.field import Residuals
from .._results.polynomials import Window
from .approximation import Approximation, norms
from .estimate import Estimate
from .settings import SETTINGS
from .times import Sample

PICTURE_POINTS, PICTURE_TIMES = 4096, (64, 16, 16)
EPSILON = 2e-16


class Moments(NamedTuple):
    """At the times of a sample: the mean of u - offset over the domain, and its RMS about that."""

    sample: Sample
    means: Array
    spreads: Array

    @classmethod
    def of(cls, solution: Approximation, sample: Sample) -> Moments:
        basis, weights = solution.form.basis, solution.at(sample.times)
        starts, rest = basis.space.starts, solution.functions.copy()
        means = rest[:, starts] @ basis.volumes / basis.volumes.sum()
        rest[:, starts] -= means[:, None]
        return cls(sample, weights @ means, norms(solution.form, weights, rest))


class Sizes(NamedTuple):
    """What errors are measured against: the variation of u in each measure of time."""

    variations: Array  # [2]
    rounding: float  # the relative error that float64 leaves
    least_flux: float  # a flux that vanishes is measured against a small part of what u could drive

    @classmethod
    def of(cls, moments: Sequence[Moments], scales: Scales, expected: Array | float = 0.0) -> Sizes:
        """From the windows so far, and no less than is `expected` of them all."""
        weights = np.hstack([each.sample.weights for each in moments])
        weights = weights / weights.sum(1, keepdims=True)
        means, spreads = np.hstack([[each.means, each.spreads] for each in moments])
        unit = max(abs(means).max(), spreads.max(), abs(scales.offset)) or 1.0
        means, spreads = means / unit, spreads / unit
        level = math.sqrt(weights[1] @ ((means + scales.offset / unit) ** 2 + spreads**2))
        noise = 1e-14 * level + 1e-11 * math.sqrt(weights[1] @ means**2)
        squares = spreads**2 + (means - weights @ means[:, None]) ** 2
        variations = np.sqrt((weights * squares).sum(1))
        if variations.max() <= noise:  # a constant is measured against itself
            variations[:] = level or 1.0
        variations = unit * variations.clip(np.maximum(noise, expected / unit))
        flux = SETTINGS.least_flux * scales.weakest * variations.min() / scales.length
        return cls(variations, EPSILON * level * unit / variations.min(), flux)

    @property
    def least(self) -> float:
        return float(self.variations.min())

    def attention(self, sample: Sample) -> Array:
        """How much the square of an error counts at each time."""
        return (sample.weights * (self.least / self.variations[:, None]) ** 2).max(0)

    def error(self, reports: Sequence[Report]) -> float:
        """The relative error that these windows make, in the worse of the measures."""
        weights = np.hstack([report.moments.sample.weights for report in reports])
        errors = np.concatenate([report.errors for report in reports]) / self.variations[:, None]
        return math.hypot(math.sqrt((weights * errors**2).sum(1).max()), self.rounding)

    def flux_error(self, reports: Sequence[Report]) -> float:
        size = max(math.hypot(*(report.flux for report in reports)), self.least_flux)
        return math.hypot(*(report.flux_error for report in reports)) / size


class Trouble(NamedTuple):
    """Where and when most of the error arises, and the decay of the coefficients there."""

    place: Array
    time: float | None
    decay: float


@dataclass(frozen=True, eq=False)
class Report:
    """A window's solution, and what is known of its errors. Those are RMS values in its units."""

    window: Window
    moments: Moments
    errors: Array  # at the times of the sample
    flux: float
    flux_error: float
    imbalance: float  # relative
    surplus: tuple[float, float, float] | None  # if nothing fixes u: net heat on each space, gross
    stepped: bool
    driven: bool  # see `Conduction.drives`
    drift: float  # the part of the errors that more sweeps of iterated penalty would remove
    tails: Array  # [C]: each cell's error at the end, as if every cell had one like it
    extremes: tuple[float, float, float]  # of a nonlinear u: least, most, least where it radiates
    trouble: Trouble
    picture: Residuals
    bridge: float  # the time up to which u is taken as a line from the initial data
    resolved: tuple[float, ...] | None  # the times from which the flux, and each outflow, hold

    @classmethod
    def of(
        cls,
        fine: Approximation,
        coarse: Approximation,
        found: Estimate,
        moments: Moments,
        sizes: Sizes,
        tol: float,
        earliest: float,
        stepped: bool,
    ) -> Report:
        """`earliest` is 0 but for the first window of a transient."""
        basis, times = fine.form.basis, moments.sample.times
        shown = _some(len(found.gaps), PICTURE_TIMES[basis.space.dimension - 1])
        gaps = found.amplitudes[shown] @ found.differences
        unit, points = abs(gaps).max() or 1.0, _some(len(basis.inside.w), PICTURE_POINTS)
        by_cell = unit * np.sqrt([np.bincount(basis.cell_of, (row / unit) ** 2) for row in gaps])
        picture = (
            basis.inside.x[points],
            np.zeros(1) if times is None else times[shown],
            by_cell.T[basis.inside.cells[points]],
        )
        attention, cell = sizes.attention(moments.sample), found.shares.argmax()
        worst = None if times is None else float(times[(found.gaps * attention**0.5).argmax()])
        (net, moved), drift = fine.imbalance, _drift(fine, coarse)
        # The error of the steps is about half their part of the gap, and it may add up unevenly.
        factor = max(found.factor, stepped * max(0.5, 1 - found.explained))
        bridge, resolved = 0.0, None
        if earliest:
            bridge, resolved = _first_instants(fine, coarse, found, moments, sizes, tol, earliest)
        return cls(
            window=fine.window,
            moments=moments,
            errors=np.hypot(
                factor * found.gaps, math.hypot(found.noise, drift, fine.unsettled * sizes.least)
            ),
            flux=found.flux,
            flux_error=math.inf if stepped and fine.driven else found.flux_error,
            imbalance=abs(net) / moved if moved else 0.0,
            surplus=(net, coarse.imbalance[0], moved) if fine.factors.floating else None,
            stepped=stepped,
            driven=fine.driven,
            drift=drift,
            tails=by_cell[-1] * np.sqrt(basis.volumes / basis.volumes.mean()),
            extremes=_extremes(fine, None if times is None else times[shown]),
            trouble=Trouble(basis.space.mesh.centres[cell], worst, found.regularity.decay[cell]),
            picture=Residuals(*map(torch.from_numpy, picture)),
            bridge=bridge,
            resolved=resolved,
        )


def _some(count: int, most: int) -> np.ndarray:
    """At most this many indices, evenly spread, and the last among them."""
    return np.linspace(0, count - 1, min(most, count)).astype(int)


def _drift(fine: Approximation, coarse: Approximation) -> float:
    """What further sweeps of iterated penalty would still change.

    A change that shrinks, or that both spaces agree on, is real and adds up. Any other is the
    space's own locking, which further sweeps would only make worse.
    """
    if fine.drift is None or coarse.drift is None:
        return 0.0
    form, (change, count, unfinished) = fine.form, fine.drift
    size, other = form.norm(change), form.basis.embed(coarse.form.basis, coarse.drift[0])
    real = form.norm(change - other) < size / 2 and size > 1e-13 * form.norm(fine.functions)
    return size * (count - 1) if real or unfinished else 0.0


def _extremes(fine: Approximation, times: Array | None) -> tuple[float, float, float]:
    form, problem = fine.form, fine.form.problem
    if not problem.nonlinear:
        return 0.0, 0.0, 0.0
    functions, tables = fine.at(times) @ fine.functions, (form.basis.inside, form.basis.near)
    u, walls = (table.values(functions) + form.offset for table in tables)
    radiates = [isinstance(problem.boundary[side], Radiation) for side in problem.domain.sides]
    return u.min(), u.max(), walls[:, np.append(radiates, False)[form.basis.sides]].min(initial=0)


def _first_instants(
    fine: Approximation,
    coarse: Approximation,
    found: Estimate,
    moments: Moments,
    sizes: Sizes,
    tol: float,
    earliest: float,
) -> tuple[float, tuple[float, ...]]:
    """The `bridge` and `resolved` of a report. No mesh holds a quench's layer down to t = 0."""
    form, times, zero = fine.form, moments.sample.times, np.zeros(1)
    assert times is not None
    early = times[times < earliest]

    def after(bad: Mask) -> float:
        return float(np.append(early, earliest)[np.flatnonzero(bad)[-1] + 1]) if bad.any() else 0.0

    a, b, first = fine.at(early), coarse.at(early), np.hstack([fine.at(zero), coarse.at(zero)])
    changes = norms(form, a - fine.at(zero), fine.functions) / sizes.least
    grown = found.gaps[: len(early)] - 2 * norms(form, first, found.differences)
    gaps = grown / sizes.least - tol**2 - 10 * sizes.rounding
    # Polynomials ring in a layer that is too thin for them. A line strays from one that grows as
    # √t by a fifth of its change, and stands in for as long as that costs a third of tol.
    cost = (
        0.2
        * changes
        * np.sqrt(early / (form.problem.duration or 1.0))
        * sizes.least
        / sizes.variations[0]
    )
    bridge = after((gaps > SETTINGS.ringing * changes) & np.append(cost[1:] < tol / 3, False))

    area = form.basis.near.w[form.basis.sides >= 0].sum()
    later = fine.at(np.array([earliest, times[-1]]))

    def unlike(own: Array, other: Array, least: float) -> Mask:
        """[times, sides], for a quantity of each function and side."""
        size = abs(a @ own).max(1, keepdims=True).clip(max(abs(later @ own).max(), least))
        return abs(a @ own - b @ other) > math.sqrt(tol) * size

    sides = [*map(after, unlike(fine.inflows, coarse.inflows, sizes.least_flux * area).T)]
    # The slope of u at a wall converges later than the numerical flux there.
    slopes = [each.functions @ each.form.basis.wall_slopes.T for each in (fine, coarse)]
    steep = unlike(slopes[0], slopes[1], sizes.least * area**2 / form.basis.volumes.sum()).any(1)
    flux = max(*sides, after(steep | ((gaps > math.sqrt(tol) * changes) & (gaps > tol))))
    return min(bridge, flux), (flux, *sides)
