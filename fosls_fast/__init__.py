"""Fast losses and a solver for diffusion and heat conduction."""

from ._inverse.fit import Fit, fit
from ._kernels import MLP, Jet, Sine, backend_info, fuse, jet
from ._physics.given import Ansatz
from ._problems.conditions import Dirichlet, Neumann, Periodic, Radiation, Robin
from ._problems.conductivity import FieldAligned
from ._problems.data import Nonlinear
from ._problems.geometry import Ball, Box, Disk, Interval, Polygon
from ._problems.measured import Gridded, Scattered
from ._problems.points import Grid
from ._problems.problems import Diffusion, Heat, Material
from ._results.load import load
from ._results.plot import plot
from ._results.solution import NotConverged, Solution
from ._results.surrogate import Surrogate
from ._solver import solve
from ._surrogate.surrogate import surrogate
from ._training.losses.custom import Residual, ResidualLoss
from ._training.losses.eigenframe import EigenframeLoss
from ._training.losses.fosls import FoslsLoss
from ._training.losses.heat import HeatLoss
from ._training.pretrain import pretrain
from ._training.sampling import sample, sample_boundary
from ._training.train import History, train

__all__ = [
    "MLP",
    "Ansatz",
    "Ball",
    "Box",
    "Diffusion",
    "Dirichlet",
    "Disk",
    "EigenframeLoss",
    "FieldAligned",
    "Fit",
    "FoslsLoss",
    "Grid",
    "Gridded",
    "Heat",
    "HeatLoss",
    "History",
    "Interval",
    "Jet",
    "Material",
    "Neumann",
    "Nonlinear",
    "NotConverged",
    "Periodic",
    "Polygon",
    "Radiation",
    "Residual",
    "ResidualLoss",
    "Robin",
    "Scattered",
    "Sine",
    "Solution",
    "Surrogate",
    "backend_info",
    "fit",
    "fuse",
    "jet",
    "load",
    "plot",
    "pretrain",
    "sample",
    "sample_boundary",
    "solve",
    "surrogate",
    "train",
]
