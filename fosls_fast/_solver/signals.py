"""Data that change in time as a few patterns in space times signals: Σ g_r(t) b_r.

Snapshots at a form's points give the patterns, and each signal is read at one telling point
(discrete empirical interpolation: Chaturantabut and Sorensen, SIAM J. Sci. Comput. 32, 2010).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._linalg import triangle
from .._physics.survey import FEW_SHAPES, Survey, mix
from .._problems.geometry.records import Array, Indices
from .._problems.geometry.rules import gauss, legendre
from .._spaces.amplitudes import Amplitudes
from .form import Data, Form
from .settings import SETTINGS
from .stiffness import Stiffness

ORDER = 7  # Gauss points on each slab
MANY = 2000  # points, which are worth a call of a function for each time


class Patterns(NamedTuple):
    """Of one `part` of the `Data`: `weights` [r, r] times its changes at these `times`."""

    part: int
    times: Array
    weights: Array


class Signals(NamedTuple):
    """The first signal is 1, and its pattern is the data at the time `base`. They suit any mesh."""

    amplitudes: Amplitudes
    base: float
    patterns: list[Patterns]

    @classmethod
    def of(cls, form: Form, survey: Survey, accuracy: float) -> Signals | None:
        """None if the data take too many patterns, or are too rough in time."""
        edges = survey.times
        # An irrational share of the span, at which nothing is likely to switch.
        base = edges[0] + (edges[-1] - edges[0]) * 0.4142135623730951
        # Of `Data`, f is inside and g and q are on the walls.
        parts = [0] * ("source" in survey.changing) + [1, 2] * bool(survey.changing - {"source"})
        tried = [_patterns(form, survey, part, base, accuracy) for part in parts]
        if not all(tried):
            return None
        found = [each for each in tried if each and len(each[0].times)]
        for _ in range(SETTINGS.most_halvings):
            widths, nodes = np.diff(edges), _nodes(edges)
            values, rough = [np.ones((*nodes.shape, 1))], np.zeros(len(widths), bool)
            for (part, *_), points, inverse in found:
                read = _read(form, part, np.append(nodes, base), points)
                values.append(np.dot(read[:-1] - read[-1], inverse).reshape(*nodes.shape, -1))
                rough |= _rough(values[-1], widths, accuracy)
            if not rough.any():
                powers = _powers(np.concatenate(values, 2))
                return cls(Amplitudes(edges, powers), base, [each[0] for each in found])
            edges = np.unique(np.r_[edges, nodes[rough, ORDER // 2]])
        return None

    def loads(self, form: Form, stiffness: Stiffness) -> tuple[Array, Array, Array]:
        """The loads [r, N] and inflows [r, sides] of the patterns where u = 0, and the walls' h."""
        base = form.data(self.base)
        each = [_loads(form, stiffness, part, base[part][None]) for part in range(3)]
        found = [sum(each)]
        for part, times, weights in self.patterns:
            changes = _read(form, part, times) - base[part]
            found.append(weights @ _loads(form, stiffness, part, changes))
        loads, inflows = np.hsplit(np.vstack(found), [form.basis.space.size])
        return loads, inflows, base.h


def _read(form: Form, part: int, times: Array, points: Indices | None = None) -> Array:
    """A part of the `Data` [times, points], by default at all its points."""
    form.basis.watch()
    datum, row = form.conditions if part else form.source, max(part - 1, 0)
    count = len(_weights(form, part))
    if points is None and count > MANY:
        return np.array([datum(t)[row] for t in times.tolist()])
    points = np.arange(count) if points is None else points
    values = datum(times.repeat(len(points)), 0.0, np.tile(points, len(times)))
    return values[row].reshape(len(times), -1)


def _weights(form: Form, part: int) -> Array:
    return form.basis.near.w[form.walls] if part else form.basis.inside.w


def _patterns(
    form: Form, survey: Survey, part: int, base: float, accuracy: float
) -> tuple[Patterns, Indices, Array] | None:
    """A part's patterns, their telling points, and the matrix from changes there to signals."""
    w, slabs = _weights(form, part), np.arange(len(survey.times))
    level = _read(form, part, np.array([base]))
    noise = 1e-14 * np.linalg.norm(w * (level + form.offset * (part == 1)))

    def spread(count: int) -> Array:
        shares = mix(len(changes) + count)[len(changes) :] - 1
        return np.interp(shares * slabs[-1], slabs, survey.times)

    times, changes = np.empty(0), np.empty((0, len(w)))
    more = np.r_[survey.snapshots, spread(8 + len(survey.snapshots) // 3)]
    while len(more):
        times = np.r_[times, more]
        changes = np.vstack([changes, w * (_read(form, part, more) - level)])
        rows = triangle(changes.T).T
        # A brief and strong pulse must not hide a weak and lasting change.
        norms = np.linalg.norm(rows, axis=1)
        units = norms.clip(max(np.median(norms), noise / accuracy, 1e-100 * norms.max(), 1e-300))
        left, sizes, _ = np.linalg.svd(rows / units[:, None], full_matrices=False)
        rank = (sizes > max(SETTINGS.separation * accuracy, 1e-14) * max(sizes[0], 3)).sum()
        chosen = _pivots(left[:, :rank])
        # Orthonormal patterns, so that the signals' sizes say how much each matters.
        weights: Any = np.linalg.inv(triangle(rows[chosen].T).T) if rank else np.empty((0, 0))
        patterns = weights @ changes[chosen]
        points, more = _pivots(patterns.T), np.empty(0)
        inverse: Any = np.linalg.inv(patterns[:, points] / w[points])
        if rank > SETTINGS.most_patterns or len(times) > 2 * SETTINGS.most_patterns:
            return None
        if rank > SETTINGS.fullest * len(times):  # a feature that moved unseen makes each new
            more = spread(len(times) // 2)
        elif rank > FEW_SHAPES:  # and at a time far from all of them, they have large weights
            nodes = _nodes(survey.times).ravel()
            far = abs((_read(form, part, nodes, points) - level[:, points]) @ inverse @ weights)
            more = np.setdiff1d(nodes[far.argmax(0)[far.max(0) > SETTINGS.leverage]], times)
    return Patterns(part, times[chosen], weights), points, inverse


def _nodes(edges: Array) -> Array:
    return edges[:-1, None] + np.outer(np.diff(edges), gauss(ORDER)[0])


def _pivots(columns: Array) -> Indices:
    """As many rows as there are columns, at which those are well told apart."""
    from scipy.linalg.lapack import dgetrf

    rows = np.arange(len(columns))
    for i, j in enumerate(dgetrf(columns)[1].tolist() if columns.size else ()):
        rows[i], rows[j] = rows[j], rows[i]
    return rows[: columns.shape[1]]


def _rough(values: Array, widths: Array, accuracy: float) -> Array:
    """The slabs on which the last coefficient of signals [K, ORDER, r] is too large."""
    nodes, weights = gauss(ORDER)
    values = values / (abs(values).max() or 1.0)
    tails = (legendre(2 * nodes - 1, ORDER - 1)[-1] * weights @ values) ** 2
    allowed = max(SETTINGS.slab_tail * accuracy, 1e-9) ** 2 * widths @ (weights @ values**2).sum(1)
    return widths * tails.sum(1) > allowed


def _powers(values: Array) -> Array:
    """The signals' coefficients on each slab. Measured series need only lines or cubics."""
    values = np.ascontiguousarray(values.swapaxes(0, 1))
    flat, noise = values.reshape(ORDER, -1), 1e-11 * abs(values).max(0).max(0)
    for order in (1, 2, 4, ORDER):
        basis = np.vander(gauss(ORDER)[0], order, increasing=True)
        powers = np.linalg.pinv(basis) @ flat
        if (abs(basis @ powers - flat).reshape(values.shape) <= noise).all():
            break
    return powers.reshape(order, *values.shape[1:]).swapaxes(0, 1)


def _loads(form: Form, stiffness: Stiffness, part: int, values: Array) -> Array:
    """The loads, and then the inflows, of values [k, P] of one part of the `Data`."""
    basis, walls, count = form.basis, form.walls, len(form.problem.domain.sides)
    if not values.any():
        return np.zeros((len(values), basis.space.size + count))
    if not part:
        return np.pad(basis.inside.integrate(values[:, None]), [(0, 0), (0, count)])
    weights = np.ones((1, len(basis.near.w)))
    if Data._fields[part] == "g":
        weights = np.vstack([stiffness.penalty(0.0), -stiffness.conormals[0]])
    integrand = np.zeros((len(values), *weights.shape))
    integrand[..., walls] = values[:, None] * weights[:, walls]
    by_side = basis.near.w[walls, None] * (basis.sides[walls, None] == np.arange(count))
    inflows = form.unit * integrand[:, 0, walls] @ by_side
    return np.hstack([basis.near.integrate(integrand), inflows])
