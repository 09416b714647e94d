"""The residuals that need derivatives of Λ: the second-order equation and the eigenframe system.

Users give Λ by its values, so those derivatives are finite differences, good to about 1e-10.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from .._kernels import Jet
from .._lsq.derivatives import Pairs, find_jump, slope
from .._problems.conductivity import Conductivity, Eigenpairs, eigenpairs, is_nonlinear, is_uniform
from .._problems.data import At, evaluate, require
from .._problems.geometry import Domain
from .._problems.problems import Problem
from .residuals import capacity


def space_pairs(dimension: int) -> Pairs:
    """The second derivatives that `heat` reads."""
    return tuple(combinations_with_replacement(range(dimension), 2))


def heat(problem: Problem, at: At, jet: Jet) -> Tensor:
    """c u_t - div(Λ∇u) - s, [N], for a jet of u alone."""
    medium, d = problem.media[0], problem.dimension
    u, gradient, u_t = jet.value[:, 0], jet.first[:, 0, :d], jet.first[:, 0, d]
    at = at._replace(u=u)
    matrix = _matrix(medium.conductivity, at)
    divergence = sum(
        (1 if i == j else 2) * matrix[:, i, j] * jet.second[:, 0, k]
        for k, (i, j) in enumerate(space_pairs(d))
    )
    if not is_uniform(medium.conductivity):

        def shifted(axis: int, shift: Tensor) -> Tensor:
            there = _moved(at, axis, shift)._replace(u=u + shift * gradient[:, axis])
            return _matrix(medium.conductivity, there)[:, axis]

        divergence = divergence + (_divergence(shifted, problem.domain, at) * gradient).sum(1)
    return capacity(medium, at.x) * u_t - divergence - evaluate(medium.source, "source", at)


def gradient_flux(conductivity: Conductivity, at: At, jet: Jet) -> Tensor:
    """σ = Λ∇u, [N, d], for a jet of u alone."""
    frame = eigenpairs(conductivity, at._replace(u=jet.value[:, 0]))
    return frame.times(jet.first[:, 0, : at.x.shape[1]])


def eigenframe(problem: Problem, at: At, jet: Jet) -> Tensor:
    """f + div(τ q1 + φ q2), τ - Λ∇u·q1 and φ - Λ∇u·q2, [N, 3], for a jet of (u, τ, φ)."""
    medium, at = problem.media[0], at._replace(u=jet.value[:, 0])
    frame, flux = turned(medium.conductivity, at), jet.value[:, 1:]
    divergence = (jet.first[:, 1:] * frame.vectors).sum((1, 2))
    if not is_uniform(medium.conductivity):

        def shifted(axis: int, shift: Tensor) -> Tensor:
            return turned(medium.conductivity, _moved(at, axis, shift)).vectors[:, :, axis].detach()

        divergence = divergence + (flux * _divergence(shifted, problem.domain, at)).sum(1)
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


def conductivity_jump(problem: Problem, u: float) -> Tensor | None:
    """A point at which Λ jumps, if one is found."""
    conductivity = problem.media[0].conductivity
    if is_uniform(conductivity):
        return None

    def entries(x: Tensor) -> Tensor:
        t = x.new_zeros(len(x)) if is_nonlinear(conductivity) else None
        matrix = _matrix(conductivity, At(x, t, x.new_full((len(x),), u))).flatten(1)
        trace = matrix[:, :: problem.dimension + 1].sum(1, keepdim=True)
        return torch.cat([trace.log(), matrix / trace], 1)

    points = torch.from_numpy(problem.layout.sample(2048, 0))
    return find_jump(entries, lambda x: strictly_in(problem.domain, x), points, 1e-3)


def strictly_in(domain: Domain, x: Tensor) -> Tensor:
    """Whether points are in the domain, and not even a rounding error outside its bounds."""
    lo, hi = domain.bounds
    p = x.numpy()
    return torch.from_numpy(domain.contains(p) & ((p >= lo) & (p <= hi)).all(1))


def _matrix(conductivity: Conductivity, at: At) -> Tensor:
    values, vectors = eigenpairs(conductivity, at)
    return (values[:, :, None, None] * vectors[:, :, :, None] * vectors[:, :, None, :]).sum(1)


def _moved(at: At, axis: int, shift: Tensor) -> At:
    x = at.x.clone()
    x[:, axis] += shift
    return at._replace(x=x)


def _divergence(shifted: Callable[[int, Tensor], Tensor], domain: Domain, at: At) -> Tensor:
    """Σ_i ∂_i of `shifted(i, s)`, which is a field's component i at points moved by s along i."""
    lo, hi = domain.bounds
    parts = [
        slope(
            lambda s, i=i: shifted(i, s),  # type: ignore[misc]
            lambda s, i=i: strictly_in(domain, _moved(at, i, s).x),  # type: ignore[misc]
            2.0 ** (math.floor(math.log2(hi[i] - lo[i])) - 18),  # exact steps
        )
        for i in range(domain.dimension)
    ]
    total = torch.stack(parts).sum(0)
    complaint = "points must leave room to differentiate the conductivity; drop the one"
    require(total.isfinite().all(1), complaint, At(at.x))
    return total
