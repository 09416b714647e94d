"""What one call of the solver may spend, and the work it keeps between rounds."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from ..._kernels import one_thread

S = TypeVar("S")
T = TypeVar("T")
FACTOR_BYTES = 4 << 30  # the QR factors of one system
CACHE_BYTES = 1 << 30
SMALL = 16384  # the bytes counted for an entry of no stated size


@contextmanager
def solving() -> Iterator[None]:
    """The state of torch that the solver runs in, whatever its caller's."""
    with torch.inference_mode(False), torch.no_grad(), one_thread():
        yield


class Exhausted(Exception):  # noqa: N818
    """A limit was reached. The message completes "the solver stopped because ..."."""


class Diverged(Exhausted):
    """A nonlinear iteration did not settle."""


class Resources:
    """The seed, device and deadline of a call, and a least-recently-used cache."""

    def __init__(self, seed: int, device: torch.device, seconds: float) -> None:
        self.seed, self.device, self.seconds = seed, device, seconds
        self._start, self.grace = time.monotonic(), 0.0  # the limit is at least `grace`
        self._cache: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._bytes = 0

    def check_time(self) -> None:
        if time.monotonic() - self._start > max(self.seconds, self.grace):
            raise Exhausted(f"max_seconds = {self.seconds:g} ran out")

    def account(self) -> Callable[[int], None]:
        """A function to claim the bytes of one factorisation from, before they are allocated."""
        total = 0

        def claim(size: int) -> None:
            nonlocal total
            total += size
            self.check_time()
            if total > FACTOR_BYTES:
                raise Exhausted(f"the factors would pass the limit of {FACTOR_BYTES >> 30} GiB")

        return claim

    def clear(self) -> None:
        self._cache.clear()
        self._bytes = 0

    def cached(
        self, key: Hashable, make: Callable[..., T], *arguments: Any, size: int = SMALL
    ) -> T:
        """`make(*arguments)`, or what it gave before under the same key."""
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key][0]
        value = make(*arguments)
        self._cache[key] = value, size
        self._bytes += size
        while self._bytes > CACHE_BYTES:
            self._bytes -= self._cache.popitem(last=False)[1][1]
        return value

    def cached_all(
        self,
        items: dict[Any, S],
        make: Callable[[list[S]], list[T]],
        sizes: dict[Any, int] | None = None,
    ) -> list[T]:
        """`cached` for items by key, where those not yet known are best made together."""
        known = {key: self._cache[key][0] for key in items if key in self._cache}
        if new := [key for key in items if key not in known]:
            known.update(zip(new, make([items[key] for key in new]), strict=True))
        sizes = sizes or dict.fromkeys(items, SMALL)
        return [self.cached(key, known.__getitem__, key, size=sizes[key]) for key in items]
