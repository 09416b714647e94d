"""A user's own equations: residuals stated as functions of a jet."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..._kernels import Jet, LazyJet
from ..._kernels.batch import as_pairs
from ..._kernels.jets import Axes
from ..._kernels.nested import leaves
from ..._lsq.derivatives import Pairs
from ..._lsq.rows import linearise, zero_jet
from ..._problems.data import At, as_float64, number, require, whole
from ..library_terms import BLOCK
from ..terms import FLOAT64, Function, Term, UserTerm, lasting
from ..user_terms import call, misshapen
from .base import Loss

SIZES = (1e-6, 1e-3, 1.0, 30.0, 1e3, 1e6, 1e9)  # of the jets on which rows must prove affine


@dataclass(frozen=True, eq=False)
class Residual:
    """`weight` times the mean over `points` of the squares of `function(x, jet)`.

    Args:
        function: torch code from points x [N, D] and the network's `Jet` there to rows [N] or
            [N, R]. It may read values that change, and every tensor in it gets its gradient.
        points: [N, D], or a function from a seed to such points, which `resample` calls again.
            For a tuple of such arrays, the function takes the tuple as x and a jet for each.
        second: the pairs of axes whose second derivatives fill `jet.second`.
        data: an array with a row for each point, such as normals or weights, or a function from
            the seed to one; the function then takes it last. A tensor is read at every step.
        linear: True promises that the rows are affine in the jet and read nothing that changes,
            so that the function is called only when points are drawn.
    """

    function: Callable[..., Tensor]
    points: Any
    second: Pairs = ()
    weight: float = 1.0
    data: Any = None
    linear: bool | None = None


class ResidualLoss(Loss):
    """The sum of named `Residual`s, for a network with `outputs` outputs and raw coordinates.

    It runs on the fused kernels and works with `train`, as the built-in losses do.
    """

    @lasting()
    def __init__(
        self,
        residuals: Mapping[str, Residual],
        outputs: int = 1,
        *,
        seed: int = 0,
        backend: str = "auto",
        distributed: bool = True,
    ) -> None:
        super().__init__(seed, backend, distributed)
        self.residuals, self.outputs = checked(residuals), whole(outputs, "outputs", 1)
        self._draw(0)

    def _terms(self, seed: int) -> list[Term | UserTerm]:
        before = getattr(self, "objective", None)
        terms: list[Term | UserTerm] = []
        for k, (name, residual) in enumerate(self.residuals.items()):
            drawn = term(name, residual, seed, before=before.terms[k] if before else None)
            if not before:
                _Trial(drawn, self.outputs).check()
            terms.append(_Trial(drawn, self.outputs).as_affine() if residual.linear else drawn)
        widths = {term.names[0]: term.points.shape[1] for term in terms}
        if len(set(widths.values())) > 1:
            raise ValueError(f"all points must have the same number of columns, got {widths}")
        self.inputs = terms[0].points.shape[1]
        return terms

    def _terms_at(self, x: Any) -> list[tuple[UserTerm, None]]:
        terms = terms_at(self.residuals, self.objective.terms, x)
        if any(term.points.shape[1] != self.inputs for term, _ in terms):
            raise ValueError(f"x must be points [N, {self.inputs}]")
        return terms


def checked(residuals: Any) -> dict[str, Residual]:
    given = residuals.values() if isinstance(residuals, Mapping) else ()
    if not given or not all(isinstance(residual, Residual) for residual in given):
        raise TypeError(
            f"residuals must be a dict from names to Residual(...), got {residuals!r:.80}"
        )
    return dict(residuals)


def terms_at(
    residuals: Mapping[str, Residual], drawn: Sequence[Term | UserTerm], x: Any
) -> list[tuple[UserTerm, None]]:
    """The residuals that have no data and no paired points, at other points."""
    terms = []
    for old in drawn:
        residual = residuals.get(old.names[0])
        if residual and residual.data is None and (isinstance(old, Term) or len(old.groups) == 1):
            new = term(old.names[0], replace(residual, points=x), 0)
            terms.append(new if isinstance(old, Term) else replace(old, groups=new.groups))
    return [(new, None) for new in terms]


def term(
    name: str,
    residual: Residual,
    seed: int,
    model: Callable[[Any], Callable[[Tensor], Tensor]] | None = None,
    before: Term | UserTerm | None = None,
) -> UserTerm:
    """A residual at the points of this seed. `before` is its term of the previous draw."""
    label = f"residual {name!r}"
    if not callable(residual.function):
        raise TypeError(f"{label} must be Residual(function, points), with the function first")
    if before is not None and not callable(residual.points) and isinstance(before, UserTerm):
        groups = before.groups
    else:
        groups = _groups(
            residual.points(seed) if callable(residual.points) else residual.points, label
        )
    points, data = groups[0], residual.data(seed) if callable(residual.data) else residual.data
    if data is not None:
        data = data if isinstance(data, Tensor) else as_float64(data, f"the data of {label}")
        if data.shape[:1] != points.shape[:1] or data.is_complex() or not data.isfinite().all():
            raise ValueError(
                f"the data of {label} must be finite, with a row for each of its {len(points)} "
                f"points, got shape {list(data.shape)}"
            )
        fixed = before is not None and not callable(residual.data)
        if (
            before
            and fixed
            and not points.equal(before.points.to(points))
            and (data != data[0]).any()
        ):
            raise ValueError(
                f"{label} has drawn new points, but its data belong to the old ones; give data= "
                "as a function of the seed too"
            )
    pairs = [(min(pair), max(pair)) for pair in as_pairs(residual.second, points.shape[1])]
    weight = number(residual.weight, f"the weight of {label}", positive=True)
    return UserTerm((name,), groups, residual.function, data, pairs, weight, model=model)


def _groups(given: Any, label: str) -> tuple[Tensor, ...]:
    """Copies of one array of points, or of each in a tuple of arrays."""
    paired = isinstance(given, tuple) and given and all(getattr(x, "ndim", 0) == 2 for x in given)
    groups = []
    for x in given if paired else [given]:
        floating = isinstance(x, Tensor) and x.is_floating_point()  # such may be on a GPU already
        x = (x.detach() if floating else as_float64(x, f"the points of {label}")).clone()
        x = x[:, None] if x.ndim == 1 else x
        if x.ndim != 2 or not x.numel():
            raise ValueError(
                f"the points of {label} must be [N, D], as from sample(domain, N), "
                f"got shape {list(x.shape)}"
            )
        if not x.sum().isfinite():
            require(x.isfinite().all(1), f"{label} has a point that is not finite", At(x))
        groups.append(x)
    if any(x.shape != groups[0].shape for x in groups):
        shapes = [list(x.shape) for x in groups]
        raise ValueError(f"the paired points of {label} must have one shape, got {shapes}")
    return tuple(groups)


class _Trial:
    """A residual on made-up jets in float64, before there is a network."""

    def __init__(self, term: UserTerm, outputs: int) -> None:
        self.term, self.outputs, self.label = term, outputs, f"residual {term.names[0]!r}"
        n, self.inputs = term.points.shape
        self.blocks = [slice(start, start + BLOCK) for start in range(0, n, BLOCK)]
        self.probe = slice(0, None, max(1, n // 251))
        self.generator = torch.Generator("cpu").manual_seed(0)

    def rows(self, block: Any, *jets: Jet) -> Tensor:
        term = self.term
        given = [*term.groups, *([] if term.data is None else [term.data])]
        columns = [tensor[block].to(*FLOAT64[::-1], copy=True) for tensor in given]
        return call(term, columns[: len(jets)], jets, columns[len(jets) :]).double()

    def random(self, block: slice, size: float, positive: bool = False) -> Tensor:
        """The rows of random jets."""
        shape = len(self.term.points[block]), self.outputs

        def entry(axes: Axes) -> Tensor:
            values = size * torch.randn(shape, generator=self.generator, dtype=torch.float64)
            return (values.abs() if positive else values).requires_grad_().clone()

        sources = [functools.cache(entry) for _ in self.term.groups]
        return self.rows(block, *[LazyJet.of(s, self.inputs, self.term.pairs) for s in sources])

    @lasting()
    @torch.enable_grad()
    def check(self) -> None:
        """Refuse what is wrong whatever the network."""
        try:
            r, points = self.random(self.probe, 1.0), len(self.term.points)
            # [N, 1] against [N] broadcasts to [N, N]. So do two outputs at a rod's two ends.
            square = r.shape[1] > 1 and r.shape[1] in (len(r), points)
            if square and self.random(slice(1), 1.0).numel() != r.shape[1]:
                raise misshapen(self.label, list(r.shape), len(r))
            if square and r.shape[1] == points > 8 * self.outputs:
                raise misshapen(self.label, list(r.shape), len(r))
            if not r.requires_grad:
                raise TypeError(f"{self.label} must compute a tensor from the jet with torch alone")
            for block in self.blocks:
                if not (
                    self.random(block, 1.0, True).isfinite() | self.random(block, 0.1).isfinite()
                ).all():
                    raise ValueError(
                        f"{self.label} is not finite at some of its points, whatever the network"
                    )
        except (RuntimeError, ValueError) as error:
            # The function's own errors, which have a note, wait for the first step: it may need
            # the network's dtype, device or graph, or all its points at once.
            if not hasattr(error, "__notes__"):
                raise

    @lasting()
    @torch.enable_grad()
    def as_affine(self) -> Term:
        """The term of a residual that says it is linear, once that is seen to be so."""
        term = self.term
        if len(term.groups) > 1:
            raise ValueError(f"{self.label} says linear=True, which paired points cannot")
        if leaves([self.at(self.probe)(self.zero(self.probe))]):
            raise ValueError(f"{self.label} says linear=True, but reads a trainable tensor")
        # The probe may miss a small region in which the rows differ in kind.
        trials = [(self.probe, size) for size in SIZES] + [(block, 30.0) for block in self.blocks]
        if not all(self.is_affine(*trial) for trial in trials):
            raise ValueError(
                f"{self.label} says linear=True, but is not affine in the jet of each point alone"
            )
        points = term.points.to(*FLOAT64[::-1])
        return Term(term.names, points, self.at, term.pairs, True, term.weight)

    def at(self, block: Any) -> Function:
        def rows(jet: Jet) -> Tensor:
            jet = Jet(*jet)
            jet.pairs = self.term.pairs
            return self.rows(block, jet)

        return rows

    def zero(self, block: slice) -> Jet:
        return zero_jet(
            len(self.term.points[block]), self.outputs, self.inputs, len(self.term.pairs)
        )

    def is_affine(self, block: slice, size: float) -> bool:
        """Whether the tangent at zero holds for a random jet of this size."""
        rows, zero = self.at(block), self.zero(block)
        tangent = linearise(rows, zero)
        jet = Jet(*(size * torch.randn(z.shape, generator=self.generator).to(z) for z in zero))
        change = tangent.times(jet)
        slack = 1e-12 * (change.abs() + tangent.target.abs()).amax(0)
        return bool(((change - tangent.target - rows(jet)).abs() <= slack).all())
