"""What the losses for `Diffusion` and `Heat` share: points, conditions and the solution."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..._kernels import Jet
from ..._lsq.derivatives import Pairs
from ..._physics import residuals
from ..._physics.ansatz import Trial, library_trial
from ..._physics.classical import conductivity_jump, gradient_flux
from ..._physics.inputs import Fans, is_box
from ..._physics.scales import Scales
from ..._physics.solvability import require_balance
from ..._physics.survey import Survey
from ..._physics.units import Units, depth, located
from ..._problems.conditions import Condition, Dirichlet, Radiation
from ..._problems.conductivity import Conductivity, is_nonlinear
from ..._problems.conductivity import parts as pieces
from ..._problems.data import At, Nonlinear, call, evaluate, on_cpu
from ..._problems.geometry import Box, Layout
from ..._problems.geometry.rules import groups
from ..._problems.points import Sampler
from ..._problems.problems import Diffusion, Heat, Problem
from ..._problems.subdomains import Subdomains
from ..._results.field import Field, Residuals
from ..._results.solution import Solution
from ..._results.trained import PiecewiseField, TrainedField, snapshot
from .. import solver
from ..terms import Function, Subject, Term, UserTerm
from . import custom
from .base import Loss
from .collocation import Collocation, Group
from .features import TOL, Features, is_rough
from .lumped import lumped_units
from .model import Model, Part

Rows = Callable[..., Tensor]  # of (at, normals, a jet of the fields of each part)
MAX_FANS = 16
MAX_SUBDOMAINS = 32  # each takes outputs of its own
CONDITIONS = 4.0  # the weight of a scaled condition's mean square against the interior's


class Equation(NamedTuple):
    """A part's interior rows, with a name for each or one for all."""

    names: tuple[str, ...]
    rows: Callable[[At, Jet], Tensor]
    pairs: Pairs = ()


class ProblemLoss(Loss):
    """A loss for a problem. `points` and `boundary_points` are those now in use.

    A subclass calls `_begin` with its parts, and states its interior residual and its flux.
    `scaled` rows are errors in u relative to its spread; otherwise they are as written.
    """

    kinds: tuple[type[Problem], ...]  # the problems that it takes
    scaled = True
    _defaults = dict.fromkeys(["boundary", "initial", "interface"], CONDITIONS)  # of weights

    def __init__(
        self,
        problem: Problem,
        residuals: Mapping[str, custom.Residual] | None,
        seed: int,
        backend: str,
        distributed: bool,
    ) -> None:
        require_kind(problem, self.kinds, type(self).__name__)
        super().__init__(seed, backend, distributed)
        self.residuals = {} if residuals in (None, {}) else custom.checked(residuals)
        self.problem, self._side_names = _by_faces(problem)
        self._layout, self._scales = problem.layout, Scales.of(self.problem)
        self._subdomains = Subdomains(self.problem.layout)
        if len(self._subdomains) > MAX_SUBDOMAINS:
            raise ValueError(
                f"the materials make {len(self._subdomains)} pieces, and one network is given at "
                f"most {MAX_SUBDOMAINS}; use solve"
            )
        _require_repeating(self.problem, self._subdomains)
        self._survey = Survey.of(self.problem, TOL)

    def model(self, net: nn.Module) -> nn.Module:
        """A module from the user's points [N, D] to u [N, 1], which shares the parameters of `net`.

        It is differentiable in them and in the points.
        """
        net, rule = self._fitting(net), self._rule if self._undetermined else None
        Subject.of(net, (self.inputs, self.outputs))  # refuses the wrong widths
        return Model(net, self._feed, self._parts, self._subdomains, rule)

    @on_cpu()
    def solution(self, net: nn.Module) -> Solution:
        """u and its flux in the user's units, from a copy of `net` as it is now."""
        problem, net = self.problem, self._fitting(net)  # one rank may do this alone
        Subject.of(net, (self.inputs, self.outputs))
        net = snapshot(net)
        if not all(tensor.isfinite().all() for tensor in net.parameters()):
            raise ValueError(
                "net has parameters that are not finite, so its training diverged; start again "
                "with a lower learning rate"
            )
        fields = [
            TrainedField.of(net, part.columns, part.trial, problem.domain, self._law(part))
            for part in self._parts
        ]
        field = self._joined(fields)
        if self._undetermined:
            x, w = self._rule
            shift = -(field.u(x, None)[:, 0] @ w / w.sum()).item()
            field = self._joined([replace(each, shift=shift) for each in fields])
        evidence = partial(solver.assess, problem, field), partial(self._undrawn._misfits, net)
        jumps = tuple(sorted({self._side_names[side] for side in self._jumps[1]}))
        return Solution(field, self._layout, problem.duration, *evidence, unbounded=jumps)

    def _joined(self, fields: list[TrainedField]) -> Field:
        return PiecewiseField(self._layout, tuple(fields)) if len(fields) > 1 else fields[0]

    @on_cpu()
    def _misfits(self, net: nn.Module) -> list[Residuals]:
        """For pictures: the length of the interior rows at fresh points, and at several times."""
        problem = self.problem
        n, m = (256, 64) if problem.dimension == 1 else (2048, 12)  # points and times
        x = torch.from_numpy(problem.layout.sample(n, self.seed + 2**32))
        points, times = x, x.new_zeros(1)
        if problem.duration is not None:
            times = self._units.clock((torch.arange(m, dtype=x.dtype) + 0.5) / m)
            points = torch.cat([x.repeat_interleave(m, 0), times.repeat(len(x))[:, None]], 1)
        rows = torch.cat([*self._rows(net, self._terms_at(points)).values()], 1)
        return [Residuals(x, times, rows.norm(dim=1).to(x).reshape(len(x), -1))]

    # What a subclass states.

    def _equation(self, part: Part) -> Equation | None:
        raise NotImplementedError

    def _flux(self, part: Part, at: At, jet: Jet) -> Tensor:
        """σ, from the fields' jet."""
        return gradient_flux(part.medium.conductivity, at, jet)

    def _law(self, part: Part) -> Conductivity | None:
        """The conductivity, if the flux cannot be had from the network alone."""
        return part.medium.conductivity

    # What a subclass builds its parts with.

    def _measure(self, flux_scale: float | None = None, local: bool = True) -> list[Units]:
        """The units of each subdomain, for a flux scale S that lies between Λ's extremes: by
        default at their geometric mean. Unless `local`, S is the same everywhere."""
        weakest, strongest = self._scales.weakest, self._scales.strongest
        scale = flux_scale or math.sqrt(weakest * strongest)
        if self.problem.materials:
            exponent = math.log(scale / weakest) / (math.log(strongest / weakest) or 1.0)
            exponent = min(max(exponent, 0), 1)
            units = lumped_units(self.problem, self._subdomains, self._scales, exponent)
            units = units if local else [replace(each, conductivity=scale) for each in units]
        else:
            units = [Units.of(self.problem, self._scales, scale, local)]
        # Those estimates rest on a few hundred points, which may all miss a heater.
        found = solver.mean_and_spread(self.problem) if is_rough(self._survey) else None
        if found and not 1 / 10 < found[1] / units[0].spread < 10:
            units = [replace(each, offset=found[0], spread=found[1]) for each in units]
        return units

    def _require_smooth(self, contrast: float, remedy: str = "") -> None:
        """Refuse a conductivity that jumps by more than this factor inside a material."""
        jump = conductivity_jump(
            self.problem, self._subdomains, self._scales.offset, math.log(contrast)
        )
        if jump is not None:
            raise ValueError(
                f"the conductivity jumps near x = {jump.tolist()}, by more than the factor of "
                f"{contrast:g} that a smooth output of {type(self).__name__} can hold; give the "
                f"two parts as materials to solve, or to this loss{remedy}"
            )

    def _as_written(self, weights: dict[str, float]) -> list[Trial]:
        """Feed the network raw coordinates, and scale nothing but by these weights of terms."""
        if self.problem.periodic:
            raise ValueError(
                "problem has Periodic sides, for which a loss as written has no term; use "
                "FoslsLoss, HeatLoss without weights, or solve"
            )
        self.scaled, self._defaults = False, weights
        return [Trial()] * len(self._subdomains)

    def _built_in(self, units: list[Units], fluxes: int) -> list[Trial]:
        """The library's own trial functions."""
        problem = self.problem
        fans = self._jumps[0] if problem.dimension == 2 and not problem.periodic else ()
        if len(fans) > MAX_FANS:
            raise ValueError(
                f"the Dirichlet data jump at {len(fans)} points, and one network is given at most "
                f"{MAX_FANS}; use solve"
            )
        trial = library_trial(problem, _quickest(units), fluxes, fans, self._survey)
        return [replace(trial, form=replace(trial.form, units=each)) for each in units]  # type: ignore[type-var]

    def _parted(self, units: list[Units], trials: list[Trial], fields: int) -> list[Part]:
        """A part for each subdomain, with this many outputs."""
        media = [self.problem.media[region] for region in self._subdomains.regions]
        return [
            Part(medium, units[k], trials[k], slice(k * fields, (k + 1) * fields))
            for k, medium in enumerate(media)
        ]

    def _begin(self, parts: list[Part], points: Any, boundary_points: Any) -> None:
        problem, self._parts = self.problem, parts
        self._units, self._trial = _quickest([part.units for part in parts]), parts[0].trial
        if self._undetermined:
            if problem.nonlinear:
                raise ValueError(
                    "no side fixes u, yet the conductivity depends on its level; make a side "
                    "Dirichlet or Robin"
                )
            require_balance(problem)
        clock = self._units.clock if self.scaled and problem.duration is not None else None
        self._sampler = Sampler(problem.layout, problem.duration, clock)
        self.inputs = self._feed(self._sampler.interior(1, 0)).shape[1]
        self.outputs = parts[-1].columns.stop
        self._undrawn = copy.copy(self)  # for solutions to keep, without the rows' gigabytes
        self._undrawn.residuals, self._undrawn._weights = {}, {}
        units = self._units if self.scaled else None
        features = Features(problem, self._survey, self._scales.offset, self._units.spread)
        self._collocation = Collocation(
            problem,
            self._subdomains,
            self._sampler,
            features,
            self._trial,
            units,
            points,
            boundary_points,
        )
        self._draw(0)

    @property
    def _undetermined(self) -> bool:
        """Whether any constant can be added to u; the solution is then the one with zero mean."""
        tied = self.residuals or any(isinstance(p.medium.source, Nonlinear) for p in self._parts)
        return isinstance(self.problem, Diffusion) and self._units.floating and not tied

    @cached_property
    def _rule(self) -> tuple[Tensor, Tensor]:
        x, w = (
            torch.from_numpy(np.concatenate(a)) for a in zip(*self._subdomains.rules, strict=True)
        )
        return x, w

    @cached_property
    def _jumps(self) -> tuple[Fans, set[str]]:
        return solver.dirichlet_jumps(self.problem, self._scales.offset)

    # The terms.

    def _feed(self, points: Tensor) -> Tensor:
        return self._trial.feed(points)

    def _terms(self, seed: int) -> list[Term | UserTerm]:
        parts, drawn, conditions = self._parts, self._collocation.draw(seed), self.problem.boundary
        self.points, self.boundary_points = _all_points(drawn.interior), drawn.boundary
        if drawn.initial:
            self.initial_points = _all_points(drawn.initial)
        terms = [term for k, at in drawn.interior.items() if (term := self._interior(parts[k], at))]
        terms += [
            self._side(parts[k], conditions[name], at) for (k, name), at in drawn.sides.items()
        ]
        terms += [
            self._interface(parts[a], parts[b], at) for (a, b), at in drawn.interfaces.items()
        ]
        terms += [self._initial(parts[k], at) for k, at in drawn.initial.items()]
        return [*terms, *self._own_terms(seed, {name for term in terms for name in term.names})]

    def _own_terms(self, seed: int, taken: set[str]) -> list[UserTerm]:
        """The user's residuals, which see u."""
        if clash := taken & set(self.residuals):
            raise ValueError(
                f"residuals has the name {min(clash)!r}, which is one of the loss's own"
            )
        before = {t.names[0]: t for t in self.objective.terms} if "objective" in vars(self) else {}
        terms = [
            custom.term(name, residual, seed, self.model, before.get(name))
            for name, residual in self.residuals.items()
        ]
        for term in terms:
            for group in term.groups:
                self._sampler.given(group, f"the points of residual {term.names[0]!r}")
        # The choice of a subdomain runs in NumPy, which the kernels cannot follow.
        plain = len(self._parts) == 1
        return terms if plain else [replace(term, backend="reference") for term in terms]

    def _terms_at(self, x: Any) -> Sequence[tuple[Term | UserTerm, Any]]:
        points, terms = self._sampler.given(x, "x"), list[tuple[Term | UserTerm, Any]]()
        found = self._subdomains.locate(points[:, : self.problem.dimension].numpy())
        for k, index in groups(found):
            if term := self._interior(self._parts[k], Group.even(points[index])):
                terms.append((term, index))
        if self.residuals:
            terms += custom.terms_at(self.residuals, self.objective.terms, points)
        return terms

    def _term(
        self,
        names: tuple[str, ...],
        group: Group,
        parts: Sequence[Part],
        rows: Rows,
        linear: bool,
        pairs: Pairs = (),
    ) -> Term:
        """The term for rows [N] or [N, R]."""
        problem, units, (points, normals, mass) = self.problem, self._units, group
        factor = (mass / mass.mean()).sqrt()[:, None] / (units.spread if self.scaled else 1.0)
        often = self._redrawn and self.backend != "reference"

        def of_network(block: Any) -> Function:
            at = located(problem, points[block], units.offset)
            lifts = [part.lift(points[block], pairs, often) for part in parts]

            def function(jet: Jet) -> Tensor:
                result = rows(at, normals[block], *(lift(jet) for lift in lifts))
                return result.reshape(len(result), -1) * factor[block]

            return function

        weight = self._defaults.get(names[0], 1.0)
        watch = None if linear else self._watch(parts, points)
        more = mass.sum().item(), self._trial.inputs, often, watch
        return Term(names, points, of_network, pairs, linear, weight, *more)

    def _watch(self, parts: Sequence[Part], points: Tensor) -> Callable[[], list[Any]] | None:
        """The parts' nonlinear data at a few points, over the range of u."""
        data = [d for p in parts for d in (p.medium.source, *pieces(p.medium.conductivity))]
        if not (nonlinear := [datum for datum in data if isinstance(datum, Nonlinear)]):
            return None
        at = located(self.problem, points[:: math.ceil(len(points) / 64)])
        across = torch.linspace(-1, 1, len(at.x), dtype=points.dtype)
        at = at._replace(u=self._units.offset + self._units.spread * across)
        return lambda: [call(datum, "Nonlinear", at).numpy().tobytes() for datum in nonlinear]

    def _interior(self, part: Part, group: Group) -> Term | None:
        if (equation := self._equation(part)) is None:
            return None
        (names, rows, pairs), medium = equation, part.medium
        linear = not (is_nonlinear(medium.conductivity) or isinstance(medium.source, Nonlinear))
        return self._term(names, group, [part], lambda at, _, j: rows(at, j), linear, pairs)

    def _has_linear_flux(self, part: Part) -> bool:
        law = self._law(part)
        return law is None or not is_nonlinear(law)

    def _side(self, part: Part, condition: Condition, group: Group) -> Term:
        dirichlet = isinstance(condition, Dirichlet)

        def rows(at: At, normals: Tensor, jet: Jet) -> Tensor:
            u = jet.value[:, 0]
            inflow = u if dirichlet else (self._flux(part, at, jet) * normals).sum(1)
            if not self.scaled:
                return residuals.misfit(condition, at, u, inflow)[0]
            # Through the face of a thin body, a little flux changes u a lot.
            reach = part.reach(at)
            length = reach**2 / torch.minimum(reach, depth(self.problem, normals) / 2)
            return residuals.boundary(condition, at, u, inflow, length, part.units.flux_scale(at.x))

        linear = dirichlet or (self._has_linear_flux(part) and not isinstance(condition, Radiation))
        return self._term(("boundary",), group, [part], rows, linear)

    def _interface(self, a: Part, b: Part, group: Group) -> Term:
        """The jumps in u and in the normal flux. The side that carries heat off more easily
        decides how much a jump in the flux changes u."""

        def rows(at: At, normals: Tensor, left: Jet, right: Jet) -> Tensor:
            flux = ((self._flux(a, at, left) - self._flux(b, at, right)) * normals).sum(1)
            if self.scaled:
                flux = flux * torch.minimum(*(p.reach(at) / p.units.conductivity for p in (a, b)))
            return torch.stack([left.value[:, 0] - right.value[:, 0], flux], 1)

        linear = self._has_linear_flux(a) and self._has_linear_flux(b)
        return self._term(("interface",), group, [a, b], rows, linear)

    def _initial(self, part: Part, group: Group) -> Term:
        assert isinstance(self.problem, Heat)
        initial = self.problem.initial

        def rows(at: At, normals: Tensor, jet: Jet) -> Tensor:
            return jet.value[:, 0] - evaluate(initial, "initial", At(at.x))

        return self._term(("initial",), group, [part], rows, linear=True)


def require_kind(problem: Any, kinds: tuple[type[Problem], ...], name: str) -> None:
    if not isinstance(problem, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"problem must be a {wanted} for {name}, got {problem!r:.80}")


def _require_repeating(problem: Problem, subdomains: Subdomains) -> None:
    """Periodic inputs join each output to itself, so a subdomain must meet itself at the seam."""
    for axis in problem.periodic if len(subdomains) > 1 else ():
        for (k, side), face in subdomains.faces.items():
            if side in (f"{'xyz'[axis]}min", f"{'xyz'[axis]}max"):
                across = face.x.copy()
                across[:, axis] = problem.domain.bounds[str(side).endswith("min")][axis]
                if (subdomains.locate(across) != k).any():
                    raise ValueError(
                        f"different pieces of material meet across the Periodic side {side!r}, "
                        "which one network cannot join; use solve"
                    )


def _all_points(kind: dict[int, Group]) -> Tensor:
    return torch.cat([group.points for group in kind.values()]) if len(kind) > 1 else kind[0].points


def _quickest(units: Sequence[Units]) -> Units:
    """The units that the inputs and the times go by."""
    return min(units, key=lambda each: each.pace)


def _by_faces(problem: Problem) -> tuple[Problem, dict[str, str]]:
    """The problem with a box's sides called xmin, xmax, …, and the user's name for each side.

    Trial functions find a box's faces by those names.
    """
    domain = problem.domain
    if is_box(problem) and (box := Box(*domain.bounds)).sides != domain.sides:
        names = dict(zip(box.sides, domain.tree[0].shape.names, strict=True))
        renamed = copy.copy(problem)
        renamed.domain, renamed.layout = box, Layout(box, problem.layout.regions)
        renamed.boundary = {face: problem.boundary[name] for face, name in names.items()}
        return renamed, names
    return problem, {side: side for side in domain.sides}
