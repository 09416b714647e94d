"""Conductivities in every form users give them, reduced to eigenpairs at points."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels import is_symbolic
from .data import At, Datum, Nonlinear, as_float64, call, datum, require, scalars, varies


@dataclass(frozen=True, eq=False)
class FieldAligned:
    """Conductivity `parallel` along `direction` and `perpendicular` across it.

    `direction` is a vector or a function of x returning [N, d], of any length. Where it
    vanishes, as at the centre of an island, the conductivity is `perpendicular` all round.
    """

    direction: Any
    parallel: Datum
    perpendicular: Datum = 1.0

    def __post_init__(self) -> None:
        for name in ("parallel", "perpendicular"):
            value = datum(getattr(self, name), name, positive=True, nonlinear=True)
            object.__setattr__(self, name, value)
        if not callable(self.direction):
            vector = as_float64(self.direction, "direction").clone()
            if vector.ndim != 1 or not vector.isfinite().all() or not vector.any():
                raise ValueError(f"direction must be a finite, nonzero vector: {vector.tolist()}")
            object.__setattr__(self, "direction", vector)


Conductivity = Datum | Tensor | FieldAligned


class Eigenpairs(NamedTuple):
    """Λ = Σ λ_i q_i q_iᵀ at N points. The matrix is never formed: rounding would eat the small λ.

    q_1 is the field direction of a `FieldAligned`, and otherwise belongs to the largest λ.
    """

    values: Tensor  # λ, [N, d]
    vectors: Tensor  # [N, d, d]; q_i is vectors[:, i]

    def components(self, v: Tensor) -> Tensor:
        """q_i·v for vectors [N, d]."""
        return (self.vectors * v[:, None, :]).sum(-1)

    def times(self, v: Tensor) -> Tensor:
        """Λ v for vectors [N, d]."""
        return (self.vectors * (self.values * self.components(v))[:, :, None]).sum(1)


def checked(value: Any, dimension: int, name: str = "conductivity") -> Conductivity:
    """A conductivity, checked as far as it can be without calling a function."""
    if varies(value):
        return value
    if not isinstance(value, FieldAligned):
        value = as_float64(value, name).clone()
        if value.numel() == 1:
            return datum(value, name, positive=True)
        if value.shape != (dimension, dimension):
            raise ValueError(
                f"{name} must be a number, a {dimension}×{dimension} matrix, a function or a "
                f"FieldAligned, got shape {list(value.shape)}"
            )
    if is_uniform(value):
        eigenpairs(value, At(torch.zeros(1, dimension, dtype=torch.float64)), name)
    return value


def parts(conductivity: Conductivity) -> tuple[Any, ...]:
    """The numbers and functions that a conductivity is given by."""
    if isinstance(conductivity, FieldAligned):
        return conductivity.direction, conductivity.parallel, conductivity.perpendicular
    return (conductivity,)


def is_uniform(conductivity: Conductivity) -> bool:
    """Whether Λ is given by constants alone."""
    return not any(varies(part) for part in parts(conductivity))


def is_nonlinear(conductivity: Conductivity) -> bool:
    """Whether Λ depends on u."""
    return any(isinstance(part, Nonlinear) for part in parts(conductivity))


def is_isotropic(conductivity: Conductivity, at: At) -> bool:
    """Whether Λ is given as one number a point. `at` must hold more points than Λ has rows."""
    if isinstance(conductivity, FieldAligned):
        return False
    result, (n, d) = _call(conductivity, "conductivity", at), at.x.shape
    return result.numel() == 1 or (result.numel() == n and result.shape != (d, d))


def eigenpairs(conductivity: Conductivity, at: At, name: str = "conductivity") -> Eigenpairs:
    """The eigenpairs of Λ at points."""
    if isinstance(conductivity, FieldAligned):
        return _aligned(conductivity, at)
    n, d = at.x.shape
    result = _call(conductivity, name, at)
    constant = not varies(conductivity) or (result.shape == (d, d) and d > 1)
    if result.shape == (n, d, d) or (constant and result.ndim == 2):
        values, vectors = _decompose(result.reshape(-1, d, d), name, at)
        return Eigenpairs(values.expand(n, d), vectors.expand(n, d, d))
    if result.numel() not in (1, n) and not is_symbolic(result):
        raise ValueError(
            f"{name} returned shape {list(result.shape)} for {n} points; "
            f"return [N] or [N, {d}, {d}]"
        )
    values = _positive(result, name, at)[:, None].expand(-1, d)
    vectors = torch.eye(d, dtype=torch.float64).expand(1 if is_symbolic(result) else n, d, d)
    return Eigenpairs(values, vectors)


def _call(value: Any, name: str, at: At) -> Tensor:
    """Only nonlinear conductivities see the time."""
    return call(value, name, at if isinstance(value, Nonlinear) else At(at.x))


def _positive(result: Tensor, name: str, at: At) -> Tensor:
    result = scalars(result, name, at)
    if is_symbolic(result):  # the kernels cannot raise, so the caller looks into a NaN
        return torch.where(result > 0, result, torch.nan)
    require(result > 0, f"{name} is not positive", at)
    return result


def _decompose(matrix: Tensor, name: str, at: At) -> tuple[Tensor, Tensor]:
    if matrix.requires_grad:
        raise TypeError(f"a Nonlinear {name} must return [N]; use FieldAligned for anisotropy")
    size = matrix.abs().amax((1, 2))
    require(size.isfinite(), f"{name} is not finite", at)
    # Rounding in Λ_ij goes with √(Λ_ii Λ_jj), which may lie far below the largest entry.
    root = matrix.diagonal(dim1=1, dim2=2).abs().sqrt()
    allowed = 1e-6 * root[:, :, None] * root[:, None, :] + 1e-12 * size[:, None, None]
    require(((matrix - matrix.mT).abs() <= allowed).all((1, 2)), f"{name} is not symmetric", at)
    values, vectors = torch.linalg.eigh((matrix + matrix.mT) / 2)
    require(values[:, 0] > 0, f"{name} is not positive definite", at)
    return values.flip(1), vectors.mT.flip(1)


def _aligned(conductivity: FieldAligned, at: At) -> Eigenpairs:
    n, d = at.x.shape
    b = _call(conductivity.direction, "direction", at)
    if b.shape not in ((d,), (n, d)):
        raise ValueError(f"direction must have shape [{d}] or [N, {d}], got {list(b.shape)}")
    b = b.expand(n, d)
    largest = b.abs().amax(1, keepdim=True)
    require(largest[:, 0].isfinite(), "direction is not finite (it need not be normalised)", at)
    null = largest == 0
    if null.sum() > 8 + n // 10:
        require(~null[:, 0], "direction vanishes over a whole area, for example", at)
    identity = torch.eye(d, dtype=torch.float64)
    b = torch.where(null, identity[0], b / largest)
    b = b / b.norm(dim=1, keepdim=True)
    # The reflection that swaps b with ∓e_1 completes it to an orthonormal frame.
    sign = torch.ones(n, 1, dtype=torch.float64).copysign(b[:, :1])
    v = b + sign * identity[0]
    across = identity[1:] - v[:, 1:, None] * v[:, None, :] / (sign * v[:, :1])[:, :, None]
    parallel = _positive(_call(conductivity.parallel, "parallel", at), "parallel", at)
    perpendicular = _positive(
        _call(conductivity.perpendicular, "perpendicular", at), "perpendicular", at
    )
    values = [torch.where(null[:, 0], perpendicular, parallel)] + [perpendicular] * (d - 1)
    return Eigenpairs(torch.stack(values, 1), torch.cat([b[:, None], across], 1))
