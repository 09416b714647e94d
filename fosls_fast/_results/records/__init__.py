"""The records that a file may hold, as docs/format.md lists them.

Files outlive releases, so the names here are fixed and owe nothing to the classes'. Anything
new (a record, or a field, which must be a `Maybe`) raises `files.VERSION`. If a class is
reshaped, its record stays as it is and gains a `get` and a `join`.
"""

from ..codec import TEXT, Array, Either, Many, Maybe, Real, Record
from ..field import Accuracy, Residuals
from .networks import PIECEWISE, TRAINED
from .polynomials import POLYNOMIALS
from .version1 import HISTORY, PATCHWORK

_ESTIMATE = Real(lambda x: not x < 0)

ACCURACY = Record(
    "accuracy",
    Accuracy,
    dict.fromkeys(["error", "flux_error", "imbalance"], _ESTIMATE)
    | {"flux_refusal": Maybe(TEXT), "unbounded": Many(TEXT), "resolved": Maybe(Many(_ESTIMATE))},
)
RESIDUALS = Record(
    "residuals",
    Residuals,
    {"points": Array("N", "d"), "times": Array("m"), "values": Array("N", "m", finite=False)},
)
FIELD = Either(POLYNOMIALS, PATCHWORK, HISTORY, TRAINED, PIECEWISE)

__all__ = ["ACCURACY", "FIELD", "RESIDUALS"]
