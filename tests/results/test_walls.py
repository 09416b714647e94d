"""Points on a wall or interface that a cut between cells runs along."""

import numpy as np
import pytest

import fosls_fast as ff
from fosls_fast._front.solver.partition import Partition
from fosls_fast._problems.geometry import Layout

SQUARE, GAP = ff.Box([0, 0], [1, 1]), ff.Box([0.2, 0.3], [1, 0.7])


@pytest.mark.parametrize("layout", [Layout(SQUARE - GAP), Layout(SQUARE, [GAP])])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_point_gets_a_cell_that_it_touches(layout, dtype):
    partition = Partition(layout, [])
    partition.split(partition.split(0, 1, 0.3)[1], 1, 0.7)
    cells = partition.cells
    x = np.array([[0.6, 0.3], [0.6, 0.7], [1, 0.3], [1, 0.7]], dtype).astype(float)
    for point, i in zip(x, partition.mosaic([]).locate(x), strict=True):
        cloud = cells[i].cloud
        assert (cloud.min(0) - 0.05 <= point).all() and (point <= cloud.max(0) + 0.05).all()
