"""The least-squares system of one operator on one partition, factored."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._kernels import side_by_side, threads_for
from ..._lsq.frontal import Element, Factorisation
from ..._lsq.patch import Patch, Tie, sine_layer
from ..._problems.conditions import Dirichlet
from ..._problems.geometry import Facet
from .collocation import Block, Collocator, Request, collocate
from .gauges import gauge_cells
from .operator import Operator
from .partition import Cell, Contact, Partition
from .resources import Resources
from .singularities import Singularities

# The polynomial degree that a patch of each level stands for, in 1, 2 and 3 dimensions.
DEGREES = ((4, 6, 10, 14, 20, 26), (3, 5, 7, 9, 12, 15, 19, 24), (2, 3, 4, 6, 8, 10, 12))


class Joint(NamedTuple):
    """A cell's rows on a surface that it shares, and their weights [N, 2]."""

    contact: Contact
    block: Block
    weights: Tensor


@dataclass(frozen=True, eq=False)
class Part:
    """A cell's patch and rows."""

    collocator: Collocator
    patch: Patch
    blocks: list[Block]  # the interior, then the walls
    joints: list[Joint]
    tie: Tie | None

    def own(self, targets: Sequence[Tensor]) -> Tensor:
        """Rows [N, R, k] of the leading blocks as the element has them: a tie meets all but one."""
        inside = targets[0] if self.tie is None else targets[0][:, :1]
        return torch.cat([rows.flatten(0, 1) for rows in (inside, *targets[1:])])

    @property
    def interior(self) -> Block:
        return self.blocks[0]

    def sampler(self) -> Tensor:
        """The matrix from the patch's weights to u at the interior points."""
        pick = torch.zeros_like(self.interior.a[:, :1, :1])
        pick[..., 0] = 1
        return self.patch.matrix(self.interior.x, pick)

    @property
    def grounded(self) -> bool:
        """Whether any row fixes the level of u."""
        return any(block.a[:, 0, 0, 0].any() for block in self.blocks)


class System:
    """Rows on every cell at its level less `coarser`; factored when first solved.

    A steady problem in which nothing fixes the level of u is `floating`.
    """

    def __init__(
        self,
        operator: Operator,
        partition: Partition,
        singularities: Singularities,
        resources: Resources,
        coarser: int = 0,
    ) -> None:
        self.operator, self.resources, self.singularities = operator, resources, singularities
        self.cells, d = partition.cells, operator.problem.dimension
        self.tied = operator.tied
        degrees = {
            cell: DEGREES[d - 1][partition.levels[cell] - coarser] + 2 * self.tied
            for cell in self.cells
        }
        patches = {
            cell: resources.cached((singularities, cell, degree), self._patch, cell, degree)
            for cell, degree in degrees.items()
        }
        rims = {
            cell: _rim_points(patches[cell], degrees[cell] - 2 * self.tied) for cell in self.cells
        }
        shared: dict[Cell, list[tuple[Contact, int, Facet]]] = {cell: [] for cell in self.cells}
        pinned = singularities.pinned
        for contact in partition.contacts():
            n = max(rims[contact.a], rims[contact.b])
            facets = resources.cached((contact, n), partition.facets, contact, n)
            for cell, facet in zip(contact[:2], facets or (), strict=False):
                shared[cell].append(
                    (contact, n, facet if contact.wrap is not None else pinned(facet))
                )
        neighbours = {c: [b for entry in shared[c] for b in entry[0][:2]] for c in self.cells}
        gauges = gauge_cells(operator, neighbours, resources)
        owners = {
            (operator, c, gauges[c], patches[c]): (
                Collocator(operator, c, gauges[c], degrees[c]),
                patches[c],
            )
            for c in self.cells
        }
        rows = resources.cached_all(owners, self._blocks)
        self.parts = [
            resources.cached(
                (key, *(entry[:2] for entry in joints)), self._part, *own, blocks, joints
            )
            for (key, own), blocks, joints in zip(
                owners.items(), rows, shared.values(), strict=True
            )
        ]
        self.mosaic = partition.mosaic([part.patch for part in self.parts])
        self.floating = not operator.shift and not any(part.grounded for part in self.parts)
        self._factors: Factorisation | None = None

    def solve(self, targets: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """Each patch's weights [size, k] for the targets [N, R, k] of its leading blocks."""
        if self._factors is None:
            self._factors = self._factorise()
        self.resources.check_time()
        device = self.resources.device
        loads = [part.own(rows).to(device) for part, rows in zip(self.parts, targets, strict=True)]
        found = zip(self.parts, self._factors.solve(loads), strict=True)
        return [x if part.tie is None else part.tie.weights(x) for part, x in found]

    def release(self) -> None:
        """Drop the factors, so that no two systems' are held at once. The cache may keep some."""
        self._factors = None

    def _factorise(self) -> Factorisation:
        claim = self.resources.account()
        anchor = max(self.parts, key=lambda p: p.collocator.gauge.scale * p.collocator.cell.volume)
        sizes = {}
        for part in self.parts:
            traces = sum(joint.weights.numel() for joint in part.joints)
            own = part.patch.size - (part.tie.gains.numel() if part.tie else 0)
            rows = len(part.own([block.b[..., None] for block in part.blocks]))
            claim(size := Element.size(rows, own, traces))
            sizes[part, self.floating and part is anchor] = size
        elements = self.resources.cached_all({key: key for key in sizes}, self._elements, sizes)
        return Factorisation(elements, claim)

    def _elements(self, keys: list[tuple[Part, bool]]) -> list[Element]:
        if self.resources.device.type != "cpu":
            return [self._element(*key) for key in keys]
        with threads_for(sum(part.patch.size**3 for part, _ in keys)):  # a lone one takes them all
            return side_by_side(lambda key: self._element(*key), keys)  # a small QR threads poorly

    def _element(self, part: Part, pinned: bool) -> Element:
        self.resources.check_time()
        device, interior = self.resources.device, part.interior
        a = interior.a[:, : 1 if part.tie else None].clone()
        a[:, 0, 0, 0] += self.operator.shift * interior.rate
        matrices = [part.patch.matrix(interior.x, a.to(device))]
        # Surface rows see values only, so one call serves them all.
        surfaces = [*part.blocks[1:], *(joint.block for joint in part.joints)]
        x = torch.cat([b.x.repeat_interleave(b.b.shape[1], 0) for b in surfaces])
        a = torch.cat([block.a.flatten(0, 1) for block in surfaces])[:, None]
        if pinned:  # u = 0 at one point stands in for the level, which is set afterwards
            x, a = torch.cat([interior.x[:1], x]), torch.cat([torch.zeros_like(a[:1]), a])
            a[0, 0, 0, 0] = 1.0
        rows = part.patch.matrix(x, a.to(device))
        walls = pinned + sum(len(block.x) for block in part.blocks[1:])
        matrices += [rows[pinned:walls], rows[:pinned], rows[walls:]]
        ties = [(joint.contact, joint.weights.flatten().to(device)) for joint in part.joints]
        matrix = part.tie.columns(torch.cat(matrices)) if part.tie else torch.cat(matrices)
        ridge = matrix.new_full(matrix.shape[1:], self.operator.ridge)
        ridge[len(ridge) - sum(map(len, part.patch.modes)) :].clamp_(min=self.operator.mode_ridge)
        return Element(matrix, ties, ridge)

    def _part(
        self,
        collocator: Collocator,
        patch: Patch,
        blocks: list[Block],
        shared: list[tuple[Contact, int, Facet]],
    ) -> Part:
        joints = [Joint(contact, *collocator.joint(facet)) for contact, _, facet in shared]
        cell, tie = collocator.cell, None
        if self.tied:
            conductivity = self.singularities.corners.tensor(cell.inside[0], cell.region)
            tie = Tie(patch, torch.from_numpy(conductivity))
        return Part(collocator, patch, blocks, joints, tie)

    def _patch(self, cell: Cell, degree: int) -> Patch:
        d = len(cell.centre)
        # A transient's patches must also fit rough Krylov vectors, which slow sines do noisily.
        slowest = 0.28 if self.operator.shift and d < 3 else 0.14
        frequencies, phases = sine_layer(d, degree, self.resources.seed, slowest)
        frequencies = frequencies @ torch.from_numpy(cell.frame)
        modes = self.singularities.modes(cell, degree)
        return Patch(torch.tensor(cell.centre), frequencies, phases, 1 + d, modes)

    def _blocks(self, owners: list[tuple[Collocator, Patch]]) -> list[list[Block]]:
        requests, sides = [], self.operator.problem.boundary
        for collocator, patch in owners:
            self.resources.check_time()
            cell, degree = collocator.cell, collocator.degree
            n, rim = _inner_points(degree, len(cell.centre)), _rim_points(patch, degree)
            rim = max(rim, n + rim // 2) if len(cell.centre) == 3 else rim  # walls have no traces
            inside = self.resources.cached((cell, n, "volume"), cell.quadrature, n)
            walls = self.resources.cached((cell, rim, "walls"), cell.walls, rim)
            walls = [
                self.singularities.pinned(facet)
                if isinstance(sides.get(str(facet.side)), Dirichlet)
                else facet
                for facet in walls
            ]
            requests.append(Request(collocator, inside, walls))
        return collocate(self.operator, requests)


def _inner_points(degree: int, d: int) -> int:
    """Gauss points along each axis: plenty on a line, where they cost nothing.

    An even number keeps them off a cell's centre.
    """
    return 2 * math.ceil((3 * degree + 2, 1.15 * degree + 1.5, degree + 1)[d - 1] / 2)


def _rim_points(patch: Patch, degree: int) -> int:
    """Points each way on a cell's face. Modes solve the equation, so only faces can fix them.

    In space the traces on faces cost more than the cells, and six faces have points to spare.
    """
    d, modes = len(patch.centre), sum(map(len, patch.modes))
    if d < 3:
        return _inner_points(degree, d) + modes // 5
    return degree + round((modes / 5) ** 0.5)
