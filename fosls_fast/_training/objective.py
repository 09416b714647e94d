"""A weighted sum of mean squares of residuals, with all that an optimiser asks of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .._kernels import Batch, Network, loss_and_gradient, sum_squares
from .._kernels.backend import transform
from .._kernels.cuda import waits_for_card
from .._kernels.nested import gradients
from .._lsq.streams import join, structure
from . import library_terms
from .library_terms import Linear, Nonlinear
from .ranks import Ranks
from .terms import Evaluator, Index, Place, Squares, Subject, Term, UserTerm, lasting
from .user_terms import User

KEPT = 1 << 17  # up to this many points, rows are built at once and kept in float64 as well


class Objective:
    """The sum of `terms` for a network with these outer `widths`, fed `inputs(points)`.

    `weights` holds the weight of each name, and may be changed between calls. Methods that take
    the number `k` of a term see this rank's share of its points, or those at `index` within it.
    """

    def __init__(
        self,
        terms: Sequence[Term | UserTerm],
        inputs: Callable[[Tensor], Tensor],
        widths: tuple[int, int],
        backend: str,
        ranks: Ranks,
    ) -> None:
        self.terms, self.backend, self.ranks = terms, backend, ranks
        self.widths, outputs = widths, widths[1]
        self.weights = {name: term.weight for term in terms for name in term.names}
        self._evaluators: list[Evaluator] = []
        self._weighing: _Weighing | None = None
        # Many points wait for the network's dtype, so that their rows are held once.
        few = sum(len(term.points) for term in terms) <= KEPT
        for term in terms:
            share = ranks.share(len(term.points))
            if isinstance(term, UserTerm):
                self._evaluators.append(User(term, share, term.backend or backend))
                continue
            library = (Linear if term.linear else Nonlinear)(term, share, inputs, outputs, backend)
            if few and isinstance(library, Linear):
                library.keep()
            else:
                library.check()
            self._evaluators.append(library)
        self._nonlinear = [each for each in self._evaluators if isinstance(each, Nonlinear)]

    def value(self, net: Network) -> Tensor:
        """The objective, differentiable in all that it reads."""
        subject = Subject.of(net, self.widths)
        weighing = self._weigh(subject.place)
        parts, batches = [], [*weighing.batches()] if subject.layers and weighing.linear else []
        for evaluator, weights in zip(self._evaluators, weighing.weights, strict=True):
            if isinstance(evaluator, User) and (batch := evaluator.batch(subject, weights)):
                batches.append(batch)
            elif not (subject.layers and isinstance(evaluator, Linear)):
                parts.append((evaluator.squares(subject, None, weights), weights))
        others = (
            [loss_and_gradient(subject.layers, batches, self.backend)]
            if subject.layers and batches
            else []
        )
        total = _add(parts, *others)
        if self._nonlinear and total.is_cpu and not transform() and total.isnan():
            for evaluator in self._nonlinear:
                evaluator.explain(subject)
        return self.ranks.total(total)

    def parts(self, net: Network) -> dict[str, Tensor]:
        """The named parts, before their weights."""
        subject, parts = Subject.of(net, self.widths), dict[str, Tensor]()
        dtype, device = subject.place
        for term, evaluator in zip(self.terms, self._evaluators, strict=True):
            for name in dict.fromkeys(term.names):
                chosen = torch.tensor([n == name for n in term.names], dtype=dtype, device=device)
                part = _add([(evaluator.squares(subject, None, chosen), chosen)])
                parts[name] = parts[name] + part if name in parts else part
        return {name: self.ranks.total(part) for name, part in parts.items()}

    def parameters(self, net: Network) -> list[Tensor]:
        """Every leaf that requires grad and that the objective reads, the network's first."""
        subject = Subject.of(net, self.widths)
        found = {id(p): p for each in self._evaluators for p in each.parameters(subject)}
        own = net.parameters() if isinstance(net, nn.Module) else ()
        return [*[found.pop(id(p)) for p in own if id(p) in found], *found.values()]

    def capturable(self, net: Network) -> bool:
        """Whether `value` and its backward never wait for the device."""
        subject = Subject.of(net, self.widths)
        if not all(evaluator.capturable(subject) for evaluator in self._evaluators):
            return False
        # A traced function may still copy a constant to the card, or read a coefficient from it.
        return subject.place[1].type != "cuda" or not waits_for_card(lambda: self.value(net))

    def reweigh(self) -> None:
        """Write `weights` into the tensors that a captured CUDA graph reads."""
        if self._weighing:
            self._weigh(self._weighing.place)

    def share(self, k: int) -> range:
        return self._evaluators[k].share

    def rows(self, net: Network, k: int, index: Index = None, weighted: bool = True) -> Tensor:
        """[n, R], differentiable. If `weighted`, the objective is the sum of all their squares."""
        subject, term = Subject.of(net, self.widths), self.terms[k]
        rows = self._evaluators[k].rows(subject, index)
        if weighted:
            return rows * self._weigh(subject.place).weights[k].sqrt()
        return rows * math.sqrt(len(term.points) / term.share)

    def squares(self, net: Network, k: int, index: Index = None) -> Tensor:
        """The sum of the squares of the weighted rows."""
        subject = Subject.of(net, self.widths)
        weights = self._weigh(subject.place).weights[k]
        return _add([(self._evaluators[k].squares(subject, index, weights), weights)])

    def jacobian(
        self, net: Network, k: int, parameters: Sequence[Tensor], index: Index = None
    ) -> tuple[Tensor, Tensor]:
        """The weighted rows [n R] and their derivatives [n R, P] in the `parameters`."""
        subject = Subject.of(net, self.widths)
        r, matrix = self._evaluators[k].jacobian(subject, index, parameters)
        if any(self.weights[name] != 1 for name in self.terms[k].names):
            roots = self._weigh(subject.place).weights[k].sqrt()
            matrix.view(*r.shape, matrix.shape[1]).mul_(roots[:, None])
            r = r * roots
        return r.flatten(), matrix

    @torch.enable_grad()
    def pullback(
        self, net: Network, k: int, parameters: Sequence[Tensor], v: Tensor, index: Index = None
    ) -> Tensor:
        """Jᵀv [P] for the weighted rows."""
        rows = self.rows(net, k, index)
        parts = gradients(rows, parameters, v.view_as(rows).to(rows))
        return torch.cat([part.flatten().to(rows) for part in parts])

    def batches(self, net: Network) -> list[Batch]:
        """The weighted rows of the affine terms, as the kernels get them."""
        return self._weigh(Subject.of(net, self.widths).place).batches()

    def _weigh(self, place: Place) -> _Weighing:
        if self._weighing is None or self._weighing.place != place:
            self._weighing = _Weighing(self.terms, self._evaluators, place)
        self._weighing.follow(self.weights)
        return self._weighing


def _add(parts: Sequence[tuple[Squares, Tensor]], *others: Tensor) -> Tensor:
    """The sum of terms, each given with its weights. Traced ones share one node of autograd."""
    rows = [(each, weights) for part, weights in parts if isinstance(part, list) for each in part]
    sums = [*others, *[part for part, _ in parts if isinstance(part, Tensor)]]
    sums += [sum_squares(rows)] if rows else []
    return sum(sums[1:], sums[0])


class _Weighing:
    """The weights as tensors, and the affine terms' weighted rows in as few batches as can be.

    On a GPU a change of weights overwrites both in place, so that a captured graph follows it.
    """

    def __init__(
        self, terms: Sequence[Term | UserTerm], evaluators: Sequence[Evaluator], place: Place
    ) -> None:
        self.terms, self.place = terms, place
        self.linear = {k: each for k, each in enumerate(evaluators) if isinstance(each, Linear)}
        self.weights: list[Tensor] = []  # for each term: one, or one for each row
        self._values: dict[str, float] | None = None
        self._batches: list[Batch] = []

    def follow(self, values: dict[str, float]) -> None:
        if values == self._values:
            return
        names = dict.fromkeys(name for term in self.terms for name in term.names)
        if unknown := [name for name in values if name not in names]:
            raise ValueError(f"weights names {unknown[0]!r}, but the terms are {list(names)}")
        for name in names:
            if not 0 <= values.get(name, math.nan) < math.inf:
                raise ValueError(
                    f"the weight of {name!r} must be finite, and 0 or more; got {values.get(name)}"
                )
        self._values = {name: float(value) for name, value in values.items()}
        with lasting():
            rows = [[self._values[name] for name in term.names] for term in self.terms]
            weights = [torch.tensor(row, dtype=self.place[0]).to(self.place[1]) for row in rows]
            if self.place[1].type == "cpu" or not self.weights:
                self.weights, self._batches = weights, []
                return
            torch._foreach_copy_(self.weights, weights)
            for old, new in zip(self._batches, self._batches and self._weighted(), strict=True):
                torch._foreach_copy_([old.a, old.b], [new.a, new.b])

    def batches(self) -> list[Batch]:
        if not self._batches:
            with lasting():
                self._batches = self._weighted()
        return self._batches

    def _weighted(self) -> list[Batch]:
        groups: dict[object, list[Batch]] = {}
        for k, evaluator in self.linear.items():
            plain = self.place[1].type == "cpu" and bool((self.weights[k] == 1).all())
            for batch in evaluator.batches(self.place):
                kind = structure(batch) if len(batch) < library_terms.BLOCK else batch
                weighted = batch if plain else batch.times(self.weights[k].sqrt())
                groups.setdefault(kind, []).append(weighted)
        return [join(group) for group in groups.values()]
