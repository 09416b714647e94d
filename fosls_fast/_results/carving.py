"""Cutting simplices along polygons, circles and spheres.

A simplex is its corners [k + 1, k] here. Neighbours decide alike about the edges they share, and
work out the same new points, so the parts fit together without knowing of each other.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import combinations

import numpy as np

from .._problems.geometry.arrays import points_in_boxes
from .._problems.geometry.records import Array, Mask

Sphere = tuple[Array, float]
Rule = Callable[[Array, Array], Array]  # from edges' ends to the fraction at which to cut, or NaN
REACH = 0.5  # every point of a simplex is within this share of its longest edge from some edge


def along_rings(lo: Array, hi: Array, rings: list[Array]) -> tuple[Mask, Array]:
    """Which of a grid's rectangles the polygons' edges touch, and triangles to replace those."""
    crossed, k = np.zeros(len(lo), dtype=bool), lo.shape[1]
    if not rings:
        return crossed, np.empty((0, k + 1, k))
    import shapely

    ends = np.concatenate([np.stack([ring, np.roll(ring, 1, 0)], 1) for ring in rings])
    edges, boxes = shapely.linestrings(ends), shapely.box(*lo.T, *hi.T)
    crossed[shapely.STRtree(boxes).query(edges, "intersects")[1]] = True
    lines = shapely.union_all(np.concatenate([edges, shapely.boundary(boxes[crossed])]))
    faces = shapely.get_parts(shapely.polygonize([lines]))
    within = shapely.STRtree(boxes[crossed]).query(shapely.point_on_surface(faces), "within")[0]
    triangles = shapely.get_parts(shapely.constrained_delaunay_triangles(faces[within]))
    return crossed, shapely.get_coordinates(triangles).reshape(-1, 4, 2)[:, :3]


def near_spheres(ticks: list[Array], spheres: list[Sphere], fineness: float) -> Mask:
    """The boxes of a grid that `along_spheres` may change."""
    near = np.zeros([len(each) - 1 for each in ticks], dtype=bool)
    longest = math.hypot(*(np.diff(each).max() for each in ticks))
    for centre, radius in spheres:
        reach = 1.001 * radius + REACH * longest * (longest * fineness > radius)
        window, least, most = [], [], []
        for each, c in zip(ticks, centre, strict=True):
            first, last = np.searchsorted(each, [c - reach, c + reach])
            window.append(slice(max(first - 1, 0), last))
            a, b = each[:-1][window[-1]] - c, each[1:][window[-1]] - c
            least.append(np.maximum(a, -b).clip(0) ** 2)
            most.append(np.maximum(-a, b) ** 2)
        reached = sum(np.ix_(*least)) <= reach**2
        near[tuple(window)] |= reached & (sum(np.ix_(*most)) >= (0.999 * radius) ** 2)
    return near


def along_spheres(simplices: Array, spheres: list[Sphere], fineness: float) -> Array:
    """The simplices cut where their edges cross the spheres, in steps of radius / `fineness`."""
    # Large before small, so that a thin shell keeps its thickness; and then by place.
    spheres = sorted(spheres, key=lambda s: (-np.frexp(s[1])[1], s[0][0], -s[1]))
    for rule in partial(_halving, fineness), _crossing:
        simplices = _for_each(simplices, spheres, rule) if spheres else simplices
    return simplices


def centres(simplices: Array, spheres: list[Sphere]) -> Array:
    """The centroids, moved out of any sphere that bulges into a simplex which lies outside it."""
    x = simplices.mean(1)
    if spheres:
        c, r = map(np.array, zip(*spheres, strict=True))
        for k, i in points_in_boxes(x.copy(), c - r[:, None], c + r[:, None]):
            i = i[_norm(x[i] - c[k]) < 1.000001 * r[k]]
            i = i[(_norm(simplices[i] - c[k]) > r[k] + _slack(c[k], r[k])).any(1)]
            x[i] = c[k] + (x[i] - c[k]) * (1.000001 * r[k] / _norm(x[i] - c[k]))[:, None]
    return x


def onto_spheres(x: Array, spheres: list[Sphere]) -> Array:
    """Each point moved onto the nearest sphere that it is not on already."""
    c, r = map(np.array, zip(*spheres, strict=True))
    distance = _norm(x[:, None] - c)
    gaps = abs(distance / r - 1)
    k = np.where(gaps > 1e-9, gaps, np.inf).argmin(1)
    return c[k] + (x - c[k]) * (r[k] / distance[np.arange(len(x)), k])[:, None]


def _for_each(simplices: Array, spheres: list[Sphere], rule: Callable[..., Array]) -> Array:
    """`_split` by each sphere in turn. Halving their list keeps each to the simplices near it."""
    lo, hi = np.min([c - r for c, r in spheres], 0), np.max([c + r for c, r in spheres], 0)
    # Corner by corner: NumPy reduces along a short axis several times more slowly.
    least, most = (reduce(pick, simplices.swapaxes(0, 1)) for pick in (np.minimum, np.maximum))
    margin = _norm(most - least)[:, None]
    near = reduce(np.logical_and, ((least - margin <= hi) & (most + margin >= lo)).T)
    parts, half = simplices[near], len(spheres) // 2
    if half:
        parts = _for_each(_for_each(parts, spheres[:half], rule), spheres[half:], rule)
    else:
        parts = _split(parts, partial(rule, *spheres[0]))
    return np.concatenate([simplices[~near], parts])


def _split(simplices: Array, rule: Rule) -> Array:
    """Cut each simplex in two through its longest edge that the rule cuts, until it cuts none."""
    k = simplices.shape[2]
    pairs, done = np.array(list(combinations(range(k + 1), 2))), [simplices[:0]]
    generic = np.sqrt([2.0, 3.0, 7.0])[:k]
    while len(simplices):
        # With corners in order, an edge runs the same way in each simplex that has it.
        order = np.lexsort(np.moveaxis(simplices, 2, 0), 1)
        simplices = np.take_along_axis(simplices, order[..., None], 1)
        a, b = simplices[:, pairs[:, 0]], simplices[:, pairs[:, 1]]
        fraction = rule(a, b)
        # Equal lengths go by direction, and an exact tie by the order of the corners.
        length = _norm(b - a) + 1e-3 * _dot(b - a, generic)
        edge = np.where(np.isnan(fraction), -np.inf, length).argmax(1)
        cut = ~np.isnan(fraction).all(1)
        done.append(simplices[~cut])
        at = np.flatnonzero(cut), edge[cut]
        point = a[at] + fraction[at][:, None] * (b[at] - a[at])
        halves = np.stack([simplices[cut]] * 2)
        for half, corner in zip(halves, pairs[at[1]].T, strict=True):
            half[np.arange(len(point)), corner] = point
        simplices = halves.reshape(-1, k + 1, k)
    return np.concatenate(done)


def _halving(fineness: float, centre: Array, radius: float, a: Array, b: Array) -> Array:
    """Halve the long edges that pass near the sphere."""
    step = _norm(b - a)
    nearest = (_dot(centre - a, b - a) / (step**2 + 1e-300)).clip(0, 1)
    least = _norm(a + nearest[..., None] * (b - a) - centre)
    most = np.maximum(_norm(a - centre), _norm(b - centre))
    meets = (least < radius + REACH * step) & (most > radius)
    return np.where(meets & (step * fineness > radius), 0.5, np.nan)


def _crossing(centre: Array, radius: float, a: Array, b: Array) -> Array:
    """Cut the edges with one end inside the sphere and one outside."""
    start, stop = _norm(a - centre) - radius, _norm(b - centre) - radius
    slack = _slack(centre, radius)
    crosses = (np.minimum(start, stop) < -slack) & (np.maximum(start, stop) > slack)
    square, half = _norm(b - a) ** 2, _dot(a - centre, b - a)
    with np.errstate(invalid="ignore", divide="ignore"):
        root = np.sqrt(half**2 - square * start * (start + 2 * radius))
        return np.where(crosses, (np.copysign(root, stop) - half) / square, np.nan)


def _slack(centre: Array, radius: float) -> float:
    """Points this close to a sphere are on it."""
    return float(1e-9 * radius + 1e-14 * abs(centre).max())


def _dot(x: Array, y: Array) -> Array:
    return reduce(np.add, (x[..., i] * y[..., i] for i in range(x.shape[-1])))


def _norm(x: Array) -> Array:
    return np.sqrt(_dot(x, x))
