"""Sparse block factorisations, and the threads that they run on."""

from .cholesky import Cholesky, triangle
from .pattern import Pattern, extension
from .threads import one_thread

__all__ = ["Cholesky", "Pattern", "extension", "one_thread", "triangle"]
