"""`surrogate`: one model of u over ranges of parameters."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np
import torch

from .._physics.scales import Scales
from .._problems.data import whole
from .._problems.problems import Problem
from .._results.solution import NotConverged
from .._results.surrogate import MOST_PARAMETERS, Expansion, Parameter, Surrogate, coordinates
from .._solver.family import Family, interval, named, same_geometry, tolerance
from .._solver.limits import Exhausted, solving
from .regression import Regression, Series, logarithmic
from .samples import Sample
from .scan import Scan
from .shapes import Shapes

MOST_SOLVES = (500, 2500, 5000)  # for 1, 2 and 3 parameters
# Parts of tol: for a direct solve, for the space and slabs, and for the worst check.
SOLVES, SHAPES, CHECKS = 0.05, 0.15, 0.5


def surrogate(
    make_problem: Callable[..., Problem],
    ranges: Mapping[str, tuple[float, float]],
    tol: float = 1e-4,
    *,
    seed: int = 0,
    max_seconds: float = 1800.0,
) -> Surrogate:
    """One model, `model(x, k=23.0)`, of the solutions of `make_problem(k=...)` over `ranges`.

    Its error, as `solve` measures it, is below `tol` for any values in the ranges. The model is
    fitted to direct solves, and returned once it predicts a batch of fresh ones.

    Args:
        ranges: (low, high) for one to three parameters of the coefficients and data.

    Raises:
        NotConverged: if a solve fails, or `tol` is out of reach. Its `.solution` is the best
            surrogate that was checked, if there is one.
        ValueError: if a parameter changes the domain, a material's region or the duration.
    """
    parameters = []
    for name, pair in named(ranges, "ranges", '{"k": (1.0, 100.0)}', MOST_PARAMETERS).items():
        low, high = interval(pair, f"ranges[{name!r}]")
        if not math.isfinite(high - low):
            raise ValueError(f"ranges[{name!r}] must be finite, got {pair}")
        parameters.append(Parameter(name, low, high, math.inf))
    family = Family(make_problem, ranges, max_seconds)
    tol, seed, done = tolerance(tol), whole(seed, "seed", 0), list[Surrogate]()
    with solving():
        builder = None
        try:
            builder = Builder(family, tuple(parameters), tol, seed)
            boxes, visits = builder.scan()
            for box in boxes:
                builder = Builder(family, box, tol, seed)
                done.append(builder.run(visits))
        except Exhausted as stop:
            if builder is None:
                raise NotConverged(f"no surrogate was reached because {stop}") from None
            best = (
                _joined([*done, builder.best])
                if builder.best and len(done) + 1 == len(boxes)
                else None
            )
            raise NotConverged(builder.explain(str(stop)), best) from None
    return _joined(done)


def _joined(models: list[Surrogate]) -> Surrogate:
    pieces = tuple(piece for model in models for piece in model.pieces)
    return Surrogate(pieces, max(m.error_estimate for m in models), sum(m.solves for m in models))


class Builder:
    """Fits the samples so far, checks the fit on a fresh batch, and adds that batch if it fails."""

    def __init__(
        self, family: Family, parameters: tuple[Parameter, ...], tol: float, seed: int
    ) -> None:
        self.family, self.linear, self.tol, self.seed = family, parameters, tol, seed
        self.wide = tuple(map(logarithmic, parameters))
        self.sobol = torch.quasirandom.SobolEngine(len(parameters), scramble=True, seed=seed)
        ends = [(p.low, p.high, *[0.0] * (p.low < 0 < p.high)) for p in parameters]
        self.corners = np.array([*itertools.product(*ends)])  # and 0, where u may well vanish
        self.first = self._problem(self.corners[0])
        if self.first.duration is not None and "t" in family.names:
            raise ValueError("ranges names 't', which is the time of a Heat problem; rename it")
        self.offset = Scales.of(self.first).offset
        self.best: Surrogate | None = None
        self.worst = self.corners[0]

    def scan(self) -> tuple[list[tuple[Parameter, ...]], np.ndarray]:
        """The boxes of the ranges on which the data are smooth, and values at their peaks."""
        self._require_geometry(self.corners)
        scan, sides, visits = Scan(self._problem, self.first), [], [np.empty((0, len(self.linear)))]
        base = np.array([p.value(0.6180339887498949) for p in self.wide])
        for j, (p, wide) in enumerate(zip(self.linear, self.wide, strict=True)):
            kinks, places = scan.features([p, wide], j, base)
            cuts = np.sort(kinks)
            cuts = cuts[np.diff(cuts, prepend=-np.inf) > 1e-6 * abs(cuts)].tolist()
            # Neither piece takes in the break itself, where the data have one side's value.
            gap = [1e-11 * abs(cut) + 1e-13 * (p.high - p.low) for cut in cuts]
            lows, highs = (
                [p.low, *np.add(cuts, gap).tolist()],
                [*np.subtract(cuts, gap).tolist(), p.high],
            )
            sides.append(
                [Parameter(p.name, *ends, math.inf) for ends in zip(lows, highs, strict=True)]
            )
            visits.append(np.reshape(places, (-1, len(base))))
        return [*itertools.product(*sides)], np.concatenate(visits)

    def run(self, visits: np.ndarray) -> Surrogate:
        """One piece, fitted among others at those of the `visits` that lie in it."""
        n, ends = len(self.linear), np.array([(p.low, p.high) for p in self.linear])
        visits = visits[((ends[:, 0] < visits) & (visits < ends[:, 1])).all(1)]
        self.shapes = Shapes(
            self.family.solver(self.first, self.tol), SHAPES * self.tol, self.family.deadline
        )
        pairs = zip(self.linear, self.wide, strict=True)
        parameters = tuple(p if p.low <= 0 <= p.high else wide for p, wide in pairs)
        batch = self._solve(
            np.concatenate([self.corners, visits, self._draw(parameters, 4 * n + 4)])
        )
        while True:
            self.shapes.add(batch)
            piece, series = self._fit(parameters)
            parameters, count = series.parameters, len(self.shapes.samples)
            hopeful = series.score < CHECKS * self.tol and series.errors.max() < 3 * self.tol
            batch = self._solve(self._draw(parameters, max(8 * n * hopeful, 4 * n, count // 4)))
            errors = [self._error(piece, sample) + sample.error for sample in batch]
            model = Surrogate((piece,), max(errors), count + len(batch))
            if hopeful and model.error_estimate <= CHECKS * self.tol:
                return model
            if self.best is None or model.error_estimate < self.best.error_estimate:
                self.best, self.worst = model, batch[int(np.argmax(errors))].values
            if model.solves > MOST_SOLVES[n - 1]:
                raise Exhausted(f"{model.solves} solves were not enough")

    def explain(self, reason: str) -> str:
        if self.best is None:
            return f"no surrogate was reached because {reason}"
        return (
            f"the surrogate stopped short of tol = {self.tol:g} because {reason}. Its largest "
            f"error was {self.best.error_estimate:.1e}, at {self.family.describe(self.worst)}. If "
            "u jumps or kinks in a parameter, split the range there; otherwise narrow the ranges, "
            "loosen tol or raise max_seconds. The best surrogate is this error's .solution"
        )

    def _draw(self, parameters: tuple[Parameter, ...], count: int) -> np.ndarray:
        """Values [count, n], dense near the ends as Chebyshev series need.

        Some are spread linearly or logarithmically instead, so that a coordinate which squeezes
        part of the range is still checked there.
        """
        shares = (self.sobol.draw(count, dtype=torch.float64) * math.pi / 2).sin().square()
        kinds = itertools.cycle([parameters, self.wide, parameters, self.linear, *[parameters] * 3])
        return np.array(
            [
                [p.value(share) for p, share in zip(kind, row, strict=True)]
                for row, kind in zip(shares.tolist(), kinds, strict=False)
            ]
        )

    def _problem(self, values: np.ndarray) -> Problem:
        self.family.deadline()
        try:
            return self.family.problem(values)
        except Exception as error:
            error.add_note(f"raised by make_problem at {self.family.describe(values)}")
            raise

    def _require_geometry(self, batch: np.ndarray) -> list[Problem]:
        problems = [self._problem(values) for values in batch]
        for values, problem in zip(batch, problems, strict=True):
            if not same_geometry(problem, self.first):
                raise ValueError(
                    "make_problem changes the domain, a material's region or the duration between "
                    f"{self.family.describe(self.corners[0])} and {self.family.describe(values)}; "
                    "a surrogate's parameters may change only coefficients and data"
                )
        return problems

    def _solve(self, batch: np.ndarray) -> list[Sample]:
        problems, samples, failures = self._require_geometry(batch), [], []
        for values, problem in zip(batch, problems, strict=True):
            where = self.family.describe(values)
            try:
                solver = self.family.solver(problem, SOLVES * self.tol)
                samples.append(Sample(values, problem, solver.run(flux=False), self.offset))
            except NotConverged as error:
                self.family.deadline()
                failure = Exhausted(f"the solve at {where} failed ({error})")
                sample = error.solution and Sample(values, problem, error.solution, self.offset)
                if not (sample and sample.rounded):
                    raise failure from None
                samples.append(sample)
                failures.append((sample, failure))
            except ValueError as error:
                error.add_note(f"raised by the solve at {where}")
                raise
        self._floor_sizes(samples)
        for sample, failure in failures:
            if sample.error > SOLVES * self.tol:
                raise failure
        return samples

    def _floor_sizes(self, samples: list[Sample]) -> None:
        """Give a size to the samples that have next to none, as where a source passes through 0.

        It is as small as the rounding of u allows, so that they pin the model where u vanishes
        and its relative error holds close by.
        """
        known = [s.sizes for s in (*self.shapes.samples, *samples) if not s.constant]
        for sample in samples:
            if not known:
                sample.sizes = sample.sizes + (sample.level or 1.0)
                continue
            least, most = torch.stack(known).aminmax(dim=0)
            exact = least.clamp(min=max(sample.excess, 0.01 * sample.level))
            level = exact if sample.constant else sample.level
            floor = torch.minimum(1e-3 * most, torch.as_tensor(1e-13 * level / (SOLVES * self.tol)))
            sample.sizes = torch.maximum(sample.sizes, floor)

    def _fit(self, parameters: tuple[Parameter, ...]) -> tuple[Expansion, Series]:
        shapes, slabs = self.shapes, self.shapes.slabs
        amplitudes = shapes.amplitudes
        attention = torch.stack([sample.attention(slabs) for sample in shapes.samples])
        totals = attention.sum(1)
        metric = (attention / totals[:, None]).mean(0).sqrt().repeat_interleave(amplitudes.shape[2])
        values = torch.from_numpy(np.stack([sample.values for sample in shapes.samples]))
        regression = Regression(
            values, amplitudes.flatten(1), totals.sqrt(), metric, 0.03 * self.tol
        )
        series = regression.search(parameters, self.family.deadline)
        nodes = (1, 1) if slabs is None else slabs.nodes.shape
        degrees, coefficients = regression.coefficients(series)
        piece = Expansion(
            series.parameters,
            degrees,
            coefficients.reshape(len(degrees), *nodes, -1),
            shapes.table.space,
            shapes.functions,
            slabs,
            self.offset,
        )
        return piece, series

    def _error(self, model: Expansion, sample: Sample) -> float:
        """The model's relative error, on the sample's own rule."""
        x, w, u = sample.rule()
        z = coordinates(model.parameters, torch.from_numpy(sample.values)[None])
        gap = model.snapshots(x, sample.times, z) - u
        return math.sqrt(w @ gap.square() @ sample.attention(sample.slabs))
