"""A solved problem: values, fluxes and how far to trust them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._problems.data import At, as_float64, on_cpu, require
from .._problems.geometry import Box, Layout
from . import codec, export, files, plots, records
from .field import BLOCK, Accuracy, Field, Residuals, evaluate, wall_facets, wall_rule
from .sampling import Sampler

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class NotConverged(RuntimeError):  # noqa: N818
    """The tolerance was missed. `solution` is the best one found, or None if there was none."""

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution


class Solution:
    """u and its flux, as `solve`, `load` or a loss's `solution` return them.

    Queries take x as [N, d] (or one point, or [N] in one dimension) and, for `Heat`, t as a
    number or [N]. They return float64 tensors in the user's units.
    """

    def __init__(
        self,
        field: Field,
        layout: Layout,
        duration: float | None,
        accuracy: Accuracy | Callable[[], Accuracy],
        residuals: Sequence[Residuals] | Callable[[], Sequence[Residuals]] = (),
        unbounded: tuple[str, ...] = (),
    ) -> None:
        self.field, self.layout, self.duration = field, layout, duration
        # Each is a function where it is costly, called on first use.
        self._accuracy, self._residuals = accuracy, residuals
        # The sides whose outflow is infinite, which must be known without that cost.
        self._unbounded = unbounded if callable(accuracy) else accuracy.unbounded

    @on_cpu()
    def __call__(self, x: Any, t: Any = None) -> Tensor:
        """u, [N]."""
        return evaluate(self.field.u, *self._query(x, t), slice(1))[:, 0]

    @on_cpu()
    def flux(self, x: Any, t: Any = None) -> Tensor:
        """-Λ∇u, [N, d]."""
        self._require_flux()
        points, times = self._query(x, t)
        self._require_resolved(times, 0, "the flux")
        return evaluate(self.field, points, times, slice(1, None)).neg_()

    @on_cpu()
    def outflow(self, side: str, t: Any = None) -> Tensor:
        """The heat leaving through a side in a unit of time: a scalar, or one for each t."""
        sides = self.layout.domain.sides
        if not isinstance(side, str) or side not in sides:
            raise ValueError(f"side {side!r} is unknown; the sides are {list(sides)}")
        self._require_flux()
        if side in self._unbounded:
            raise ValueError(
                f"the outflow through {side!r} is infinite, because the Dirichlet data jump on "
                "it or at its end; ramp the data, or use a Robin condition"
            )
        times = as_times(t, self.duration)
        self._require_resolved(times, 1 + sides.index(side), f"the outflow through {side!r}")
        inflow = self.field.inflow(self.layout, side, None if times is None else times.flatten())
        return -inflow.reshape(() if times is None else times.shape)

    @property
    def accuracy(self) -> Accuracy:
        """All the estimates together."""
        if callable(self._accuracy):
            self._accuracy = replace(self._accuracy(), unbounded=self._unbounded)
        return self._accuracy

    @property
    def residuals(self) -> Sequence[Residuals]:
        """The residual of the equations at a sample of points, for each span of time."""
        if callable(self._residuals):
            self._residuals = self._residuals()
        return self._residuals

    @property
    def error_estimate(self) -> float:
        """The estimated RMS error of u, relative to the RMS of u about its mean."""
        return self.accuracy.error

    @property
    def flux_error_estimate(self) -> float:
        """The estimated RMS error of the flux, relative to its RMS."""
        return self.accuracy.flux_error

    @property
    def imbalance(self) -> float:
        """Heat produced, less heat stored and lost, relative to the heat that moves."""
        return self.accuracy.imbalance

    @on_cpu()
    def plot(
        self,
        what: str = "u",
        *,
        t: Any = None,
        ax: Axes | None = None,
        x: float | None = None,
        y: float | None = None,
        z: float | None = None,
        resolution: int | None = None,
        **style: Any,
    ) -> Axes:
        """Draw "u", "flux" or "residual" on `ax` or a new figure, and return the axes.

        Args:
            t: a time; by default the last. A rod takes several, and by default shows them all.
            x, y, z: in 3-D, one of these chooses the slice; by default the middle of z.
            resolution: the intervals along each axis, before those added for fine detail.
            style: passed to matplotlib, such as `cmap`, `vmin` and `vmax`, or a curve's `color`.
        """
        if not isinstance(what, str) or what not in ("u", "flux", "residual"):
            raise ValueError(f"what must be 'u', 'flux' or 'residual', got {what!r:.80}")
        if what == "flux":
            self._require_flux()
        residuals = self.residuals if what == "residual" else ()
        if what == "residual" and not residuals:
            raise ValueError("what is 'residual', but this solution has none; plot 'u' or 'flux'")
        sampler, times = Sampler(self.field, self.layout, self.duration), self._moments(t)
        return plots.draw_field(sampler, what, residuals, times, (x, y, z), resolution, ax, style)

    @on_cpu()
    def write(self, path: files.PathLike, t: Any = None, *, resolution: int | None = None) -> None:
        """Write u and, unless it is refused, the flux on a mesh, for ParaView and the like.

        Args:
            path: a .vtu or .vtk file for one time, or a .pvd file for a series of times.
            t: those times; by default the last, or 21 for a series.
            resolution: the intervals along each axis, before those added for fine detail.
        """
        sampler = Sampler(self.field, self.layout, self.duration)
        export.write(sampler, path, self._moments(t), resolution, not self._flux_refusal)

    @on_cpu()
    def save(self, path: files.PathLike) -> None:
        """Write one safetensors file, from which `load` restores this without the problem."""
        files.write(path, SOLUTION, self)

    def __repr__(self) -> str:
        parts = [repr(self.layout.domain)]
        if self.duration is not None:
            parts.append(f"t ≤ {self.duration:g}")
        if isinstance(self._accuracy, Accuracy):
            flux = "refused" if self._accuracy.flux_refusal else f"{self.flux_error_estimate:.0e}"
            parts += [f"error {self.error_estimate:.0e}", f"flux error {flux}"]
        return f"Solution({', '.join(parts)})"

    @property
    def _flux_refusal(self) -> str | None:
        return self._accuracy.flux_refusal if isinstance(self._accuracy, Accuracy) else None

    def _require_flux(self) -> None:
        if self._flux_refusal:
            raise NotConverged(self._flux_refusal, self)

    def _require_resolved(self, times: Tensor | None, which: int, what: str) -> None:
        resolved = self._accuracy.resolved if isinstance(self._accuracy, Accuracy) else None
        if resolved and times is not None:
            early = times[(times > 0) & (times < resolved[which])]
            if len(early):
                raise NotConverged(
                    f"{what} is resolved from t = {resolved[which]:.3g} on, and not in the thin "
                    f"layers at t = {early.min():.3g}; for that time, solve the same problem with "
                    f"a duration of {min(100 * early.min(), 0.1 * (self.duration or 0)):.3g}",
                    self,
                )

    def _moments(self, t: Any) -> list[float] | None:
        """The times of a picture or file, if any were given."""
        times = None if t is None else as_times(t, self.duration)
        if times is not None and not times.numel():
            raise ValueError("t is empty; give at least one time, or leave it out")
        return None if times is None else times.flatten().tolist()

    def _query(self, x: Any, t: Any) -> tuple[Tensor, Tensor | None]:
        return as_query(self.layout, self.duration, x, t)


def _estimates(solution: Solution) -> Accuracy:
    try:
        return solution.accuracy
    except NotConverged:  # with nothing to compare it to, a network is still worth keeping
        return Accuracy(math.nan, math.nan, math.nan, unbounded=solution._unbounded)


def _restore(**fields: Any) -> Solution:
    """A solution from a file. One query shows whether its parts work together."""
    solution = Solution(**fields)
    (lo, hi), end = solution.layout.domain.bounds, solution.duration
    x = torch.from_numpy(np.stack([lo + (hi - lo) * share for share in (0.3, 0.7)]))
    shape = solution.field(x, None if end is None else x.new_tensor([0, end])).shape
    codec.require(shape == (2, 1 + len(lo)), "its field does not give u and the flux")
    resolved, sides = solution.accuracy.resolved, solution.layout.domain.sides
    codec.require(resolved is None or len(resolved) == 1 + len(sides), "its times fit no sides")
    return solution


SOLUTION = codec.Record(
    "solution",
    Solution,
    {
        "layout": codec.LAYOUT,
        "duration": codec.Maybe(codec.POSITIVE),
        "field": records.FIELD,
        "accuracy": records.ACCURACY,
        "residuals": codec.Many(records.RESIDUALS),
    },
    get={"accuracy": _estimates},
    join=_restore,
)


def as_points(x: Any, dimension: int, name: str = "x") -> Tensor:
    """Points as users give them, as float64 [N, d]."""
    points = as_float64(x, name)
    if points.ndim < 2 and (dimension == 1 or points.numel() in (0, dimension)):
        points = points.reshape(-1, dimension)
    if points.ndim != 2 or points.shape[1] != dimension:
        columns = ", ".join(f"{axis}.ravel()" for axis in "XYZ"[:dimension])
        raise ValueError(
            f"{name} must have shape [N, {dimension}], got {list(points.shape)}; give a row for "
            f"each point, as from np.column_stack([{columns}]), and any times apart as t"
        )
    return points


def as_times(t: Any, duration: float | None) -> Tensor | None:
    """Times as users give them, checked against a duration that is None if steady."""
    if duration is None:
        if t is not None:
            raise TypeError("t was given, but this solution is steady")
        return None
    if t is None:
        raise TypeError(f"t is missing: this solution has times from 0 to {duration:g}")
    times = as_float64(t, "t")
    slack = 1e-6 * duration  # the end of the span, rounded to float32
    outside = ~((times >= -slack) & (times <= duration + slack))
    if outside.any():
        raise ValueError(
            f"t = {times[outside][0].item()} is outside the span from 0 to {duration:g}"
        )
    return times.clamp(0, duration)


def as_query(
    layout: Layout, duration: float | None, x: Any, t: Any
) -> tuple[Tensor, Tensor | None]:
    """Points [N, d] of the domain and their times [N]. One point stands for as many as t has."""
    d = layout.domain.dimension
    x, times = as_points(x, d), as_times(t, duration)
    for block in x.split(BLOCK):
        require_inside(layout, block)
    if times is None:
        return x, None
    if len(x) == 1 and times.squeeze().ndim == 1:
        return x.expand(times.numel(), d), times.flatten()
    # A row [1, N] is refused: its user expects a table of all points at all times.
    if times.numel() != 1 and times.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(
            f"t must be a number or [{len(x)}], a time for each point, got {list(times.shape)}; "
            "for all points at several times, ask for each time in turn"
        )
    return x, times.reshape(-1).expand(len(x))


def require_inside(layout: Layout, x: Tensor) -> None:
    """Refuse points that are not finite, or outside the domain beyond rounding."""
    if isinstance(layout.domain, Box) and len(x):  # the usual case needs no search
        ranges = zip(x.numpy().T, *layout.domain.bounds, strict=True)
        if all(lo <= column.min() and column.max() <= hi for column, lo, hi in ranges):
            return
    require(x.isfinite().all(1), "a point is not finite", At(x))
    inside = torch.from_numpy(layout.domain.contains(x.numpy()))
    require(inside, f"a point is outside {layout.domain!r}", At(x))


def outflows(field: Field, layout: Layout, t: float | None) -> dict[str, Tensor]:
    """The outward integral of the flux over each side."""
    names = layout.domain.sides
    facets = wall_facets(layout, set(names), field.pieces(t))
    x, areas = wall_rule(facets)
    flux = -field(x, None if t is None else x.new_full((len(x),), t))[:, 1:]
    totals = dict.fromkeys(names, x.new_zeros(()))
    for facet, part in zip(facets, (flux * areas).split([len(f.w) for f in facets]), strict=True):
        totals[str(facet.side)] = totals[str(facet.side)] + part.sum()
    return totals
