"""The plain records that a `Layout` hands to the solver."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

OUTSIDE = -1  # the region index of everything that is not in the domain


@dataclass(frozen=True, eq=False)
class Facet:
    """A quadrature rule on a piece of surface."""

    x: Array  # [N, d]
    w: Array  # [N]
    normal: Array  # [N, d], out of the region that was asked about
    side: str | None  # None inside the domain
    neighbour: int  # the region across, OUTSIDE at the domain's boundary


class Sector(NamedTuple):
    """The wedge of one region at a vertex, anticlockwise from angle `start` to `stop`."""

    start: float
    stop: float
    region: int
    start_side: str | None  # the side's name where that ray is domain boundary
    stop_side: str | None


class Vertex(NamedTuple):
    """A point of the plane where pieces of boundary or interface meet."""

    point: Array
    sectors: list[Sector]


class Wall(NamedTuple):
    """A smooth piece of the domain's boundary, ready for sampling."""

    side: str
    measure: float
    place: Callable[[Array], tuple[Array, Array]]  # uniform numbers -> points, outward normals
