"""The primitive shapes that domains are trees of."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .records import Array, Mask

MAX_FACES = 20_000  # edges, faces and spheres in a domain and its materials together


@dataclass(frozen=True, eq=False)
class Shape:
    """A closed shape within the box lo, hi."""

    lo: Array
    hi: Array
    names: tuple[str, ...]  # of each face
    named: bool  # whether the user chose those names

    def covers(self, x: Array) -> Mask:
        """Which of the points x [N, d], all within the bounding box, are in the shape."""
        return np.ones(len(x), dtype=bool)


class Block(Shape):
    """All of the box, with its faces in the order xmin, xmax, ymin, …"""


@dataclass(frozen=True, eq=False)
class Round(Shape):
    """A disc or a ball."""

    center: Array
    radius: float

    def covers(self, x: Array) -> Mask:
        offset = x - self.center
        return np.asarray(np.einsum("nd,nd->n", offset, offset) <= self.radius**2)


@dataclass(frozen=True, eq=False)
class Ring(Shape):
    """A simple polygon. Face i runs anticlockwise from vertex i."""

    vertices: Array
    polygon: Any  # shapely's

    def covers(self, x: Array) -> Mask:
        import shapely

        shapely.prepare(self.polygon)  # builds its index once; a copy or pickle arrives without
        return np.asarray(shapely.intersects_xy(self.polygon, x[:, 0], x[:, 1]))


class Node(NamedTuple):
    """A shape in a tree. It is cut out of its parent, less what its own children cut out of it."""

    shape: Shape
    parent: int  # an earlier position in the tree; -1 for the root


def graft(tree: list[Node], branch: tuple[Node, ...], parent: int) -> None:
    """Append a branch to a tree, under the given parent."""
    start = len(tree)
    tree.extend(Node(shape, parent if up < 0 else start + up) for shape, up in branch)
