"""Spaces for a problem: the first, which follows what is known beforehand, and any later one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._physics.corners import HAIR, Chain, Corners
from .._physics.exponents import isotropic_axes
from .._physics.survey import Survey
from .._problems.geometry import Layout
from .._problems.geometry.records import Array, Indices, Mask
from .._problems.geometry.shapes import Round
from .._spaces.mesh import Mesh
from .._spaces.space import TERMS, CornerFunctions, Space
from .._spaces.tree import Tree
from .settings import SETTINGS

Row = tuple[int, Array, Array, Array]  # of `CornerFunctions`


@dataclass(frozen=True, eq=False)
class Mesher:
    """Makes spaces on a layout with these singular sites, for an error of `tol`."""

    layout: Layout
    corners: Corners
    tol: float
    isotropic: bool  # if not, a circle is an ellipse to Λ, and multipoles about its centre fail
    watch: Callable[[], None]
    effort: float = 1.0  # the work of an unknown, over that in a steady problem
    layers: Array | None = None  # flat boxes [K, 2, d] that every mesh is cut along
    at_corners: bool = True  # whether corners may get their own functions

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
        cheap |= (works <= spare + 1.3 * works[0]) & (degrees <= self.degree)
        if len(survey.tracks.times):  # with many modes, a second round is dear
            needed = 3 - SETTINGS.track_degrees * math.log10(self.tol)
            cheap |= (works <= SETTINGS.track_work) & (degrees <= round(needed))
        return space.with_degrees(np.full(len(mesh), degrees[cheap].max()))

    def _cornered(self) -> Space | None:
        """For a few boxes: layers at every corner, even where the flux is bounded."""
        (lo, hi), corners, tree = self.layout.surfaces, self.corners, self._conforming
        if self._enriched or not (hi - lo <= self.layout.tol).any(1).all():
            return None
        depths = np.where(self.singular, 1 / self.rates, 2.0 ** -(2 * corners.least.clip(1, 2) - 1))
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
        sites = np.array(list(self._enriched), np.intp)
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
    def singular(self) -> Mask:
        """The sites at which the flux is unbounded."""
        return self.corners.least < SETTINGS.singular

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
        centres, radii = self._holes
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
        if layout.domain.dimension == 2 and 0 < self.singular.sum() <= SETTINGS.most_graded:
            layers = self._layers.clip(0, SETTINGS.most_layers)
            sizes = np.where(self.singular, self._sides(tree) * SETTINGS.grading**layers, np.inf)
        sizes[list(self._enriched)] = list(self._enriched.values())
        if (some := np.isfinite(sizes)).any():
            tree = self._towards_sites(tree, corners.lo[some], corners.hi[some], sizes[some])
        return self._squared(tree)

    @cached_property
    def _holes(self) -> tuple[Array, Array]:
        """The centres and radii of the circles or spheres with some of the domain outside."""
        outer = self.layout.domain.tree[0].shape
        holes = [
            (*c, r)
            for c, r in self.layout.base.spheres
            if not (isinstance(outer, Round) and r == outer.radius)
        ]
        table = np.reshape(holes, (-1, len(outer.lo) + 1))
        return table[:, :-1], table[:, -1]

    @cached_property
    def rates(self) -> Array:
        """The power of the size of a site's cells at which the error of u falls."""
        return np.where(self.corners.least == 0, 1.0, 2 * self.corners.least.clip(0.1, 1))

    @cached_property
    def _layers(self) -> Array:
        """How many layers each site would need without corner functions."""
        return np.floor(
            math.log(self.tol / SETTINGS.layer_gain) / (self.rates * math.log(SETTINGS.grading))
        )

    @cached_property
    def _enriched(self) -> dict[int, float]:
        """The sites that get corner functions, and how large their cells may be."""
        least, found = self.corners.least, dict[int, float]()
        if self.layout.domain.dimension != 2 or not self.at_corners:
            return found
        worth = (self._layers > SETTINGS.most_layers) & (
            self.singular.sum() <= SETTINGS.most_graded
        )
        for i in np.flatnonzero(
            self.singular & (least > 0) & (worth | (least < SETTINGS.severe))
        ).tolist():
            self.watch()
            site, chains = self.corners.sites[i], self.corners.chains[i]
            spectra = np.linalg.eigvalsh([w.conductivity for chain in chains for w in chain.wedges])
            mild = (spectra[:, 1] < SETTINGS.enriched_anisotropy * spectra[:, 0]).all()
            room = 0.7 * self.layout.clearance(site.point)  # so that the diagonal fits too
            if mild and len(spectra) == len(site.sectors) and room > 1e4 * self.layout.tol:
                found[i] = room
        return found

    def unresolved(self, mesh: Mesh) -> tuple[Indices, Indices]:
        """The pairs of a leaf and a singular site without corner functions that touch."""
        sites = np.array([i for i in np.flatnonzero(self.singular) if i not in self._enriched], int)
        lo, hi = self.corners.lo[sites], self.corners.hi[sites]
        leaf, k, _ = mesh.tree.near(lo, hi, SETTINGS.nearby, self.layout.tol)
        return leaf, sites[k]

    def least_rates(self, mesh: Mesh) -> Array:
        """Of the unresolved sites that each cell touches; infinite where there is none."""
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

    def _on(self, mesh: Mesh, degrees: Indices) -> Space:
        rows = {row[0]: row for row in (*self._round_holes(mesh), *self._at_corners(mesh))}
        columns = map(np.array, zip(*rows.values(), strict=True))
        return Space(mesh, degrees, CornerFunctions(*columns) if rows else None)

    def _round_holes(self, mesh: Mesh) -> Iterator[Row]:
        """Multipoles for the cells outside a circle or sphere that are near it for their size."""
        from scipy.spatial import KDTree

        (centres, radii), d = self._holes, mesh.centres.shape[1]
        if not (self.isotropic and 0 < len(radii) <= SETTINGS.most_holes):
            return
        half = mesh.extents
        _, near = KDTree(centres).query(mesh.centres, range(1, 1 + min(len(radii), 4)))
        offsets = abs(mesh.centres[:, None] - centres[near])
        # The corner of a cell's box that is farthest from the centre says which side it is on.
        outside = np.linalg.norm(offsets + half[:, None] / 2, axis=2) > radii[near]
        gaps = np.linalg.norm((offsets - half[:, None]).clip(0), axis=2).clip(radii[near])
        outside &= (mesh.regions == mesh.materials)[:, None]  # a shell is too thin to need them
        nearness = np.where(outside, 2 * half.max(1)[:, None] / gaps, 0.0)
        for cell in np.flatnonzero(nearness.max(1) * SETTINGS.multipole_reach > 1).tolist():
            k, (lo, hi) = near[cell, nearness[cell].argmax()], mesh.box(cell)
            x = self.layout.remembered(
                ("few", lo.tobytes(), hi.tobytes(), mesh.regions[cell]),
                self.layout.quadrature,
                lo,
                hi,
                mesh.regions[cell],
                2,
            )[0]
            beside = (centres[k] <= lo) | (centres[k] >= hi)
            if beside.any() and np.linalg.norm(x - centres[k], axis=1).min() > radii[k]:
                if d == 3:
                    yield cell, centres[k], np.eye(3) / gaps[cell].min(), np.zeros((TERMS, 3))
                    continue
                away = (centres[k].clip(lo, hi) + lo + hi) / 3 - centres[k]
                away = (
                    away if beside.all() else away * beside
                )  # the logarithm's cut must miss the box
                g = np.array([1, 1j]) * abs(away @ [1, 1j]) / (away @ [1, 1j]) / gaps[cell].min()
                yield (
                    cell,
                    centres[k],
                    np.array([g.real, g.imag]),
                    np.array([(-n, 0, not n) for n in range(TERMS)], float),
                )

    def _at_corners(self, mesh: Mesh) -> Iterator[Row]:
        sites = np.array(list(self._enriched), np.intp)
        points = self.corners.lo[sites]
        for leaf, k in zip(*mesh.tree.touching(points, points, self.layout.tol), strict=True):
            middle = (mesh.tree.lo[leaf] + mesh.tree.hi[leaf]) / 2 - points[k]
            for cell in range(*np.searchsorted(mesh.leaves, [leaf, leaf + 1])):
                x, y = mesh.centres[cell] - points[k]
                _, wedge, chain = max(
                    (
                        (
                            math.cos(math.atan2(y, x) - (w.sector.start + w.sector.stop) / 2),
                            w,
                            chain,
                        )
                        for chain in self.corners.chains[sites[k]]
                        for w in chain.wedges
                        if w.sector.region == mesh.materials[cell]
                    ),
                    key=lambda entry: entry[0],
                )
                g = isotropic_axes(wedge.conductivity)
                g = g / (2 * g @ middle)  # the far corner is at z = 1, opposite the logarithm's cut
                yield cell, points[k], np.array([g.real, g.imag]), np.array(_terms(chain))


def work(plain: Mask, degrees: Indices, d: int) -> Array:
    """What each cell would cost at each of its degrees [C, m], in units of about a microsecond.

    For n unknowns that is n^1.5 where the factorisation counts most, and n² in space, where the
    matrix is iterated on. Cells that are no `plain` boxes also cost geometry, and n³ for a QR
    and products on their many points.
    """
    n = np.array([math.comb(p + d, d) for p in range(degrees.max() + 1)])
    each = (n**2 / 6 if d == 3 else n**1.5)[degrees]
    return np.where(
        plain[:, None], each + 20, 4 * each + (n**3 / 150)[degrees] + (10_000 if d == 3 else 1000)
    )


def _terms(chain: Chain) -> list[tuple[float, float, float]]:
    """The strongest functions at a corner. Robin walls and varying data add 1 to each exponent.

    A whole exponent resonates with smooth data, and gives a logarithm.
    """
    terms: list[tuple[float, float, float]] = []
    every = [*chain.exponents, *(chain.exponents + 1), *range(3, 3 + TERMS)]
    for a in sorted(map(complex, every), key=lambda a: a.real):
        whole = abs(a - round(a.real)) < 1e-3 and a.real > 0.5
        term = (float(round(a.real)), 0.0, 1.0) if whole else (a.real, a.imag, 0.0)
        if all(math.dist(term, other) > 1e-9 for other in terms):
            terms.append(term)
    return terms[:TERMS]
