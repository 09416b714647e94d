"""Evaluates the library's terms, whose residuals are written for float64 on the CPU.

An affine residual is turned once into rows A·jet - b, which the kernels take from then on. Any
other is traced once, and joins the network's pass. Failing that it runs at each step on the
network's jet, and is linearised there for its Jacobian.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels import (
    Batch,
    Jet,
    Pointwise,
    Seeds,
    Trace,
    batch_rows,
    jacobian,
    jet_forward,
    loss_and_gradient,
)
from .._kernels.backend import transform
from .._kernels.compiler.trace import Graph
from .._lsq.derivatives import derive, derive_compiled
from .._lsq.rows import affine_rows, linearise, trace_rows, zero_jet
from .._lsq.streams import as_jet, as_seeds, compress, join, structure
from .terms import Function, Index, Place, Squares, Subject, Term, lasting

BLOCK = 1 << 15  # points whose rows are built at once, which bounds the workspace
ROUNDING = 2e-5  # the most relative error of a residual that is evaluated in float32


class _Library:
    def __init__(
        self,
        term: Term,
        share: range,
        inputs: Callable[[Tensor], Tensor],
        outputs: int,
        backend: str,
    ) -> None:
        self.term, self.share, self.outputs, self.backend = term, share, outputs, backend
        self._inputs = term.inputs or inputs
        # A rank with no points takes one, with no weight, so that all ranks build the same graph.
        self._factor = math.sqrt(term.share / len(term.points)) * bool(share)
        self._blocks = [slice(i, min(i + BLOCK, share.stop)) for i in share[::BLOCK]] or [slice(1)]

    def _prepare(self, block: slice | Tensor) -> tuple[Jet, Function]:
        """The jet of the network's inputs at some points, and the rows there."""
        with lasting():
            way = derive_compiled if self.term.often and self.term.inputs else derive
            inputs = way(self._inputs, self.term.points[block], self.term.pairs)
            residual = self.term.residual(block)
            factor = torch.tensor(self._factor, dtype=torch.float64)  # no constant of a trace
        return inputs, lambda jet: factor * residual(jet)

    def _tangent(self, inputs: Jet, rows: Function, about: Jet | None = None) -> Batch:
        with lasting():
            (n, _, axes), pairs = inputs.first.shape, self.term.pairs
            if self.term.often and self.term.linear:
                zeros = inputs.value.new_zeros(n, 1 + axes + len(pairs), self.outputs)
                if trace := trace_rows(rows, zeros, axes):
                    return compress(affine_rows(trace, axes, self.outputs), inputs, pairs)
            about = about or zero_jet(n, self.outputs, axes, len(pairs))
            return compress(linearise(rows, about), inputs, pairs)

    def check(self) -> None:
        """Refuse bad data now, not at the first step."""
        self._tangent(*self._prepare(self._blocks[-1]))

    def _pointwise(self, subject: Subject, batch: Batch) -> Pointwise:
        seeds = batch.seeds
        inputs = [seeds.streams, batch.a, batch.b]
        inputs += [] if seeds.coefficients is None else [seeds.coefficients]
        return Pointwise(
            partial(batch_rows, subject.net, self.backend, seeds.products), inputs, self.backend
        )

    def _jacobian(
        self, subject: Subject, batches: Sequence[Batch], parameters: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        if subject.layers:
            parts = [jacobian(subject.layers, b, self.backend, parameters) for b in batches]
        else:
            parts = [self._pointwise(subject, b).jacobian(parameters) for b in batches]
        r = _cat([r.view_as(batch.b) for (r, _), batch in zip(parts, batches, strict=True)])
        return r, _cat([matrix for _, matrix in parts])


class Linear(_Library):
    """A term that is affine in the jet."""

    _exact: list[Batch] | None = None
    _place: Place | None = None

    def keep(self) -> None:
        """Build the rows now, and keep them in float64 for whatever network comes."""
        self._exact = [self._tangent(*self._prepare(block)) for block in self._blocks]

    def batches(self, place: Place) -> list[Batch]:
        if place != self._place:
            self._place, self._batches = None, []
            exact = self._exact or (self._tangent(*self._prepare(b)) for b in self._blocks)
            with lasting():
                batches = [batch.to(place[0]) for batch in exact]
                if place[1].type != "cpu":  # a GPU would wait longer for Python than for a block
                    batches = [join(list(alike)) for _, alike in groupby(batches, structure)]
                self._place, self._batches = place, [batch.to(*place) for batch in batches]
        return self._batches

    def _chosen(self, place: Place, index: Index) -> list[Batch]:
        """The batches of some points, in their order."""
        batches = self.batches(place)
        if index is None or len(batches) == 1:
            return batches if index is None else [batches[0][index]]
        sizes = torch.tensor([len(batch) for batch in batches], device="cpu")
        if isinstance(index, slice):
            index = torch.arange(*index.indices(int(sizes.sum())), device="cpu")
        index, starts = index.cpu(), sizes.cumsum(0) - sizes
        owners, counts = (torch.bucketize(index, starts, right=True) - 1).unique_consecutive(
            return_counts=True
        )
        runs = zip(owners.tolist(), index.split(counts.tolist()), strict=True)
        return [batches[owner][run - starts[owner]] for owner, run in runs] or [batches[0][:0]]

    def rows(self, subject: Subject, index: Index) -> Tensor:
        batches = self._chosen(subject.place, index)
        if layers := subject.layers:
            return _cat(
                [batch.rows(jet_forward(layers, batch.seeds, self.backend)) for batch in batches]
            )
        return _cat([self._pointwise(subject, batch).rows() for batch in batches])

    def squares(self, subject: Subject, index: Index, weights: Tensor) -> Squares:
        batches = self._chosen(subject.place, index)
        if not subject.layers:
            return [self._pointwise(subject, batch) for batch in batches]
        if weights.numel() == 1:
            return loss_and_gradient(subject.layers, batches, self.backend) * weights.reshape(())
        return loss_and_gradient(
            subject.layers, [b.times(weights.sqrt()) for b in batches], self.backend
        )

    def jacobian(
        self, subject: Subject, index: Index, parameters: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        return self._jacobian(subject, self._chosen(subject.place, index), parameters)

    def parameters(self, subject: Subject) -> list[Tensor]:
        return self._pointwise(subject, self.batches(subject.place)[0]).parameters()

    def capturable(self, subject: Subject) -> bool:
        return bool(
            subject.layers or self._pointwise(subject, self.batches(subject.place)[0]).trace
        )


class _Inlined(NamedTuple):
    graph: Graph  # of the network's output streams and the data
    products: tuple[tuple[int, int, int], ...]
    inputs: list[Tensor]  # the seeds' streams, and the data if there are any
    uniforms: list[Tensor]


class Nonlinear(_Library):
    """A term whose residual is evaluated at every step."""

    _all: list[tuple[Jet, Function]] | None = None
    _state: Any = None  # the place of `_inlined`, and what the term's `watch` gave then
    _inlined: _Inlined | None = None

    def check(self) -> None:
        if not self.term.often:
            super().check()

    def _traced(self, subject: Subject, index: Index) -> Pointwise | None:
        if self.backend == "reference" or transform() or torch.compiler.is_compiling():
            return None
        if self._state is None or self._state[0] != subject.place or self._changed():
            with lasting():
                self._inlined = self._inline(subject.place)
            watch = self._inlined and self.term.watch
            self._state = subject.place, watch and watch()
        if not self._inlined:
            return None
        graph, products, inputs, uniforms = self._inlined

        def rows(streams: Tensor, *data: Tensor) -> Tensor:
            out = batch_rows(subject.net, self.backend, products, streams)
            if out.shape[1] != streams.shape[1] * self.outputs:
                raise ValueError(f"net must have {self.outputs} outputs for this loss")
            return graph([out, *data], uniforms)

        chosen = inputs if index is None or not self.share else [x[index] for x in inputs]
        return Pointwise(rows, chosen, self.backend)

    def _changed(self) -> bool:
        return bool(self._inlined and self.term.watch and self.term.watch() != self._state[1])

    def _inline(self, place: Place) -> _Inlined | None:
        """The residual as a graph, if it has one that keeps its digits in this precision."""
        traces, seeds = list[Trace](), list[Seeds]()
        for inputs, rows in map(self._prepare, self._blocks):
            seeds.append(as_seeds(inputs, self.term.pairs))
            shape = *seeds[-1].streams.shape[:2], self.outputs
            wave = torch.arange(math.prod(shape[1:]), dtype=torch.float64).cos().view(shape[1:])
            trace = trace_rows(rows, (0.1 * wave).expand(shape), seeds[-1].first)
            if not trace or (traces and trace.graph is not traces[0].graph):
                return None
            traces.append(trace)
        last = traces[-1]
        if place[0] != torch.float64:  # as where u varies little about a large offset
            rough = last.at([x.float() for x in last.inputs])
            rough.uniforms = [t.float() for t in last.uniforms]
            exact = last.values().nan_to_num()
            if not (rough.values().nan_to_num() - exact).norm() <= ROUNDING * exact.norm():
                return None
        arrays = zip(
            *[[s.streams, *t.inputs[1:]] for s, t in zip(seeds, traces, strict=True)], strict=True
        )
        joined = [_cat(list(parts)).to(*place[::-1]).contiguous() for parts in arrays]
        uniforms = [tensor.detach().to(*place[::-1], copy=True) for tensor in last.uniforms]
        return _Inlined(last.graph, seeds[0].products, joined, uniforms)

    @torch.no_grad()
    def explain(self, subject: Subject) -> None:
        """Raise what the data have to say about a loss that is not finite."""
        self._by_torch(subject, None)

    def _prepared(self, index: Index) -> list[tuple[Jet, Function]]:
        if index is not None and self.share:
            points = torch.arange(self.share.start, self.share.stop, device="cpu")
            chosen = points[index if isinstance(index, slice) else index.cpu()]
            if not chosen.equal(points):
                return [self._prepare(some) for some in chosen.split(BLOCK)]
        self._all = self._all or [self._prepare(block) for block in self._blocks]
        return self._all

    def _seeds(self, subject: Subject, inputs: Jet) -> Seeds:
        return as_seeds(inputs, self.term.pairs).to(*subject.place)

    def _streams(self, subject: Subject, seeds: Seeds) -> Pointwise:
        def streams(streams: Tensor) -> Tensor:
            return batch_rows(subject.net, self.backend, seeds.products, streams)

        return Pointwise(streams, [seeds.streams], self.backend)

    def _jet(self, subject: Subject, inputs: Jet) -> Jet:
        seeds = self._seeds(subject, inputs)
        if subject.layers:
            out = jet_forward(subject.layers, seeds, self.backend)
        else:
            out = self._streams(subject, seeds).rows().unflatten(1, (-1, self.outputs))
        return as_jet(out.to("cpu", torch.float64), seeds.first)

    def rows(self, subject: Subject, index: Index) -> Tensor:
        traced = self._traced(subject, index)
        return traced.rows() if traced else self._by_torch(subject, index)

    def _by_torch(self, subject: Subject, index: Index) -> Tensor:
        jets = [(rows, self._jet(subject, inputs)) for inputs, rows in self._prepared(index)]
        with torch.device("cpu"):
            return _cat([rows(jet) for rows, jet in jets]).to(*subject.place[::-1])

    def squares(self, subject: Subject, index: Index, weights: Tensor) -> Squares:
        if traced := self._traced(subject, index):
            return [traced]
        return (self._by_torch(subject, index).square().sum(0) * weights).sum()

    @torch.no_grad()
    def jacobian(
        self, subject: Subject, index: Index, parameters: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        if traced := self._traced(subject, index):
            return traced.jacobian(parameters)
        batches = [
            self._tangent(inputs, rows, self._jet(subject, inputs)).to(*subject.place)
            for inputs, rows in self._prepared(index)
        ]
        return self._jacobian(subject, batches, parameters)

    def parameters(self, subject: Subject) -> list[Tensor]:
        return self._streams(subject, self._seeds(subject, self._prepared(None)[0][0])).parameters()

    def capturable(self, subject: Subject) -> bool:
        traced = self._traced(subject, None)
        return bool(traced and traced.trace)


def _cat(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
