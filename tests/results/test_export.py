"""VTK files, read back and compared with the exact solutions."""

import os
from xml.etree import ElementTree

import meshio
import numpy as np
import pytest
from samples import SAMPLES, saved
from scipy.special import erf

import fosls_fast as ff
from fosls_fast._results.field import Accuracy


@pytest.mark.parametrize("suffix", [".vtu", ".vtk"])
@pytest.mark.parametrize("name, cell", [("rod", "line"), ("cavity", "tetra"), ("network", "line")])
def test_a_file_holds_u_and_the_flux(name, cell, suffix, tmp_path):
    solution, path = saved(name), tmp_path / f"u{suffix}"
    solution.write(path, resolution=8)
    mesh, d = meshio.read(path), solution.layout.domain.dimension
    x, t = mesh.points[:, :d], solution.duration
    assert [block.type for block in mesh.cells] == [cell]
    np.testing.assert_allclose(mesh.point_data["u"].ravel(), solution(x, t), atol=1e-6)
    np.testing.assert_allclose(mesh.point_data["flux"][:, :d], solution.flux(x, t), atol=1e-6)
    assert mesh.point_data["flux"].shape == (len(x), 3) and not mesh.point_data["flux"][:, d:].any()


def test_a_legacy_file_has_types_that_paraview_reads(tmp_path):
    saved("inclusion").write(path := tmp_path / "u.vtk", resolution=8)
    assert b"vtktype" not in path.read_bytes()
    assert set(meshio.read(path).cell_data["region"][0]) == {0, 1}


def test_the_flux_jumps_at_an_interface(tmp_path):
    saved("inclusion").write(tmp_path / "u.vtu", resolution=32)
    mesh = meshio.read(tmp_path / "u.vtu")
    regions, cells = mesh.cell_data["region"][0], mesh.cells_dict["triangle"]
    for region, inwards in (0, 1 + 1e-9), (1, 1 - 1e-9):
        own = np.unique(cells[regions == region])
        u, flux = SAMPLES["inclusion"].exact(mesh.points[own, :2] * inwards)
        np.testing.assert_allclose(mesh.point_data["u"][own], u, atol=1e-3)
        np.testing.assert_allclose(mesh.point_data["flux"][own, :2], flux, atol=1e-2)


def test_a_singular_corner_gets_values_like_those_round_it(tmp_path):
    walls = {"ymax": ff.Dirichlet(1), "rest": ff.Dirichlet(0)}
    solution = ff.solve(ff.Diffusion(ff.Box([0, 0], [1, 1]), 1, boundary=walls), 1e-3)
    solution.write(tmp_path / "u.vtu", resolution=20)
    data = meshio.read(tmp_path / "u.vtu").point_data
    assert 10 < abs(data["flux"]).max() < 1e3 and abs(data["u"] - 0.5).max() < 0.51


def frames(path):
    entries = ElementTree.parse(path).getroot().findall("Collection/DataSet")
    return {float(each.get("timestep")): path.with_name(each.get("file")) for each in entries}


@pytest.mark.parametrize("t, times", [(None, np.linspace(0, 1, 21)), ((1, 0.25, 1), [0.25, 1])])
def test_a_time_series(t, times, tmp_path):
    saved("rod").write(path := tmp_path / "R&D <'ü'>.v2.pvd", t, resolution=10)
    assert list(frames(path)) == list(times) and len(os.listdir(tmp_path)) == 1 + len(times)
    for time, frame in frames(path).items():
        mesh = meshio.read(frame)
        u = SAMPLES["rod"].exact(mesh.points[:, :1], np.full(len(mesh.points), time))[0]
        np.testing.assert_allclose(mesh.point_data["u"], u, atol=1e-3)


def test_a_series_dwells_on_a_transient_that_is_soon_over(tmp_path):
    rod = ff.Interval(0, np.pi)
    problem = ff.Heat(rod, 1, boundary=ff.Dirichlet(0), initial=np.sin, duration=1e4)
    ff.solve(problem, 1e-2).write(tmp_path / "u.pvd", resolution=4)
    times = np.array(list(frames(tmp_path / "u.pvd")))
    assert ((times > 0.1) & (times < 3)).sum() > 10 and times[-1] == 1e4


def test_a_series_of_a_quench_starts_from_the_initial_data(tmp_path):
    problem = ff.Heat(ff.Interval(0, 1), 1, boundary=ff.Dirichlet(0), initial=1, duration=0.2)
    ff.solve(problem, 1e-3).write(tmp_path / "u.pvd", resolution=50)
    (start, first), (time, second), *_ = sorted(frames(tmp_path / "u.pvd").items())
    assert start == 0
    np.testing.assert_allclose(meshio.read(first).point_data["u"], 1, atol=1e-6)
    mesh = meshio.read(second)
    depth = np.minimum(mesh.points[:, 0], 1 - mesh.points[:, 0])
    np.testing.assert_allclose(mesh.point_data["u"], erf(depth / (2 * time**0.5)), atol=1e-2)


def test_a_refused_flux_is_left_out(tmp_path):
    field = saved("inclusion").field
    solution = ff.Solution(field, field.mosaic.layout, None, Accuracy(0, 1, 0, "undetermined"))
    solution.write(tmp_path / "u.vtu", resolution=4)
    assert list(meshio.read(tmp_path / "u.vtu").point_data) == ["u"]


def test_a_failed_series_loses_nothing(tmp_path, monkeypatch):
    saved("rod").write(tmp_path / "u.pvd", [0.1, 0.2], resolution=4)
    before, write = {file: file.read_bytes() for file in tmp_path.iterdir()}, meshio.Mesh.write

    def fail_later(mesh, path, *arguments):
        if path.stem.endswith("1"):
            raise OSError("no space left")
        write(mesh, path, *arguments)

    monkeypatch.setattr(meshio.Mesh, "write", fail_later)
    with pytest.raises(OSError, match="no space"):
        saved("rod").write(tmp_path / "u.pvd", [0.3, 0.4])
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "name, file, arguments, error, message",
    [
        ("rod", "u.csv", {}, ValueError, "must end in"),
        ("rod", "u.vtu", {"t": [0, 1]}, ValueError, "u.pvd"),
        ("rod", "u.pvd", {"t": []}, ValueError, "t is empty"),
        ("rod", "u.vtu", {"t": 2}, ValueError, "outside the span"),
        ("cavity", "u.pvd", {}, ValueError, "steady"),
        ("cavity", "u.vtu", {"t": 0}, TypeError, "steady"),
        ("cavity", "u.vtu", {"resolution": 0}, ValueError, "resolution"),
        ("cavity", "u.vtu", {"resolution": 10**4}, ValueError, "lower resolution"),
    ],
)
def test_bad_arguments(name, file, arguments, error, message, tmp_path):
    with pytest.raises(error, match=message):
        saved(name).write(tmp_path / file, **arguments)
    assert not os.listdir(tmp_path)
