"""Segments and circular arcs. Points of the plane are complex numbers here."""

import cmath
import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from .arrays import GENERIC
from .records import Array
from .trapezoids import Graph


def to_xy(z: Any) -> Array:
    """Complex numbers [N] as points [N, 2]."""
    return np.array(z, dtype=complex).reshape(-1, 1).view(float)


def to_complex(x: Array) -> Any:
    """Points [..., 2] as complex numbers."""
    return x[..., 0] + 1j * x[..., 1]


def coordinate(z: complex, axis: int) -> float:
    """x or y."""
    return z.imag if axis else z.real


@dataclass(frozen=True)
class Segment:
    """The segment from a, at t = 0, to b, at t = 1."""

    a: complex
    b: complex
    turn = 0.0

    @property
    def length(self) -> float:
        return abs(self.b - self.a)

    def at(self, t: Any) -> Any:
        return self.a + t * (self.b - self.a)

    def tangent(self, t: Any) -> Any:
        return (self.b - self.a) / self.length + 0 * t

    def part(self, start: float, stop: float) -> "Segment":
        return Segment(self.at(start), self.at(stop))

    def nearest(self, z: Any) -> Any:
        """The t of the point nearest to each z."""
        return np.clip(((z - self.a) / (self.b - self.a)).real, 0, 1)

    def extremes(self) -> list[complex]:
        """Points with the same bounding box as the edge."""
        return [self.a, self.b]

    def lies_in(self, axis: int, c: float, tol: float) -> bool:
        """Whether the edge runs along the line on which that coordinate is c."""
        return max(abs(coordinate(self.a, axis) - c), abs(coordinate(self.b, axis) - c)) <= tol

    def crossings(self, axis: int, c: float, tol: float) -> list[float]:
        """The t in (0, 1) at which that coordinate passes c."""
        a, b = coordinate(self.a, axis) - c, coordinate(self.b, axis) - c
        return [a / (a - b)] if min(a, b) < 0 < max(a, b) and not self.lies_in(axis, c, tol) else []

    def graphs(self) -> list[tuple[float, float, Graph]]:
        """The edge as functions y(x), each with its range of x."""
        step = self.b - self.a
        slope = step.imag / step.real if step.real else 0.0
        graph = Graph(self.a.real if slope else 0.0, self.a.imag, slope)
        return [(min(self.a.real, self.b.real), max(self.a.real, self.b.real), graph)]


@dataclass(frozen=True)
class Arc:
    """An anticlockwise arc, with the methods of `Segment`."""

    center: complex
    radius: float
    start: float = 0.0
    turn: float = math.tau

    @property
    def length(self) -> float:
        return self.radius * self.turn

    def at(self, t: Any) -> Any:
        return self.center - 1j * self.radius * self.tangent(t)

    def tangent(self, t: Any) -> Any:
        return 1j * np.exp(1j * (self.start + t * self.turn))

    def part(self, start: float, stop: float) -> "Arc":
        angle = self.start + start * self.turn
        return Arc(self.center, self.radius, angle, (stop - start) * self.turn)

    def nearest(self, z: Any) -> Any:
        from_middle = np.angle((z - self.center) * cmath.rect(1, -self.start - self.turn / 2))
        return np.clip(0.5 + from_middle / self.turn, 0, 1)

    def extremes(self) -> list[complex]:
        compass = [way for way in (1, 1j, -1, -1j) if self._times([cmath.phase(way)])]
        return [self.at(0), self.at(1), *(self.center + self.radius * way for way in compass)]

    def lies_in(self, axis: int, c: float, tol: float) -> bool:
        straight = self.length**2 <= 8 * self.radius * tol
        return straight and all(abs(coordinate(z, axis) - c) <= tol for z in self.extremes())

    def crossings(self, axis: int, c: float, tol: float) -> list[float]:
        offset = c - coordinate(self.center, axis)
        if abs(offset) >= self.radius - tol:  # rounding must not turn a touch into a chord
            return []
        half = math.acos(offset / self.radius)
        return self._times([axis * math.pi / 2 - half, axis * math.pi / 2 + half])

    def graphs(self) -> list[tuple[float, float, Graph]]:
        graphs = []
        for start, stop in pairwise([0, *sorted(self._times([0, math.pi])), 1]):
            left, right = sorted([self.at(start).real, self.at(stop).real])
            radius = math.copysign(self.radius, -self.tangent((start + stop) / 2).real)
            graphs.append((left, right, Graph(self.center.real, self.center.imag, 0.0, radius)))
        return graphs

    def _times(self, angles: list[float]) -> list[float]:
        return [t for angle in angles if 0 < (t := (angle - self.start) % math.tau / self.turn) < 1]


Edge = Segment | Arc


def bounding_boxes(edges: list[Edge]) -> tuple[Array, Array]:
    """lo and hi, each [K, 2]."""
    points = [edge.extremes() for edge in edges]
    starts = np.cumsum([0, *map(len, points)])[:-1]
    xy = to_xy([z for some in points for z in some])
    return np.minimum.reduceat(xy, starts), np.maximum.reduceat(xy, starts)


def clip(edge: Edge, lo: list[float], hi: list[float], tol: float) -> list[Edge]:
    """The parts of an edge in the closed box, including any that run along its faces."""
    faces = [(axis, bound[axis]) for axis in (0, 1) for bound in (lo, hi)]
    times = sorted({t for axis, c in faces for t in edge.crossings(axis, c, tol)} - {0.0, 1.0})
    runs: list[list[float]] = []
    for start, stop in pairwise([0.0, *times, 1.0]):
        z = edge.at(start + GENERIC * (stop - start))
        part = edge.part(start, stop) if edge.turn else edge  # a short enough arc is straight
        along = {axis for axis, c in faces if part.lies_in(axis, c, tol)}
        if all(axis in along or lo[axis] <= coordinate(z, axis) <= hi[axis] for axis in (0, 1)):
            if runs and runs[-1][1] == start:
                runs[-1][1] = stop
            else:
                runs.append([start, stop])
    return [edge.part(a, b) for a, b in runs if (b - a) * edge.length > tol]


def intersections(p: Edge, q: Edge, tol: float) -> list[complex]:
    """Where two segments or whole circles cross or touch, other than at a segment's end."""
    if isinstance(p, Segment):
        return _two_segments(p, q, tol) if isinstance(q, Segment) else _chord(p, q, tol)
    if isinstance(q, Segment):
        return _chord(q, p, tol)
    return circle_intersections(p.center, p.radius, q.center, q.radius, tol)


def _two_segments(p: Segment, q: Segment, tol: float) -> list[complex]:
    for line, other in (q, p), (p, q):
        a, b = (((z - line.a) / line.tangent(0)).imag for z in (other.a, other.b))
        if min(a, b) >= -tol or max(a, b) <= tol:
            return []
    return [q.at(a / (a - b))]


def _chord(segment: Segment, circle: Arc, tol: float) -> list[complex]:
    center = (circle.center - segment.a) / segment.tangent(0)  # along the segment, and across
    depth = circle.radius - abs(center.imag)
    if depth < -tol:
        return []
    half = math.sqrt(depth * (circle.radius + abs(center.imag))) if depth > tol else 0.0
    roots = {center.real - half, center.real + half}
    for end, z in (0.0, segment.a), (segment.length, segment.b):
        if half and roots and abs(abs(z - circle.center) - circle.radius) <= tol:
            roots.remove(min((abs(s - end), s) for s in roots)[1])  # that end is this root
    return [segment.at(s / segment.length) for s in sorted(roots) if 0 < s < segment.length]


def circle_intersections(a: complex, r: float, b: complex, s: float, tol: float) -> list[complex]:
    """Where the circles of radius r about a and of radius s about b cross or touch."""
    distance = abs(b - a)
    depth = min(r + s - distance, distance - abs(r - s))
    if distance <= tol or depth < -tol:
        return []
    along = (distance + (r - s) * (r + s) / distance) / 2
    if depth <= tol:
        return [a + math.copysign(r, along) * (b - a) / distance]
    half = math.sqrt(max((r - along) * (r + along), 0))
    return [a + complex(along, across) * (b - a) / distance for across in (-half, half)]
