"""What the losses ask of the solver: a flux scale, and the error of a trained network."""

from __future__ import annotations

import contextlib
import math

import torch
from torch import Tensor

from ..._lsq.slabs import Slabs
from ..._physics.residuals import capacity
from ..._physics.scales import Scales
from ..._problems.data import At, evaluate
from ..._problems.problems import Problem
from ..._results.solution import Accuracy, Field, NotConverged, outflows
from .adapt import Solver
from .refine import refine
from .resources import Exhausted, Resources, solving
from .schedule import earliest_time

CPU = torch.device("cpu")


@solving()
def flux_scale(problem: Problem) -> float:
    """The conductivity S at which the flux is S·∇u, from cheap trial solves if Λ is anisotropic."""
    solver = Solver(problem, 1e-3, Resources(0, CPU, math.inf))
    stage, scales = solver.stages[-1], solver.stages[-1].scales
    if len(stage.operators) == 1:
        return math.sqrt(scales.weakest * scales.strongest)
    with contextlib.suppress(Exhausted):
        for _ in range(4):
            stage.undecided = True
            stage.advance()
            if stage.bound(stage.attempt) < 0.03 or not refine(stage, stage.attempt.even, 0.0, 0.0):
                break
    exponent = stage.operators[0].exponent
    return scales.weakest ** (1 - exponent) * scales.strongest**exponent


@solving()
def assess(problem: Problem, field: Field) -> Accuracy:
    """How far a field is from a solution that `solve` makes at least ten times as accurate.

    Where that fails, the reference's own estimated error is added.
    """
    x, scales = torch.from_numpy(problem.layout.sample(8192, 0)), Scales.of(problem)
    times: list[Tensor | None] = [None]
    if problem.duration is not None:
        s = (torch.arange(len(x), dtype=x.dtype) + 0.5) * 0.6180339887498949 % 1
        ratio = earliest_time(problem.duration, scales) / problem.duration
        times = [problem.duration * s, problem.duration * ratio**s]
    values, tol = [field(x, t) for t in times], 1e-3
    while True:
        try:
            reference, final = Solver(problem, tol, Resources(0, CPU, 20.0)).run(), tol < 1e-10
        except NotConverged as failure:
            if failure.solution is None:
                raise
            reference, final = failure.solution, True
        truths = [reference.field(x, t) for t in times]
        error = max(
            _relative((v - u)[:, 0], u[:, 0] - u[:, 0].mean(), 1e-10 * u[:, 0])
            for v, u in zip(values, truths, strict=True)
        )
        if final or reference.error_estimate < 0.1 * error:
            break
        tol = max(min(0.05 * error, 0.01 * tol), 1e-11)
    flux = truths[-1][:, 1:]
    least = 1e-4 * scales.weakest / scales.length * (truths[-1][:, 0] - truths[-1][:, 0].mean())
    return Accuracy(
        error + reference.error_estimate,
        _relative(values[-1][:, 1:] - flux, flux, least) + reference.flux_error_estimate,
        _imbalance(problem, field, scales),
    )


def _relative(error: Tensor, size: Tensor, least: Tensor) -> float:
    return (error.norm() / max(size.norm(), least.norm(), 1e-300)).item()


def _imbalance(problem: Problem, field: Field, scales: Scales) -> float:
    """Heat produced less heat lost and stored, over the whole duration, relative to their sizes."""
    n = (64, 32, 14)[problem.dimension - 1]
    rules = []
    for piece in field.pieces(problem.duration):
        points, weights = map(torch.from_numpy, problem.layout.quadrature(*piece, n))
        rules.append((problem.media[piece.region], points, weights))

    def at(x: Tensor, t: float | None) -> At:
        times = None if t is None else x.new_full((len(x),), t)
        return At(x, times, field(x, times)[:, 0])

    def flows(t: float | None) -> Tensor:
        made = [w * evaluate(medium.source, "source", at(x, t)) for medium, x, w in rules]
        return torch.cat([*made, -torch.stack([*outflows(field, problem.layout, t).values()])])

    if problem.duration is None:
        heat = flows(None)
    else:
        first, end = earliest_time(problem.duration, scales), problem.duration
        slabs = Slabs(first * (end / first) ** torch.linspace(0, 1, 9, dtype=torch.float64), 6)
        steps = zip(slabs.nodes.flatten().tolist(), slabs.weights.flatten().tolist(), strict=True)
        stored = [
            w * capacity(medium, x) * (at(x, first).u - at(x, end).u)  # type: ignore[operator]
            for medium, x, w in rules
        ]
        heat = torch.cat([*(flows(t) * step for t, step in steps), *stored])
    return (heat.sum().abs() / heat.abs().sum().clamp(min=1e-300)).item()
