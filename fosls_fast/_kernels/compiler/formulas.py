"""Torch's pointwise operators as expressions of graph nodes, under their names in ATen."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from .graph import Node, Value, compare, function, lift, make, select
from .recording import Untraceable

exp, expm1, log, log1p = (partial(function, name) for name in ("exp", "expm1", "log", "log1p"))
sin, cos, atan, floor = (partial(function, name) for name in ("sin", "cos", "atan", "floor"))
tanh, sigmoid, erfc = (partial(function, name) for name in ("tanh", "sigmoid", "erfc"))
less, at_most, equal = (partial(compare, name) for name in ("less", "at_most", "equal"))


def stop(x: Node) -> Node:
    return make("stop", [x])


def sign(x: Node) -> Node:
    return less(0, x) - less(x, 0)


def power(x: Value, p: Value) -> Node:
    if isinstance(p, Node) and p.op == "constant":
        p = p.data
    if not isinstance(p, Node):
        return lift(x) ** p
    if isinstance(x, Node):  # exp(p log x) would be wrong for x ≤ 0
        raise Untraceable("raises a tensor to the power of a tensor")
    return exp(p * math.log(x))


def divide(a: Value, b: Value, rounding_mode: str | None = None) -> Node:
    if rounding_mode:
        raise Untraceable("uses a rounded division")
    return lift(a) / b


def maximum(a: Node, b: Node) -> Node:
    """At a tie both arguments share the derivative, as in torch."""
    return select(less(a, b), b, select(less(b, a), a, (a + b) / 2))


def clamp(x: Node, min: Value | None = None, max: Value | None = None) -> Node:
    x = x if min is None else select(less(x, min), min, x)
    return x if max is None else select(less(max, x), max, x)


def softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    return select(less(threshold, beta * x), x, function("softplus", beta * x) / beta)


def gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return x * erfc(-x / math.sqrt(2)) / 2


def elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    left = at_most(x, 0)  # the other branch must stay finite, or its zero gradient would be NaN
    return scale * select(left, alpha * expm1(input_scale * select(left, x, 0)), x)


def hardtanh(x: Node, min_val: float = -1, max_val: float = 1) -> Node:
    return select(at_most(x, min_val), min_val, select(at_most(max_val, x), max_val, x))


def atan2(y: Node, x: Node) -> Node:
    """The angle from the nearer axis, whose tangent is at most 1."""
    steep = less(x * x, y * y)
    angle = atan(select(steep, -x, y) / select(steep, y, select(equal(x, 0), 1, x)))
    side = 1 - 2 * less(y, 0)
    return angle + math.pi * side * select(steep, 0.5, less(x, 0))


def asinh(x: Node) -> Node:
    side = 1 - 2 * less(x, 0)  # the formula cancels for negative arguments
    return side * log1p(side * x + x * x / (1 + (1 + x * x) ** 0.5))


def erfcx(x: Node) -> Node:
    """exp(x²) erfc x. Past 4, where its factors head out of range, Laplace's continued fraction."""
    near = less(x, 4)
    small, large = select(near, x, 0), select(near, 4, x)
    fraction = large
    for k in range(24, 0, -1):
        fraction = large + k / 2 / fraction
    return select(near, exp(small * small) * erfc(small), 1 / math.sqrt(math.pi) / fraction)


FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "mul": lambda a, b: a * b,
    "div": divide,
    "neg": lambda x: -x,
    "reciprocal": lambda x: x**-1,
    "pow": power,
    "sqrt": lambda x: x**0.5,
    "rsqrt": lambda x: x**-0.5,
    "addcmul": lambda a, b, c, value=1: a + value * b * c,
    "addcdiv": lambda a, b, c, value=1: a + value * b / c,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "hypot": lambda a, b: (a * a + b * b) ** 0.5,
    "exp": exp,
    "exp2": lambda x: power(2, x),
    "expm1": expm1,
    "log": log,
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "log1p": log1p,
    "sin": sin,
    "cos": cos,
    "tan": lambda x: sin(x) / cos(x),
    "atan": atan,
    "atan2": atan2,
    "asin": lambda x: atan2(x, (1 - x * x) ** 0.5),
    "acos": lambda x: atan2((1 - x * x) ** 0.5, x),
    "asinh": asinh,
    "atanh": lambda x: (log1p(x) - log1p(-x)) / 2,
    "sinh": lambda x: (expm1(x) - expm1(-x)) / 2,
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "tanh": tanh,
    "erf": lambda x: 1 - erfc(x),
    "erfc": erfc,
    "special_erfcx": erfcx,
    "acosh": lambda x: log1p(x - 1 + ((x - 1) * (x + 1)) ** 0.5),
    "floor": floor,
    "ceil": lambda x: -floor(-x),
    "remainder": lambda a, b: a - b * floor(lift(a) / b),
    "abs": lambda x: sign(x) * x,
    "sign": sign,
    "sgn": sign,
    "maximum": maximum,
    "minimum": lambda a, b: -maximum(-a, -b),
    "clamp": clamp,
    "clamp_min": clamp,
    "clamp_max": lambda x, max: clamp(x, None, max),
    "where": select,
    "masked_fill": lambda x, mask, value: select(mask, value, x),
    "lt": less,
    "le": at_most,
    "gt": lambda a, b: less(b, a),
    "ge": lambda a, b: at_most(b, a),
    "eq": equal,
    "ne": lambda a, b: 1 - equal(a, b),
    "logical_not": lambda x: equal(x, 0),
    "logical_and": lambda a, b: 1 - equal(a * b, 0),
    "logical_or": lambda a, b: 1 - equal(a, 0) * equal(b, 0),
    "bitwise_and": lambda a, b: a * b,
    "bitwise_or": lambda a, b: a + b - a * b,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "gelu": gelu,
    "softplus": softplus,
    "mish": lambda x: x * tanh(function("softplus", x)),
    "log_sigmoid": lambda x: -function("softplus", -x),
    "relu": lambda x: select(at_most(x, 0), 0, x),
    "leaky_relu": lambda x, negative_slope=0.01: select(less(0, x), x, negative_slope * x),
    "_prelu_kernel": lambda x, weight: select(less(0, x), x, weight * x),
    "elu": elu,
    "celu": lambda x, alpha=1: elu(x, alpha, 1, 1 / alpha),
    "hardtanh": hardtanh,
    "hardsigmoid": lambda x: hardtanh(x / 6 + 0.5, 0, 1),
    "hardswish": lambda x: x * hardtanh(x / 6 + 0.5, 0, 1),
}
