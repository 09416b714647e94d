"""Saving and loading: the same answers, in any process and from any earlier release."""

import dataclasses
import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import SAMPLES, SAVED, query, saved, solved, trained

import fosls_fast as ff
from fosls_fast._results import codec, files
from fosls_fast._results.field import Accuracy
from fosls_fast._results.load import CONTENT
from fosls_fast._results.solution import SOLUTION

ROOT = Path(__file__).parents[2]
SQUARE = ff.Box([0, 0], [1, 1])


def assert_survives(solution, path):
    solution.save(path)
    state = torch.random.get_rng_state()
    loaded, (x, t) = ff.load(path), query(solution)
    assert torch.equal(torch.random.get_rng_state(), state)
    assert torch.equal(loaded(x, t), solution(x, t))
    assert torch.equal(loaded.flux(x, t), solution.flux(x, t))
    side, end = solution.layout.domain.sides[0], solution.duration
    assert loaded.outflow(side, end) == solution.outflow(side, end)
    assert loaded.accuracy == solution.accuracy and repr(loaded) == repr(solution)
    for ours, theirs in zip(loaded.residuals, solution.residuals, strict=True):
        assert torch.equal(ours.values, theirs.values)
    loaded.save(again := path.with_name("again"))
    assert files.unpack(again)[0] == files.unpack(path)[0]


def unassessed(solution):
    """The same network with estimates of no meaning, which spares a solve."""
    parts = solution.field, solution.layout, solution.duration
    return ff.Solution(*parts, Accuracy(0.1, 0.2, 0.3), solution.residuals)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_solution_survives(name, tmp_path):
    assert_survives(solved(name), tmp_path / "u.safetensors")


def test_islands_survive(tmp_path):
    bars = [ff.Material(ff.Polygon([(0, 0.2), (1, 0.5), (1, 0.6), (0, 0.3)]), conductivity=9)]
    problem = ff.Diffusion(SQUARE, 1, boundary=ff.Dirichlet(lambda x: x[:, 1]), materials=bars)
    assert_survives(ff.solve(problem, 0.05), tmp_path / "u")


def _plate(conductivity, domain=SQUARE):
    return ff.Diffusion(domain, conductivity, 1, boundary=ff.Dirichlet(0))


def _heat(domain, conductivity, initial):
    return ff.Heat(domain, conductivity, boundary=ff.Dirichlet(0), initial=initial, duration=0.1)


def _pretrained():
    rod = _heat(ff.Interval(0, 1), 1, lambda x: (math.pi * x).sin())
    return ff.HeatLoss(rod, 64, ansatz=ff.pretrain(rod, [8], 1e-5, points=64))


LOSSES = {
    "first order": lambda: ff.FoslsLoss(_plate(lambda x: 1 + x[:, 0], ff.Disk([0, 0], 0.5)), 64),
    "quenched": lambda: ff.FoslsLoss(_heat(SQUARE, 1, 1), 64),
    "front": lambda: ff.HeatLoss(_heat(ff.Interval(0, 1), 1, lambda x: 1.0 * (x > 0.4)), 64),
    "matrix": lambda: ff.HeatLoss(_heat(SQUARE, [[2, 1], [1, 2]], 0), 64, weights=(0.5, 0.3, 0.2)),
    "function": lambda: ff.HeatLoss(_heat(ff.Interval(0, 1), lambda x: 1 + x[:, 0], 1), 64),
    "eigenframe": lambda: ff.EigenframeLoss(_plate(ff.FieldAligned(lambda x: 1 + x, 9)), 64),
    "pretrained": _pretrained,
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_trained_network_survives(name, tmp_path):
    assert_survives(unassessed(trained(LOSSES[name](), 1)), tmp_path / "u")


def test_a_solution_that_calls_the_users_functions_is_refused(tmp_path):
    def start(p):
        return (math.pi * p[:, 0]).sin()

    rod = _heat(ff.Interval(0, 1), 1, start)
    solution = trained(
        ff.HeatLoss(rod, 64, ansatz=ff.Ansatz(start, lambda p: p[:, 1] * start(p))), 0
    )
    with pytest.raises(ValueError, match=r"your own function .*start.*state_dict"):
        solution.save(tmp_path / "u")
    assert not os.listdir(tmp_path)


def test_refusals_survive(tmp_path):
    parts = saved("inclusion").field, saved("inclusion").layout, None
    ff.Solution(*parts, Accuracy(1e-3, math.inf, 0, "no flux ∇")).save(tmp_path / "flux")
    ff.Solution(*parts, Accuracy(1e-3, 0.1, 0, None, ("xmin",))).save(tmp_path / "outflow")
    assert ff.load(tmp_path / "flux").flux_error_estimate == math.inf
    with pytest.raises(ff.NotConverged, match="no flux ∇"):
        ff.load(tmp_path / "flux").flux([0, 0])
    with pytest.raises(ValueError, match="infinite"):
        ff.load(tmp_path / "outflow").outflow("xmin")


def test_a_network_that_cannot_be_assessed_is_kept(tmp_path):
    def assess():
        raise ff.NotConverged("no reference")

    network = saved("network")
    ff.Solution(network.field, network.layout, 1.0, assess).save(tmp_path / "u")
    assert math.isnan(ff.load(tmp_path / "u").error_estimate)


def test_a_new_process_on_the_reference_back_end_agrees(tmp_path):
    script = """if True:
        import sys, torch
        sys.modules["fosls_fast._native"] = None
        import fosls_fast as ff
        assert ff.backend_info()["backend"] == "reference"
        for name, (x, t, u, flux) in torch.load("expected").items():
            solution = ff.load(name)
            torch.testing.assert_close(solution(x, t), u, rtol=0, atol=1e-7)
            torch.testing.assert_close(solution.flux(x, t), flux, rtol=0, atol=1e-7)
        assert "matplotlib" not in sys.modules and "meshio" not in sys.modules
    """
    expected = {}
    for name in SAMPLES:
        (solution := solved(name)).save(tmp_path / name)
        x, t = (None if v is None else torch.tensor(v) for v in query(solution))
        expected[name] = x, t, solution(x, t), solution.flux(x, t)
    torch.save(expected, tmp_path / "expected")
    paths = os.pathsep.join([str(Path(ff.__file__).parents[1]), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("version", range(1, files.VERSION + 1))
@pytest.mark.parametrize("name", SAMPLES)
def test_the_files_of_every_version_give_the_exact_solution(name, version):
    solution, sample = ff.load(SAVED / f"v{version}-{name}.safetensors"), SAMPLES[name]
    x, t = query(solution)
    u, flux = sample.exact(x, t)
    assert np.sqrt(np.mean((solution(x, t).numpy() - u) ** 2)) < sample.tolerance * u.std()
    misfit = np.linalg.norm(solution.flux(x, t).numpy() - flux)
    assert misfit < sample.tolerance**0.5 * np.linalg.norm(flux)
    assert solution.error_estimate < sample.tolerance


def test_every_saved_class_has_just_the_fields_of_its_record():
    """If this fails, add the field to the record in _results/records and to docs/format.md."""
    assert {r.name: r.strays for r in CONTENT.records() if r.strays} == {}

    @dataclasses.dataclass
    class Grown:
        old: float
        new: float = 0.0

    with pytest.raises(NotImplementedError, match="new"):
        codec.Record("grown", Grown, {"old": codec.REAL}).write(Grown(1.0), codec.Writer())


def test_the_documented_format_is_the_real_one():
    rows = re.findall(
        r"^\| `(\w+)` \| (.*?) \|", (ROOT / "docs/format.md").read_text("utf-8"), re.M
    )
    documented = {name: re.findall(r"`(\w+)`", fields) for name, fields in rows}
    records = set(CONTENT.records())
    assert len({record.name for record in records}) == len(records)
    for record in records:
        assert documented.get(record.name) == list(record.fields), record.name


def test_a_failed_save_loses_nothing(tmp_path, monkeypatch):
    def full_disk(path, data):
        with open(path, "wb") as file:
            file.write(data[:100])
        raise OSError("no space left")

    (path := tmp_path / "u").write_text("precious")
    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(OSError, match="no space"):
        saved("rod").save(path)
    assert path.read_text() == "precious" and os.listdir(tmp_path) == ["u"]


def test_what_could_not_be_loaded_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(SOLUTION.fields["residuals"], "most", 0)
    with pytest.raises(ValueError, match="cannot be saved: residuals"):
        solved("rod").save(tmp_path / "u")
    assert not os.listdir(tmp_path)


def test_saving_keeps_a_files_link_and_permissions(tmp_path):
    (real := tmp_path / "real").touch(0o640)
    (link := tmp_path / "größe 1.safetensors").symlink_to(real)
    saved("rod").save(str(link))
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert ff.load(str(link)).duration == 1


def test_bad_paths(tmp_path):
    for call in ff.load, saved("rod").save:
        with pytest.raises(TypeError, match="path must be"):
            call(3)
        with pytest.raises(ValueError, match="folder"):
            call(tmp_path)
        with pytest.raises(FileNotFoundError, match="absent"):
            call(tmp_path / "absent" / "u")


def test_a_trailing_slash_is_a_folder_and_a_leading_tilde_need_be_no_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="'out/' names a folder"):
        saved("rod").save("out/")
    saved("rod").save("~draft 1")
    assert os.listdir() == ["~draft 1"] and ff.load("~draft 1").duration == 1


@pytest.fixture
def own_folder(tmp_path):
    """A solution, and a folder of a user other than root, whom permissions would not stop."""
    solution, user = saved("rod"), os.geteuid()
    solution.write(tmp_path / "u.vtu", resolution=4)  # imports what writing needs
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, user or 65534, -1)
        os.seteuid(user or 65534)
        try:
            yield solution, Path(folder)
        finally:
            os.seteuid(user)


def test_permissions_hold_and_errors_name_the_users_path(own_folder):
    solution, folder = own_folder
    (path := folder / "u.vtu").write_text("precious")
    path.chmod(0)
    for call in solution.save, solution.write, ff.load:
        with pytest.raises(PermissionError, match="u.vtu"):
            call(path)
    path.chmod(0o400)
    assert path.read_text() == "precious"
    (folder / "locked").mkdir(0o500)
    with pytest.raises(PermissionError, match="locked'$"):
        solution.save(folder / "locked" / "u")
