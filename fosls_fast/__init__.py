"""Neural least-squares solvers for diffusion and heat conduction."""

from ._kernels import MLP, Jet, Sine, backend_info, jet
from ._problems.conditions import Dirichlet, Neumann, Periodic, Radiation, Robin
from ._problems.conductivity import FieldAligned
from ._problems.data import Nonlinear
from ._problems.geometry import Box, Interval
from ._problems.problems import Diffusion, Heat, Material
from ._results.solution import NotConverged, Solution

__all__ = [
    "MLP",
    "Box",
    "Diffusion",
    "Dirichlet",
    "FieldAligned",
    "Heat",
    "Interval",
    "Jet",
    "Material",
    "Neumann",
    "Nonlinear",
    "NotConverged",
    "Periodic",
    "Radiation",
    "Robin",
    "Sine",
    "Solution",
    "backend_info",
    "jet",
]
