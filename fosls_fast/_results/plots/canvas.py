"""What all pictures share: their axes, their plane and their legends."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._problems.data import number
from ..._problems.geometry import Layout
from ..._problems.geometry.records import Array
from ..mesh import Cut, Mesh

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

NAMES = "xyz"
THIN = 12  # a domain this much longer than it is wide is not drawn to scale


def axes_for(ax: Axes | None) -> Axes:
    """The user's axes, or those of a new figure; never whichever pyplot takes to be current."""
    from matplotlib.axes import Axes

    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(layout="compressed")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, got {reprlib.repr(ax)}")
    return ax


def cut_of(layout: Layout, planes: Sequence[Any]) -> Cut | None:
    """The plane that the arguments x, y, z choose; in space, by default, across the middle."""
    given = [(axis, number(c, NAMES[axis])) for axis, c in enumerate(planes) if c is not None]
    lo, hi = layout.domain.bounds
    if len(lo) < 3:
        if given:
            raise TypeError(f"{NAMES[given[0][0]]} chooses a slice, but the domain is not 3-D")
        return None
    if len(given) > 1:
        raise TypeError(f"give one of x, y and z to choose a slice, got {len(given)}")
    if not given:
        middle, x = (lo[2] + hi[2]) / 2, layout.sample(256)
        heights, x[:, 2] = x[:, 2].copy(), middle
        filled = layout.domain.contains(x).any()
        return 2, float(middle if filled else heights[abs(heights - middle).argmin()])
    axis, c = given[0]
    slack = 1e-6 * (hi[axis] - lo[axis])
    if not lo[axis] - slack <= c <= hi[axis] + slack:
        raise ValueError(f"{NAMES[axis]} must be from {lo[axis]:g} to {hi[axis]:g}, got {c}")
    return axis, float(np.clip(c, lo[axis], hi[axis]))


def shown_axes(mesh: Mesh, cut: Cut | None) -> list[int]:
    """The two axes of space that a picture of a mesh spans."""
    if cut is not None and not len(mesh.cells):
        raise ValueError(f"{NAMES[cut[0]]} = {cut[1]:g} misses the domain; choose another slice")
    return [axis for axis in range(mesh.points.shape[1]) if cut is None or axis != cut[0]]


def frame(ax: Axes, points: Array, shown: list[int], margin: float = 0.0) -> None:
    """Fit the axes to points [P, 2] of a plane."""
    lo, extent = points.min(0), np.ptp(points, axis=0)
    (left, bottom), (right, top) = lo - margin * extent, lo + (1 + margin) * extent
    ax.set(xlim=(left, right), ylim=(bottom, top), xlabel=NAMES[shown[0]], ylabel=NAMES[shown[1]])
    ax.set_aspect("equal" if extent.max() <= THIN * extent.min() else "auto")


def add_lines(ax: Axes, lines: Any, **style: Any) -> Artist:
    """Draw polylines [n, 2] as one line with gaps, which is far quicker than one for each."""
    gap = np.full((1, 2), np.nan)
    x, y = np.concatenate([part for line in lines for part in (line, gap)]).T
    return ax.plot(x, y, scalex=False, scaley=False, solid_capstyle="round", **style)[0]


def caption(cut: Cut | None, t: float | None = None) -> str:
    """Where and when a picture is taken."""
    parts = [] if cut is None else [f"{NAMES[cut[0]]} = {cut[1]:.6g}"]
    return ", ".join(parts + ([] if t is None else [f"t = {t:.6g}"]))
