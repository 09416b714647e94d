"""What one call of the solver may spend, and the state that it runs in."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

import torch

from .._linalg import one_thread
from .._problems.data import on_cpu


@contextmanager
def solving() -> Iterator[None]:
    """The state of torch and BLAS that the solver runs in, whatever its caller's."""
    with torch.inference_mode(False), torch.no_grad(), on_cpu(), one_thread():
        yield


class Exhausted(Exception):  # noqa: N818
    """A limit was reached. The message completes "the solver stopped because ..."."""


class Diverged(Exhausted):
    """A nonlinear iteration did not settle."""


class Meaningless(Exhausted):
    """u lies where the problem has no meaning, so there is no best solution to offer."""


class Deadline:
    """Raises when it is called after `seconds`, or after `grace` if that is longer."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.grace, self._start = seconds, 0.0, monotonic()

    @property
    def left(self) -> float:
        return self._start + self.seconds - monotonic()

    def __call__(self) -> None:
        if monotonic() - self._start > max(self.seconds, self.grace):
            raise Exhausted(f"max_seconds = {self.seconds:g} ran out")


def require_room(size: float, limit: int, what: str) -> None:
    """Refuse to allocate this many bytes if they pass a limit."""
    if size > limit:
        raise Exhausted(f"{what} would pass the limit of {limit / (1 << 30):.3g} GiB")
