"""Linear transients: data that move, long series and quenches, against exact solutions."""

import numpy as np
import pytest
from beams import BEAMS
from manufactured import Case, div, error, flux_error, grad, numeric, t, x, y
from scipy.integrate import solve_ivp
from scipy.optimize import brentq
from sympy import exp

import fosls_fast as ff
from fosls_fast._physics.survey import Survey
from fosls_fast._spaces.amplitudes import Amplitudes, Modes

QUICK = ("edge", "short", "blinking", "cooling")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in BEAMS]
)
def test_a_beam(name):
    beam = BEAMS[name]
    solution = ff.solve(beam.problem, beam.tol)
    assert beam.error(solution) <= min(beam.tol, 2 * solution.error_estimate)


def test_the_survey_follows_a_beam():
    tracks = Survey.of(BEAMS["short"].problem, 1e-3).tracks
    centres = np.transpose(BEAMS["short"].path(tracks.times))
    assert (tracks.lo + tracks.hi) / 2 == pytest.approx(centres, abs=0.05)
    assert tracks.widths == pytest.approx(1.33, rel=0.03)


def test_a_spot_that_crosses_walls_of_every_kind():
    u = exp(-20 * ((x - 2.4 * t + 0.2) ** 2 + (y - t) ** 2))
    exact, sigma = numeric(u, 2, True), grad(u) / 10
    walls = {
        "ymin": ff.Neumann(numeric(-sigma[1], 2, True)),
        "ymax": ff.Robin(2, numeric(u + sigma[1] / 2, 2, True)),
        "rest": ff.Dirichlet(exact),
    }
    source, start = numeric(u.diff(t) - div(sigma), 2, True), numeric(u.subs(t, 0), 2)
    plate = ff.Heat(
        ff.Box([0, 0], [2, 1]), 0.1, 1, source, boundary=walls, initial=start, duration=1
    )
    case, solution = Case(plate, 1e-4, exact, numeric(-sigma, 2, True)), ff.solve(plate, 1e-4)
    assert error(solution, case) <= 1e-4
    assert flux_error(solution, case) <= 1e-2
    along = np.c_[np.full(400, 2.0), (np.arange(400) + 0.5) / 400]
    lost = case.flux(along, np.full(400, 0.85))[:, 0].mean()
    assert solution.outflow("xmax", 0.85).item() == pytest.approx(lost, rel=1e-2)


def test_a_flash_does_not_hide_a_slow_change():
    def source(p, time):
        flash = 1e9 * ((time > 0.3) & (time < 0.3 + 1e-9)) * (p[:, 0] < 0.5)
        return flash + time * (np.pi * p[:, 0]).cos() ** 2

    data = {"boundary": ff.Neumann(0), "initial": 0, "duration": 1, "events": [0.3, 0.3 + 1e-9]}
    solution = ff.solve(ff.Heat(ff.Interval(0, 1), 1, source=source, **data), 1e-3)
    assert solution((np.arange(100) + 0.5) / 100, 1.0).mean().item() == pytest.approx(
        0.75, rel=1e-5
    )


@pytest.mark.slow
def test_a_brick_quenched_through_a_film():
    halves, biot = np.array([1, 0.5, 0.3]), 10.0

    def exact(p, time):
        u = 1.0
        for s, half in zip(p.T, halves, strict=True):
            ends = [(n * np.pi, (n + 0.5) * np.pi) for n in range(200)]
            k = np.array(
                [brentq(lambda k, b=biot * half: k * np.sin(k) - b * np.cos(k), *e) for e in ends]
            )
            waves = np.cos(k * s[:, None] / half) * np.exp(-((k / half) ** 2) * time[:, None])
            u = u * (waves @ (2 * np.sin(k) / (k + np.sin(k) * np.cos(k))))
        return u

    brick = ff.Heat(ff.Box(-halves, halves), 1, boundary=ff.Robin(biot, 0), initial=1, duration=0.2)
    assert error(ff.solve(brick, 1e-3), Case(brick, 1e-3, exact)) <= 1e-3


@pytest.mark.parametrize("slabs", [1, 2, 7, 12])
def test_modes_follow_their_signals(slabs):
    rng = np.random.default_rng(slabs)
    edges = np.r_[0, rng.choice([0.1, 0.3], slabs).cumsum()]
    signals = Amplitudes(edges, rng.normal(size=(slabs, 4, 2)))
    modes = Modes(np.array([0.0, 0.5, 40.0]), rng.normal(size=(2, 3)), rng.normal(size=3))

    def slope(time, a):
        return signals(np.array([time]))[0] @ modes.gains - modes.rates * a

    times = np.linspace(0, edges[-1], 9)
    truth = solve_ivp(slope, times[[0, -1]], modes.initial, t_eval=times, rtol=1e-10, atol=1e-11).y
    found = Amplitudes(edges, signals.powers, modes)(times)[:, 2:]
    assert found == pytest.approx(truth.T, abs=1e-6)
