"""Gridded and Scattered, against exact functions and SciPy's own interpolators."""

import pickle

import numpy as np
import pytest
import torch
from scipy.interpolate import PchipInterpolator, RegularGridInterpolator

import fosls_fast as ff

X, Y = np.linspace(0, 1, 6), np.linspace(0, 2, 5)
CORNERS = np.array([[0.0, 0], [1, 0], [0, 1], [1, 1]])


def on_grid(function, *axes):
    return function(np.stack(np.meshgrid(*axes, indexing="ij"), -1))


def plane(x):
    return 3 + x @ np.array([1.0, -0.5, 0.25, 2])[: x.shape[-1]]


def cloud(d, n=60):
    corners = np.array(list(np.ndindex(*[2] * d)), dtype=float)
    return np.concatenate([corners, np.random.default_rng(0).random((n, d))])


@pytest.mark.parametrize("d", [1, 2, 3, 4])
@pytest.mark.parametrize("method", [None, "linear", "cubic"])
def test_grid_reproduces_a_plane_whatever_the_order_and_scale_of_its_axes(d, method):
    rng = np.random.default_rng(d)
    scale, shift = np.array([1e-9, 1e9, 1, 1e3])[:d], np.array([0, 0, 1e3, 0])[:d]
    axes = [X[::-1], rng.permutation(X), np.array([0, 1.0]), X[[0, 1, 5]]][:d]
    scaled = [s * axis + c for s, axis, c in zip(scale, axes, shift, strict=True)]
    x = cloud(d)
    data = ff.Gridded(scaled, on_grid(plane, *axes), method)
    np.testing.assert_allclose(data(x * scale + shift), plane(x), rtol=1e-12)


@pytest.mark.parametrize("method", ["linear", "nearest"])
def test_grid_agrees_with_scipy(method):
    values, x = np.random.default_rng(0).normal(size=(6, 5)), cloud(2) * [1, 2]
    expected = RegularGridInterpolator((X, Y), values, method)(x)
    np.testing.assert_allclose(ff.Gridded([X, Y], values, method)(x), expected, atol=1e-14)


def test_default_on_a_line_is_scipys_pchip():
    x, y = np.random.default_rng(0).random((2, 12))
    at, order = np.linspace(x.min(), x.max(), 99), np.argsort(x)
    for data in ff.Gridded(x, y), ff.Scattered(x, y):
        np.testing.assert_allclose(data(at), PchipInterpolator(x[order], y[order])(at), atol=1e-13)
        np.testing.assert_array_equal(data.knots[0], x[order][1:-1])


def test_default_interpolates_smoothly_and_stays_within_each_cell():
    values = 10 ** np.random.default_rng(0).uniform(-20, 0, (6, 5))
    data, x = ff.Gridded([X, Y], values), cloud(2, 5000)[4:] * [1, 2]
    np.testing.assert_allclose(
        on_grid(lambda p: data(p.reshape(-1, 2)), X, Y), values.ravel(), atol=1e-15
    )
    i, j = np.searchsorted(X, x[:, 0]), np.searchsorted(Y, x[:, 1])
    corners = np.array([values[i - a, j - b] for a in (0, 1) for b in (0, 1)])
    assert (data(x) >= corners.min(0)).all()
    assert (data(x) <= corners.max(0)).all()
    for axis, knot in (0, X[2]), (1, Y[1]):
        x[:, axis], step = knot, 1e-8 * np.eye(2)[axis]
        assert np.abs(data(x + step) - 2 * data(x) + data(x - step)).max() < 1e-5 * 1e-8


def test_cubics_converge_fast_and_keep_positive_data_positive():
    def wave(x):
        return np.sin(3 * x[..., 0] + x[..., 1])

    axis, x = np.linspace(0, 1, 41), cloud(2, 2000)
    smooth = ff.Gridded([axis, axis], on_grid(wave, axis, axis), "cubic")
    assert np.abs(smooth(x) - wave(x)).max() < 2e-6

    def step(x):
        return np.where(x[..., 0] < 0.5, 1e-6, 1.0)

    assert ff.Gridded([X, X], on_grid(step, X, X), "cubic")(x).min() > 0
    assert ff.Scattered(cloud(2), step(cloud(2)), "cubic")(x).min() > 0


def test_matrices_stay_positive_definite():
    angles = np.random.default_rng(0).uniform(0, np.pi, (6, 6))
    b = np.stack([np.cos(angles), np.sin(angles)], -1)
    matrices = 1e-6 * np.eye(2) + b[..., None] * b[..., None, :]
    sites = on_grid(lambda x: x.reshape(-1, 2), X, X)
    for data in ff.Gridded([X, X], matrices), ff.Scattered(sites, matrices.reshape(-1, 2, 2)):
        assert np.linalg.eigvalsh(data(cloud(2, 2000))).min() > 0
        np.testing.assert_allclose(data(sites), matrices.reshape(-1, 2, 2), atol=1e-11)


@pytest.mark.parametrize("d", [1, 2, 3, 4])
def test_scattered_reproduces_a_plane_on_badly_scaled_columns(d):
    scale, x = np.array([1e-9, 1e9, 1, 1e3])[:d], cloud(d, 500)[::-1].copy()
    x[:200, 0] = 1 + 1e-7  # on the hull, but for rounding
    data = ff.Scattered(cloud(d) * scale, plane(cloud(d)))
    np.testing.assert_allclose(data(x * scale), plane(x), rtol=1e-6)


@pytest.mark.parametrize("method", ["linear", "nearest", "cubic"])
def test_scattered_covers_its_hull_and_no_more(method):
    data = ff.Scattered(CORNERS[:3], [2, 2, 2], method)
    s = np.linspace(0, 1, 101)
    np.testing.assert_allclose(data(np.stack([s, 1 - s], 1).astype(np.float32)), 2)
    assert data(np.empty((0, 2))).shape == (0,)
    with pytest.raises(ValueError, match=r"does not cover the point \[0.5, 0.501\]"):
        data([[0.1, 0.1], [0.5, 0.501]])


def test_time_is_the_last_coordinate_if_there_is_one():
    x, t = torch.tensor([[0.3], [0.9]], dtype=torch.float64), torch.tensor([0.5, 1.0])
    moving = [ff.Gridded([X, Y], on_grid(plane, X, Y)), ff.Scattered(CORNERS, plane(CORNERS))]
    for data in moving:
        torch.testing.assert_close(data(x, t), 3 + x[:, 0] - 0.5 * t)
        torch.testing.assert_close(data(x, 1), 2.5 + x[:, 0])
        with pytest.raises(ValueError, match="no time"):
            data(x)
    torch.testing.assert_close(ff.Gridded([X], 2 * X)(x, t + 100), 2 * x[:, 0])
    series = ff.Gridded([0, 10], [300, 400], time=True)
    for points in x, x.repeat(1, 3):
        torch.testing.assert_close(series(points, t), 300 + 10 * t.double())


def test_data_as_users_type_them():
    clean = ff.Gridded([np.array([0, 0.1, 0.7])], np.array([1.0, 2, 4]))([0.05, 0.7])
    for axes, values in [
        ((0, 0.1, 0.7), [1, 2, 4]),
        (torch.tensor([0, 0.1, 0.7]), torch.tensor([[1.0], [2], [4]], requires_grad=True)),
        ([np.ma.array([0, 0.1, 0.7], dtype=np.float32)], np.ma.array([1, 2, 4])),
    ]:
        data = pickle.loads(pickle.dumps(ff.Gridded(axes, values)))
        np.testing.assert_array_equal(data([0.05, 0.7]), clean)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ff.Gridded([X, Y], np.ones((5, 6))), "transpose"),
        (lambda: ff.Gridded(np.meshgrid(X, Y), np.ones((5, 6))), "meshgrid"),
        (lambda: ff.Gridded([0, 1, 1], [1, 2, 3]), "duplicate 1.0"),
        (lambda: ff.Gridded([0, np.nan], [1, 2]), r"axes\[0\] has 1 NaN"),
        (lambda: ff.Gridded([0, 1], [1, np.nan]), "values has 1 NaN"),
        (lambda: ff.Gridded([0, 1], np.ma.array([1, -9999], mask=[0, 1])), "masked"),
        (lambda: ff.Gridded([0, 1], [1, 2], "spline"), "method"),
        (lambda: ff.Gridded([0, 1], [1, 2])([1.001]), "does not cover"),
        (lambda: ff.Gridded([0, 1], [1, 2])([np.nan]), "does not cover"),
        (lambda: ff.Gridded([0, 1], [1, 2])(CORNERS, 0.0), "time=True"),
        (lambda: ff.Gridded([0, 1], [1, 2], time=True)(CORNERS, [0, 1]), "t must be"),
        (lambda: ff.Scattered(cloud(2).T, plane(cloud(2))), "Transpose"),
        (lambda: ff.Scattered(CORNERS[[0, 1, 2, 1]], np.ones(4)), r"duplicate \[1.0, 0.0\]"),
        (lambda: ff.Scattered(CORNERS, np.ones(3)), r"shape \[4\]"),
        (lambda: ff.Scattered([[0, 0], [1, 1], [2, 2]], np.ones(3)), "in a line"),
        (lambda: ff.Scattered([[0, 0], [0, 1], [0, 2]], np.ones(3)), "in a line"),
        (lambda: ff.Scattered(np.zeros((50_001, 4)), np.ones(50_001)), "limit"),
    ],
)
def test_bad_data_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
