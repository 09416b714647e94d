"""The shapes that users build domains from."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .records import Array, Mask

FACES = ("xmin", "xmax", "ymin", "ymax", "zmin", "zmax")


class Domain:
    """A bounded part of space with named sides."""

    dimension: int
    bounds: tuple[Array, Array]
    sides: tuple[str, ...]

    def contains(self, x: ArrayLike) -> Mask:
        """Whether each point of x [N, d] is in the closed domain, forgiving rounding."""
        lo, hi = self.bounds
        slack = 2e-7 * np.maximum(abs(lo), abs(hi))
        return np.asarray(((np.asarray(x) >= lo - slack) & (np.asarray(x) <= hi + slack)).all(1))

    def describe(self) -> dict[str, Any]:
        """A JSON-able description, for saved files."""
        return {"kind": "Box", "lo": self.bounds[0].tolist(), "hi": self.bounds[1].tolist()}

    @staticmethod
    def from_description(description: dict[str, Any]) -> "Domain":
        """The domain that `describe` described."""
        return Box(description["lo"], description["hi"])


class Box(Domain):
    """The box lo ≤ x ≤ hi in 1 to 3 dimensions, with sides xmin … zmax."""

    def __init__(self, lo: ArrayLike, hi: ArrayLike) -> None:
        a, b = np.array(lo, dtype=float, ndmin=1), np.array(hi, dtype=float, ndmin=1)
        if a.shape != b.shape or a.ndim != 1 or not 1 <= len(a) <= 3:
            raise ValueError(f"lo and hi must both have 1 to 3 coordinates, got {lo} and {hi}")
        if not (np.isfinite(b - a) & (a < b)).all():
            raise ValueError(f"lo must be finite and below hi on every axis, got {lo} and {hi}")
        self.dimension, self.bounds, self.sides = len(a), (a, b), FACES[: 2 * len(a)]

    def __repr__(self) -> str:
        return f"Box({self.bounds[0].tolist()}, {self.bounds[1].tolist()})"


class Interval(Box):
    """The interval a ≤ x ≤ b, with sides xmin and xmax."""

    def __init__(self, a: float, b: float) -> None:
        super().__init__([a], [b])
