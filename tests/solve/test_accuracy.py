"""`solve` against exact solutions, published values and finite elements."""

import math

import numpy as np
import pytest
from cases import CASES, SQUARE, r7
from generator import SMOOTH, random_case
from hard import HARD
from manufactured import check, error, flux_error
from parts import PARTS
from polygons import distance, random_part
from scipy.optimize import brentq

import fosls_fast as ff

PATIENCE = 120  # seconds, so that a loaded machine fails nothing
DEAR = {"S3-1e+00", "S3-1e+03", "S3-1e+06", "S3-1e+09", "S8", "H8", "quenched_cylinder"}
DEAR |= {"narrow_source", "wall_switched_on_and_off", "chequers_of_contrast_1e+04"}


def runs(cases):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in DEAR)) for name in cases]


@pytest.mark.parametrize("name", runs(CASES))
def test_reference_problem(name):
    case = CASES[name]()
    solution = ff.solve(case.problem, case.tol, max_seconds=PATIENCE)
    check(case, solution)
    assert solution.imbalance <= math.sqrt(case.tol)
    if case.flux is None:
        return
    if name in ("S4-1e+09", "S4-1e+12"):  # its field lines join Dirichlet walls
        with pytest.raises(ff.NotConverged, match="join two Dirichlet walls"):
            solution.flux([0.3, 0.4])
    else:
        assert flux_error(solution, case) <= math.sqrt(case.tol)


@pytest.mark.parametrize("name", runs(HARD))
def test_hard_problem(name):
    case = HARD[name]()
    solution = ff.solve(case.problem, case.tol, max_seconds=PATIENCE)
    check(case, solution)
    if case.flux is not None:
        assert flux_error(solution, case) <= math.sqrt(case.tol)


DEAR_PARTS = ["P2", "P3", "P6", "P9", "P9-wells", "P10-512", "P10-cube", "T4", "T6-cube"]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in DEAR_PARTS)) for name in PARTS],
)
def test_real_part(name):
    case = PARTS[name]()
    check(case, ff.solve(case.problem, case.tol, max_seconds=PATIENCE))


@pytest.mark.parametrize("name", ["S2-1e+12", "S3-1e+12", "S4-1e+12"])
@pytest.mark.parametrize("tol", [1e-2, 1e-4])
def test_strong_anisotropy_at_a_loose_tolerance(name, tol):
    case = CASES[name]()
    assert error(ff.solve(case.problem, tol, max_seconds=PATIENCE), case) <= tol


def test_strong_anisotropy_keeps_the_maximum_principle():
    u = ff.solve(r7().problem, 1e-3, max_seconds=PATIENCE)(
        np.random.default_rng(0).random((10**5, 2))
    )
    assert u.min() >= -1e-3 and u.max() <= 1 + 1e-3


@pytest.mark.parametrize("contrast", [30, 1e3])
def test_pixels_that_touch_at_a_corner_conduct_as_a_chequerboard_does(contrast):
    """By Keller's duality, its conductivity is the geometric mean of the two."""
    law = ff.Gridded([[0, 0.5, 1]] * 2, [[contrast, 1], [1, contrast]], "cells")
    walls = {"xmin": ff.Dirichlet(1), "xmax": ff.Dirichlet(0), "rest": ff.Neumann(0)}
    solution = ff.solve(ff.Diffusion(SQUARE, law, boundary=walls), 1e-3, max_seconds=PATIENCE)
    assert solution.outflow("xmax") == pytest.approx(math.sqrt(contrast), rel=1e-3)


@pytest.mark.parametrize("contrast", [30, 100, 1e3])
def test_voxels_that_touch_along_an_edge_are_right_or_refused(contrast):
    values, x = np.array([[contrast, 1], [1, contrast]]), np.random.default_rng(0).random((4000, 3))
    walls = {"xmin": ff.Dirichlet(1), "xmax": ff.Dirichlet(0), "rest": ff.Neumann(0)}
    law = ff.Gridded([[0, 0.5, 1]] * 2, values, "cells")
    truth = ff.solve(ff.Diffusion(SQUARE, law, boundary=walls))(x[:, :2])
    law = ff.Gridded([[0, 0.5, 1], [0, 1], [0, 0.5, 1]], values[:, None], "cells")
    try:
        problem = ff.Diffusion(ff.Box([0] * 3, [1] * 3), law, boundary=walls)
        solution, allowed = ff.solve(problem, 1e-2, max_seconds=1), 1e-2
    except ff.NotConverged as failure:
        solution, allowed = failure.solution, 3 * failure.solution.error_estimate
    assert (solution(x[:, [0, 2, 1]]) - truth).square().mean().sqrt() < allowed * truth.std()


def test_the_top_degree_does_not_ring_where_the_trace_bound_is_sharp():
    case = random_case(169)[1]  # a jump across an axis, on which u is nearly a function of x alone
    assert error(ff.solve(case.problem, case.tol), case) <= case.tol


@pytest.mark.slow
def test_layers_along_a_slanted_field_meet_tol_against_a_far_finer_solution():
    x = np.random.default_rng(0).random((10**5, 2))
    rough, fine = (ff.solve(r7().problem, tol, max_seconds=PATIENCE)(x) for tol in (1e-3, 2e-4))
    assert (rough - fine).square().mean().sqrt() < 0.9e-3 * fine.std()


@pytest.mark.parametrize("name", ["H1", "H5", "H7"])
def test_the_first_instants_stay_near_the_initial_data(name):
    case = CASES[name]()
    problem, solution = case.problem, ff.solve(case.problem, case.tol, max_seconds=PATIENCE)
    x = np.concatenate([problem.layout.sample(2000), problem.domain.bounds])
    u0 = solution(x, 0.0).new_tensor(x)
    u0 = problem.initial(u0) if callable(problem.initial) else problem.initial
    everything = solution(x, problem.duration * np.random.default_rng(0).random(len(x)))
    low, high = (
        min(everything.min(), solution(x, 0).min()),
        max(everything.max(), solution(x, 0).max()),
    )
    assert (solution(x, 0.0) - u0).abs().max() <= 10 * case.tol * (high - low)
    for t in problem.duration * np.geomspace(1e-12, 1e-3, 19):
        u = solution(x, t)
        assert low - 0.05 * (high - low) <= u.min() and u.max() <= high + 0.05 * (high - low)


def outcome(seed, seconds):
    """The kind of a random problem, and its error over tol, or None if it was refused."""
    kind, case = random_case(seed)
    try:
        return kind, error(ff.solve(case.problem, case.tol, max_seconds=seconds), case) / case.tol
    except ff.NotConverged:
        return kind, None


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 5, 6, 7, 13, 15, 29, 74, 84, 123])
def test_random_problem(seed):
    _, excess = outcome(seed, PATIENCE)
    assert excess is not None and excess <= 3


@pytest.mark.slow
def test_two_hundred_random_problems():
    # A conductivity that jumps along a slanted line takes all the time there is, and is refused.
    outcomes = [outcome(seed, 5 if seed % 10 == 9 else 120) for seed in range(200)]
    print(
        sorted((round(excess, 2), seed) for seed, (_, excess) in enumerate(outcomes) if excess)[-5:]
    )
    print("refused:", [(seed, kind) for seed, (kind, excess) in enumerate(outcomes) if not excess])
    assert max(excess or 0 for _, excess in outcomes) <= 3
    assert np.mean([excess is not None for kind, excess in outcomes if kind in SMOOTH]) >= 0.95


@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=[pytest.mark.slow] * (seed != 2)) for seed in range(30)],
)
def test_random_part_agrees_with_finite_elements(seed):
    problem, finite_elements = random_part(seed)
    solution = ff.solve(problem, max_seconds=PATIENCE)
    if distance(solution, finite_elements(14, 1)) <= 3e-4:
        return
    gaps = np.array([distance(solution, finite_elements(levels, 1)) for levels in (12, 18, 24, 30)])
    assert gaps[-1] <= 3e-4 or abs(limit_at_a_severe_corner(gaps)) <= 3e-4


def limit_at_a_severe_corner(gaps):
    """The limit of four distances from elements that are graded ever deeper into a corner r^a.

    If a is tiny they never get there. Cut off at a radius ε, their error is C/(ε^-2a - D), so the
    differences of its reciprocal grow geometrically.
    """

    def bend(limit):
        steps = np.diff(1 / (gaps - limit))
        return steps[0] * steps[2] / steps[1] ** 2 - 1

    return brentq(bend, -0.5 * gaps[-1], 0.5 * gaps[-1])


def test_weakly_cooled_fins_lose_no_heat_at_their_corners():
    outline = [(0, 0), (15, 0), (27, 0), (42, 0), (42, 25), (0, 25)]
    sink = ff.Polygon(outline, sides=["board", "chip", "board", "air", "air", "air"])
    for left in (2, 12, 22, 32):
        sink -= ff.Box([left, 5], [left + 8, 25], name="air")
    walls = {"chip": ff.Neumann(0.25), "air": ff.Robin(2.5e-4, 25), "board": ff.Neumann(0)}
    spreader = ff.Material(ff.Box([11, 0], [31, 2]), 2.0)
    problem = ff.Diffusion(sink, 1.0, boundary=walls, materials=[spreader])
    solution = ff.solve(problem, max_seconds=PATIENCE)
    assert solution.outflow("air").item() == pytest.approx(3, rel=1e-4)
    assert solution.imbalance < 1e-12


def test_a_source_with_no_exact_solution_matches_its_series():
    solution = ff.solve(ff.Diffusion(SQUARE, 1.0, 1.0, boundary=ff.Dirichlet(0.0)), 1e-8)
    n = np.arange(1, 200, 2)
    centre = 1 / 8 - (4 / (np.pi * n) ** 3 * (-1.0) ** (n // 2) / np.cosh(np.pi * n / 2)).sum()
    assert solution([0.5, 0.5]).item() == pytest.approx(centre, rel=1e-8)
    assert solution.outflow("xmin").item() == pytest.approx(0.25, rel=1e-6)
