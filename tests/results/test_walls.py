"""Points on a wall or interface that a cut between cells runs along."""

import numpy as np
import pytest

import fosls_fast as ff
from fosls_fast._problems.geometry import Layout
from fosls_fast._spaces.mesh import Mesh
from fosls_fast._spaces.tree import Tree

SQUARE, GAP = ff.Box([0, 0], [1, 1]), ff.Box([0.2, 0.3], [1, 0.7])


@pytest.mark.parametrize("layout", [Layout(SQUARE - GAP), Layout(SQUARE, [GAP])])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_point_gets_a_cell_that_it_touches(layout, dtype):
    tree = Tree.of(*SQUARE.bounds)
    for node, cut in (0, 0.3), (2, 0.7):
        tree = tree.split(np.array([node]), np.array([1]), np.array([cut]))
    mesh = Mesh.of(layout, tree, lambda: None)
    x = np.array([[0.6, 0.3], [0.6, 0.7], [1, 0.3], [1, 0.7]], dtype).astype(float)
    for point, i in zip(x, mesh.locate(x), strict=True):
        cloud = layout.quadrature(*mesh.box(i), mesh.regions[i], 8)[0]
        assert (cloud.min(0) - 0.05 <= point).all() and (point <= cloud.max(0) + 0.05).all()
