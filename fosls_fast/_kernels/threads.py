"""Torch's threads, for work made of many small operations and a few large ones.

A threaded operation ends by waiting for its slowest thread. If another program holds a core, that
wait is a scheduler's time slice, and thousands of them make a solve a hundred times slower.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

S = TypeVar("S")
T = TypeVar("T")
_BODY = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_FLOPS = 2e7  # the least work for each thread of one operation
_reserve = ContextVar("reserve", default=1)  # the threads that `one_thread` holds back


@functools.cache
def _torch() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)


@contextmanager
def _running_on(threads: int, reserve: int) -> Iterator[None]:
    """Sets the count for the calling thread alone.

    `torch.set_num_threads` would reach threads that start meanwhile, and would turn off MKL's own
    choice of a count for good, after which some of torch's batched factorisations hang.
    """
    names = "omp_set_num_threads", "MKL_Set_Num_Threads_Local"  # a build may have neither
    openmp, mkl = (getattr(_torch(), name, lambda _: 0) for name in names)
    before, token, local = torch.get_num_threads(), _reserve.set(reserve), mkl(threads)
    openmp(threads)
    try:
        yield
    finally:
        openmp(before)
        mkl(local)
        _reserve.reset(token)


def _available() -> int:
    return max(torch.get_num_threads(), _reserve.get())


def one_thread() -> AbstractContextManager[None]:
    """Keep torch's other threads for `threads_for` and `side_by_side`."""
    return _running_on(1, _available())


def threads_for(flops: float) -> AbstractContextManager[None]:
    """As many of the threads as this much work repays."""
    return _running_on(max(1, min(_available(), int(flops / _FLOPS))), _available())


def side_by_side(job: Callable[[S], T], items: Sequence[S]) -> list[T]:
    """`job` of each item, for jobs that spend their time in operations that thread poorly."""
    threads = min(_available(), len(items))
    if threads < 2 or not hasattr(_torch(), "torch_parallel_for"):
        return [job(item) for item in items]
    pending, results = enumerate(items), {}
    errors: list[BaseException] = []

    def work(*_: Any) -> None:
        try:
            with _running_on(1, 1):  # or MKL may wait for ever for a team that it cannot have
                for i, item in pending:
                    if not errors:
                        results[i] = job(item)
        except BaseException as error:  # Ctrl-C too, which could not pass through C
            errors.append(error)

    with _running_on(threads, 1):
        _torch().torch_parallel_for(*map(ctypes.c_int64, (0, threads, 1)), _BODY(work), None)
    if errors:
        raise errors[0]
    return [results[i] for i in range(len(items))]
