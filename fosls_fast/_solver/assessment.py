"""What the losses ask of the solver: a flux scale, and the error of a trained network."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .._physics.guard import held_within
from .._physics.residuals import capacity
from .._physics.scales import Scales
from .._problems.conductivity import eigenpairs
from .._problems.data import At, evaluate
from .._problems.geometry.rules import groups
from .._problems.problems import Problem
from .._results.solution import Accuracy, Field, NotConverged, outflows
from .._spaces.slabs import Slabs
from .adapt import Solver
from .limits import Deadline, solving
from .times import earliest_time

ROUGH, PATIENCE = 1e-2, 20.0  # the tolerance that shows a flux scale; the seconds for one solve


@solving()
def flux_scale(problem: Problem) -> float:
    """The conductivity S at which the flux is S·∇u: the Rayleigh quotient of a rough solution.

    Beyond the anisotropy that the solver had to factor, a slope along the field is only its error.
    """
    offset = Scales.of(problem).offset  # a scale needs no Newton's method
    solver = Solver(held_within(problem, offset, offset), ROUGH, Deadline(PATIENCE))
    scales, x = solver.scales, problem.layout.sample(1024, 0)
    with contextlib.suppress(NotConverged):
        solver.run(flux=False)
    if not solver.reports:
        return math.sqrt(scales.weakest * scales.strongest)
    window, regions, t = solver.reports[-1].window, problem.layout.region(x), None
    if window.amplitudes is not None:
        t = window.amplitudes.edges[-1] * np.geomspace(1e-2, 1, len(x))
        t = t.clip(window.amplitudes.edges[0])
    plain = replace(
        window.shapes,
        tensors=np.broadcast_to(np.eye(x.shape[1]), window.shapes.tensors.shape),
        corrections=None,
    )
    jets = torch.from_numpy(replace(window, shapes=plain).at(x, t, True))
    energy = 0.0
    for region, i in groups(regions):
        at = At(
            torch.from_numpy(x[i]),
            None if t is None else torch.from_numpy(t[i]),
            jets[i, 0] + scales.offset,
        )
        frame = eigenpairs(solver.problem.media[region].conductivity, at)
        values = torch.minimum(
            frame.values, solver.plans[-1].cap * frame.values.amin(1, keepdim=True)
        )
        energy += float((values * frame.components(jets[i, 1:]) ** 2).sum())
    squares = float(jets[:, 1:].square().sum())
    return float(np.clip(energy / squares if squares else 0.0, scales.weakest, scales.strongest))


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
            reference, final = Solver(problem, tol, Deadline(PATIENCE)).run(), tol < 1e-10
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
