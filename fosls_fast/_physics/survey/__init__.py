"""Finds the features of a problem's data before anything is solved.

A solver or a loss cannot see what falls between its points. The survey works on the data alone, so
it can afford many more. `charts` map the regions and walls where each datum lives, `separation`
parts its changes in time from its pattern in space, and `subdivision` cuts each of those until it
is smooth, at the `breaks` if there are any. `tracks` follows the features that move.
"""

from .breaks import breaks
from .separation import FEW_SHAPES, mix
from .survey import Survey, data_of
from .tracks import Tracks

__all__ = ["FEW_SHAPES", "Survey", "Tracks", "breaks", "data_of", "mix"]
