"""The weighted rows of one cell, at its quadrature points."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels import Jet
from ..._lsq.rows import linearise
from ..._physics import residuals
from ..._physics.scales import Scales
from ..._problems.conditions import Dirichlet, Periodic
from ..._problems.data import At, varies
from ..._problems.geometry import Facet
from ..._problems.problems import Problem
from .partition import Cell, joined

State = Callable[[Tensor], Tensor]  # x [N, d] to the jets [N, 1 + d, 1 + d] of (u - offset, σ)


@dataclass(frozen=True, eq=False)
class Operator:
    """The linear problem (shift·c - div Λ∇) u = data that rows are made for."""

    problem: Problem
    scales: Scales
    exponent: float = 1.0  # the flux scale is λ_min^(1 - exponent) · λ_max^exponent
    penalty: float = 0.0  # the weight of the least parallel flux
    shift: float = 0.0
    ridge: float = 1e-14
    time: float | None = None
    state: State | None = None  # what a nonlinear problem is linearised about

    def about(self, x: Tensor) -> Tensor:
        d = x.shape[1]
        return x.new_zeros(len(x), 1 + d, 1 + d) if self.state is None else self.state(x)

    def u(self, x: Tensor) -> Tensor:
        return self.about(x)[:, 0, 0] + self.scales.offset

    def at(self, x: Tensor) -> At:
        return At(x, None if self.time is None else x.new_full((len(x),), self.time))


class Gauge(NamedTuple):
    """A cell's length ℓ and flux scale S, and the weight of all its rows.

    In a transient, ℓ is how far heat goes in the time 1/shift along the best direction, and
    `reach`, the length of the balance row, how far at the conductivity S.
    """

    length: float
    scale: float
    reach: float
    weight: float


@dataclass(frozen=True, eq=False)
class Block:
    """R weighted rows at N points: Σ a·jet + rate·u_t - b, where only row 0 holds u_t or data."""

    x: Tensor  # [N, d]
    w: Tensor  # quadrature weights, [N]
    a: Tensor  # [N, R, S, 1 + d]; S is 1 on a surface
    b: Tensor  # [N, R]
    local: Tensor  # [N, R]: rescales rows from the length ℓ to the spacing of the points
    heat: Tensor  # [N]: turns row 0 into heat left unbalanced
    rate: Tensor | None = None  # [N]
    residual: Callable[..., Tensor] | None = None  # the rows at any times and jets, [N, R, m]
    varying: Callable[..., Tensor] | None = None  # the same for row 0, if its data vary

    def target(self, times: Tensor | None) -> Tensor:
        """b at m times, [N, R, m]."""
        target = self.b[:, :, None].repeat(1, 1, 1 if times is None else len(times))
        if self.varying is not None and times is not None:
            target[:, :1] = -self.varying(times)
        return target


class Collocator:
    """Makes the blocks of one cell. Their squares sum to a mean square error in u."""

    def __init__(self, operator: Operator, cell: Cell, gauge: Gauge, degree: int) -> None:
        self.operator, self.cell, self.gauge, self.degree = operator, cell, gauge, degree
        self.medium = operator.problem.media[cell.region]
        self.scales = gauge.length, gauge.scale
        self.local = min(1.0, float(cell.extent.max()) / (degree * gauge.length))

    def interior(self, points: np.ndarray, weights: np.ndarray) -> Block:
        x, w = torch.from_numpy(points), torch.from_numpy(weights)
        at, d, penalty = self.operator.at(x), x.shape[1], self.operator.penalty
        weight = self._weight(w)

        def residual(at: At, jet: Jet) -> Tensor:
            rows = torch.cat(
                [
                    self._balance(at, jet),
                    residuals.constitutive(self.medium, at, jet, *self.scales),
                ],
                1,
            )
            if not penalty:
                return rows
            least = residuals.parallel_flux(self.medium, at, jet, self.operator.scales.strongest)
            return torch.cat(
                [rows, least[:, None] * (penalty * self.scales[0] / self.scales[1])], 1
            )

        a, b, rate = self._rows(functools.partial(residual, at), x, weight)
        local = torch.ones_like(b)
        local[:, 0], local[:, 1 + d :] = self.local, 0.0
        heat = w / a[:, 0, 1, 1]  # the coefficient of div σ
        varying = self._at_times(self._balance, x, weight) if varies(self.medium.source) else None
        return Block(x, w, a, b, local, heat, rate, self._at_times(residual, x, weight), varying)

    def _balance(self, at: At, jet: Jet) -> Tensor:
        return residuals.balance(self.medium, at, jet, self.gauge.reach, self.gauge.scale)[:, None]

    def walls(self, facets: Iterable[Facet]) -> list[Block]:
        """One block for each condition that holds on any of the facets."""
        groups: dict[int, list[Facet]] = defaultdict(list)
        for facet in facets:
            condition = self.operator.problem.boundary.get(str(facet.side))
            if facet.side is not None and not isinstance(condition, Periodic):
                groups[id(condition)].append(facet)
        return [self._wall(joined(group)) for group in groups.values()]

    def _wall(self, facet: Facet) -> Block:
        x, w, normal = map(torch.tensor, (facet.x, facet.w, facet.normal))
        condition, weight = self.operator.problem.boundary[str(facet.side)], self._surface(facet)

        def residual(at: At, jet: Jet) -> Tensor:
            normals = normal.repeat_interleave(len(at.x) // len(x), 0)
            return residuals.side(condition, at, normals, jet, *self.scales)

        a, b, _ = self._rows(lambda jet: residual(self.operator.at(x), jet), x, weight)
        a = a[:, :, :1]
        inflow = (a[:, 0, 0, 1:] * normal).sum(1)
        heat = torch.zeros_like(w) if isinstance(condition, Dirichlet) else -w / inflow
        share = inflow * self.gauge.scale / (self.gauge.length * weight)  # 0 Dirichlet, 1 Neumann
        local = (1 - share * (1 - self.local))[:, None]
        rows, timed = (
            self._at_times(residual, x, weight),
            any(map(varies, vars(condition).values())),
        )
        return Block(x, w, a, b, local, heat, None, rows, rows if timed else None)

    def joint(self, facet: Facet) -> tuple[Block, Tensor]:
        """The rows w·(u, σ·n) that meet another cell's, and their weights w [N, 2]."""
        x, w, normal = map(torch.tensor, (facet.x, facet.w, facet.normal))
        n, d = x.shape
        weights = self._surface(facet)[:, None] * x.new_tensor([1, self.scales[0] / self.scales[1]])
        units = torch.eye(1 + d, dtype=x.dtype).repeat(n, 1)  # the trace is linear in the outputs
        a = residuals.trace(units, normal.repeat_interleave(1 + d, 0), 1.0, 1.0)
        a = (a.reshape(n, 1 + d, 2).mT * weights[:, :, None])[:, :, None]
        local = x.new_tensor([1, self.local]).expand(len(x), 2)
        return Block(x, w, a, torch.zeros_like(weights), local, w), weights

    def _weight(self, w: Tensor) -> Tensor:
        return (w / self.operator.problem.layout.volume).sqrt() * self.gauge.weight

    def _surface(self, facet: Facet) -> Tensor:
        """A jump δ costs what a slope of δ over one spacing of points does."""
        spacing = 2 / np.linalg.norm(facet.normal @ self.cell.frame.T, axis=1) / self.degree
        spacing = spacing.clip(max=0.3 * self.gauge.length)  # a layer thinner than that still holds
        return self._weight(torch.from_numpy(facet.w / spacing)) * self.gauge.length

    def _rows(
        self, residual: Callable[[Jet], Tensor], x: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Weighted a, b and the coefficient of u_t, with u counted from the offset."""
        n, d = x.shape
        state, offset = self.operator.about(x), self._offset(x)
        first = torch.cat([state[:, 1:].mT, x.new_zeros(n, 1 + d, 1)], 2)
        about = Jet(state[:, 0], first, x.new_zeros(n, 1 + d, 0))
        rows = linearise(lambda jet: residual(jet._replace(value=jet.value + offset)), about)
        a = torch.cat([rows.value[:, :, None], rows.first[..., :d].mT], 2)
        rate = rows.first[:, 0, 0, d] * weight
        return a * weight[:, None, None, None], rows.target * weight[:, None], rate

    def _at_times(
        self, residual: Callable[[At, Jet], Tensor], x: Tensor, weight: Tensor
    ) -> Callable[..., Tensor]:
        """A residual, less its u_t, as a function of m times and jets [N, 1 + d, 1 + d, m]."""

        def rows(times: Tensor, jets: Tensor | None = None) -> Tensor:
            (n, d), m = x.shape, len(times)
            zero = x.new_zeros(()).expand(n * m, 1 + d, 1 + d)
            flat = zero if jets is None else jets.movedim(3, 1).flatten(0, 1)
            jet = Jet(flat[:, 0] + self._offset(x), flat[:, 1:].mT, zero[:, :, :0])
            r = residual(At(x.repeat_interleave(m, 0), times.repeat(n)), jet)
            return r.reshape(n, m, -1).mT * weight[:, None, None]

        return rows

    def _offset(self, x: Tensor) -> Tensor:
        return x.new_tensor([self.operator.scales.offset] + [0.0] * x.shape[1])


def points_for(degree: int, dimension: int) -> int:
    """Gauss points along each axis: about twice as many in all as a patch has sines."""
    return 2 * math.ceil(
        (degree * (1.5, 1.15, 1.0)[dimension - 1] + (2, 1.5, 1)[dimension - 1]) / 2
    )
