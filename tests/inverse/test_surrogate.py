"""Surrogates against exact solutions, at values that they have not seen."""

import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from families import ROD, SQUARE, aquifer, bar, block, channel, cooling, mound, slab, swell, wave

import fosls_fast as ff

X = np.linspace(0, 1, 201)


def error(u, exact):
    return np.sqrt(np.mean((u.numpy() - exact) ** 2)) / exact.std()


def rod(k=1.0, q=1.0, h=1.0):
    """At 300 on the left, heated within, and cooled by air at 300 on the right."""
    return ff.Diffusion(ROD, k, q, boundary={"xmin": ff.Dirichlet(300), "xmax": ff.Robin(h, 300)})


def arch(x, k=1.0, q=1.0, h=1.0):
    return 300 + q / k * x * ((k + h / 2) / (k + h) - x / 2)


@pytest.fixture(scope="module")
def model():
    return ff.surrogate(rod, {"k": (1, 100), "q": (-2, 5)}, 1e-6)


@pytest.fixture(scope="module")
def transient():
    return ff.surrogate(slab, {"h": (1, 3)}, 1e-3)


@pytest.mark.parametrize(
    "ranges",
    [
        {"k": (1, 1e6)},
        pytest.param({"k": (1, 1e6), "angle": (0, math.pi / 2)}, marks=pytest.mark.slow),
    ],
)
def test_anisotropy_and_field_angle(ranges):
    model = ff.surrogate(lambda k, angle=0.5: channel(k, angle), ranges)
    rng = np.random.default_rng(0)
    x = rng.random((1000, 2))
    for k in [1, 1e6, *10 ** rng.uniform(0, 6, 200)]:
        angle = {"angle": rng.uniform(0, math.pi / 2)} if "angle" in ranges else {}
        assert error(model(x, k=k, **angle), wave(x, k, angle.get("angle", 0.5))) < 1e-4
    assert model.error_estimate < 1e-4


@pytest.mark.parametrize(
    ("name", "low", "high"), [("k", 1e-4, 1e4), ("h", 0, 1e6), ("q", 0, 1e9), ("q", -1e5, -1e-2)]
)
def test_the_error_is_relative_over_many_decades(name, low, high):
    model = ff.surrogate(rod, {name: (low, high)})
    for value in np.geomspace(low or 1e-9 * high, high, 60):
        assert error(model(X, **{name: value}), arch(X, **{name: value})) < 1e-4


def test_three_parameters():
    model = ff.surrogate(rod, {"k": (1, 3), "q": (0, 10), "h": (0.5, 2)}, 1e-3)
    for k, power, h in np.random.default_rng(0).uniform([1, -6, 0.5], [3, 1, 2], (100, 3)):
        assert error(model(X, k=k, q=10**power, h=h), arch(X, k, 10**power, h)) < 1e-3


def test_a_nonlinear_problem():
    def problem(b):
        ends = {"xmin": ff.Dirichlet(0), "xmax": ff.Dirichlet(1)}
        return ff.Diffusion(ROD, ff.Nonlinear(lambda x, u: 1 + b * u), boundary=ends)

    model = ff.surrogate(problem, {"b": (0, 10)})
    for b in (0.01, 0.7, 4.2, 10):
        assert error(model(X, b=b), (np.sqrt(1 + b * (2 + b) * X) - 1) / b) < 1e-4


def test_a_corner_whose_exponent_changes():
    """Stretched by the conductivity, a wedge of three right angles keeps u = Im z^(2/3)."""
    shape = ff.Polygon([(-1, -1), (0, -1), (0, 0), (1, 0), (1, 1), (-1, 1)])

    def exact(x, k):
        z = np.asarray(x) @ [1, 1j / np.sqrt(k)]
        return abs(z) ** (2 / 3) * np.sin(2 / 3 * ((np.angle(z) + 0.5) % (2 * np.pi) - 0.5))

    def problem(k):
        return ff.Diffusion(shape, [[1, 0], [0, k]], boundary=ff.Dirichlet(lambda x: exact(x, k)))

    model, x = ff.surrogate(problem, {"k": (0.5, 2)}), ff.sample(shape, 5000).numpy()
    for k in (0.5, 0.83, 1.9):
        assert error(model(x, k=k), exact(x, k)) < 1e-4


def test_an_inclusion_over_six_decades():
    def exact(x, k):
        x = np.asarray(x) - 0.5
        outside = 0.04 / np.maximum((x**2).sum(1), 0.04)
        return x[:, 0] * (1 + outside * (1 - k) / (1 + k))

    def problem(k):
        disc = ff.Material(ff.Disk([0.5, 0.5], 0.2), conductivity=k)
        walls = ff.Dirichlet(lambda x: exact(x, k))
        return ff.Diffusion(SQUARE, 1, boundary=walls, materials=[disc])

    model, x = ff.surrogate(problem, {"k": (1e-3, 1e3)}, 1e-3), ff.sample(SQUARE, 3000).numpy()
    for k in np.geomspace(1e-3, 1e3, 17):
        assert error(model(x, k=k), exact(x, k)) < 1e-3


@pytest.mark.slow
def test_a_nonlinear_transient():
    x, t = np.random.default_rng(0).random((2, 1000))
    model = ff.surrogate(aquifer, {"k": (0.5, 2)}, 1e-3)
    assert error(model(x, t, k=0.77), mound(x[:, None], t, 0.77)) < 1e-3


@pytest.mark.slow
def test_a_transient_in_the_plane():
    x, y, t = np.random.default_rng(0).uniform(1e-4, 1, (3, 1000))
    u = ff.surrogate(bar, {"h": (1, 3)}, 1e-3)(np.c_[x, y], t, h=1.7)
    assert error(u, cooling(x, t, 1.7) * cooling(y, t, 1.7)) < 1e-3


def test_a_problem_in_space():
    x = np.random.default_rng(0).random((1000, 3))
    assert error(ff.surrogate(block, {"k": (1, 9)}, 1e-3)(x, k=2.3), swell(x, 2.3)) < 1e-3


def test_a_transient(transient):
    x, s, h = np.random.default_rng(0).random((3, 400))
    for t in (s, 1e-4**s):
        assert error(transient(x, t, h=1.7), cooling(x, t, 1.7)) < 1e-3
    assert error(transient(X, t=0.3, h=3), cooling(X, 0 * X + 0.3, 3)) < 2e-3
    each = [transient(*point, h=1 + 2 * value) for *point, value in zip(x, s, h, strict=True)]
    torch.testing.assert_close(transient(x, s, h=1 + 2 * h), torch.cat(each), rtol=0, atol=1e-7)
    assert transient([], [], h=2).shape == (0,)


@pytest.mark.parametrize("k", [1.0, 7.3, 100.0])
def test_derivatives(model, k):
    values = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in (k, 2.0)]
    found, exact = (
        torch.autograd.grad(u.sum(), values, create_graph=True)
        for u in (model(X, k=values[0], q=values[1]), arch(torch.tensor(X), *values))
    )
    torch.testing.assert_close(found, exact, rtol=1e-4, atol=0)
    found, exact = (torch.autograd.grad(slopes[0], values) for slopes in (found, exact))
    torch.testing.assert_close(found, exact, rtol=2e-3, atol=0)


def test_a_value_for_each_point(model):
    k = torch.linspace(1, 100, len(X), requires_grad=True)  # float32, as users have it
    u, exact = model(X, k=k, q=3), arch(torch.tensor(X), k.double(), 3)
    torch.testing.assert_close(u, exact, rtol=0, atol=1e-5)
    found, exact = (torch.autograd.grad(v.sum(), k)[0] for v in (u, exact))
    torch.testing.assert_close(found, exact, rtol=1e-3, atol=1e-8)
    sweep = model(0.5, k=[1, 10, 100], q=np.float32(3))
    np.testing.assert_allclose(sweep, arch(0.5, np.array([1, 10, 100]), 3), rtol=0, atol=1e-5)


def test_a_derivative_in_a_transient(transient):
    h, t = torch.tensor(2.0, requires_grad=True), np.linspace(0.1, 1, len(X))
    transient(X, t, h=h).sum().backward()
    exact = (cooling(X, t, 2.001) - cooling(X, t, 1.999)).sum() / 0.002
    assert h.grad.item() == pytest.approx(exact, rel=1e-2)


def test_files(model, transient, tmp_path):
    for saved, query in (model, {"k": 23.0, "q": 1}), (transient, {"t": X, "h": 2.5}):
        saved.save(path := tmp_path / "model.safetensors")
        loaded = ff.load(path)
        assert torch.equal(loaded(X, **query), saved(X, **query))
        assert (loaded.ranges, repr(loaded)) == (saved.ranges, repr(saved))
    with pytest.raises(ValueError, match="coefficients do not fit the slabs"):
        piece = dataclasses.replace(transient.pieces[0], slabs=None)
        dataclasses.replace(transient, pieces=(piece,)).save(path)


@pytest.mark.parametrize(
    ("x", "values", "error", "message"),
    [
        (X, {"k": 101.0, "q": 1}, ValueError, "k = 101.0 is outside the surrogate's range"),
        (X, {"k": X, "q": 1}, ValueError, "k = 0.0 is outside"),
        (X, {"k": 2, "q": math.nan}, ValueError, "q = nan"),
        (X, {"k": [1, 2], "q": 1}, ValueError, r"k must be a number or \[201\]"),
        (X, {"k": 2}, TypeError, r"model\(x, k=, q=\)"),
        (X, {"k": 2, "q": 1, "h": 1}, TypeError, "'h'"),
        (X, {"k": 2, "q": 1, "t": 1}, TypeError, "steady"),
        (X + 1, {"k": 2, "q": 1}, ValueError, "outside Interval"),
    ],
)
def test_bad_queries(model, x, values, error, message):
    with pytest.raises(error, match=message):
        model(x, **values)


def longer(length):
    return ff.Diffusion(ff.Interval(0, length), 1, 1, boundary=ff.Dirichlet(0))


@pytest.mark.parametrize(
    ("make_problem", "ranges", "error", "message"),
    [
        (longer, {"length": (1, 2)}, ValueError, "changes the domain"),
        (rod, {"k": (2, 1)}, ValueError, "low < high"),
        (rod, {"k": 2}, ValueError, r"must be \(low, high\)"),
        (rod, {"k": (1, math.inf)}, ValueError, "finite"),
        (rod, {"k": (0, 1)}, ValueError, "at k = 0"),
        (rod, dict.fromkeys("abcd", (1, 2)), ValueError, "1 to 3 parameters"),
        (rod, {"kappa": (1, 2)}, TypeError, "kappa"),
    ],
)
def test_bad_families(make_problem, ranges, error, message):
    with pytest.raises(error, match=message):
        ff.surrogate(make_problem, ranges)


def test_running_out_of_time():
    with pytest.raises(ff.NotConverged, match="max_seconds"):
        ff.surrogate(rod, {"k": (1, 2)}, max_seconds=1e-4)


def test_a_jump_in_a_parameter_is_kept_sharp():
    model = ff.surrogate(lambda a: rod(h=1 + (a > 1.37)), {"a": (1, 2)})
    for a, h in (1, 1), (1.3699999, 1), (1.3700001, 2), (2, 2):
        assert error(model(X, a=a), arch(X, h=h)) < 1e-4


def test_a_file_of_version_1_opens_and_saves_again(tmp_path):
    old = ff.load(Path(__file__).parents[1] / "results/saved/v1-surrogate.safetensors")
    old.save(tmp_path / "model")
    x, t = np.random.default_rng(0).random((2, 400))
    for model in old, ff.load(tmp_path / "model"):
        assert model.ranges == {"h": (1, 3)} and model.error_estimate < 1e-2 < model.solves
        assert error(model(x, t, h=1.7), cooling(x, t, 1.7)) < 1e-2
