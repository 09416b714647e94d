"""Threads for work made of many small operations and a few large ones.

A threaded operation ends by waiting for its slowest thread. If another program holds a core, that
wait is a scheduler's time slice, and thousands of them make a solve a hundred times slower. On one
thread torch also opens no OpenMP region, which would hang in a forked process.
"""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

THREADED = 2e9  # the flops of a factorisation that repay threads
_reserve = ContextVar("reserve", default=1)  # the threads that `one_thread` holds back


@functools.cache
def _pools() -> Any:
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@functools.cache
def _torch() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)


@contextmanager
def one_thread() -> Iterator[None]:
    """Run torch and BLAS on one thread, and keep the rest of torch's count for `threads_for`."""
    token = _reserve.set(max(torch.get_num_threads(), _reserve.get()))
    # The MKL inside torch keeps a count of its own, which threadpoolctl cannot see.
    mkl = getattr(_torch(), "MKL_Set_Num_Threads_Local", lambda _: 0)
    before = mkl(1)
    try:
        with _pools().limit(limits=1):
            yield
    finally:
        mkl(before)
        _reserve.reset(token)


def threads_for(flops: float) -> AbstractContextManager[Any]:
    """The threads that are held back, if this much work repays them."""
    if flops < THREADED or _reserve.get() == 1:
        return nullcontext()
    return _pools().limit(limits=_reserve.get(), user_api="blas")
