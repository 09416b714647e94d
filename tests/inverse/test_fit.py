"""`fit` against measurements taken from exact solutions."""

import math

import numpy as np
import pytest
import torch
from families import (
    ANGLE,
    ROD,
    SQUARE,
    K,
    aquifer,
    bar,
    block,
    bump,
    cooling,
    mound,
    plasma,
    sensors,
    slab,
    swell,
)

import fosls_fast as ff

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # a sound fit says nothing

X = np.linspace(0.05, 0.95, 20)
ARCH = X * (1 - X) / 2  # of `rod` with its defaults
WHITE = np.random.default_rng(0).normal(size=len(X))


def rod(k=1.0, q=1.0, a=0.0, b=0.0):
    return ff.Diffusion(ROD, k, q, boundary={"xmin": ff.Dirichlet(a), "xmax": ff.Dirichlet(b)})


def fin(h):
    """u = 1 - x h / (1 + h)."""
    return ff.Diffusion(ROD, 1.0, boundary={"xmin": ff.Dirichlet(1), "xmax": ff.Robin(h, 0)})


def radiating(emissivity):
    boundary = {"xmin": ff.Dirichlet(1000), "xmax": ff.Radiation(emissivity, 300)}
    return ff.Diffusion(ff.Interval(0, 0.1), 55.6, boundary=boundary)


@pytest.mark.parametrize("factor", [0.1, 10])
@pytest.mark.parametrize("degrees", [-20, 20])
def test_a_parallel_conductivity_and_a_field_angle(factor, degrees):
    x, start = sensors(), {"k": K * factor, "angle": ANGLE + math.radians(degrees)}
    result = ff.fit(plasma, start, x, bump(x))
    assert result.parameters == pytest.approx({"k": K, "angle": ANGLE}, rel=1e-6)
    elsewhere = sensors(seed=1)
    np.testing.assert_allclose(result.solution(elsewhere), bump(elsewhere), atol=1e-5)
    assert result.solution.flux(x).shape == (50, 2)


def test_a_robin_coefficient_from_a_transient():
    x, t = sensors().T
    result = ff.fit(slab, {"h": 20}, x, cooling(x, t, 2.0), t=t)
    assert result.parameters["h"] == pytest.approx(2, rel=1e-6)


def test_a_nonlinear_transient():
    x, t = sensors().T
    result = ff.fit(
        lambda k: aquifer(k, 0.5), {"k": 1}, x, mound(x[:, None], t, 0.5), t=t, tol=1e-3
    )
    assert result.parameters["k"] == pytest.approx(0.5, rel=1e-3)


@pytest.mark.slow
def test_a_transient_in_the_plane():
    points = sensors(dimension=3)
    x, y, t = points.T
    values = cooling(x, t, 2.0) * cooling(y, t, 2.0)
    result = ff.fit(bar, {"h": 10}, points[:, :2], values, t=t, tol=1e-3)
    assert result.parameters["h"] == pytest.approx(2, rel=1e-3)


@pytest.mark.slow
def test_a_problem_in_space():
    x = sensors(dimension=3)
    result = ff.fit(lambda k: block(k, 4.0), {"k": 3}, x, swell(x, 4.0), tol=1e-3)
    assert result.parameters["k"] == pytest.approx(4, rel=1e-3)


def test_one_thermocouple_with_noise():
    t = np.linspace(0.05, 1, 20)
    result = ff.fit(slab, {"h": 0.3}, 0.0, cooling(0 * t, t, 2.0) + 0.01 * WHITE, t=t, noise=0.01)
    slope = (cooling(0 * t, t, 2.001) - cooling(0 * t, t, 1.999)) / 0.002
    assert result.standard_errors["h"] == pytest.approx(0.01 / np.linalg.norm(slope), rel=0.05)
    assert abs(result.parameters["h"] - 2) < 2 * result.standard_errors["h"]


@pytest.mark.slow
@pytest.mark.parametrize("stated", [True, False])
def test_the_truth_lies_within_two_standard_errors(stated):
    x, hits = sensors(), np.zeros(2)
    for seed in range(20):
        noise = 0.01 * abs(bump(x))
        values = bump(x) + noise * np.random.default_rng(seed).normal(size=50)
        result = ff.fit(plasma, {"k": 20, "angle": 0.7}, x, values, noise=noise if stated else None)
        found, errors = (
            np.array([*d.values()]) for d in (result.parameters, result.standard_errors)
        )
        hits += abs(found - [K, ANGLE]) < 2 * errors
    assert hits.min() >= 17


def test_a_linear_fit_is_the_textbook_one():
    noise = np.linspace(0.001, 0.02, len(X))
    values, design = 3 * ARCH - 2 * X + noise * WHITE, np.stack([ARCH, X], 1) / noise[:, None]
    result = ff.fit(rod, {"q": 0, "b": 0}, X, values, noise=noise)
    covariance = np.linalg.inv(design.T @ design)
    expected, errors = covariance @ design.T @ (values / noise), covariance.diagonal() ** 0.5
    assert (abs([*result.parameters.values()] - expected) < 0.03 * errors).all()
    np.testing.assert_allclose([*result.standard_errors.values()], errors, rtol=0.01)
    np.testing.assert_allclose(result.covariance, covariance, rtol=0.02)
    np.testing.assert_allclose(result.residuals, result.solution(X).numpy() - values, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "start", "truth"),
    [("q", 0, 3e17), ("q", 0, -3e-9), ("q", 1e6, -2), ("k", 1, 1e-7), ("k", 1, 1e9)],
)
def test_any_size_and_sign(name, start, truth):
    result = ff.fit(rod, {name: start}, X, ARCH * (truth if name == "q" else 1 / truth))
    assert result.parameters[name] == pytest.approx(truth, rel=1e-6, abs=0)


def test_a_start_on_a_plateau():
    result = ff.fit(lambda k: rod(k, b=1), {"k": 1e12}, X, ARCH / 2 + X)
    assert result.parameters["k"] == pytest.approx(2, rel=1e-6)


@pytest.mark.parametrize("start", [(1e5, 1e-4), (17, 1e-4), (17, 1e-12), (1e-3, 1e-8)])
def test_a_plateau_on_which_another_parameter_makes_up(start):
    def heated(k, h):
        boundary = {"xmin": ff.Dirichlet(350), "xmax": ff.Robin(h, 300)}
        return ff.Diffusion(ff.Interval(0, 0.1), k, 1e5, boundary=boundary)

    x = np.linspace(0.01, 0.1, 10)
    values = 350 + (1e4 + 12 * (500 / 15 - 50)) / (15 + 1.2) * x - 1e5 * x**2 / 30
    result = ff.fit(heated, dict(zip("kh", start, strict=True)), x, values)
    assert result.parameters == pytest.approx({"k": 15, "h": 12}, rel=1e-5)


def test_a_coefficient_that_starts_at_its_limit():
    assert ff.fit(fin, {"h": 0}, X, 1 - X * 40 / 41).parameters["h"] == pytest.approx(40, rel=1e-6)


def test_a_parameter_of_the_geometry():
    def layers(depth, k):
        ends = {"xmin": ff.Dirichlet(0), "xmax": ff.Dirichlet(1)}
        return ff.Diffusion(
            ROD, 1, boundary=ends, materials=[ff.Material(ff.Interval(depth, 1), k)]
        )

    values = np.minimum(X, 0.37 + (X - 0.37) / 5) / (0.37 + 0.63 / 5)
    result = ff.fit(layers, {"depth": 0.6, "k": 2}, X, values)
    assert result.parameters == pytest.approx({"depth": 0.37, "k": 5}, rel=1e-6)


def test_a_nonlinear_conductivity_past_values_with_no_solution():
    def problem(b):
        ends = {"xmin": ff.Dirichlet(0), "xmax": ff.Dirichlet(1)}
        return ff.Diffusion(ROD, ff.Nonlinear(lambda x, u: 1 + b * u), boundary=ends)

    result = ff.fit(problem, {"b": 1}, X, (1 - np.sqrt(1 - 0.96 * X)) / 0.8)
    assert result.parameters["b"] == pytest.approx(-0.8, rel=1e-6)


def test_an_emissivity_close_to_where_the_problem_refuses_it():
    emissivity = 55.6 * 729.9 / (5.670374419e-8 * (927.01**4 - 300.0**4))
    result = ff.fit(radiating, {"emissivity": 0.3}, X / 10, 1000 - 72.99 * X)
    assert result.parameters["emissivity"] == pytest.approx(emissivity, rel=1e-6)


@pytest.mark.parametrize("noise", [0, 0.01])
def test_parameters_that_act_only_in_combination(noise):
    with pytest.warns(UserWarning, match="cannot determine k and q separately"):
        result = ff.fit(rod, {"k": 1, "q": 1, "b": 0}, X, 2 * ARCH + X + noise * WHITE)
    assert result.undetermined == ("k", "q")
    assert result.standard_errors["k"] == result.standard_errors["q"] == math.inf
    assert abs(result.parameters["b"] - 1) < 3 * result.standard_errors["b"] < noise * 3 + 1e-6
    assert "k undetermined" in repr(result)


def test_discretisation_error_does_not_pass_for_sensitivity():
    """u is constant along the closed field lines, whatever k is."""

    def island(k):
        def direction(x):
            (sx, sy), (cx, cy) = (np.pi * x).sin().T, (np.pi * x).cos().T
            return torch.stack([-sx * cy, cx * sy], 1)

        def source(x):
            return 2 * np.pi**2 * (np.pi * x).sin().prod(1)

        return ff.Diffusion(SQUARE, ff.FieldAligned(direction, k), source, boundary=ff.Dirichlet(0))

    with pytest.warns(UserWarning, match="cannot determine k: u at these points does not respond"):
        result = ff.fit(island, {"k": 1e3}, sensors(), np.sin(np.pi * sensors()).prod(1))
    assert result.undetermined == ("k",)


def test_an_effect_lost_in_the_noise():
    with pytest.warns(UserWarning, match="cannot determine h"):
        assert ff.fit(fin, {"h": 5}, X, 1 - X + 1e-3 * WHITE, noise=1e-3).undetermined == ("h",)


def test_too_few_measurements():
    with pytest.warns(UserWarning, match="give noise"):
        result = ff.fit(rod, {"k": 1}, [0.5], [0.025])
    assert result.parameters["k"] == pytest.approx(5, rel=1e-6)
    assert result.standard_errors["k"] == math.inf
    with pytest.warns(UserWarning, match="cannot determine k and a"):
        ff.fit(rod, {"k": 1, "a": 0}, [0.5], [0.025], noise=1e-3)


def test_bounds_are_never_crossed():
    tried = []

    def problem(k):
        tried.append(k)
        return rod(k)

    with pytest.warns(UserWarning, match="k ended on its upper bound 3"):
        result = ff.fit(problem, {"k": 1}, X, ARCH / 5, bounds={"k": (0.1, 3)})
    assert result.parameters["k"] == 3
    assert all(type(k) is float and 0.1 <= k <= 3 for k in tried)


def test_a_misfit_far_above_the_noise():
    with pytest.warns(UserWarning, match="times the stated noise"):
        result = ff.fit(rod, {"k": 1}, X, ARCH + 0.03 * np.sin(9 * X), noise=1e-3)
    assert result.standard_errors["k"] > 10 * 1e-3 / np.linalg.norm(ARCH)


def test_an_unconverged_fit_is_not_returned():
    with pytest.raises(ff.NotConverged, match="emissivity must be between 0 and 1.*bounds"):
        ff.fit(radiating, {"emissivity": 0.3}, X / 10, 1000 - 80 * X)
    with pytest.raises(ff.NotConverged, match="max_seconds"):
        ff.fit(rod, {"k": 1}, X, ARCH / 5, max_seconds=1e-4)


def test_measurements_as_users_hold_them():
    values = ARCH / 5 + 1e-4 * WHITE
    state, expected = torch.get_rng_state(), ff.fit(rod, {"k": 1.0}, X, values, noise=1e-4)
    for convert in (list, lambda a: a[:, None], torch.tensor, np.ma.array):
        result = ff.fit(rod, {"k": np.int64(1)}, convert(X), convert(values), noise=[1e-4] * 20)
        assert result.parameters == expected.parameters
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"values": np.where(X > 0.93, np.nan, X)}, ValueError, "values is not finite: row 19"),
        ({"values": []}, ValueError, "values is empty"),
        ({"values": np.ones((4, 5))}, ValueError, r"values must have shape \[N\]"),
        ({"x": X[1:]}, ValueError, "x has 19 rows for 20 values"),
        ({"x": X + 1}, ValueError, "outside"),
        ({"t": X}, TypeError, "steady"),
        ({"make_problem": slab, "start": {"h": 1}}, TypeError, "t is missing"),
        ({"make_problem": slab, "start": {"h": 1}, "t": 2 * X}, ValueError, "t is outside"),
        ({"noise": 0}, ValueError, "noise .* must be positive"),
        ({"start": [1.0]}, TypeError, "start must be a dict"),
        ({"start": {}}, ValueError, "start must name"),
        ({"start": {"k": math.nan}}, ValueError, r"start\['k'\]"),
        ({"start": {"kappa": 1}}, TypeError, "kappa"),
        ({"bounds": {"h": (0, 1)}}, ValueError, "bounds names 'h'"),
        ({"bounds": {"k": (2, 1)}}, ValueError, "low < high"),
        ({"bounds": {"k": (2, None)}}, ValueError, "outside its bounds"),
        ({"make_problem": lambda k: k}, TypeError, "must return a Diffusion"),
        ({"make_problem": rod()}, TypeError, "must be a function"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        ff.fit(**{"make_problem": rod, "start": {"k": 1}, "x": X, "values": ARCH} | change)
