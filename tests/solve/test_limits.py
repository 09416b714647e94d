"""`solve` ends when it is told to, in any process, and says why it failed."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import fosls_fast as ff
from fosls_fast._solver import limits

ROD, SQUARE, D, N = ff.Interval(0, 1), ff.Box([0, 0], [1, 1]), ff.Dirichlet, ff.Neumann


def polygon():
    angle = np.linspace(0, 2 * np.pi, 4000, endpoint=False)
    outline = (1 + 0.2 * np.sin(40 * angle))[:, None] * np.c_[np.cos(angle), np.sin(angle)]
    return ff.Diffusion(ff.Polygon(outline), 1, 1, boundary=D(0))


def tiles(n=32):
    corners = np.indices((n, n)).reshape(2, -1).T
    materials = [ff.Material(ff.Box(c / n, (c + 1) / n), 1 + c @ [7, 3] % 5) for c in corners]
    return ff.Diffusion(SQUARE, 1, 1, boundary=D(0), materials=materials)


@pytest.mark.parametrize("make", [polygon, tiles])
def test_the_set_up_watches_the_clock(make, monkeypatch):
    """On a clock that gains a second at each look, the limit passes as corners are listed."""
    problem, ticks = make(), iter(range(10**9))
    monkeypatch.setattr(limits, "monotonic", lambda: next(ticks))
    with pytest.raises(ff.NotConverged, match="no solution was reached because max_seconds"):
        ff.solve(problem, max_seconds=100)
    assert next(ticks) < 110


@pytest.mark.parametrize(("k", "size"), [(1e-200, 1), (1e200, 1), (1, 1e-200), (1e-100, 1e200)])
def test_extreme_units(k, size):
    solution = ff.solve(ff.Diffusion(ROD, k, 8 * k * size, boundary=D(0)), max_seconds=20)
    assert solution(0.5).item() == pytest.approx(size, rel=1e-9, abs=0)
    assert solution.outflow("xmin").item() == pytest.approx(4 * k * size, rel=1e-9, abs=0)


def test_a_forked_worker_solves_after_its_parent():
    program = """
import multiprocessing, torch, fosls_fast as ff
torch.set_num_threads(2)
def centre(f):
    cube, source = ff.Box([0] * 3, [1] * 3), lambda x: f + 0 * x.sin().sum(1)
    problem = ff.Diffusion(cube, 1, source, boundary=ff.Dirichlet(0))
    return ff.solve(problem, 1e-2)([0.5] * 3).item()
one = centre(1)
torch.rand(1 << 20).sin()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert abs(pool.apply_async(centre, [2]).get(60) - 2 * one) < 1e-9
assert torch.get_num_threads() == 2
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_another_default_device(tmp_path):
    def rod(k):
        return ff.Heat(
            ROD,
            ff.FieldAligned([1], k),
            source=lambda x, t: 8 * torch.ones(len(x)),
            boundary=D(0),
            initial=0,
            duration=9,
        )

    with torch.device("meta"):
        solution = ff.solve(rod(1.0))
        solution.save(tmp_path / "u")
        solution.write(tmp_path / "u.vtu")
        found = [solution(0.5, 9), ff.load(tmp_path / "u").outflow("xmin", 9) / 4]
        found += [
            -solution.flux(0, 9) / 4,
            2 * ff.surrogate(rod, {"k": (1, 3)}, 1e-2)(0.5, 9, k=2.0),
        ]
        fitted = ff.fit(rod, {"k": 2.0}, [0.5, 0.25], [1.0, 0.75], t=9, tol=1e-3)
    assert [value.item() for value in found] == pytest.approx([1] * 4, rel=1e-2)
    assert fitted.parameters["k"] == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(
    ("domain", "g"),
    [
        (SQUARE, lambda x: (x**0.6).sum(1) + ((1 - x) ** 0.6).sum(1)),
        (ff.Polygon([(0, 0), (1, 0), (0, 1)]), lambda x: x[:, 0] ** 0.6 + (1 - x.sum(1)) ** 1.5),
        (ff.Disk([0, 0], 1), lambda x: x[:, 0] + (1 - x.square().sum(1)) ** 1.5),
    ],
)
def test_data_that_have_no_value_just_outside(domain, g):
    x = ff.sample_boundary(domain, 64)[domain.sides[0]].points
    u = ff.solve(ff.Diffusion(domain, 1, boundary=D(g)))(x)
    assert (u - g(x)).abs().median() < 1e-3


@pytest.mark.parametrize("timed", [False, True])
def test_radiation_cannot_bring_in_more_than_its_surroundings_give(timed):
    rod, walls = ff.Interval(0, 0.1), {"xmin": N(-1000), "xmax": ff.Radiation(0.9, 300)}
    problem = ff.Diffusion(rod, 20, boundary=walls)
    if timed:
        problem = ff.Heat(rod, 20, 1e6, boundary=walls, initial=300, duration=1e5)
    with pytest.raises(ff.NotConverged, match="below absolute zero") as failure:
        ff.solve(problem)
    assert failure.value.solution is None


def test_a_step_that_does_not_converge_is_not_taken():
    def runaway(duration):  # u = 1/(1 - t)
        source = ff.Nonlinear(lambda x, t, u: u**2)
        return ff.Heat(ROD, 1, source=source, boundary=N(0), initial=1, duration=duration)

    assert ff.solve(runaway(0.9), 1e-3)(0.5, 0.9).item() == pytest.approx(10, rel=3e-3)
    with pytest.raises(ff.NotConverged, match=r"no time step from t = (0\.99|1\b)"):
        ff.solve(runaway(2), 1e-2)


def test_the_advice_follows_from_the_cause():
    def advice(problem, tol):
        with pytest.raises(ff.NotConverged) as failure:
            ff.solve(problem, tol, max_seconds=1e-6)
        return str(failure.value)

    corner = ff.Material(ff.Polygon([(0, 0), (0.7, 0), (0, 0.6)]), 100)
    stated = advice(ff.Diffusion(SQUARE, 1, 1, boundary=D(0), materials=[corner]), 1e-9)
    assert "max_seconds" in stated and "Material" not in stated
    hidden = ff.Diffusion(
        SQUARE, lambda x: 1 + 99 * (x[:, 0] / 0.7 + x[:, 1] / 0.6 < 1), 1, boundary=D(0)
    )
    assert "conductivity jumps there, state each side as a Material" in advice(hidden, 1e-9)


def test_a_flux_before_the_resolved_times_is_right_or_refused():
    def slab(duration):
        return ff.Heat(ROD, 1, boundary={"xmin": D(0), "xmax": N(0)}, initial=1, duration=duration)

    solution, refused = ff.solve(slab(1)), []
    for t in np.geomspace(1e-10, 1e-2, 17):
        try:
            found = solution.outflow("xmin", t).item(), -solution.flux(0, t).item()
            assert found == pytest.approx([(np.pi * t) ** -0.5] * 2, rel=0.02)
        except ff.NotConverged as error:
            refused.append((t, float(str(error).split()[-1])))
    t, duration = refused[-1]
    assert t < 1e-4 and solution.outflow("xmax", t) == 0
    assert ff.solve(slab(duration)).outflow("xmin", t).item() == pytest.approx(
        (np.pi * t) ** -0.5, rel=0.01
    )


def test_heat_balances_through_a_foil_on_a_held_wall():
    foil = ff.Material(ff.Box([0, 1 - 1e-6], [1, 1]), 1e7)
    walls = {"ymax": D(lambda x: 300 + np.cos(np.pi * x[:, 0])), "ymin": D(299), "rest": N(0)}
    solution = ff.solve(ff.Diffusion(ff.Box([0, 0], [1, 1]), 1, boundary=walls, materials=[foil]))
    outflows = [solution.outflow(side).item() for side in ("ymin", "ymax")]
    assert outflows == pytest.approx([1, -1], rel=1e-5) and abs(sum(outflows)) < 1e-9


def test_far_more_than_a_million_distinct_cells_are_refused_before_any_meshing(monkeypatch):
    monkeypatch.setattr("fosls_fast._solver.adapt.Mesher", None)
    values = 1 + np.random.default_rng(0).random((1200, 1000))
    law = ff.Gridded([np.linspace(0, 1, n + 1) for n in values.shape], values, "cells")
    with pytest.raises(ValueError, match="over the limit of 1,048,576"):
        ff.solve(ff.Diffusion(ff.Box([0, 0], [1, 1]), law, 1, boundary=ff.Dirichlet(0)))
