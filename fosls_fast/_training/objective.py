"""A weighted sum of mean squares of residuals, held as kernel batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from .._kernels import Batch, Jet, Layers, squares
from .._lsq.derivatives import Pairs, derive
from .._lsq.rows import linearise, zero_jet
from .._lsq.streams import compose, compress, merge
from .ranks import Ranks

BLOCK = 1 << 15  # points whose rows are built at once, which bounds the workspace
KEPT = 4 * BLOCK  # up to this many points, rows are built at once and kept in float64 as well

Function = Callable[[Jet], Tensor]
Place = tuple[torch.dtype, torch.device]


@dataclass(frozen=True, eq=False)
class Term:
    """weight · share · mean over `points` [N, D] of the squared rows of a residual.

    `residual(block)` is the function from the network's jet at `points[block]` to rows [N, R].
    `names` has a name for each row, or one for all. Terms of one name add up to a part of the
    loss, which is reported before its `weight`.
    """

    names: tuple[str, ...]
    points: Tensor
    residual: Callable[[slice], Function]
    pairs: Pairs = ()
    linear: bool = True
    weight: float = 1.0
    share: float = 1.0


@dataclass(eq=False)
class _Block:
    """Some of a term's points."""

    term: Term
    index: slice
    inputs: Callable[[Tensor], Tensor]
    outputs: int

    def _prepare(self) -> tuple[Jet, Function]:
        points = self.term.points[self.index]
        return derive(self.inputs, points, self.term.pairs), self.term.residual(self.index)

    _prepared = cached_property(_prepare)  # nonlinear rows are built again at every step

    @torch.inference_mode(False)
    def batch(self, about: Layers | None, backend: str) -> Batch:
        term = self.term
        inputs, residual = self._prepare() if term.linear else self._prepared
        if term.linear or about is None:
            n, _, axes = inputs.first.shape
            jet = zero_jet(n, self.outputs, axes, len(term.pairs))
        else:
            jet = compose(about, inputs, term.pairs, backend)
        factor = math.sqrt(term.weight * term.share / len(term.points))
        rows = linearise(lambda jet: factor * residual(jet), jet)
        return compress(rows, inputs, term.pairs)


class Objective:
    """The sum of `terms` for a network with `outputs` outputs that is fed `inputs(points)`."""

    def __init__(
        self,
        terms: Sequence[Term],
        inputs: Callable[[Tensor], Tensor],
        outputs: int,
        backend: str,
        ranks: Ranks,
    ) -> None:
        self.terms, self.backend, self.ranks = terms, backend, ranks
        blocks = [
            _Block(term, slice(start, min(start + BLOCK, mine.stop)), inputs, outputs)
            for term in terms
            for mine in [ranks.share(len(term.points))]
            for start in mine[::BLOCK]
        ]
        self._linear = [block for block in blocks if block.term.linear]
        self._nonlinear = [block for block in blocks if not block.term.linear]
        self._exact: list[Batch] | None = None
        self._place: Place | None = None
        self._separate: list[tuple[Term, Batch]] = []
        self._merged: list[Batch] = []
        # Bad data should be refused now, not at the first step. Many points wait for the
        # network's dtype, so that they are held once.
        if sum(len(term.points) for term in terms) <= KEPT:
            self._exact = [block.batch(None, backend) for block in self._linear]
        else:
            for block in {block.term: block for block in blocks}.values():
                block.batch(None, backend)

    def batches(self, layers: Layers) -> list[Batch]:
        """This rank's rows in the dtype of `layers`; nonlinear ones are tangent there."""
        place = (layers.dtype, layers.device)
        if place != self._place:
            self._move(place)
        if not self._nonlinear:
            return self._merged
        return self._merged + merge(self._tangent(layers), BLOCK)

    def value(self, layers: Layers) -> Tensor:
        """The objective, differentiable in the parameters."""
        part = squares(layers, self.batches(layers), self.backend)
        return part if self.ranks.count == 1 else self.ranks.total(part, layers.parameters)

    def parts(self, layers: Layers) -> dict[str, Tensor]:
        """The named parts, before their weights."""
        self._move((layers.dtype, layers.device))
        zero = layers.weights[0].new_zeros(())
        parts = {name: zero for term in self.terms for name in term.names}
        tangent = zip([block.term for block in self._nonlinear], self._tangent(layers), strict=True)
        for term, batch in [*self._separate, *tangent]:
            names = term.names
            for name in dict.fromkeys(names):
                rows = [r for r, other in enumerate(names) if other == name]
                some = batch
                if len(rows) < len(names):
                    some = Batch(batch.seeds, batch.a[:, rows], batch.b[:, rows])
                parts[name] = parts[name] + squares(layers, [some], self.backend) / term.weight
        return {name: self.ranks.total(part, layers.parameters) for name, part in parts.items()}

    def _tangent(self, layers: Layers) -> list[Batch]:
        place = (layers.dtype, layers.device)
        return [block.batch(layers, self.backend).to(*place) for block in self._nonlinear]

    @torch.inference_mode(False)  # the batches outlive the caller's mode
    def _move(self, place: Place) -> None:
        if place == self._place:
            return
        self._place, self._separate, self._merged = None, [], []
        exact = self._exact or (block.batch(None, self.backend) for block in self._linear)
        dtype, device = place
        for term, pairs in groupby(zip(self._linear, exact, strict=True), lambda p: p[0].term):
            batches = [batch.to(dtype) for _, batch in pairs]
            if device.type != "cpu":  # a GPU would spend longer waiting for Python than on a block
                batches = merge(batches, len(term.points))
            self._separate += [(term, batch.to(dtype, device)) for batch in batches]
        self._place, self._merged = place, merge([batch for _, batch in self._separate], BLOCK)
