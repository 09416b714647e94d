"""Implicit steps that share factorisations.

Making and factoring a system costs ten to thirty solves with its factors. So a step corrects its
defect with the factors of an earlier one, whose shift and coefficients are near its own, and new
factors are made only when that converges slowly.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._kernels import Jet
from ..._lsq.patch import Table
from ..._results.patchwork import Patchwork
from .collocation import Block, Law, Points
from .operator import Operator
from .resources import Diverged
from .steady import Blend
from .system import System

SPREAD = 1.5  # of a step's shift about that of its factors; a sweep then leaves at most a fifth
SLOW = 0.35  # the most that a sweep may leave of the last one's change
ENOUGH = 0.02  # of the first sweep's change. Extrapolation multiplies what is left by up to 31.
MOST_SYSTEMS = 8  # in one step


class Stepper:
    """Steps on one partition, of which `make` gives the system for an operator.

    A state is all patches' weights as one vector; None stands for the initial data.
    """

    def __init__(self, make: Callable[[Operator], System], operator: Operator) -> None:
        self.make, self.operator = make, operator
        self.system = make(operator)
        parts = self.system.parts
        self.sizes = [part.patch.size for part in parts]
        points = [torch.cat([block.x for block in part.blocks]) for part in parts]
        self.tables = [Table(part.patch, x) for part, x in zip(parts, points, strict=True)]
        self.x = torch.cat(points)
        self.inside = torch.cat(
            [torch.arange(len(x)) < len(p.interior.x) for p, x in zip(parts, points, strict=True)]
        )
        self.groups: list[Group] = []
        self.calm = 0  # steps since one that needed several systems

    def jets(self, state: Tensor | None) -> Tensor:
        """[N, 1 + d, 1 + d] at the points of all blocks."""
        if state is None:
            return self.operator.at_rest(self.x)
        pairs = zip(self.tables, state.split(self.sizes), strict=True)
        return torch.cat([table(weights) for table, weights in pairs])

    def step(
        self,
        state: Tensor | None,
        time: float,
        shifts: Sequence[float],
        memory: Tensor,
        enough: float,
    ) -> tuple[Tensor, Tensor]:
        """The state and u [N] at which u_t = shift·u - memory, from a guess of the state.

        `shifts` are this step's and those to come. A change of u below `enough` is left alone.
        """
        shift, jets = shifts[0], self.jets(state)
        if not self.groups or not 1 / SPREAD <= shift / self.system.operator.shift <= SPREAD:
            self._factor(state, time, shift if state is None else _middle(shifts))
        first, last, systems = 0.0, math.inf, 0
        while True:
            new = self._sweep(jets, time, shift, memory)
            found = self.jets(new)
            change = (found - jets)[self.inside, 0, 0].square().mean().sqrt().item()
            if not math.isfinite(change):
                raise Diverged("the solution blows up")
            first, slow = first or change, change > SLOW * last
            allowed = enough * (100 if slow else 1)  # what is small and will not fall is rounding
            if change <= max(allowed, ENOUGH * first) or systems == MOST_SYSTEMS:
                self.calm = self.calm + 1 if systems < 2 else 0
                return new, found[:, 0, 0].clone()
            if state is None:
                state, jets = new, found
            elif change < last:
                # The shifts' mismatch acts on slow modes alone, so this halves the worst of it.
                share = 2 / (1 + shift / self.system.operator.shift)
                state, jets = state.lerp(new, share), jets.lerp(found, share)
            last = math.inf if slow else change
            if slow:
                self._factor(state, time, shift)
                systems += 1

    def _factor(self, state: Tensor | None, time: float, shift: float) -> None:
        about = self.operator.at_rest
        if state is not None:
            weights = state[:, None].split(self.sizes)
            about = Blend(((1.0, Patchwork(self.system.mosaic, weights, 0.0)),))
        operator = dataclasses.replace(self.operator, shift=shift, time=time, state=about)
        self.system = self.make(operator)
        blocks = [block for part in self.system.parts for block in part.blocks]
        places = torch.arange(len(self.x)).split([len(block.x) for block in blocks])
        members: dict[Law | None, list[tuple[Block, Tensor]]] = defaultdict(list)
        for block, place in zip(blocks, places, strict=True):
            members[block.law].append((block, place))
        self.groups = [Group.of(*zip(*pairs, strict=True)) for pairs in members.values()]

    def _sweep(self, jets: Tensor, time: float, shift: float, memory: Tensor) -> Tensor:
        """The state that the factors give when the true rows' defect at `jets` is their data."""
        operator = dataclasses.replace(self.system.operator, time=time)
        stored = (operator.shift - shift) * jets[:, 0, 0] + memory
        targets: dict[Block, Tensor] = {}
        for blocks, law, p, a, rate, place in self.groups:
            own = jets[place]
            rows = law(p, operator.at(p.x), Jet(own[:, 0], own[:, 1:].mT, own.mT[..., :0]))
            target = a @ own.flatten(1)[:, : a.shape[2], None]
            target -= (rows * p.weight[:, None])[..., None]
            target[:, 0, 0] += rate * stored[place]
            targets.update(zip(blocks, target.split([len(b.x) for b in blocks]), strict=True))
        loads = [[targets[block] for block in part.blocks] for part in self.system.parts]
        return torch.cat(self.system.solve(loads))[:, 0]


class Group(NamedTuple):
    """The blocks of one law as one, since a call of it costs more than a cell's points do."""

    blocks: Sequence[Block]
    law: Law
    points: Points
    a: Tensor  # [N, R, S·(1 + d)]
    rate: Tensor
    place: Tensor  # of its points among those of all blocks

    @classmethod
    def of(cls, blocks: Sequence[Block], places: Sequence[Tensor]) -> Group:
        assert blocks[0].law is not None
        points = Points(*map(torch.cat, zip(*(block.points for block in blocks), strict=True)))
        a, rate = (torch.cat([getattr(block, k) for block in blocks]) for k in ("a", "rate"))
        return cls(blocks, blocks[0].law, points, a.flatten(2), rate, torch.cat(list(places)))


def _middle(shifts: Sequence[float]) -> float:
    """The shift whose factors serve the longest run of these steps."""
    low = high = shifts[0]
    for shift in shifts:
        if max(high, shift) > 0.99 * SPREAD**2 * min(low, shift):
            break
        low, high = min(low, shift), max(high, shift)
    return math.sqrt(low * high)
