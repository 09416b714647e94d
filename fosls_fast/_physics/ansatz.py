"""Trial functions G + D·net(inputs), and the library's own G and D."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._kernels import Jet
from .._lsq.derivatives import Pairs, derive, derive_compiled, product
from .._problems.data import At, evaluate
from .._problems.problems import Heat, Problem
from .differences import find_jump, strictly_in
from .fronts import Front, fronts
from .inputs import Fans, Inputs, is_box, quenched_sides
from .series import Series
from .survey import Survey
from .units import Units
from .walls import Wall, walls

MOST_SWITCHES = 32  # each takes two inputs


@dataclass(frozen=True, eq=False)
class Trial:
    """The fields G + D·net(inputs(p)) at points p. With neither part given, net(p) itself.

    `form(p)` is G beside D, [N, 2 O]. `meets` names the sides whose conditions hold whatever
    the network, and holds "initial" if the initial condition does.
    """

    inputs: Inputs | None = None
    form: Callable[[Tensor], Tensor] | None = None
    meets: tuple[str, ...] = ()

    def feed(self, points: Tensor) -> Tensor:
        """The network's inputs."""
        return points if self.inputs is None else self.inputs(points)

    def values(self, points: Tensor, outputs: Tensor) -> Tensor:
        """The fields, from the network's outputs."""
        if self.form is None:
            return outputs
        g, d = self.form(points).chunk(2, 1)
        return g + d * outputs

    def lift(self, points: Tensor, pairs: Pairs, often: bool = False) -> Callable[[Jet], Jet]:
        """The function from the network's jet at points to the fields' jet.

        If that is wanted `often`, the library's own form is compiled.
        """
        if self.form is None:
            return lambda jet: jet
        way = derive_compiled if often and isinstance(self.form, Form) else derive
        halves = [part.chunk(2, 1) for part in way(self.form, points, pairs)]
        g, d = (Jet(*parts) for parts in zip(*halves, strict=True))
        return lambda jet: Jet(*map(torch.add, g, product(d, jet, pairs)))


@dataclass(frozen=True, eq=False)
class Form:
    """The library's G and D, for u and then `fluxes` components of σ.

    With an initial state f built in, u = φ f + (1 - φ)(offset + spread·net) for a φ(t) that
    falls from 1 to 0, so that the network need not cancel f for ever after. Walls add their
    layers and then, in a shape of their own, whatever their data still lack.
    """

    units: Units
    fluxes: int = 0
    initial: Series | None = None
    walls: tuple[Wall, ...] = ()
    fronts: tuple[Front, ...] = ()
    inputs: Inputs | None = None

    def __call__(self, points: Tensor) -> Tensor:
        units, x, t = self.units, points[:, 0], points[:, -1]
        g, flux = torch.full_like(t, units.offset), torch.zeros_like(t)
        d = torch.full_like(t, units.spread)
        if self.initial is not None:
            g = g + self._memory(t) * (self.initial(points[:, :-1]) - units.offset)
            d = d * (1 - self._memory(t))
        for conductivity, value, slope in self._layers(x, t):
            g, flux = g + value, flux + conductivity * slope
        for wall, other in zip(self.walls, self.walls[::-1], strict=True):
            if wall.data is not None:
                g = g + wall.shape(x, other) * (wall.data(t[:, None]) - self._reached(wall, t))
                if wall.dirichlet:  # D vanishes here, and is flat at the far end
                    d = d * (1 - ((x - wall.far) / (wall.x - wall.far)) ** 2)
        steepness = [torch.full_like(t, 1 / units.scale)] * self.fluxes
        if self.fluxes and self.inputs is not None:
            shrinking = self.inputs.shrinking(t) if self.inputs.fluxes else 1.0
            steepness = [each * shrinking + self.inputs.nearness(points) for each in steepness]
            for i, eta, width in self.inputs.layers(points):  # whose flux grows like 1/√t
                steepness[i] = steepness[i] + torch.exp(-(eta**2)) / width
        size = units.flux_scale(points[:, : self.fluxes]) * units.spread if self.fluxes else 0
        sizes = [size * each for each in steepness]
        return torch.stack([g, *[flux] * self.fluxes, d, *sizes], 1)

    def _memory(self, t: Tensor) -> Tensor:
        return torch.exp(-t / self.units.pace)

    def _layers(self, x: Tensor, t: Tensor) -> Iterator[tuple[float, Tensor, Tensor]]:
        """The conductivity, value and slope of each singular part of G."""
        for wall in self.walls:
            yield wall.conductivity, *wall.layer(x, t)
        for front in self.fronts:
            fade = torch.exp(-((t / self.units.pace) ** 2))  # flat while the front is sharp
            value, slope = front.layer(x, t)
            yield front.conductivity, fade * value, fade * slope

    def _reached(self, wall: Wall, t: Tensor) -> Tensor:
        """The value or slope at a wall of G without its shapes."""
        x = t.new_full((1,), wall.x)
        total = t.new_zeros(())
        for _, value, slope in self._layers(x, t):
            total = total + (value if wall.dirichlet else slope)
        level = self.units.offset * wall.dirichlet
        if self.initial is not None:
            f = self.initial if wall.dirichlet else self.initial.derivative(0)
            total = total + self._memory(t) * (f(x[:, None]) - level)
        return level + total


def library_trial(problem: Problem, units: Units, fluxes: int, fans: Fans, survey: Survey) -> Trial:
    """The trial function that meets as many of a problem's conditions as can be built in.

    Without flux outputs a rod's Neumann ends are among them, through inputs that are flat there.
    """
    meets = [f"{'xyz'[axis]}{end}" for axis in problem.periodic for end in ("min", "max")]
    rod = problem.dimension == 1 and _is_plain_box(problem)
    inner = fronts(problem) if isinstance(problem, Heat) and rod and not problem.periodic else ()
    if isinstance(problem, Heat):
        _require_continuous(problem, inner, units)
    end = problem.duration or 0.0
    switches = tuple(t for t in survey.jumps.tolist() if 1e-9 * end < t < end) or None
    if switches and len(switches) > MOST_SWITCHES:
        raise ValueError(
            f"the data switch {len(switches)} times, and one network is given at most "
            f"{MOST_SWITCHES}; use solve"
        )
    if not isinstance(problem, Heat) or not _is_plain_box(problem):
        inputs = replace(Inputs.of(problem, units), fans=fans, switches=switches)
        return Trial(inputs, Form(units, fluxes, inputs=inputs), tuple(meets))
    quenched = [] if rod else quenched_sides(problem, units.conductivity, 1e-4 * units.spread)
    initial = None if quenched else _initial(problem, inner, units, survey)
    times = (survey.times[1:] + survey.times[:-1]) / 2
    ends = walls(problem, initial, inner, units.spread, not fluxes, times) if rod else ()
    built = [wall for wall in ends if wall.data is not None]
    flat = [wall.side for wall in built if not wall.dirichlet]
    inputs = replace(
        Inputs.of(problem, units, flat, quenched), fluxes=fluxes > 0, fans=fans, switches=switches
    )
    meets += [wall.side for wall in built] + ["initial"] * (initial is not None)
    return Trial(inputs, Form(units, fluxes, initial, ends, inner, inputs), tuple(meets))


def _is_plain_box(problem: Problem) -> bool:
    return is_box(problem) and not problem.materials


def _remainder(problem: Heat, inner: tuple[Front, ...], x: Tensor) -> Tensor:
    """The initial state less its fronts."""
    sharp = (torch.where(x[:, 0] > f.x, f.jump + f.kink * (x[:, 0] - f.x), 0) for f in inner)
    return evaluate(problem.initial, "initial", At(x)) - sum(sharp)


def _require_continuous(problem: Heat, inner: tuple[Front, ...], units: Units) -> None:
    sides = (
        []
        if _is_plain_box(problem)
        else quenched_sides(problem, units.conductivity, units.spread / 50)
    )
    if sides:
        raise ValueError(
            f"initial differs from the value that {sides} impose, and except on a box of one "
            "material a smooth network would lose heat through that layer unseen; use solve"
        )
    if not callable(problem.initial):
        return
    jump = find_jump(
        lambda x: (_remainder(problem, inner, x)[:, None] - units.offset) / units.spread,
        lambda x: strictly_in(problem.domain, x),
        torch.from_numpy(problem.layout.sample(1024, 0)),
        0.02,
    )
    if jump is not None:
        raise ValueError(
            f"initial jumps near x = {jump.tolist()}, and a smooth network would lose heat there "
            "unseen; use solve, or smooth the jump"
        )


def _initial(
    problem: Heat, inner: tuple[Front, ...], units: Units, survey: Survey
) -> Series | None:
    """The initial state less its fronts as a series, if that is smooth and periodic as asked."""
    lo, hi = (bound.tolist() for bound in problem.domain.bounds)
    series = Series.fit(lambda x: _remainder(problem, inner, x), lo, hi, survey.boxes.mean(1))
    if series is None:
        return None
    for axis in problem.periodic:
        near, far = (torch.from_numpy(problem.layout.sample(64, 0)) for _ in range(2))
        near[:, axis], far[:, axis] = lo[axis], hi[axis]
        for f, length in ((series, 1.0), (series.derivative(axis), units.length)):
            if (f(near) - f(far)).abs().max() * length > 1e-6 * units.spread:
                return None
    return series
