"""The loop: solve on a space and on a coarser one, estimate, refine, until `tol` is met.

A transient whose trouble moves is cut into windows of time. Each has its own space and starts from
the end of the last, so refining one repeats that one alone.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from .._physics.corners import Corners
from .._physics.guard import guarded
from .._physics.scales import Scales
from .._physics.solvability import require_zero_sum
from .._physics.survey import Survey, Tracks, data_of
from .._problems.problems import Problem
from .._results.polynomials import Polynomials, Window
from .._results.solution import NotConverged, Solution
from .estimate import Estimate, estimate
from .layers import layered
from .limits import Deadline, Diverged, Exhausted, Meaningless
from .meshing import Mesher
from .modal import Modal
from .outcome import advice, require_meaning, solution_of
from .refine import bisect, coarsen, refine
from .report import Moments, Report, Sizes
from .scheme import Plan, Scheme
from .settings import SETTINGS
from .stepping import Stepping
from .times import Sample, windows


class Solver:
    """One problem on its way to `tol`. `plans` and `reports` hold the latest for each window."""

    def __init__(
        self,
        problem: Problem,
        tol: float,
        deadline: Deadline,
        progress: Callable[[float], None] = lambda error: None,
    ) -> None:
        self.scales = Scales.of(problem)
        self.problem, self.valid = guarded(problem, self.scales)
        self.tol, self.deadline, self.progress = tol, deadline, progress
        self.scheme = Scheme(self.problem, self.scales, tol, deadline)
        self.plans: list[Plan] = []
        self.reports: list[Report] = []
        self.best: list[Report] = []

    def run(self, flux: bool = True) -> Solution:
        """Meet `tol` in u and, unless `flux` is to be left as it comes, √tol in that."""
        self.deadline.grace = SETTINGS.grace
        try:
            for _ in range(SETTINGS.stall_rounds):  # the size of u is known only after all windows
                changed = False
                for i in range(self._count):
                    if changed or i == len(self.reports) or self._excess(self.reports[i]) > 1:
                        self._converge(i, flux)
                        changed = True
                if self.sizes.error(self.reports) <= self.tol:
                    if surplus := self.reports[0].surplus:
                        require_zero_sum(*surplus, max(self.tol, 1e-12))
                    return self._solution(self.reports, math.sqrt(self.tol) if flux else math.inf)
            raise Exhausted("the errors of the windows of time do not settle")
        except Exhausted as stop:
            reports = [] if isinstance(stop, Meaningless) else self.best
            best = self._solution(reports, math.inf) if reports else None
            boxes = self.survey.boxes if reports else np.empty(0)
            raise NotConverged(advice(self.scheme, stop, reports, boxes), best) from None
        finally:
            for layout in self.problem.layout, *(plan.space.mesh.layout for plan in self.plans):
                layout.forget()

    def revisit(self, problem: Problem, deadline: Deadline) -> Polynomials:
        """The field of a nearby problem on the same spaces and steps, so smooth in the change."""
        problem, found = guarded(problem, self.scales)[0], list[Window]()
        scheme = Scheme(problem, self.scales, self.tol, deadline)
        for plan, report in zip(self.plans, self.reports, strict=True):
            survey, amplitudes = plan.survey, report.window.amplitudes
            if amplitudes is not None and scheme.varying:  # a switch may have moved
                span = survey.times[0], survey.times[-1]
                survey = Survey.of(problem, self.tol, self.scales, span, deadline)
            form, before = scheme.form(plan), found[-1] if found else None
            integrator = scheme.integrator(replace(plan, survey=survey), form, before)
            same = np.array_equal(survey.jumps, plan.survey.jumps)
            if isinstance(integrator, Stepping) and report.stepped and same:
                integrator = replace(integrator, steps=amplitudes)
            found.append(integrator(form, plan.accuracy, self.sizes.least, report.window).window)
        return Polynomials(tuple(found), self.scales.offset)

    @cached_property
    def survey(self) -> Survey:
        return Survey.of(self.problem, self.tol, self.scales, None, self.deadline)

    @cached_property
    def mesher(self) -> Mesher:
        corners = Corners(self.problem, self.scales.offset, self.survey.breaks, self.deadline)
        layout, layers = layered(self.problem, self.scales, self.tol)
        steady = self.problem.duration is None
        effort = SETTINGS.nonlinear_effort if steady and self.problem.nonlinear else 1.0
        return Mesher(
            layout, corners, self.tol, self.scheme.isotropic, self.deadline, effort, layers
        )

    @cached_property
    def _surveys(self) -> list[Survey]:
        """Of each window. Only data that move far, or a front that may, need more than one."""
        problem, found, (least, most) = self.problem, [self.survey], SETTINGS.windows
        if problem.duration is None or (self.survey.separable and not problem.nonlinear):
            return found
        count = least if problem.nonlinear else 2
        while True:
            edges = windows(problem.duration, self.scheme.earliest, count, problem.nonlinear)
            spans = itertools.pairwise(edges)
            each = (Survey.of(problem, self.tol, self.scales, s, self.deadline) for s in spans)
            found = [*(itertools.takewhile(lambda s: s.separable, each) if count < most else each)]
            if len(found) == len(edges) - 1:
                return found
            count *= 2

    @property
    def sizes(self) -> Sizes:
        return self._sizes([report.moments for report in self.reports])

    def first_plan(self, i: int) -> Plan:
        """From what is known beforehand or, for a later window, from the one before."""
        survey, mesher = self._surveys[i], self.mesher
        if i == 0:
            plain = self.problem.duration is None and not any(data_of(self.problem))
            return self.scheme.plan(survey, mesher.first(survey, cornered=plain))
        if len(survey.tracks.times):  # those of earlier windows have left a trail
            bounds, parts = self.problem.domain.bounds, self._surveys[: i + 1]
            diffusivity = np.ptp(bounds, axis=0).min() ** 2 / self.scales.diffusion_time
            tracks = Tracks.joined([part.tracks for part in parts], self.problem.dimension)
            trail = replace(survey, tracks=tracks.spread(survey.times[0], diffusivity))
            return replace(self.plans[i - 1], survey=survey, space=mesher.first(trail))
        last, allowed = self.plans[i - 1], SETTINGS.merging * self.tol * self.sizes.least
        space = coarsen(mesher, last.space, self.reports[i - 1].tails, allowed, survey)
        return replace(last, survey=survey, space=space)

    def _converge(self, i: int, flux: bool) -> None:
        """Refine window i until u meets its part of `tol`, and then the flux if it readily can."""
        plan = self.plans[i] if i < len(self.plans) else self.first_plan(i)
        errors: list[float] = []
        while (excess := self._excess((found := self._attempt(i, plan))[0])) > 1:
            errors.append(excess)
            rounding = self.sizes.rounding
            if excess * self.tol < SETTINGS.noise * rounding:
                if rounding > 0.8 * self.tol:
                    raise Exhausted("u varies too little for float64 to hold it so exactly")
                if _stalled(errors):
                    raise Exhausted("rounding keeps the error from falling further")
            plan = self._improve(self.plans[i], *found, excess)
        if flux:
            self._settle_flux(i, *found)

    def _settle_flux(self, i: int, report: Report, found: Estimate) -> None:
        """Refine for the flux while that helps. If it is not enough, the flux is withheld."""
        goal, errors, kept = math.sqrt(self.tol), [], (self.plans[i], report)
        if report.driven and (
            report.stepped or SETTINGS.slope_rounding * self.scales.anisotropy > goal
        ):
            return
        most = SETTINGS.flux_growth * (kept[0].space.size + SETTINGS.few_unknowns)
        try:
            while True:
                errors.append(self.sizes.flux_error([report]) / goal)
                if (excess := self._excess(report)) <= 1:
                    kept = self.plans[i], report
                    if errors[-1] <= 1:
                        break
                if _stalled(errors) or self.plans[i].space.size > most:
                    break
                plan = self._improve(self.plans[i], report, found, excess)
                report, found = self._attempt(i, plan)
        except Exhausted as stop:
            if isinstance(stop, Meaningless):
                raise
        self.plans[i], self.reports[i] = kept

    def _improve(self, plan: Plan, report: Report, found: Estimate, excess: float) -> Plan:
        """The next plan: a higher cap, more care in time or a better space, as the cause is."""
        reduction, flux = 1 / max(excess, 1e-9), excess <= 1
        if report.drift > min(reduction, 1) * report.errors.max() / 2:
            plan = replace(plan, cap=plan.cap * SETTINGS.cap_growth)
            if report.drift > report.errors.max() / 2:
                return plan
        by_gap = found.noise < found.gaps.max() / 2 and not flux
        if self.problem.duration is not None and found.explained < SETTINGS.explained and by_gap:
            plan = replace(plan, accuracy=plan.accuracy * float(np.clip(reduction / 2, 0.03, 0.3)))
            if found.explained < (reduction / 2) ** 2:
                return plan
        # An error that has spread from elsewhere is the sum of the shares, not the root of that.
        total = excess ** (2 - found.spread)
        of_flux = self.sizes.flux_error([report]) ** 2 / self.tol
        errors = found.shares * total + found.flux_shares * min(of_flux, 1e6 if flux else total)
        space = refine(
            self.mesher, plan.space, errors, found.regularity, None if flux else found.exposure
        )
        if space is None:
            raise Exhausted("cells cannot be made smaller in float64")
        return replace(plan, space=space)

    def _attempt(self, i: int, plan: Plan) -> tuple[Report, Estimate]:
        """Solve window i, and keep its plan and its report."""
        for spare in range(SETTINGS.retries, -1, -1):
            try:
                report, found = self._compare(i, plan)
                break
            except Diverged:  # perhaps only for want of resolution
                if not spare:
                    raise
                plan = replace(plan, space=bisect(self.mesher, plan.space))
        if not np.isfinite(report.errors).all():
            raise Exhausted("its numbers left the range of float64")
        self.plans[i : i + 1], self.reports[i : i + 1] = [plan], [report]
        require_meaning(report, self.valid, self.tol * self.sizes.least)
        if i == self._count - 1:
            self.deadline.grace = 0.0
            if not self.best or self.sizes.error(self.reports) < self.sizes.error(self.best):
                self.best = self.reports[:]
        self.progress(self._excess(report) * self.tol)
        return report, found

    def _compare(self, i: int, plan: Plan) -> tuple[Report, Estimate]:
        scheme, size = self.scheme, self.sizes.least if self.reports else 0.0
        form = scheme.form(plan)
        integrator = scheme.integrator(plan, form, self.reports[i - 1].window if i else None)
        like = self.reports[i].window if i < len(self.reports) else None
        stepped = isinstance(integrator, Stepping)
        if isinstance(integrator, Modal):
            coarse = integrator(scheme.coarse(form), plan.accuracy, size, None)
            fine = replace(integrator, coarse=coarse)(form, plan.accuracy, size, None)
        else:  # the coarse solution takes longer steps, so the gap shows their errors too
            fine = integrator(form, plan.accuracy, size, like)
            accuracy = plan.accuracy * (SETTINGS.coarse_steps if stepped else 1)
            coarse = integrator(scheme.coarse(fine.form), accuracy, size, fine.window)

        sample = Sample.of(plan.survey, self.problem.duration, self.scales)
        moments = [report.moments for report in self.reports]
        moments[i : i + 1] = [Moments.of(fine, sample)]
        sizes = self._sizes(moments)
        weights = (
            sizes.attention(sample),
            sample.flux_weights,
            self.mesher.sites.flux_weights(plan.space),
        )
        probes, rates = (
            sample.probes * scheme.varying,
            self.mesher.sites.least_rates(plan.space.mesh),
        )
        found = estimate(fine, coarse, sample.times, *weights, probes, rates)
        earliest = 0.0 if i else scheme.earliest
        return Report.of(fine, coarse, found, moments[i], sizes, self.tol, earliest, stepped), found

    @property
    def _count(self) -> int:
        return len(self._surveys)

    def _sizes(self, moments: list[Moments]) -> Sizes:
        expected = SETTINGS.expected * self.scales.spread * (len(moments) < self._count)
        return Sizes.of(moments, self.scales, expected)

    def _excess(self, report: Report) -> float:
        """A window's error over its part of `tol`, which goes by its weights and their number."""
        part = (report.moments.sample.weights.sum() + 1 / self._count) / 3
        return self.sizes.error([report]) / (self.tol * math.sqrt(part if self._count > 1 else 1))

    def _solution(self, reports: list[Report], flux_goal: float) -> Solution:
        return solution_of(self.scheme, reports, flux_goal, self.mesher.corners.jumps)


def _stalled(errors: list[float]) -> bool:
    """Whether the last few rounds have failed to halve the error."""
    rounds = SETTINGS.stall_rounds
    return len(errors) > rounds and min(errors[-rounds:]) > 0.5 * min(errors[:-rounds])
