"""The weighted rows of cells, at their quadrature points.

The weights make the squares of all rows sum to a mean square error in u.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels import Jet
from ..._lsq.rows import linearise
from ..._physics import residuals
from ..._problems.conditions import Condition, Dirichlet, Periodic
from ..._problems.data import At, varies
from ..._problems.geometry import Facet
from ..._problems.problems import Medium
from .gauges import Gauge
from .operator import Operator
from .partition import Cell, joined

BATCH = 1 << 15  # points linearised together


class Points(NamedTuple):
    """Points with what their rows need. Inside a cell the normal is zero."""

    x: Tensor  # [N, d]
    normal: Tensor  # [N, d]
    w: Tensor  # the quadrature weight, [N], as are the rest
    weight: Tensor  # of the rows
    length: Tensor
    scale: Tensor
    reach: Tensor
    fineness: Tensor


Law = Callable[[Points, At, Jet], Tensor]  # residual rows [N, R]


@dataclass(frozen=True, eq=False)
class Block:
    """R weighted rows at N points: Σ a·jet + rate·u_t - b, where only row 0 holds u_t or data."""

    points: Points
    a: Tensor  # [N, R, S, 1 + d]; S is 1 on a surface
    b: Tensor  # [N, R]
    local: Tensor  # [N, R]: rescales rows from the length ℓ to the spacing of the points
    heat: Tensor  # [N]: turns row 0 into heat left unbalanced
    rate: Tensor  # [N]
    law: Law | None = None  # what the rows were linearised from
    data: Law | None = None  # its row 0, if the data in that may vary in time

    @property
    def x(self) -> Tensor:
        return self.points.x

    @property
    def w(self) -> Tensor:
        return self.points.w

    def target(self, times: Tensor | None) -> Tensor:
        """b at m times, [N, R, m]."""
        target = self.b[:, :, None].repeat(1, 1, 1 if times is None else len(times))
        if self.data is not None and times is not None:
            target[:, :1] = -self.rows(self.data, times)
        return target

    def rows(self, law: Law, times: Tensor, jets: Tensor | None = None) -> Tensor:
        """A law's rows [N, R, m], less u_t, at m times, for jets [N, 1 + d, 1 + d, m] or zero."""
        (n, d), m = self.x.shape, len(times)
        zero = self.x.new_zeros(()).expand(n * m, 1 + d, 1 + d)
        flat = zero if jets is None else jets.movedim(3, 1).flatten(0, 1)
        points = Points(*(field.repeat_interleave(m, 0) for field in self.points))
        r = law(
            points, At(points.x, times.repeat(n)), Jet(flat[:, 0], flat[:, 1:].mT, zero[..., :0])
        )
        return r.reshape(n, m, -1).mT * self.points.weight[:, None, None]


class Collocator:
    """Places and weights the points of one cell."""

    def __init__(self, operator: Operator, cell: Cell, gauge: Gauge, degree: int) -> None:
        self.cell, self.gauge, self.degree = cell, gauge, degree
        self.medium, self.volume = (
            operator.problem.media[cell.region],
            operator.problem.layout.volume,
        )
        self.fineness = min(1.0, float(cell.extent.max()) / (degree * gauge.length))

    def inside(self, x: np.ndarray, w: np.ndarray) -> Points:
        return self._points(x, np.zeros_like(x), w, w)

    def on(self, facet: Facet) -> Points:
        """A jump δ costs what a slope of δ does over a spacing of points, or a thinner layer."""
        spacing = 2 / np.linalg.norm(facet.normal @ self.cell.frame.T, axis=1) / self.degree
        length = self.gauge.length
        area = np.where(facet.w > 0, facet.w, facet.w.max())  # a pinned corner counts as any point
        cost = area * length**2 / spacing.clip(max=0.3 * length)
        return self._points(facet.x, facet.normal, facet.w, cost)

    def joint(self, facet: Facet) -> tuple[Block, Tensor]:
        """The rows w·(u, σ·n) that meet another cell's, and their weights w [N, 2]."""
        p, (n, d) = self.on(facet), facet.x.shape
        weights = p.weight[:, None] * p.x.new_tensor([1, self.gauge.length / self.gauge.scale])
        weights[p.w == 0, 1] *= 1e-14  # the flux at a pinned corner is infinite
        units = torch.eye(1 + d, dtype=p.x.dtype).repeat(n, 1)  # the trace is linear in the outputs
        a = residuals.trace(units, p.normal.repeat_interleave(1 + d, 0), 1.0, 1.0)
        a = (a.reshape(n, 1 + d, 2).mT * weights[:, :, None])[:, :, None]
        local, zero = p.x.new_tensor([1, self.fineness]).expand(n, 2), torch.zeros_like(weights)
        return Block(p, a, zero, local, p.w, zero[:, 0]), weights

    def _points(self, x: np.ndarray, normal: np.ndarray, w: np.ndarray, cost: np.ndarray) -> Points:
        table = np.empty((6, len(x)))
        table[0], table[1] = w, np.sqrt(cost / self.volume) * self.gauge.weight
        table[2:] = np.array([*self.gauge[:3], self.fineness])[:, None]
        return Points(torch.tensor(x), torch.tensor(normal), *torch.from_numpy(table))


class Request(NamedTuple):
    """The points at which a cell wants rows: a rule for its inside, or None, and facets."""

    collocator: Collocator
    inside: tuple[np.ndarray, np.ndarray] | None
    facets: Iterable[Facet]


def place(operator: Operator, request: Request) -> Iterator[tuple[Medium | Condition, Points]]:
    """A request's points, by the medium or condition that holds at them."""
    collocator, inside, facets = request
    if inside is not None:
        yield collocator.medium, collocator.inside(*inside)
    walls: dict[int, list[Facet]] = defaultdict(list)
    for facet in facets:
        condition = operator.problem.boundary.get(str(facet.side))
        if facet.side is not None and not isinstance(condition, Periodic):
            walls[id(condition)].append(facet)
    for facet in map(joined, walls.values()):
        yield operator.problem.boundary[str(facet.side)], collocator.on(facet)


def law_of(operator: Operator, owner: Medium | Condition) -> Law:
    """The rows of a medium or a condition, before their weights."""
    if isinstance(owner, Medium):
        return _counted(functools.partial(_interior, operator, owner), operator)
    return _counted(functools.partial(_wall, owner), operator)


def collocate(operator: Operator, requests: Sequence[Request]) -> list[list[Block]]:
    """For each request its interior block, then one for each condition on its facets.

    Cells that share a medium or a condition are linearised together, since a call of the user's
    functions and of autograd costs far more than a cell's points do.
    """
    wanted = [(i, *pair) for i, r in enumerate(requests) for pair in place(operator, r)]
    batches: dict[Hashable, list[int]] = defaultdict(list)
    totals: dict[int, int] = defaultdict(int)
    for k, (_, owner, points) in enumerate(wanted):
        batches[id(owner), totals[id(owner)] // BATCH].append(k)
        totals[id(owner)] += len(points.x)
    made: dict[int, Block] = {}
    for members in batches.values():
        pieces = [wanted[k][2] for k in members]
        made.update(zip(members, _blocks(operator, wanted[members[0]][1], pieces), strict=True))
    blocks: list[list[Block]] = [[] for _ in requests]
    for k, (i, _, _) in enumerate(wanted):
        blocks[i].append(made[k])
    return blocks


def _blocks(operator: Operator, owner: Medium | Condition, pieces: list[Points]) -> list[Block]:
    p = Points(*map(torch.cat, zip(*pieces, strict=True))) if len(pieces) > 1 else pieces[0]
    (n, d), inside = p.x.shape, isinstance(owner, Medium)
    law, state = law_of(operator, owner), operator.about(p.x)
    first = torch.cat([state[:, 1:].mT, state.new_zeros(n, 1 + d, 1)], 2)  # the last is along t
    rows = linearise(
        functools.partial(law, p, operator.at(p.x)), Jet(state[:, 0], first, first[..., :0])
    )
    a = torch.cat([rows.value[:, :, None], rows.first[..., : d * inside].mT], 2)
    a, b = a * p.weight[:, None, None, None], rows.target * p.weight[:, None]
    if isinstance(owner, Medium):
        local = torch.ones_like(b)
        local[:, 0], local[:, 1 + d :] = p.fineness, 0.0
        heat = p.w / a[:, 0, 1, 1]  # the coefficient of div σ
        data = (
            _counted(functools.partial(_balance, owner), operator) if varies(owner.source) else None
        )
    else:
        inflow = (a[:, 0, 0, 1:] * p.normal).sum(1)
        heat = torch.zeros_like(p.w) if isinstance(owner, Dirichlet) else -p.w / inflow
        share = inflow * p.scale / (p.length * p.weight)  # 0 if Dirichlet, 1 if Neumann
        local = (1 - share * (1 - p.fineness))[:, None]
        data = law if any(map(varies, vars(owner).values())) else None
    counts = [len(piece.x) for piece in pieces]
    parts = (t.split(counts) for t in (a, b, local, heat, rows.first[:, 0, 0, d] * p.weight))
    return [Block(*fields, law, data) for fields in zip(pieces, *parts, strict=True)]  # type: ignore[call-arg]


def _counted(law: Law, operator: Operator) -> Law:
    """A law for jets whose u is counted from the offset."""
    shift = torch.zeros(1 + operator.problem.dimension, dtype=torch.float64)
    shift[0] = operator.scales.offset
    return lambda p, at, jet: law(p, at, jet._replace(value=jet.value + shift))


def _balance(medium: Medium, p: Points, at: At, jet: Jet) -> Tensor:
    return residuals.balance(medium, at, jet, p.reach, p.scale)[:, None]


def _interior(operator: Operator, medium: Medium, p: Points, at: At, jet: Jet) -> Tensor:
    rows = [
        _balance(medium, p, at, jet),
        residuals.constitutive(medium, at, jet, p.length, p.scale),
    ]
    if operator.penalty:
        least = residuals.parallel_flux(medium, at, jet, operator.scales.strongest)
        rows.append((least * operator.penalty * p.length / p.scale)[:, None])
    return torch.cat(rows, 1)


def _wall(condition: Condition, p: Points, at: At, jet: Jet) -> Tensor:
    return residuals.side(condition, at, p.normal, jet, p.length, p.scale)
