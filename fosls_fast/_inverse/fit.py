"""`fit`: the parameters of a problem, from measurements of u."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.linalg import norm
from torch import Tensor

from .._problems.data import number, whole
from .._problems.problems import Problem
from .._results.solution import NotConverged, Solution
from .._solver.family import Family, interval, named, tolerance
from .._solver.limits import solving
from .appraisal import Appraisal
from .descent import COARSEST, USUAL, Descent
from .misfit import Misfit, Point
from .readings import Readings
from .unknowns import Unknowns

MOST_PARAMETERS = 100


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """What `fit` found. The standard error of an `undetermined` parameter is infinite."""

    parameters: dict[str, float]
    standard_errors: dict[str, float]
    covariance: Tensor  # [n, n], in the order of `parameters`; NaN where a standard error is not
    solution: Solution
    residuals: Tensor  # [N]: the solution less the values
    undetermined: tuple[str, ...]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        parts = [
            f"{name} undetermined"
            if name in self.undetermined
            else f"{name} = {value:.7g} ± {self.standard_errors[name]:.2g}"
            for name, value in self.parameters.items()
        ]
        misfit = self.residuals.square().mean().sqrt()
        return "\n".join([f"Fit({', '.join(parts)}, RMS misfit {misfit:.2g})", *self.notes])


def fit(
    make_problem: Callable[..., Problem],
    start: Mapping[str, float],
    x: Any,
    values: Any,
    *,
    t: Any = None,
    noise: Any = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    tol: float = 1e-6,
    seed: int = 0,
    max_seconds: float = 600.0,
) -> Fit:
    """The parameters at which the solution of `make_problem(**parameters)` best fits `values`.

    It warns, and says so in the result's `notes`, if the data cannot determine a parameter, if one
    ends on a bound, or if the misfit is far above the noise.

    Args:
        start: a first guess for each parameter, by name.
        x, values, t: the measurements of u: [N, d], [N] and, for `Heat`, [N].
        noise: their standard deviation, a number or [N]; by default it is read from the misfit.
        bounds: (low, high) for any of the parameters; None is no limit.
        tol: the relative error that the solves may cause in a parameter, where the noise
            does not cause far more.

    Raises:
        NotConverged: if the parameters do not settle within `max_seconds`. It names the best.
    """
    start = named(start, "start", '{"k": 1.0}', MOST_PARAMETERS)
    first = np.array([number(value, f"start[{name!r}]") for name, value in start.items()])
    limits, tol = _limits(bounds, start, first), tolerance(tol)
    whole(seed, "seed", 0)
    family = Family(make_problem, start, max_seconds)
    with solving():
        readings = Readings(family.problem(first), x, values, t, noise)
        misfit = Misfit(family, readings, Unknowns(family, first, limits))
        try:
            descent = Descent(misfit, misfit.solve(first, COARSEST), tol)
        except NotConverged as error:
            where = f"the problem at the start, {family.describe(first)}, was not solved"
            raise NotConverged(f"{where}: {error}", error.solution) from None
        try:
            result = _result(descent, *_search(descent))
        except NotConverged as error:
            raise NotConverged(
                f"the fit did not converge: {error}. The best values so far are "
                f"{family.describe(descent.point.values)}, and this error's .solution is the last "
                "one solved",
                descent.point.solution,
            ) from None
    for note in result.notes:
        warnings.warn(note, stacklevel=2)
    return result


def _limits(bounds: Any, start: dict[str, float], first: np.ndarray) -> np.ndarray:
    limits = dict.fromkeys(start, (-math.inf, math.inf))
    if bounds is not None and not (isinstance(bounds, Mapping) and not bounds):
        for name, pair in named(bounds, "bounds", '{"k": (0, None)}', MOST_PARAMETERS).items():
            if name not in start:
                raise ValueError(f"bounds names {name!r}, but the parameters are {list(start)}")
            limits[name] = interval(pair, f"bounds[{name!r}]")
    for value, (name, (low, high)) in zip(first, limits.items(), strict=True):
        if not low <= value <= high:
            raise ValueError(f"start[{name!r}] = {value:g} is outside its bounds {low, high}")
    return np.array(list(limits.values()))


def _search(descent: Descent) -> tuple[Appraisal, Point]:
    """Descend until no better point is in sight and a solve on another space agrees."""
    misfit = descent.misfit
    misfit.find_units(descent.point)
    for _ in range(12):
        appraisal = Appraisal(descent.run())
        if better := appraisal.better():
            descent.point = better
            continue
        point = descent.point
        final = misfit.solve(point.values, point.solver.tol, final=True)
        # Where a sensor sits, the error may be far above the mean that the solver estimates.
        excess = float(norm(final.residuals - point.residuals)) / (point.blur + final.blur + 1e-300)
        if excess < 3:
            return appraisal, final
        misfit.doubt *= 1 if point.drift else 2 * excess
        descent.anchor()
    raise NotConverged("each minimum led to another")


def _result(descent: Descent, appraisal: Appraisal, final: Point) -> Fit:
    family, local, errors = descent.misfit.family, appraisal.local, appraisal.errors
    notes, tol = appraisal.notes(), descent.point.solver.tol
    if tol <= descent.finest and (tol > USUAL or (tol > 1e-8 and final.blur > local.noise)):
        notes.append(
            f"the solver reached tol = {tol:.0e} and no less, and the standard errors include its "
            "error; raise max_seconds for more"
        )
    scales = np.where(np.isfinite(errors), errors, np.nan) / local.spreads
    return Fit(
        family.by_name(final.values),
        family.by_name(errors),
        torch.from_numpy(local.covariance * scales * scales[:, None]),
        final.solution,
        torch.from_numpy(final.residuals / descent.misfit.readings.weights),
        tuple(appraisal.names[appraisal.undetermined].tolist()),
        tuple(notes),
    )
