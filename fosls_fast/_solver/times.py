"""The two measures of time in which `tol` holds, and the windows that a transient is solved in."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .._physics.scales import Scales
from .._physics.survey import Survey
from .._problems.geometry.records import Array
from .._problems.geometry.rules import gauss
from .settings import SETTINGS

MOST_SLABS, MOST_SWITCHES, MOST_PROBES = 1024, 32, 4  # of the survey's, that errors are sampled at


def earliest_time(duration: float, scales: Scales, slower: float = 1.0) -> float:
    """A thousandth of the duration or of the decay time across the domain, whichever is shorter."""
    return 1e-3 * min(duration, slower * scales.diffusion_time / math.pi**2)


class Sample(NamedTuple):
    """Times [m] and their weights [2, m]: with t spread evenly, and spread logarithmically.

    The flux counts in the second, but not in the flash of conduction along a strong field. A
    steady problem has no times, and one weight of 1 in each measure.
    """

    times: Array | None
    weights: Array
    flux_weights: Array
    probes: list[float | None]  # a few times at which varying data are worth checking

    @classmethod
    def of(cls, survey: Survey, duration: float | None, scales: Scales) -> Sample:
        """Times in the survey's span that crowd after its start and after each switch."""
        if duration is None:
            return cls(None, np.ones((2, 1)), np.ones(1), [None])
        (start, end), earliest = survey.times[[0, -1]], earliest_time(duration, scales)
        first = max(SETTINGS.first_instants * earliest, (end - start) / 8 * (start > 0))
        after = np.geomspace(first, end - start, 2 + round(math.log2((end - start) / first)))
        switches = _thinned(survey.jumps, MOST_SWITCHES)[:, None]
        parts = [start + after, switches + np.geomspace(1e-6, 1, 13) * (end - switches)]
        parts += [_thinned(survey.times, MOST_SLABS), np.linspace(start, end, 9), earliest]
        edges = np.unique(np.concatenate([np.ravel(part) for part in parts]).clip(start, end))
        t = (edges[:-1, None] + np.outer(np.diff(edges), gauss(2)[0])).ravel()
        w = np.outer(np.diff(edges), gauss(2)[1]).ravel()
        log = w / t * (t > earliest) / math.log(duration / earliest)
        even = w / duration * np.where(t < 0.1 * earliest, SETTINGS.first_weight, 1.0)
        flash = earliest_time(duration, scales, slower=scales.anisotropy)
        probes = _thinned(survey.snapshots, MOST_PROBES).tolist()
        return cls(t, np.stack([even, log]), log * (t >= flash), probes)


def _thinned(times: Array, most: int) -> Array:
    return times[:: 1 + len(times) // (most + 1)]


def windows(duration: float, earliest: float, count: int, geometric: bool) -> Array:
    """The edges of `count` even windows, the first of them cut geometrically if asked."""
    edges = np.linspace(0, duration, count + 1)
    early = math.floor(math.log(edges[1] / earliest, SETTINGS.window_ratio)) - 1 if geometric else 0
    return np.r_[0, edges[1] / SETTINGS.window_ratio ** np.arange(early, 0, -1.0), edges[1:]]
