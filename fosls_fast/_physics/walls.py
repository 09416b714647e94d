"""The ends of a rod: their data, and the layers that open where data and initial state conflict.

Left to a network, that conflict is a singularity at t = 0. Ignored, it is worse: G = f keeps the
slope of f at an insulated wall, and so leaks heat for all time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._kernels import Jet
from .._problems.conditions import Dirichlet, Neumann, Periodic
from .._problems.conductivity import eigenpairs, is_nonlinear
from .._problems.data import At, evaluate
from .._problems.geometry.records import Array
from .._problems.problems import Heat
from .classical import heat
from .differences import partial
from .fronts import Front, penetration
from .residuals import capacity, misfit
from .series import Series


@dataclass(frozen=True, eq=False)
class Wall:
    """One end of a rod. It fixes the value of u if `dirichlet`, and otherwise the slope u_x."""

    side: str
    x: float
    far: float  # the other end
    dirichlet: bool
    data: Series | None  # that value or slope in time, or None if it is left to a penalty
    conflict: float  # by how much the initial state falls short of it
    drift: float  # the same for the rate at which a Dirichlet value starts to change
    patience: float  # the time over which that rate holds
    transfer: float  # h/λ of a Robin or radiating end, if it is too strong to neglect in the layer
    conductivity: float
    diffusivity: float

    def layer(self, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The value and slope of the solution that makes up the conflict on a half line."""
        length, inward = abs(self.far - self.x), math.copysign(1, self.far - self.x)
        width = penetration(self.diffusivity, t, length)
        eta = inward * (x - self.x) / width
        bell, step = torch.exp(-(eta**2)) / math.sqrt(math.pi), torch.erfc(eta)
        # Fade it out as it nears the far end, before it grows into something to be cancelled.
        fade = torch.exp(-((width / length) ** 4))
        size, ramp = self.conflict * fade, bell - eta * step  # ramp is ierfc
        if self.transfer:
            cooled = torch.exp(-(eta**2)) * torch.special.erfcx(eta + self.transfer * width / 2)
            return -inward * size * (step - cooled) / self.transfer, size * cooled
        if not self.dirichlet:
            return -inward * size * width * ramp, size * step
        rise = self.drift * t * fade * torch.exp(-((t / self.patience) ** 2))
        value = size * step + rise * (step - 2 * eta * ramp)
        return value, -inward * (2 * size * bell + 4 * rise * ramp) / width

    def shape(self, x: Tensor, other: Wall) -> Tensor:
        """A function with a unit value or slope here, which adds nothing to what `other` fixes."""
        pinned = other.dirichlet and other.data is not None
        y = (x - self.far) / (self.x - self.far)
        if self.dirichlet:
            return y if pinned else torch.ones_like(y)
        return (self.x - self.far) * (y if pinned else y**2 / 2)


def walls(
    problem: Heat,
    initial: Series | None,
    inner: Sequence[Front],
    spread: float,
    slopes: bool,
    times: Array,
) -> tuple[Wall, ...]:
    """The ends of a rod that starts from `initial` plus the fronts `inner`.

    Neumann data are built in only if `slopes`, and any data only if a series follows them, at
    `times` too.
    """
    (a,), (b,) = (bound.tolist() for bound in problem.domain.bounds)
    if isinstance(problem.boundary["xmin"], Periodic):
        return ()
    return tuple(
        _wall(problem, side, end, far, _start(problem, initial, inner, end), spread, slopes, times)
        for side, end, far in (("xmin", a, b), ("xmax", b, a))
    )


def _start(
    problem: Heat, initial: Series | None, inner: Sequence[Front], end: float
) -> list[Tensor]:
    """The initial value and slope at one end and, if it is known, the curvature."""
    x = torch.tensor([[end]], dtype=torch.float64)
    if initial is None:

        def value(there: Tensor, *_: Tensor) -> Tensor:
            return evaluate(problem.initial, "initial", At(there))

        return [value(x), partial(value, 0, problem.domain, x, 2**-14)]
    f, f_x = initial(x), initial.derivative(0)(x)
    for front in inner:
        f, f_x = map(torch.add, (f, f_x), front.layer(x[0], x.new_zeros(1)))
    return [f, f_x, initial.derivative(0).derivative(0)(x)]


def _wall(
    problem: Heat,
    side: str,
    end: float,
    far: float,
    start: list[Tensor],
    spread: float,
    slopes: bool,
    times: Array,
) -> Wall:
    condition, medium = problem.boundary[side], problem.media[0]
    x, outward = torch.tensor([[end]], dtype=torch.float64), math.copysign(1, end - far)
    f, f_x, *curvature = start
    at = At(x, x.new_full((1,), 1e-14 * problem.duration), f)  # data may switch on after t = 0
    conductivity = eigenpairs(medium.conductivity, at).values.item()
    dirichlet = isinstance(condition, Dirichlet)
    unit = 1.0 if dirichlet else outward / conductivity
    residual, h = misfit(condition, at, f, outward * conductivity * f_x)
    biot = 0.0 if h is None else float(h) * abs(far - end) / conductivity
    # Beyond 1e5 the layer is that of a fixed value, and its derivatives would cancel badly.
    conflict = -unit * residual.item() / max(1, biot / 1e5)
    transfer = min(biot, 1e5) / abs(far - end) * (biot > 0.1)

    data = None
    if isinstance(condition, Dirichlet) or (isinstance(condition, Neumann) and slopes):
        name = f"{type(condition).__name__}'s g"
        data = Series.fit(
            lambda t: unit * evaluate(condition.g, name, At(x.expand(len(t), 1), t[:, 0])),
            [0.0],
            [problem.duration],
            times,
        )
    if data and not dirichlet and is_nonlinear(medium.conductivity) and data.coefficients.any():
        data = None  # the slope that carries a given inflow depends on u
    drift, c = 0.0, capacity(medium, x).item()
    if dirichlet and data and curvature and abs(conflict) < 1e-4 * spread:
        first = torch.stack([f_x, data.derivative(0)(x.new_zeros(1, 1))], 1)
        f_xx = curvature[0]
        drift = (
            heat(
                medium, problem.domain, at, Jet(f[:, None], first[:, None], f_xx[:, None, None])
            ).item()
            / c
        )
    patience = min(spread / abs(drift), problem.duration) if drift else problem.duration
    sizes = conflict, drift, patience, transfer, conductivity, conductivity / c
    return Wall(side, end, far, dirichlet, data, *sizes)
