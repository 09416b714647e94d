"""Loss curves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .canvas import axes_for

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw_losses(losses: Sequence[float], ax: Axes | None, style: dict[str, Any]) -> Axes:
    """The loss at each iteration, on a logarithmic scale."""
    from matplotlib.ticker import MaxNLocator

    ax = axes_for(ax)
    style = {"marker": "." if len(losses) < 30 else "", **style}
    ax.plot(losses, **style)
    ax.set(xlabel="iteration", ylabel="loss", yscale="log" if max(losses) > 0 else "linear")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if "label" in style:
        ax.legend()
    return ax
