"""The first-order system, each residual once, in the user's units.

With σ = Λ∇u the system is   c u_t - div σ = f,   σ = Λ∇u.   A jet here has the outputs
(u, σ_1 … σ_d), differentiated along x_1 … x_d and, last, t if there is one.

Two scales turn every residual into an error in u, so that none needs a weight: a length ℓ, and a
flux scale S, the conductivity at which the flux is S·u/ℓ. Scaling a constitutive row by
max(λ_i, S) keeps it of order one at any anisotropy. Nonlinear rows are scaled at `at.u` where it
is given, which keeps their weights fixed, and otherwise at the jet's own u.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._kernels import Jet
from .._problems.conditions import (
    STEFAN_BOLTZMANN,
    Condition,
    Dirichlet,
    Neumann,
    Radiation,
    Robin,
)
from .._problems.conductivity import eigenpairs
from .._problems.data import At, evaluate, require
from .._problems.problems import Medium

Scale = float | Tensor  # a number, or one value a point


def capacity(medium: Medium, x: Tensor) -> Tensor:
    """c at points, [N]."""
    c = evaluate(medium.capacity, "capacity", At(x))
    require(c > 0, "capacity is not positive", At(x))
    return c


def balance(medium: Medium, at: At, jet: Jet, length: Scale, scale: Scale) -> Tensor:
    """(f + div σ - c u_t) ℓ²/S, [N]."""
    d = at.x.shape[1]
    residual = evaluate(medium.source, "source", at._replace(u=jet.value[:, 0]))
    residual = residual + jet.first[:, 1:, :d].diagonal(dim1=1, dim2=2).sum(1)
    if jet.first.shape[2] > d:
        residual = residual - capacity(medium, at.x) * jet.first[:, 0, d]
    return residual * (length**2 / scale)


def constitutive(medium: Medium, at: At, jet: Jet, length: Scale, scale: Scale) -> Tensor:
    """(σ·q_i - λ_i q_i·∇u) ℓ / max(λ_i, S) for each eigenpair of Λ, [N, d]."""
    d = at.x.shape[1]
    frame = eigenpairs(medium.conductivity, at._replace(u=jet.value[:, 0]))
    flux, gradient = frame.components(jet.value[:, 1:]), frame.components(jet.first[:, 0, :d])
    typical = frame if at.u is None else eigenpairs(medium.conductivity, at)
    size = torch.maximum(typical.values.detach(), _column(scale))
    return (flux - frame.values * gradient) * (_column(length) / size)


def interior(medium: Medium, at: At, jet: Jet, length: Scale, scale: Scale) -> Tensor:
    """The balance row and then the constitutive rows, [N, 1 + d]."""
    first = balance(medium, at, jet, length, scale)[:, None]
    return torch.cat([first, constitutive(medium, at, jet, length, scale)], 1)


def parallel_flux(medium: Medium, at: At, jet: Jet, strongest: float) -> Tensor:
    """σ·q √(strongest/λ) along the best direction, [N].

    A flux that circles on a closed field line changes no other row by more than 1/k. The true one
    makes ∮ σ·q/λ vanish on each line, which is to say that it minimises the square of this.
    """
    frame = eigenpairs(medium.conductivity, at._replace(u=jet.value[:, 0].detach()))
    value, best = frame.values.max(1, keepdim=True)
    return (frame.components(jet.value[:, 1:]).gather(1, best) * (strongest / value).sqrt())[:, 0]


def boundary(
    condition: Condition, at: At, u: Tensor, inflow: Tensor, length: Scale, scale: Scale
) -> Tensor:
    """The residual of a condition as an error in u, given u and the inflow σ·n on a side, [N]."""
    residual, h = misfit(condition, at, u, inflow)
    return residual if h is None else residual / (scale / length + h)


def misfit(condition: Condition, at: At, u: Tensor, inflow: Tensor) -> tuple[Tensor, Scale | None]:
    """A condition's residual as it is written and, if that is a flux, its slope h in u."""

    def data(name: str) -> Tensor:
        return evaluate(getattr(condition, name), f"{type(condition).__name__}'s {name}", at)

    match condition:
        case Dirichlet():
            return u - data("g"), None
        case Neumann():
            return inflow - data("g"), 0.0
        case Robin():
            h = data("h")
            require(h >= 0, "Robin's h is negative", at)
            return inflow + h * (u - data("ambient")), h
        case Radiation():
            emissivity, ambient = data("emissivity"), data("ambient")
            require((emissivity >= 0) & (emissivity <= 1), "emissivity is outside [0, 1]", at)
            require(ambient >= 0, "Radiation's ambient (in kelvin) is negative", at)
            # |u|³u rather than u⁴ keeps the law monotone, so that no negative root attracts.
            emitted = emissivity * STEFAN_BOLTZMANN * (u.abs() ** 3 * u - ambient**4)
            typical = u.detach() if at.u is None else at.u
            return inflow + emitted, 4 * emissivity * STEFAN_BOLTZMANN * typical.abs() ** 3
    raise TypeError(f"{condition!r} joins two sides and has no residual on one")


def side(
    condition: Condition, at: At, normal: Tensor, jet: Jet, length: Scale, scale: Scale
) -> Tensor:
    """`boundary` for a first-order jet, [N, 1]."""
    u, inflow = trace(jet.value, normal, 1.0, 1.0).unbind(1)
    return boundary(condition, at, u, inflow, length, scale)[:, None]


def trace(value: Tensor, normal: Tensor, length: Scale, scale: Scale) -> Tensor:
    """(u, σ·n ℓ/S), [N, 2]: what is continuous across an interface or a periodic side."""
    return torch.stack([value[:, 0], (value[:, 1:] * normal).sum(1) * (length / scale)], 1)


def _column(value: Scale) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64).reshape(-1, 1)
