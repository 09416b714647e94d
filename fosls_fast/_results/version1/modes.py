"""Exact local solutions for a constant Λ. Each gives u and σ, [N, 1 + d, m], for its m modes."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Powers:
    """u = z^exponent · log^logs z with z = g·(x - centre): its real or imaginary `part`."""

    centres: Tensor  # [V, d]
    g: Tensor  # [V, 2, d]: its real and imaginary parts
    conductivity: Tensor  # [V, d, d]
    terms: Tensor  # [m, 5]: index of the centre, Re and Im of the exponent, logs, part

    def __len__(self) -> int:
        return len(self.terms)

    def __call__(self, x: Tensor) -> Tensor:
        which, real, imaginary, logs, part = self.terms.T
        which, a = which.long(), torch.complex(real, imaginary)
        across, up = (self.g @ (x.T - self.centres[..., None]))[which].permute(1, 2, 0)
        square = (across**2 + up**2).clamp(min=1e-28)
        log = torch.complex(square.log() / 2, torch.atan2(up, across + 0.0))
        # At the corner itself a mode is zero, however small its exponent, and adds no flux.
        power = (a * log).exp() * (square > 1e-28) * torch.complex(1 - part, -part)
        factor = logs * log + (1 - logs)
        slope = power * torch.complex(across / square, -up / square) * (a * factor + logs)
        pull = self.conductivity @ self.g.mT
        flux = slope[:, None] * torch.complex(pull[..., 0], pull[..., 1])[which].T
        return torch.cat([(power * factor)[:, None], flux], 1).real


@dataclass(frozen=True, eq=False)
class Ridges:
    """Modes at edges in space: `powers` times s^j for j < order, with s = along·(x - centre)."""

    powers: Powers
    along: Tensor  # [V, 3]
    order: int

    def __len__(self) -> int:
        return len(self.powers) * self.order

    def __call__(self, x: Tensor) -> Tensor:
        which, across = self.powers.terms[:, 0].long(), self.powers(x)[..., None]
        s = ((x[:, None] - self.powers.centres) * self.along).sum(2)[:, None, which, None]
        j = torch.arange(self.order, dtype=x.dtype)
        # σ = Λ∇u gains u·(s^j)'·Λe, which `pull` places among the outputs.
        pull = (self.powers.conductivity * self.along[:, None]).sum(2)[which].T
        gained = across[:, :1] * torch.cat([torch.zeros_like(pull[:1]), pull])[..., None]
        return (across * s**j + gained * j * s ** (j - 1).clamp(min=0)).flatten(2)


@dataclass(frozen=True, eq=False)
class Poles:
    """Point sources u = 1/|x - centre| in the metric of Λ⁻¹, in space."""

    centres: Tensor  # [m, 3]
    resistivity: Tensor  # Λ⁻¹, [3, 3]

    def __len__(self) -> int:
        return len(self.centres)

    def __call__(self, x: Tensor) -> Tensor:
        y = x[:, :, None] - self.centres.T.contiguous()
        u = (y * (self.resistivity @ y)).sum(1, keepdim=True).rsqrt()
        return torch.cat([u, -y * u**3], 1)
