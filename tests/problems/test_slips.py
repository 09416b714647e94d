"""Slips in a problem's statement, which would otherwise give a plausible and wrong answer."""

import functools

import numpy as np
import pytest
import torch

import fosls_fast as ff

ROD, SQUARE, COLD = ff.Interval(0, 1), ff.Box([0, 0], [1, 1]), ff.Dirichlet(0)


@pytest.mark.parametrize("route", [ff.solve, lambda problem: ff.FoslsLoss(problem, 4096)])
@pytest.mark.parametrize(
    ("domain", "data"),
    [
        (SQUARE, {"source": lambda x: np.exp(-(np.linalg.norm(x - 0.5) ** 2))}),
        (SQUARE, {"source": lambda x: 1.0 if np.linalg.norm(x - 0.3) < 0.05 else 0.0}),
        (ROD, {"source": lambda x: 1.0 if x[0] > 0.5 else 0.0}),
        (ROD, {"source": lambda x: torch.sin(x[0])}),
        (ROD, {"conductivity": lambda x: 1 + x.max()}),
        (ROD, {"conductivity": ff.Nonlinear(lambda x, u: 1 + x.mean() + u.mean())}),
        (SQUARE, {"conductivity": ff.FieldAligned(lambda x: 1 + x[0], 10)}),
        (SQUARE, {"boundary": ff.Dirichlet(lambda x: x[0, 0] + x[0, 1])}),
    ],
)
def test_a_function_of_one_point_is_refused(route, domain, data):
    with pytest.raises(ValueError, match="written for one point"):
        route(ff.Diffusion(domain, **{"conductivity": 1.0, "boundary": COLD, **data}))


@pytest.mark.parametrize("source", [lambda x: 8.0, lambda x: x.new_tensor(8.0), lambda x: [8]])
def test_a_constant_function_is_taken(source):
    u = ff.solve(ff.Diffusion(ROD, 1.0, source, boundary=COLD))
    assert u(0.5).item() == pytest.approx(1.0)


def heat(**data):
    return ff.Heat(ROD, **{"conductivity": 1, "boundary": COLD, **data}, initial=0, duration=9)


@pytest.mark.parametrize(
    "data",
    [
        {"source": lambda x, q=2.0: q},
        {"boundary": ff.Robin(1.0, lambda x, level=300: level)},
        {"conductivity": ff.Nonlinear(lambda x, u, k=2.0: k + u)},
        {"materials": [ff.Material(ff.Interval(0, 0.5), source=lambda x, q=2.0: q)]},
    ],
)
def test_time_does_not_replace_a_default(data):
    with pytest.raises(TypeError, match="in place of its default"):
        heat(**data)


@pytest.mark.parametrize(
    "source",
    [
        lambda x, t, q=8.0: q,
        lambda x, t=0.0: 8 + 0 * t,
        lambda x, s=None: 8.0,
        functools.partial(lambda x, t, q: q, q=8.0),
    ],
)
def test_defaults_that_are_clear_are_taken(source):
    assert ff.solve(heat(source=source))(0.5, 9).item() == pytest.approx(1.0, rel=1e-3)


@pytest.mark.parametrize(
    ("domain", "region"),
    [
        (SQUARE, ff.Box([20, 20], [40, 40])),
        (SQUARE, ff.Box([1, 0], [2, 1])),
        (ff.Disk([0, 0], 1), ff.Disk([0.95, 0.95], 0.1)),
        (ff.Box([0] * 3, [1] * 3), ff.Ball([1.4] * 3, 0.5)),
        (ROD, ff.Interval(5, 6)),
    ],
)
def test_a_material_or_hole_outside_the_domain_is_refused(domain, region):
    with pytest.raises(ValueError, match=r"materials\[0\].*wholly outside"):
        ff.Diffusion(domain, 1.0, boundary=COLD, materials=[ff.Material(region, 2.0)])
    with pytest.raises(ValueError, match="hole.*wholly outside"):
        ff.Diffusion(domain - region, 1.0, boundary=COLD)


def test_a_material_that_barely_enters_or_is_covered_is_taken():
    regions = ff.Disk([1.4, 1.4], 0.98), ff.Disk([0, 0], 0.1), ff.Disk([0, 0], 0.2)
    materials = [ff.Material(region, 2.0) for region in regions]
    problem = ff.Diffusion(ff.Disk([0, 0], 1), 1.0, boundary=COLD, materials=materials)
    assert problem.layout.present == (0, 1, 3)


def test_boundary_points_are_never_outside():
    x = ff.sample_boundary(ff.Disk([0, 0], 1), 5000)["circle"].points
    assert (1 - x.square().sum(1) >= 0).all()


def test_scattered_space_has_one_scale_and_time_its_own():
    rng = np.random.default_rng(0)
    corners = [[0, 0], [100, 0], [0, 1], [100, 1]]
    sites, x = np.r_[corners, rng.random((60, 2)) * [100, 1]], rng.random((200, 2)) * [100, 1]
    data = ff.Scattered(sites, np.arange(64.0), "nearest")
    assert (data(x) == np.linalg.norm(x[:, None] - sites, axis=2).argmin(1)).all()
    stretched = np.linalg.norm((x[:, None] - sites) / [100, 1], axis=2).argmin(1)
    assert (data(x[:, :1], x[:, 1]) == stretched).all()


@pytest.mark.parametrize("events", [[-1.0], [float("nan")], "noon"])
def test_bad_events(events):
    with pytest.raises((TypeError, ValueError), match="events"):
        heat(events=events)
