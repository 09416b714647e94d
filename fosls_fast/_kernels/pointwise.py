"""Residuals that are functions of tensors with a row for each point, and treat each point alone."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .autograd import apply, is_batched, spread, through_torch
from .compiler.trace import Trace, lay_out
from .cuda import side_by_side_on_card
from .derivatives import trace_function
from .nested import dense_jacobian, leaves, pull_each

POINTS_AT_ONCE = 32  # the cost of a Jacobian by torch grows as the square of this


class Pointwise:
    """The rows `function(*inputs)` [N, R], in one pass of the kernels if they have a `trace`.

    The function may take jets, whose networks join that pass. Otherwise torch runs it.
    """

    def __init__(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], backend: str
    ) -> None:
        self.function, self.inputs = function, inputs
        gather = not any([x.requires_grad for x in inputs])  # as `jacobian` then takes few points
        trace = trace_function(function, inputs, backend, gather)
        self.trace = trace if isinstance(trace, Trace) else None

    def at(self, some: Callable[[Tensor], Tensor]) -> Pointwise:
        """The same at the points that `some` takes from a tensor."""
        other = copy.copy(self)
        other.inputs = list(map(some, self.inputs))
        other.trace = self.trace and self.trace.at(list(map(some, self.trace.inputs)))
        return other

    def on(self, inputs: list[Tensor]) -> Pointwise:
        """The same for other inputs, if it has gathered no more."""
        if all(map(operator.is_, inputs, self.inputs)):
            return self
        other = copy.copy(self)
        other.inputs, other.trace = inputs, self.trace and self.trace.at(inputs)
        return other

    def rows(self) -> Tensor:
        if trace := self.trace:
            return apply(_Rows, trace, *trace.inputs, *trace.uniforms)
        return self.function(*self.inputs)

    def jacobian(self, parameters: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The rows [N, R] and their derivatives [N R, P]."""
        trace = self.trace
        if trace is None or any(x.requires_grad for x in self.inputs):
            with torch.enable_grad():
                pieces = zip(*[x.split(POINTS_AT_ONCE) for x in self.inputs], strict=True)
                rows = (self.function(*piece) for piece in pieces)
                parts = [(r.detach(), dense_jacobian(r, parameters)) for r in rows]
            return torch.cat([r for r, _ in parts]), torch.cat([matrix for _, matrix in parts])
        # Weights that torch has computed get columns past the parameters', and the chain rule.
        computed = [t for t in trace.uniforms if t.grad_fn is not None]
        tensors = [*parameters, *computed]
        offsets, size = lay_out(tensors, [True] * len(tensors))
        places = dict(zip(map(id, tensors), offsets, strict=True))
        r, matrix = trace.jacobian(tuple([places.get(id(t), -1) for t in trace.uniforms]), size)
        matrix = matrix.flatten(0, 1)
        if computed and len(matrix):
            sizes = [t.numel() for t in computed]
            own, *blocks = matrix.split([size - sum(sizes), *sizes], 1)
            blocks = [block.view(-1, *t.shape) for block, t in zip(blocks, computed, strict=True)]
            return r, pull_each(computed, blocks, parameters).add_(own)
        return r, matrix[:, : sum(p.numel() for p in parameters)]

    @torch.enable_grad()
    def parameters(self) -> list[Tensor]:
        """The leaves that the rows depend on."""
        if trace := self.trace:
            return leaves([*trace.uniforms, *trace.inputs])
        return leaves([self.function(*[tensor[:2] for tensor in self.inputs])])


def sum_squares(parts: Sequence[tuple[Pointwise, Tensor]]) -> Tensor:
    """Σ weights · rows² over the `parts`, each with one weight or one for each of its R rows."""
    traced = [(part.trace, weights) for part, weights in parts if part.trace]
    sums = [(part.rows().square().sum(0) * w).sum() for part, w in parts if not part.trace]
    if traced:
        tensors = {id(t): t for trace, _ in traced for t in (*trace.uniforms, *trace.inputs)}
        recording = torch.is_grad_enabled()
        wanted = [t for t in tensors.values() if recording and t.requires_grad]
        sums.append(apply(_Squares, traced, *wanted))
    return sum(sums[1:], sums[0])


def _rows_by_torch(trace: Trace, *tensors: Tensor) -> Tensor:
    return trace.by_torch(((),), tensors[: len(trace.inputs)], tensors[len(trace.inputs) :])[0]


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trace: Trace, *tensors: Tensor) -> Tensor:
        ctx.trace = trace
        ctx.save_for_backward(*tensors)
        return trace.values().squeeze_(0)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        trace, tensors, wanted = ctx.trace, ctx.saved_tensors, ctx.needs_input_grad[1:]
        if torch.is_grad_enabled() or is_batched(cotangent):
            return None, *through_torch(partial(_rows_by_torch, trace), tensors, wanted, cotangent)
        inward, wanted = wanted[: len(trace.inputs)], wanted[len(trace.inputs) :]
        offsets, size = lay_out(trace.uniforms, wanted)
        sums = cotangent.new_zeros(size)
        pulled = iter(trace.backward(((),), cotangent, offsets, inward, sums))
        inputs = [next(pulled) if want else None for want in inward]
        return None, *inputs, *spread(sums, trace.uniforms, wanted)


class _Squares(torch.autograd.Function):
    """Its forward pass computes the gradient too, in all the `tensors`."""

    @staticmethod
    def forward(ctx: Any, parts: list[tuple[Trace, Tensor]], *tensors: Tensor) -> Tensor:
        offsets, size = lay_out(tensors, [True] * len(tensors))
        places = dict(zip(map(id, tensors), offsets, strict=True))
        like = parts[0][1]

        def add(trace: Trace, weights: Tensor, sums: Tensor) -> None:
            inward = tuple([id(x) in places for x in trace.inputs])
            at = tuple([places.get(id(t), -1) for t in trace.uniforms])
            pulled = iter(trace.squares(weights, at, inward, sums))
            for x in trace.inputs:
                if id(x) in places:
                    sums[places[id(x)] :][: x.numel()] += next(pulled).flatten()

        if like.is_cuda and len(parts) > 1 and torch.cuda.is_current_stream_capturing():
            # A boundary's few points fill no card, yet take as long as many would.
            rows = like.new_zeros(len(parts), size + 1)
            side_by_side_on_card(
                [partial(add, *p, row) for p, row in zip(parts, rows, strict=True)]
            )
            sums = rows.sum(0)
        else:
            sums = like.new_zeros(size + 1)
            for part in parts:
                add(*part, sums)
        ctx.parts, ctx.ids, ctx.gradient = parts, list(places), sums[:-1]
        ctx.save_for_backward(*tensors)
        return sums[-1].clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        wanted = [True] * len(tensors)
        if not torch.is_grad_enabled():
            return None, *spread(ctx.gradient * cotangent, tensors, wanted)

        def total(*tensors: Tensor) -> Tensor:
            given, sums = dict(zip(ctx.ids, tensors, strict=True)), []
            for trace, weights in ctx.parts:
                own = [given.get(id(t), t) for t in (*trace.inputs, *trace.uniforms)]
                sums.append((_rows_by_torch(trace, *own).square().sum(0) * weights).sum())
            return torch.stack(sums).sum()

        return None, *through_torch(total, tensors, wanted, cotangent)
