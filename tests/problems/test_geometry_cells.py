"""Quadrature over cells, against the divergence theorem, shapely and exact integrals."""

import itertools

import numpy as np
import pytest
import shapely

from fosls_fast._problems.geometry import Ball, Box, Disk, Interval, Layout, Polygon


def random_shape(rng, d, snap, scale=1.0, shift=0.0):
    """A shape in or about the unit cube. Snapped to tenths, shapes touch and share edges."""

    def draw(lo, hi, size=None):
        value = rng.uniform(lo, hi, size)
        return np.round(value * 10) * 0.1 if snap else value

    kind = rng.integers([1, 3, 2][d - 1])
    if kind == 0:
        lo = draw(-0.2, 0.8, d)
        return Box(shift + scale * lo, shift + scale * (lo + draw(0.1, 0.6, d)))
    if kind == 1:
        return (Disk if d == 2 else Ball)(shift + scale * draw(0, 1, d), scale * draw(0.1, 0.4))
    while True:
        vertices = draw(-0.1, 1.1, (rng.integers(3, 6), 2))
        polygon = shapely.Polygon(vertices)
        if polygon.is_valid and 0.02 < polygon.area < 0.4 and polygon.minimum_clearance > 1e-3:
            return Polygon(shift + scale * vertices)


def random_layout(rng, d, snap, scale=1.0, shift=0.0):
    def shape():
        return random_shape(rng, d, snap, scale, shift)

    def maybe_hollow():
        try:
            return shape() - shape() if rng.random() < 0.25 else shape()
        except ValueError:  # nothing was left
            return shape()

    domain = Box(np.full(d, shift), np.full(d, shift + scale))
    if d > 1 and rng.random() < 0.25:
        domain = (Disk if d == 2 else Ball)(np.full(d, shift + scale / 2), scale / 2)
    for _ in range(rng.integers(2 if d == 1 else 3)):
        domain = domain - maybe_hollow()
    return Layout(domain, [maybe_hollow() for _ in range(rng.integers(5 if d < 3 else 3))])


def random_boxes(rng, d, snap, cuts):
    boxes = [(np.zeros(d), np.ones(d))]
    for _ in range(cuts):
        k, axis = rng.integers(len(boxes)), rng.integers(d)
        lo, hi = boxes[k]
        c = rng.uniform(lo[axis], hi[axis])
        c = round(c, 1) if snap else c
        if lo[axis] < c < hi[axis]:
            on_axis = np.arange(d) == axis
            boxes[k : k + 1] = (lo, np.where(on_axis, c, hi)), (np.where(on_axis, c, lo), hi)
    return boxes


def closure_error(layout, boxes, n, scale=1.0, shift=0.0):
    """The worst failure of ∫ ∇f = ∮ f n over the cells, with walls and contacts for surface."""
    d = layout.domain.dimension
    wave = np.array([1.1, -0.7, 0.9])[:d]

    def f(x):
        return np.exp((x - shift) / scale @ wave)

    boxes = [(shift + scale * lo, shift + scale * hi) for lo, hi in boxes]
    cells = [(lo, hi, region) for lo, hi in boxes for region in layout.regions_in(lo, hi)]
    errors, volume = [], 0.0
    for cell in cells:
        x, w = layout.quadrature(*cell, n)
        assert len(w)
        assert (w > 0).all()
        assert w[layout.region(x) != cell[2]].sum() <= (1e-12 + 1e-13 * shift / scale) * scale**d
        volume += w.sum()
        surface = layout.surface(*cell, n)
        contacts = [c for other in cells if (c := layout.contact(*cell, *other, n))]
        walls = [facet for facet in surface if facet.neighbour < 0]
        assert all(
            (facet.side in layout.domain.sides) == (facet.neighbour < 0) for facet in surface
        )
        flux = sum(facet.w * f(facet.x) @ facet.normal for facet in walls + contacts)
        errors.append(np.abs(flux - w @ f(x) * wave / scale).max() / scale ** (d - 1))
        interface = sum(facet.w.sum() for facet in surface if facet.neighbour >= 0)
        touching = sum(facet.w.sum() for facet in contacts if facet.neighbour != cell[2])
        errors.append(abs(interface - touching) / scale ** (d - 1))
    assert {cell[2] for cell in cells} == set(layout.present)
    return max(*errors, abs(volume - layout.volume) / scale**d)


@pytest.mark.parametrize("snap", [False, True])
@pytest.mark.parametrize(
    ("d", "cases", "n", "tol"), [(1, 30, 10, 1e-13), (2, 60, 20, 1e-9), (3, 8, 14, 1e-6)]
)
def test_walls_and_contacts_close_every_cell(d, cases, n, tol, snap):
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        layout = random_layout(rng, d, snap)
        assert closure_error(layout, random_boxes(rng, d, snap, 8 if d < 3 else 3), n) < tol, seed
