"""Data, conductivities and conditions, as users type them."""

import math

import numpy as np
import pytest
import torch

import fosls_fast as ff
from fosls_fast._problems.conductivity import checked, eigenpairs
from fosls_fast._problems.data import At, evaluate
from fosls_fast._problems.geometry import Layout

SQUARE, ROD = ff.Box([0, 0], [1, 1]), ff.Interval(0, 1)
COLD = ff.Dirichlet(0.0)
TENSOR = [[2.0, 1.0], [1.0, 3.0]]


def points(n, d=2):
    return torch.rand(n, d, dtype=torch.float64, generator=torch.Generator().manual_seed(n))


def plate(conductivity=1.0, source=1.0, boundary=COLD, **more):
    return ff.Diffusion(SQUARE, conductivity, source, boundary=boundary, **more)


def rod(**changes):
    given = {"conductivity": 1.0, "boundary": COLD, "initial": 1.0, "duration": 1.0}
    return ff.Heat(ROD, **{**given, **changes})


def matrices(conductivity, x):
    values, vectors = eigenpairs(checked(conductivity, x.shape[1]), At(x))
    return vectors.mT @ torch.diag_embed(values) @ vectors


def in_place(x):
    x[:, 0].sin_()
    x[:, 0] *= x[:, 1]
    return x[:, 0]


def in_place_then_numpy(x):
    x *= 2
    return np.sin(x.astype(float)[:, 0] / 2) * x[:, 1] / 2


def by_autograd(x):
    x.requires_grad_()
    potential = -(x[:, 0].cos() * x[:, 1]).sum()
    return torch.autograd.grad(potential, x, create_graph=True)[0][:, 0]


SPELLINGS = {
    "torch": lambda x: x[:, 0].sin() * x[:, 1],
    "torch column": lambda x: x[:, :1].sin() * x[:, 1:],
    "numpy": lambda x: np.sin(x[:, 0]) * x[:, 1].copy(),
    "numpy column": lambda x: np.sin(x[:, :1]) * x[:, 1:],
    "numpy reduction": lambda x: np.prod(np.c_[np.sin(x[:, 0]), x[:, 1]], axis=1),
    "list": lambda x: [math.sin(a) * b for a, b in x],
    "in place": in_place,
    "in place, then numpy": in_place_then_numpy,
    "autograd": by_autograd,
    "torch.func": lambda x: torch.vmap(torch.func.grad(lambda p: -p[0].cos() * p[1]))(x)[:, 0],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n", [1, 2, 7])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_a_function_gives_the_same_values(name, n):
    x = points(n)
    with torch.no_grad():
        values = evaluate(SPELLINGS[name], "source", At(x))
    assert torch.equal(x, points(n)) and not x.requires_grad and not values.requires_grad
    torch.testing.assert_close(values, x[:, 0].sin() * x[:, 1], rtol=1e-15, atol=0)


@pytest.mark.parametrize("two", [2, 2.0, np.int64(2), np.float32(2), np.array(2), torch.tensor(2)])
def test_every_spelling_of_a_constant_gives_the_same_values(two):
    for source in two, [two], lambda x: two:
        values = evaluate(plate(source=source).media[0].source, "source", At(points(5)))
        assert values.dtype == torch.float64 and values.tolist() == [2.0] * 5


def test_a_mask_counts_as_zeros_and_ones():
    x = points(9)
    assert torch.equal(evaluate(lambda x: x[:, 0] < 0.5, "f", At(x)), (x[:, 0] < 0.5).double())


def test_a_float32_network_serves_as_data():
    net, x = torch.nn.Linear(2, 1), points(5)
    expected = net(x.float())[:, 0].detach().double()
    torch.testing.assert_close(evaluate(lambda x: net(x.float()), "f", At(x)), expected)


@pytest.mark.parametrize(
    "conductivity",
    [
        TENSOR,
        np.array(TENSOR, dtype=int),
        torch.tensor(TENSOR),
        lambda x: TENSOR,
        lambda x: np.tile(TENSOR, (len(x), 1, 1)),
        ff.FieldAligned([2, 1 + 5**0.5], (5 + 5**0.5) / 2, (5 - 5**0.5) / 2),
        ff.FieldAligned(
            lambda x: -1e-200 * x[:, :1] * x.new_tensor([2, 1 + 5**0.5]),
            lambda x: (5 + 5**0.5) / 2,
            (5 - 5**0.5) / 2,
        ),
    ],
)
@pytest.mark.parametrize("n", [1, 2, 7])
def test_every_spelling_of_a_tensor_gives_the_same_matrices(conductivity, n):
    expected = torch.tensor(TENSOR, dtype=torch.float64).expand(n, 2, 2)
    torch.testing.assert_close(matrices(conductivity, points(n)), expected, rtol=1e-14, atol=0)


@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize("n", [1, 2, 3, 7])
@pytest.mark.parametrize("column", [0, slice(0, 1)])
def test_a_scalar_conductivity_is_isotropic_whatever_the_number_of_points(d, n, column):
    x = points(n, d)
    expected = (1 + x[:, :1, None]) * torch.eye(d)
    torch.testing.assert_close(matrices(lambda x: 1 + x[:, column], x), expected)


@pytest.mark.parametrize("d", [2, 3])
def test_a_field_keeps_its_small_eigenvalue_and_may_vanish_at_a_point(d):
    x = points(20, d) - 0.5
    x[0] = 0
    values, vectors = eigenpairs(ff.FieldAligned(lambda x: x, 1e18, 0.1), At(x))
    assert values.tolist() == [[0.1] * d] + [[1e18] + [0.1] * (d - 1)] * 19
    torch.testing.assert_close(vectors[1:, 0], x[1:] / x[1:].norm(dim=1, keepdim=True))
    torch.testing.assert_close(vectors @ vectors.mT, torch.eye(d).double().expand(20, d, d))


def test_a_matrix_rotated_in_float32_counts_as_symmetric():
    q = torch.linalg.qr(points(300, 3).float().reshape(100, 3, 3)).Q
    given = q * torch.tensor([1e3, 7.0, 1.0]) @ q.mT
    assert not torch.equal(given, given.mT)
    found = matrices(lambda x: given, points(100, 3))
    torch.testing.assert_close(found, given.double(), rtol=0, atol=1e-3)


def test_a_problem_keeps_the_matrix_it_was_given():
    given = torch.tensor(TENSOR, dtype=torch.float64)
    problem = plate(given)
    given.zero_()
    assert problem.media[0].conductivity.tolist() == TENSOR


def test_a_material_keeps_the_values_it_leaves_out():
    part = ff.Material(ff.Interval(0, 0.5), capacity=5, source=0)
    medium = rod(conductivity=2, capacity=3, source=4, materials=[part]).media[1]
    assert (medium.conductivity, medium.capacity, medium.source) == (2, 5, 0)


def test_rest_names_the_other_sides():
    warm = ff.Robin(1, 2)
    expected = {"xmin": COLD, "xmax": warm, "ymin": COLD, "ymax": COLD}
    assert plate(boundary={"rest": COLD, "xmax": warm}).boundary == expected


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ff.Diffusion([0, 1], 1, boundary=COLD), TypeError, "domain must be"),
        (lambda: plate(0), ValueError, "conductivity must be positive"),
        (lambda: plate(math.nan), ValueError, "conductivity must be positive and finite"),
        (lambda: plate(None), TypeError, "conductivity must be real"),
        (lambda: plate("copper"), TypeError, "conductivity must be real"),
        (lambda: plate([1, 2]), ValueError, r"conductivity must be .* 2×2 matrix"),
        (lambda: plate(np.eye(3)), ValueError, r"got shape \[3, 3\]"),
        (lambda: plate([[1, 0], [0]]), TypeError, "conductivity .* regular array"),
        (lambda: plate([[1, 2], [2, 1]]), ValueError, "conductivity is not positive definite"),
        (lambda: plate([[1, 1], [1, 1]]), ValueError, "conductivity is not positive definite"),
        (lambda: plate([[2, 1], [0, 2]]), ValueError, "conductivity is not symmetric"),
        (lambda: plate([[1e9, 1], [-1, 1e-3]]), ValueError, "conductivity is not symmetric"),
        (lambda: plate([[1, 0], [0, math.inf]]), ValueError, "conductivity is not finite"),
        (lambda: ff.FieldAligned([0, 0], 1), ValueError, "direction must be"),
        (lambda: ff.FieldAligned([1, 0], -1), ValueError, "parallel must be positive"),
        (lambda: ff.FieldAligned(ff.Nonlinear(max), 1), TypeError, "direction"),
        (lambda: plate(ff.FieldAligned([1, 0, 0], 2)), ValueError, "direction must have shape"),
        (lambda: plate(source=[1, 2]), ValueError, "source must be one number"),
        (lambda: plate(source=1j), TypeError, "source must be real"),
        (lambda: plate(source=ff.Nonlinear(2)), TypeError, "Nonlinear takes a function"),
        (lambda: plate(boundary=0.0), TypeError, "boundary must be a condition"),
        (lambda: plate(boundary=ff.Periodic), TypeError, "boundary must be a condition"),
        (lambda: plate(boundary={"xmin": COLD}), ValueError, "no condition for.*xmax.*ymax"),
        (lambda: plate(boundary={"left": COLD, "rest": COLD}), ValueError, "'left'.*xmin"),
        (lambda: plate(boundary={"xmin": ff.Periodic(), "rest": COLD}), ValueError, "alone"),
        (lambda: ff.Diffusion(ff.Disk([0, 0], 1), 1, boundary=ff.Periodic()), ValueError, "box"),
        (lambda: ff.Dirichlet(math.nan), ValueError, "Dirichlet's g must be finite"),
        (lambda: ff.Neumann(ff.Nonlinear(max)), TypeError, "Neumann's g cannot be Nonlinear"),
        (lambda: ff.Robin(-1, 0), ValueError, "Robin's h must be"),
        (lambda: ff.Radiation(1.5, 300), ValueError, "emissivity must be between"),
        (lambda: ff.Radiation(0.5, -20), ValueError, "kelvin"),
        (lambda: plate(materials=[SQUARE]), TypeError, r"materials\[0\] must be a Material"),
        (lambda: plate(materials=SQUARE), TypeError, "materials must be"),
        (lambda: plate(materials=[ff.Material(ROD, 2)]), ValueError, r"materials\[0\].*2-D"),
        (lambda: plate(materials=[ff.Material(SQUARE, -2)]), ValueError, r"materials\[0\].cond"),
        (lambda: rod(capacity=0), ValueError, "capacity must be positive"),
        (lambda: rod(duration=math.inf), ValueError, "duration must be positive and finite"),
        (lambda: rod(initial=np.zeros(50)), ValueError, "initial must be .*Gridded"),
    ],
)
def test_bad_values_are_refused_when_the_problem_is_made(make, error, message):
    with pytest.raises(error, match=message):
        make()


def step(problem):
    loss = ff.FoslsLoss(problem, 64)
    return loss(ff.MLP([loss.inputs, 4, loss.outputs]))


def patchy(x):
    return torch.where(x[:, 0] < 0.5, 1.0, math.nan)


def beyond_half(matrix):
    return lambda x: np.where(x[:, :1, None] < 0.5, np.eye(2), matrix)


@pytest.mark.parametrize("use", [ff.solve, step])
@pytest.mark.parametrize(
    ("problem", "error", "message"),
    [
        (plate(source=lambda x: x), ValueError, r"source returned shape \[\d+, 2\]"),
        (plate(source=lambda x: x[0]), ValueError, r"source returned shape \[2\]"),
        (plate(source=lambda x: None), TypeError, "result of source"),
        (plate(source=patchy), ValueError, r"source is not finite at x = \[(0.[5-9]|1)"),
        (plate(source=lambda x, y: x * y), TypeError, r"source must be a function of \(x\)"),
        (plate(source=ff.Nonlinear(lambda u: u)), TypeError, r"function of \(x, u\)"),
        (plate(lambda x: x[:, 0] - 0.5), ValueError, "conductivity is not positive at x"),
        (plate(lambda x: 1 + x), ValueError, "conductivity returned shape"),
        (plate(beyond_half([[1, 2], [2, 1]])), ValueError, "not positive definite at x"),
        (plate(beyond_half([[2, 1], [0, 2]])), ValueError, "not symmetric at x"),
        (plate(ff.FieldAligned(lambda x: x.T, 9)), ValueError, "direction must have shape"),
        (plate(ff.FieldAligned(lambda x: 0 * x, 9)), ValueError, "direction vanishes"),
        (plate(boundary=ff.Dirichlet(patchy)), ValueError, "is not finite at x"),
        (plate(boundary=ff.Robin(lambda x: x[:, 0] - 0.5, 0)), ValueError, r"\bh\b"),
        (plate(boundary=ff.Radiation(lambda x: 80 + x[:, 0], 300)), ValueError, "emissivity"),
        (plate(boundary=ff.Radiation(0.5, lambda x: x[:, 0] - 20)), ValueError, "kelvin"),
        (rod(source=lambda x: x), TypeError, r"source must be a function of \(x, t\)"),
        (rod(source=lambda x, t: x * t), ValueError, "source returned shape"),
        (rod(initial=lambda x, t: t), TypeError, r"initial must be a function of \(x\)"),
        (rod(capacity=lambda x: x - 0.5), ValueError, "capacity is not positive"),
        (rod(boundary=ff.Neumann(lambda t: t)), TypeError, r"function of \(x, t\)"),
    ],
)
def test_bad_functions_are_refused_when_first_called(use, problem, error, message):
    with pytest.raises(error, match=message):
        use(problem)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x[:, 2], IndexError, "out of bounds"),
        (lambda x: torch.sine(x), AttributeError, "sine"),
        (lambda x: x.astype(float) @ np.ones(3), AttributeError, "on NumPy arrays.*mismatch"),
    ],
)
def test_a_mistake_in_a_function_is_shown_with_its_name(function, error, message):
    with pytest.raises(error, match=message) as caught:
        evaluate(function, "source", At(points(5)))
    assert "given as source" in caught.value.__notes__[0]


def test_islands_of_a_cell():
    comb = ff.Box([0, 0], [5, 2]) - ff.Box([1, 1], [2, 2]) - ff.Box([3, 1], [4.5, 2])
    layout, teeth = Layout(comb), ([0, 1.5], [5, 2], 0)
    assert layout.islands([0, 0], [5, 2], 0) == 1
    assert layout.islands(*teeth) == 3
    areas = []
    for island in range(3):
        x, w = layout.quadrature(*teeth, 4, island)
        assert (layout.island(*teeth, x) == island).all()
        areas.append(w.sum())
    assert sorted(areas) == pytest.approx([0.25, 0.5, 0.5])


def test_parts_that_touch_at_a_point_are_two_islands():
    board = Layout(SQUARE, [ff.Box([0, 0], [0.5, 0.5]), ff.Box([0.5, 0.5], [1, 1])])
    assert [board.islands([0, 0], [1, 1], region) for region in range(3)] == [2, 1, 1]
    ring = Layout(SQUARE - ff.Disk([0.5, 0.5], 0.3))
    assert ring.islands([0, 0], [1, 1], 0) == 1
    assert ring.islands([0, 0.4], [1, 0.6], 0) == 2
