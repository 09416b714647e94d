"""Regions of the plane."""

import math
from collections import defaultdict
from functools import cached_property, partial
from itertools import groupby

import numpy as np

from . import islands, trapezoids
from .arrangement import Piece, arrange, vertices
from .arrays import distinct, probes, subdivide
from .edges import Arc, Edge, bounding_boxes, clip, coordinate, to_complex, to_xy
from .partition import Partition, per_box
from .records import OUTSIDE, Array, Facet, Indices, Vertex, Wall
from .rules import Rule, Span, circle_rule, gauss, graded_rule, join, surface_count
from .scene import Scene


class Plane(Partition):
    """The surfaces are the pieces of the scene's arrangement."""

    def __init__(self, scene: Scene) -> None:
        self.pieces, self._nodes = arrange(scene)
        edges = [piece.edge for piece in self.pieces]
        lo, hi = bounding_boxes(edges) if edges else np.empty((2, 0, 2))
        super().__init__(scene, lo, hi, [piece.side for piece in self.pieces])

    @cached_property
    def vertices(self) -> list[Vertex]:
        """Where pieces meet."""
        return vertices(self.pieces, self._nodes, self.tol)

    @per_box
    def _clipped(self, lo: Array, hi: Array) -> list[tuple[Piece, Edge]]:
        """The parts of pieces in a closed box."""
        found = []
        for k in self.near(lo, hi, self.tol).tolist():
            piece = self.pieces[k]
            parts = clip(piece.edge, lo.tolist(), hi.tolist(), self.tol)
            if piece.start < 0 and len(parts) > 1:
                first, last = parts[0], parts[-1]
                if abs(last.at(1) - first.at(0)) <= self.tol:  # a circle's seam is no end
                    parts = [*parts[1:-1], last.part(0, 1 + first.turn / last.turn)]
            found += [(piece, part) for part in parts]
        return found

    @per_box
    def _trapezoids(self, lo: Array, hi: Array) -> dict[int, list[trapezoids.Trapezoid]]:
        graphs = [
            graph
            for _, edge in self._clipped(lo, hi)
            if not (edge.lies_in(1, lo[1], self.tol) or edge.lies_in(1, hi[1], self.tol))
            for graph in edge.graphs()
        ]
        return trapezoids.sweep(lo.tolist(), hi.tolist(), graphs, [], self.scene.label, self.tol)

    def regions_in(self, lo: Array, hi: Array) -> list[int]:
        return sorted(self._trapezoids(lo, hi).keys() - {OUTSIDE})

    @per_box
    def islands(self, lo: Array, hi: Array, region: int) -> list[int]:
        """The connected part that each of a cell's trapezoids belongs to."""
        return islands.connect(self._trapezoids(lo, hi)[region], self.tol)

    def island(self, lo: Array, hi: Array, region: int, x: Array) -> Indices:
        """The connected part of a cell that each point belongs to."""
        nearest = islands.nearest(self._trapezoids(lo, hi)[region], x)
        return np.array(self.islands(lo, hi, region))[nearest]

    def island_rule(self, lo: Array, hi: Array, region: int, island: int, n: int) -> Rule:
        """A rule on one connected part of a cell, as if it were the whole."""
        pairs = zip(self._trapezoids(lo, hi)[region], self.islands(lo, hi, region), strict=True)
        return trapezoids.integrate([shape for shape, k in pairs if k == island], n)

    def quadrature(self, lo: Array, hi: Array, region: int, n: int) -> Rule:
        return trapezoids.integrate(self._trapezoids(lo, hi).get(region, []), n)

    def facets(
        self, lo: Array, hi: Array, region: int, n: int, graded: bool, only: int | None
    ) -> list[Facet]:
        found = []
        for piece, edge in self._clipped(lo, hi):
            if region not in (piece.left, piece.right):
                continue
            outwards, neighbour = (-1j, piece.right) if region == piece.left else (1j, piece.left)
            # A short part of a segment knows its direction less well than the whole.
            exact = edge if edge.turn else piece.edge
            if only in (None, neighbour) and all(
                self.claims(
                    lo[axis],
                    hi[axis],
                    c,
                    coordinate(outwards * edge.tangent(0), axis),
                    only is None,
                )
                for axis in (0, 1)
                for c in (lo[axis], hi[axis])
                if exact.lies_in(axis, c, self.tol)
            ):
                t, w = self._edge_rule(edge, piece.start < 0, hi - lo, n, graded)
                normal = to_xy(outwards * exact.tangent(t))
                found.append(
                    Facet(to_xy(edge.at(t)), w * edge.length, normal, piece.side, neighbour)
                )
        return found

    def _edge_rule(self, edge: Edge, seamless: bool, size: Array, n: int, graded: bool) -> Rule:
        if seamless and edge.turn == math.tau:
            return circle_rule(4 * n if graded else n)
        fraction = (np.ptp(to_xy(edge.extremes()), axis=0) / size).max()
        m = surface_count(n, fraction, edge.turn)
        return graded_rule(m, self.tol / edge.length) if graded else gauss(m)

    @per_box
    def _passages(self, lo: Array, hi: Array, axis: int) -> dict[tuple[int, int], list[Span]]:
        """The stretches of a flat box, by the regions below and above them."""
        along, c, cuts = 1 - axis, float(lo[axis]), []
        for k in self.through(lo, hi).tolist():
            edge = self.pieces[k].edge
            times = [0.0, 1.0, *edge.crossings(axis, c, self.tol)]
            cuts += [coordinate(edge.at(t), along) for t in times]
        breaks = subdivide(lo[along], hi[along], cuts, self.tol)
        x = np.empty((2, len(breaks) - 1, 2))
        x[..., along], x[..., axis] = probes(breaks), [[c - self.tol], [c + self.tol]]
        labels = self.scene.label(x.reshape(-1, 2)).reshape(2, -1).tolist()
        found, start = defaultdict(list), 0
        for pair, run in groupby(zip(*labels, strict=True)):
            found[pair].append((breaks[start], breaks[start := start + len([*run])]))
        return found

    def passage(self, lo: Array, hi: Array, axis: int, below: int, above: int, n: int) -> Rule:
        rules, size = [], (hi - lo)[1 - axis]
        for a, b in self._passages(lo, hi, axis).get((below, above), ()):
            t, w = gauss(surface_count(n, (b - a) / size))
            x = np.empty((len(t), 2))
            x[:, axis], x[:, 1 - axis] = lo[axis], a + (b - a) * t
            rules.append((x, (b - a) * w))
        return rules[0] if len(rules) == 1 else join(rules, 2)

    def project(self, k: int, x: Array) -> tuple[Array, Array, Indices]:
        piece = self.pieces[k]
        nearest, normal = _on_wall(piece, piece.edge.nearest(to_complex(x)))
        return nearest, normal, np.full(len(x), max(piece.left, piece.right))

    def clearance(self, point: Array) -> float:
        """The distance from a vertex to all but the straight pieces that end at it."""
        z, least = complex(*point), math.inf
        bounds = np.linalg.norm(np.maximum(self.lo - point, point - self.hi).clip(0), axis=1)
        for k in np.argsort(bounds).tolist():
            if bounds[k] >= least:
                break
            edge = self.pieces[k].edge
            distance = abs(edge.at(edge.nearest(np.array([z])))[0] - z)
            if distance <= 4 * self.tol and not edge.turn:
                distance = max(abs(edge.at(t) - z) for t in (0.0, 1.0))
            least = min(least, distance)
        return least

    def walls(self) -> list[Wall]:
        return [Wall(p.side, p.edge.length, partial(_on_wall, p)) for p in self.pieces if p.side]

    def scatter(self, u: Array) -> Array:
        return trapezoids.scatter(self._trapezoids(*self.bounds())[0], u)

    def planes(self, axis: int) -> Array:
        ends = [node for piece in self.pieces for node in (piece.start, piece.stop) if node >= 0]
        return distinct(self._nodes[ends, axis], self.tol)

    def spheres(self) -> list[tuple[Array, float]]:
        arcs = [piece.edge for piece in self.pieces if isinstance(piece.edge, Arc)]
        return [(to_xy(arc.center)[0], arc.radius) for arc in arcs]

    def outline(self) -> list[tuple[Array, str | None, int, int]]:
        """Each piece as a polyline, with its side's name and the regions to its left and right."""
        return [
            (
                to_xy(p.edge.at(np.linspace(0, 1, 2 + int(40 * p.edge.turn)))),
                p.side,
                p.left,
                p.right,
            )
            for p in self.pieces
        ]


def _on_wall(piece: Piece, t: Array) -> tuple[Array, Array]:
    """Points along a piece of the domain's boundary, and the outward normals."""
    outwards = -1j if piece.right == OUTSIDE else 1j
    return to_xy(piece.edge.at(t)), to_xy(outwards * piece.edge.tangent(t))
