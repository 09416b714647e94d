"""What the losses for `Diffusion` and `Heat` share: points, conditions and the solution."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._front.solver import assess
from ..._front.solver.corners import Corners
from ..._kernels import Jet
from ..._lsq.derivatives import Pairs, derive
from ..._lsq.streams import compose
from ..._physics import residuals
from ..._physics.ansatz import Trial, library_trial
from ..._physics.classical import conductivity_jump, gradient_flux
from ..._physics.inputs import is_box
from ..._physics.scales import Scales
from ..._physics.solvability import require_balance
from ..._physics.units import Units, depth, located
from ..._problems.conditions import Condition, Dirichlet, Radiation
from ..._problems.conductivity import Conductivity, is_nonlinear
from ..._problems.data import At, Nonlinear, evaluate
from ..._problems.geometry import Box, Layout
from ..._problems.points import Grid, Sampler, Side, is_count
from ..._problems.problems import Diffusion, Heat, Problem
from ..._results.field import Residuals
from ..._results.solution import Solution
from ..._results.trained import TrainedField
from ..terms import Function, Subject, Term
from .base import Loss

Residual = Callable[[At, Jet, slice], Tensor]
MAX_FANS = 16
CONDITIONS = 4.0  # the weight of a scaled condition's mean square against the interior's


class ProblemLoss(Loss):
    """A loss for a problem. `points` and `boundary_points` are those now in use.

    A subclass sets `units` and `trial`, calls `_begin`, and states its interior residual and its
    flux. `scaled` rows are errors in u relative to its spread; otherwise they are as written.
    """

    kinds: tuple[type[Problem], ...]  # the problems that it takes
    units: Units
    trial: Trial
    scaled = True
    weights = {"boundary": CONDITIONS, "initial": CONDITIONS}

    def __init__(self, problem: Problem, seed: int, backend: str, distributed: bool) -> None:
        require_posed(problem, self.kinds, type(self).__name__)
        super().__init__(seed, backend, distributed)
        self.problem, self._side_names = _by_faces(problem)
        self._layout, self._scales = problem.layout, Scales.of(self.problem)

    def solution(self, net: nn.Module) -> Solution:
        """u and its flux in the user's units, from a copy of `net` as it is now."""
        widths = self.inputs, self.outputs
        problem, layers = self.problem, Subject.of(self._fitting(net), widths).layers
        if layers is None:
            raise TypeError(
                "solution takes an MLP, or a Sequential of Linear layers and activations"
            )
        if not all(tensor.isfinite().all() for tensor in layers.tensors):
            raise ValueError(
                "net has parameters that are not finite, so its training diverged; start again "
                "with a lower learning rate"
            )
        field = TrainedField.of(layers, self.trial, problem.domain, self._law())
        if self._undetermined:
            x, w = map(torch.from_numpy, problem.layout.quadrature(*problem.domain.bounds, 0, 32))
            field = replace(field, shift=-(field(x, None)[:, 0] @ w / w.sum()).item())
        evidence = partial(assess, problem, field), partial(self._undrawn._residuals, field)
        jumps = tuple(sorted({self._side_names[side] for side in self._corners.jumps}))
        return Solution(field, self._layout, problem.duration, *evidence, unbounded=jumps)

    def _residuals(self, field: TrainedField) -> list[Residuals]:
        """For pictures: the length of the interior rows at fresh points, and at several times."""
        problem = self.problem
        n, m = (256, 64) if problem.dimension == 1 else (2048, 12)  # points and times
        x = torch.from_numpy(problem.layout.sample(n, self.seed + 2**32))
        points, times = x, x.new_zeros(1)
        if problem.duration is not None:
            times = self.units.clock((torch.arange(m, dtype=x.dtype) + 0.5) / m)
            points = torch.cat([x.repeat_interleave(m, 0), times.repeat(len(x))[:, None]], 1)
        squares = points.new_zeros(len(points))
        for term in self._interior(points):
            jet = compose(field.layers, derive(self._feed, points, term.pairs), term.pairs)
            squares += term.residual(slice(None))(jet).detach().square().sum(1)
        return [Residuals(x, times, squares.sqrt().reshape(len(x), -1))]

    def _law(self) -> Conductivity | None:
        """The conductivity, if the flux cannot be had from the network alone."""
        return self.problem.media[0].conductivity

    def _interior(self, points: Tensor) -> list[Term]:
        raise NotImplementedError

    def _flux(self, at: At, jet: Jet) -> Tensor:
        """σ, from the fields' jet."""
        return gradient_flux(self.problem.media[0].conductivity, at, jet)

    @property
    def _undetermined(self) -> bool:
        """Whether any constant can be added to u; the solution is then the one with zero mean."""
        source = self.problem.media[0].source
        steady = isinstance(self.problem, Diffusion)
        return steady and self.units.floating and not isinstance(source, Nonlinear)

    @cached_property
    def _corners(self) -> Corners:
        return Corners(self.problem, partial(_uniform, self.units.offset))

    def _units(self, flux_scale: float | None = None, local: bool = True) -> Units:
        """The units for a flux scale; by default, the geometric mean of Λ's extremes."""
        scales = self._scales
        mean = math.sqrt(scales.weakest * scales.strongest)
        return Units.of(self.problem, scales, flux_scale or mean, local)

    def _require_smooth(self, contrast: float, remedy: str) -> None:
        """Refuse a conductivity that jumps by more than this factor."""
        jump = conductivity_jump(self.problem, self._scales.offset, math.log(contrast))
        if jump is not None:
            raise ValueError(
                f"the conductivity jumps near x = {jump.tolist()}, by more than the factor of "
                f"{contrast:g} that {type(self).__name__}'s one smooth network can hold; {remedy}"
            )

    def _as_written(self, weights: dict[str, float]) -> None:
        """Feed the network raw coordinates, and scale nothing but by these weights of terms."""
        if self.problem.periodic:
            raise ValueError(
                "problem has Periodic sides, for which a loss as written has no term; use "
                "FoslsLoss, HeatLoss without weights, or solve"
            )
        self.trial, self.scaled, self.weights = Trial(), False, weights

    def _build_in(self, fluxes: int) -> None:
        """Use the library's own trial function."""
        problem, fans = self.problem, set()
        if problem.dimension == 2 and not problem.periodic:
            fans = {tuple(c.site.point.tolist()) for c in self._corners.all if (0, 1) in c.terms}
        if len(fans) > MAX_FANS:
            raise ValueError(
                f"the Dirichlet data jump at {len(fans)} points, and one network is given at most "
                f"{MAX_FANS}; use solve"
            )
        self.trial = library_trial(problem, self.units, fluxes, tuple(sorted(fans)))

    def _reach(self, at: At) -> Tensor:
        """The length that turns a residual into an error in u; it vanishes at a fan."""
        reach, inputs = self.units.reach(at.t), self.trial.inputs
        return reach if inputs is None else reach / (1 + reach * inputs.nearness(at.x))

    def _begin(self, points: Any, boundary_points: Any) -> None:
        problem = self.problem
        if self._undetermined:
            if problem.nonlinear:
                raise ValueError(
                    "no side fixes u, yet the conductivity depends on its level; make a side "
                    "Dirichlet or Robin"
                )
            require_balance(problem)
        self._undrawn = copy.copy(self)  # for solutions to keep, without the rows' gigabytes
        clock = self.units.clock if self.scaled and problem.duration is not None else None
        self._sampler = Sampler(problem.layout, problem.duration, clock)
        self._wanted = points, boundary_points
        self.inputs = self._feed(self._sampler.interior(1, 0)).shape[1]
        self._draw(0)

    def _feed(self, points: Tensor) -> Tensor:
        return self.trial.feed(points)

    def _terms(self, seed: int) -> list[Term]:
        problem, (wanted, edge) = self.problem, self._wanted
        self.points = self._sampler.interior(wanted, seed)
        if is_count(wanted) and self.trial.inputs is not None:
            self.trial.inputs.crowd(self.points)
        n, columns = self.points.shape
        usual = max(2 * len(problem.boundary), round(2 * columns * n ** (1 - 1 / columns)))
        if edge is None:
            edge = wanted if isinstance(wanted, Grid) and is_box(problem) else usual
        sides = self._sampler.boundary(edge, seed)
        penalised = [name for name in problem.boundary if name not in self.trial.meets]
        if missing := [name for name in penalised if name not in sides]:
            raise ValueError(
                f"boundary_points has no point on {missing}, whose conditions would be ignored"
            )
        used = [sides[name].points for name in penalised]
        total = sum(map(len, used))
        terms = self._interior(self.points)
        for name, points in zip(penalised, used, strict=True):
            # Scaled, a short side counts as much as a long one: it may be all that holds u.
            share = 1 / len(used) if self.scaled else len(points) / total
            terms.append(replace(self._side(problem.boundary[name], sides[name]), share=share))
        self.boundary_points = torch.cat([self.points[:0], *(s.points for s in sides.values())])
        if isinstance(problem, Heat) and "initial" not in self.trial.meets:
            self.initial_points = self._sampler.initial(edge, usual, seed)
            terms.append(self._initial(problem, self.initial_points))
        return terms

    def _term(
        self,
        names: tuple[str, ...],
        points: Tensor,
        residual: Residual,
        linear: bool,
        pairs: Pairs = (),
    ) -> Term:
        """The term for a residual of the fields, [N] or [N, R]."""
        problem, trial, offset = self.problem, self.trial, self.units.offset
        factor = points.new_full((1,), 1 / self.units.spread if self.scaled else 1.0)
        if self.scaled and problem.duration is not None:
            factor = factor * self.units.importance(points[:, -1]).sqrt()
        factor = factor.expand(len(points))[:, None]

        def of_network(block: slice) -> Function:
            at, lift = located(problem, points[block], offset), trial.lift(points[block], pairs)
            return lambda jet: residual(at, lift(jet), block).reshape(len(at.x), -1) * factor[block]

        weight = self.weights.get(names[0], 1.0)
        return Term(names, points, of_network, pairs, linear, weight)

    @property
    def _linear_inside(self) -> bool:
        medium = self.problem.media[0]
        return not (is_nonlinear(medium.conductivity) or isinstance(medium.source, Nonlinear))

    def _side(self, condition: Condition, side: Side) -> Term:
        dirichlet = isinstance(condition, Dirichlet)

        def residual(at: At, jet: Jet, block: slice) -> Tensor:
            u, normals = jet.value[:, 0], side.normals[block]
            inflow = u if dirichlet else (self._flux(at, jet) * normals).sum(1)
            if not self.scaled:
                return residuals.misfit(condition, at, u, inflow)[0]
            # Through the face of a thin body, a little flux changes u a lot.
            reach = self._reach(at)
            length = reach**2 / torch.minimum(reach, depth(self.problem, normals) / 2)
            return residuals.boundary(condition, at, u, inflow, length, self.units.flux_scale(at.x))

        law = self._law()
        through_law = not dirichlet and law is not None and is_nonlinear(law)
        linear = not (isinstance(condition, Radiation) or through_law)
        return self._term(("boundary",), side.points, residual, linear)

    def _initial(self, problem: Heat, points: Tensor) -> Term:
        def residual(at: At, jet: Jet, block: slice) -> Tensor:
            return jet.value[:, 0] - evaluate(problem.initial, "initial", At(at.x))

        return self._term(("initial",), points, residual, linear=True)


def require_posed(problem: Any, kinds: tuple[type[Problem], ...], name: str) -> None:
    """Refuse what the one network of the loss or function `name` cannot solve."""
    if not isinstance(problem, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"problem must be a {wanted} for {name}, got {problem!r:.80}")
    if problem.materials:
        raise ValueError(
            f"problem has materials, between which u kinks and the flux jumps; the one smooth "
            f"network of {name} cannot hold that, so use solve, which gives each its own"
        )


def _uniform(u: float, x: Tensor) -> Tensor:
    return x.new_full((len(x),), u)


def _by_faces(problem: Problem) -> tuple[Problem, dict[str, str]]:
    """The problem with a box's sides called xmin, xmax, …, and the user's name for each side.

    Trial functions find a box's faces by those names.
    """
    domain = problem.domain
    if is_box(problem) and (box := Box(*domain.bounds)).sides != domain.sides:
        names = dict(zip(box.sides, domain.tree[0].shape.names, strict=True))
        renamed = copy.copy(problem)
        renamed.domain, renamed.layout = box, Layout(box)
        renamed.boundary = {face: problem.boundary[name] for face, name in names.items()}
        return renamed, names
    return problem, {side: side for side in domain.sides}
