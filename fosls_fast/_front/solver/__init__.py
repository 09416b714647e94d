"""The adaptive solver: sine patches on a tree of boxes, fitted by least squares."""

from .services import assess, flux_scale

__all__ = ["assess", "flux_scale"]
