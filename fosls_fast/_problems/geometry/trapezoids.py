"""Cutting part of a rectangle into curved trapezoids, and integrating over them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .arrays import probes, subdivide
from .records import Array, Indices
from .rules import FINE, Rule, Span, count, gauss, groups, join, pick, root_rule


class Graph(NamedTuple):
    """y(x): a line through (x0, y0), or the upper (radius > 0) or lower half circle about it."""

    x0: Any
    y0: Any
    slope: Any = 0.0
    radius: Any = 0.0

    def __call__(self, x: Any) -> Any:
        s = x - self.x0
        root = np.sqrt(np.maximum((self.radius - s) * (self.radius + s), 0))
        return self.y0 + self.slope * s + np.copysign(root, self.radius)


class Trapezoid(NamedTuple):
    """left < x < right, bottom(x) < y < top(x)."""

    left: float
    right: float
    bottom: Graph
    top: Graph

    def spans(self) -> list[Span]:
        """The shadows of the circles that bound it."""
        arcs = [graph for graph in (self.bottom, self.top) if graph.radius]
        return [(arc.x0 - abs(arc.radius), arc.x0 + abs(arc.radius)) for arc in arcs]


def sweep(
    lo: Sequence[float],
    hi: Sequence[float],
    graphs: list[tuple[float, float, Graph]],
    crossings: Sequence[float],
    label: Callable[[Array], Indices],
    tol: float,
) -> dict[int, list[Trapezoid]]:
    """The trapezoids that each label fills in the rectangle lo, hi, without slivers of rounding.

    The label of a point may change only across the graphs (each with its range of x), at their
    ends, or at the x in `crossings`, which must include those where graphs cross each other or
    leave the rectangle.
    """
    graphs = [(lo[0], hi[0], Graph(0.0, lo[1])), (lo[0], hi[0], Graph(0.0, hi[1])), *graphs]
    table = np.array([(left, right, *graph) for left, right, graph in graphs])
    breaks = subdivide(lo[0], hi[0], np.concatenate([table[:, :2].ravel(), crossings]), tol)
    x = probes(breaks)

    # One entry for each graph over each slab, sorted upwards within the slab.
    first, last = np.searchsorted(x, table[:, :2].T)
    sizes = last - first
    graph = np.repeat(np.arange(len(graphs)), sizes)
    slab = np.arange(len(graph)) + np.repeat(last - np.cumsum(sizes), sizes)
    y = Graph(*table[graph, 2:].T)(x[slab])
    kept = np.flatnonzero((graph < 2) | ((y > lo[1]) & (y < hi[1])))
    order = kept[np.lexsort((y[kept], slab[kept]))]
    graph, slab, y = graph[order], slab[order], y[order]

    gaps = np.flatnonzero((slab[1:] == slab[:-1]) & (y[1:] - y[:-1] > tol))
    if not len(gaps):
        return {}
    labels = label(np.stack([x[slab[gaps]], (y[gaps] + y[gaps + 1]) / 2], 1))
    changes = np.flatnonzero((labels[1:] != labels[:-1]) | (slab[gaps[1:]] != slab[gaps[:-1]]))
    starts, stops = np.append(0, changes + 1), np.append(changes, len(gaps) - 1)
    columns = labels[starts], slab[gaps[starts]], graph[gaps[starts]], graph[gaps[stops] + 1]

    # Neighbouring slabs with one label between the same two graphs make one trapezoid.
    runs: dict[tuple[int, Graph, Graph], list[list[int]]] = defaultdict(list)
    for name, k, bottom, top in zip(*(column.tolist() for column in columns), strict=True):
        run = runs[name, graphs[bottom][2], graphs[top][2]]
        if run and run[-1][1] == k:
            run[-1][1] = k + 1
        else:
            run.append([k, k + 1])
    found: dict[int, list[Trapezoid]] = defaultdict(list)
    edges = breaks.tolist()
    for (name, bottom, top), run in runs.items():
        found[name] += [Trapezoid(edges[i], edges[j], bottom, top) for i, j in run]
    return dict(found)


def _skeleton(trapezoids: list[Trapezoid]) -> tuple[Array, Array]:
    """x [T, 5] across each trapezoid, and y [2, T, 5] on its bottom and top."""
    table = np.array([(left, right, *bottom, *top) for left, right, bottom, top in trapezoids])
    x = table[:, :1] + (table[:, 1:2] - table[:, :1]) * np.array([0, 0.25, 0.5, 0.75, 1])
    return x, Graph(*table[:, 2:].reshape(-1, 2, 4, 1).transpose(2, 1, 0, 3))(x)


def extent(trapezoids: list[Trapezoid]) -> Array:
    """Roughly the width and height of their union."""
    return np.array([np.ptp(coordinates) for coordinates in _skeleton(trapezoids)])


def integrate(trapezoids: list[Trapezoid], n: int, graded: bool = False) -> Rule:
    """A rule on their union, as good as n Gauss points each way on a rectangle.

    The points also serve for collocation, so sizes count against the union and not the cell: a
    sliver gets n points across. A thin bent strip holds polynomials that vanish along curves of
    degree two, which is why no trapezoid gets fewer than n/2 points upwards, and why a large share
    of the area earns points as a large width does. `graded` crowds points towards all edges.
    """
    if not trapezoids:
        return join([], 2)
    x, y = _skeleton(trapezoids)
    widths, heights = x[:, -1] - x[:, 0], np.abs(y[1] - y[0]) + np.finfo(float).tiny
    areas = widths / widths.max() * heights.sum(1)
    shares, tallest = areas / areas.sum(), heights.max(1)
    rises = np.abs(y[..., 1:] - y[..., :-1]).sum(2).max(0) / (y.max() - y.min())
    along = np.maximum(np.maximum(widths / (x.max() - x.min()), rises), shares)
    upwards = tallest / (shares @ tallest)

    rules = []
    for trapezoid, f, g in zip(trapezoids, along.tolist(), upwards.tolist(), strict=True):
        left, right, bottom, top = trapezoid
        spans = [(left, right)] if graded else trapezoid.spans()
        s, ws = root_rule(left, right, count(n, f), n, spans)
        m = max(count(n, g), math.ceil(n / 2))
        t, wt = root_rule(0, 1, m, n, [(0, 1)]) if graded else gauss(m)
        floor = bottom(s)
        height = top(s) - floor
        points = np.empty((len(s), len(t), 2))
        points[..., 0], points[..., 1] = s[:, None], floor[:, None] + height[:, None] * t
        # Where bottom and top touch, there is no room for points.
        room = height > 1e-13 * height.max() + 4 * np.spacing(np.abs(floor))
        rules.append((points[room].reshape(-1, 2), ((ws * height)[room, None] * wt).ravel()))
    return join(rules, 2)


def area(trapezoids: list[Trapezoid]) -> float:
    """The area of their union."""
    rules = [root_rule(t.left, t.right, FINE, FINE, t.spans()) for t in trapezoids]
    return float(
        sum(w @ (t.top(x) - t.bottom(x)) for t, (x, w) in zip(trapezoids, rules, strict=True))
    )


def scatter(trapezoids: list[Trapezoid], u: Array) -> Array:
    """Map points u [N, 2], uniform in the unit square, evenly onto the trapezoids."""
    strips = 256  # of each trapezoid, taken to have one height each
    edges = np.array([np.linspace(t.left, t.right, strips + 1) for t in trapezoids])
    middles, widths = (edges[:, 1:] + edges[:, :-1]) / 2, np.diff(edges)
    heights = [t.top(x) - t.bottom(x) for t, x in zip(trapezoids, middles, strict=True)]
    strip, across = pick((widths * np.abs(heights)).ravel(), u[:, 0])
    x = edges[:, :-1].ravel()[strip] + across * widths.ravel()[strip]
    y = np.empty(len(u))
    for k, i in groups(strip // strips):
        floor = trapezoids[k].bottom(x[i])
        y[i] = floor + u[i, 1] * (trapezoids[k].top(x[i]) - floor)
    return np.stack([x, y], 1)
