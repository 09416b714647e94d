"""Where a feature of the data moves, such as a beam, and how wide it is."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from ..._problems.geometry.records import Array, Mask
from .charts import Chart

LINE = 1024  # samples on a line through a feature
FLANK = 0.5  # of the steepest slope; on a Gaussian the flanks then end at 1.9σ, and are 1.3σ wide
DEPTH = 0.2  # of its width along a wall, to which a moving feature is felt at once


class Tracks(NamedTuple):
    """Boxes lo, hi [K, d] round features at some `times`, and the `widths` of their flanks."""

    lo: Array
    hi: Array
    widths: Array
    times: Array

    @classmethod
    def joined(cls, parts: Iterable[Tracks], d: int) -> Tracks:
        none = cls(*np.empty((3, 0, d)), np.empty(0))  # type: ignore[call-arg]
        return cls._make(map(np.concatenate, zip(none, *parts, strict=True)))

    @classmethod
    def through(
        cls, function: Callable[[Array, Array], Array], chart: Chart, unit: Array, t: Array
    ) -> Tracks:
        """From lines along each axis of a chart, through its points [K, m] at times [K]."""
        (count, m), grid = unit.shape, (np.arange(LINE) + 0.5) / LINE
        lines = np.where(np.eye(m, dtype=bool)[:, None], grid[:, None], unit[:, None, None])
        x, inside = chart.place(lines.reshape(-1, m))
        values = np.full(len(x), np.nan)
        values[inside] = function(x[inside], t.repeat(m * LINE)[inside])
        steps = np.nan_to_num(abs(np.diff(values.reshape(count, m, LINE))))
        steps /= (steepest := steps.max(2, keepdims=True)).clip(1e-300)
        steep = steps >= FLANK * (steepest > 0)
        widths = (steps * steep).sum(2) / (np.diff(steep, prepend=False) & steep).sum(2)
        # No size of cell suits a jump, and any suits a line on which nothing changes.
        smooth = (widths > 1.2) & (steepest > 1e-9 * steepest.max(1, keepdims=True))[..., 0]
        spacing = np.linalg.norm(np.diff(x.reshape(count, m, LINE, -1)[:, :, :2], axis=2), axis=3)
        widths = np.where(smooth, widths * spacing[..., 0], np.inf)
        sizes = np.repeat(widths.min(1, keepdims=True), x.shape[1], 1)
        if chart.axes is not None:
            sizes *= DEPTH
            sizes[:, chart.axes] = widths
        ends = steep.argmax(2) / LINE, 1 - steep[..., ::-1].argmax(2) / LINE
        lo, hi = np.sort([chart.place(end)[0] for end in ends], 0)
        return cls._make(part[smooth.any(1)] for part in (lo, hi, sizes, t))

    def spread(self, t: float, diffusivity: float) -> Tracks:
        """With the widths to which heat has spread by a time."""
        ages = (t - self.times).clip(0)[:, None]
        return self._replace(widths=np.sqrt(self.widths**2 + 4 * diffusivity * ages))

    def cover(self, chart: Chart, lo: Array, hi: Array) -> Mask:
        """The boxes of a chart that are near a feature, and too large to show more than that."""
        lo, hi = np.sort([chart.place(end)[0][:, None] for end in (lo, hi)], 0)
        reach = 3 * self.widths
        near = ((lo <= self.hi + reach) & (hi >= self.lo - reach)).all(2)
        return np.any(near & np.any(hi - lo > reach / 2, 2), 1)
