"""Losses on problems with materials, against exact solutions."""

import cases
import numpy as np
import pytest
import torch
from manufactured import Case, error

import fosls_fast as ff
from fosls_fast._problems.subdomains import Subdomains

SLOW = pytest.mark.slow


def wall(dimension):
    """Steel, foam and steel again in millimetres, heated on one face and cooled on the other."""
    rest = [0.05] * (dimension - 1)
    foam = ff.Material(ff.Box([2e-3, *[0] * len(rest)], [0.03, *rest]), 0.04)
    sides = {"xmin": ff.Neumann(50), "xmax": ff.Robin(25, 280), "rest": ff.Neumann(0)}
    domain = ff.Box([0] * dimension, [0.033, *rest])
    problem = ff.Diffusion(domain, 50, boundary=sides, materials=[foam])
    knots = np.array([0, 2e-3, 0.03, 0.033])
    drops = np.append(50 * np.diff(knots) / [50, 0.04, 50], 0)
    return Case(problem, 0, lambda p: np.interp(p[:, 0], knots, 282 + drops[::-1].cumsum()[::-1]))


def cable():
    """A heated core of radius 0.1 in a disc of a poor conductor."""
    core = ff.Material(ff.Disk([0, 0], 0.1), 400, source=1e3)
    problem = ff.Diffusion(ff.Disk([0, 0], 0.5), 0.5, boundary=ff.Dirichlet(15), materials=[core])

    def exact(p):
        r = np.hypot(*p.T)
        return 15 + 10 * np.log(0.5 / r.clip(0.1)) + (0.01 - r.clip(0, 0.1) ** 2) * 1e3 / 1600

    return Case(problem, 0, exact)


def two_rods():
    """One mode: the waves are twice as long on the right, where Λ is 8 and c is 2."""

    def exact(p, t=0.0):
        x = np.asarray(p)[:, 0]
        return np.where(x < 0, np.sin(2 * x), np.sin(x) / 4) * np.exp(-4 * np.asarray(t))

    right = ff.Material(ff.Interval(0, np.pi), 8, 2)
    data = {"boundary": ff.Dirichlet(0), "initial": exact, "duration": 0.5, "materials": [right]}
    return Case(ff.Heat(ff.Interval(-np.pi / 2, np.pi), 1, **data), 0, exact)


@pytest.mark.parametrize(
    ("make", "points", "iterations"),
    [
        pytest.param(lambda: cases.r4(1e-4), 1024, 150, id="R4 insulating", marks=SLOW),
        pytest.param(lambda: cases.r4(1e4), 1024, 150, id="R4 conducting", marks=SLOW),
        pytest.param(cases.r6, 300, 30, id="R6"),
        pytest.param(cases.r9, 300, 30, id="R9"),
        pytest.param(lambda: wall(1), 300, 30, id="wall"),
        pytest.param(lambda: wall(3), 300, 40, id="wall in space", marks=SLOW),
        pytest.param(cable, 2048, 250, id="cable", marks=SLOW),
    ],
)
def test_fosls(make, points, iterations, trained):
    case, hidden = make(), (16, 16, 16) if iterations > 40 else (12, 12)
    loss = ff.FoslsLoss(case.problem, points)
    assert error(trained(loss, iterations, hidden), case) < 1e-4


@pytest.mark.parametrize("kind", [ff.FoslsLoss, ff.HeatLoss])
def test_a_transient(kind, trained):
    case = two_rods()
    assert error(trained(kind(case.problem, 512), 70), case) < 2e-3


def test_eigenframe_across_a_jump_of_the_tensor(trained, tmp_path):
    case = cases.r5()
    solution = trained(ff.EigenframeLoss(case.problem, 300), 80, (12, 12))
    solution.save(tmp_path / "u")
    for each in solution, ff.load(tmp_path / "u"):
        assert error(each, case) < 1e-3 and each.error_estimate < 2e-3
        for side, outflow in case.outflows.items():
            assert each.outflow(side).item() == pytest.approx(outflow, abs=5e-3)


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_a_layer_cuts_the_background_in_two(dimension):
    pieces = Subdomains(wall(dimension).problem.layout)
    x = np.full((4, dimension), 0.01)
    x[:, 0] = 1e-3, 0.031, 0.01, 1
    assert pieces.locate(x).tolist() == [0, 1, 2, -1]
    area = 0.05 ** (dimension - 1)
    assert [w.sum() / area for _, w in pieces.rules] == pytest.approx([2e-3, 3e-3, 0.028])
    inner = {key: face.w.sum() for key, face in pieces.faces.items() if face.side is None}
    assert inner == pytest.approx({(0, 2): area, (1, 2): area})


def test_a_thin_layer_gets_its_share_of_exact_counts(net_for):
    film = ff.Material(ff.Box([0, 0.5], [1, 0.5001]), 1e-4)
    problem = ff.Diffusion(cases.SQUARE, 1, 1, boundary=ff.Dirichlet(0), materials=[film])
    loss = ff.FoslsLoss(problem, 600, 80)
    assert (len(loss.points), len(loss.boundary_points), loss.outputs) == (600, 80, 9)
    assert (problem.layout.region(loss.points) == 1).sum() >= 100
    net, x = net_for(loss), loss.points[torch.randperm(600)]
    torch.testing.assert_close(loss.model(net)(x)[:, 0], loss.solution(net)(x))
    rows = loss.pointwise(net, x)["balance"]
    torch.testing.assert_close(rows[:1], loss.pointwise(net, x[:1])["balance"])
