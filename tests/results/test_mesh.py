"""The meshes behind pictures and export, against the exact geometry."""

import math
from itertools import combinations

import numpy as np
import pytest

import fosls_fast as ff
from fosls_fast._problems.geometry import Layout
from fosls_fast._results.field import Piece
from fosls_fast._results.mesh import mesh_of

SQUARE, CUBE = ff.Box([0, 0], [1, 1]), ff.Box([0, 0, 0], [1, 1, 1])
TURNS = np.linspace(0, 2 * np.pi, 300, endpoint=False)
STAR = (1 + 0.3 * np.cos(7 * TURNS))[:, None] * np.stack([np.cos(TURNS), np.sin(TURNS)], 1)
TILES = [
    ff.Box([i / 9, j / 9], [i / 9 + 0.07, j / 9 + 0.05 + i / 300])
    for i in range(9)
    for j in range(9)
]
LAYOUTS = {
    "rods": (ff.Interval(0, 3) - ff.Interval(1, 1.5), [ff.Interval(0.3, 2)]),
    "disc": (ff.Disk([1, 2], 3), []),
    "thin ring": (ff.Disk([0, 0], 1) - ff.Disk([0, 0], 0.999), []),
    "pinhole": (SQUARE - ff.Disk([0.3123, 0.41], 1e-5), [ff.Disk([0.7, 0.7], 1e-4)]),
    "notch": (SQUARE - ff.Disk([1, 0.5], 0.25), [ff.Box([0.5, 0], [2, 0.5])]),
    "star": (ff.Polygon(STAR) - ff.Disk([0.9, 0], 0.2), [ff.Polygon(0.6 * STAR + 0.3)]),
    "slanted strip": (ff.Polygon([(0, 0), (1, 1), (1, 1.0001), (0, 0.0001)]), []),
    "thin": (ff.Box([0, 0], [1, 1e-4]) - ff.Disk([0.5, 5e-5], 2e-5), []),
    "tiny": (ff.Polygon(1e-9 * STAR) - ff.Disk([0, 0], 3e-10), []),
    "far away": (ff.Polygon(STAR + 1e6) - ff.Disk([1e6, 1e6], 0.3), []),
    "tiles": (SQUARE, TILES),
    "ball": (ff.Ball([0, 0, 0], 2), [ff.Ball([0, 0, 0], 1)]),
    "pores": (CUBE - ff.Ball([0.3, 0.3, 0.3], 0.01), [ff.Ball([1, 0.6, 0.6], 0.3)]),
    "steps": (CUBE - ff.Box([0.31, 0.52, -1], [2, 2, 0.77]), [ff.Box([0, 0, 0], [1, 0.6, 0.13])]),
}


def measures(corners):
    """The lengths, areas or volumes of simplices [C, k + 1, d], whatever d."""
    edges = corners[:, 1:] - corners[:, :1]
    if not edges.shape[1]:
        return np.ones(len(edges))
    sizes = np.linalg.qr(edges.transpose(0, 2, 1), "r").diagonal(0, 1, 2)
    return abs(sizes.prod(1)) / math.factorial(edges.shape[1])


def check(layout, n, rel):
    """Each region has its true volume and surface, so no cell is missing, doubled or unjoined."""
    mesh, d = mesh_of(layout, n), layout.domain.dimension
    corners = mesh.points[mesh.cells]
    assert (np.linalg.det(corners[:, 1:] - corners[:, :1]) > 0).all()
    assert np.array_equal(np.unique(mesh.cells), np.arange(len(mesh.points)))
    assert set(mesh.regions) == set(layout.present)
    for region in layout.present:
        own, cell = mesh.regions == region, (*layout.domain.bounds, region)
        volume = layout.quadrature(*cell, 16)[1].sum()
        assert measures(corners[own]).sum() == pytest.approx(volume, rel=rel, abs=0)
        faces = np.sort(mesh.cells[own][:, list(combinations(range(d + 1), d))].reshape(-1, d), 1)
        faces, count = np.unique(faces, axis=0, return_counts=True)
        area = sum(facet.w.sum() for facet in layout.surface(*cell, 16))
        assert count.max() <= 2
        assert measures(mesh.points[faces[count == 1]]).sum() == pytest.approx(area, rel=rel, abs=0)
    return mesh


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_mesh_follows_the_geometry(name):
    layout = Layout(*LAYOUTS[name])
    solid = layout.domain.dimension == 3
    mesh = check(layout, 12 if solid else 64, (0.04 if solid else 0.02) if layout.spheres else 1e-9)
    assert layout.domain.contains(mesh.points).all()


@pytest.mark.parametrize("seed", range(6))
def test_random_overlapping_shapes(seed):
    rng = np.random.default_rng(seed)
    discs = [ff.Disk(rng.random(2), rng.uniform(0.05, 0.3)) for _ in range(4)]
    triangles = [ff.Polygon(rng.random((3, 2))) for _ in range(2)]
    layout = Layout(SQUARE - discs[0] - discs[1] - triangles[0], [*discs[2:], triangles[1]])
    assert layout.domain.contains(check(layout, 64, 0.02).points).all()


def test_a_slice_through_a_ball():
    mesh = mesh_of(Layout(CUBE - ff.Ball([0.5, 0.5, 0.5], 0.25)), 64, cut=(1, 0.65))
    assert (mesh.points[:, 1] == 0.65).all()
    assert measures(mesh.points[mesh.cells]).sum() == pytest.approx(1 - np.pi * 0.04, rel=1e-3)
    assert measures(mesh.points[mesh.rim()]).sum() == pytest.approx(4 + np.pi * 0.4, rel=1e-3)


def test_small_cells_of_the_solver_get_points():
    layer = Piece(np.array([0.0, 0.0]), np.array([1e-3, 1.0]), 0)
    x = np.unique(mesh_of(Layout(SQUARE), 64, [layer]).points[:, 0])
    assert (x <= 1e-3).sum() >= 8 and len(x) < 128
