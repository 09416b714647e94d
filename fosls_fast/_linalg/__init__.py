"""Sparse block factorisations, and the threads that they run on."""

from .cholesky import Cholesky, triangle
from .pattern import Pattern
from .threads import one_thread

__all__ = ["Cholesky", "Pattern", "one_thread", "triangle"]
