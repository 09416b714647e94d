"""The solver's building blocks against dense linear algebra, brute force and closed forms."""

import contextlib
import itertools
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import fosls_fast as ff
from fosls_fast._linalg import Cholesky, Matrix, Pattern, extension
from fosls_fast._physics.exponents import Wedge, exponents
from fosls_fast._physics.survey import breaks
from fosls_fast._problems.geometry import Sector
from fosls_fast._solver import factors
from fosls_fast._solver.adapt import Solver
from fosls_fast._solver.candidates import Cells, choose
from fosls_fast._solver.estimate import estimate
from fosls_fast._solver.factors import Factors, assemble
from fosls_fast._solver.limits import Deadline
from fosls_fast._solver.refine import refine
from fosls_fast._solver.regularity import regularity
from fosls_fast._solver.steady import State, steady
from fosls_fast._spaces.amplitudes import Amplitudes, Modes
from fosls_fast._spaces.tree import Tree

SQUARE, WALL = ff.Box([0, 0], [1, 1]), ff.Dirichlet(0)
ITERATED = replace(factors.SETTINGS, direct_flops=0, byte_flops=0, most_iterations=40)


@contextlib.contextmanager
def compiled(wanted):
    """With the extension, or with its twins."""
    with mock.patch.dict(sys.modules, {} if wanted else {"fosls_fast._blocks": None}):
        extension.cache_clear()
        assert (extension() is not None) == wanted
        yield
    extension.cache_clear()


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("seed", range(8))
def test_cholesky_solves_a_matrix_of_blocks_or_their_leading_parts(seed, native):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 25 if seed % 4 else 70, rng.integers(1, 90))
    pattern = Pattern(sizes, *rng.integers(len(sizes), size=(2, 3 * len(sizes))))
    dense, loads = np.zeros((sizes.sum(),) * 2), rng.normal(size=(1 + seed % 3, sizes.sum()))
    dense[pattern.entries] = rng.normal(size=pattern.length)
    dense += dense.T + 300 * np.eye(len(dense))
    numbers = dense[pattern.entries]
    for some in sizes, rng.integers(1, sizes + 1):
        kept = np.concatenate([np.arange(n) < m for n, m in zip(sizes, some, strict=True)])
        expected = np.zeros(loads.shape)
        expected[:, kept] = np.linalg.solve(dense[kept][:, kept], loads[:, kept].T).T
        with compiled(native):
            factor = Cholesky(pattern, some)
        assert np.allclose(
            factor(Matrix(numbers, numbers), lambda: None)(loads), expected, atol=1e-12
        )
        with pytest.raises(np.linalg.LinAlgError):
            factor(Matrix(-numbers, numbers), lambda: None)


TWINNED = {
    "rod": lambda: ff.Heat(
        ff.Interval(0, 1), 1, lambda x: 1 + x[:, 0], boundary=ff.Robin(2, 0), initial=1, duration=1
    ),
    "periodic": lambda: ff.Diffusion(
        SQUARE,
        ff.FieldAligned(lambda x: 1 + x * [0, 1], 30.0),
        lambda x: np.sin(2 * np.pi * x[:, 0]),
        boundary={"xmin": ff.Periodic(), "xmax": ff.Periodic(), "rest": ff.Dirichlet(0)},
    ),
    "hole": lambda: ff.Diffusion(
        ff.Polygon([(0, 0), (2, 0), (2, 1), (1.9, 1)]) - ff.Disk([1.6, 0.3], 0.1),
        1,
        1,
        boundary=ff.Robin(3, 1),
    ),
    "shells": lambda: ff.Heat(ff.Disk([0, 0], 1), 1, boundary=WALL, initial=1, duration=1),
    "ball": lambda: ff.Diffusion(AWKWARD["ball"], 1, 1, boundary=ff.Robin(1, 0)),
}


@pytest.mark.parametrize("name", TWINNED)
def test_the_extension_and_its_twins_give_one_solution(name):
    problem, found = TWINNED[name](), []
    at = (problem.layout.sample(50), *[np.full(50, 0.1)] * (problem.duration is not None))
    for native in (True, False):
        with compiled(native):
            solution = ff.solve(problem, 3e-2)
            found.append(np.c_[solution(*at), solution.flux(*at)])
    assert np.allclose(*found, atol=1e-7 * abs(found[0]).max())


def random_tree(rng, d, splits):
    tree = Tree.of(np.zeros(d), np.ones(d))
    for _ in range(splits):
        leaf, axis = rng.choice(np.flatnonzero(tree.axes < 0), 1), rng.integers(d, size=1)
        share = rng.choice([0.25, 0.5])
        tree = tree.split(
            leaf, axis, (1 - share) * tree.lo[leaf, axis] + share * tree.hi[leaf, axis]
        )
    return tree


@pytest.mark.parametrize(("d", "seed"), [*itertools.product([1, 2, 3], range(3))])
def test_neighbours_are_all_the_leaves_that_share_a_face(d, seed):
    tree = random_tree(np.random.default_rng(seed), d, 25)
    leaves, expected = np.flatnonzero(tree.axes < 0), []
    for a, b, axis in itertools.product(leaves, leaves, range(d)):
        shared = np.minimum(tree.hi[a], tree.hi[b]) - np.maximum(tree.lo[a], tree.lo[b])
        round_the_end = axis == 0 and (tree.hi[a, 0], tree.lo[b, 0]) == (1, 0)
        if (tree.hi[a, axis] == tree.lo[b, axis] or round_the_end) and (
            np.delete(shared, axis) > 0
        ).all():
            expected.append((a, b, axis))
    assert sorted(zip(*tree.neighbours([0], 1e-14), strict=True)) == expected


@pytest.mark.parametrize("d", [1, 2, 3])
def test_a_tree_conforms_to_boxes(d):
    lo, hi = np.sort(np.random.default_rng(d).random((2, 12, d)), 0)
    tree = Tree.of(np.zeros(d), np.ones(d)).conform(lo, hi, 1e-14)
    leaf, box = tree.touching(lo, hi, 1e-14)
    assert np.allclose(np.bincount(box, (tree.hi - tree.lo)[leaf].prod(1)), (hi - lo).prod(1))


@pytest.mark.parametrize("d", [2, 3])
def test_the_leaves_near_a_point_are_those_within_a_share_of_their_size(d):
    rng = np.random.default_rng(d)
    tree, points = random_tree(rng, d, 60), rng.random((9, d))
    leaves = np.flatnonzero(tree.axes < 0)
    lo, hi = tree.lo[leaves, None], tree.hi[leaves, None]
    leaf, point = np.nonzero(abs(points - points.clip(lo, hi)).max(2) <= 0.2 * (hi - lo).max(2))
    found = sorted(zip(*tree.near(points, points, 0.2, 1e-14)[:2], strict=True))
    assert found == [*zip(leaves[leaf], point, strict=True)] and len(found) > len(points)


def test_a_tree_separates_boxes_without_cutting_them():
    centres = (
        np.indices((5, 4)).reshape(2, -1).T + np.random.default_rng(0).uniform(0.4, 0.6, (20, 2))
    ) / 5
    tree = Tree.of(np.zeros(2), np.ones(2)).separate(centres - 0.06, centres + 0.06)
    leaf, box = tree.touching(centres - 0.06, centres + 0.06, 0.0)
    assert sorted(box) == list(range(20)) and len(set(leaf)) == 20


def forms(problem, tol=1e-4):
    solver = Solver(problem, tol, Deadline(np.inf))
    plan = solver.first_plan(0)
    return solver, plan.space, (fine := solver.scheme.form(plan)), solver.scheme.coarse(fine)


AWKWARD = {
    "sliver": ff.Polygon([(0, 0), (1, 0), (1, 1), (0, 1e-6)]),
    "hole": SQUARE - ff.Disk([0.5, 0.5], 0.499),
    "strip": ff.Polygon([(0, 0), (1e-3, 0), (1, 1), (1 - 1e-3, 1)]),
    "ball": ff.Box([0] * 3, [1] * 3) - ff.Ball([0] * 3, 0.7),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_the_form_is_symmetric_definite_and_the_matrix_is_its_own(name):
    domain, rng = AWKWARD[name], np.random.default_rng(0)
    law = ff.FieldAligned(lambda x: 1 + x, 100.0) if name == "hole" else lambda x: 1 + 9 * x[:, 0]
    form = forms(ff.Diffusion(domain, law, boundary=ff.Dirichlet(0)), 1e-2)[3]
    u = rng.normal(size=(6, form.basis.space.size))
    state, jets = State.of(form, 0 * u[:1], None), form.jets(u)
    loads = -form.residual(jets, state.conduction.capped.stress(jets), None)
    energies = u @ loads.T
    assert np.allclose(energies, energies.T, atol=1e-10 * energies.max())
    factors = Factors(form, assemble(form, state.conduction, state.data.h, None))
    assert np.allclose(factors.solve(loads) @ loads.T, energies, atol=1e-6 * energies.max())


@pytest.mark.parametrize("contrast", [1e-8, 1, 1e8])
def test_every_cell_conserves_heat(contrast):
    parts = ff.Disk([0.4, 0.5], 0.2), ff.Box([0.7, 0], [0.7001, 0.8])
    walls = {"xmin": ff.Robin(2, 1), "xmax": ff.Neumann(3), "rest": ff.Neumann(0)}
    materials = [ff.Material(part, contrast, source=0.0) for part in parts]
    form = forms(ff.Diffusion(SQUARE, 1, 1, boundary=walls, materials=materials), 1e-2)[2]
    found = steady(form, 1e-12, 0.0, None)
    left = State.of(form, found.functions, None).residual(form, None)[0, form.basis.space.starts]
    assert abs(left).max() * form.unit < 1e-11 * max(contrast, 1)  # u's rounding times the contrast
    assert found.inflows[0, 0] == pytest.approx(-4 + 0.04 * np.pi + 8e-5, rel=1e-11)


@pytest.mark.parametrize("wall", [ff.Robin(5, 0), ff.Neumann(0)])
def test_two_level_iteration_agrees_with_the_factors_on_slender_cells(wall, monkeypatch):
    layers = [ff.Material(ff.Box([0.3, 0, 0.5], [1, 0.6, 0.501]), 1e4, source=0.0)]
    problem = ff.Diffusion(ff.Box([0] * 3, [1] * 3), 1, 1, boundary=wall, materials=layers)
    for form in forms(problem, 1e-2)[2:]:
        state = State.of(form, np.zeros((1, form.basis.space.size)), None)
        loads = np.random.default_rng(0).normal(size=(2, len(form.active))) * form.basis.shares
        grounded = np.full(len(form.degrees), isinstance(wall, ff.Robin))
        direct, iterated = (
            Factors(form, assemble(form, state.conduction, state.data.h, None), grounded, solves)
            for solves in (np.inf, monkeypatch.setattr(factors, "SETTINGS", ITERATED) or 1)
        )
        assert form.norm(iterated.solve(loads) - direct.solve(loads)) < 1e-5 * form.norm(
            direct.solve(loads)
        )
        assert iterated.iterated and not direct.iterated


def test_multigrid_on_an_image_agrees_with_the_factors_and_balances_heat(monkeypatch):
    pixels = np.random.default_rng(0).choice([1.0, 50.0], (9, 10, 11))
    law = ff.Gridded([np.linspace(0, 1, n + 1) for n in pixels.shape], pixels, "cells")
    walls = {"xmin": ff.Robin(3, 1), "xmax": ff.Robin(2, 0), "rest": ff.Neumann(0)}
    form = forms(ff.Diffusion(ff.Box([0] * 3, [1] * 3), law, boundary=walls), 1e-2)[2]
    direct = steady(form, 1e-12, 0.0, None)
    monkeypatch.setattr(factors, "SETTINGS", replace(ITERATED, ordered_cells=(0, 0, 0)))
    cycled = steady(form, 1e-6, 0.0, None)
    assert cycled.factors.iterated and form.norm(cycled.functions - direct.functions) < 1e-6
    assert abs(cycled.inflows.sum()) < 1e-12 * abs(cycled.inflows).sum()


@pytest.mark.parametrize("d", [1, 2, 3])
def test_boxes_and_their_faces_in_closed_form_are_what_quadrature_gives(d):
    rng = np.random.default_rng(d)
    part = ff.Material(ff.Box([0.5] * d, [1] * d), 70.0)
    problem = ff.Diffusion(ff.Box([0] * d, [1] * d), 1, boundary=WALL, materials=[part])
    solver, found = forms(problem)[0], []
    tree = random_tree(rng, d, 20).conform(*problem.layout.surfaces, 1e-14)
    space = solver.mesher.space(tree, rng.integers(1, 7, len(tree.axes)))
    u = rng.normal(size=(2, space.size))
    for native in (True, False):
        with compiled(native):
            form = solver.scheme.form(replace(solver.first_plan(0), space=space))
            conduction, jets = form.conduction(None, None), form.jets(u)
            assert (len(form.basis.boxes) > 0) == native
            squares, energies = conduction.capped.jumps(form.basis, u)
            residual = form.residual(jets, conduction.capped.stress(jets), None)
            found.append([conduction.matrix, residual, np.sort(squares), np.sort(energies)])
    for closed, summed in zip(*found, strict=True):
        assert np.allclose(closed, summed, atol=1e-12 * abs(summed).max(), rtol=0)


def test_the_estimate_blames_the_corner_that_spoils_the_rest():
    shape = ff.Polygon([(0, 0), (1, 0), (1, 1), (-1, 1), (-1, -1), (0, -1)])
    _, space, *pair = forms(ff.Diffusion(shape, 1, 1, boundary=ff.Dirichlet(0)), 1e-1)
    one, cells = np.ones(1), np.ones(len(space.mesh))
    found = estimate(
        *(steady(form, 1e-9, 0.0, None) for form in pair), None, one, one, cells, [], cells
    )
    assert 1 <= found.explained < 4  # Cauchy and Schwarz, on an identity
    assert found.shares.sum() == pytest.approx(1)
    lo, hi = space.mesh.box(found.shares.argmax())
    assert (lo <= 0).all() and (hi >= 0).all()


def refined(function, error):
    """A square of one cell of degree 6, refined for a function: its cuts, and its degrees."""
    solver, space, *_ = forms(ff.Diffusion(SQUARE, 1, function, boundary=WALL))
    space = solver.mesher.space(solver.mesher.base, np.array([6]))
    basis = solver.scheme.form(replace(solver.first_plan(0), space=space)).basis
    found = regularity(basis, basis.project(function(basis.inside.x)[None]))
    better = refine(solver.mesher, space, np.array([error]), found)
    inner = better.mesh.tree.axes >= 0
    return better.mesh.tree.axes[inner], better.mesh.tree.cuts[inner], better.degrees


def test_refinement_raises_a_smooth_cell_and_cuts_a_rough_one_across_its_trouble():
    axes, _, degrees = refined(lambda x: np.exp(x.sum(1) / 2), 100)
    assert not len(axes) and degrees[0] > 6
    axes, cuts, _ = refined(lambda x: np.exp(-60 * x[:, 1]), 1e4)
    assert (
        set(axes) == {1} and np.diff(np.r_[0, np.sort(cuts), 1], 2).min() > 0 and cuts.min() < 0.1
    )
    axes, cuts, _ = refined(lambda x: abs(x[:, 0] - 0.47), 1e4)
    assert set(axes) == {0} and np.allclose(np.diff(np.r_[0, np.sort(cuts), 1]), cuts.min())


@pytest.mark.parametrize("count", [200, 5000])
def test_refinement_spends_on_the_cells_that_err_and_saves_on_the_others(count):
    one, both = np.ones(count), np.ones((count, 2))
    errors, exposure = 1e-12 * both, one.copy()
    errors[7], exposure[9] = 25, 1e15
    known = (
        np.full(count, 5),
        errors,
        0.2 * both,
        both > 0,
        both < 0,
        one,
        both > 0,
        one > 0,
        one < 0,
    )
    pieces, degrees = choose(Cells(*known, exposure), 0)
    assert degrees[7] > 5 and degrees[9] == 5 and (np.delete(degrees, [7, 9]) < 5).all()
    assert np.delete(pieces, 7, 0).max() == 1


def wedges(angles, conductivities):
    pairs = zip(angles, angles[1:], conductivities, strict=False)
    return [Wedge(Sector(a, b, 0, None, None), k * np.eye(2)) for a, b, k in pairs]


@pytest.mark.parametrize("k", [4.0, 161.4476387975881, 1e8])
def test_exponents_match_closed_forms(k):
    chequers = exponents(wedges(np.arange(5) * np.pi / 2, [k, 1, k, 1]), None)
    assert chequers.real.min() == pytest.approx(4 / np.pi * np.arctan(k**-0.5), rel=1e-7)
    notch = wedges([0, 1, 1.5 * np.pi], [k, k])
    assert exponents(notch, (True, True)).real.min() == pytest.approx(2 / 3)
    assert exponents(notch, (True, False)).real.min() == pytest.approx(1 / 3)


def test_breaks_are_found_and_smooth_bends_are_not():
    def found(profile):
        return breaks(profile, profile((np.arange(257) + 0.5) / 257), 24)

    rough = found(lambda s: np.sin(9 * s) + (s > 0.3141) + abs(s - 0.777))
    assert rough == pytest.approx([0.3141, 0.777], abs=1e-10)
    assert found(lambda s: np.tanh(300 * (s - 0.4)) + np.sin(20 * s)) == []


def test_modes_follow_their_equation_across_switches():
    rng = np.random.default_rng(0)
    edges, rates = np.array([0, 0.3, 0.31, 1]), np.array([0, 1e-9, 0.5, 7, 40, 900])
    modes = Modes(rates, rng.normal(size=(2, 6)), rng.normal(size=6))
    amplitudes, state = Amplitudes(edges, rng.normal(size=(3, 7, 2)), modes), modes.initial
    for powers, a, b in zip(amplitudes.powers, edges, edges[1:], strict=False):

        def slope(t, y, powers=powers, a=a, b=b):
            return ((t - a) / (b - a)) ** np.arange(7) @ powers @ modes.gains - rates * y

        t = np.linspace(a, b, 5)[1:]
        exact = solve_ivp(slope, (a, b), state, "DOP853", t, rtol=1e-12, atol=1e-13).y.T
        assert np.allclose(amplitudes(t)[:, 2:], exact, atol=1e-10)
        state = exact[-1]
