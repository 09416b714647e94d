"""The loop: solve, judge, refine, until the tolerance is met or cannot be."""

from __future__ import annotations

import contextlib
import dataclasses
import math

import numpy as np
import torch

from ..._physics.scales import Scales
from ..._physics.solvability import require_zero_sum
from ..._problems.problems import Heat, Problem
from ..._results.solution import Accuracy, NotConverged, Solution
from .guard import guarded
from .march import March
from .operator import Operator
from .probes import overlooked
from .refine import divide, first_partition, refine
from .resources import Exhausted, Resources
from .schedule import Schedule
from .stage import Setting, Stage
from .steady import Steady
from .transient import Timeline
from .verdict import Verdict

GRACE = 3.0  # seconds for a first solution, so that even a short limit has one to show


class Solver:
    """Improves the stage with the largest error until u meets `tol` and then the flux √tol."""

    def __init__(self, problem: Problem, tol: float, resources: Resources) -> None:
        scales = Scales.of(problem)
        problem, self.valid = guarded(problem, scales)
        self.problem, self.tol, self.resources = problem, tol, resources
        partition = first_partition(problem, tol, scales.anisotropy)
        # Huge amplitudes that cancel at the points would make a corner a source of heat.
        setting = Setting(
            Operator(problem, scales, mode_ridge=1e-3 * tol), partition, resources, tol
        )
        self.timeline: Timeline | None = None
        self.stages: list[Stage]
        if not isinstance(problem, Heat):
            self.stages = [Steady(setting)]
        elif (schedule := Schedule(problem, scales)).steady_operator and not problem.nonlinear:
            self.timeline = Timeline(setting, schedule)
            self.stages = self.timeline.stages
        else:
            self.stages = [March(setting, schedule)]
        self.best: Solution | None = None
        self.errors: list[float] = []

    def run(self, flux: bool = True) -> Solution:
        """Meet `tol` in u and, unless `flux` is to be left as it comes, √tol in that."""
        try:
            self._converge()
            return self._settle_flux() if flux else self._solution()
        finally:  # a solver may outlive its run: in a fit, a traceback or a cycle
            self.resources.clear()

    def _converge(self) -> None:
        try:
            self.resources.grace = GRACE
            for stage in self.stages:
                stage.advance()
            self.resources.grace = 0.0
            self._meet_tolerance()
        except Exhausted as stop:
            raise NotConverged(self._explain(str(stop)), self.best) from None

    def _judge(self) -> Verdict:
        self.verdict = verdict = Verdict(self.stages)
        for stage, share in zip(self.stages, verdict.shares, strict=True):
            stage.size, stage.error = verdict.size, min(share.error, 1.0)
        self.errors.append(verdict.error)
        if self.best is None or verdict.error < self.best.error_estimate or not self.errors[1:]:
            self.best = self._solution()
        return verdict

    def _meet_tolerance(self) -> None:
        while True:
            verdict = self._judge()
            if verdict.error <= self.tol:
                if not self._look_closer():
                    self._require_range()
                    return self._require_balance()
            elif verdict.rounding > 0.8 * self.tol:
                raise Exhausted("u varies too little for float64 to hold it so exactly")
            elif self.timeline and verdict.early > max(s.error for s in verdict.shares):
                self.timeline.extend()
            else:
                self._improve([share.error for share in verdict.shares], self.tol, 0.75)

    def _improve(self, errors: list[float], goal: float, power: float) -> None:
        """Refine the stages whose errors matter, and solve them again."""
        stalled = _stalled(self.errors, 3)
        if stalled and math.hypot(*(share.residual for share in self.verdict.shares)) < 3e-13:
            raise Exhausted("rounding keeps the residual from falling further")
        allowed = 0.9 * goal / math.sqrt(len(errors))
        for stage, share, error in zip(self.stages, self.verdict.shares, errors, strict=True):
            if error >= min(max(allowed, 0.1 * max(errors)), max(errors)):
                enough = stage.retune(share.attention, allowed / error, not power)
                if not enough and not refine(stage, share.attention, allowed / error, power):
                    raise Exhausted("cells cannot be made smaller in float64")
                stage.undecided |= stalled and len(self.errors) % 3 == 1
                stage.undecided |= stage.drift(stage.attempt) > 0
                stage.advance()

    def _look_closer(self) -> bool:
        """Split any cell that overlooks a narrow feature of the data; False if none does."""
        found = False
        for stage, share in zip(self.stages, self.verdict.shares, strict=True):
            solution = stage.attempt.solution
            missed = overlooked(solution, stage.attempt.check, share.attention, self.tol)
            axes: dict[int, list[float]] = {axis: [] for axis in range(self.problem.dimension)}
            if missed and divide(stage, {solution.system.cells[i]: axes for i in missed}):
                if self.best is not None:  # the estimates so far were blind to the feature
                    self.best, self.errors = _doubted(self.best), []
                stage.advance()
                found = True
        return found

    def _settle_flux(self) -> Solution:
        """Refine for the flux as long as that helps, and withhold it if that is not enough."""
        goal, errors = math.sqrt(self.tol), [self.verdict.flux_error]
        solution = self._solution(goal)
        # Where the data barely determine the flux, u is not kept waiting long for it.
        most = 5 * self._unknowns() + 8000 if self._slack() > 1 else math.inf
        with contextlib.suppress(Exhausted):
            while solution.accuracy.flux_refusal and self._slack() * 3e-12 < goal:
                if _stalled(errors, 5) or self._unknowns() > most:
                    break
                shares = self.verdict.shares
                if self.verdict.error > self.tol:
                    self._improve([share.error for share in shares], self.tol, 0.75)
                else:
                    self._improve([share.flux_error for share in shares], goal, 0.0)
                errors.append(self._judge().flux_error)
                if self.verdict.error <= self.tol:
                    solution = self._solution(goal)
        return solution

    def _slack(self) -> float:
        """How far below the residual the data leave the flux undetermined."""
        pairs = zip(self.stages, self.verdict.shares, strict=True)
        return max(share.slack if share.slack == 1 or not s.least_flux else 1 for s, share in pairs)

    def _unknowns(self) -> int:
        return sum(len(w) for stage in self.stages for w in stage.attempt.solution.weights)

    def _require_range(self) -> None:
        if not self.problem.nonlinear:
            return
        stage = self.stages[0]
        u = torch.cat([jets[:, 0, 0] for jets in stage.attempt.check.residual.jets])
        u, (low, high) = u + stage.scales.offset, self.valid
        if (u - u.clip(low, high)).square().mean().sqrt() > 0.1 * self.tol * self.verdict.size:
            self.best = None
            raise Exhausted(
                f"u leaves the range from {low:.4g} to {high:.4g}, beyond which the Nonlinear "
                "data are not finite, or the conductivity is not positive"
            )

    def _require_balance(self) -> None:
        stage = self.stages[0]
        if isinstance(stage, Steady) and stage.surplus:
            (net, gross), (other, _) = stage.surplus
            require_zero_sum(net, other, gross, max(self.tol, 1e-12))

    def _solution(self, flux_goal: float = math.inf) -> Solution:
        verdict, refusal = self.verdict, None
        if verdict.flux_error > flux_goal:
            cause = (
                "along the field it is the anisotropy times a small slope of u, and so may rest on "
                "the last digits of the data, as on field lines that join two Dirichlet walls"
                if self._slack() > 1
                else "refining did not resolve it; it may be singular"
            )
            refusal = (
                f"u meets tol, but the flux has an estimated error of {verdict.flux_error:.1e}, "
                f"above √tol = {flux_goal:.1e}: {cause}"
            )
        jumps = tuple(sorted(self.stages[-1].singularities.corners.jumps))
        accuracy = Accuracy(verdict.error, verdict.flux_error, verdict.imbalance, refusal, jumps)
        field = self.timeline.field() if self.timeline else self.stages[0].attempt.field
        residuals = [stage.attempt.residuals() for stage in self.stages]
        return Solution(field, self.problem.layout, self.problem.duration, accuracy, residuals)

    def _explain(self, reason: str) -> str:
        if self.best is None:
            return f"no solution was reached because {reason}"
        worst = int(np.argmax([share.error for share in self.verdict.shares]))
        attempt, share = self.stages[worst].attempt, self.verdict.shares[worst]
        squares = attempt.check.residual.squares * share.attention
        cell, snapshot = divmod(int(squares.argmax()), squares.shape[1])
        centre = attempt.solution.system.cells[cell].centre
        where = f"x = [{', '.join(f'{c:.4g}' for c in centre)}]"
        if attempt.solution.times is not None:
            where += f", t = {[*attempt.solution.times.tolist(), 0][snapshot]:.3g}"
        return (
            f"the estimated error is {self.best.error_estimate:.1e}, above tol = {self.tol:g}, and "
            f"the solver stopped because {reason}. The residual is concentrated near {where}. If a "
            "coefficient jumps there, state each side as a Material; otherwise loosen tol or raise "
            "max_seconds. The best solution found is this error's .solution"
        )


def _doubted(solution: Solution) -> Solution:
    """A solution with the estimates of one about which nothing is known."""
    accuracy = dataclasses.replace(solution.accuracy, error=1.0, flux_error=1.0)
    return Solution(solution.field, solution.layout, solution.duration, accuracy)


def _stalled(errors: list[float], rounds: int) -> bool:
    """Whether the last few rounds have failed to halve the error."""
    return len(errors) > rounds and min(errors[-rounds:]) > 0.5 * min(errors[:-rounds])
