"""Networks, their jets, and least-squares rows of those jets. Knows nothing of PDEs."""

from .backend import backend_info
from .batch import Batch, Seeds
from .jets import Jet, jet
from .network import MLP, Layers, Sine
from .operations import features, gram, jacobian, push, residuals, squares
from .threads import one_thread, side_by_side, threads_for

__all__ = [
    "MLP",
    "Batch",
    "Jet",
    "Layers",
    "Seeds",
    "Sine",
    "backend_info",
    "features",
    "gram",
    "jacobian",
    "jet",
    "one_thread",
    "push",
    "residuals",
    "side_by_side",
    "squares",
    "threads_for",
]
