"""A user's own physics: residuals stated as functions of a jet."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._kernels import Jet, Seeds
from ..._lsq.derivatives import Pairs
from ..._lsq.rows import linearise, zero_jet
from ..._problems.data import At, as_float64, number, require, whole
from ..objective import BLOCK, Function, Term
from .base import Loss

SIZES = (1e-6, 1e-3, 1.0, 30.0, 1e3, 1e6, 1e9)  # of the jets on which rows must prove affine


@dataclass(frozen=True, eq=False)
class Residual:
    """`weight` times the mean over `points` of the squares of `function(x, jet)`.

    Args:
        function: torch code from points x [N, D] and the network's `Jet` there, all float64, to
            rows [N] or [N, R]. It must treat each point on its own.
        points: [N, D], or a function from a seed to such points, which `resample` calls again.
        second: the pairs of axes whose second derivatives fill `jet.second`.
        data: an array with a row for each point, such as normals or measurements; the function
            then takes `(x, jet, data)`.
        linear: whether the rows are affine in the jet, so that they can be built once. By default
            this is found by trial; say False if they stop being affine only in a narrow range.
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
        given = residuals.values() if isinstance(residuals, Mapping) else ()
        if not given or not all(isinstance(residual, Residual) for residual in given):
            raise TypeError(
                f"residuals must be a dict from names to Residual(...), got {residuals!r:.80}"
            )
        self.residuals, self.outputs = dict(residuals), whole(outputs, "outputs", 1)
        self._draw(0)

    def _terms(self, seed: int) -> list[Term]:
        terms = [_term(*item, self.outputs, seed) for item in self.residuals.items()]
        widths = {term.names[0]: term.points.shape[1] for term in terms}
        if len(set(widths.values())) > 1:
            raise ValueError(f"all points must have the same number of columns, got {widths}")
        self.inputs = terms[0].points.shape[1]
        return terms


def _term(name: str, residual: Residual, outputs: int, seed: int) -> Term:
    label = f"residual {name!r}"
    if not callable(residual.function):
        raise TypeError(f"{label} must be Residual(function, points), with the function first")
    wanted = residual.points(seed) if callable(residual.points) else residual.points
    points = as_float64(wanted, f"the points of {label}").clone()
    points = points[:, None] if points.ndim == 1 else points
    if points.ndim != 2 or not points.numel():
        raise ValueError(
            f"the points of {label} must be [N, D], as from sample(domain, N), "
            f"got shape {list(points.shape)}"
        )
    require(points.isfinite().all(1), f"{label} has a point that is not finite", At(points))
    columns = [points]
    if residual.data is not None:
        columns.append(as_float64(residual.data, f"the data of {label}").clone())
        if columns[1].shape[:1] != points.shape[:1] or not columns[1].isfinite().all():
            raise ValueError(
                f"the data of {label} must be finite, with a row for each of its {len(points)} "
                f"points, got shape {list(columns[1].shape)}"
            )
    pairs = [(i - 1, j - 1) for _, i, j in Seeds.axes(points[:1], residual.second).products]

    def at(block: slice) -> Function:
        return partial(_rows, residual.function, label, [column[block] for column in columns])

    def zero(block: slice) -> Jet:
        return zero_jet(len(points[block]), outputs, points.shape[1], len(pairs))

    probe, first = slice(0, None, max(1, len(points) // 251)), slice(1)
    n, count = at(probe)(zero(probe)).shape
    # [N, 1] against [N] broadcasts to [N, N]. Two outputs at a rod's two ends have that shape too.
    square = count > 1 and count in (n, len(points))
    if square and not count == outputs == at(first)(zero(first)).numel():
        raise _misshapen(label, [n, count], n)
    _require_pointwise(at(probe), zero(probe), label)
    affine = _is_affine(at(probe), zero(probe), label, SIZES)
    # The probe may have missed a small region in which the rows differ in kind.
    blocks = (slice(start, start + BLOCK) for start in range(0, len(points), BLOCK))
    affine = affine and all(_is_affine(at(b), zero(b), label, [30.0]) for b in blocks)
    if residual.linear and not affine:
        raise ValueError(f"{label} says linear=True, but is not affine in the jet")
    linear = affine and residual.linear is not False
    weight = number(residual.weight, f"the weight of {label}", positive=True)
    return Term((name,), points, at, pairs, linear, weight)


def _rows(function: Callable[..., Tensor], label: str, columns: list[Tensor], jet: Jet) -> Tensor:
    """A user's rows as [N, R], at the points and data in `columns`."""
    x, *data = columns
    try:
        r = function(x.clone(), jet, *data)
    except Exception as error:
        error.add_note(
            f"raised by {label}, called with (x, jet{', data' * len(data)}) at {len(x)} of its "
            "points. Values for each point go in data=, and second= chooses jet.second"
        )
        raise
    if not isinstance(r, Tensor) or (jet.value.requires_grad and not r.requires_grad):
        raise TypeError(f"{label} must compute a tensor from the jet with torch alone")
    if r.ndim not in (1, 2) or len(r) != len(x):
        raise _misshapen(label, list(r.shape), len(x))
    return r.double().reshape(len(x), -1)


def _misshapen(label: str, shape: list[int], points: int) -> ValueError:
    return ValueError(
        f"{label} returned shape {shape} for {points} points; return [N] or [N, R] (jet.value is "
        "[N, O], so the first output is jet.value[:, 0])"
    )


def _random_jets(zero: Jet, sizes: Iterable[float]) -> Iterator[Jet]:
    generator = torch.Generator().manual_seed(0)
    for size in sizes:
        yield Jet(*(size * torch.randn(z.shape, generator=generator).to(z) for z in zero))


def _positive(jet: Jet) -> Jet:
    return Jet(*(part.abs() for part in jet))


def _require_pointwise(rows: Function, zero: Jet, label: str) -> None:
    a, b = map(_positive, _random_jets(zero, (1.0, 1.0)))
    mixed = Jet(*(torch.cat([p[:1], q[1:]]) for p, q in zip(a, b, strict=True)))
    if not torch.allclose(rows(a)[0], rows(mixed)[0], rtol=1e-12, atol=0, equal_nan=True):
        raise ValueError(f"{label} mixes points (by a mean or a sum?); it must treat each alone")


def _is_affine(rows: Function, zero: Jet, label: str, sizes: Sequence[float]) -> bool:
    """Whether the tangent at zero holds for random jets of these sizes."""
    if not rows(zero).isfinite().all():  # as a logarithm of u is not
        a, b = _random_jets(zero, (1.0, 0.1))
        if not (rows(_positive(a)).isfinite() | rows(b).isfinite()).all():
            raise ValueError(f"{label} is not finite at some of its points, whatever the network")
        return False
    tangent = linearise(rows, zero)
    for jet in _random_jets(zero, sizes):
        change, truth = tangent.times(jet), rows(jet)
        slack = 1e-12 * (change.abs() + tangent.target.abs()).amax(0)
        if not ((change - tangent.target - truth).abs() <= slack).all():
            return False
    return True
