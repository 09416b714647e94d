"""Where data given as functions jump or kink, found by zooming in on their fourth differences."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

Profile = Callable[[np.ndarray], np.ndarray]  # s [n] in (0, 1) to values [n, q], NaN if undefined


def breaks(profile: Profile, most: int = 24) -> list[float]:
    """The s in (0, 1) at which any column of `profile` has a jump or a kink, strongest first."""
    s = (np.arange(257) + 0.5) / 257
    values = profile(s)
    scale = np.fmax(np.fmax.reduce(abs(values), 0), 1e-300)

    def roughness(values: np.ndarray) -> np.ndarray:
        return np.nan_to_num(abs(np.diff(values / scale, 4, axis=0))).max(1)

    rough = roughness(values)
    if rough.max() < 1e-10:
        return []
    around = np.sort(np.lib.stride_tricks.sliding_window_view(np.pad(rough, 6, "reflect"), 13), 1)
    peaks = np.flatnonzero((rough >= around[:, -1]) & (rough > 30 * around[:, 3] + 1e-10))
    found: list[float] = []
    for i in peaks[np.argsort(-rough[peaks])][:most]:
        grid, peak = s, rough[i]
        # Each zoom divides a kink's difference by about five, and a smooth bend's by 800.
        while peak > 1e-12 and grid[1] - grid[0] > 1e-15:
            grid = np.linspace(grid[max(i - 1, 0)], grid[min(i + 5, len(grid) - 1)], 33)
            closer = roughness(profile(grid))
            if closer.max() < peak / 60:
                break
            i, peak = closer.argmax(), closer.max()
        else:
            if grid[1] - grid[0] < 1e-5 and all(abs(grid[i + 2] - other) > 1e-6 for other in found):
                found.append(float(grid[i + 2]))
    return found
