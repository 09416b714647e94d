"""Neural least-squares solvers for diffusion and heat conduction."""

from ._front.fit import Fit, fit
from ._front.load import load
from ._front.losses.custom import Residual, ResidualLoss
from ._front.losses.eigenframe import EigenframeLoss
from ._front.losses.fosls import FoslsLoss
from ._front.losses.heat import HeatLoss
from ._front.plot import plot
from ._front.pretrain import pretrain
from ._front.sampling import sample, sample_boundary
from ._front.solve import solve
from ._front.surrogate import surrogate
from ._front.train import History, train
from ._kernels import MLP, Jet, Sine, backend_info, jet
from ._physics.given import Ansatz
from ._problems.conditions import Dirichlet, Neumann, Periodic, Radiation, Robin
from ._problems.conductivity import FieldAligned
from ._problems.data import Nonlinear
from ._problems.geometry import Ball, Box, Disk, Interval, Polygon
from ._problems.measured import Gridded, Scattered
from ._problems.points import Grid
from ._problems.problems import Diffusion, Heat, Material
from ._results.solution import NotConverged, Solution
from ._results.surrogate import Surrogate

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
