"""Measurements as users hold them, checked and weighted."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._problems.data import as_float64
from .._problems.problems import Problem
from .._results.field import Field, evaluate
from .._results.solution import as_points, require_inside


class Readings:
    """N values of u at x [N, d] and t [N]. Residuals count in units of the noise, if it is given.

    One point, one time or one noise stands for all N.
    """

    def __init__(self, problem: Problem, x: Any, values: Any, t: Any, noise: Any) -> None:
        self.values = _column(values, "values").numpy()
        if not (n := len(self.values)):
            raise ValueError("values is empty; give at least one measurement")
        self.x = _per_value(as_points(x, problem.dimension), "x", n)
        _require_rows(self.x.isfinite().all(1), "x is not finite", self.x)
        if t is None and problem.duration is not None:
            raise TypeError("t is missing: a Heat problem needs the time of each measurement")
        if t is not None and problem.duration is None:
            raise TypeError("t was given, but make_problem returns a steady problem")
        self.t = None if t is None else _per_value(_column(t, "t"), "t", n)
        self.noise_given = noise is not None
        noise = _per_value(_column(1.0 if noise is None else noise, "noise"), "noise", n)
        _require_rows(noise > 0, "noise is a standard deviation and must be positive", noise)
        self.weights = 1 / noise.numpy()
        self.require_covered(problem)

    def require_covered(self, problem: Problem) -> None:
        """Refuse a problem whose domain or duration leaves out a measurement."""
        require_inside(problem.layout, self.x)
        if self.t is not None and (end := problem.duration) is not None:
            inside = (self.t >= -1e-6 * end) & (self.t <= (1 + 1e-6) * end)
            _require_rows(inside, f"t is outside the problem's span from 0 to {end:g}", self.t)

    def residuals(self, field: Field, problem: Problem) -> np.ndarray:
        t = None if self.t is None else self.t.clamp(0, problem.duration)
        return (evaluate(field, self.x, t, slice(0, 1))[:, 0].numpy() - self.values) * self.weights


def _column(given: Any, name: str) -> Tensor:
    column = as_float64(given, name)
    if column.squeeze().ndim > 1:
        raise ValueError(
            f"{name} must have shape [N], got {list(column.shape)}; flatten a table of sensors "
            "and times, and repeat x and t to match"
        )
    column = column.reshape(-1)
    _require_rows(column.isfinite(), f"{name} is not finite", column)
    return column


def _per_value(rows: Tensor, name: str, n: int) -> Tensor:
    if len(rows) not in (1, n):
        raise ValueError(f"{name} has {len(rows)} rows for {n} values; give one for each, or one")
    return rows.expand(n, *rows.shape[1:]).contiguous()


def _require_rows(good: Tensor, complaint: str, rows: Tensor) -> None:
    if not good.all():
        bad = torch.nonzero(~good)[:, 0].tolist()
        others = f", and {len(bad) - 1} more" if len(bad) > 1 else ""
        raise ValueError(
            f"{complaint}: row {bad[0]} is {rows[bad[0]].tolist()}{others}; "
            "correct or drop those rows"
        )
