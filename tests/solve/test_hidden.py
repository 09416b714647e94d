"""Features of the data that fall between a solver's points, against balances and closed forms."""

import math

import numpy as np
import pytest
import torch
from hidden import BOTH, SPACE, TIME, hidden, mean, outcome

import fosls_fast as ff
from fosls_fast._physics.corners import Corners
from fosls_fast._physics.survey import Survey

ROD, SQUARE, D, N = ff.Interval(0, 1), ff.Box([0, 0], [1, 1]), ff.Dirichlet, ff.Neumann


@pytest.mark.parametrize("centre", [0.0112, 0.0362, 0.0512])
@pytest.mark.parametrize("kind", ["Neumann", "Dirichlet", "Robin"])
def test_a_heater_on_a_fiftieth_of_a_wall(kind, centre):
    def patch(x):
        return ((x[:, 0] - centre).abs() < 0.001).double()

    # The mean over x obeys the equation of a rod, so each of these drives 200 W/m.
    wall = {
        "Neumann": N(lambda x: 1e5 * patch(x)),
        "Dirichlet": D(lambda x: 20 + 1e4 * patch(x)),
        "Robin": ff.Robin(10, lambda x: 20 + 2e4 * patch(x)),
    }[kind]
    walls = {"ymax": wall, "ymin": D(20), "rest": N(0)}
    solution = ff.solve(ff.Diffusion(ff.Box([0, 0], [0.1, 0.1]), 1.0, boundary=walls))
    assert solution.outflow("ymin").item() == pytest.approx(200, rel=1e-4)


@pytest.mark.parametrize("base", [20.0, 293.15])
def test_half_an_hour_of_a_day_in_any_unit(base):
    start, stop = 17 * 3600, 17.5 * 3600
    walls = {
        "xmin": D(lambda x, t: base + 8 * ((t > start) & (t < stop)).double()),
        "xmax": D(base),
    }
    wall = ff.Heat(ff.Interval(0, 0.1), 1.0, 2e6, boundary=walls, initial=base, duration=86400)
    rise = ff.solve(wall)(0.01, start + 1500).item() - base
    assert rise == pytest.approx(8 * math.erfc(0.005 / math.sqrt(5e-7 * 1500)), abs=1e-3)


def insulated(domain=ROD, inflow=0.0, **data):
    walls = {"xmin": N(inflow), "rest": N(0)}
    return ff.Heat(domain, 1.0, **{"initial": 0.0, "duration": 1.0, **data}, boundary=walls)


def test_a_small_pulse_after_a_large_one():
    def inflow(x, t):
        return (
            100 * (-(((t - 0.2) / 0.002) ** 2)).exp() + 2.5 * (-(((t - 0.68) / 0.004) ** 2)).exp()
        )

    assert mean(ff.solve(insulated(inflow=inflow)), 1.0) == pytest.approx(
        0.21 * np.pi**0.5, rel=1e-5
    )


@pytest.mark.parametrize("nonlinear", [False, True])
def test_a_chip_that_is_on_for_ten_seconds_of_six_hundred(nonlinear):
    def chip(x, t, *_):
        return 1e8 * (((x - 0.03).abs() < 0.005).all(1) & (t > 200) & (t < 210)).double()

    source = ff.Nonlinear(chip) if nonlinear else chip
    board = insulated(ff.Box([0, 0], [0.1, 0.1]), capacity=2e6, source=source, duration=600)
    assert mean(ff.solve(board, 1e-2), 600.0) == pytest.approx(5.0, rel=1e-4)


def test_a_jet_on_a_tenth_of_a_wall_that_comes_and_goes():
    def h(x, t):
        s = (x[:, 0] - 0.5) / 0.1
        return 0.1 + 20 * (np.pi * s).cos() ** 4 * (s.abs() < 0.5) * (np.pi * t).sin() ** 2

    walls, t = {"ymax": ff.Robin(h, 0.0), "rest": N(0)}, np.array([0.05, 0.1, 0.25, 0.5, 1.0])
    solution = ff.solve(ff.Heat(SQUARE, 1e4, boundary=walls, initial=1.0, duration=1.0))
    lumped = np.exp(-0.1 * t - 0.75 * (t / 2 - np.sin(2 * np.pi * t) / (4 * np.pi)))
    assert solution([0.5, 0.5], t).numpy() == pytest.approx(lumped, abs=2e-4)


@pytest.mark.parametrize("method", ["nearest", "linear", "pchip", "cells"])
def test_one_hot_pixel(method):
    values, axis = np.ones((256, 256)), np.linspace(0, 1, 256 + (method == "cells"))
    values[94, 148] += (len(axis) - 1) ** 2
    source = ff.Gridded([axis, axis], values, method)
    plate = ff.Diffusion(ff.Box([0, 0], [1, 1], name="wall"), 1.0, source, boundary=D(0))
    assert ff.solve(plate).outflow("wall").item() == pytest.approx(2, rel=1e-5)


@pytest.mark.parametrize("seed", [49, 82, 214])
def test_rounding_on_a_steep_flank_is_taken_for_no_break(seed):
    problem = hidden(seed).problem
    survey = Survey.of(problem, 1e-3)
    assert (
        np.diff(np.unique(survey.boxes[:, :, 0])).min()
        > 1e-4 * np.ptp(problem.domain.bounds, axis=0)[0]
    )
    assert not Corners(problem, 0.0, survey.breaks).jumps


def test_one_spike_in_a_day_of_seconds():
    values = np.ones(86401)
    values[50000] += 8640
    series = ff.Gridded(np.linspace(0, 1, 86401), values, "linear", time=True)
    assert mean(ff.solve(insulated(inflow=series)), 1.0) == pytest.approx(1.1, rel=1e-7)


@pytest.mark.parametrize("nonlinear", [False, True])
def test_events_show_a_pulse_of_any_shortness(nonlinear):
    def flash(x, t, *_):
        return 1e7 * ((t > 0.3) & (t < 0.3 + 1e-7)).double() * (x[:, 0] < 0.5)

    problem = insulated(
        source=ff.Nonlinear(flash) if nonlinear else flash, events=[0.3, 0.3 + 1e-7]
    )
    assert mean(ff.solve(problem, 1e-3), 1.0) == pytest.approx(0.5, rel=1e-5)


def test_a_thin_insulating_layer_in_a_function():
    walls = {"xmin": D(1), "xmax": D(0), "rest": N(0)}
    wall = ff.Diffusion(
        SQUARE, lambda x: 1 - 0.999 * ((x[:, 0] - 0.37).abs() < 5e-4).double(), boundary=walls
    )
    assert ff.solve(wall).outflow("xmax").item() == pytest.approx(1 / 1.999, rel=1e-6)


def test_a_function_that_mixes_its_points_is_refused():
    with pytest.raises(ValueError, match="each on its own"):
        ff.solve(ff.Diffusion(SQUARE, 1, lambda x: x[:, 0] / x[:, 0].sum(), boundary=D(0)))


@pytest.mark.parametrize(
    ("timed", "d"),
    [(False, 1), (False, 2), (False, 3), (True, 1)]
    + [pytest.param(True, d, marks=pytest.mark.slow) for d in (2, 3)],
)
def test_any_box_of_the_stated_size_is_sampled(d, timed):
    """The survey starts from its samples, so this is the promise itself, for 3,000 boxes."""
    seen, rng = [], np.random.default_rng(d)

    def source(*at):
        seen.append(np.column_stack(at))
        return 0 * at[0][:, 0]

    cube = ff.Box([0] * d, [1] * d)
    Survey.of(
        insulated(cube, source=source) if timed else ff.Diffusion(cube, 1, source, boundary=D(0)),
        1e-4,
    )
    points = np.concatenate(seen)
    points = points[np.argsort(points[:, 0])]
    for _ in range(3000):
        share = np.exp(rng.uniform(np.log(SPACE), np.log(BOTH / TIME))) if timed else SPACE
        widths = np.r_[share ** rng.dirichlet(np.ones(d)), [BOTH / share] * timed]
        lo = rng.uniform(0, 1 - widths)
        near = points[slice(*np.searchsorted(points[:, 0], [lo[0], lo[0] + widths[0]]))]
        assert ((near > lo) & (near < lo + widths)).all(1).any(), (lo, widths)


@pytest.mark.parametrize("seed", [0, 1, 3, 4, 6, 7, 9, 10, 13, 16])
def test_a_hidden_feature(seed):
    name, error = outcome(seed)
    assert error is not None and error < 0.01, name


@pytest.mark.slow
def test_three_hundred_hidden_features():
    outcomes = [outcome(seed) for seed in range(300)]
    print("refused:", [(seed, name) for seed, (name, e) in enumerate(outcomes) if e is None])
    assert max(error or 0 for _, error in outcomes) < 0.01
    assert np.mean([error is not None for _, error in outcomes]) >= 0.95


def test_a_fit_sees_a_small_heater():
    def plate(q):
        walls = {"ymax": N(lambda x: q * ((x[:, 0] - 0.362).abs() < 0.01).double()), "ymin": D(0)}
        return ff.Diffusion(SQUARE, 1.0, boundary=walls | {"rest": N(0)})

    x, k = np.array([[0.2, 0.5], [0.8, 0.3], [0.4, 0.7]]), np.pi * np.arange(1, 60)
    series = np.cos(k * x[:, :1]) * np.sinh(k * x[:, 1:]) / (k * np.cosh(k))
    values = 50 * (0.02 * x[:, 1] + series @ (4 * np.cos(0.362 * k) * np.sin(0.01 * k) / k))
    assert ff.fit(plate, {"q": 1.0}, x, values, tol=1e-4).parameters["q"] == pytest.approx(
        50, rel=1e-3
    )


@pytest.mark.parametrize(
    "table",
    [
        lambda p: float(np.interp(p, [300, 740, 760, 780, 1200], [1, 1, 2, 1, 1])),
        lambda p: 1 + math.exp(-(((p - 760) / 15) ** 2)),
        lambda p: 1.0 + (750 < p < 790),
    ],
)
@pytest.mark.parametrize("function", [False, True])
def test_a_surrogate_sees_a_narrow_peak_in_a_parameter(table, function, tmp_path):
    def rod(p):
        return ff.Diffusion(
            ROD, 1.0, (lambda x: 8 * table(p) + 0 * x) if function else 8 * table(p), boundary=D(0)
        )

    ff.surrogate(rod, {"p": (300, 1200)}, 1e-3).save(tmp_path / "model")
    model, p = ff.load(tmp_path / "model"), torch.linspace(300.5, 1199.5, 900, dtype=torch.float64)
    assert model(0.5, p=p).tolist() == pytest.approx([*map(table, p.tolist())], rel=1e-3)
    assert model(0.5, p=760.0).item() == pytest.approx(2, rel=1e-3)


def test_a_patch_of_another_temperature_on_a_wall_in_space():
    def g(x):
        return (abs(x[:, :2] - torch.tensor([0.4, 0.55])) < 0.1).all(1).double()

    cube = ff.Box([0] * 3, [1] * 3)
    problem = ff.Diffusion(cube, 1, boundary={"zmax": D(g), "zmin": D(0), "rest": N(0)})
    solution = ff.solve(problem, 1e-2)
    assert solution.outflow("zmin").item() == pytest.approx(0.04, rel=1e-6)
    with pytest.raises(ValueError, match="jump"):
        solution.outflow("zmax")
