"""Spaces for a problem: the first, which follows what is known beforehand, and any later one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._physics.corners import HAIR, Corners
from .._physics.survey import Survey
from .._problems.geometry import Layout
from .._problems.geometry.records import Array, Indices
from .._spaces.mesh import Mesh
from .._spaces.space import Space
from .._spaces.tree import Tree
from .candidates import work
from .enrichment import enrichment, holes
from .settings import SETTINGS
from .sites import Sites


@dataclass(frozen=True, eq=False)
class Mesher:
    """Makes spaces on a layout with these singular sites, for an error of `tol`."""

    layout: Layout
    corners: Corners
    tol: float
    isotropic: bool
    watch: Callable[[], None]
    effort: float = 1.0  # the work of an unknown, over that in a steady problem
    layers: Array | None = None  # flat boxes [K, 2, d] that every mesh is cut along
    at_corners: bool = True  # whether corners may get their own functions

    @cached_property
    def sites(self) -> Sites:
        return Sites(self.layout, self.corners, self.tol, self.watch, self.at_corners)

    def first(self, survey: Survey, cornered: bool = False) -> Space:
        """A space on `base` that is also cut along the survey's boxes.

        If all error is known to arise at corners, it is `cornered`: graded to meet `tol` at once,
        where that costs little.
        """
        d = self.layout.domain.dimension
        if cornered and d == 2 and (space := self._cornered()) is not None:
            return space
        mesh = Mesh.of(self.layout, self.cut(self.base, survey), self.watch)
        space = self._on(mesh, np.full(len(mesh), 2))
        degrees = np.arange(2, SETTINGS.most_degree[d - 1] + 1)
        works = work(space.plain, degrees[None], d).sum(0)
        cheap = works <= SETTINGS.free_work / self.effort
        cheap &= degrees <= self.degree - math.log10(self.tol) * (
            2 if d == 1 else 1 / self.effort**0.5
        )
        spare = SETTINGS.first_work if self.layers is None else SETTINGS.layered_work
        cheap |= (works <= spare + SETTINGS.first_growth * works[0]) & (degrees <= self.degree)
        if len(survey.tracks.times):  # with many modes, a second round is dear
            needed = 3 - SETTINGS.track_degrees * math.log10(self.tol)
            cheap |= (works <= SETTINGS.track_work) & (degrees <= round(needed))
        return space.with_degrees(np.full(len(mesh), degrees[cheap].max()))

    def _cornered(self) -> Space | None:
        """For a few boxes: layers at every corner, even where the flux is bounded."""
        (lo, hi), corners, tree = self.layout.surfaces, self.corners, self._conforming
        if self.sites.enriched or not (hi - lo <= self.layout.tol).any(1).all():
            return None
        depths = np.where(
            self.sites.singular, 1 / self.sites.rates, 2.0 ** -(2 * corners.least.clip(1, 2) - 1)
        )
        layers = np.ceil(-SETTINGS.layers_per_digit * math.log10(self.tol) * depths)
        layers += corners.least == 0
        site = tree.touching(corners.lo, corners.hi, self.layout.tol)[1]
        if 3 * layers[site].sum() > SETTINGS.cornered_cells:
            return None
        degree = self.degree + 2 + (corners.least == 0).any()  # a jump is as large as u itself
        degrees = np.full(len(tree.axes), min(degree, SETTINGS.most_degree[1]))
        return self.space(*self.graded(tree, degrees, self._sides(tree) * SETTINGS.grading**layers))

    def _sides(self, tree: Tree) -> Array:
        """The longest side across each site, of the leaves that touch it."""
        corners, tol = self.corners, self.layout.tol
        leaf, site = tree.touching(corners.lo, corners.hi, tol)
        largest, across = np.zeros(len(corners.least)), corners.hi - corners.lo <= tol
        np.maximum.at(largest, site, ((tree.hi - tree.lo)[leaf] * across[site]).max(1))
        return largest

    def graded(self, tree: Tree, degrees: Indices, sizes: Array) -> tuple[Tree, Indices]:
        """A tree graded until the leaves at each site fit `sizes`, and its degrees by node.

        The error of a layer falls with its size, so degrees fall towards a point as well. Along
        an edge they are needed as before.
        """
        some, sides = np.isfinite(sizes), tree.hi - tree.lo
        lo, hi = self.corners.lo[some], self.corners.hi[some]
        new = self._towards_sites(tree, lo, hi, sizes[some])
        shrunk = np.log((new.hi - new.lo) / new.inherit(sides)).max(1)
        layers = (shrunk / math.log(SETTINGS.grading) + 0.1).astype(np.intp)
        degrees = new.inherit(degrees)
        lowered = degrees - (SETTINGS.slope * layers).astype(np.intp)
        return new, lowered.clip(degrees.clip(max=SETTINGS.innermost))

    def _towards_sites(self, tree: Tree, lo: Array, hi: Array, sizes: Array) -> Tree:
        """Graded to points or edges, as are the long leaves that only a sliver parts from them."""
        tol = self.layout.tol
        tree = tree.grade(lo, hi, sizes, SETTINGS.grading, tol)
        leaf, site, gaps = tree.near(lo, hi, SETTINGS.nearby, tol)
        if not (apart := gaps > tol).any():
            return tree
        leaf, site, gaps = leaf[apart], site[apart], gaps[apart]
        lo, hi = (ends[site].clip(tree.lo[leaf], tree.hi[leaf]) for ends in (lo, hi))
        sizes = np.maximum(sizes[site], gaps / SETTINGS.nearby)
        return tree.grade(lo, hi, sizes, SETTINGS.grading, tol)

    def space(self, tree: Tree, degrees: Indices) -> Space:
        """The space on a tree, with the degrees by node of one that it was cut from."""
        mesh = Mesh.of(self.layout, tree := self._squared(tree), self.watch)
        return self._on(mesh, tree.inherit(degrees)[mesh.leaves])

    def cut(self, tree: Tree, survey: Survey) -> Tree:
        """A tree cut along the survey's boxes, with the cells at enriched corners kept in shape.

        The survey may find one break twice, a hair apart, which must not leave a sliver.
        """
        boxes, (lo, hi, widths, _), tol = survey.boxes, survey.tracks, self.layout.tol
        if len(boxes):
            hair = min(HAIR, SETTINGS.hair * self.tol) * np.ptp(self.layout.domain.bounds, axis=0)
            tree = self._towards(tree, boxes).conform(boxes[:, 0], boxes[:, 1], tol, hair)
        if len(widths):
            tree = tree.fit(lo, hi, SETTINGS.track[lo.shape[1] - 1] * widths)
        return self._squared(tree)

    def _towards(self, tree: Tree, boxes: Array) -> Tree:
        """Graded towards a few small features on walls, whose cuts would else cross the domain."""
        size, sides = np.ptp(self.layout.domain.bounds, axis=0).max(), boxes[:, 1] - boxes[:, 0]
        reach = SETTINGS.hole * sides.max(1).clip(size / 1000)
        small = np.flatnonzero((reach < SETTINGS.grading * size) & (sides.min(1) == 0))
        if boxes.shape[2] == 1 or not 0 < len(small) <= SETTINGS.most_graded // 2:
            return tree
        small, chosen = small[np.argsort(reach[small])], []
        while len(small):
            chosen.append(first := small[0])
            small = small[abs(boxes[small, 0] - boxes[first, 0]).max(1) > reach[small]]
        if len(chosen) > SETTINGS.most_features:
            return tree
        points = boxes[chosen, 0]
        return tree.grade(points, points, reach[chosen], SETTINGS.grading, self.layout.tol)

    def _squared(self, tree: Tree) -> Tree:
        """Shorten the leaves at enriched corners, whose rules need them about square."""
        sites = np.array(list(self.sites.enriched), np.intp)
        if not len(sites):
            return tree
        points = self.corners.lo[sites]
        while True:
            leaf, k = tree.touching(points, points, self.layout.tol)
            sides = (tree.hi - tree.lo)[leaf]
            long = sides.max(1) * SETTINGS.grading > 1.01 * sides.min(1)
            if not long.any():
                return tree
            leaf, axes, corner = leaf[long], sides[long].argmax(1), points[k[long]]
            start, middle = corner[np.arange(len(leaf)), axes], (tree.lo + tree.hi)[leaf, axes] / 2
            tree = tree.split(leaf, axes, start + 2 * SETTINGS.grading * (middle - start))

    @cached_property
    def degree(self) -> int:
        """The degree that suits `tol`. On a line, degrees cost next to nothing."""
        d = self.layout.domain.dimension
        degree = max(
            2 + round(-SETTINGS.degrees_per_digit * math.log10(self.tol)), SETTINGS.parity_degree
        )
        return min(degree + 3 * (d == 1), SETTINGS.most_degree[d - 1])

    @cached_property
    def _conforming(self) -> Tree:
        """The boxes that the geometry needs: cut along flat faces, and graded to holes."""
        layout, corners, tol = self.layout, self.corners, self.layout.tol
        lo, hi = layout.surfaces
        flat = (hi - lo <= tol).any(1)
        # A vertex of a finely drawn curve is too blunt to matter.
        sharp = abs(corners.least - 1) > 1 - SETTINGS.singular
        sharp |= (len(sharp) <= SETTINGS.most_graded // 4) & ~corners.of_data
        lo, hi = np.vstack([lo[flat], corners.lo[sharp]]), np.vstack([hi[flat], corners.hi[sharp]])
        tree = Tree.of(*layout.domain.bounds).conform(lo, hi, tol)
        if self.layers is not None:
            tree = tree.conform(self.layers[:, 0], self.layers[:, 1], tol)
        centres, radii = holes(layout)
        if len(radii):
            # A cell has the multipoles of one centre alone.
            tree = tree.separate(centres - radii[:, None], centres + radii[:, None])
            centres = centres.clip(tree.lo[0], tree.hi[0])
            tree = self._towards_sites(tree, centres, centres, SETTINGS.hole * radii)
        return tree

    @cached_property
    def base(self) -> Tree:
        """The same, graded to the singular sites."""
        tree, layout, corners = self._conforming, self.layout, self.corners
        sizes = np.full(len(corners.least), np.inf)
        # In space a layer is too dear to lay before an estimate asks for it.
        if layout.domain.dimension == 2 and 0 < self.sites.singular.sum() <= SETTINGS.most_graded:
            layers = self.sites.layers.clip(0, SETTINGS.most_layers)
            sizes = np.where(
                self.sites.singular, self._sides(tree) * SETTINGS.grading**layers, np.inf
            )
        sizes[list(self.sites.enriched)] = list(self.sites.enriched.values())
        if (some := np.isfinite(sizes)).any():
            tree = self._towards_sites(tree, corners.lo[some], corners.hi[some], sizes[some])
        return self._squared(tree)

    def _on(self, mesh: Mesh, degrees: Indices) -> Space:
        return Space(mesh, degrees, enrichment(mesh, self.sites, self.isotropic))
