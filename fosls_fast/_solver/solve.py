"""`solve`: one call from a problem to a solution of stated accuracy."""

from __future__ import annotations

import operator

import torch

from .._problems.data import number
from .._problems.problems import Problem
from .._results.solution import Solution
from .adapt import Solver
from .limits import Deadline, solving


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
    solution about its mean. The method draws no random numbers and runs on the CPU, so `seed`
    and `device` change nothing.

    Raises:
        NotConverged: if `tol` is out of reach within `max_seconds` or the memory limit. It says
            why and where, and carries the best solution found.
        ValueError: if the data are invalid, or have no steady state.
    """
    from tqdm import tqdm

    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a Diffusion or a Heat, got {type(problem).__name__}")
    tol = number(tol, "tol", positive=True)
    if tol >= 1:
        raise ValueError(f"tol is a relative error and must be below 1, got {tol}")
    if max_seconds != float("inf"):
        max_seconds = number(max_seconds, "max_seconds", positive=True)
    try:
        operator.index(seed)
    except TypeError:
        raise TypeError(f"seed must be an integer, got {seed!r}") from None
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {device!r} cannot be used: {error}") from error
    layout = "solve: {elapsed}, round {n}{postfix}"
    with solving(), tqdm(bar_format=layout, delay=2, leave=False, disable=None) as bar:

        def progress(error: float) -> None:
            bar.set_postfix_str(f"error {error:.1e} for tol {tol:g}", refresh=False)
            bar.update()

        return Solver(problem, tol, Deadline(max_seconds), progress).run()
