"""Independent jobs side by side, one on each of torch's own threads."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from .backend import native

S = TypeVar("S")
T = TypeVar("T")
_BODY = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


@functools.cache
def _parallel_for() -> Any:
    """The function of torch's stable ABI that the extension borrows its threads by."""
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [_BODY, ctypes.c_void_p]
    return function


def side_by_side(job: Callable[[S], T], items: Sequence[S]) -> list[T]:
    """`job` of each item, for jobs that spend their time in operations that thread poorly.

    Operations inside a parallel region of torch's run on one thread each. Python's own threads
    would each start a full team, unless torch's global thread count were changed.
    """
    threads = torch.get_num_threads()
    if native is None or not 1 < threads <= len(items):
        return [job(item) for item in items]
    pending, results = enumerate(items), {}
    errors: list[BaseException] = []

    def work(*_: Any) -> None:
        try:
            for i, item in pending:
                if not errors:
                    results[i] = job(item)
        except BaseException as error:  # Ctrl-C too, which could not pass through C
            errors.append(error)

    _parallel_for()(0, threads, 1, _BODY(work), None)
    if errors:
        raise errors[0]
    return [results[i] for i in range(len(items))]
