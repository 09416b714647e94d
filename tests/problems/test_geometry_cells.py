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


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e9, 0), (1, 1e6)])
@pytest.mark.parametrize(("d", "cases", "n", "tol"), [(2, 12, 20, 1e-8), (3, 3, 14, 1e-6)])
def test_cells_close_at_any_scale_and_offset(d, cases, n, tol, scale, shift):
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        layout = random_layout(rng, d, True, scale, shift)
        assert closure_error(layout, random_boxes(rng, d, True, 4), n, scale, shift) < tol, seed


def to_shapely(domain):
    """The same set by shapely's own operations, with circles of 4096 edges."""
    shapes = domain.describe()["shapes"]
    made = [
        shapely.box(*s["lo"], *s["hi"])
        if s["kind"] == "Box"
        else shapely.Point(s["center"]).buffer(s["radius"], 1024)
        if s["kind"] == "Disk"
        else shapely.Polygon(s["vertices"])
        for s in shapes
    ]
    for k in range(len(shapes) - 1, 0, -1):
        made[shapes[k]["parent"]] -= made[k]
    return made[0]


@pytest.mark.parametrize("seed", range(25))
def test_regions_agree_with_shapely(seed):
    rng = np.random.default_rng(seed)
    layout = random_layout(rng, 2, False)
    left, x = to_shapely(layout.domain), rng.uniform(-0.1, 1.1, (300, 2))
    expected = np.full(len(x), -1)
    for region, shape in reversed(list(enumerate([layout.domain, *layout.regions]))):
        part = left & to_shapely(shape) if region else left
        left -= to_shapely(shape)
        nodes, w = layout.quadrature(*layout.domain.bounds, region, 16)
        assert w.sum() == pytest.approx(part.area, abs=1e-6)
        if part.area:
            np.testing.assert_allclose(
                w @ nodes, part.area * np.array(part.centroid.coords[0]), atol=1e-6
            )
        facets = layout.surface(*layout.domain.bounds, region, 4)
        assert sum(facet.w.sum() for facet in facets) == pytest.approx(part.length, abs=1e-4)
        expected[shapely.contains_xy(part, *x.T)] = region
    np.testing.assert_array_equal(layout.region(x), expected)


SQUARE, CUBE = Box([0, 0], [1, 1]), Box([0, 0, 0], [1, 1, 1])
PIECES = {
    "hole": SQUARE - Disk([0.5, 0.5], 0.25),
    "disc": Disk([0, 0], 1),
    "cusps": SQUARE - Disk([0, 0], 1),
    "triangle": Polygon([[0, 0], [1, 0.3], [0.4, 1]]),
    "slanted sliver": Polygon([[0, 0], [1, 0.7], [1, 0.700001], [0, 1e-6]]),
    "thin bend": SQUARE - Box([0.01, 0.01], [2, 2]),
    "ball": Ball([0, 0, 0], 1),
    "cavity": CUBE - Ball([0.5, 0.5, 0.5], 0.25),
    "notched cube": CUBE - Box([0.5, 0.5, 0.5], [2, 2, 2]),
}


@pytest.mark.parametrize("domain", PIECES.values(), ids=PIECES)
def test_few_points_determine_polynomials_stably(domain):
    d, layout = domain.dimension, Layout(domain)
    n = 16 if d == 2 else 8
    (x, w), (fine, weights) = (layout.quadrature(*domain.bounds, 0, m) for m in (n, 2 * n))
    assert len(w) <= 3 * n**d

    # Polynomials of degree n - 2, orthonormal under the fine rule, by Arnoldi's recurrence.
    _, spread, turn = np.linalg.svd(fine - fine.mean(0), full_matrices=False)
    points = (np.concatenate([fine, x]) - fine.mean(0)) @ turn.T / spread
    basis = {(): np.full(len(points), weights.sum() ** -0.5)}
    for degree in range(1, n - 1):
        for axes in itertools.combinations_with_replacement(range(d), degree):
            q, p = np.array(list(basis.values())), points[:, axes[0]] * basis[axes[1:]]
            for _ in range(2):
                p = p - q[:, : len(fine)] @ (weights * p[: len(fine)]) @ q
            basis[axes] = p / np.sqrt(weights @ p[: len(fine)] ** 2)
    norms = np.linalg.svd(np.array(list(basis.values()))[:, len(fine) :] * np.sqrt(w))[1]
    assert 0.5 < norms.min() <= norms.max() < 1.5


def test_an_uncut_box_gets_the_tensor_rule():
    layout = Layout(SQUARE, [Disk([1, 1], 0.6)])
    nodes = (np.polynomial.legendre.leggauss(5)[0] + 1) / 4
    x, _ = layout.quadrature([0, 0], [0.5, 0.5], 0, 5)  # within the disc's bounding box
    np.testing.assert_allclose(x, list(itertools.product(nodes, nodes)))
    assert layout.quadrature([0, 0], [0.5, 0.5], 1, 5)[0].shape == (0, 2)


def test_moments_of_a_disc_and_a_ball():
    x, w = Layout(SQUARE, [Disk([0, 0], 1)]).quadrature([0, 0], [1, 1], 1, 14)
    assert w @ (x[:, 0] ** 4 * x[:, 1] ** 2) == pytest.approx(np.pi / 256, rel=1e-12)
    x, w = Layout(CUBE, [Ball([0, 0, 0], 1)]).quadrature([0, 0, 0], [1, 1, 1], 1, 14)
    assert w @ (x[:, 0] ** 2 * x[:, 2] ** 2) == pytest.approx(np.pi / 210, rel=1e-12)


@pytest.mark.parametrize("power", [-1 / 2, -1 / 3, 1 / 3])
def test_graded_rules_integrate_singular_fluxes(power):
    layout = Layout(Polygon([[0, 0], [3, 4], [0, 4]]))
    facets = layout.surface([0, 0], [3, 4], 0, 8, graded=True)
    x, w = next((facet.x, facet.w) for facet in facets if facet.side == "edge0")
    for end in [0, 0], [3, 4]:
        integral = w @ np.linalg.norm(x - end, axis=1) ** power
        assert integral == pytest.approx(5 ** (power + 1) / (power + 1), rel=1e-6)


def test_graded_rules_integrate_an_edge_singularity_in_space():
    x, w = next((f.x, f.w) for f in Layout(CUBE).surface(*CUBE.bounds, 0, 8, graded=True))
    assert w @ (x[:, 1] ** -0.5 + (1 - x[:, 2]) ** -0.5) == pytest.approx(4, rel=1e-6)


def sectors_at(layout, point):
    (vertex,) = (v for v in layout.vertices if np.allclose(v.point, point))
    return [
        (round(np.degrees(a), 6), round(np.degrees(b), 6), *rest) for a, b, *rest in vertex.sectors
    ]


def test_vertices_of_corners_collinear_points_and_junctions():
    outline = [[-1, -1], [0, -1], [0, 0], [1, 0], [1, 1], [0.5, 1], [-1, 1]]
    layout = Layout(Polygon(outline), [Box([-2, -2], [2, 0]), Disk([-0.5, 0.5], 0.2)])
    assert len(layout.vertices) == 8
    assert sectors_at(layout, [0, 0]) == [(0, 180, 0, "edge2", None), (180, 270, 1, None, "edge1")]
    assert sectors_at(layout, [0.5, 1]) == [(180, 360, 0, "edge5", "edge4")]
    assert sectors_at(layout, [-1, 0]) == [(0, 90, 0, None, "edge6"), (270, 360, 1, "edge6", None)]
    assert layout.planes(0).tolist() == [-1, 0, 0.5, 1]
    assert [(c.tolist(), r) for c, r in layout.spheres] == [([-0.5, 0.5], 0.2)]
    for line, side, left, right in layout.outline():
        step, middle = 1e-3 * (line[1] - line[0]) @ [[0, 1], [-1, 0]], line[:2].mean(0)
        reach = 1 if len(line) == 2 else 200  # past the arc that a chord stands for
        assert layout.region([middle + step, middle - reach * step]).tolist() == [left, right]
        assert (side is None) == (min(left, right) >= 0)


def test_tangent_discs_meet_at_a_vertex():
    layout = Layout(SQUARE, [Disk([0.3, 0.5], 0.2), Disk([0.6, 0.5], 0.1)])
    assert sectors_at(layout, [0.5, 0.5]) == [(90, 270, 1, None, None), (270, 450, 2, None, None)]


@pytest.mark.parametrize("d", [1, 2, 3])
def test_hidden_regions_and_cracks_of_rounding_leave_no_trace(d):
    def slab(a, b):
        return Box([a, *[0] * (d - 1)], [b, *[1] * (d - 1)])

    hidden = [Interval(0.1, 0.2), Disk([0.3, 0.5], 0.1), Ball([0.3, 0.5, 0.5], 0.1)][d - 1]
    layout = Layout(
        slab(0, 1), [hidden, slab(0, 0.3 - 2e-16), slab(0.1 + 0.2, 1 - 2e-16), slab(1, 2)]
    )
    assert layout.present == (2, 3)
    assert layout.spheres == []
    assert len(layout.vertices) == (6 if d == 2 else 0)
    np.testing.assert_allclose(layout.planes(0), [0, 0.3, 1])
    x = np.full((4, d), 0.5)
    x[:, 0] = 0, 0.3 - 1e-16, 1, 1 + 1e-7
    assert layout.region(x).tolist() in ([2, 2, 3, 3], [2, 3, 3, 3])


def test_a_checkerboard_of_hundreds_of_regions():
    corners = np.array(list(np.ndindex(16, 16))) * 0.1
    layout = Layout(Box([0, 0], [1.6, 1.6]), [Box(p, p + 0.1) for p in corners])
    assert layout.present == tuple(range(1, 257))
    assert len(layout.vertices) == 17**2
    np.testing.assert_array_equal(layout.region(corners + 0.05), layout.present)


def test_points_grow_in_proportion_to_the_balls_in_a_box():
    counts = []
    for m in 2, 4:
        jitter = np.random.default_rng(0).uniform(0.3, 0.7, (m**3, 3))
        centers = (np.array(list(np.ndindex(m, m, m))) + jitter) / m
        _, w = Layout(CUBE, [Ball(c, 0.25 / m) for c in centers]).quadrature(*CUBE.bounds, 0, 12)
        assert w.sum() == pytest.approx(1 - np.pi / 48, rel=1e-5)
        counts.append(len(w))
    assert counts[1] < 8 * counts[0]


@pytest.mark.parametrize("size", [1e-3, 1e-9])
def test_tiny_cells_at_a_corner_close(size):
    layout = Layout(Polygon([[0, 0], [1, 0], [0.3, 0.4], [0.1, 1]]), [Disk([0.1, 0.4], 0.2)])
    for corner in [0.3 - size / 3, 0.4 - size / 2], [0.3 - size, 0.4 - size]:
        lo, hi = np.array(corner), np.array(corner) + size
        for region in layout.regions_in(lo, hi):
            facets = layout.surface(lo, hi, region, 8)
            for step in size * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]]):
                beside = (lo + step, hi + step)
                facets += filter(None, [layout.contact(lo, hi, region, *beside, region, 8)])
            assert np.abs(sum(facet.w @ facet.normal for facet in facets)).max() < 1e-12
