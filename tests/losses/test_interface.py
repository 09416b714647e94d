"""Points, dtypes, state and bad input."""

import cases
import numpy as np
import pytest
import torch
from cases import SQUARE
from manufactured import error

import fosls_fast as ff
from fosls_fast._training import library_terms, objective

PLATE = ff.Diffusion(SQUARE, 1, 1, boundary=ff.Dirichlet(0))
ROD = cases.h4().problem
STRIPES = [ff.Material(ff.Box([x, 0], [x + 0.02, 1]), 2) for x in np.arange(20) / 20 + 0.01]


def plate(conductivity=1, source=0, boundary=PLATE.boundary, **more):
    return ff.Diffusion(SQUARE, conductivity, source, boundary=boundary, **more)


def warming(conductivity=1, initial=0, domain=SQUARE):
    return ff.Heat(domain, conductivity, boundary=ff.Dirichlet(0), initial=initial, duration=1)


@pytest.mark.parametrize("problem", [PLATE, ROD, cases.h7().problem, cases.r3().problem])
def test_counts_are_exact_and_points_are_inside(problem):
    loss = ff.FoslsLoss(problem, 101, np.int64(37))
    assert (len(loss.points), len(loss.boundary_points)) == (101, 37)
    assert problem.domain.contains(loss.points[:, : problem.dimension]).all()


def test_given_points_are_used_as_typed(net_for):
    drawn = ff.FoslsLoss(ROD, 50, 20)
    inside, edge, net = drawn.points, drawn.boundary_points, net_for(drawn)
    for kind in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.float):
        given = ff.FoslsLoss(ROD, kind(inside), kind(edge))
        given.resample()
        torch.testing.assert_close(given(net), drawn(net), rtol=1e-5, atol=0)


def test_resampling_is_seeded_and_resumable(net_for):
    state = torch.get_rng_state()
    a, b, c = (ff.FoslsLoss(PLATE, 64, seed=seed) for seed in (1, 1, 2))
    a.resample()
    assert torch.equal(state, torch.get_rng_state())
    net = net_for(a)
    assert len({loss(net).item() for loss in (a, b, c)}) == 3
    b.resample()
    c.load_state_dict(a.state_dict())
    assert a(net) == b(net) == c(net)


def test_blocks_do_not_change_the_loss(monkeypatch, net_for):
    whole = ff.FoslsLoss(ROD, 300)
    monkeypatch.setattr(library_terms, "BLOCK", 32)
    monkeypatch.setattr(objective, "KEPT", 64)
    split, net = ff.FoslsLoss(ROD, 300), net_for(whole)
    torch.testing.assert_close(split.terms(net), whole.terms(net), rtol=1e-12, atol=0)


@pytest.mark.parametrize("case", [cases.h3, cases.h6, cases.r10, lambda: cases.s1(1e12)])
def test_float32_follows_float64_in_user_units(case, net_for):
    loss = ff.FoslsLoss(case().problem, 256)
    net = net_for(loss)
    exact = loss(net).item()
    single = loss(net.float())
    assert single.dtype == torch.float32
    assert single.item() == pytest.approx(exact, rel=1e-5)
    assert 1e-3 < exact < 1e3


def test_a_loss_made_and_first_used_in_inference_mode_still_trains(net_for):
    net = net_for(ff.HeatLoss(ROD, 32)).float()
    with torch.inference_mode():
        loss = ff.HeatLoss(ROD, 32)
        value = loss(net).item()
    assert ff.train(net, loss, 2).losses[-1] < value
    loss(net).backward()


@pytest.mark.parametrize(
    "case", [cases.r10, lambda: cases.Case(plate(ff.Nonlinear(lambda x, u: 2 + u**2), 9), 0)]
)
def test_nonlinear_gradients_are_those_of_the_value(case, net_for):
    loss = ff.FoslsLoss(case().problem, 64)
    net = net_for(loss)
    loss(net).backward()
    with torch.no_grad():
        net[-1].bias[0] += 1e-5
        above = loss(net).item()
        net[-1].bias[0] -= 2e-5
        assert (above - loss(net).item()) / 2e-5 == pytest.approx(net[-1].bias.grad[0].item(), 1e-6)


def test_torch_optimisers_work(net_for):
    case = cases.s2(1e9)
    loss = ff.FoslsLoss(case.problem, 256)
    net = net_for(loss).float()
    adam = torch.optim.Adam(net.parameters(), 1e-2)
    lbfgs = torch.optim.LBFGS(net.parameters(), max_iter=300, line_search_fn="strong_wolfe")

    def closure():
        net.zero_grad()
        value = loss(net)
        value.backward()
        return value

    for step in range(600):
        adam.step(closure)
        if step % 100 == 0:
            loss.resample()
    lbfgs.step(closure)
    assert error(loss.solution(net), case) < 1e-2


def test_a_solution_is_a_snapshot(net_for):
    loss = ff.FoslsLoss(PLATE, 64)
    net = net_for(loss)
    solution = loss.solution(net)
    before = solution([0.3, 0.4])
    ff.train(net, loss, 2)
    assert solution([0.3, 0.4]) == before != loss.solution(net)([0.3, 0.4])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: ff.FoslsLoss(PLATE, 0), "points must be from 1"),
        (lambda: ff.FoslsLoss(PLATE, 10**12), "points must be from 1"),
        (lambda: ff.FoslsLoss(PLATE, 2.5), "whole number"),
        (lambda: ff.FoslsLoss(PLATE, torch.rand(5, 3)), r"shape \[N, 2\]"),
        (lambda: ff.FoslsLoss(PLATE, [[0.5, np.nan]]), "not finite"),
        (lambda: ff.FoslsLoss(PLATE, [[0.5, 1.5]]), "outside"),
        (lambda: ff.FoslsLoss(ROD, [[0.5, 1.5]]), "time span"),
        (lambda: ff.FoslsLoss(ROD, ff.Grid(5)), "needs 2 counts"),
        (lambda: ff.FoslsLoss(PLATE, 9, [[0.5, 0.5]]), "not on the boundary"),
        (lambda: ff.FoslsLoss(PLATE, 9, [[0, 0.5]]), "no point on"),
        (lambda: ff.FoslsLoss(PLATE, flux_scale=-1), "flux_scale"),
        (lambda: ff.FoslsLoss(PLATE, backend="fast"), "backend"),
        (lambda: ff.FoslsLoss(SQUARE), "Diffusion or Heat"),
        (lambda: ff.FoslsLoss(plate(source=lambda x: (x[:, 0] - 0.1).log())), "not finite"),
        (lambda: ff.FoslsLoss(plate(lambda x: x[:, 0] - 0.1)), "not positive"),
        (lambda: ff.FoslsLoss(plate(lambda x: 1 + 1e3 * (x[:, 0] > 0.5))), "materials to solve"),
        (lambda: ff.FoslsLoss(plate(source=1, boundary=ff.Neumann(0))), "sum to zero"),
        (lambda: ff.FoslsLoss(cases.r9().problem, [[0.5, 0.2]]), r"piece of materials\[0\]"),
        (lambda: ff.FoslsLoss(plate(materials=STRIPES)), "41 pieces.*use solve"),
        (lambda: ff.FoslsLoss(plate(boundary=ff.Periodic(), materials=STRIPES[:1])), "across"),
        (lambda: ff.FoslsLoss(warming(initial=lambda x: x[:, 0] > 0.5)), "initial jumps"),
        (lambda: ff.FoslsLoss(PLATE, 9)(ff.MLP([2, 4, 1])), "needs 2 and 3"),
        (lambda: ff.FoslsLoss(PLATE, 9).load_state_dict({}), "state_dict"),
        (lambda: ff.EigenframeLoss(ROD), "must be a Diffusion"),
        (lambda: ff.EigenframeLoss(cases.s8().problem), "dimension 3"),
        (lambda: ff.EigenframeLoss(PLATE, boundary_weight=0), "boundary_weight"),
        (lambda: ff.HeatLoss(warming(1, 1, ff.Disk([0, 0], 1))), "differs from the value"),
        (lambda: ff.HeatLoss(PLATE), "must be a Heat"),
        (lambda: ff.HeatLoss(ROD, weights=(1, 1, 1)), "sum to 1"),
        (lambda: ff.HeatLoss(ROD, weights=(1, 0, 0)), "positive"),
        (lambda: ff.HeatLoss(ROD, ansatz=(abs, abs)), r"Ansatz\(G, D\)"),
        (lambda: ff.HeatLoss(ROD, 9)(ff.MLP([4, 4, 1], "relu")), "ReLU"),
        (lambda: ff.HeatLoss(warming(lambda x: 1 + (x[:, 0] > 0.5))), "jumps"),
        (lambda: ff.HeatLoss(warming(ff.FieldAligned([1, 1], 1e9))), "use FoslsLoss"),
    ],
)
def test_bad_input(make, reason):
    with pytest.raises((ValueError, TypeError), match=reason):
        make()
