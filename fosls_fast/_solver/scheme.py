"""The choices that follow from a problem: its quadrature, its cap, and its integrator."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from .._linalg import extension
from .._physics.scales import Scales
from .._physics.survey import Survey, data_of
from .._problems.conductivity import is_isotropic, is_uniform
from .._problems.data import At, evaluate
from .._problems.geometry.records import Array, Indices
from .._problems.problems import Heat, Problem
from .._results.polynomials import Window
from .._spaces.basis import Basis
from .._spaces.quadrature import Quadrature
from .._spaces.space import Space
from .approximation import Integrator
from .candidates import work
from .coefficients import Coefficients
from .form import Form
from .limits import Deadline, require_room
from .modal import Modal
from .settings import SETTINGS
from .signals import Signals
from .steady import saturated, steady
from .stepping import Stepping
from .times import earliest_time
from .trials import Trials

POINT_BYTES = 200  # of the coefficients, data and work arrays at one point


@dataclass(frozen=True, eq=False)
class Plan:
    """How one window is solved: on which space, with what cap, and how far it is iterated."""

    survey: Survey
    space: Space
    cap: float
    accuracy: float


@dataclass(frozen=True, eq=False)
class Scheme:
    """Turns plans for a guarded problem into forms and integrators."""

    problem: Problem
    scales: Scales
    tol: float
    deadline: Deadline

    @cached_property
    def varying(self) -> bool:
        """Whether any datum varies within a cell."""
        data = data_of(self.problem)
        return self.problem.nonlinear or not all(datum.stepwise for datum in data)

    @cached_property
    def isotropic(self) -> bool:
        layout, d = self.problem.layout, self.problem.dimension
        for region in layout.present if d > 1 else ():
            if not isinstance(law := self.problem.media[region].conductivity, float):
                inside = layout.quadrature(*layout.domain.bounds, region, 2)[0]
                x = torch.from_numpy(inside[:1]).repeat(d + 2, 1)
                t = None if self.problem.duration is None else x.new_zeros(len(x))
                if not is_isotropic(law, At(x, t, x.new_full((len(x),), self.scales.offset))):
                    return False
        return True

    @cached_property
    def earliest(self) -> float:
        return earliest_time(self.problem.duration or 0.0, self.scales)

    @property
    def _least_cap(self) -> float:
        uniform = all(is_uniform(medium.conductivity) for medium in self.problem.media)
        return SETTINGS.straight_cap if uniform else SETTINGS.cap

    def plan(self, survey: Survey, space: Space) -> Plan:
        """A first plan, with the least cap at which u is nearly constant along the field."""
        plan = Plan(survey, space, self._least_cap, SETTINGS.iteration * self.tol)
        if timed := isinstance(self.problem, Heat):
            plan = replace(plan, cap=max(plan.cap, SETTINGS.cap_accuracy / plan.accuracy))
        direct = self.scales.anisotropy <= SETTINGS.straight_cap
        d, probe = self.problem.dimension, space
        if work(space.plain, space.degrees[:, None], d).sum() < SETTINGS.first_work:
            probe = space.with_degrees(space.degrees.clip(SETTINGS.probe_degree[d - 1]))
        while plan.cap < self.scales.anisotropy and saturated(
            self.form(replace(plan, space=probe)), direct
        ):
            plan = replace(plan, cap=math.inf if direct else plan.cap * SETTINGS.cap)
        mild = timed and not self.problem.nonlinear and self.scales.anisotropy <= plan.cap
        return replace(plan, cap=math.inf) if mild else plan

    def form(self, plan: Plan) -> Form:
        """The form on the plan's space."""
        return self._form(plan.space, self._orders(plan.space.degrees), plan.cap)

    def coarse(self, form: Form) -> Form:
        """The form of lower degrees that another is compared with.

        Where data vary within cells it takes other points, so that the gap shows what a quadrature
        misses.
        """
        space, orders = form.basis.space, form.basis.quadrature.orders
        degrees = space.degrees - 1 - (space.degrees >= SETTINGS.parity_degree)
        if not self.varying:
            return form.truncated(degrees)
        return self._form(space.with_degrees(degrees), orders - 2, form.cap)

    def _form(self, space: Space, orders: Indices, cap: float) -> Form:
        d = self.problem.dimension
        # If a box holds nothing but products of slopes, one point fewer is exact.
        inner = orders - (self.problem.duration is None and self.isotropic and not self.varying)
        uniform = self._coefficients.uniform[space.mesh.materials] & self.isotropic
        uniform &= extension() is not None
        points = (inner**d + 3 * d * orders ** (d - 1) * ~(uniform & space.plain)).sum()
        require_room(POINT_BYTES * int(points), SETTINGS.table_bytes, "the tables")
        quadrature = Quadrature(space, orders, self.problem.periodic, self.deadline, inner, uniform)
        return Form(self._coefficients, Basis(quadrature, self.isotropic), cap)

    @cached_property
    def _coefficients(self) -> Coefficients:
        return Coefficients(self.problem, self.scales, self.isotropic, not self.varying)

    def _orders(self, degrees: Indices) -> Indices:
        """Gauss points an axis. Even numbers keep off a cell's centre, where a field may vanish."""
        if not self.varying:
            return degrees + 1
        d = self.problem.dimension
        least = SETTINGS.least_order[d - 1]
        few = len(degrees) * least**d <= SETTINGS.few_points
        return ((degrees + 3) // 2 * 2).clip(least * few)

    def integrator(self, plan: Plan, form: Form, before: Window | None) -> Integrator:
        """For the plan's span, from the end of the window `before` or from the initial data."""
        problem, survey = self.problem, plan.survey
        begin, end = survey.times[[0, -1]]
        if not isinstance(problem, Heat):
            return steady

        def start(x: Array) -> Array:
            if before is not None:
                return before.at(x, np.full(len(x), begin), False)[:, 0]
            given = evaluate(problem.initial, "initial", At(torch.from_numpy(x)))
            return given.numpy() - self.scales.offset

        span = end - begin
        shortest = min(SETTINGS.settling * span, math.inf if before else self.earliest)
        constant = not problem.nonlinear and "Robin's h" not in survey.changing
        constant = constant and survey.separable and plan.cap == math.inf
        if not (signals := constant and Signals.of(form, survey, plan.accuracy)):
            order = sum(self.tol < limit for limit in SETTINGS.order_limits)
            return Stepping(survey, start, shortest, order)
        busiest = np.diff(survey.times).min() if survey.changing else math.inf
        if before is not None and not len(survey.jumps):  # nothing starts afresh
            shortest = 2 * span
        shortest = min(shortest, max(busiest, SETTINGS.briefest * span))
        return Modal(signals, start, Trials(signals.amplitudes, survey.jumps, shortest))
