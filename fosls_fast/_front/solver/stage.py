"""A stage: one partition with the solution on it. A steady problem has one, a transient several."""

from __future__ import annotations

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._physics.scales import Scales
from ..._problems.conditions import Dirichlet
from ..._problems.conductivity import eigenpairs
from ..._problems.data import evaluate
from ..._problems.problems import Problem
from ..._results.field import Residuals
from .check import Check, Snapshots
from .operator import Operator
from .partition import Partition
from .resources import Diverged, Resources
from .singularities import Singularities
from .system import System


class Setting(NamedTuple):
    """What a stage starts from."""

    base: Operator
    partition: Partition
    resources: Resources
    tol: float


class Attempt(NamedTuple):
    """A solution with its evidence. `even` and `log` weight its snapshots [m] in the two measures.

    The snapshots marked `early` precede the times that the stage is made for.
    """

    field: Any
    solution: Snapshots
    check: Check
    even: Tensor
    log: Tensor
    early: Tensor

    def residuals(self) -> Residuals:
        """For pictures: the interior rows at the twin's points, in units of u, at some times."""
        x, squares = map(torch.cat, zip(*self.check.residual.inside, strict=True))
        times = x.new_zeros(1) if self.solution.times is None else self.solution.times
        kept = torch.arange(0, len(times), 1 if x.shape[1] == 1 else 1 + len(times) // 8)
        volume = self.solution.system.operator.problem.layout.volume
        return Residuals(x, times[kept], (squares[:, kept] * volume).sqrt())


class Stage(ABC):
    """Solves on its partition, choosing the flux scale by trial whenever it is `undecided`.

    The flux is about k times the gradient where u varies along the field and about equal to it
    where u does not; only the data say which, and the wrong scale hides errors of order one.
    """

    def __init__(self, setting: Setting) -> None:
        base, self.partition, self.resources, self.tol = setting
        self.problem: Problem = base.problem
        self.scales: Scales = base.scales
        self.singularities = self.resources.cached(
            "singularities", Singularities, self.problem, base.u
        )
        k = self.scales.anisotropy
        exponents = (1.0,) if k < 30 else (1.0, 0.0) if k < 1e5 else (1.0, 0.0, 0.5)
        self.operators = [dataclasses.replace(base, exponent=e) for e in exponents]
        self.undecided = True
        self.size = 0.0  # the RMS of u about its mean over the whole problem, once known
        self.error = 1.0  # the last estimate of this stage's part of the error

    def advance(self) -> None:
        """Solve on the partition as it now stands."""
        self._penalise()
        operators = self.operators if self.undecided else self.operators[:1]
        attempts, stops = [], []
        for operator in operators:
            try:
                attempts.append((self._attempt(operator), operator))
            except Diverged as stop:  # as a nonlinear problem may under the wrong flux scale
                stops.append(stop)
            else:
                if len(operators) > 1 and not self.size and self.bound(attempts[-1][0]) < 1e-3:
                    break  # a wrong scale cannot do so well at the first try
        if not attempts:
            raise stops[0]
        self.attempt, best = min(attempts, key=lambda pair: self.bound(pair[0]))
        self.operators.sort(key=lambda operator: operator is not best)
        doubtful = self.bound(self.attempt) > 0.1 or self.ill_scaled
        self.undecided = doubtful and len(self.partition.leaves) < 8

    def bound(self, attempt: Attempt) -> float:
        """The most that the residual and the drift could make of an attempt's relative error."""
        check, weights = attempt.check, (attempt.even + attempt.log) * ~attempt.early
        drift = self.drift(attempt) ** 2
        error = (check.gain**2 * check.residual.squares.sum(0) + drift) @ weights
        return math.sqrt(error / ((check.variance + check.mean**2 + drift) @ weights + 1e-300))

    def drift(self, attempt: Attempt) -> float:
        """The RMS error in u that an attempt starts with, and that its residual cannot show."""
        return 0.0

    def retune(self, attention: Tensor, reduction: float, flux: bool) -> bool:
        """Try to shrink the error of u or `flux` without refining; False if that will not do."""
        check = self.attempt.check
        slow = (check.residual.squares - 0.16 * check.twin_residual).sum(0) @ attention > 0
        if slow and self.singularities.dormant and not self.operators[0].shift:
            self.singularities = self.singularities.awake()
            return True
        return flux and self._penalise()

    @property
    def least_factor(self) -> float:
        """The least error that is believed, as a share of the gap to the twin.

        Several cells converge at several rates, and the gap may come from the fastest. On a line
        they are few, so that a twin is often right by luck, and another round is cheap.
        """
        several = 0.7 if self.problem.dimension == 1 else 0.15
        return 0.01 if len(self.attempt.solution.weights) == 1 else several

    @property
    def ill_scaled(self) -> bool:
        """Whether a large flux scale leaves u nearly free, as it does on closed field lines."""
        return (
            self.attempt.check.gain > 8
            and self.scales.anisotropy > 30
            and self.operators[0].exponent > 0
        )

    @property
    def loosely_held(self) -> bool:
        """Whether some flux along the field barely changes the residual."""
        return self.attempt.check.flux_gain > 30 and self.scales.anisotropy > 30

    @functools.cached_property
    def least_flux(self) -> bool:
        """Whether the true parallel flux is the least of those that fit."""
        return _no_drop_along_lines(self.operators[0])

    def _penalise(self) -> bool:
        """Weight the least parallel flux: far above the residual, yet with a square below tol.

        The square is what it biases u by. Returns whether the weight has changed.
        """
        if not (self.error < 0.03 and self.loosely_held and self.least_flux):
            return False
        operator, attempt = self.operators[0], self.attempt
        gauges = [part.collocator.gauge for part in attempt.solution.system.parts]
        flux = math.sqrt(attempt.check.flux[~attempt.early].max())
        load = flux * max(gauge.length / gauge.scale for gauge in gauges) / self.size
        penalty = 0.05 * math.sqrt(self.tol) / max(load, 1.0)
        needed = penalty * self.scales.anisotropy ** (1 - operator.exponent) > 1
        if needed and not 0.25 * penalty < operator.penalty < 4 * penalty:
            # The penalty leaves a residual, which rounding would chase with huge weights.
            ridge = max(operator.ridge, 2e-13, min(1e-3 * self.tol, 3e-12))
            self.operators[0] = dataclasses.replace(operator, penalty=penalty, ridge=ridge)
        return self.operators[0] is not operator

    def attend(self, weights: Tensor) -> Tensor:
        """How much each snapshot's error counts, given its weight in the measure."""
        return weights

    def system(self, operator: Operator, coarser: int = 0) -> System:
        return System(operator, self.partition, self.singularities, self.resources, coarser)

    @abstractmethod
    def revisit(self, operator: Operator, t: Tensor | None) -> Any:
        """The field of a nearby operator on the partition as it stands, good at the times t."""

    @abstractmethod
    def _attempt(self, operator: Operator) -> Attempt: ...


def _no_drop_along_lines(operator: Operator) -> bool:
    """Whether every field line that meets a Dirichlet wall finds the same value there.

    Only then is the true parallel flux the least one; a drop between two walls drives k times it.
    """
    problem, values = operator.problem, []
    times = [None] if problem.duration is None else [s * problem.duration for s in (0.13, 0.77)]
    for facet in problem.layout.sample_boundary(256 + len(problem.boundary), 0):
        if not isinstance(condition := problem.boundary[str(facet.side)], Dirichlet):
            continue
        regions = problem.layout.region(facet.x)
        for region in set(regions.tolist()):
            x, normal = (torch.tensor(v[regions == region]) for v in (facet.x, facet.normal))
            ats = [dataclasses.replace(operator, time=t).at(x) for t in times]
            frame = eigenpairs(problem.media[region].conductivity, ats[0]._replace(u=operator.u(x)))
            strong = frame.values > 30 * frame.values.amin(1, keepdim=True)
            crossing = (frame.components(normal) * strong).abs().amax(1) > 1e-11
            g = torch.stack([evaluate(condition.g, "Dirichlet's g", at) for at in ats], 1)
            values.append(g[crossing])
    return not values or bool(((g := torch.cat(values)) == g[:1]).all())
