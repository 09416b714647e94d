"""From the windows' reports to a `Solution`, or to the reason why there is none."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from .._problems.conductivity import is_uniform
from .._problems.data import varies
from .._problems.geometry.records import Array
from .._results.field import Accuracy
from .._results.polynomials import Polynomials, Window
from .._results.solution import Solution
from .._spaces.amplitudes import Amplitudes
from .limits import Diverged, Exhausted, Meaningless
from .report import Report, Sizes
from .scheme import Scheme
from .settings import SETTINGS


def solution_of(
    scheme: Scheme, reports: Sequence[Report], flux_goal: float, jumps: Collection[str]
) -> Solution:
    """The solution, with its flux withheld if the error of that is above `flux_goal`."""
    problem, sizes = scheme.problem, Sizes.of([r.moments for r in reports], scheme.scales)
    windows = [report.window for report in reports]
    if reports[0].bridge:
        windows.insert(0, _line(windows[0], reports[0].bridge))
    flux_error, refusal = sizes.flux_error(reports), None
    if flux_error > flux_goal:
        cause = "refining did not resolve it; it may be singular"
        if any(report.driven for report in reports):
            cause = (
                "along the field it is the anisotropy times a small slope of u, and so may rest on "
                "the last digits of the data, as on field lines that join two Dirichlet walls"
            )
        refusal = (
            f"u meets tol, but the flux has an estimated error of {flux_error:.1e}, above "
            f"√tol = {flux_goal:.1e}: {cause}"
        )
    errors = sizes.error(reports), flux_error, max(report.imbalance for report in reports)
    accuracy = Accuracy(*errors, refusal, tuple(sorted(jumps)), reports[0].resolved)
    field = Polynomials(tuple(windows), scheme.scales.offset)
    pictures = [report.picture for report in reports]
    return Solution(field, problem.layout, problem.duration, accuracy, pictures)


def _line(window: Window, end: float) -> Window:
    """From a window's first state straight to its state at `end`, with the inflows of that."""
    assert window.amplitudes is not None
    edges = np.array([0.0, end])
    ends = window.shapes.combined(window.amplitudes(edges))
    powers = np.array([[[1.0, 0.0], [-1.0, 1.0]]])
    return Window(replace(ends, inflows=ends.inflows[[1, 1]]), Amplitudes(edges, powers))


def require_meaning(report: Report, valid: tuple[float, float], allowed: float) -> None:
    """Refuse a u that lies where the problem means nothing, by far more than its own error."""
    (least, most, coldest), (low, high) = report.extremes, valid
    margin = SETTINGS.peak * max(report.errors.max(), allowed / 10)
    if coldest < -margin:
        raise Meaningless(
            f"a Radiation side falls to {coldest:.4g}, below absolute zero: more heat is drawn "
            "than its surroundings can radiate in, or u is not in kelvin"
        )
    if least != most and max(low - least, most - high) > margin:
        raise Meaningless(
            f"u leaves the range from {low:.4g} to {high:.4g}, beyond which the Nonlinear data are "
            "not finite, or the conductivity is not positive"
        )


def advice(scheme: Scheme, stop: Exhausted, reports: Sequence[Report], boxes: Array) -> str:
    """Why the solver stopped, where the error lies, and what would help with that cause.

    `boxes` are the survey's, which it made only where a function has features.
    """
    late = "max_seconds" in str(stop)
    if not reports:
        return f"no solution was reached because {stop}" + "; raise max_seconds" * late
    problem, sizes = scheme.problem, Sizes.of([r.moments for r in reports], scheme.scales)
    place, time, decay = max(reports, key=lambda report: sizes.error([report])).trouble
    where = f"x = [{', '.join(f'{c:.4g}' for c in place)}]"
    where += "" if time is None else f", t = {time:.3g}"
    medium = problem.media[max(int(problem.layout.region(place[None])[0]), 0)]
    strong, rough = scheme.scales.anisotropy > SETTINGS.cap, decay > SETTINGS.smooth
    functions = ["conductivity"] * (not is_uniform(medium.conductivity) and not strong)
    functions += [name for name in ("source", "capacity") if varies(getattr(medium, name))]
    remedy = "loosen tol" + " or raise max_seconds" * late
    if isinstance(stop, Diverged):
        remedy = "check the Nonlinear data and the heat that is put in"
    elif "float64" in str(stop) or "rounding" in str(stop):
        remedy = "loosen tol, and subtract from u any offset that dwarfs its variation"
    elif functions and ((boxes[:, 0] <= place) & (place <= boxes[:, 1])).all(1).any():
        suspects = " or ".join(functions)
        remedy = f"if the {suspects} jumps there, state each side as a Material; or else {remedy}"
    elif rough and strong:
        remedy = f"the anisotropy makes a thin layer there, so {remedy}"
    return (
        f"the estimated error is {sizes.error(reports):.1e}, above tol = {scheme.tol:g}, and the "
        f"solver stopped because {stop}. The error arises near {where}: {remedy}. The best "
        "solution found is this error's .solution"
    )
