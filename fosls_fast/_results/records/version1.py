"""The records of what `solve` found in format version 1."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..._spaces.slabs import Slabs
from ..codec import LAYOUT, REAL, Array, Either, Many, Record, Sizes, require, whole
from ..version1.fields import History, Mosaic, Patchwork, Window
from ..version1.modes import Poles, Powers, Ridges
from ..version1.patches import Patch
from .polynomials import checked_cells, indices

MAX_ORDER = 64  # of the polynomials in time


def _check_powers(modes: Powers, sizes: Sizes) -> None:
    which = modes.terms.numpy()[:, 0]
    require(sizes["d"] > 1, "powers need a plane")
    require(0 <= which.min() <= which.max() < sizes["V"], "a term has no centre")
    require(sizes["V"] <= 64 * sizes["m"], "nearly all centres have no term")


def _check_ridges(modes: Ridges, sizes: Sizes) -> None:
    fits = sizes["d"] == 3 and len(modes.along) == len(modes.powers.centres)
    require(fits, "ridges belong in space, with a direction for each centre")


def _check_poles(modes: Poles, sizes: Sizes) -> None:
    require(sizes["d"] == 3, "poles belong in space")


def _check_patch(patch: Patch, sizes: Sizes) -> None:
    require(patch.outputs == 1 + sizes["d"], "a patch must give u and each component of σ")


def _check_mosaic(mosaic: Mosaic, sizes: Sizes) -> None:
    arrays = mosaic.axes, mosaic.cuts, mosaic.children, mosaic.leaves, mosaic.regions
    tree = checked_cells(mosaic.layout, *arrays).tree
    boxes = np.stack([tree.lo, tree.hi], 1)
    slack = 1e-9 * np.ptp(boxes[0], axis=0) + 1e-14 * abs(boxes[0]).max(0)
    require(
        (abs(boxes[mosaic.leaves] - mosaic.boxes) <= slack).all(), "a cell is not in its leaf's box"
    )


def check_weights(mosaic: Mosaic, weights: Sequence[Tensor]) -> None:
    """Refuse weights that are not, for each patch, a row for each of its basis functions."""
    wanted = [patch.size for patch in mosaic.patches]
    require([len(w) for w in weights] == wanted, "the weights do not fit the patches")


def _check_slabs(slabs: Slabs, sizes: Sizes) -> None:
    require(sizes["K"] > 1 and (slabs.widths > 0).all(), "the slabs' edges must ascend")


def _check_window(window: Window, sizes: Sizes) -> None:
    check_weights(window.mosaic, window.shapes)
    fits = window.amplitudes.shape[:2] == (len(window.slabs.widths), window.slabs.order)
    require(fits, "the amplitudes do not fit the slabs")


def _check_history(history: History, sizes: Sizes) -> None:
    require((history.ends.diff() > 0).all(), "the windows' ends must ascend")


POWERS = Record(
    "powers",
    Powers,
    {
        "centres": Array("V", "d"),
        "g": Array("V", 2, "d"),
        "conductivity": Array("V", "d", "d"),
        "terms": Array("m", 5),
    },
    _check_powers,
)
RIDGES = Record(
    "ridges",
    Ridges,
    {"powers": POWERS, "along": Array(..., 3), "order": whole(1, MAX_ORDER)},
    _check_ridges,
)
POLES = Record("poles", Poles, {"centres": Array("m", 3), "resistivity": Array(3, 3)}, _check_poles)
PATCH = Record(
    "patch",
    Patch,
    {
        "centre": Array("d"),
        "frequencies": Array("M", "d"),
        "phases": Array("M"),
        "outputs": whole(2, 4),
        "modes": Many(Either(POWERS, RIDGES, POLES)),
    },
    _check_patch,
)
MOSAIC = Record(
    "mosaic",
    Mosaic,
    {
        "layout": LAYOUT,
        "axes": indices("nodes"),
        "cuts": Array("nodes", numpy=True),
        "children": indices("nodes"),
        "leaves": indices("cells"),
        "regions": indices("cells"),
        "boxes": Array("cells", 2, "d", numpy=True),
        "patches": Many(PATCH, "cells"),
    },
    _check_mosaic,
)
PATCHWORK = Record(
    "patchwork",
    Patchwork,
    {"mosaic": MOSAIC, "weights": Many(Array(..., 1)), "offset": REAL},
    lambda field, sizes: check_weights(field.mosaic, field.weights),
)
SLABS = Record("slabs", Slabs, {"edges": Array("K"), "order": whole(1, MAX_ORDER)}, _check_slabs)
WINDOW = Record(
    "window",
    Window,
    {
        "mosaic": MOSAIC,
        "shapes": Many(Array(..., "k")),
        "slabs": SLABS,
        "amplitudes": Array(..., ..., "k"),
    },
    _check_window,
)
HISTORY = Record(
    "history",
    History,
    {"windows": Many(WINDOW, "W"), "ends": Array("W"), "offset": REAL},
    _check_history,
)
