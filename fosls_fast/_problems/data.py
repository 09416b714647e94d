"""Numbers and functions as users give them, turned into checked float64 tensors."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._kernels import is_symbolic


class At(NamedTuple):
    """Where data are wanted: positions [N, d], times [N], and u [N] for nonlinear data."""

    x: Tensor
    t: Tensor | None = None
    u: Tensor | None = None


@dataclass(frozen=True)
class Nonlinear:
    """A conductivity or source that depends on u: `function(x, u)`, or `(x, t, u)` in `Heat`."""

    function: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"Nonlinear takes a function of (x, u), got {self.function!r}")


Datum = float | Callable[..., Any] | Nonlinear


@contextlib.contextmanager
def on_cpu() -> Iterator[None]:
    """Make new tensors on the CPU, whatever torch's default device. It also decorates functions."""
    usual = torch.get_default_device().type == "cpu"  # a device context slows every torch call
    with contextlib.nullcontext() if usual else torch.device("cpu"):
        yield


def as_float64(value: Any, name: str) -> Tensor:
    """A number, nested list, array or tensor as a float64 CPU tensor with no graph."""
    if isinstance(value, Tensor) and not value.is_complex():
        return value.detach().to("cpu", torch.float64)
    if type(value) is float:  # the usual case, for which a masked array is slow
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    try:
        array = np.ma.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeError(f"{name} must be real numbers in a regular array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be real numbers, got {value!r:.80}")
    return torch.from_numpy(np.array(np.ma.filled(array.astype(np.float64), np.nan), order="C"))


def number(value: Any, name: str, *, positive: bool = False) -> float:
    """One finite number."""
    tensor = as_float64(value, name)
    if tensor.numel() != 1:
        raise ValueError(f"{name} must be one number, got shape {list(tensor.shape)}")
    result = tensor.item()
    if not np.isfinite(result) or (positive and result <= 0):
        kind = "positive and finite" if positive else "finite"
        raise ValueError(f"{name} must be {kind}, got {result}")
    return result


def whole(value: Any, name: str, low: int, high: int | None = None) -> int:
    """One whole number within limits; 1e6 counts as one."""
    result = number(value, name)
    if isinstance(value, bool) or result != int(result):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if result < low or (high is not None and result > high):
        limits = f"at least {low}" if high is None else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be {limits}, got {value}")
    return int(value)


def datum(value: Any, name: str, *, positive: bool = False, nonlinear: bool = False) -> Datum:
    """A number or a function, checked as far as it can be without calling it."""
    if isinstance(value, Nonlinear):
        if not nonlinear:
            raise TypeError(f"{name} cannot be Nonlinear; only conductivities and sources can")
        return value
    if callable(value):
        return value
    if (values := as_float64(value, name)).numel() > 1:
        raise ValueError(
            f"{name} must be one number or a function, got shape {list(values.shape)}; wrap "
            "measured values in Gridded or Scattered"
        )
    return number(values, name, positive=positive)


def varies(value: Any) -> bool:
    """Whether a datum is a function rather than a constant."""
    return callable(value) or isinstance(value, Nonlinear)


def require_arguments(value: Any, name: str, timed: bool) -> None:
    """Refuse a function in which t or u would silently take the place of a default value.

    `lambda x, q=2.0` may mean a constant q or a time called q, and only its author knows which.
    """
    nonlinear = isinstance(value, Nonlinear)
    passed = "x" + "t" * timed + "u" * nonlinear
    try:
        signature = inspect.signature(value.function if nonlinear else value)
    except (TypeError, ValueError):  # a constant, or a builtin with no signature
        return
    for given, taken in list(zip(passed, signature.parameters.values(), strict=False))[1:]:
        optional = taken.default is not taken.empty and taken.default is not None
        meant = taken.name in ({"t", "time"} if given == "t" else {"u"})
        if optional and taken.kind is not taken.KEYWORD_ONLY and not meant:
            raise TypeError(
                f"{name} must be a function of ({', '.join(passed)}), so its argument "
                f"{taken.name} would get {given} in place of its default; put {given} before it, "
                f"or call it {given} if that is what it is"
            )


def call(value: Any, name: str, at: At) -> Tensor:
    """The raw result of a datum at points, of whatever shape it has."""
    if isinstance(value, Nonlinear):
        if is_symbolic(at.u):  # which finds the derivatives itself
            with _calling():
                return value.function(*(part.clone() for part in at if part is not None))
        return _tangent(value, name, at)
    if not callable(value):
        return torch.as_tensor(value, dtype=torch.float64)
    return _call(value, name, {"x": at.x, "t": at.t})


def evaluate(value: Datum, name: str, at: At) -> Tensor:
    """A scalar datum at points, [N]."""
    return scalars(call(value, name, at), name, at)


def scalars(result: Tensor, name: str, at: At) -> Tensor:
    """A result of shape [N], [N, 1] or a scalar, as finite values [N]."""
    if is_symbolic(result):
        return result.reshape(len(result))
    n = len(at.x)
    if result.shape not in ((), (1,), (n,), (n, 1)):
        raise ValueError(
            f"{name} returned shape {list(result.shape)} for {n} points; return one value a "
            "point, of shape [N] or [N, 1] (x has shape [N, d], so its first column is x[:, 0])"
        )
    result = result.reshape(-1).expand(n)
    require(result.isfinite(), f"{name} is not finite", at)
    return result


def require(good: Tensor, complaint: str, at: At) -> None:
    """Raise, naming the first point at which `good` [N] is false."""
    if not good.all():
        i = int(good.logical_not().nonzero()[0])
        where = [f"{k} = {v[i].tolist()}" for k, v in at._asdict().items() if v is not None]
        raise ValueError(f"{complaint} at {', '.join(where)}")


def _call(function: Callable[..., Any], name: str, given: dict[str, Tensor | None]) -> Tensor:
    """Call a user's function, and refuse one that was written for a single point."""
    arguments = {key: value.detach() for key, value in given.items() if value is not None}
    result, n = _attempt(function, name, arguments), len(arguments["x"])
    d = arguments["x"].shape[1]
    if n > 1 and result.shape[:1] != (n,) and result.shape in ((), (1,), (d,), (d, d)):
        _require_constant(function, name, arguments, result)
    return result


def _require_constant(
    function: Callable[..., Any], name: str, arguments: dict[str, Tensor], result: Tensor
) -> None:
    """One value for many points stands for all only if each point alone gives it too."""
    with contextlib.suppress(Exception):
        function(*[_Unreadable()] * len(arguments))
        return
    with contextlib.suppress(Exception):
        for i in np.random.default_rng(0).permutation(len(arguments["x"])).tolist():
            alone = _attempt(function, name, {key: v[i : i + 1] for key, v in arguments.items()})
            if not torch.equal(alone, result):
                break
        else:
            return
    raise ValueError(
        f"{name} returned shape {list(result.shape)} for {len(arguments['x'])} points, yet depends "
        "on them, so it seems written for one point. It gets all the points at once, as x [N, d]: "
        "use x[:, 0] for x[0], reduce along axis 1, and use where() in place of if"
    )


class _Unreadable:
    """An argument that only a function which ignores it can take."""

    def _refuse(self, *arguments: Any, **options: Any) -> Any:
        raise TypeError("the argument was read")

    __array__ = __bool__ = __eq__ = __ne__ = _refuse


@contextlib.contextmanager
def _calling() -> Iterator[None]:
    """Sources made by autograd need gradients on; NumPy warns about torch's __array_wrap__."""
    with torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "__array_wrap__", DeprecationWarning)
        yield


def _attempt(function: Callable[..., Any], name: str, arguments: dict[str, Tensor]) -> Tensor:
    """Call a user's function on copies of its arguments: tensors or, failing that, arrays."""
    with _calling():
        try:
            result = function(*(value.clone() for value in arguments.values()))
        except (TypeError, AttributeError, ValueError, RuntimeError, IndexError) as error:
            try:
                result = function(*(value.numpy().copy() for value in arguments.values()))
            except Exception as second:
                _check_signature(function, name, list(arguments))
                error.add_note(
                    f"raised by the function given as {name}, on tensors with x of shape "
                    f"{list(arguments['x'].shape)}; on NumPy arrays it raised {second!r}"
                )
                raise error from None
    return as_float64(result, f"the result of {name}")


def _check_signature(function: Callable[..., Any], name: str, arguments: list[str]) -> None:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        raise TypeError(
            f"{name} must be a function of ({', '.join(arguments)}), but takes "
            f"{inspect.signature(function)}"
        ) from None
    except ValueError:  # a builtin with no signature: let its own error speak
        pass


def _tangent(value: Nonlinear, name: str, at: At) -> Tensor:
    """A nonlinear datum with the right value and, for autograd, two right derivatives in u.

    Central differences give those, so that functions written in NumPy work too.
    """
    if at.u is None:
        raise TypeError(f"{name} is Nonlinear, which is not supported here; use solve")

    def function(u: Tensor) -> Tensor:
        return _call(value.function, name, {"x": at.x, "t": at.t, "u": u})

    u = at.u.detach()
    result = function(u)
    followed = at.u.requires_grad or forward_ad.unpack_dual(at.u).tangent is not None
    if not followed or result.shape[:1] != u.shape:
        return result
    shape = (-1,) + (1,) * (result.ndim - 1)
    step = 2e-5 * (u.abs() + 1e-3 * u.abs().max()).clamp(min=1e-30)
    wide = 50 * step  # a second difference loses twice the digits to rounding
    slope = (function(u + step) - function(u - step)) / (2 * step).reshape(shape)
    bend = (function(u + wide) - 2 * result + function(u - wide)) / (wide**2).reshape(shape)
    slope, bend = (part.nan_to_num(0.0, 0.0, 0.0) for part in (slope, bend))
    change = (at.u - u).reshape(shape)
    return result + (slope + bend * change / 2) * change
