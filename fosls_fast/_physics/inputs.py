"""What a network is fed in place of raw coordinates."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from .._problems.conditions import Periodic
from .._problems.data import At, evaluate
from .._problems.geometry import Box
from .._problems.problems import Heat, Problem
from .fronts import penetration
from .residuals import misfit
from .units import Units

BIOT = 3  # the h·thickness/λ beyond which a cooled side acts like one of fixed value
RAMP = 100.0  # the span of the logarithmic time from one switch to the next
Fans = tuple[tuple[float, ...], ...]  # points of the plane at which Dirichlet data jump


@dataclass(frozen=True)
class Axis:
    """One coordinate. Whatever the network, its slope vanishes at the ends listed in `flat`."""

    lo: float
    hi: float
    radius: float  # the distance that spans one unit of a plain input
    periodic: bool = False
    flat: tuple[float, ...] = ()
    quenched: tuple[float, ...] = ()  # ends at which the value jumps at t = 0

    def __call__(self, x: Tensor) -> list[Tensor]:
        centred = x - (self.lo + self.hi) / 2
        s = centred * (2 / (self.hi - self.lo))
        if self.periodic:
            return [torch.cos(math.pi * s), torch.sin(math.pi * s)]
        # The first input is even about a flat end; the second supplies the missing cubic term.
        if len(self.flat) == 2:
            return [torch.sin(math.pi / 2 * s), 2 * (1 - s**2) ** 2 - 1]
        if self.flat:
            y = (1 + s if self.flat[0] == self.lo else 1 - s) / 2
            return [2 * y**2 - 1, 2 * y**3 - 1]
        return [centred / self.radius]


@dataclass(frozen=True)
class Inputs:
    """A map from points [N, D] to inputs of order one."""

    axes: tuple[Axis, ...]
    units: Units
    fluxes: bool = False
    fans: Fans = ()
    switches: tuple[float, ...] | None = None  # times at which data jump, and u_t with them

    @staticmethod
    def of(
        problem: Problem, units: Units, flat: Collection[str] = (), quenched: Collection[str] = ()
    ) -> Inputs:
        """The inputs for a problem; `flat` and `quenched` name sides of a box."""
        lo, hi = (bound.tolist() for bound in problem.domain.bounds)
        longest = max(b - a for a, b in zip(lo, hi, strict=True))
        axes = []
        for i, (a, b) in enumerate(zip(lo, hi, strict=True)):
            ends = {f"{'xyz'[i]}min": a, f"{'xyz'[i]}max": b}
            chosen = [tuple(ends[s] for s in ends if s in sides) for sides in (flat, quenched)]
            # Across a thin insulated body u hardly varies, and nor should the input.
            radius = max(b - a, min(units.length, longest)) / 2
            axes.append(Axis(a, b, radius, i in problem.periodic, *chosen))
        return Inputs(tuple(axes), units)

    def __call__(self, points: Tensor) -> Tensor:
        inputs = [part for i, axis in enumerate(self.axes) for part in axis(points[:, i])]
        if self.units.duration is not None:
            t = points[:, -1]
            inputs = [part * self.shrinking(t) for part in inputs]
            inputs += [2 * self.units.log_time(t) - 1, 2 * t / self.units.duration - 1]
            for a, b in pairwise([*(self.switches or ()), self.units.duration]):
                ramp = ((t - a) / (b - a)).clamp(0, 1)  # a logarithmic and a linear time of its own
                inputs += [2 * (RAMP * ramp).log1p() / math.log1p(RAMP) - 1, 2 * ramp - 1]
            inputs += [2 * torch.erfc(eta) - 1 for _, eta, _ in self.layers(points)]
        for offset, distance in self._from_fans(points):
            inputs += list((offset / distance[:, None]).T)
        return torch.stack(inputs, 1)

    def nearness(self, points: Tensor) -> Tensor | float:
        """Σ 1/r over the fans. Around one u follows the angle, so its gradient is this large."""
        return sum(1 / distance for _, distance in self._from_fans(points))

    def _from_fans(self, points: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for fan in self.fans:
            offset = points[:, :2] - points.new_tensor(fan)
            yield offset, (offset.square().sum(1) + (1e-9 * self.units.scale) ** 2).sqrt()

    def shrinking(self, t: Tensor) -> Tensor:
        """The factor by which inputs close up as a weakly cooled body becomes uniform.

        A flux output shrinks too, and so shares the factor with the inputs.
        """
        even = self.units.evenness(t, max(axis.hi - axis.lo for axis in self.axes))
        return even.sqrt() if self.fluxes else even

    def crowd(self, points: Tensor) -> None:
        """Draw a third of the points into the layers at quenched ends, where heat would leak."""
        ends = [(i, axis, end) for i, axis in enumerate(self.axes) for end in axis.quenched]
        shares = points[: len(points) // 3].tensor_split(len(ends) or 1)
        for (i, axis, end), share in zip(ends, shares, strict=False):
            length = axis.hi - axis.lo
            depth = 2 * penetration(self.units.diffusivity, share[:, -1], length)
            share[:, i] = end + (share[:, i] - end) * (depth / length).clamp(max=1)

    def layers(self, points: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """For each quenched end: its axis, the distance to it over 2√(αt), and 2√(αt)."""
        for i, axis in enumerate(self.axes):
            for end in axis.quenched:
                width = penetration(self.units.diffusivity, points[:, -1], axis.hi - axis.lo)
                yield i, (1 if end == axis.lo else -1) * (points[:, i] - end) / width, width


def quenched_sides(problem: Heat, conductivity: float, least: float) -> list[str]:
    """The sides that draw u from its initial value by more than `least`, at once or nearly so."""
    sides, (lo, hi) = [], problem.domain.bounds
    for facet in problem.layout.sample_boundary(64 * len(problem.boundary), 0):
        condition, x = problem.boundary[str(facet.side)], torch.from_numpy(facet.x)
        if isinstance(condition, Periodic):
            continue
        u = evaluate(problem.initial, "initial", At(x))
        gap, h = misfit(condition, At(x, torch.full_like(u, 1e-14 * problem.duration)), u, 0 * u)
        if h is not None:
            strong = torch.as_tensor(h * float((hi - lo).min()) > BIOT * conductivity)
            gap = torch.where(strong, gap / h, 0)
        if gap.abs().max() > least:
            sides.append(str(facet.side))
    return sides


def is_box(problem: Problem) -> bool:
    """Whether the domain is an interval or a box."""
    return isinstance(problem.domain, Box)
