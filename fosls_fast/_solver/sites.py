"""What the singular sites of a problem ask of a mesh, for an error of `tol`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._physics.corners import Corners
from .._problems.geometry import Layout
from .._problems.geometry.records import Array, Indices, Mask
from .._spaces.mesh import Mesh
from .._spaces.space import Space
from .settings import SETTINGS


@dataclass(frozen=True, eq=False)
class Sites:
    """The `corners` of a layout. Unless they may `enrich` the space, they get layers alone."""

    layout: Layout
    corners: Corners
    tol: float
    watch: Callable[[], None]
    enrich: bool

    @cached_property
    def singular(self) -> Mask:
        """The sites at which the flux is unbounded."""
        return self.corners.least < SETTINGS.singular

    @cached_property
    def rates(self) -> Array:
        """The power of the size of a site's cells at which the error of u falls."""
        return np.where(self.corners.least == 0, 1.0, 2 * self.corners.least.clip(0.1, 1))

    @cached_property
    def layers(self) -> Array:
        """How many layers each site would need without corner functions."""
        return np.floor(
            math.log(self.tol / SETTINGS.layer_gain) / (self.rates * math.log(SETTINGS.grading))
        )

    @cached_property
    def enriched(self) -> dict[int, float]:
        """The sites that get corner functions, and how large their cells may be."""
        least, found = self.corners.least, dict[int, float]()
        if self.layout.domain.dimension != 2 or not self.enrich:
            return found
        worth = (self.layers > SETTINGS.most_layers) & (self.singular.sum() <= SETTINGS.most_graded)
        for i in np.flatnonzero(
            self.singular & (least > 0) & (worth | (least < SETTINGS.severe))
        ).tolist():
            self.watch()
            site, chains = self.corners.sites[i], self.corners.chains[i]
            spectra = np.linalg.eigvalsh([w.conductivity for chain in chains for w in chain.wedges])
            mild = (spectra[:, 1] < SETTINGS.enriched_anisotropy * spectra[:, 0]).all()
            room = 0.7 * self.layout.clearance(site.point)  # so that the diagonal fits too
            room = min(room, site.reach or room)
            if mild and len(spectra) == len(site.sectors) and room > 1e4 * self.layout.tol:
                found[i] = room
        return found

    def unresolved(self, mesh: Mesh) -> tuple[Indices, Indices]:
        """The pairs of a leaf and a singular site at or near it that has no corner functions."""
        sites = np.array([i for i in np.flatnonzero(self.singular) if i not in self.enriched], int)
        lo, hi = self.corners.lo[sites], self.corners.hi[sites]
        leaf, k, _ = mesh.tree.near(lo, hi, SETTINGS.nearby, self.layout.tol)
        return leaf, sites[k]

    def least_rates(self, mesh: Mesh) -> Array:
        """Of the unresolved sites at or near each cell; infinite where there is none."""
        (leaf, site), rates = self.unresolved(mesh), np.full(len(mesh.tree.axes), np.inf)
        np.minimum.at(rates, leaf, self.rates[site])
        return rates[mesh.leaves]

    def flux_weights(self, space: Space) -> Array:
        """Weights by cell that give the flux a finite norm, though it is 1/r at a jump in u."""
        corners, x, jumps = self.corners, space.mesh.centres, self.corners.least == 0
        reach = SETTINGS.jump_reach * np.ptp(self.layout.domain.bounds, axis=0).max()
        distance = np.full(len(x), reach)
        for lo, hi in zip(corners.lo[jumps], corners.hi[jumps], strict=True):
            distance = np.minimum(distance, np.linalg.norm(x - x.clip(lo, hi), axis=1))
        return (distance / distance.max()) ** 2
