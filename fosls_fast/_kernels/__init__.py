"""Networks, their jets, and least-squares rows of those jets. Knows nothing of PDEs."""

from .backend import backend_info
from .batch import Batch, Seeds
from .compiler.trace import Trace, is_symbolic
from .derivatives import Network, batch_rows, first_tensor, jet, trace_function, trace_network
from .fusion import fuse
from .jets import Jet, LazyJet
from .network import MLP, Layers, Sine
from .operations import cholesky, gram, jacobian, jet_forward, loss_and_gradient, residuals
from .pointwise import Pointwise, sum_squares

__all__ = [
    "MLP",
    "Batch",
    "Jet",
    "Layers",
    "LazyJet",
    "Network",
    "Pointwise",
    "Seeds",
    "Sine",
    "Trace",
    "backend_info",
    "batch_rows",
    "cholesky",
    "first_tensor",
    "fuse",
    "gram",
    "is_symbolic",
    "jacobian",
    "jet",
    "jet_forward",
    "residuals",
    "loss_and_gradient",
    "sum_squares",
    "trace_function",
    "trace_network",
]
