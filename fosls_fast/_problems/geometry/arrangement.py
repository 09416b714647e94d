"""The edges of a plane scene, cut where they meet and labelled with the regions on either hand."""

import cmath
import math
from collections import Counter, defaultdict
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from .arrays import GENERIC, cluster, points_in_boxes
from .edges import Arc, Edge, Segment, bounding_boxes, intersections, to_complex, to_xy
from .records import OUTSIDE, Array, Sector, Vertex
from .scene import NONE, Scene
from .shapes import Ring, Round


class Source(NamedTuple):
    """An edge of a shape, which lies on its left."""

    edge: Edge
    shape: int
    side: str | None


class Piece(NamedTuple):
    """Part of a source between two nodes. A whole circle that meets nothing has nodes -1."""

    edge: Edge
    source: int
    start: int
    stop: int
    left: int = OUTSIDE
    right: int = OUTSIDE
    side: str | None = None


def arrange(scene: Scene) -> tuple[list[Piece], Array]:
    """The pieces that part two regions, each once and as long as can be, and the nodes [V, 2]."""
    sources = _sources(scene)
    lo, hi = bounding_boxes([source.edge for source in sources])
    lo, hi = lo - 2 * scene.tol, hi + 2 * scene.tol
    nodes = _nodes(sources, lo, hi, scene.tol)
    pieces = _label(_split(sources, nodes, lo, hi, scene.tol), sources, scene)
    return _mend(pieces), nodes


def _sources(scene: Scene) -> list[Source]:
    sources = []
    for k in scene.relevant.tolist():
        shape = scene.shapes[k]
        if isinstance(shape, Round):
            sources.append(Source(Arc(complex(*shape.center), shape.radius), k, scene.side(k, 0)))
            continue
        if isinstance(shape, Ring):
            corners, faces = shape.vertices, list(range(len(shape.vertices)))
        else:
            corners = np.where([[0, 0], [1, 0], [1, 1], [0, 1]], scene.hi[k], scene.lo[k])
            faces = [2, 1, 3, 0]
        z = to_complex(corners).tolist()
        for a, b, face in zip(z, z[1:] + z[:1], faces, strict=True):
            if abs(b - a) > scene.tol:
                sources.append(Source(Segment(a, b), k, scene.side(k, face)))
    return sources


def _nodes(sources: list[Source], lo: Array, hi: Array, tol: float) -> Array:
    """The distinct corners and intersections. Where several coincide, the domain's corner wins."""
    points = [edge.a for edge, _, _ in sources if isinstance(edge, Segment)]
    shapes = [source.shape for source in sources]
    earlier = np.searchsorted(shapes, shapes).tolist()
    (x0, y0), (x1, y1) = lo.T.copy(), hi.T.copy()
    for i, m in enumerate(earlier):  # the edges of earlier shapes are the first m
        near = (x0[:m] <= x1[i]) & (x1[:m] >= x0[i]) & (y0[:m] <= y1[i]) & (y1[:m] >= y0[i])
        for j in np.flatnonzero(near).tolist():
            points += intersections(sources[i].edge, sources[j].edge, tol)
    xy = to_xy(points)
    return xy[cluster(xy, tol)[0]] if points else xy


def _split(sources: list[Source], nodes: Array, lo: Array, hi: Array, tol: float) -> list[Piece]:
    """Cut each source at its nodes. Nodes on level or upright edges move exactly onto them."""
    chains = {}
    for k, near in reversed(list(points_in_boxes(nodes, lo, hi))):  # the domain has the last word
        edge, z = sources[k].edge, to_complex(nodes[near])
        t = edge.nearest(z)
        on = np.flatnonzero(np.abs(edge.at(t) - z) <= 2 * tol)
        on = on[np.argsort(t[on])]
        chains[k] = list(zip(near[on].tolist(), t[on].tolist(), strict=True))
        if isinstance(edge, Segment):
            a, b = to_xy([edge.a, edge.b])
            for axis in np.flatnonzero(a == b):
                nodes[near[on], axis] = a[axis]

    pieces, z = [], to_complex(nodes).tolist()
    for k, (edge, _, _) in enumerate(sources):
        chain = chains.get(k, [])
        if isinstance(edge, Segment):
            links = [(i, j) for (i, _), (j, _) in pairwise(chain) if z[i] != z[j]]
            pieces += [Piece(Segment(z[i], z[j]), k, i, j) for i, j in links]
        else:
            chain = chain or [(-1, 0.0)]
            chain.append((chain[0][0], chain[0][1] + 1))
            pieces += [
                Piece(edge.part(s, t), k, i, j) for (i, s), (j, t) in pairwise(chain) if s < t
            ]
    return pieces


def _label(pieces: list[Piece], sources: list[Source], scene: Scene) -> list[Piece]:
    """Find the regions on either hand; keep one of coinciding pieces, and none within a region."""
    circles = {k: edge for k, (edge, _, _) in enumerate(sources) if isinstance(edge, Arc)}
    rows = np.array([(c.center.real, c.center.imag, c.radius) for c in circles.values()])
    circle = dict(zip(circles, cluster(rows.reshape(-1, 3), scene.tol)[1].tolist(), strict=True))
    twins = defaultdict(list)
    for i, (_, source, start, stop, *_) in enumerate(pieces):
        ends = (start, stop) if source in circle else sorted((start, stop))
        twins[circle.get(source), *ends].append(i)

    # Points i and n + i stand for the left and right of piece i. A shape that runs along the piece
    # holds one of them by its direction, which rounding cannot upset.
    n = len(pieces)
    x = to_xy([piece.edge.at(GENERIC) for piece in pieces])
    hits, held = scene.hits(np.concatenate([x, x])), defaultdict(list)
    for group in twins.values():
        for j in group:
            same_way = [pieces[i].start == pieces[j].start for i in group]
            held[sources[pieces[j].source].shape].append(np.where(same_way, 0, n) + group)
    for shape, parts in held.items():
        points, others = np.concatenate(parts), hits.get(shape, NONE)
        hits[shape] = np.union1d(others[~np.isin(others % n, points % n, kind="table")], points)

    labelled = []
    for piece, left, right, owner in zip(
        pieces, *np.array(scene.compare(hits, n)).tolist(), strict=True
    ):
        if owner == (source := sources[piece.source]).shape:
            labelled.append(piece._replace(left=left, right=right, side=source.side))
    return labelled


def _mend(pieces: list[Piece]) -> list[Piece]:
    """Join the pieces of a source again where what cut them has not survived."""
    degree = Counter(node for piece in pieces for node in (piece.start, piece.stop))

    def continues(a: Piece, b: Piece) -> bool:
        return a.stop == b.start and (a.stop < 0 or degree[a.stop] == 2)

    def joined(a: Piece, b: Piece) -> Piece:
        if isinstance(a.edge, Segment):
            return a._replace(edge=Segment(a.edge.a, b.edge.extremes()[1]), stop=b.stop)
        return a._replace(edge=a.edge.part(0, 1 + b.edge.turn / a.edge.turn), stop=b.stop)

    mended = []
    for _, group in groupby(pieces, lambda piece: piece.source):
        run: list[Piece] = []
        for piece in group:
            run.append(joined(run.pop(), piece) if run and continues(run[-1], piece) else piece)
        if isinstance(arc := run[0].edge, Arc) and continues(run[-1], run[0]):
            if len(run) > 1:
                run[0] = joined(run.pop(), run[0])
            else:
                run[0] = run[0]._replace(edge=Arc(arc.center, arc.radius), start=-1, stop=-1)
        mended += run
    return mended


def vertices(pieces: list[Piece], nodes: Array, tol: float) -> list[Vertex]:
    """The nodes at which pieces end, with the sectors between their tangents. Cusps have none."""
    rays = defaultdict(list)
    for edge, _, start, stop, left, right, side in pieces:
        # Edges with a common tangent are ordered by the way they bend.
        bend = math.sqrt(tol / edge.radius) if isinstance(edge, Arc) else 0.0
        for node, t, way, region in (start, 0, 1, left), (stop, 1, -1, right):
            angle = (cmath.phase(way * edge.tangent(t)) + 1e-15) % math.tau - 1e-15
            rays[node].append(((angle + way * bend) % math.tau, way * bend, angle, region, side))
    rays.pop(-1, None)

    found = []
    for node, star in rays.items():
        star.sort(key=lambda ray: ray[0])
        sectors = []
        for (heading, bend, angle, region, side), after in pairwise([*star, star[0]]):
            opening = (after[0] - heading) % math.tau - (after[1] - bend)
            if region != OUTSIDE and opening > 0.01 * (abs(bend) + abs(after[1])):
                sectors.append(Sector(angle, angle + opening, region, side, after[4]))
        found.append(Vertex(nodes[node].copy(), sorted(sectors, key=lambda sector: sector.start)))
    return found
