"""The units in which one network spans a whole problem with inputs and outputs of order one."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._problems.conditions import Periodic
from .._problems.conductivity import eigenpairs
from .._problems.data import At, evaluate
from .._problems.points import Sampler
from .._problems.problems import Heat, Problem
from .differences import partial
from .residuals import capacity, misfit
from .scales import Scales
from .series import Series

ONSET = 0.03  # the time before which nothing needs resolving, as a fraction of `pace`


@dataclass(frozen=True)
class Units:
    """Sizes in the user's units. A steady problem has no use for the last two."""

    offset: float
    spread: float  # the expected size of u - offset
    conductivity: float  # the flux scale S
    length: float  # ℓ: 1/ℓ is about the wavenumber of the slowest mode
    scale: float  # the distance over which u changes by about `spread`
    floating: bool  # no side ties u to a value, so that mode is the constant
    trend: Series | None = None  # the logarithm of the local flux scale over S
    duration: float | None = None
    diffusivity: float = 1.0  # S / c

    @staticmethod
    def of(problem: Problem, scales: Scales, conductivity: float, local: bool = True) -> Units:
        """Estimate the units from the data, for a flux scale S = `conductivity`.

        If `local`, S follows the trend of a conductivity that spans decades.
        """
        medium, duration = problem.media[0], problem.duration
        points = Sampler(problem.layout, duration).interior(512, 0)
        inside = located(problem, points, scales.offset)
        trend = _trend(problem, inside) if local else None
        source = evaluate(medium.source, "source", inside) / _relative(trend, inside.x)
        conductance, inflow, weights = _exchange(
            problem, inside, scales.offset, conductivity, trend
        )
        heating = (source.square().mean().sqrt() + inflow.abs() @ weights).item()
        floating, across = conductance == 0, scales.length / math.pi
        length = across if floating else math.sqrt(conductivity / conductance)
        varying, offset = min(length, across), scales.offset

        if not isinstance(problem, Heat):
            # Weakly cooled, a body warms as a whole by more than it varies.
            net = (source.mean() + inflow @ weights).item()
            offset += net * (length**2 - varying**2) / conductivity
            spread = _spread(scales, heating * varying**2 / conductivity)
            return Units(offset, spread, conductivity, length, varying, floating, trend)

        diffusivity = conductivity / capacity(medium, inside.x).mean().item()
        reached = diffusivity * problem.duration
        area = reached if floating else min(length**2, reached)
        # Heat that has not yet crossed the domain warms a thin layer all the more.
        layer = inflow.abs().max().item() * math.sqrt(reached) * (reached < varying**2)
        spread = _spread(scales, max(heating * area, layer) / conductivity)
        if floating and heating * area > conductivity * scales.spread:
            # It warms without bound, and never forgets an error in its heat.
            length = max(length, math.sqrt(reached))
        finest = min(math.sqrt(reached), _finest(problem, inside, conductivity, varying))
        sizes = offset, spread, conductivity, length, finest
        return Units(*sizes, floating, trend, duration, diffusivity)

    @property
    def pace(self) -> float:
        """The time in which the initial state changes much."""
        return self.scale**2 / self.diffusivity

    @property
    def onset(self) -> float:
        """t0 in the log time log(1 + t/t0)."""
        return ONSET * self.pace

    def flux_scale(self, x: Tensor) -> Tensor | float:
        """S at points [N, d]."""
        return self.conductivity * _relative(self.trend, x)

    def reach(self, t: Tensor | None) -> Tensor:
        """The length over which a residual at time t acts on u: ℓ, or less while t is short."""
        if t is None:
            return torch.tensor(self.length, dtype=torch.float64)
        reached = self.diffusivity * (t + self.onset)
        return (reached / (1 + reached / self.length**2)).sqrt()

    def evenness(self, t: Tensor, extent: float) -> Tensor:
        """Falls from 1 once heat has crossed `extent` many times, and u is nearly uniform on it."""
        return 1 / (1 + (self.reach(t) / extent) ** 2)

    def log_time(self, t: Tensor) -> Tensor:
        """Time on a logarithmic scale from 0 to 1."""
        assert self.duration is not None
        return (t / self.onset).log1p() / math.log1p(self.duration / self.onset)

    def importance(self, t: Tensor, mass: Tensor, eras: int = 6) -> Tensor:
        """Weights of mean 1 that make times of this `mass` count as if `clock` had drawn them."""
        assert self.duration is not None
        logs = torch.linspace(0, math.log1p(self.duration / self.onset), eras + 1, dtype=t.dtype)
        edges = self.onset * logs.expm1()
        era = torch.bucketize(t.contiguous(), edges[1:-1])
        due = 2 / eras + edges.diff() / self.duration
        weights = (due / torch.bincount(era, mass, eras))[era]
        return weights / weights.mean()

    def clock(self, even: Tensor) -> Tensor:
        """Times for numbers in (0, 1): two thirds even in log time, and the rest even in time."""
        assert self.duration is not None
        early = self.onset * (1.5 * even * math.log1p(self.duration / self.onset)).expm1()
        return torch.where(even < 2 / 3, early, (3 * even - 2) * self.duration)


def located(problem: Problem, points: Tensor, u: float | None = None) -> At:
    """Points whose last column may be time, with a typical u for nonlinear data."""
    d = problem.dimension
    typical = None if u is None or not problem.nonlinear else points.new_full((len(points),), u)
    return At(points[:, :d], None if problem.duration is None else points[:, d], typical)


def depth(problem: Problem, normals: Tensor) -> Tensor:
    """The thickness of the domain's bounding box along normals [N, d]."""
    lo, hi = problem.domain.bounds
    return 1 / (normals / torch.from_numpy(hi - lo)).norm(dim=1)


def _exchange(
    problem: Problem, inside: At, u: float, conductivity: float, trend: Series | None
) -> tuple[float, Tensor, Tensor]:
    """A unit of volume's conductance to the outside; prescribed inflows, and their area in it."""
    conductance, inflows, areas = 0.0, [inside.x.new_zeros(1)], [inside.x.new_zeros(1)]
    for facet in problem.layout.sample_boundary(128 + 2 * len(problem.boundary), 0):
        condition = problem.boundary[str(facet.side)]
        if isinstance(condition, Periodic):
            continue
        x, w = torch.from_numpy(facet.x), torch.from_numpy(facet.w) / problem.layout.volume
        t = None if inside.t is None else inside.t[torch.arange(len(x)) % len(inside.t)]
        level = x.new_full((len(x),), u)
        residual, h = misfit(condition, At(x, t, level), level, 0 * level)
        # The factor 5 makes ℓ = L/π between two Dirichlet walls.
        wall = 5 * conductivity / depth(problem, torch.from_numpy(facet.normal))
        h = None if h is None else h / _relative(trend, x)
        conductance += (w @ (wall if h is None else h * wall / (h + wall))).item()
        if h is not None:
            inflows.append(-residual * (h == 0) / _relative(trend, x))
            areas.append(w)
    return conductance, torch.cat(inflows), torch.cat(areas)


def _trend(problem: Problem, inside: At) -> Series | None:
    logs = eigenpairs(problem.media[0].conductivity, inside).values.log().mean(1)
    if logs.max() - logs.min() < math.log(30):
        return None
    return Series.trend(inside.x, logs - (logs.max() + logs.min()) / 2, *problem.domain.bounds)


def _relative(trend: Series | None, x: Tensor) -> Tensor | float:
    return 1.0 if trend is None else trend(x).exp()


def _spread(scales: Scales, heated: float) -> float:
    spread = math.hypot(scales.spread, heated)
    constant = spread <= 1e-13 * abs(scales.offset)
    return (1e-6 * abs(scales.offset) or 1.0) if constant else spread


def _finest(problem: Heat, at: At, conductivity: float, length: float) -> float:
    """The length, at most `length`, whose mode decays as fast as the initial state does."""

    def initial(x: Tensor) -> Tensor:
        return evaluate(problem.initial, "initial", At(x))

    axes, domain = range(problem.dimension), problem.domain
    slopes = [partial(lambda x, _: initial(x), i, domain, at.x, 2**-14) for i in axes]
    gradient = torch.stack(slopes, 1).nan_to_num()
    flux = eigenpairs(problem.media[0].conductivity, at).times(gradient)
    energy = (flux * gradient).sum(1).mean().item() / conductivity
    if energy <= 0:
        return length
    return min(length, max(1e-3 * length, initial(at.x).std().item() / math.sqrt(energy)))
