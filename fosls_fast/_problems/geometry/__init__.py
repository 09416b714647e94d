"""Domains, their division into regions, sampling and quadrature. NumPy float64 throughout.

A `Domain` is a tree of `shapes`. A `scene` of such trees says which region holds a point. A
`partition` (`line`, `plane` or `space`) finds the surfaces between regions and integrates over
what they enclose, and `Layout` puts one interface on all three.
"""

from .domains import Ball, Box, Disk, Domain, Interval, Polygon
from .layout import Layout, overlap
from .records import OUTSIDE, Facet, Sector, Vertex

__all__ = [
    "OUTSIDE",
    "Ball",
    "Box",
    "Disk",
    "Domain",
    "Facet",
    "Interval",
    "Layout",
    "Polygon",
    "Sector",
    "Vertex",
    "overlap",
]
