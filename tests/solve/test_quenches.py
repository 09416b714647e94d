"""Quenches of round bodies, whose cells follow the wall, against series."""

import numpy as np
import pytest
from manufactured import Case, check
from scipy.special import jn_zeros, jv

import fosls_fast as ff


def shells(solution):
    return len(solution.field.windows[-1].shapes.space.mesh.layout.shells)


def test_a_quenched_ball():
    k = np.pi * np.arange(1, 400)

    def u(x, t):
        r = np.linalg.norm(x - [3, 0, 1], axis=1)[:, None] / 2
        return 300 + 500 * (np.sinc(k * r / np.pi) * np.exp(-(k**2) * t[:, None])) @ (
            -2 * np.cos(k)
        )

    wall = ff.Dirichlet(300)
    problem = ff.Heat(ff.Ball([3, 0, 1], 2), 4, boundary=wall, initial=800, duration=0.3)
    solution = ff.solve(problem, 1e-2)
    check(Case(problem, 1e-2, u), solution)
    assert shells(solution)


def test_half_a_disc_quenched_from_a_slope_keeps_its_own_layout_when_saved(tmp_path):
    k = jn_zeros(1, 300)

    def u(x, t):
        r = np.hypot(*x.T)
        return (
            x[:, 1]
            / r
            * (jv(1, k * r[:, None]) * np.exp(-(k**2) * t[:, None]) @ (2 / k / jv(2, k)))
        )

    shape = ff.Disk([0, 0], 1) - ff.Box([-2, -2], [2, 0])
    core = ff.Material(ff.Disk([0, 0], 0.7), 1.0)
    problem = ff.Heat(
        shape,
        1,
        boundary=ff.Dirichlet(0),
        initial=lambda x: x[:, 1],
        duration=0.2,
        materials=[core],
    )
    solution = ff.solve(problem, 1e-4)
    check(Case(problem, 1e-4, u), solution)
    solution.save(tmp_path / "disc.ff")
    loaded, x = ff.load(tmp_path / "disc.ff"), problem.layout.sample(500)
    assert shells(loaded) == shells(solution) > 0 and len(loaded.layout.regions) == 1
    assert np.array_equal(loaded.flux(x, 0.01), solution.flux(x, 0.01))
    assert {piece.region for piece in loaded.field.pieces(0.1)} == {0, 1}


@pytest.mark.parametrize("wall", [ff.Dirichlet(1), ff.Robin(50, 1), ff.Neumann(0)])
def test_a_wall_that_agrees_with_the_start_gets_no_shells(wall):
    source = lambda x, t: (1 - (x**2).sum(1)) ** 2 * t  # noqa: E731
    problem = ff.Heat(ff.Disk([0, 0], 1), 1, source=source, boundary=wall, initial=1, duration=1)
    assert not shells(ff.solve(problem, 1e-3))


def test_a_start_that_meets_a_flux_through_a_skew_conductivity_gets_no_layers():
    law, wall = (
        np.array([[3.0, 1.0], [1.0, 1.0]]),
        ff.Neumann(lambda x, t: x @ x.new_tensor([3, 1])),
    )
    problem = ff.Heat(ff.Disk([0, 0], 1), law, boundary=wall, initial=lambda x: x[:, 0], duration=1)
    solution = ff.solve(problem, 1e-7)
    assert not shells(solution) and solution([0.3, 0.4], 1.0) == pytest.approx(0.3, abs=1e-7)


def test_a_hexagon_whose_flat_sides_are_flat_only_to_rounding():
    angles, wall = np.pi / 3 * np.arange(6), ff.Dirichlet(0)
    values = []
    for turn in (0, 0.3):
        corners = np.c_[np.cos(angles + turn), np.sin(angles + turn)]
        problem = ff.Heat(ff.Polygon(corners), 1, boundary=wall, initial=1, duration=0.2)
        values.append(ff.solve(problem, 3e-3)(np.outer([0, 0.9], corners[:2].mean(0)), 0.01))
    assert np.allclose(*values, atol=3e-3)
