"""Pictures of a domain, with its named sides and its materials."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._problems.geometry import Layout
from ..mesh import Cut, Mesh, mesh_of
from .canvas import add_lines, axes_for, caption, cut_of, frame, shown_axes

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

MAX_ENTRIES = 12  # of the sides in a legend, and of the materials


def draw_layout(
    layout: Layout, labels: Mapping[str, str], planes: Sequence[Any], ax: Axes | None
) -> Axes:
    """The regions, and the sides under their `labels`. Of a body in space, one slice."""
    from matplotlib.collections import PolyCollection
    from matplotlib.patches import Patch

    cut, rod = cut_of(layout, planes), layout.domain.dimension == 1
    mesh = mesh_of(layout, 1 if rod else 64, cut=cut)
    shown, ax = shown_axes(mesh, cut), axes_for(ax)
    if rod:  # as a bar of unit height
        (a, b), bottom = mesh.points[mesh.cells, 0].T, np.zeros(len(mesh.cells))
        cells = np.array([(a, bottom), (b, bottom), (b, bottom + 1), (a, bottom + 1)])
        cells = cells.transpose(2, 0, 1)
    else:
        cells = mesh.points[:, shown][mesh.cells]
    fills = {region: _fill(region) for region in np.unique(mesh.regions).tolist()}
    for region, colour in fills.items():
        own = PolyCollection(cells[mesh.regions == region], color=colour, rasterized=True)
        own.set(linewidth=0, antialiased=False)
        ax.add_collection(own, autolim=False)
    if not rod:
        add_lines(ax, mesh.points[:, shown][mesh.rim()], color="0.4", linewidth=0.6)

    sides, lines = [], _sides(layout, mesh, cut, shown)
    for i, side in enumerate(side for side in layout.domain.sides if side in lines):
        sides.append((add_lines(ax, lines[side], color=_stroke(i), linewidth=2.5), labels[side]))
    materials = [(Patch(color=c), f"material {r - 1}") for r, c in fills.items() if r]
    frame(ax, cells.reshape(-1, 2), [0, 1] if rod else shown, margin=0.03)
    if rod:
        ax.set(yticks=[], ylabel="", aspect="auto", box_aspect=0.15)
    ax.set_title(caption(cut) or ax.get_title())
    _legend(ax, [*_shortened(sides, "sides"), *_shortened(materials, "materials")])
    return ax


def _sides(layout: Layout, mesh: Mesh, cut: Cut | None, shown: list[int]) -> dict[str, list[Any]]:
    """The polylines of each side that shows."""
    lines: dict[str | None, list[Any]] = defaultdict(list)
    names = layout.domain.sides
    for line, side, _, _ in layout.outline():
        lines[side].append(line)
    if len(shown) == 1:
        for x, k in zip(mesh.points[:, 0], layout.locate_boundary(mesh.points)[0], strict=True):
            lines[names[k] if k >= 0 else None].append([(x, 0), (x, 1)])
    elif cut is not None:
        # An edge's middle names a flat side. That of a chord is off its sphere, so try its end.
        ends = mesh.points[mesh.rim()]
        middle, start, stop = (
            layout.locate_boundary(x)[0] for x in (ends.mean(1), ends[:, 0], ends[:, 1])
        )
        found = np.where((middle < 0) & (start == stop), start, middle)
        for k in np.unique(found[found >= 0]):
            lines[names[k]] = list(ends[found == k][..., shown])
    return {side: each for side, each in lines.items() if side is not None}


def _stroke(i: int) -> Any:
    from matplotlib import colormaps

    return colormaps["tab20"]((2 * i + i // 10) % 20)


def _fill(region: int) -> Any:
    from matplotlib import colormaps

    return (
        colormaps["Set3"]((0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11)[(region - 1) % 11])
        if region
        else "0.93"
    )


def _shortened(entries: Sequence[tuple[Artist, str]], noun: str) -> list[tuple[Artist, str]]:
    from matplotlib.patches import Patch

    if len(entries) <= MAX_ENTRIES:
        return list(entries)
    kept = MAX_ENTRIES - 2
    return [*entries[:kept], (Patch(color="none"), f"and {len(entries) - kept} more {noun}")]


def _legend(ax: Axes, entries: Sequence[tuple[Artist, str]]) -> None:
    """Users' names are set afterwards: matplotlib would drop `_wall` and typeset `$1 or $2`."""
    handles, names = [handle for handle, _ in entries], [name for _, name in entries]
    place: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1.02, 0.5)}
    legend = ax.legend(handles, ["?"] * len(names), frameon=False, fontsize="small", **place)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False, usetex=False)
