"""Pictures show the right values in the right places."""

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from samples import SAMPLES, saved

import fosls_fast as ff
from fosls_fast._results.field import Accuracy


def colours(ax, points):
    """The RGBA that is drawn at points in the data's coordinates."""
    (canvas := FigureCanvasAgg(ax.figure)).draw()
    column, row = ax.transData.transform(points).astype(int).T
    return np.asarray(canvas.buffer_rgba())[::-1][row, column] / 255


def assert_shows(ax, points, values):
    np.testing.assert_allclose(colours(ax, points), ax.collections[0].to_rgba(values), atol=0.04)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_a_map_of_u(ax):
    assert saved("inclusion").plot(ax=ax, cmap="gray", vmin=-2) is ax
    x = np.array([[-0.8, 0.3], [0.1, 0.2], [0.7, -0.6]])
    assert_shows(ax, x, SAMPLES["inclusion"].exact(x)[0])
    assert ax.collections[0].norm.vmin == -2 and (colours(ax, [[0.9, 0.9]]) == 1).all()


@pytest.mark.parametrize(
    "what, style, least",
    [
        ("u", {"vmin": -2, "vmax": None}, -2),
        ("flux", {"norm": "log", "vmin": 0.01}, 0.01),
        ("residual", {"vmin": 0}, 0),
    ],
)
def test_colour_limits_as_matplotlib_takes_them(what, style, least, ax):
    saved("inclusion").plot(what, ax=ax, resolution=8, **style)
    assert ax.collections[0].norm.vmin == least


def test_a_map_of_the_flux(ax):
    saved("inclusion").plot("flux", ax=ax)
    image, arrows = ax.collections
    flux = SAMPLES["inclusion"].exact(arrows.XY)[1]
    angles = np.angle((arrows.U + 1j * arrows.V) / (flux @ [1, 1j]))
    assert abs(angles).max() < 1e-2 and image.get_array().max() == pytest.approx(5 / 3, rel=1e-2)


def test_a_slice_masks_the_hole(ax):
    saved("cavity").plot(x=0.3, ax=ax)
    x = np.array([[0.3, 0.45, 0.1], [0.3, -0.7, 0.8]])
    assert_shows(ax, x[:, 1:], SAMPLES["cavity"].exact(x)[0])
    assert (colours(ax, [[0.3, 0.2]]) == 1).all()
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_title()) == ("y", "z", "x = 0.3")


@pytest.mark.parametrize("name", ["rod", "network"])
def test_space_time(name, ax):
    saved(name).plot(ax=ax, cmap="gray")
    points = np.array([[0.2, 0.1], [1.0, 0.3], [0.5, 0.9]])
    assert_shows(ax, points, SAMPLES[name].exact(points[:, :1], points[:, 1])[0])


@pytest.mark.parametrize("what", ["u", "flux"])
def test_profiles(what, ax):
    saved("rod").plot(what, t=np.array([0.25, 1], dtype=np.float32), ax=ax)
    assert legend(ax) == ["t = 0.25", "t = 1"]
    for line, t in zip(ax.lines, [0.25, 1], strict=True):
        x, y = line.get_data()
        exact = SAMPLES["rod"].exact(x[:, None], np.full(len(x), t))[what == "flux"]
        np.testing.assert_allclose(y, exact.ravel(), atol=1e-3)


def test_a_curve_breaks_at_a_hole_but_not_at_an_interface(ax):
    rods, part = ff.Interval(0, 3) - ff.Interval(1, 2), ff.Material(ff.Interval(0, 0.5), 4)
    ff.solve(ff.Diffusion(rods, 1, 1, boundary=ff.Dirichlet(0), materials=part)).plot(ax=ax)
    x = ax.lines[0].get_xdata()
    (gap,) = np.flatnonzero(np.isnan(x))
    assert (x[gap - 1], x[gap + 1]) == (1, 2) and (np.diff(np.delete(x, gap)) >= 0).all()


@pytest.mark.parametrize("name", SAMPLES)
def test_the_residual_is_there_after_loading(name, ax):
    solution = saved(name)
    shown = solution.plot("residual", ax=ax).collections[0].get_array()
    assert np.isin(shown, np.concatenate([r.values.flatten() for r in solution.residuals])).all()


def test_the_residual_shows_where_the_solution_fails(ax):
    def peak(x):
        return (-100 * (x[:, 0] - 0.8) ** 2).exp()

    loss = ff.FoslsLoss(ff.Diffusion(ff.Interval(0, 1), 1, peak, boundary=ff.Dirichlet(0)), 64)
    net = ff.MLP([loss.inputs, 4, loss.outputs]).requires_grad_(False)
    net[-1].weight.zero_(), net[-1].bias.zero_()  # so the residual is the source
    x, y = loss.solution(net).plot("residual", ax=ax).lines[0].get_data()
    assert x[y.argmax()] == pytest.approx(0.8, abs=0.01)


def test_a_new_figure_leaves_other_figures_and_settings_alone():
    settings, other = dict(matplotlib.rcParams), pyplot.subplots()[1]
    ax = saved("inclusion").plot(resolution=8)
    assert ax.figure is not other.figure and not other.has_data()
    assert dict(matplotlib.rcParams) == settings
    pyplot.close("all")


def test_sides_and_materials(ax):
    names = ["_inlet", r"$\wrong or 5$", "wall", "wall"]
    part = ff.Polygon([(0, 0), (2, 0), (2, 1), (0, 1)], sides=names)
    sides = {"_inlet": ff.Dirichlet(0), "rest": ff.Neumann(0)}
    materials = [ff.Material(ff.Disk([1, 0.5], 0.3), 2)]
    ff.plot(ff.Diffusion(part, 1, boundary=sides, materials=materials), ax=ax)
    assert legend(ax) == [
        "_inlet: Dirichlet",
        f"{names[1]}: Neumann",
        "wall: Neumann",
        "material 0",
    ]
    handles = ax.get_legend().legend_handles
    expected = [matplotlib.colors.to_rgba(handles[0].get_color()), handles[3].get_facecolor()]
    np.testing.assert_allclose(colours(ax, [[1, 0], [1, 0.5]]), expected, atol=0.01)


@pytest.mark.parametrize(
    "domain, sides",
    [
        (ff.Interval(0, 1) - ff.Interval(0.2, 0.3), ["xmin", "xmax", "hole1"]),
        (ff.Ball([0, 0, 0], 1) - ff.Box([0, 0, -1], [1, 1, 1], "notch"), ["sphere", "notch"]),
        (ff.Box([0] * 3, [1] * 3, "wall") - ff.Box([-1, -1, 0.4], [2, 2, 0.6]), ["wall"]),
    ],
)
def test_the_sides_of_rods_and_slices(domain, sides, ax):
    assert legend(ff.plot(domain, ax=ax)) == sides


def test_a_long_legend_is_shortened(ax):
    turns = np.arange(100) * np.pi / 50
    ff.plot(ff.Polygon(np.stack([np.cos(turns), np.sin(turns)], 1)), ax=ax)
    assert legend(ax)[-2:] == ["edge9", "and 90 more sides"]


def test_loss_curves(ax):
    ff.History([1.0, 0.1, 1e-6], "tol", None, 1.0).plot(ax, label="small")
    assert ax.lines[0].get_ydata().tolist() == [1.0, 0.1, 1e-6]
    assert ax.get_yscale() == "log" and legend(ax) == ["small"]


def test_a_refused_flux_is_not_drawn():
    rod = saved("rod")
    with pytest.raises(ff.NotConverged, match="undetermined"):
        ff.Solution(rod.field, rod.layout, 1.0, Accuracy(0, 1, 0, "undetermined")).plot("flux")


@pytest.mark.parametrize(
    "name, arguments, error, message",
    [
        ("rod", {"what": "heat"}, ValueError, "what must be"),
        ("rod", {"t": 1.5}, ValueError, "outside the span"),
        ("rod", {"x": 0.5}, TypeError, "not 3-D"),
        ("inclusion", {"t": 0}, TypeError, "steady"),
        ("inclusion", {"ax": [None]}, TypeError, "ax must be"),
        ("cavity", {"x": 0, "y": 0}, TypeError, "one of x, y and z"),
        ("cavity", {"z": 2}, ValueError, "z must be from -1 to 1"),
    ],
)
def test_bad_arguments_open_no_figure(name, arguments, error, message):
    with pytest.raises(error, match=message):
        saved(name).plot(**arguments)
    assert not pyplot.get_fignums()
