"""The problems users state: steady diffusion and transient heat conduction."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .conditions import Condition, Periodic, Radiation, by_side
from .conductivity import Conductivity, checked, is_nonlinear, parts
from .data import Datum, Nonlinear, as_float64, datum, number, on_cpu, require_arguments
from .geometry import Domain, Layout, overlap


@dataclass(frozen=True, eq=False)
class Material:
    """Values that replace the problem's own inside `region`; those left out are kept."""

    region: Domain
    conductivity: Any = None
    capacity: Any = None
    source: Any = None


@dataclass(frozen=True, eq=False)
class Medium:
    """The checked coefficients of one region."""

    conductivity: Conductivity
    capacity: Datum
    source: Datum


class Problem:
    """What `Diffusion` and `Heat` share. `media[i]` fills region i of `layout`."""

    duration: float | None = None
    events: tuple[float, ...] = ()

    @on_cpu()
    def __init__(
        self,
        domain: Domain,
        values: dict[str, Any],
        boundary: Condition | Mapping[str, Condition],
        materials: Sequence[Material],
    ) -> None:
        if not isinstance(domain, Domain):
            raise TypeError(f"domain must be an Interval, Box, Polygon, Disk or Ball: {domain!r}")
        self.domain = domain
        self.boundary = by_side(boundary, domain)
        for condition in {id(c): c for c in self.boundary.values()}.values():
            for key, value in vars(condition).items():
                name = f"{type(condition).__name__}'s {key}"
                require_arguments(value, name, self.duration is not None)
        if not isinstance(materials, Material | Iterable):
            raise TypeError(f"materials must be a list of Material(region, ...): {materials!r}")
        self.materials = (materials,) if isinstance(materials, Material) else tuple(materials)
        self.media = [self._medium(values, "")]
        for i, material in enumerate(self.materials):
            if not isinstance(material, Material) or not isinstance(material.region, Domain):
                raise TypeError(f"materials[{i}] must be a Material(region, ...): {material!r}")
            if material.region.dimension != self.dimension:
                raise ValueError(
                    f"materials[{i}].region must be {self.dimension}-D like the domain, got "
                    f"{material.region!r}"
                )
            own = {key: getattr(material, key) for key in values}
            own = {key: values[key] if value is None else value for key, value in own.items()}
            self.media.append(self._medium(own, f"materials[{i}]."))
        self.layout = Layout(domain, [material.region for material in self.materials])
        self._require_overlaps()

    def _require_overlaps(self) -> None:
        """Refuse a hole or a material that misses the domain, as one in the wrong unit does."""
        outer, *holes = self.domain.terms()
        named = [
            (f"materials[{i}].region", m.region, self.domain) for i, m in enumerate(self.materials)
        ]
        for name, shape, body in [*(("the hole", hole, outer) for hole in holes), *named]:
            if not overlap(body, shape):
                raise ValueError(
                    f"{name} {shape!r} lies wholly outside {body!r}; are both in the same unit?"
                )

    def _medium(self, values: dict[str, Any], prefix: str) -> Medium:
        timed = self.duration is not None
        require_arguments(values["source"], f"{prefix}source", timed)
        for part in parts(values["conductivity"]):
            require_arguments(part, f"{prefix}conductivity", timed and isinstance(part, Nonlinear))
        return Medium(
            checked(values["conductivity"], self.dimension, f"{prefix}conductivity"),
            datum(values["capacity"], f"{prefix}capacity", positive=True),
            datum(values["source"], f"{prefix}source", nonlinear=True),
        )

    @property
    def dimension(self) -> int:
        """The number of space dimensions."""
        return self.domain.dimension

    @property
    def nonlinear(self) -> bool:
        """Whether a coefficient or condition depends on u."""
        return any(isinstance(c, Radiation) for c in self.boundary.values()) or any(
            is_nonlinear(m.conductivity) or isinstance(m.source, Nonlinear) for m in self.media
        )

    @property
    def periodic(self) -> list[int]:
        """The axes along which the problem repeats."""
        lower = [self.boundary.get(f"{axis}min") for axis in "xyz"]
        return [i for i, condition in enumerate(lower) if isinstance(condition, Periodic)]

    def __repr__(self) -> str:
        sides = ", ".join(f"{s}: {type(c).__name__}" for s, c in self.boundary.items())
        return f"{type(self).__name__}({self.domain!r}, {sides})"


class Diffusion(Problem):
    """-div(Λ ∇u) = source in `domain`.

    Args:
        conductivity: Λ: a number, a d×d matrix, a function of x returning [N] or [N, d, d],
            a `FieldAligned` or a `Nonlinear`.
        source: a number, a function of x [N, d], or a `Nonlinear`.
        boundary: one condition for all sides, or a dict by side name; "rest" names the others.
        materials: regions with values of their own; later ones win.
    """

    def __init__(
        self,
        domain: Domain,
        conductivity: Any,
        source: Any = 0.0,
        *,
        boundary: Condition | Mapping[str, Condition],
        materials: Sequence[Material] = (),
    ) -> None:
        values = {"conductivity": conductivity, "capacity": 1.0, "source": source}
        super().__init__(domain, values, boundary, materials)


class Heat(Problem):
    """capacity · u_t - div(Λ ∇u) = source in `domain`, for 0 ≤ t ≤ duration.

    As `Diffusion`, except that source and boundary data are functions of (x, t), with t [N].
    `conductivity`, `capacity` and `initial` are functions of x alone. `events` are times at which
    data switch; a pulse between two of them is seen however short it is.
    """

    duration: float

    def __init__(
        self,
        domain: Domain,
        conductivity: Any,
        capacity: Any = 1.0,
        source: Any = 0.0,
        *,
        boundary: Condition | Mapping[str, Condition],
        initial: Any,
        duration: float,
        materials: Sequence[Material] = (),
        events: Any = (),
    ) -> None:
        self.duration = number(duration, "duration", positive=True)
        values = {"conductivity": conductivity, "capacity": capacity, "source": source}
        super().__init__(domain, values, boundary, materials)
        self.initial = datum(initial, "initial")
        times = as_float64(events, "events").flatten().unique()
        if not (inside := (times >= 0) & times.isfinite()).all():
            raise ValueError(f"events must be times from 0 on, got {times[~inside][0].item()}")
        self.events = tuple(times[(times > 0) & (times < self.duration)].tolist())
