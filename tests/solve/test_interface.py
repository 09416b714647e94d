"""How `solve` and its `Solution` behave as a program meets them."""

import dataclasses

import numpy as np
import pytest
import torch
from cases import SQUARE, h2, s3, s5
from generator import random_case
from manufactured import Case, error

import fosls_fast as ff
from fosls_fast._solver import factors
from fosls_fast._solver.settings import SETTINGS

D, N = ff.Dirichlet, ff.Neumann
POINTS = np.random.default_rng(0).random((50, 2))


@pytest.fixture(scope="module")
def plate():
    return ff.solve(s5().problem, 1e-6)


@pytest.fixture(scope="module")
def rod():
    return ff.solve(h2().problem, 1e-6)


def test_a_solve_repeats_and_global_state_is_left_alone(plate):
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), torch.get_num_threads()
    for seed in 0, 1:
        assert torch.equal(ff.solve(s5().problem, 1e-6, seed=seed)(POINTS), plate(POINTS))
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()
    assert before[2] == torch.get_num_threads()
    assert torch.get_default_dtype() == torch.float32 and torch.is_grad_enabled()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_with_autograd_off(mode, plate):
    with mode():
        assert torch.equal(ff.solve(s5().problem, 1e-6)(POINTS), plate(POINTS))


def test_a_looser_tolerance_takes_a_smaller_space():
    def size(tol):
        return ff.solve(s5().problem, tol).field.windows[0].shapes.space.size

    assert size(1e-2) < size(1e-6) < size(1e-10)


@pytest.mark.parametrize("value", [0.0, 293.15, -1e-9])
def test_constant_solutions_converge(value):
    walls = {"xmin": D(value), "xmax": ff.Robin(3, value), "rest": N(0)}
    steady = ff.solve(ff.Diffusion(SQUARE, 5, boundary=walls), 1e-10)
    transient = ff.solve(ff.Heat(SQUARE, 5, boundary=walls, initial=value, duration=2), 1e-10)
    for u, flux in (
        (steady(POINTS), steady.flux(POINTS)),
        (transient(POINTS, 1), transient.flux(POINTS, 1)),
    ):
        assert (u - value).abs().max() <= 1e-12 * abs(value)
        assert flux.abs().max() <= 1e-10 * abs(value)


def test_pure_neumann_has_zero_mean():
    walls = {"xmin": N(-2), "rest": N(0)}
    case = Case(
        ff.Diffusion(SQUARE, 1, 2, boundary=walls), 1e-9, lambda p: 1 / 3 - (1 - p[:, 0]) ** 2
    )
    assert error(ff.solve(case.problem, 1e-9), case) < 1e-9


@pytest.mark.parametrize("source", [1.0, 2.002, lambda p: (-((p - 0.3) ** 2).sum(1) / 1e-3).exp()])
def test_pure_neumann_must_balance(source):
    with pytest.raises(ValueError, match="no steady state"):
        ff.solve(ff.Diffusion(SQUARE, 1, source, boundary={"xmin": N(-2), "rest": N(0)}))


def test_running_out_of_time_carries_the_best_solution_and_says_where():
    _, case = random_case(19)  # the conductivity jumps along a slanted line
    with pytest.raises(ff.NotConverged, match=r"max_seconds.*near x = .*Material") as failure:
        ff.solve(case.problem, 1e-8, max_seconds=3)
    best = failure.value.solution
    assert 1e-8 < error(best, case) < 3 * best.error_estimate


def test_even_no_time_at_all_gives_a_first_solution():
    with pytest.raises(ff.NotConverged, match="max_seconds") as failure:
        ff.solve(s3(1.0).problem, 1e-10, max_seconds=1e-6)
    assert error(failure.value.solution, s3(1.0)) < 1e-4


def test_the_memory_limit_stops_it(monkeypatch):
    monkeypatch.setattr(factors, "SETTINGS", dataclasses.replace(SETTINGS, factor_bytes=8 << 20))
    with pytest.raises(ff.NotConverged, match="limit of"):
        ff.solve(random_case(19)[1].problem, 1e-8)


def test_a_tolerance_below_rounding_is_refused():
    with pytest.raises(ff.NotConverged, match="rounding|float64") as failure:
        ff.solve(h2().problem, 1e-17)
    assert failure.value.solution is not None
    faint = ff.Diffusion(SQUARE, 1, boundary=D(lambda p: 300 + 1e-7 * p[:, 0]))
    with pytest.raises(ff.NotConverged, match="rounding|float64"):
        ff.solve(faint, 1e-9)


def test_an_interrupt_is_not_swallowed():
    calls = []

    def source(p):
        calls.append(len(p))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return p[:, 0] > p[:, 1] ** 2

    with pytest.raises(KeyboardInterrupt):
        ff.solve(ff.Diffusion(SQUARE, 1, source, boundary=D(0)), 1e-9)
    assert len(calls) == 3


def test_data_are_read_only_inside_the_domain():
    shape = ff.Polygon([(0, 0), (2, 0), (2, 1), (1, 1), (1, 2), (0, 2)]) - ff.Disk([0.5, 0.5], 0.2)

    def datum(p):
        assert shape.contains(np.asarray(p)).all()
        return 1 + p[:, 0] ** 2

    solution = ff.solve(ff.Diffusion(shape, datum, datum, boundary=D(datum)))
    assert solution([2, 0.5]).item() == pytest.approx(5, rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ({"tol": 0}, ValueError, "tol must be positive"),
        ({"tol": 2}, ValueError, "below 1"),
        ({"tol": "1e-4"}, TypeError, "tol"),
        ({"seed": 0.5}, TypeError, "seed"),
        ({"max_seconds": float("nan")}, ValueError, "max_seconds"),
        ({"device": "abacus"}, ValueError, "device"),
        ({"problem": SQUARE}, TypeError, "Diffusion or a Heat"),
    ],
)
def test_bad_arguments(arguments, kind, cause):
    with pytest.raises(kind, match=cause):
        ff.solve(**{"problem": s5().problem, **arguments})


def test_queries_as_users_type_them(plate, rod):
    expected = plate(torch.tensor(POINTS))
    assert expected.dtype == torch.float64 and expected.shape == (50,)
    assert torch.equal(plate(POINTS.tolist()), expected)
    assert torch.allclose(plate(POINTS[7]), expected[7:8], rtol=1e-12)
    assert plate(np.empty((0, 2))).shape == (0,) and plate.flux(POINTS).shape == (50, 2)
    assert plate(np.float32([[1.0000001, 0.5]])).item() == pytest.approx(0, abs=1e-5)
    x, times = np.linspace(0, 1, 5), np.linspace(0, 1, 5)
    assert np.allclose(rod(x, times), np.cos(x) * np.exp(-times), atol=1e-5)
    assert np.allclose(rod(0.5, times), np.cos(0.5) * np.exp(-times), atol=1e-5)
    assert np.allclose(rod.outflow("xmax", times[1:]), np.sin(1) * np.exp(-times[1:]), atol=1e-4)
    assert repr(plate).startswith("Solution(Box(") and len(repr(rod)) < 100


def test_bad_queries(plate, rod):
    for query, kind, cause in [
        (lambda: plate([[0.5, 1.01]]), ValueError, r"outside .* \[0.5, 1.01\]"),
        (lambda: plate([[0.5, np.nan]]), ValueError, "not finite"),
        (lambda: plate(POINTS.T), ValueError, r"\[N, 2\]"),
        (lambda: plate(POINTS, 0.5), TypeError, "steady"),
        (lambda: plate.outflow("left"), ValueError, "xmin"),
        (lambda: rod([0.5]), TypeError, "t is missing"),
        (lambda: rod([0.5], 1.1), ValueError, "span"),
        (lambda: rod([0.1, 0.2], [0.1, 0.2, 0.3]), ValueError, "t must be"),
    ]:
        with pytest.raises(kind, match=cause):
            query()


def test_the_outflow_at_a_jump_in_dirichlet_data_is_refused():
    solution = ff.solve(ff.Diffusion(SQUARE, 1, boundary={"ymax": D(1), "rest": D(0)}))
    with pytest.raises(ValueError, match="infinite"):
        solution.outflow("ymax")
    n = np.arange(1, 40, 2)
    assert solution.outflow("ymin").item() == pytest.approx(
        (8 / (n * np.pi * np.sinh(n * np.pi))).sum(), rel=1e-3
    )


def test_a_loss_solution_estimates_its_own_error():
    case = s5()
    loss = ff.FoslsLoss(case.problem, points=256)
    torch.manual_seed(0)
    net = ff.MLP([loss.inputs, 8, loss.outputs]).double()
    ff.train(net, loss, iterations=10, progress=False)
    solution = loss.solution(net)
    assert solution.error_estimate == pytest.approx(error(solution, case), rel=0.2)
    assert 0 < solution.imbalance < 0.1 and 0 < solution.flux_error_estimate < 0.5
