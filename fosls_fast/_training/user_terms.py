"""Evaluates a user's residual, which is called at each step unless it cannot have changed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .._kernels import Batch, Jet, Layers, LazyJet, Pointwise, jet
from .._kernels.backend import transform
from .._kernels.jets import Axes
from .._kernels.nested import dense_jacobian, gradients, leaves, variable
from .closure import unchanged
from .terms import FLOAT64, Index, Place, Squares, Subject, UserTerm, lasting

Read = dict[tuple[int, Axes], Tensor]  # the derivatives that a function read, by group and axes


def call(
    term: UserTerm, xs: Sequence[Tensor], jets: Sequence[Jet], data: Sequence[Tensor]
) -> Tensor:
    """The user's rows as [N, R]."""
    label, n = f"residual {term.names[0]!r}", xs[0].shape[0]
    try:
        r = term.function(xs[0] if len(xs) == 1 else tuple(xs), *jets, *data)
    except Exception as error:
        error.add_note(
            f"raised by {label}, called with (x{', jet' * len(jets)}{', data' * len(data)}) at {n} "
            "points. Values for each point go in data=, and second= chooses jet.second"
        )
        raise
    if not isinstance(r, Tensor):
        raise TypeError(f"{label} must compute a tensor from the jet with torch alone")
    if r.ndim not in (1, 2) or r.shape[0] != n:
        raise misshapen(label, list(r.shape), n)
    return r[:, None] if r.ndim == 1 else r


def misshapen(label: str, shape: list[int], points: int) -> ValueError:
    return ValueError(
        f"{label} returned shape {shape} for {points} points; return [N] or [N, R] (jet.value is "
        "[N, O], so the first output is jet.value[:, 0])"
    )


@dataclass
class _Affine:
    last: object  # the trace that it comes from
    batch: Batch | None
    data: Tensor | None  # as they were then
    weights: Tensor | None = None
    weighted: Batch | None = None


class User:
    """The residual is traced with its networks into one pass of the kernels, if it can be.

    Otherwise torch runs it on their jets. It may then mix points, so every rank takes them all and
    keeps its own rows.
    """

    def __init__(self, term: UserTerm, share: range, backend: str) -> None:
        self.term, self.share, self.backend = term, share, backend
        self._factor = math.sqrt(term.share / len(term.points))
        self._groups: dict[Place, list[Tensor]] = {}
        self._factors: dict[Place, Tensor] = {}
        self._data: tuple[object, Tensor] | None = None
        self._untraced: object = None  # the network with which the residual could not be traced
        self._last: tuple[object, Callable[[], bool], Pointwise] | None = None
        self._affine: _Affine | None = None
        self._calls = self._way = 0
        self._read: list[tuple[int, Axes]] = []

    def _points(self, place: Place) -> list[Tensor]:
        if place not in self._groups:
            with lasting():
                self._groups = {place: [x.to(*place[::-1]) for x in self.term.groups]}
                self._factors = {
                    place: torch.full((), self._factor, dtype=place[0], device=place[1])
                }
        return self._groups[place]

    def _given(self, place: Place) -> list[Tensor]:
        """The data as they are now. They cross between devices only when they have changed."""
        data = self.term.data
        if data is None or data.requires_grad or data.device == place[1]:
            return [] if data is None else [data.to(*place[::-1])]
        state = place, data.data_ptr(), data.is_inference() or data._version
        if self._data is None or self._data[0] != state:
            with lasting():
                self._data = state, data.to(*place[::-1])
        return [self._data[1]]

    def _model(self, subject: Subject) -> Callable[[Tensor], Tensor]:
        return subject.net if self.term.model is None else self.term.model(subject.net)

    def _traced(self, subject: Subject, index: Index) -> Pointwise | None:
        if subject.net is self._untraced or transform() or self.backend == "reference":
            return None
        term, model, groups = self.term, self._model(subject), self._points(subject.place)
        factor = self._factors[subject.place]
        if subject.layers and term.model is None:
            model = subject.layers  # which spares looking through the modules again

        def rows(*inputs: Tensor) -> Tensor:
            xs = inputs[: len(groups)]
            jets = [jet(model, x, term.pairs, self.backend) for x in xs]
            return call(term, xs, jets, inputs[len(groups) :]) * factor

        inputs = [*groups, *self._given(subject.place)]
        # The last trace holds these tensors, so their ids are not used again.
        state = isinstance(model, Layers) and (
            *map(id, [*model.paired, *groups]),
            model.codes,
            inputs[-1].shape,
        )
        known = self._last and state == self._last[0] and not torch.compiler.is_compiling()
        if self._last and known and self._last[1]():
            pointwise = self._last[2].on(inputs)
        else:
            # The trace is checked at all the points, since the function may have counted them.
            pointwise, self._last = Pointwise(rows, inputs, self.backend), None
            if pointwise.trace is None:
                self._untraced = subject.net
                return None
            self._calls += 1
            # Looking through the code costs several steps, so it is done ever more rarely.
            due = state and self._calls > 1 and self._calls.bit_count() == 1
            if due and pointwise.trace.live and (same := unchanged(term.function)):
                self._last = state, same, pointwise
        whole = index is None and len(self.share) == len(term.points)
        return pointwise if whole else pointwise.at(partial(self._own, index=index))

    def _by_torch(self, subject: Subject) -> tuple[Tensor, Read]:
        """The rows at all points.

        The function is offered tensors like the network's, with an `x` that autograd follows; then
        float64 on the CPU, for constants of that kind; then a plain `x`, which NumPy can read.
        """
        ways = [(subject.place, True), (FLOAT64, True), (FLOAT64, False)]
        errors = []
        for way in range(self._way, len(ways)):
            try:
                result = self._run(subject, *ways[way])
            except (RuntimeError, TypeError) as error:
                errors.append(error)
            else:
                self._way = way
                return result
        self._way = 0
        raise errors[0]

    def _run(self, subject: Subject, place: Place, followed: bool) -> tuple[Tensor, Read]:
        term, model, read = self.term, self._model(subject), Read()
        recording = torch.is_grad_enabled()
        followed = followed and not torch._C._are_functorch_transforms_active()

        def derivative(group: int, source: Jet, axes: Axes) -> Tensor:
            if (group, axes) not in read:
                read[group, axes] = source.d(*axes).clone()
            return read[group, axes].to(*place[::-1], copy=True)

        with torch.inference_mode(False), torch.enable_grad():
            points = self._points(subject.place) if place == subject.place else term.groups
            xs = [x.to(*place[::-1], copy=True) for x in points]
            xs = [variable(x).clone() for x in xs] if followed else xs
            sources = [
                jet(
                    model,
                    x.to(*subject.place[::-1], copy=True),
                    term.pairs,
                    self.backend,
                    derivatives=[a for g, a in self._read if g == group],
                )
                for group, x in enumerate(xs)
            ]
            jets = [
                LazyJet.of(partial(derivative, group, source), xs[0].shape[1], term.pairs)
                for group, source in enumerate(sources)
            ]
            with place[1]:
                r = call(term, xs, jets, self._given(place))
        label = f"residual {term.names[0]!r}"
        if not followed and any(x.requires_grad for x in xs):
            raise ValueError(
                f"{label} gives x both to autograd and to NumPy; use x.detach().numpy()"
            )
        if r.shape[1] == len(r) > max([8, *[t.numel() // len(r) for t in read.values()]]):
            raise misshapen(label, list(r.shape), len(r))
        self._read = list(read)
        r = r if recording else r.detach()
        return (self._factor * r).to(*subject.place[::-1]), read

    def _own(self, tensor: Tensor, index: Index) -> Tensor:
        own = tensor[self.share.start : self.share.stop]
        return own if index is None else own[index]

    def rows(self, subject: Subject, index: Index) -> Tensor:
        if traced := self._traced(subject, index):
            return traced.rows()
        return self._own(self._by_torch(subject)[0], index)

    def squares(self, subject: Subject, index: Index, weights: Tensor) -> Squares:
        if traced := self._traced(subject, index):
            return [traced]
        return self._own(self._by_torch(subject)[0], index).square().sum() * weights.reshape(())

    def batch(self, subject: Subject, weights: Tensor) -> Batch | None:
        """The weighted rows as the library's are, if they are affine and read nothing that changed.

        A GPU's weights change in place, and looking at its data would wait for it.
        """
        data, last = self.term.data, self._last
        if self._affine and self._affine.last is last and not self._affine.batch:
            return None
        if not (last and subject.layers and weights.is_cpu) or (
            data is not None and data.requires_grad
        ):
            return None
        traced = self._traced(subject, None)
        if not traced or not traced.trace or self._last is not last:
            return None
        if self._affine is None or self._affine.last is not last:
            with lasting():
                plain = len(traced.trace.uniforms) == len(subject.layers.tensors) + 1  # the factor
                batch = traced.trace.batch(subject.layers) if plain and self.share else None
                self._affine = _Affine(last, batch, None if data is None else data.clone())
        affine = self._affine
        if (
            affine.batch
            and data is not None
            and affine.data is not None
            and not data.equal(affine.data)
        ):
            affine.batch = None
        if affine.batch and affine.weights is not weights:
            with lasting():
                affine.weights, affine.weighted = weights, affine.batch.times(weights.sqrt())
        return affine.batch and affine.weighted

    @torch.enable_grad()
    def jacobian(
        self, subject: Subject, index: Index, parameters: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        if traced := self._traced(subject, index):
            return traced.jacobian(parameters)
        r, read = self._by_torch(subject)
        chosen = self._own(torch.arange(r.numel(), device=r.device).view_as(r), index).flatten()
        own, entries = self._own(r, index).detach(), list(read.values())
        direct = {id(leaf) for leaf in leaves([r], stop=entries)}
        slopes = _slopes(r, entries)
        if slopes is None or any(
            id(leaf) in direct for leaf in leaves(entries) if _among(leaf, parameters)
        ):
            return own, dense_jacobian(r, parameters, chosen)
        # Rows that read the network only at their own points are tangent to affine ones.
        groups = [self._own(x, index) for x in self._points(subject.place)]
        tangent = partial(_tangent, self._model(subject), self.backend, list(read))
        _, matrix = Pointwise(tangent, [self._own(slopes, index), *groups], self.backend).jacobian(
            parameters
        )
        for p, columns in zip(
            parameters, matrix.split([p.numel() for p in parameters], 1), strict=True
        ):
            if id(p) in direct:
                columns += dense_jacobian(r, [p], chosen)
        return own, matrix

    @torch.enable_grad()
    def parameters(self, subject: Subject) -> list[Tensor]:
        # A leaf that the function makes afresh at each call is not one to train.
        first, again = (leaves([self.rows(subject, slice(2))]) for _ in range(2))
        return [leaf for leaf in first if _among(leaf, again)]

    def capturable(self, subject: Subject) -> bool:
        return self._traced(subject, None) is not None  # or else it may wait for the device


def _among(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return any(tensor is other for other in others)


def _slopes(r: Tensor, entries: Sequence[Tensor]) -> Tensor | None:
    """∂r/∂entries [N, R, K, O], if no row depends on an entry at another point."""
    if not entries or not all(entry.requires_grad for entry in entries):
        return None
    slopes = torch.stack([torch.stack(gradients(row, entries), 1) for row in r.sum(0)], 1)
    mix = torch.randn(r.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(r)
    parts = mix[:, :, None, None] * slopes
    error = torch.stack(gradients(r, entries, mix), 1) - parts.sum(1)
    slack = 100 * torch.finfo(r.dtype).eps * parts.abs().amax((0, 1))
    return slopes if (error.abs() <= slack).all() else None


def _tangent(
    model: Callable[[Tensor], Tensor],
    backend: str,
    read: list[tuple[int, Axes]],
    slopes: Tensor,
    *xs: Tensor,
) -> Tensor:
    jets = [
        jet(model, x, (), backend, derivatives=[a for g, a in read if g == i])
        for i, x in enumerate(xs)
    ]
    entries = torch.stack([jets[group].d(*axes) for group, axes in read], 1)
    return (slopes * entries[:, None]).sum((2, 3))
