"""Narrow features of the data: a loss sees them with the right weight, or refuses."""

import numpy as np
import pytest
import torch
from cases import SQUARE

import fosls_fast as ff

SHUT = ff.Neumann(0)


def patch(x, *_):
    return 1.0 * ((x[:, 1] - 0.413).abs() < 0.01)


def pulse(x, t):
    return 1.0 * ((t > 301) & (t < 311))


def wall_heater():
    sides = {"xmin": ff.Neumann(lambda x: 1e4 * patch(x)), "xmax": ff.Dirichlet(300), "rest": SHUT}
    return ff.Diffusion(SQUARE, 2, boundary=sides)


def spot(x):
    """A heat of 50, within 0.01 of one point."""
    return (
        50 / (2 * np.pi * 2.5e-5) * (-(x - x.new_tensor([0.31, 0.62])).square().sum(1) / 5e-5).exp()
    )


def hot_spot():
    return ff.Diffusion(SQUARE, 1, spot, boundary=ff.Dirichlet(0))


def hot_pixel():
    axis, values = np.linspace(0, 1, 300), np.zeros((300, 300))
    values[101, 217] = 1e6
    return ff.Diffusion(SQUARE, 1, ff.Gridded([axis, axis], values), boundary=ff.Dirichlet(0))


def chip():
    data = {"boundary": SHUT, "initial": 300, "duration": 600}
    return ff.Heat(ff.Interval(0, 0.01), 100, 2e6, lambda x, t: 1e6 * pulse(x, t), **data)


@pytest.mark.parametrize("kind", [ff.FoslsLoss, ff.HeatLoss])
def test_a_chip_that_is_on_for_ten_seconds(kind, trained):
    solution = trained(kind(chip(), 256), 30)
    assert solution([0.005] * 3, [200, 306, 600]).tolist() == pytest.approx(
        [300, 302.5, 305], abs=5e-3
    )


@pytest.mark.slow
def test_a_wall_that_is_warmer_for_half_an_hour_of_a_day(trained):
    """The wall of Biot number 0.01 follows c L u' = h (ambient - u), with a time of 1,000 s."""
    air = ff.Robin(20, lambda x, t: 293 + 8.0 * ((t > 40_000) & (t < 41_800)))
    data = {"boundary": {"xmin": air, "xmax": SHUT}, "initial": 293, "duration": 86_400}
    solution = trained(ff.FoslsLoss(ff.Heat(ff.Interval(0, 0.01), 20, 2e6, **data), 768, 256), 80)
    peak = 8 * (1 - np.exp(-1.8))
    expected = [293, 293 + peak, 293 + peak / np.e]
    assert solution([0.005] * 3, [39e3, 41.8e3, 42.8e3]).tolist() == pytest.approx(
        expected, abs=0.1
    )


def test_a_solution_with_switches_is_saved(net_for, tmp_path):
    loss = ff.HeatLoss(chip(), 64)
    (solution := loss.solution(net_for(loss))).save(tmp_path / "u")
    assert ff.load(tmp_path / "u")(0.005, 305) == solution(0.005, 305)


def test_a_pulse_is_not_smoothed_into_the_trial_function():
    brief = ff.Dirichlet(lambda x, t: 1.0 * ((t - 0.3).abs() < 1e-4))
    rod = ff.Heat(
        ff.Interval(0, 1), 1, boundary=brief, initial=0, duration=1, events=[0.2999, 0.3001]
    )
    assert "boundary" in ff.HeatLoss(rod, 200).weights


@pytest.mark.parametrize(
    ("make", "points", "where"),
    [
        (wall_heater, 4096, r"Neumann's g has a feature near x = \[0.0, 0.4"),
        (wall_heater, ff.Grid(11, 11), r"Neumann's g has a feature near x = \[0.0, 0.4"),
        (hot_spot, 4096, r"source has a feature near x = \[0.3"),
        (hot_pixel, 4096, "source has a feature"),
        (chip, ff.Grid(5, 25), "source has a feature.*t = 306"),
    ],
)
def test_a_feature_that_the_points_do_not_resolve_is_refused(make, points, where):
    with pytest.raises(ValueError, match=where):
        ff.FoslsLoss(make(), points)


def test_features_that_are_resolved_or_do_not_matter_are_accepted():
    near = torch.tensor([0.29, 0.6]) + 0.04 * ff.sample(SQUARE, 200)
    assert len(ff.FoslsLoss(hot_spot(), torch.cat([ff.sample(SQUARE, 300), near])).points) == 500
    faint = ff.Diffusion(SQUARE, 1, lambda x: 1e4 + spot(x), boundary=ff.Dirichlet(0))
    half = ff.Diffusion(SQUARE, 1, lambda x: 1.0 * (x[:, 0] > 0.6), boundary=ff.Dirichlet(0))
    assert [len(ff.FoslsLoss(problem, 64).points) for problem in (faint, half)] == [64, 64]
