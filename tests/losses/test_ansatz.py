"""An ansatz meets its conditions whatever the network, or is refused."""

import cases
import numpy as np
import pytest
import torch
from manufactured import error
from torch import nn

import fosls_fast as ff

ROD = ff.Interval(-1, 1)
COSINE = ff.Heat(ROD, 1, boundary=ff.Neumann(0), initial=lambda x: (np.pi * x).cos(), duration=0.3)


def cooling():
    def exact(x, t=0.0):
        return 300 + 20 * np.sin(50 * np.pi * x[:, 0]) * np.exp(-0.25 * np.pi**2 * t)

    sides = {"xmin": ff.Dirichlet(300), "xmax": ff.Neumann(0)}
    problem = ff.Heat(ff.Interval(0, 0.01), 200, 2e6, boundary=sides, initial=exact, duration=1)
    return cases.Case(problem, 0, exact)


def g(p):
    return torch.cos(np.pi * p[:, 0])


def d(p):
    return p[:, 1]


@pytest.mark.parametrize("left", [ff.Dirichlet, ff.Neumann])
@pytest.mark.parametrize("right", [ff.Dirichlet, ff.Neumann])
def test_the_library_meets_conflicting_numpy_data(left, right, net_for):
    data = {"xmin": lambda x, t: np.cos(3 * np.asarray(t)), "xmax": lambda x, t: 2 + t}
    boundary = {"xmin": left(data["xmin"]), "xmax": right(data["xmax"])}
    problem = ff.Heat(ROD, 3, boundary=boundary, initial=lambda x: np.exp(x.numpy()), duration=1)
    loss = ff.HeatLoss(problem, 32)
    net, t = net_for(loss), torch.logspace(-6, 0, 30).double()
    solution, x = loss.solution(net), torch.linspace(-0.99, 0.99, 50).double()
    assert list(loss.terms(net)) == ["pde"]
    torch.testing.assert_close(solution(x, 0), x.exp(), rtol=0, atol=1e-9)
    for side, end in (("xmin", -1), ("xmax", 1)):
        fixed = isinstance(boundary[side], ff.Dirichlet)
        actual = solution(end, t) if fixed else -end * solution.flux(end, t)[:, 0]
        torch.testing.assert_close(actual, torch.as_tensor(data[side](end, t)), rtol=0, atol=1e-9)


def test_formulas_train_to_the_answer(trained):
    loss = ff.HeatLoss(COSINE, 512, ansatz=ff.Ansatz(g, d))
    assert list(loss.terms(ff.MLP([loss.inputs, 4, 1]))) == ["pde"]
    solution = trained(loss)
    x = torch.linspace(-1, 1, 21).double()
    exact = (np.pi * x).cos() * np.exp(-0.2 * np.pi**2)
    torch.testing.assert_close(solution(x, 0.2), exact, rtol=0, atol=1e-5)


def test_a_robin_side_is_left_to_a_penalty(trained):
    case = cases.h4()
    loss = ff.HeatLoss(case.problem, 1024, ansatz=ff.Ansatz(lambda p: 1.0, lambda p: d(p) ** 0.5))
    assert error(trained(loss), case) < 1e-2


@pytest.mark.parametrize("case", [cases.h1, cases.h2, cooling])
def test_pretrained_networks(case, trained):
    case, state = case(), torch.get_rng_state()
    ansatz = ff.pretrain(case.problem)
    assert torch.equal(state, torch.get_rng_state())
    assert error(trained(ff.HeatLoss(case.problem, 1024, ansatz=ansatz)), case) < 1e-2


def test_pretrain_says_when_it_misses_the_threshold():
    with pytest.raises(ff.NotConverged, match="G reached .* short of the threshold"):
        ff.pretrain(COSINE, [3], threshold=1e-12, iterations=3)


@pytest.mark.parametrize(
    ("ansatz", "reason"),
    [
        ((g, lambda p: d(p) * torch.minimum((p[:, 0] - 1) ** 2, (p[:, 0] + 1) ** 2)), "pins u"),
        ((g, lambda p: d(p) * (np.pi * p[:, 0]).cos()), "vanishes inside"),
        ((g, lambda p: 1 + d(p)), "D must vanish at t = 0"),
        ((g, lambda p: d(p) * (2 + p[:, 0])), "no slope"),
        ((lambda p: g(p) + 0.1, d), "initial condition: G misses"),
        ((lambda p: g(p) + d(p) * p[:, 0], d), "Neumann condition on 'xmin': G misses"),
        ((lambda p: g(p.detach()), d), "autograd cannot follow"),
        ((lambda p: g(p) + d(p).detach(), d), "autograd cannot follow"),
        ((lambda p: g(p) + d(p) * (0.2 - p[:, 0] ** 2).relu(), d), "kink"),
        ((nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1)), d), "ReLU"),
        ((lambda p: p, d), "shape"),
    ],
)
def test_a_wrong_ansatz_is_refused(ansatz, reason):
    with pytest.raises(ValueError, match=reason):
        ff.HeatLoss(COSINE, 32, ansatz=ff.Ansatz(*ansatz))


def test_initial_data_that_leak_through_the_walls_are_refused():
    problem = cases.h1().problem
    with pytest.raises(ValueError, match="Neumann condition"):
        ff.HeatLoss(problem, 32, ansatz=ff.Ansatz(problem.initial, d))


def test_numpy_functions_are_refused():
    with pytest.raises(TypeError, match="torch function.*pretrain"):
        ff.HeatLoss(COSINE, 32, ansatz=ff.Ansatz(lambda p: np.cos(np.pi * p.numpy()[:, 0]), d))
