"""The records of what `solve` finds."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import numpy as np

from ..._problems.geometry import Layout
from ..._spaces.amplitudes import Amplitudes, Modes
from ..._spaces.mesh import Cells, Mesh
from ..._spaces.space import TERMS, CornerFunctions, Space
from ..._spaces.tree import Tree
from ..codec import LAYOUT, REAL, Array, Many, Maybe, Record, Sizes, require
from ..polynomials import Polynomials, Shapes, Window

MAX_DEPTH = 1024  # of the tree of boxes
MAX_DEGREE = 32  # in space, and in time


def reals(*shape: Any) -> Array:
    return Array(*shape, numpy=True)


def indices(*shape: Any) -> Array:
    return Array(*shape, pool="integers", numpy=True)


def checked_cells(
    layout: Layout, axes: Any, cuts: Any, children: Any, leaves: Any, regions: Any
) -> Cells:
    """The cells that a file describes, if its nodes are a tree of boxes that they lie in."""
    require(axes.min() >= -1 and axes.max() < layout.domain.dimension, "a node cuts along no axis")
    inner = np.flatnonzero(axes >= 0)
    once = np.array_equal(np.sort(children[inner]), np.arange(1, len(axes), 2))
    require(once and len(axes) % 2 and (children[inner] > inner).all(), "the nodes are no tree")
    require(np.isin(leaves, np.flatnonzero(axes < 0)).all(), "a cell lies at no leaf")
    require(np.isin(regions, range(1 + len(layout.regions))).all(), "a cell has no region")
    level = np.zeros(1, np.intp)
    for _ in range(MAX_DEPTH + 1):
        if not len(level := level[axes[level] >= 0]):
            break
        level = np.r_[children[level], children[level] + 1]
    require(not len(level), f"the tree is deeper than {MAX_DEPTH}")
    tree = Tree.from_cuts(*layout.domain.bounds, axes, cuts, np.where(axes < 0, 0, children))
    require((tree.lo < tree.hi).all(), "a cut misses its box")

    keys = leaves * (len(layout.regions) + 1) + regions
    _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    for i, count in zip(firsts[counts > 1], counts[counts > 1], strict=True):
        islands = layout.islands(tree.lo[leaves[i]], tree.hi[leaves[i]], regions[i])
        together = (keys[i : i + count] == keys[i]).all()
        require(count == islands and together, "cells that share a box are not its islands")
    return Cells(layout, tree, leaves, regions)


def _space(
    layout: Layout,
    shells: Any,
    centres: Any,
    frames: Any,
    bends: Any,
    degrees: Any,
    corners: CornerFunctions | None,
    **parts: Any,
) -> Space:
    if shells is not None:
        require(shells.shape[1] == layout.shells.shape[1] > 4, "shells do not fit the domain")
        require(np.isin(shells[:, -1], layout.materials).all(), "a shell has no region")
        layout = layout.remembered(shells.tobytes(), layout.with_shells, shells)
    cells = checked_cells(layout, **parts)
    require(0 <= degrees.min() <= degrees.max() <= MAX_DEGREE, "a degree is out of range")
    if corners is not None:
        require(centres.shape[1] > 1, "corner functions need a plane")
        require(np.isin(corners.cells, range(len(cells))).all(), "corner functions have no cell")
    bends = np.zeros(len(cells)) if bends is None else bends
    whole = np.zeros(len(cells), bool)  # which only a solver asks about
    mesh = Mesh(
        cells.layout, cells.tree, cells.leaves, cells.regions, centres, frames, bends, whole
    )
    return Space(mesh, degrees, corners)


def _check_shapes(shapes: Shapes, sizes: Sizes) -> None:
    mesh = shapes.space.mesh
    fits = (sizes["N"], sizes["C"], sizes["S"]) == (
        shapes.space.size,
        len(mesh),
        len(mesh.layout.domain.sides),
    )
    require(fits, "the shapes do not fit their space")


def _check_amplitudes(amplitudes: Amplitudes, sizes: Sizes) -> None:
    edges, (count, order, r) = amplitudes.edges, amplitudes.powers.shape
    require(len(edges) == count + 1 and (np.diff(edges) > 0).all(), "the edges must ascend")
    require(order <= MAX_DEGREE, "a degree is out of range")
    if (modes := amplitudes.modes) is not None:
        require(
            len(modes.gains) == r and modes.rates.min() >= 0, "the modes do not fit the signals"
        )


def _check_window(window: Window, sizes: Sizes) -> None:
    count = 1 if window.amplitudes is None else len(window.amplitudes)
    require(count == len(window.shapes.u), "the amplitudes do not fit the shapes")


def _check_field(field: Polynomials, sizes: Sizes) -> None:
    ends = [window.amplitudes.edges[-1] for window in field.windows if window.amplitudes]
    steady = len(field.windows) == 1 and not ends
    require(
        steady or (len(ends) == len(field.windows) > 0 and (np.diff(ends) > 0).all()),
        "the windows' ends must ascend",
    )


CORNERS = Record(
    "corners",
    CornerFunctions,
    {
        "cells": indices("E"),
        "points": reals("E", "d"),
        "g": reals("E", "d", "d"),
        "terms": reals("E", TERMS, 3),
    },
)
SPACE = Record(
    "space",
    Space,
    {
        "layout": LAYOUT,
        "shells": Maybe(reals(..., ...)),
        "axes": indices("nodes"),
        "cuts": reals("nodes"),
        "children": indices("nodes"),
        "leaves": indices("C"),
        "regions": indices("C"),
        "centres": reals("C", "d"),
        "frames": reals("C", "d", "d"),
        "bends": Maybe(reals("C")),
        "degrees": indices("C"),
        "corners": Maybe(CORNERS),
    },
    get={key: attrgetter(f"mesh.tree.{key}") for key in ("axes", "cuts", "children")}
    | {
        key: attrgetter(f"mesh.{key}")
        for key in ("layout", "leaves", "regions", "centres", "frames", "bends")
    }
    | {"shells": lambda space: space.mesh.layout.shells if len(space.mesh.layout.shells) else None},
    join=_space,
)
SHAPES = Record(
    "shapes",
    Shapes,
    {
        "space": SPACE,
        "u": reals("k", "N"),
        "tensors": reals("C", "d", "d"),
        "corrections": Maybe(reals("k", "d", "N")),
        "inflows": reals("k", "S"),
    },
    _check_shapes,
)
MODES = Record(
    "modes", Modes, {"rates": reals("m"), "gains": reals(..., "m"), "initial": reals("m")}
)
AMPLITUDES = Record(
    "amplitudes",
    Amplitudes,
    {"edges": reals(...), "powers": reals(..., ..., ...), "modes": Maybe(MODES)},
    _check_amplitudes,
)
SPAN = Record("span", Window, {"shapes": SHAPES, "amplitudes": Maybe(AMPLITUDES)}, _check_window)
POLYNOMIALS = Record(
    "polynomials", Polynomials, {"windows": Many(SPAN), "offset": REAL}, _check_field
)
