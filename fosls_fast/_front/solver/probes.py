"""A last look, at many fresh points, for narrow features of the data that both twins missed."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..._kernels import Jet
from ..._problems.conductivity import is_uniform
from ..._problems.data import varies
from ..._problems.geometry import Facet
from .check import Check, Snapshots, density
from .collocation import Request, collocate, law_of, place
from .system import System

PROBES = (1 << 13, 1 << 14, 1 << 15)  # in 1, 2 and 3 dimensions
Peak = tuple[int, bool, Tensor, Tensor]  # cell, if on walls, greatest density [m], a point's weight


def overlooked(solution: Snapshots, check: Check, attention: Tensor, tol: float) -> list[int]:
    """The cells that miss something. `attention` [m] weights the snapshots.

    A residual is spread evenly over a cell that sees its data, so one far above the rest is the
    edge of a narrow feature, however little of it shows.
    """
    system, missed = solution.system, set()
    requests = [*_inside(system), *_walls(system)]
    probe = _steady_peaks if solution.times is None else _transient_peaks
    for i, on_walls, peaks, w in probe(solution, requests):
        seen, peak = check.residual.peaks[i, int(on_walls)] @ attention, peaks @ attention
        size = (peak * w).sqrt() / max(tol, 1e-10)
        if (peak > 1e2 * seen and size > 0.3) or (peak > 1e5 * seen and size > 1e-3):
            missed.add(i)
    return sorted(missed)


def _transient_peaks(solution: Snapshots, requests: list[tuple[int, Request]]) -> Iterator[Peak]:
    made = collocate(solution.system.operator, [request for _, request in requests])
    for (i, request), blocks in zip(requests, made, strict=True):
        for block, rows in zip(blocks, solution.rows(i, blocks)[0], strict=True):
            yield i, request.inside is None, density(block, rows), block.w[0]


def _steady_peaks(solution: Snapshots, requests: list[tuple[int, Request]]) -> Iterator[Peak]:
    """For one snapshot, evaluating the rows costs a fraction of linearising them."""
    operator = dataclasses.replace(solution.system.operator, penalty=0.0)
    for i, request in requests:
        for owner, p in place(operator, request):
            jets = solution.system.parts[i].patch.jets(p.x, solution.weights[i], True)
            if solution.memory is not None:  # it stands for -u_t
                jets = torch.cat(
                    [jets, -solution.memory(p.x)[:, None, None].expand_as(jets[:, :1])], 1
                )
            jet = Jet(jets[:, 0, :, 0], jets[:, 1:, :, 0].mT, jets[:, 0, :, :0])
            squares = law_of(operator, owner)(p, operator.at(p.x), jet).square().sum(1)
            yield i, request.inside is None, (squares * p.weight**2 / p.w).max()[None], p.w[0]


def _inside(system: System) -> list[tuple[int, Request]]:
    problem, resources = system.operator.problem, system.resources
    data = [getattr(problem, "initial", 0.0)]
    data += [value for medium in problem.media for value in (medium.source, medium.capacity)]
    if not any(map(varies, data)) and all(is_uniform(m.conductivity) for m in problem.media):
        return []
    count = PROBES[problem.dimension - 1]
    x = resources.cached("probes", problem.layout.sample, count, resources.seed)
    w = np.full(count, problem.layout.volume / count)
    return [
        (i, Request(system.parts[i].collocator, (x[index.numpy()], w[: len(index)]), []))
        for i, index in system.mosaic.groups(torch.from_numpy(x))
    ]


def _walls(system: System) -> list[tuple[int, Request]]:
    problem, resources = system.operator.problem, system.resources
    sides = {s for s, c in problem.boundary.items() if any(map(varies, vars(c).values()))}
    if not sides or problem.dimension == 1:
        return []
    count = PROBES[problem.dimension - 1] // 4 + len(problem.boundary)
    facets: dict[int, list[Facet]] = defaultdict(list)
    for f in resources.cached("walls", problem.layout.sample_boundary, count, resources.seed):
        for i, index in system.mosaic.groups(torch.from_numpy(f.x)) if f.side in sides else ():
            k = index.numpy()  # less those at corners, where modes rightly blow up
            k = k[system.singularities.clearance(f.x[k]) > 0.01 * system.cells[i].extent.max()]
            if len(k):
                facets[i].append(Facet(f.x[k], f.w[k], f.normal[k], f.side, f.neighbour))
    return [(i, Request(system.parts[i].collocator, None, found)) for i, found in facets.items()]
