"""Domains, their division into regions, sampling and quadrature. NumPy float64 throughout."""

from .domains import Box, Domain, Interval
from .layout import Layout
from .records import Facet, Sector, Vertex

__all__ = ["Box", "Domain", "Facet", "Interval", "Layout", "Sector", "Vertex"]
