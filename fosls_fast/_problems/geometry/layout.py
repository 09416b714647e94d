"""A domain cut into regions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from .domains import Domain
from .records import OUTSIDE, Array, Facet, Indices, Sector, Vertex
from .rules import sobol, tensor_rule


class Layout:
    """The domain cut into regions: 0 is the background and i + 1 is regions[i]."""

    def __init__(self, domain: Domain, regions: Sequence[Domain] = ()) -> None:
        if regions:
            raise NotImplementedError("regions")
        self.domain, self.regions, self.present = domain, tuple(regions), (0,)
        self._lo, self._hi = domain.bounds
        self._d = domain.dimension
        self.volume = float(np.prod(self._hi - self._lo))
        self.spheres: list[tuple[Array, float]] = []
        self.vertices: list[Vertex] = []
        if self._d == 2:
            rays = [("ymin", "xmin"), ("xmax", "ymin"), ("ymax", "xmax"), ("xmin", "ymax")]
            for k, (p, sides) in enumerate(zip(self._corners(), rays, strict=True)):
                self.vertices.append(
                    Vertex(p, [Sector(k * np.pi / 2, (k + 1) * np.pi / 2, 0, *sides)])
                )

    def _corners(self) -> Array:
        return np.where([[0, 0], [1, 0], [1, 1], [0, 1]], self._hi, self._lo)

    def region(self, x: ArrayLike) -> Indices:
        return np.where(self.domain.contains(x), 0, OUTSIDE)

    def sample(self, n: int, seed: int = 0) -> Array:
        return self._lo + sobol(n, self._d, seed) * (self._hi - self._lo)

    def sample_boundary(self, n: int, seed: int = 0) -> list[Facet]:
        measure = np.repeat(self.volume / (self._hi - self._lo), 2)
        if n < len(measure):
            raise ValueError(f"need at least {len(measure)} boundary points, got {n}")
        share = np.round(np.cumsum(measure) / measure.sum() * (n - len(measure)))
        facets = []
        for k, m in enumerate(1 + np.diff(share, prepend=0).astype(int)):
            x = self._lo + np.insert(sobol(m, self._d - 1, seed + k), k // 2, 0, 1) * (
                self._hi - self._lo
            )
            x[:, k // 2] = self.domain.bounds[k % 2][k // 2]
            facets.append(
                Facet(
                    x, np.full(m, measure[k] / m), self._normal(k, m), self.domain.sides[k], OUTSIDE
                )
            )
        return facets

    def _normal(self, face: int, n: int) -> Array:
        normal = np.zeros((n, self._d))
        normal[:, face // 2] = 2 * (face % 2) - 1
        return normal

    def locate_boundary(self, x: ArrayLike) -> tuple[Indices, Array]:
        walls = np.stack(self.domain.bounds, 1)
        gap = abs(np.asarray(x)[:, :, None] - walls) / abs(walls).max(1, keepdims=True)
        gap = gap.reshape(len(gap), 2 * self._d)
        side = np.where((gap.min(1) < 2e-7) & self.domain.contains(x), gap.argmin(1), -1)
        normals = np.concatenate([self._normal(k, 1) for k in range(2 * self._d)])
        return side, normals[side] * (side >= 0)[:, None]

    def regions_in(self, lo: Array, hi: Array) -> list[int]:
        return [0] if (np.maximum(lo, self._lo) < np.minimum(hi, self._hi)).all() else []

    def quadrature(self, lo: Array, hi: Array, region: int, n: int) -> tuple[Array, Array]:
        return tensor_rule(np.maximum(lo, self._lo), np.minimum(hi, self._hi), (n,) * self._d)

    def _face(self, lo: Array, hi: Array, face: int, n: int, side: str | None) -> Facet:
        a, b = np.array(lo, dtype=float), np.array(hi, dtype=float)
        a[face // 2] = b[face // 2] = (lo, hi)[face % 2][face // 2]
        x, w = tensor_rule(a, b, (n,) * self._d, face // 2)
        return Facet(x, w, self._normal(face, len(w)), side, 0 if side is None else OUTSIDE)

    def surface(
        self, lo: Array, hi: Array, region: int, n: int, graded: bool = False
    ) -> list[Facet]:
        tol = 1e-13 * np.maximum(abs(self._lo), abs(self._hi))
        return [
            self._face(lo, hi, k, n, side)
            for k, side in enumerate(self.domain.sides)
            if abs((lo, hi)[k % 2][k // 2] - self.domain.bounds[k % 2][k // 2]) <= tol[k // 2]
        ]

    def contact(
        self,
        lo_a: Array,
        hi_a: Array,
        region_a: int,
        lo_b: Array,
        hi_b: Array,
        region_b: int,
        n: int,
    ) -> Facet | None:
        lo, hi = np.maximum(lo_a, lo_b), np.minimum(hi_a, hi_b)
        flat = np.flatnonzero(lo >= hi)
        if len(flat) != 1 or (lo > hi).any():
            return None
        axis = int(flat[0])
        return self._face(lo, hi, 2 * axis + int(lo_a[axis] < lo_b[axis]), n, None)

    def planes(self, axis: int) -> Array:
        return np.array([self._lo[axis], self._hi[axis]])

    def outline(self) -> list[tuple[Array, str | None, int, int]]:
        p = self._corners()
        return [
            (p[[k, (k + 1) % 4]], side, 0, OUTSIDE)
            for k, side in enumerate(["ymin", "xmax", "ymax", "xmin"])
        ]
