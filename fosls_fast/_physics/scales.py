"""The sizes of things in a problem, read from its data before anything is solved."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .._problems.conditions import Dirichlet, Neumann, Radiation, Robin
from .._problems.conductivity import eigenpairs
from .._problems.data import At, evaluate
from .._problems.problems import Heat, Problem
from .residuals import capacity


@dataclass(frozen=True)
class Scales:
    """Typical sizes in the user's units. Nonlinear coefficients are read at u = `offset`."""

    length: float  # the longest side of the bounding box
    offset: float  # the mean of the prescribed values of u: Dirichlet, ambient and initial
    spread: float  # their RMS about `offset`
    least: float  # the least of them
    most: float
    heating: float  # RMS source · length² + RMS inflow · length; over a conductivity, a size of u
    weakest: float  # the least eigenvalue of Λ anywhere
    strongest: float  # the greatest
    anisotropy: float  # the greatest ratio of eigenvalues at one point
    diffusion_time: float  # c · thickness² / λ, at its shortest

    @classmethod
    def of(cls, problem: Problem, points: int = 256) -> Scales:
        """Measure a problem on a small fixed sample."""
        layout = problem.layout
        lo, hi = problem.domain.bounds
        length = float((hi - lo).max())

        def at(x: Tensor, u: float | None = None) -> At:
            golden = (torch.arange(1, len(x) + 1, dtype=torch.float64) * 0.6180339887498949) % 1
            t = None if problem.duration is None else golden * problem.duration
            return At(x, t, None if u is None else x.new_full((len(x),), u))

        def rms(parts: list[Tensor]) -> float:
            return torch.cat(parts).square().mean().sqrt().item() if parts else 0.0

        n = round(points ** (1 / problem.dimension) / 2) * 2
        inside = {r: torch.from_numpy(layout.quadrature(lo, hi, r, n)[0]) for r in layout.present}
        values, inflows = [], []
        if isinstance(problem, Heat):
            values += [evaluate(problem.initial, "initial", At(x)) for x in inside.values()]
        for facet in layout.sample_boundary(points // 4 + 2 * len(problem.boundary), 0):
            assert facet.side is not None
            on = at(torch.from_numpy(facet.x))
            match condition := problem.boundary[facet.side]:
                case Dirichlet():
                    values.append(evaluate(condition.g, "Dirichlet's g", on))
                case Neumann():
                    inflows.append(evaluate(condition.g, "Neumann's g", on))
                case Robin() | Radiation():
                    name = f"{type(condition).__name__}'s ambient"
                    values.append(evaluate(condition.ambient, name, on))
        given = torch.cat(values or [torch.zeros(1, dtype=torch.float64)])
        offset = given.mean().item()

        sources, spectra, times = [], [], []
        for region, x in inside.items():
            medium = problem.media[region]
            sources.append(evaluate(medium.source, "source", at(x, offset)))
            spectra.append(eigenpairs(medium.conductivity, at(x, offset)).values)
            times.append(capacity(medium, x) / spectra[-1].amax(1))
        spectrum = torch.cat(spectra)
        return cls(
            length=length,
            offset=offset,
            spread=rms([value - offset for value in values]),
            least=given.min().item(),
            most=given.max().item(),
            heating=rms(sources) * length**2 + rms(inflows) * length,
            weakest=spectrum.min().item(),
            strongest=spectrum.max().item(),
            anisotropy=(spectrum.amax(1) / spectrum.amin(1)).max().item(),
            diffusion_time=torch.cat(times).min().item() * float((hi - lo).min()) ** 2,
        )
