"""`plot`: a picture of a domain or a problem."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._problems.data import on_cpu
from .._problems.geometry import Domain, Layout
from .._problems.problems import Problem
from .plots import draw_layout

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@on_cpu()
def plot(
    subject: Domain | Problem,
    *,
    ax: Axes | None = None,
    x: float | None = None,
    y: float | None = None,
    z: float | None = None,
) -> Axes:
    """Draw a domain with its named sides, or a problem with its conditions and materials too.

    In 3-D, one of `x`, `y` and `z` chooses the slice; by default it is across the middle of z.
    Returns the axes, which are `ax` or those of a new figure.
    """
    if isinstance(subject, Domain):
        return draw_layout(Layout(subject), {side: side for side in subject.sides}, (x, y, z), ax)
    if not isinstance(subject, Problem):
        raise TypeError(
            f"subject must be a domain or a problem, got {type(subject).__name__}; a solution "
            "and a training history have a plot method of their own"
        )
    labels = {side: f"{side}: {type(c).__name__}" for side, c in subject.boundary.items()}
    return draw_layout(subject.layout, labels, (x, y, z), ax)
