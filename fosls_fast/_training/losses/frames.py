"""A continuous eigenframe for a conductivity in the plane, wherever there is one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._physics.classical import log_entries
from ..._physics.differences import Map, brackets, strictly_within
from ..._problems.conductivity import Conductivity, FieldAligned, eigenpairs, is_uniform
from ..._problems.data import At
from ..._problems.subdomains import Subdomains

SAMPLES = 2048
NEIGHBOURS = 8  # of a sample, among which its sign is passed on


def continuous(law: Conductivity, subdomains: Subdomains, k: int, u: float) -> Conductivity | None:
    """The same conductivity with a q1 that jumps only where Λ does, within subdomain k.

    An eigenvector has no sign of its own, so signs are chosen to agree between neighbours. That
    fails, and gives None, where the eigenvalues change places, or where the axes turn by half a
    turn on the way round a point at which Λ is isotropic.
    """
    if is_uniform(law):
        return law
    x = torch.from_numpy(subdomains.sample(k, SAMPLES, 0))
    inside = partial(strictly_within, subdomains, k)
    if not _flips(law, inside, x, u):
        return law
    direction = _Oriented.of(law, x, u)
    if isinstance(law, FieldAligned):
        law = replace(law, direction=direction)
    else:
        law = FieldAligned(direction, partial(_eigenvalue, law, 0), partial(_eigenvalue, law, 1))
    return None if _flips(law, inside, x, u) else law


def _flips(law: Conductivity, inside: Map, x: Tensor, u: float) -> bool:
    a, b, turns = brackets(partial(_q1, law, u), inside, x)
    change = (log_entries(law, _at(b, u)) - log_entries(law, _at(a, u))).abs().amax(1)
    return bool(((turns > 0.1) & (change < 1e-3)).any())  # across 2⁻²⁶ of the domain


@dataclass(frozen=True, eq=False)
class _Oriented:
    """q1, with the sign that agrees with `directions` at the nearest sample in `tree`."""

    law: Conductivity
    u: float
    tree: Any
    directions: Tensor

    @staticmethod
    def of(law: Conductivity, x: Tensor, u: float) -> _Oriented:
        """Pass signs along the spanning tree whose neighbours are the most nearly parallel."""
        from scipy.sparse import coo_array, csgraph
        from scipy.spatial import KDTree

        q, tree = _q1(law, u, x).numpy().copy(), KDTree(x.numpy())
        i, j = np.arange(len(q)).repeat(NEIGHBOURS), tree.query(x.numpy(), NEIGHBOURS)[1].ravel()
        graph = coo_array((2 - abs((q[i] * q[j]).sum(1)), (i, j)), (len(q), len(q)))
        order, parents = csgraph.breadth_first_order(csgraph.minimum_spanning_tree(graph), 0, False)
        for node in order[1:]:
            q[node] *= np.copysign(1, q[node] @ q[parents[node]])
        return _Oriented(law, u, tree, torch.from_numpy(q))

    def __call__(self, x: Tensor) -> Tensor:
        q, nearest = _q1(self.law, self.u, x), self.directions[self.tree.query(x.numpy())[1]]
        return torch.where((q * nearest).sum(1, keepdim=True) < 0, -q, q)


def _at(x: Tensor, u: float) -> At:
    return At(x, None, x.new_full((len(x),), u))


def _q1(law: Conductivity, u: float, x: Tensor) -> Tensor:
    return eigenpairs(law, _at(x, u)).vectors[:, 0]


def _eigenvalue(law: Conductivity, index: int, x: Tensor) -> Tensor:
    return eigenpairs(law, At(x)).values[:, index]
