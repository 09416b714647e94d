"""The residuals that need derivatives of Λ: the second-order equation and the eigenframe system.

Users give Λ by its values, so those derivatives are finite differences, good to about 1e-10.
Only a nonlinear Λ that the kernels trace is differentiated exactly.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from .._kernels import Jet, is_symbolic
from .._kernels import jet as derivatives
from .._lsq.derivatives import Pairs
from .._problems.conductivity import Conductivity, Eigenpairs, eigenpairs, is_nonlinear, is_uniform
from .._problems.data import At, evaluate, require
from .._problems.geometry import Domain
from .._problems.problems import Medium, Problem
from .._problems.subdomains import Subdomains
from .differences import find_jump, partial, strictly_within
from .residuals import capacity


def space_pairs(dimension: int) -> Pairs:
    """The second derivatives that `heat` reads."""
    return tuple(combinations_with_replacement(range(dimension), 2))


def heat(medium: Medium, domain: Domain, at: At, jet: Jet) -> Tensor:
    """c u_t - div(Λ∇u) - s, [N], for a jet of u alone."""
    d = domain.dimension
    u, gradient, u_t = jet.value[:, 0], jet.first[:, 0, :d], jet.first[:, 0, d]
    at = at._replace(u=u)
    matrix = _matrix(medium.conductivity, at)
    divergence = sum(
        (1 if i == j else 2) * matrix[:, i, j] * jet.second[:, 0, k]
        for k, (i, j) in enumerate(space_pairs(d))
    )
    if is_nonlinear(medium.conductivity) and is_symbolic(u):  # differences would need float64

        def entries(z: Tensor) -> Tensor:
            return _matrix(medium.conductivity, at._replace(x=z[:, :d], u=z[:, d])).flatten(1)

        slopes = derivatives(entries, torch.cat([at.x, u[:, None]], 1)).first.unflatten(1, (d, d))
        for i in range(d):
            row = slopes[:, i, :, i] + slopes[:, i, :, d] * gradient[:, i, None]
            divergence = divergence + (row * gradient).sum(1)
    elif not is_uniform(medium.conductivity):

        def shifted(axis: int, x: Tensor, shift: Tensor) -> Tensor:
            there = at._replace(x=x, u=u + shift * gradient[:, axis])
            return _matrix(medium.conductivity, there)[:, axis]

        divergence = divergence + (_divergence(shifted, domain, at.x) * gradient).sum(1)
    return capacity(medium, at.x) * u_t - divergence - evaluate(medium.source, "source", at)


def gradient_flux(conductivity: Conductivity, at: At, jet: Jet) -> Tensor:
    """σ = Λ∇u, [N, d], for a jet of u alone."""
    frame = eigenpairs(conductivity, at._replace(u=jet.value[:, 0]))
    return frame.times(jet.first[:, 0, : at.x.shape[1]])


def eigenframe(medium: Medium, domain: Domain, at: At, jet: Jet, cartesian: bool) -> Tensor:
    """f + div(τ q1 + φ q2), τ - Λ∇u·q1 and φ - Λ∇u·q2, [N, 3].

    The jet is of (u, τ, φ) or, if `cartesian`, of u and the components of σ = τ q1 + φ q2.
    """
    at = at._replace(u=jet.value[:, 0])
    frame, flux = turned(medium.conductivity, at), jet.value[:, 1:]
    if cartesian:
        divergence, flux = jet.first[:, 1, 0] + jet.first[:, 2, 1], frame.components(flux)
    else:
        divergence = (jet.first[:, 1:] * frame.vectors).sum((1, 2))
    if not (cartesian or is_uniform(medium.conductivity)):

        def shifted(axis: int, x: Tensor, shift: Tensor) -> Tensor:
            return turned(medium.conductivity, at._replace(x=x)).vectors[:, :, axis].detach()

        divergence = divergence + (flux * _divergence(shifted, domain, at.x)).sum(1)
    balance = evaluate(medium.source, "source", at) + divergence
    return torch.cat([balance[:, None], flux - frame.values * frame.components(jet.first[:, 0])], 1)


def eigenframe_flux(conductivity: Conductivity, at: At, value: Tensor) -> Tensor:
    """σ = τ q1 + φ q2, [N, 2], for values of (u, τ, φ)."""
    return (turned(conductivity, at._replace(u=value[:, 0])).vectors * value[:, 1:, None]).sum(1)


def turned(conductivity: Conductivity, at: At) -> Eigenpairs:
    """The eigenpairs in the plane, with q2 = q1 turned anticlockwise."""
    values, vectors = eigenpairs(conductivity, at)
    q1 = vectors[:, 0]
    return Eigenpairs(values, torch.stack([q1, torch.stack([-q1[:, 1], q1[:, 0]], 1)], 1))


def conductivity_jump(
    problem: Problem, subdomains: Subdomains, u: float, least: float
) -> Tensor | None:
    """A point inside a subdomain at which Λ jumps by `least`, in its shape or its logarithm."""

    def entries(conductivity: Conductivity, x: Tensor) -> Tensor:
        t = None if problem.duration is None else x.new_zeros(len(x))
        return log_entries(conductivity, At(x, t, x.new_full((len(x),), u)))

    for k, region in enumerate(subdomains.regions):
        if not is_uniform(law := problem.media[region].conductivity):
            points = torch.from_numpy(subdomains.sample(k, 2048, 0))
            inside = functools.partial(strictly_within, subdomains, k)
            if (
                jump := find_jump(functools.partial(entries, law), inside, points, least)
            ) is not None:
                return jump
    return None


def log_entries(conductivity: Conductivity, at: At) -> Tensor:
    """The logarithm of Λ's trace and then its shape, in which any jump is of order one."""
    matrix = _matrix(conductivity, at).flatten(1)
    trace = matrix[:, :: at.x.shape[1] + 1].sum(1, keepdim=True)
    return torch.cat([trace.log(), matrix / trace], 1)


def _matrix(conductivity: Conductivity, at: At) -> Tensor:
    values, vectors = eigenpairs(conductivity, at)
    return (values[:, :, None, None] * vectors[:, :, :, None] * vectors[:, :, None, :]).sum(1)


def _divergence(
    field: Callable[[int, Tensor, Tensor], Tensor], domain: Domain, x: Tensor
) -> Tensor:
    """Σ_i ∂_i of `field(i, moved points, their shifts)`, a field's component i."""
    axes = range(domain.dimension)
    total = torch.stack([partial(functools.partial(field, i), i, domain, x) for i in axes]).sum(0)
    complaint = "points must leave room to differentiate the conductivity; drop the one"
    require(total.isfinite().all(1), complaint, At(x))
    return total
