"""Which region holds a point, and which shape parts two regions."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from .arrays import points_in_boxes, resolution
from .records import OUTSIDE, Array, Indices
from .shapes import MAX_FACES, Block, Node, graft

Hits = dict[int, Indices]  # for each shape, the points in it
NONE: Indices = np.empty(0, dtype=np.intp)


class Scene:
    """The shapes of a domain (the first tree) and of its regions (the rest), numbered in turn."""

    def __init__(self, trees: Sequence[tuple[Node, ...]]) -> None:
        nodes: list[Node] = []
        for tree in trees:
            graft(nodes, tree, -1)
        self.shapes = [node.shape for node in nodes]
        self.parents = [node.parent for node in nodes]
        if (faces := sum(len(shape.names) for shape in self.shapes)) > MAX_FACES:
            raise ValueError(
                f"the domain and its materials have {faces} edges and faces, over the limit of "
                f"{MAX_FACES}; simplify them"
            )
        self.roots = np.flatnonzero(np.array(self.parents) < 0)  # the outer shape of each region
        self._region_of = {root: region for region, root in enumerate(self.roots.tolist())}
        self.names = _side_names(trees[0])  # for each shape of the domain, for each face

        outer = self.shapes[0]
        size = (outer.hi - outer.lo).max()
        # Whatever lies far outside the domain must not cost precision within it.
        self.lo = np.clip([shape.lo for shape in self.shapes], outer.lo - size, outer.hi + size)
        self.hi = np.clip([shape.hi for shape in self.shapes], outer.lo - size, outer.hi + size)
        self.relevant = np.flatnonzero(((self.lo <= outer.hi) & (self.hi >= outer.lo)).all(1))
        unclipped = [self.shapes[k] for k in self.relevant if not isinstance(self.shapes[k], Block)]
        self.tol = resolution(size, np.abs([(s.lo, s.hi) for s in [outer, *unclipped]]).max())

    def side(self, shape: int, face: int) -> str | None:
        """The name of a face of one of the domain's shapes; None for a region's."""
        return self.names[shape][face] if shape < len(self.names) else None

    def hits(self, x: Array) -> Hits:
        """The points of x [N, d] that each shape covers."""
        return {
            k: near if isinstance(self.shapes[k], Block) else near[self.shapes[k].covers(x[near])]
            for k, near in points_in_boxes(x, self.lo, self.hi)
        }

    def label(self, x: Array) -> Indices:
        """The region at each point, with no allowance for rounding."""
        return self._paint(self._carve(self.hits(x)), len(x))

    def across(self, x: Array, normal: Array) -> tuple[Indices, Indices, Indices]:
        """`compare` the points just behind and just ahead of x."""
        step = self.tol * normal
        return self.compare(self.hits(np.concatenate([x - step, x + step])), len(x))

    def compare(self, hits: Hits, n: int) -> tuple[Indices, Indices, Indices]:
        """The regions at points i and n + i, and the shape whose surface parts them, or -1.

        Where several surfaces coincide exactly one is chosen: the domain's before a region's, the
        later region's before the earlier's, a shape's before its holes'.
        """
        carved = self._carve(hits)
        behind, ahead = self._paint(carved, 2 * n).reshape(2, n)
        tree = np.where(np.minimum(behind, ahead) == OUTSIDE, 0, np.maximum(behind, ahead))
        owner = np.where(behind == ahead, -1, self.roots[tree])
        settled = np.zeros(n, dtype=bool)

        def parted(points: Indices) -> Indices:
            return np.setxor1d(points[points < n], points[points >= n] - n, assume_unique=True)

        for k in sorted(hits):  # hand each pair down its tree until a shape's own surface parts it
            if self.parents[k] >= 0:
                i = parted(carved[k])
                owner[i[(owner[i] == self.parents[k]) & ~settled[i]]] = k
            i = parted(hits[k])
            settled[i[owner[i] == k]] = True
        return behind, ahead, owner

    def _carve(self, hits: Hits) -> Hits:
        """The points in each shape that its holes leave."""
        carved: Hits = {}
        holes: dict[int, list[Indices]] = defaultdict(list)
        for k in sorted(hits, reverse=True):
            carved[k] = hits[k]
            if k in holes:
                carved[k] = hits[k][~np.isin(hits[k], np.concatenate(holes[k]), kind="table")]
            holes[self.parents[k]].append(carved[k])
        return carved

    def _paint(self, carved: Hits, n: int) -> Indices:
        painted, labels = np.zeros(n, dtype=np.intp), np.full(n, OUTSIDE)
        for k in sorted(carved):
            if k and k in self._region_of:
                painted[carved[k]] = self._region_of[k]
        inside = carved.get(0, NONE)
        labels[inside] = painted[inside]
        return labels


def _side_names(tree: tuple[Node, ...]) -> list[tuple[str, ...]]:
    """Unnamed shapes that are cut out become hole1, hole2, …, skipping names the user took."""
    taken = {name for shape, _ in tree if shape.named for name in shape.names}
    fresh = (name for k in itertools.count(1) if (name := f"hole{k}") not in taken)
    return [
        shape.names if shape.named or parent < 0 else (next(fresh),) * len(shape.names)
        for shape, parent in tree
    ]
