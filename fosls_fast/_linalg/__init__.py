"""Sparse block factorisations, and the threads that they run on."""

from .cholesky import Cholesky, root, triangle
from .iterative import Multigrid, TwoLevel
from .pattern import Matrix, Pattern, extension
from .threads import one_thread

__all__ = [
    "Cholesky",
    "Matrix",
    "Multigrid",
    "Pattern",
    "TwoLevel",
    "extension",
    "one_thread",
    "root",
    "triangle",
]
