"""A sphere within a box, cut along circles, and integrated latitude by latitude."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from .arrays import GENERIC, probes, subdivide
from .records import Array, Indices, Mask
from .rules import Rule, Span, circle_rule, count, gauss, join, root_rule, surface_count

Cut = tuple[Array, float, Array, Array]  # the plane normal·(x - center) = offset, within lo, hi


class CutSphere:
    """A sphere, with the circles along which the faces of a box and other surfaces cut it."""

    def __init__(
        self, center: Array, radius: float, lo: Array, hi: Array, cuts: list[Cut], tol: float
    ) -> None:
        self.center, self.radius, self.lo, self.hi, self.tol = center, radius, lo, hi, tol
        faces = [(np.eye(3)[k], (end - center)[k], lo, hi) for k in range(3) for end in (lo, hi)]
        cuts = [cut for cut in faces + cuts if abs(cut[1]) < radius - tol]
        self.offsets = np.array([cut[1] for cut in cuts])
        self.normals, self._lo, self._hi = (
            np.array([cut[k] for cut in cuts]).reshape(-1, 3) for k in (0, 2, 3)
        )
        self._corners = self._find_corners()
        self.axis = max(range(3), key=self._clearance)

    def _clearance(self, axis: int) -> float:
        """How far the poles of an axis, where longitude is singular, keep from the visible cuts."""
        ways = np.array([[-1.0], [1.0]])
        poles = self.center + self.radius * ways * np.eye(3)[axis]
        off_box = np.linalg.norm(poles - np.clip(poles, self.lo, self.hi), axis=1, keepdims=True)
        lean = np.clip(self.normals[:, axis], -1, 1)
        off_cut = np.abs(np.arccos(ways * lean) - np.arccos(self.offsets / self.radius))
        gaps = np.maximum(off_box / self.radius, off_cut)
        return float(gaps[:, np.abs(lean) < 1].min(initial=np.inf))  # latitudes do no harm

    def _on_cut(self, x: Array, k: Indices) -> Mask:
        """Whether points on the planes k are in the box, and where those surfaces really are."""
        lo, hi = np.maximum(self._lo[k], self.lo), np.minimum(self._hi[k], self.hi)
        slack = math.sqrt(self.tol * self.radius)  # what rounding does at a tangent
        return np.asarray(((x >= lo - slack) & (x <= hi + slack)).all(-1))

    def _find_corners(self) -> Array:
        """The points where two circles cross."""
        i, j = np.triu_indices(len(self.offsets), 1)
        line = np.cross(self.normals[i], self.normals[j])
        square = (line**2).sum(1, keepdims=True)
        i, j, line, square = (a[square[:, 0] > 1e-20] for a in (i, j, line, square))
        mixed = self.offsets[i, None] * self.normals[j] - self.offsets[j, None] * self.normals[i]
        foot = np.cross(mixed, line) / square
        room = self.radius**2 - (foot**2).sum(1, keepdims=True)
        half = line * np.sqrt(np.maximum(room, 0) / square)
        x = self.center + np.stack([foot - half, foot + half])
        return np.asarray(x[(room[:, 0] >= 0) & self._on_cut(x, i) & self._on_cut(x, j)])

    def levels(self, axis: int) -> tuple[list[float], list[Span]]:
        """The heights along an axis at which slices change in kind, and the circles' shadows."""
        up = np.eye(3)[axis] - self.normals * self.normals[:, axis, None]
        slope = np.linalg.norm(up, axis=1)
        tilted = slope > 1e-12
        radii = np.sqrt((self.radius - self.offsets) * (self.radius + self.offsets))
        half = up * (radii / np.where(tilted, slope, np.inf))[:, None]
        ends = self.center + self.normals * self.offsets[:, None] + np.stack([-half, half])
        seen = self._on_cut(ends, np.arange(len(radii))) | ~tilted
        spans = [(p, q) for p, q in ends[:, tilted, axis].T.tolist()]
        poles = (self.center[axis] - self.radius, self.center[axis] + self.radius)
        slack = math.sqrt(self.tol * self.radius)
        beside = np.delete((self.center < self.lo - slack) | (self.center > self.hi + slack), axis)
        levels = [*ends[seen][:, axis], *self._corners[:, axis], *([] if beside.any() else poles)]
        return levels, [*spans, poles] if spans else []

    def at(self, z: Array, angle: Array) -> Array:
        """The outward normals at heights z and longitudes `angle`."""
        height = np.clip((z - self.center[self.axis]) / self.radius, -1, 1)
        width = np.sqrt((1 - height) * (1 + height))
        around = np.stack([width * np.cos(angle), width * np.sin(angle)], 1)
        return np.insert(around, self.axis, height, 1)

    def arcs(
        self, z: Array, label: Callable[[Array], Indices]
    ) -> tuple[Indices, Array, Array, Indices]:
        """The latitudes at heights z, as arcs of one label: index into z, start, turn and label.

        `label` takes outward normals. Arcs outside the box are labelled -1.
        """
        height = z[:, None] - self.center[self.axis]
        u, v = np.delete(self.normals, self.axis, 1).T
        reach = np.sqrt(np.maximum((self.radius - height) * (self.radius + height), 0))
        with np.errstate(all="ignore"):  # NaN where a circle misses a latitude
            cosine = (self.offsets - self.normals[:, self.axis] * height) / (reach * np.hypot(u, v))
            half = np.arccos(cosine)
            angles = np.hstack([np.arctan2(v, u) - half, np.arctan2(v, u) + half]) % math.tau
        angles = np.sort(np.hstack([angles, np.tile([0, math.tau], (len(z), 1))]))
        turns = np.diff(angles)
        row, column = np.nonzero(turns > self.tol / self.radius)
        start, turn = angles[row, column], turns[row, column]
        normal = self.at(z[row], start + GENERIC * turn)
        x = self.center + self.radius * normal
        labels = np.where(((x >= self.lo) & (x <= self.hi)).all(1), label(normal), -1)

        first = np.flatnonzero((np.diff(row, prepend=-1) != 0) | (np.diff(labels, prepend=-2) != 0))
        row, start, turn, labels = (
            row[first],
            start[first],
            np.add.reduceat(turn, first),
            labels[first],
        )
        head, tail = (
            np.flatnonzero(np.diff(row, prepend=-1)),
            np.flatnonzero(np.diff(row, append=-1)),
        )
        seam = (head < tail) & (labels[head] == labels[tail])  # longitude zero is no end
        turn[tail[seam]] += turn[head[seam]]
        kept = np.delete(np.arange(len(row)), head[seam])
        return row[kept], start[kept], turn[kept], labels[kept]

    def zones(self, label: Callable[[Array], Indices]) -> dict[int, list[Span]]:
        """For each label, the ranges of height over which its arcs vary smoothly."""
        a = max(self.lo[self.axis], self.center[self.axis] - self.radius)
        b = min(self.hi[self.axis], self.center[self.axis] + self.radius)
        if b - a <= self.tol:
            return {}
        breaks = subdivide(a, b, self.levels(self.axis)[0], self.tol)
        row, _, _, labels = self.arcs(probes(breaks), label)
        ranges = list(pairwise(breaks.tolist()))
        return {
            name: [ranges[k] for k in np.unique(row[labels == name])]
            for name in set(labels.tolist()) - {-1}
        }

    def bands(
        self, zones: list[Span], label: Callable[[Array], Indices], name: int, n: int
    ) -> Array:
        """Rows of height, start, turn and area: arcs that make a rule of order n in height."""
        heights = np.clip((np.array(zones) - self.center[self.axis]) / self.radius, -1, 1)
        angles = np.diff(np.arcsin(heights))[:, 0]
        spans = self.levels(self.axis)[1]
        rules = [
            root_rule(a, b, count(n, share), n, enclosing(spans, a, b))
            for (a, b), share in zip(zones, angles / angles.sum(), strict=True)
        ]
        z, w = np.concatenate(rules, 1)
        row, start, turn, labels = self.arcs(z, label)
        # Archimedes: the element of area is radius · dz · dφ.
        return np.stack([z[row], start, turn, self.radius * w[row] * turn], 1)[labels == name]

    def integrate(self, bands: Array, n: int) -> Rule:
        """The outward normals and weights of a rule of order n along each band."""
        rules = []
        for z, start, turn, area in bands.tolist():
            whole = turn > math.tau - 1e-9
            t, w = (
                circle_rule(n) if whole else gauss(surface_count(n, turn / bands[:, 2].max(), turn))
            )
            rules.append((self.at(np.full(len(t), z), start + turn * t), area * w))
        return join(rules, 3)


def enclosing(spans: list[Span], a: float, b: float) -> list[Span]:
    """The spans that reach over the interval a, b, up to rounding."""
    return [(p, q) for p, q in spans if p < a + 1e-3 * (b - a) and q > b - 1e-3 * (b - a)]
