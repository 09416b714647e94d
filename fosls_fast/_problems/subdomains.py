"""The connected pieces of a layout's regions, on each of which a solution is smooth."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from itertools import accumulate

import numpy as np

from .geometry import Facet, Layout
from .geometry.records import Array, Indices
from .geometry.rules import groups, pick, sobol

ORDER = {1: 32, 2: 48, 3: 16}  # of the quadrature rules, by dimension
SLIVER = 100  # a subdomain that fills less than 1 in this many takes the points of its own rule


class Subdomains:
    """Subdomain k lies in region `regions[k]`. They are numbered by region, then by position."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self._bounds = layout, layout.domain.bounds
        self._counts = {region: self._count(region) for region in layout.present}
        self._first = dict(zip(self._counts, accumulate([0, *self._counts.values()]), strict=False))
        self.regions = [region for region, count in self._counts.items() for _ in range(count)]

    def __len__(self) -> int:
        return len(self.regions)

    def locate(self, x: Array) -> Indices:
        """The subdomain at each point of the domain; -1 outside it."""
        if len(self) == 1:
            return np.zeros(len(x), dtype=np.intp)
        found = np.full(len(x), -1)
        for region, index in groups(self.layout.region(x)):
            if region in self._counts:
                found[index] = self._within(region, x[index])
        return found

    def sample(self, k: int, n: int, seed: int) -> Array:
        """n Sobol points of a shape that holds subdomain k, less those that fall outside it."""
        if len(self) == 1:
            return self.layout.sample(n, seed)
        (x, w), region = self.rules[k], self.regions[k]
        holders = (
            [self.layout, Layout(self.layout.regions[region - 1])] if region else [self.layout]
        )
        holder = min(holders, key=lambda layout: layout.volume)
        draws = int(1.2 * n * holder.volume / w.sum()) + 16
        while draws <= SLIVER * (n + 1000):
            candidates = holder.sample(draws, seed)
            if len(kept := candidates[self.locate(candidates) == k]) >= n:
                return kept[:n]
            draws *= 2
        return x[pick(w, sobol(n, 1, seed)[:, 0])[0]]

    @cached_property
    def rules(self) -> list[tuple[Array, Array]]:
        """Quadrature points and weights for each subdomain."""
        rules = []
        for region in self._counts:
            x, w = self.layout.quadrature(*self._bounds, region, ORDER[len(self._bounds[0])])
            rules += [(x[index], w[index]) for _, index in groups(self._within(region, x))]
        return rules

    @cached_property
    def faces(self) -> dict[tuple[int, str | int], Facet]:
        """A rule on what subdomain k shares with a side or with a later subdomain, by (k, that)."""
        found = defaultdict(list)
        for region in self._counts:
            for f in self.layout.surface(*self._bounds, region, ORDER[len(self._bounds[0])]):
                if f.side is None and f.neighbour < region:
                    continue
                own = self._within(region, f.x)
                other = own if f.side is not None else self._within(f.neighbour, f.x)
                for _, i in groups(own * len(self) + other):
                    key = int(own[i[0]]), int(other[i[0]]) if f.side is None else f.side
                    found[key].append((f.x[i], f.w[i], f.normal[i], f.side, f.neighbour))
        faces = {}
        for key, rules in found.items():
            x, w, normal = (np.concatenate([rule[j] for rule in rules]) for j in range(3))
            faces[key] = Facet(x, w, normal, *rules[0][3:])
        return faces

    def _count(self, region: int) -> int:
        if not self.layout.regions:
            return 1
        if len(self._bounds[0]) == 2:
            return self.layout.islands(*self._bounds, region)
        return 1 if self.layout.spheres else max(1, int(self._cells[1][region].max()))

    def _within(self, region: int, x: Array) -> Indices:
        """The subdomain of points in a region or on its border."""
        if self._counts[region] == 1:
            island = np.zeros(len(x), dtype=np.intp)
        elif x.shape[1] == 2:
            island = self.layout.island(*self._bounds, region, x)
        else:
            (edges, labels), inner = self._cells, self.layout.inward(x, np.full(len(x), region))
            cell = [np.searchsorted(e[1:-1], c) for e, c in zip(edges, inner.T, strict=True)]
            island = (labels[region][tuple(cell)] - 1).clip(0)
        return self._first[region] + island

    @cached_property
    def _cells(self) -> tuple[list[Array], dict[int, Indices]]:
        """For a layout of boxes: the grid of their planes, with each region's pieces numbered."""
        from scipy.ndimage import label

        edges = [self.layout.planes(axis) for axis in range(len(self._bounds[0]))]
        centres = np.stack(np.meshgrid(*[(e[1:] + e[:-1]) / 2 for e in edges], indexing="ij"), -1)
        regions = self.layout.region(centres.reshape(-1, len(edges))).reshape(centres.shape[:-1])
        return edges, {region: label(regions == region)[0] for region in self.layout.present}
