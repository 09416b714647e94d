"""A user's names for sides, and the solution that a loss hands over."""

import gc
import pickle
import weakref

import pytest
import torch

import fosls_fast as ff

HELD, SHUT = ff.Dirichlet(0), ff.Neumann(0)
NAMED = {
    "ends": (ff.Interval(0, 1, name="ends"), [HELD, HELD]),
    "swapped": (ff.Interval(0, 1, sides=["xmax", "xmin"]), [HELD, SHUT]),
    "plate": (ff.Box([0, 0], [1, 2], sides=["cold", "$b", "top", "top"]), [HELD, *[SHUT] * 3]),
}


def cooling(domain, conditions, initial=1.0):
    boundary = dict(zip(domain.tree[0].shape.names, conditions, strict=True))
    return ff.Heat(domain, 1.0, boundary=boundary, initial=initial, duration=0.1)


@pytest.mark.parametrize("kind", [ff.FoslsLoss, ff.HeatLoss])
@pytest.mark.parametrize(("domain", "conditions"), NAMED.values(), ids=NAMED)
def test_the_names_of_a_boxs_sides_change_nothing(domain, conditions, kind, net_for):
    named, plain = (kind(cooling(d, conditions), 64) for d in (domain, ff.Box(*domain.bounds)))
    net = net_for(plain)
    assert named(net) == plain(net)
    faces = zip(domain.tree[0].shape.names, plain.problem.domain.sides, strict=True)
    first = [face for name, face in faces if name == domain.sides[0]]
    expected = sum(plain.solution(net).outflow(face, 0.05) for face in first)
    torch.testing.assert_close(named.solution(net).outflow(domain.sides[0], 0.05), expected)


def test_an_ansatz_for_named_sides(net_for):
    rod = cooling(*NAMED["ends"], initial=lambda x: torch.sin(torch.pi * x))
    with torch.inference_mode():
        ansatz = ff.pretrain(rod, (8, 8), 1e-4, points=128)
    assert list(ansatz.histories) == ["G", "D"] and len(ansatz) == 2
    g, d = (history.losses for history in ansatz.histories.values())
    assert max(g[-1], d[-1]) <= 1e-4 < d[0]
    loss = ff.HeatLoss(rod, 64, ansatz=ansatz)
    assert loss(net_for(loss)).isfinite()


@pytest.mark.parametrize("kind", [ff.FoslsLoss, ff.EigenframeLoss])
def test_an_infinite_outflow_is_refused(kind, net_for, tmp_path):
    square = ff.Box([0, 0], [1, 1], sides=["wall", "wall", "floor", "lid"])
    loss = kind(ff.Diffusion(square, 1, boundary={"lid": ff.Dirichlet(1), "rest": HELD}), 64)
    solution = loss.solution(net_for(loss))
    solution.save(tmp_path / "u")
    for each in loss.solution(net_for(loss)), solution, ff.load(tmp_path / "u"):
        assert each.outflow("floor").isfinite()
        with pytest.raises(ValueError, match="'lid' is infinite"):
            each.outflow("lid")


def test_a_diverged_network_has_no_solution(net_for):
    loss = ff.HeatLoss(cooling(*NAMED["ends"]), 64)
    net = net_for(loss)
    net[0].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="diverged"):
        loss.solution(net)


def test_a_solution_does_not_keep_the_rows(net_for):
    loss = ff.FoslsLoss(cooling(*NAMED["plate"]), 64)
    solution, rows = loss.solution(net_for(loss)), weakref.ref(loss.objective)
    del loss
    gc.collect()
    assert rows() is None
    again = pickle.loads(pickle.dumps(solution))  # as between processes
    assert torch.equal(again.residuals[0].values, solution.residuals[0].values)
