"""The steady problem: one least-squares solve, or damped Gauss-Newton if it is nonlinear."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import torch
from torch import Tensor

from ..._results.patchwork import Patchwork
from .check import Check, Snapshots
from .operator import Operator
from .resources import Diverged
from .singularities import Singularities
from .stage import Attempt, Stage
from .system import System

ONE = torch.ones(1, dtype=torch.float64)


class Steady(Stage):
    """`surplus` is the net heat that each twin had to drain, if nothing fixes the level of u."""

    def revisit(self, operator: Operator, t: Tensor | None) -> Patchwork:
        if self.problem.nonlinear:
            return field(self._iterate(operator)[0])
        return field(equilibrium(self.system(operator)))

    def _attempt(self, operator: Operator) -> Attempt:
        solution = None
        if self.problem.nonlinear:
            solution, operator = self._iterate(operator)
        twin = equilibrium(self.system(operator, coarser=1))
        twin.system.release()
        solution = solution or equilibrium(self.system(operator))
        self.surplus = [surplus(s.system) for s in (solution, twin) if s.system.floating]
        return Attempt(field(solution), solution, Check.of(solution, twin), ONE, ONE, ONE == 0)

    def _iterate(self, operator: Operator) -> tuple[Snapshots, Operator]:
        """Gauss-Newton from the last solution or, at first, from u = offset: a linear guess."""
        blend = Blend(((1.0, self.attempt.field),) if hasattr(self, "attempt") else ())
        operator = dataclasses.replace(operator, state=blend)
        if blend.terms:
            found = Singularities(self.problem, operator.u)
            self.singularities = found if self.singularities.dormant else found.awake()
        system = self.system(operator)
        misfit = _misfit(system)
        for _ in range(60):
            solution = equilibrium(system)
            x = torch.cat([part.interior.x for part in system.parts])
            u = field(solution)(x)[:, 0]
            change = (u - system.operator.u(x)).square().mean().sqrt()
            if change <= max(
                0.1 * self.tol * u.std().item(), 0.03 * misfit, 1e-13 * u.abs().max().item()
            ):
                return solution, dataclasses.replace(
                    operator, state=Blend(((1.0, field(solution)),))
                )
            system.release()
            # The rows' scales move with u, so the misfit need not fall: shorten the step only
            # while that pays.
            best: tuple[float, Blend, System] | None = None
            for step in 3.0 ** -np.arange(20):
                trial = blend.towards(field(solution), step)
                candidate = self.system(dataclasses.replace(operator, state=trial))
                new = _misfit(candidate)
                if best is not None and best[0] < 2 * misfit and not new < 0.7 * best[0]:
                    break
                best = new, trial, candidate
                if new < 0.5 * misfit:
                    break
            assert best is not None
            misfit, blend, system = best
        raise Diverged("Gauss-Newton does not settle: the problem may have no steady state")


@dataclasses.dataclass(frozen=True, eq=False)
class Blend:
    """A combination of fields, which may lie on different partitions."""

    terms: tuple[tuple[float, Patchwork], ...]

    def __call__(self, x: Tensor) -> Tensor:
        jets = x.new_zeros(len(x), 1 + x.shape[1], 1 + x.shape[1])
        for share, term in self.terms:
            jets += share * term.mosaic.jets(x, term.weights, True)[..., 0]
        return jets

    def towards(self, goal: Patchwork, step: float) -> Blend:
        kept = [(share * (1 - step), term) for share, term in self.terms if step < 1]
        return Blend((*kept, (step, goal)))


def field(solution: Snapshots) -> Patchwork:
    system = solution.system
    return Patchwork(system.mosaic, tuple(solution.weights), system.operator.scales.offset)


def equilibrium(system: System) -> Snapshots:
    """The least-squares solution; of zero mean, with any surplus drained evenly, if it floats."""
    targets = [[block.target(None) for block in part.blocks] for part in system.parts]
    if not system.floating:
        return Snapshots(system, system.solve(targets))
    interiors = [part.interior for part in system.parts]
    volume = sum(block.w.sum().item() for block in interiors)
    drain = surplus(system)[0] / volume
    for block, target in zip(interiors, targets, strict=True):
        target[0][:, 0, 0] -= block.rate * drain
    weights = system.solve(targets)
    total = sum(
        part.interior.w @ part.patch.jets(part.interior.x, w, False)[:, 0, 0, 0]
        for part, w in zip(system.parts, weights, strict=True)
    )
    for w in weights:
        w[0] -= total / volume + system.operator.scales.offset  # the first sine is the constant
    return Snapshots(system, weights, memory=lambda x: x.new_full((len(x), 1), -drain))


def surplus(system: System) -> tuple[float, float]:
    """The net heat that source and sides bring in, and the gross."""
    heat = torch.cat([-b.heat * b.b[:, 0] for part in system.parts for b in part.blocks])
    return heat.sum().item(), heat.abs().sum().item()


def _misfit(system: System) -> float:
    """The nonlinear residual of the state that a system is linearised about."""
    total = 0.0
    for block in (block for part in system.parts for block in part.blocks):
        jets = system.operator.about(block.x)[:, None, : block.a.shape[2]]
        total += ((block.a * jets).sum((2, 3)) - block.b).square().sum().item()
    return math.sqrt(total)
