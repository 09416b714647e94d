"""The residuals of a fit as a function of its parameters, with their Jacobian and its error."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from .._results.solution import NotConverged, Solution
from .._solver.adapt import Solver
from .._solver.family import Family, same_geometry
from .readings import Readings
from .unknowns import Unknowns, replaced

SHARE = 0.2  # of the time left, for one solve that the fit can do without
CHECK = 0.25  # of the tolerance, for the last solve; another space shows the error at the sensors
WIDEST = 0.2  # difference step


class Point(NamedTuple):
    """Parameters with their residuals [N], of which a norm of `blur` may be the solver's error.

    `solver` and `solution` belong to the last full solve, which lies steps of `drift` behind.
    """

    values: np.ndarray
    residuals: np.ndarray
    blur: float
    solver: Solver
    solution: Solution
    drift: float = 0.0


class Linearisation(NamedTuple):
    """The residuals' first-order model, in the coordinates of `Unknowns`."""

    jacobian: np.ndarray  # [N, n]
    errors: np.ndarray  # the norm of each column's error
    reaches: np.ndarray  # the step in each parameter over which its column changes by its own size


class Misfit:
    """`failure` says why the last trial failed, and `doubt` multiplies the solver's estimates."""

    def __init__(self, family: Family, readings: Readings, unknowns: Unknowns) -> None:
        self.family, self.readings, self.unknowns = family, readings, unknowns
        self.steps = np.full(len(family.names), 0.02)
        self.failure, self.doubt = "", 1.0
        self._last: tuple[Point, Linearisation] | None = None

    def solve(
        self, values: np.ndarray, tol: float, share: float = 1.0, *, final: bool = False
    ) -> Point:
        """A full solve. The `final` one settles the flux too, and is more exact, as a check."""
        problem = self.family.problem(values)
        self.readings.require_covered(problem)
        solver = self.family.solver(problem, tol * (CHECK if final else 1.0), share)
        solution = solver.run(flux=final)
        # Iterations in time or in u stop at a part of tol, however good the space is.
        error = max(solution.error_estimate, 0.03 * tol) * solver.sizes.least
        blur = self.doubt * float(norm(self.readings.weights)) * error
        return Point(
            values, self.readings.residuals(solution.field, problem), blur, solver, solution
        )

    def trial(self, values: np.ndarray, tol: float, share: float = SHARE) -> Point | None:
        """As `solve`, but None where there is no problem or no solution."""
        try:
            with np.errstate(all="ignore"):
                return self.solve(values, tol, share)
        except Exception as error:  # whatever the user's function raises for these values
            self._failed(values, error)
            return None

    def nearby(self, point: Point, step: np.ndarray) -> Point | None:
        """As `trial`, a step from a point, and on its spaces if the geometry is the same."""
        values = self.unknowns.moved(point.values, step)
        try:
            problem = self.family.problem(values)
            anchor = point.solver.problem
            if same_geometry(problem, anchor) and problem.nonlinear == anchor.nonlinear:
                field = point.solver.revisit(problem, self.family.deadline)
                residuals, drift = self.readings.residuals(field, problem), float(norm(step))
                return point._replace(values=values, residuals=residuals, drift=point.drift + drift)
        except Exception as error:
            self._failed(values, error)
            return None
        return self.trial(values, point.solver.tol, 1.0)

    def _failed(self, values: np.ndarray, error: Exception) -> None:
        self.failure = f"at {self.family.describe(values)}: {error}"
        if self.family.seconds_left <= 0:
            raise NotConverged(f"max_seconds = {self.family.max_seconds:g} ran out") from None

    def linearise(self, point: Point) -> Linearisation:
        if self._last is not None and self._last[0].solver is point.solver:
            before, old = self._last
            change = (point.drift - before.drift) / old.reaches.min() * norm(old.jacobian, axis=0)
            if point.blur == before.blur and (change < old.errors).all():
                return old
        columns = [self._column(point, j) for j in range(len(self.steps))]
        self._last = point, Linearisation(*(np.stack(c, -1) for c in zip(*columns, strict=True)))
        return self._last[1]

    def find_units(self, point: Point) -> None:
        """Enlarge the unit of a parameter that starts far below any size at which it acts."""
        unknowns, goal = self.unknowns, max(3e-3 * float(norm(point.residuals)), 10 * point.blur)
        down, up = unknowns.room(point.values)
        for j in np.flatnonzero(~unknowns.positive):
            for far in (0.1 * 1e3 ** np.arange(9)).clip(max=max(up[j], -down[j])):
                step = far if up[j] >= far else -far
                if (change := self._change(point, j, step)) is None:
                    break
                if norm(change) > goal:
                    # One that acts only by leaps, as an angle does, keeps its unit.
                    half = self._change(point, j, step / 2) if far > 1 else None
                    if half is not None and norm(2 * half - change) < norm(change) / 3:
                        unknowns.unit[j] *= far
                    break

    def _change(self, point: Point, j: int | np.integer, step: float) -> np.ndarray | None:
        other = self.nearby(point, replaced(0 * self.steps, j, step))
        return None if other is None else other.residuals - point.residuals

    def _column(self, point: Point, j: int) -> tuple[np.ndarray, float, float]:
        """Second-order differences, at the step that balances the blur against the curvature."""
        blur = point.blur + 1e-15 * norm(self.readings.values * self.readings.weights) + 1e-100
        for _ in range(8):
            h, slope, bend = self._differences(point, j, self.steps[j])
            blur = max(blur, 1e-15 * h * norm(slope))
            first, second = norm(slope), max(norm(bend) - 4 * blur / h**2, 0.0)
            third = max(first, second, second**2 / max(first, second * h, 1e-100), 1e-100)
            self.steps[j] = min((blur / third) ** (1 / 3), WIDEST)
            error = float(blur / h + third * h**2 / 6)
            if self.steps[j] > h / 5:
                break
        return slope, error, float(max(first / (second + 1e-100), 2 * h))

    def _differences(self, point: Point, j: int, h: float) -> tuple[float, np.ndarray, np.ndarray]:
        """The step taken, and two derivatives: central, or one-sided next to a limit."""
        down, up = (room[j] for room in self.unknowns.room(point.values))
        h = min(h, max(-down, up) / 2)
        for _ in range(8):
            found: dict[float, np.ndarray] = {}
            for step in (h, -h, 2 * h, -2 * h):
                wanted = down <= step <= up and (abs(step) == h or step / 2 in found)
                if wanted and (change := self._change(point, j, step)) is not None:
                    found[step] = change / step
                if len(found) == 2:
                    (a, one), (b, other) = found.items()
                    return h, (b * one - a * other) / (b - a), 2 * (other - one) / (b - a)
            h /= 30
        raise NotConverged(
            f"{self.family.names[j]} cannot be varied either way: it fails {self.failure}"
        )
