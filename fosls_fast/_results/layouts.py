"""A layout to and from JSON."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._problems.geometry import Domain, Layout
from .._problems.geometry.shapes import MAX_FACES, Ring, Shape

# Working out where surfaces cross takes time far beyond the few bytes that describe them.
MAX_CROSSINGS = (100_000, 50_000, 1_500)  # in 1, 2 and 3 dimensions


def describe(layout: Layout) -> dict[str, Any]:
    regions = [region.describe() for region in layout.regions]
    return {"domain": layout.domain.describe(), "regions": regions}


def rebuild(description: dict[str, Any]) -> Layout:
    """The layout that was described, unless it is too tangled for `solve` to have met it."""
    parts = [description["domain"], *description["regions"]]
    entries = [entry for part in parts for entry in part["shapes"]]
    if sum(len(entry.get("vertices", [None])) for entry in entries) > 2 * MAX_FACES:
        raise ValueError(f"its shapes have over {MAX_FACES} edges and faces")
    alone = (Domain.from_description({"shapes": [entry | {"parent": -1}]}) for entry in entries)
    _require_untangled([domain.tree[0].shape for domain in alone])
    domain, *regions = map(Domain.from_description, parts)
    return Layout(domain, regions)


def _require_untangled(shapes: list[Shape]) -> None:
    """Count the pairs of shapes, or of polygons' edges, whose boxes overlap.

    Boxes and spheres that nest cost far less, and count a fiftieth.
    """
    boxes = [
        np.sort([shape.vertices, np.roll(shape.vertices, 1, 0)], 0)
        if isinstance(shape, Ring)
        else np.array([[shape.lo], [shape.hi]])
        for shape in shapes
    ]
    lows, highs = np.concatenate(boxes, 1).transpose(0, 2, 1).copy()
    earlier, count, limit = 0, 0, MAX_CROSSINGS[len(lows) - 1]
    for shape, own in zip(shapes, boxes, strict=True):
        for lo, hi in own.transpose(1, 0, 2)[: None if earlier else 0, ..., None]:
            near = np.flatnonzero(((lows[:, :earlier] < hi) & (highs[:, :earlier] > lo)).all(0))
            a, b = lows[:, near], highs[:, near]
            nested = ((a <= lo) & (b >= hi)).all(0) | ((a >= lo) & (b <= hi)).all(0)
            count += len(near) if isinstance(shape, Ring) else len(near) - 0.98 * nested.sum()
            if count > limit:
                raise ValueError(f"its shapes may cross each other over {limit:,} times")
        earlier += own.shape[1]
