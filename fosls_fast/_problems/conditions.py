"""Boundary conditions, and their assignment to the sides of a domain."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from .data import Datum, datum
from .geometry import Domain

STEFAN_BOLTZMANN = 5.670374419e-8  # W m⁻² K⁻⁴


@dataclass(frozen=True)
class Condition:
    """What holds on a side. Its data are numbers or functions of x, or of (x, t) in `Heat`."""

    def __post_init__(self) -> None:
        for field in fields(self):
            name = f"{type(self).__name__}'s {field.name}"
            object.__setattr__(self, field.name, datum(getattr(self, field.name), name))

    def _within(self, name: str, low: float, high: float, meaning: str) -> None:
        value = getattr(self, name)
        if isinstance(value, float) and not low <= value <= high:
            raise ValueError(f"{type(self).__name__}'s {name} must be {meaning}, got {value}")


@dataclass(frozen=True)
class Dirichlet(Condition):
    """u = g."""

    g: Datum


@dataclass(frozen=True)
class Neumann(Condition):
    """Λ∇u·n = g: the heat flowing in through a unit of area."""

    g: Datum


@dataclass(frozen=True)
class Robin(Condition):
    """-Λ∇u·n = h (u - ambient)."""

    h: Datum
    ambient: Datum

    def __post_init__(self) -> None:
        super().__post_init__()
        self._within("h", 0, float("inf"), "zero or positive")


@dataclass(frozen=True)
class Radiation(Condition):
    """-Λ∇u·n = emissivity · σ_SB · (u⁴ - ambient⁴), in SI units with u in kelvin."""

    emissivity: Datum
    ambient: Datum

    def __post_init__(self) -> None:
        super().__post_init__()
        self._within("emissivity", 0, 1, "between 0 and 1")
        self._within("ambient", 0, float("inf"), "in kelvin, so not negative")


@dataclass(frozen=True)
class Periodic(Condition):
    """u and its flux continue on the opposite side of a box, which must be `Periodic` too."""


OPPOSITE = {f"{a}{p}": f"{a}{q}" for a in "xyz" for p, q in (("min", "max"), ("max", "min"))}


def by_side(boundary: Any, domain: Domain) -> dict[str, Condition]:
    """One condition for each side of the domain, from one condition or a mapping of them."""
    given = dict(boundary) if isinstance(boundary, Mapping) else {"rest": boundary}
    for side, condition in given.items():
        if not isinstance(condition, Condition):
            raise TypeError(
                "boundary must be a condition such as Dirichlet(0.0), or a dict from side names "
                f"to conditions, got {condition!r:.80}"
            )
        if side != "rest" and side not in domain.sides:
            raise ValueError(
                f"boundary names the unknown side {side!r}; the sides are {list(domain.sides)}"
            )
    missing = [side for side in domain.sides if side not in given]
    if missing and "rest" not in given:
        raise ValueError(f'boundary has no condition for {missing}; name them or add "rest"')
    conditions = {side: given[side if side in given else "rest"] for side in domain.sides}
    for side, condition in conditions.items():
        partner = conditions.get(OPPOSITE.get(side, ""))
        if isinstance(condition, Periodic) and not isinstance(partner, Periodic):
            raise ValueError(
                f"boundary makes {side!r} Periodic alone; it needs two opposite sides of a box"
            )
    return conditions
