"""The functions of one argument, and their derivatives of every order, once for all back ends.

While a graph is being differentiated, the k-th derivative of a function is a single node, whose own
derivative is the next. `expand` then writes each in terms of the values that a back end computes.
"""

import math

from .graph import ZERO, Node, add_all, function


def slope(node: Node) -> Node:
    """f'(z), for a node f(z) or a multiple of one."""
    if node.op == "scale":
        return node.data * slope(node.args[0])
    if node.op == "constant":
        return ZERO
    (z,), (name, k) = node.args, node.data
    match name:
        case "power":  # which stays a function even where it is z itself
            return k * (function("power", z, k - 1) if k != 1 else z**0)
        case "exp" | "expm1":
            return function("exp", z)
        case "log":
            return function("power", z, -1.0)
        case "sin":
            return function("cos", z)
        case "cos":
            return -function("sin", z)
        case "softplus":
            return function("sigmoid", z)
        case "floor":
            return ZERO
    return function(name, z, k + 1)


def expand(name: str, z: Node, k: float) -> Node:
    """A function node in terms of those with no order, which are the back ends' own."""
    if name == "power":
        return _power(z, k)
    f = [function(name, z)]
    for n in range(int(k)):
        f.append(_next(name, z, f, n))
    return f[-1]


def _next(name: str, z: Node, f: list[Node], n: int) -> Node:
    """Derivative n + 1 from the lower ones, by Leibniz's rule on a differential equation."""
    if name in ("tanh", "sigmoid"):  # f' = 1 - f², and f' = f - f²
        halves = [math.comb(n, j) * (1 + (2 * j < n)) * f[j] * f[n - j] for j in range(n // 2 + 1)]
        return (f[n] if name == "sigmoid" else int(n == 0)) - add_all(halves)
    if name == "erfc":  # f'' = -2 z f'
        if n == 0:
            return -2 / math.sqrt(math.pi) * function("exp", -z * z)
        return -2 * (z * f[n] + (n - 1) * f[n - 1])
    if n == 0:
        return _power(1 + z * z if name == "atan" else 1 + z, -1)
    if name == "atan":  # (1 + z²) f' = 1
        return -n * f[1] * (2 * z * f[n] + (n - 1) * f[n - 1])
    return -n * f[1] * f[n]  # log1p: (1 + z) f' = 1


def _power(z: Node, p: float) -> Node:
    if 2 * p % 1 or abs(p) > 32:
        return function("power", z, p)
    if p < 0:
        return function("reciprocal", _power(z, -p))
    if p % 1:
        return function("sqrt", z) * _power(z, p - 0.5)
    if p < 2:
        return z ** int(p)
    half = _power(z, p // 2)
    return half * half * z ** int(p % 2)
