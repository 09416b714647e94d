"""Domains as users build them: names, bounds, membership, descriptions and refusals."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from fosls_fast import Ball, Box, Disk, Interval, Polygon
from fosls_fast._problems.geometry import Domain, Layout

SQUARE, CUBE = Box([0, 0], [1, 1]), Box([0, 0, 0], [1, 1, 1])
WALLS = ("xmin", "xmax", "ymin", "ymax", "zmin", "zmax")
PI = np.pi

# Each with its volume, the measure of each side, and its bounds.
CASES = {
    "rod": (Interval(-1, 2), 3, {"xmin": 1, "xmax": 1}, [[-1], [2]]),
    "short rod": (Interval(0, 3) - Interval(2, 5), 2, {"xmin": 1, "hole1": 1}, [[0], [2]]),
    "notch": (
        SQUARE - Box([0.5, 0], [1e9, 0.5]) - Box([1, 0], [2, 1]),
        0.75,
        {"xmin": 1, "xmax": 0.5, "ymin": 0.5, "ymax": 1, "hole1": 1},
        [[0, 0], [1, 1]],
    ),
    "clockwise": (
        Polygon([[0, 0], [0, 3], [4, 0], [1, 0], [0, 0]], sides=["a", "b", "c", "a"]),
        6,
        {"a": 4, "b": 5, "c": 3},
        [[0, 0], [4, 3]],
    ),
    "half disc": (
        Disk([0, 0], 1) - Box([-2, -2], [2, 0], name="cut"),
        PI / 2,
        {"circle": PI, "cut": 2},
        [[-1, 0], [1, 1]],
    ),
    "island": (
        SQUARE - (Disk([0.5, 0.5], 0.5) - Disk([0.5, 0.5], 0.25, name="hole1")),
        1 - 3 * PI / 16,
        dict.fromkeys(WALLS[:4], 1) | {"hole2": PI, "hole1": PI / 2},
        [[0, 0], [1, 1]],
    ),
    "thin ring": (
        Disk([0, 0], 1) - Disk([0, 0], 1 - 2**-20),
        PI * (1 - (1 - 2**-20) ** 2),
        {"circle": 2 * PI, "hole1": 2 * PI * (1 - 2**-20)},
        [[-1, -1], [1, 1]],
    ),
    "needle": (
        Polygon([[0, 0], [3, 4], [3, 4 + 2**-18], [0, 2**-18]]),
        3 * 2**-18,
        {"edge0": 5, "edge1": 2**-18, "edge2": 5, "edge3": 2**-18},
        [[0, 0], [3, 4 + 2**-18]],
    ),
    "far away": (
        Box([1e6, 0], [1e6 + 1, 1]) - Disk([1e6, 0], 0.5),
        1 - PI / 16,
        {"xmin": 0.5, "xmax": 1, "ymin": 0.5, "ymax": 1, "hole1": PI / 4},
        [[1e6, 0], [1e6 + 1, 1]],
    ),
    "hemisphere": (
        Ball([0, 0, 0], 1) - Box([-1, -1, -1], [1, 0, 1]),
        2 * PI / 3,
        {"sphere": 2 * PI, "hole1": PI},
        [[-1, 0, -1], [1, 1, 1]],
    ),
    "bitten cube": (
        CUBE - Ball([0, 0, 0], 0.5) - Box([0.5, 0.5, 0.5], [1, 1, 2]),
        7 / 8 - PI / 48,
        {side: 1 - PI / 16 if "min" in side else 0.75 for side in WALLS}
        | {"hole1": PI / 8, "hole2": 0.75},
        [[0, 0, 0], [1, 1, 1]],
    ),
    "bitten ball": (
        Ball([0, 0, 0], 1) - Ball([0.6, 0.8, 0], 1),
        11 * PI / 12,
        {"sphere": 3 * PI, "hole1": PI},
        [[-1, -1, -1], [0.3 + 0.8 * 0.75**0.5, 0.4 + 0.6 * 0.75**0.5, 1]],
    ),
    "thin shell": (
        Ball([0, 0, 0], 1) - Ball([0, 0, 0], 0.999),
        4 * PI / 3 * (1 - 0.999**3),
        {"sphere": 4 * PI, "hole1": 4 * PI * 0.999**2},
        [[-1, -1, -1], [1, 1, 1]],
    ),
}
cases = pytest.mark.parametrize(("domain", "volume", "sides", "bounds"), CASES.values(), ids=CASES)
domains = pytest.mark.parametrize("domain", [case[0] for case in CASES.values()], ids=CASES)


@cases
def test_sides_bounds_and_measures_are_exact(domain, volume, sides, bounds):
    layout = Layout(domain)
    assert domain.sides == tuple(sides)
    np.testing.assert_allclose(domain.bounds, bounds, rtol=1e-14, atol=1e-14)
    assert layout.volume == pytest.approx(volume, rel=1e-8)
    facets = layout.sample_boundary(101, seed=1)
    assert sum(len(facet.w) for facet in facets) == 101
    assert {facet.side: facet.w.sum() for facet in facets} == pytest.approx(sides, rel=1e-8)


@domains
def test_samples_are_inside_even_and_repeatable(domain):
    layout, (lo, hi) = Layout(domain), domain.bounds
    x = layout.sample(4000, seed=3)
    assert x.shape == (4000, domain.dimension)
    assert domain.contains(x).all()
    np.testing.assert_array_equal(x[:9] != layout.sample(9, seed=4), True)
    np.testing.assert_array_equal(x, layout.sample(4000, seed=3))
    nodes, w = layout.quadrature(lo, hi, 0, 12)
    for power in 1, 2:
        exact = w @ ((nodes - lo) / (hi - lo)) ** power / w.sum()
        np.testing.assert_allclose((((x - lo) / (hi - lo)) ** power).mean(0), exact, atol=5e-3)


@domains
def test_boundary_points_are_found_again_with_outward_normals(domain):
    layout = Layout(domain)
    step = 1e-7
    for k, facet in enumerate(layout.sample_boundary(200, seed=0)):
        side, normal = layout.locate_boundary(facet.x)
        np.testing.assert_array_equal(side, k)
        np.testing.assert_allclose(normal, facet.normal, atol=1e-8)
        label = domain.partition.scene.label
        assert (
            label(facet.x - step * normal) == 0
        ).mean() > 0.99  # a cusp is thinner than any step
        assert (label(facet.x + step * normal) == -1).all()
        if domain.bounds[0][0] < 1e3:
            assert domain.contains(facet.x.astype(np.float32)).all()
        assert not domain.contains(facet.x + 1e-4 * normal).any()


def test_corners_count_as_boundary_and_hidden_faces_do_not():
    domain = CUBE - Box([0.3, -1, -1], [0.7, 2, 0.1]) - Ball([1, 1, 1], 0.1)
    corners = np.array([[0, 0, 0], [0.3, 0, 0], [0.7, 1, 0.1], [0.3, 0.5, 0.1], [1, 1, 0.9]])
    for x in corners, corners.astype(np.float32):
        assert domain.contains(x).all()
        assert (Layout(domain).locate_boundary(x)[0] >= 0).all()
    hidden = [[0.5, 0.5, 0], [0.3, -0.5, 0], [1, 1, 1], [np.nan, 0, 0]]
    assert not domain.contains(hidden).any()
    np.testing.assert_array_equal(Layout(domain).locate_boundary([*hidden, [0.5] * 3])[0], -1)


def test_rounding_is_forgiven_axis_by_axis_in_a_thin_box():
    film = Box([0, 0], [1, 1e-6])
    found = film.contains([[1 + 1e-7, 1e-6 + 1e-13], [0.5, 1.01e-6], [0.5, -1e-9]])
    assert found.tolist() == [True, False, False]


@domains
def test_descriptions_and_pickles_give_the_same_domain(domain):
    x = Layout(domain).sample(20, seed=0)
    described = Domain.from_description(json.loads(json.dumps(domain.describe())))
    for copy in described, pickle.loads(pickle.dumps(domain)):
        assert (type(copy), repr(copy), copy.sides) == (type(domain), repr(domain), domain.sides)
        np.testing.assert_array_equal(Layout(copy).sample(20, seed=0), x)


@pytest.mark.parametrize(
    "change",
    [{"kind": "os.system"}, {"parent": 1}, {"parent": -1}, {"parent": "0"}, {"radius": 9}]
    + [{"radius": None}, {"extra": 1}, {"kind": "Ball", "center": [0, 0, 0]}],
)
def test_a_damaged_description_is_refused(change):
    description = (SQUARE - Disk([0, 0], 0.5)).describe()
    description["shapes"][1] |= change
    for bad in description, {"shapes": []}, None, "Box":
        with pytest.raises(ValueError, match="does not describe a domain"):
            Domain.from_description(bad)


def test_repr_is_short():
    assert repr(Interval(0, 1) - (Interval(0, 0.5) - Interval(0, 0.1, name="a"))) == (
        "Interval(0.0, 1.0) - (Interval(0.0, 0.5) - Interval(0.0, 0.1, name='a'))"
    )
    angles = np.linspace(0, 2 * PI, 500)
    domain = Polygon(np.stack([np.cos(angles), np.sin(angles)], 1))
    assert len(domain.sides) == 499  # the last vertex repeats the first, but for rounding
    for k in range(9):
        domain = domain - Disk([k / 10, 0], 0.01)
    assert repr(domain) == "Polygon(<500 vertices>) - <9 shapes>"


def test_arguments_as_users_type_them():
    clean = Box([0.0, 0.1], [2.0, 0.3]).describe()
    assert Box((0, 0.1), np.array([2, 0.3], dtype=np.float32)).describe() == clean
    assert Box(torch.tensor([0, 0.1], requires_grad=True), [2, 0.3]).describe() == clean
    assert SQUARE.contains(torch.tensor([[0.5, 1], [2, 0]])).tolist() == [True, False]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Interval(1, 1), ValueError, "a must be below b"),
        (lambda: Interval("0", 1), TypeError, "a must be real"),
        (lambda: Box([0, 0], [1, np.nan]), ValueError, "hi must be finite"),
        (lambda: Box([0, 1], [1, 0]), ValueError, "below hi"),
        (lambda: Box([0, 0], [1, 1, 1]), ValueError, "same 1 to 3"),
        (lambda: Box([1e15], [1e15 + 1]), ValueError, "rounding"),
        (lambda: Disk([0, 0], -1), ValueError, "radius must be positive"),
        (lambda: Disk([0, 0, 0], 1), ValueError, "Ball"),
        (lambda: Disk([0, 0], 1, name="rest"), ValueError, "rest"),
        (lambda: Disk([0, 0], 1, name=3), TypeError, "string"),
        (lambda: Polygon([[0, 0], [1, 1], [1, 0], [0, 1]]), ValueError, "crossing"),
        (lambda: Polygon([[0, 0], [1, 1], [2, 2]]), ValueError, "outline an area"),
        (lambda: Polygon([[0, 0], [1, 1], [0, 0]]), ValueError, "3 distinct"),
        (lambda: Polygon([[0, 1, 0], [0, 0, 1]]), ValueError, r"shape \[N, 2\]"),
        (lambda: Polygon([[0, 0], [1, 0], [0, 1]], ["a", "b"]), ValueError, "3 names"),
        (lambda: Polygon([[0, 0], [1, 0], [0, 1]], "abc"), TypeError, "name="),
        (lambda: SQUARE - CUBE, ValueError, "same dimension"),
        (lambda: SQUARE - 1, TypeError, "only a domain"),
        (lambda: SQUARE - Box([0, 0], [0.3, 1]) - Box([0.1 + 0.2, 0], [1, 1]), ValueError, "empty"),
        (lambda: Ball([0.5] * 3, 0.5) - CUBE, ValueError, "empty"),
        (lambda: Interval(0, 1) - Interval(0, 1), ValueError, "empty"),
        (lambda: SQUARE.contains([[0, 0, 0]]), ValueError, r"shape \[N, 2\]"),
        (lambda: Layout(SQUARE, [CUBE]), ValueError, "2-D"),
        (lambda: Layout(SQUARE, [SQUARE] * 5000), ValueError, "limit"),
        (lambda: Layout(SQUARE).sample_boundary(3), ValueError, "4 sides"),
    ],
)
def test_bad_input_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_only_polygons_need_shapely():
    script = (
        "import sys; sys.modules['shapely'] = None; import fosls_fast as ff;"
        "print((ff.Box([0, 0], [1, 1]) - ff.Disk([0, 0], 1)).sides)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == "('xmax', 'ymax', 'hole1')", result.stderr
