"""What a user's function reads besides its arguments, where its code shows all of that."""

from __future__ import annotations

import builtins
import dis
import math
import operator
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

Reads = list[tuple[Callable[[], Any], Any]]  # a way to look a name up, and what it then held

_BUILTINS = {"abs", "enumerate", "float", "int", "len", "list", "max", "min", "range", "sum", "zip"}
_WRITES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "IMPORT_NAME"}


def unchanged(function: Any) -> Callable[[], bool] | None:
    """A test of whether `function` would still make the torch calls that it makes now.

    There is one for a plain function that names only numbers, tensors, torch, math, NumPy and
    other such functions. An object, list or dict could change unseen.
    """
    reads: Reads = []
    try:
        if not _is_closed(function, reads, set()):
            return None
    except ValueError:  # it names a variable that has no value yet
        return None
    return lambda: all([look() is value for look, value in reads])


def _is_closed(value: Any, reads: Reads, seen: set[Any]) -> bool:
    if value is None or isinstance(value, int | float | str | np.number | Tensor):
        return True
    if type(value) is tuple:
        return all(_is_closed(item, reads, seen) for item in value)
    if type(value) is BuiltinFunctionType:
        return value.__module__ in ("torch", "math")
    if type(value) is not FunctionType:
        return any(value is module for module in (torch, math, np))
    if value in seen:
        return True
    seen.add(value)
    if (names := _globals(value.__code__)) is None or value.__kwdefaults__ or vars(value):
        return False
    looks: list[Callable[[], Any]] = [partial(getattr, value, "__defaults__")]
    looks += [partial(getattr, cell, "cell_contents") for cell in value.__closure__ or ()]
    for name in names:
        if name in value.__globals__ or name not in _BUILTINS:
            looks.append(partial(value.__globals__.get, name, builtins))
    own = [(look, look()) for look in looks]
    reads += [*own, (partial(operator.attrgetter("__code__"), value), value.__code__)]
    return all(_is_closed(held, reads, seen) for _, held in own)


def _globals(code: CodeType) -> set[str] | None:
    """The global names that code and the functions within it read, if it leaves no state behind."""
    steps = list(dis.get_instructions(code))
    inner = [_globals(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    rebinds = any(
        step.opname == "STORE_DEREF" and step.argval in code.co_freevars for step in steps
    )
    if rebinds or "random" in code.co_names or any(step.opname in _WRITES for step in steps):
        return None
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    return None if None in inner else names.union(*inner)  # type: ignore[arg-type]
