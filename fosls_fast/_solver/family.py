"""A user's function from named floats to problems, and the time there is to solve them."""

from __future__ import annotations

import inspect
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from .._problems.data import as_float64, number
from .._problems.problems import Problem
from .adapt import Solver
from .limits import Deadline


class Family:
    """`make_problem`, called with a vector of values in the order of `names`."""

    def __init__(
        self, make_problem: Callable[..., Problem], names: Iterable[str], max_seconds: float
    ) -> None:
        self.make_problem, self.names = make_problem, tuple(names)
        if not callable(make_problem):
            raise TypeError(
                "make_problem must be a function from the parameters to a Diffusion or a Heat, "
                f"got {make_problem!r:.80}"
            )
        if inspect.isfunction(make_problem):
            try:
                inspect.signature(make_problem).bind(**dict.fromkeys(self.names))
            except TypeError as error:
                raise TypeError(
                    f"make_problem must take the parameters {list(self.names)} by name, but takes "
                    f"{inspect.signature(make_problem)}: {error}"
                ) from None
        if max_seconds != math.inf:
            max_seconds = number(max_seconds, "max_seconds", positive=True)
        self.max_seconds, self.deadline = max_seconds, Deadline(max_seconds)
        self.solves = 0

    @property
    def seconds_left(self) -> float:
        return self.deadline.left

    def problem(self, values: np.ndarray) -> Problem:
        problem = self.make_problem(**self.by_name(values))
        if not isinstance(problem, Problem):
            raise TypeError(f"make_problem must return a Diffusion or a Heat, got {problem!r:.80}")
        return problem

    def solver(self, problem: Problem, tol: float, share: float = 1.0) -> Solver:
        """A solver that may spend this share of the time left."""
        self.solves += 1
        return Solver(problem, tol, Deadline(max(share * self.seconds_left, 1e-9)))

    def by_name(self, values: np.ndarray) -> dict[str, float]:
        return dict(zip(self.names, values.tolist(), strict=True))

    def describe(self, values: np.ndarray) -> str:
        return ", ".join(f"{name} = {value:.6g}" for name, value in self.by_name(values).items())


def same_geometry(a: Problem, b: Problem) -> bool:
    """Whether two problems have the same domain, material regions and duration."""
    one, other = (
        [p.duration, p.periodic, *(part.describe() for part in (p.domain, *p.layout.regions))]
        for p in (a, b)
    )
    return one == other


def named(given: Any, name: str, example: str, most: int) -> dict[str, Any]:
    """A dict with an entry for each of 1 to `most` parameters."""
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise TypeError(f"{name} must be a dict such as {example}, got {reprlib.repr(given)}")
    if not 1 <= len(given) <= most:
        raise ValueError(f"{name} must name 1 to {most} parameters, got {len(given)}")
    return dict(given)


def interval(pair: Any, name: str) -> tuple[float, float]:
    """(low, high) with low < high, where None stands for no limit."""
    if isinstance(pair, tuple | list) and len(pair) == 2:
        pair = [s * math.inf if end is None else end for s, end in zip((-1, 1), pair, strict=True)]
    ends = as_float64(pair, name)
    if ends.shape != (2,) or not ends[0] < ends[1]:
        raise ValueError(f"{name} must be (low, high) with low < high, got {reprlib.repr(pair)}")
    return ends[0].item(), ends[1].item()


def tolerance(tol: Any) -> float:
    """A relative error."""
    if (tol := number(tol, "tol", positive=True)) >= 1:
        raise ValueError(f"tol is a relative error and must be below 1, got {tol}")
    return tol
