"""The units of each subdomain, from a model of the problem as a network of thermal resistances.

A residual ρ in the balance of subdomain k changes its u by about ρ V R, where V is its volume and
R its resistance to the outside. That is far more than its own conductivity suggests if it is a
good conductor inside a poor one. So the length ℓ and flux scale S of its rows have ℓ²/S = V R, with
ℓ no longer than the domain's and S no greater than its conductivity.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ..._physics.residuals import capacity, misfit
from ..._physics.scales import Scales
from ..._physics.units import Units
from ..._problems.conditions import Periodic
from ..._problems.conductivity import eigenpairs
from ..._problems.data import At, evaluate
from ..._problems.geometry.records import Array
from ..._problems.problems import Problem
from ..._problems.subdomains import Subdomains


def lumped_units(
    problem: Problem, subdomains: Subdomains, scales: Scales, exponent: float
) -> list[Units]:
    """A subdomain's conductivity is taken as its weakest^(1 - exponent) · strongest^exponent."""
    n, duration, level = len(subdomains), problem.duration, scales.offset

    def at(x: Array) -> At:
        points = torch.from_numpy(x)
        golden = torch.arange(1, len(x) + 1, dtype=torch.float64) * (5**0.5 - 1) / 2 % 1
        t = None if duration is None else duration * golden
        return At(points, t, points.new_full((len(x),), level))

    def mean(values: Tensor | Array | float, w: Array) -> float:
        return float((np.asarray(values) * w).sum() / w.sum())

    volume, area, conductivity, storage, heat, gross = np.zeros((6, n))
    for k, (x, w) in enumerate(subdomains.rules):
        medium = problem.media[subdomains.regions[k]]
        logs = eigenpairs(medium.conductivity, at(x)).values.log()
        conductivity[k] = math.exp(mean(logs.amin(1).lerp(logs.amax(1), exponent), w))
        volume[k], storage[k] = w.sum(), mean(capacity(medium, at(x).x), w)
        source = evaluate(medium.source, "source", at(x)).numpy()
        heat[k], gross[k] = source @ w, abs(source) @ w
    for (k, other), face in subdomains.faces.items():
        area[[k] if isinstance(other, str) else [k, other]] += face.w.sum()
    depth = volume / area / conductivity  # the resistance of a unit of area, from face to middle

    matrix, drops = np.zeros((n, n)), gross / volume * depth**2 * conductivity
    for (k, other), face in subdomains.faces.items():
        if not isinstance(other, str):
            link = face.w.sum() / (depth[k] + depth[other])
            matrix[np.ix_([k, other], [k, other])] += link * np.array([[1, -1], [-1, 1]])
        elif not isinstance(condition := problem.boundary[other], Periodic):
            there = at(face.x)
            assert there.u is not None
            residual, h = misfit(condition, there, there.u, 0 * there.u)
            # Dirichlet's residual is in u, and the others' is a flux through a film of h.
            passed = 1 / depth[k] if h is None else 1 / (1 + h * depth[k])
            matrix[k, k] += face.w.sum() * mean(passed if h is None else h * passed, face.w)
            heat[k] -= face.w.sum() * mean(residual * passed, face.w)
            if h is not None:
                drops[k] += mean(abs(residual * passed), face.w) * depth[k]

    across = scales.length / math.pi
    floating = bool(abs(matrix.sum()) <= 1e-12 * matrix.trace())
    if duration is not None:
        matrix += np.diag(volume * storage / duration)
    elif floating:  # the heat sums to zero, so any one subdomain may be tied down
        k = int(volume.argmax())
        matrix[k, k] += volume[k] * conductivity[k] / across**2
    resistance = np.linalg.inv(matrix)
    rise = resistance @ heat
    shift = 0.0 if duration is not None else mean(rise, volume)
    spread = math.hypot(scales.spread, math.sqrt(mean((rise - shift) ** 2 + drops**2, volume)))
    spread = spread if spread > 1e-13 * abs(level) else 1e-6 * abs(level) or 1.0

    units = []
    for k, response in enumerate((volume * resistance.diagonal()).tolist()):
        scale = min(float(conductivity[k]), across**2 / response)
        length = math.sqrt(scale * response)
        sizes = level + shift, spread, scale, length, length
        units.append(Units(*sizes, floating, None, duration, scale / float(storage[k])))
    return units
