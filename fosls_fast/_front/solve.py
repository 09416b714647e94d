"""`solve`: one call from a problem to a solution of stated accuracy."""

from __future__ import annotations

import operator

import torch

from .._problems.data import number
from .._problems.problems import Problem
from .._results.solution import Solution
from .solver.adapt import Solver
from .solver.resources import Resources, solving


def solve(
    problem: Problem,
    tol: float = 1e-4,
    *,
    seed: int = 0,
    device: str | torch.device = "cpu",
    max_seconds: float = 120.0,
) -> Solution:
    """Solve a `Diffusion` or `Heat` problem to a relative error of `tol`, and its flux to √tol.

    The error is the RMS of u - exact over the domain (and time), divided by the RMS of the exact
    solution about its mean. The same `seed` gives the same solution.

    Raises:
        NotConverged: if `tol` is out of reach within `max_seconds` or the memory limit. It says
            why and where, and carries the best solution found.
        ValueError: if the data are invalid, or have no steady state.
    """
    with solving():
        return prepare(problem, tol, seed, device, max_seconds).run()


def prepare(
    problem: Problem, tol: float, seed: int, device: str | torch.device, max_seconds: float
) -> Solver:
    """A solver for checked arguments."""
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a Diffusion or a Heat, got {type(problem).__name__}")
    tol = number(tol, "tol", positive=True)
    if tol >= 1:
        raise ValueError(f"tol is a relative error and must be below 1, got {tol}")
    if max_seconds != float("inf"):
        max_seconds = number(max_seconds, "max_seconds", positive=True)
    try:
        seed = operator.index(seed) % 2**63
    except TypeError:
        raise TypeError(f"seed must be an integer, got {seed!r}") from None
    try:
        device = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {device!r} cannot be used: {error}") from error
    return Solver(problem, tol, Resources(seed, device, max_seconds))
