"""Pictures of u, the flux and the residual."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._problems.geometry.records import Array
from ..field import Residuals
from ..mesh import Cut, Mesh
from ..sampling import Probes, Sampler
from .canvas import add_lines, axes_for, caption, cut_of, frame, shown_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable

RESOLUTION = 160
COLOURS = {"u": "inferno", "flux": "viridis", "residual": "cividis"}
ARROWS = 18  # along the longer side


def draw_field(
    sampler: Sampler,
    what: str,
    residuals: Sequence[Residuals],
    times: Sequence[float] | None,
    planes: Sequence[Any],
    resolution: Any,
    ax: Axes | None,
    style: dict[str, Any],
) -> Axes:
    """Curves or a space-time map in one dimension, and otherwise a map of the plane or a slice."""
    cut, rod = cut_of(sampler.layout, planes), sampler.layout.domain.dimension == 1
    picture = _Picture(sampler, what, residuals, style)
    moments: Sequence[float | None] = times or [sampler.duration]
    if not rod:
        if len(moments) > 1:
            raise ValueError(f"t must be one time for a map, got {len(moments)}; plot each in turn")
        return picture.plane(
            sampler.mesh(resolution, RESOLUTION, moments, cut), cut, moments[0], ax
        )
    if times is None and sampler.duration is not None:
        return picture.space_time(sampler.duration, resolution, ax)
    return picture.curves(sampler.mesh(resolution, 4 * RESOLUTION, moments), moments, ax)


@dataclass(frozen=True, eq=False)
class _Picture:
    sampler: Sampler
    what: str
    residuals: Sequence[Residuals]
    style: dict[str, Any]

    def curves(self, mesh: Mesh, times: Sequence[float | None], ax: Axes | None) -> Axes:
        x, order, gaps = _along(mesh)
        profiles, ax = self._profiles(mesh, times)[:, order], axes_for(ax)
        for t, values in zip(times, profiles, strict=True):
            broken = (np.insert(array, gaps, np.nan) for array in (x, values))
            style: dict[str, Any] = {"label": caption(None, t) or None} | self.style
            ax.plot(*broken, **style)
        ax.set(xlabel="x", ylabel=self.what)
        if self.what == "residual" and profiles.max() > 0:
            ax.set_yscale("log")
        else:
            ax.update_datalim([(x[0], y) for y in self._widened(profiles.min(), profiles.max())])
        if times[0] is not None and len(times) <= 12:
            ax.legend()
        return ax

    def space_time(self, end: float, resolution: Any, ax: Axes | None) -> Axes:
        settled = self.sampler.settling()
        times = np.geomspace(1e-3 * (settled or end), end, RESOLUTION)
        if not settled:
            times = np.union1d(times[:-20:2], np.linspace(0, end, RESOLUTION)[1:])
        mesh = self.sampler.mesh(resolution, 2 * RESOLUTION, times.tolist())
        x, order, gaps = _along(mesh)
        values = self._profiles(mesh, times.tolist())[:, order]
        weights = np.gradient(np.log(times) if settled else times)[:, None] * np.gradient(x)
        style, extend = self._colouring(values, weights)
        ax = axes_for(ax)
        ax.set(xlabel="x", ylabel="t", yscale="log" if settled else "linear")
        for part, rows in zip(np.split(x, gaps), np.split(values, gaps, 1), strict=True):
            image = ax.pcolormesh(part, times, rows, **style)
        ax.set_ylim(times[0] if settled else 0, end)
        self._colourbar(ax, image, self.what, extend)
        return ax

    def plane(self, mesh: Mesh, cut: Cut | None, t: float | None, ax: Axes | None) -> Axes:
        shown = shown_axes(mesh, cut)
        points = mesh.points[:, shown]
        if self.what == "flux":
            values = np.linalg.norm(Probes(self.sampler, mesh).values([t])[0, :, 1:], axis=1)
        else:
            values = self._profiles(mesh, [t])[0]
        areas = np.linalg.det(points[mesh.cells[:, 1:]] - points[mesh.cells[:, :1]])
        style, extend = self._colouring(values, np.bincount(mesh.cells.ravel(), areas.repeat(3)))
        ax = axes_for(ax)
        image = ax.tripcolor(points[:, 0], points[:, 1], values, triangles=mesh.cells, **style)
        add_lines(ax, points[mesh.rim()], color="black", linewidth=0.7)
        frame(ax, points, shown)
        ax.set_title(caption(cut, t) or ax.get_title())
        if self.what == "flux":
            self._arrows(ax, mesh, shown, t)
        self._colourbar(ax, image, "|flux|" if self.what == "flux" else self.what, extend)
        return ax

    def _profiles(self, mesh: Mesh, times: Sequence[float | None]) -> Array:
        """The quantity [len(times), P]; of the flux, its first component."""
        probes = Probes(self.sampler, mesh)
        if self.what == "residual":
            return probes.residuals(self.residuals, times)
        return probes.values(times)[..., int(self.what == "flux")]

    def _colouring(self, values: Array, weights: Any) -> tuple[dict[str, Any], Any]:
        """The style of a map, and which ends of its colour bar leave values out."""
        from matplotlib.colors import LogNorm, Normalize

        style: dict[str, Any] = {"shading": "gouraud", "rasterized": True}
        style |= {"cmap": COLOURS[self.what]} | self.style
        if style.get("norm") is not None:  # the user's own, which vmin and vmax may limit
            return style, "neither"
        vmin, vmax = style.pop("vmin", None), style.pop("vmax", None)
        least, most = values.min(), values.max()
        lo, hi = least, most
        if self.what == "flux":  # a singular corner or start must not take all the colours
            ends = np.quantile(values, [0.005, 0.995], weights=weights, method="inverted_cdf")
            spread = ends[1] - ends[0]
            lo = ends[0] if least < min(ends[0] - 0.3 * spread, 0) else least
            hi = ends[1] if most - ends[1] > 0.3 * spread else most
        log = self.what == "residual" and most > 0 and (vmin is None or vmin > 0)
        lo, hi = (np.clip(least, 1e-6 * most, 0.1 * most), hi) if log else self._widened(lo, hi)
        lo, hi = lo if vmin is None else vmin, hi if vmax is None else vmax
        style["norm"] = LogNorm(lo, hi, clip=True) if log else Normalize(lo, hi)
        return style, ("neither", "min", "max", "both")[(least < lo) + 2 * (most > hi)]

    def _widened(self, lo: float, hi: float) -> tuple[float, float]:
        """The range to show, in which the noise on a uniform value does not pass for a pattern."""
        if hi - lo > (1e-3 if self.what == "flux" else 1e-11) * abs(hi):
            return lo, hi
        margin = 0.05 * abs(hi) or 1.0
        return lo - margin, hi + margin

    def _arrows(self, ax: Axes, mesh: Mesh, shown: list[int], t: float | None) -> None:
        """The direction of the flux; somewhat shorter where it is weak or leaves a slice."""
        lo, extent = mesh.points.min(0), np.ptp(mesh.points, axis=0)
        scale = extent[shown] if ax.get_aspect() == "auto" else np.full(2, extent.max())
        counts = np.ceil(ARROWS * extent[shown] / scale).astype(int)
        unit = np.stack(np.meshgrid(*[(np.arange(n) + 0.5) / n for n in counts]), -1).reshape(-1, 2)
        x = np.tile(lo, (len(unit), 1))
        x[:, shown] += unit * extent[shown]
        x = x[self.sampler.layout.domain.contains(x)]
        flux = self.sampler.at(x, t)[:, 1:]
        size = np.linalg.norm(flux, axis=1, keepdims=True)
        if size.any():
            arrows = flux[:, shown] / (size**0.75 * size.max() ** 0.25 + np.finfo(float).tiny)
            length = 0.8 * scale[0] / ARROWS / extent[shown[0]]  # in widths of the axes
            style = {"units": "width", "scale": 1 / length, "width": length / 10, "pivot": "middle"}
            ax.quiver(*x[:, shown].T, *arrows.T, color="white", ec="0.2", lw=0.3, **style)

    def _colourbar(self, ax: Axes, image: ScalarMappable, label: str, extend: Any) -> None:
        ax.figure.colorbar(image, ax=ax, label=label, extend=extend)


def _along(mesh: Mesh) -> tuple[Array, Any, Any]:
    """The x of a rod's points from left to right, their indices, and where holes part them."""
    cells = mesh.cells[mesh.centres[:, 0].argsort()]
    order = cells.ravel()
    order = order[np.diff(order, prepend=-1) != 0]
    x, ends = mesh.points[order, 0], np.isin(order, cells[:, 0], invert=True)
    return x, order, 1 + np.flatnonzero(ends[:-1] & (np.diff(x) > 0))
