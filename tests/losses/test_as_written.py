"""The unscaled losses, term by term against nested autograd."""

import numpy as np
import pytest
import torch
from cases import SQUARE, h1

import fosls_fast as ff


def angle(x):
    return 0.3 + x[:, 0] ** 2 - x[:, 1].sin()


def direction(x):
    return torch.stack([angle(x).cos(), angle(x).sin()], 1)


def wall_points(loss):
    return loss.boundary_points.clone().requires_grad_()


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("points", [200, ff.Grid(9, 7)], ids=["sobol", "grid"])
def test_eigenframe(backend, points, net_for, grad, agree):
    def parallel(x):
        return 5 + x[:, 1]

    def zeta(x):
        return 0.5 + x[:, 0]

    # The direction comes as NumPy values of any length, so autograd cannot have been used on it.
    law = ff.FieldAligned(lambda x: 3 * direction(x).numpy(), parallel, 0.7)
    problem = ff.Diffusion(SQUARE, law, lambda x: x.prod(1), boundary=ff.Dirichlet(angle))
    loss = ff.EigenframeLoss(problem, points, zeta=zeta, boundary_weight=7, backend=backend)
    net, x, edge = net_for(loss), loss.points.clone().requires_grad_(), loss.boundary_points
    (u, tau, phi), q1 = net(x).unbind(1), direction(x)
    q2 = torch.stack([-q1[:, 1], q1[:, 0]], 1)
    sigma = tau[:, None] * q1 + phi[:, None] * q2
    rows = {
        "balance": x.prod(1) + grad(sigma[:, 0], x)[:, 0] + grad(sigma[:, 1], x)[:, 1],
        "tau": tau - parallel(x) * (grad(u, x) * q1).sum(1),
        "phi": phi - 0.7 * (grad(u, x) * q2).sum(1),
    }
    truth = {name: (zeta(x) * row).square().mean() for name, row in rows.items()}
    truth["boundary"] = (net(edge)[:, 0] - angle(edge)).square().mean()
    agree(loss, net, truth, {"boundary": 7})
    torch.testing.assert_close(loss.solution(net).flux(x), -sigma.detach(), rtol=0, atol=1e-9)


def test_a_frame_is_not_differenced_across_its_jump(net_for):
    def jumping(x):
        return np.where(x[:, :1] < 0.5, [1.0, 0.0], [1.0, 1.0])

    def terms(field, points):
        problem = ff.Diffusion(SQUARE, ff.FieldAligned(field, 9), boundary=ff.Dirichlet(0))
        loss = ff.EigenframeLoss(problem, points)
        return loss.terms(net_for(loss))

    points = [[0.5, 0.2], [0.5 + 1e-6, 0.4], [0.5 + 5e-6, 0.6]]
    torch.testing.assert_close(terms(jumping, points), terms([1, 1], points))


def test_a_rotating_matrix_gives_a_smooth_frame(net_for):
    def matrix(x):
        q = direction(3 * x)
        return torch.eye(2) + 4 * q[:, :, None] * q[:, None, :]

    problem = ff.Diffusion(SQUARE, matrix, boundary=ff.Dirichlet(0))
    aligned = ff.Diffusion(
        SQUARE, ff.FieldAligned(lambda x: direction(3 * x), 5), boundary=ff.Dirichlet(0)
    )
    a, b = (ff.EigenframeLoss(p, 300) for p in (problem, aligned))
    # The two frames may differ by one overall sign, which τ and φ share.
    torch.testing.assert_close(a.terms(net_for(a))["balance"], b.terms(net_for(b))["balance"])


def test_heat_penalty(net_for, grad, agree):
    problem = h1().problem
    loss = ff.HeatLoss(problem, ff.Grid(21, 11), weights=(0.5, 0.3, 0.2))
    net, p, edge = net_for(loss), loss.points.clone().requires_grad_(), wall_points(loss)
    start, du = loss.initial_points, grad(net(p), p)
    assert (len(p), len(edge), len(start)) == (231, 22, 21)
    truth = {
        "pde": (du[:, 1] - grad(du[:, 0], p)[:, 0]).square().mean(),
        "initial": (net(start)[:, 0] - problem.initial(start)).square().mean(),
        "boundary": grad(net(edge), edge)[:, 0].square().mean(),
    }
    agree(loss, net, truth, {"pde": 0.5, "initial": 0.3, "boundary": 0.2})


@pytest.mark.parametrize("nonlinear", [False, True])
def test_heat_penalty_with_varying_coefficients(nonlinear, net_for, grad, agree):
    def matrix(x, u):
        if nonlinear:
            return (1 + x[:, 0] + u**2)[:, None, None] * torch.eye(2)
        return torch.eye(2) + (2 + x[:, :1, None]) * direction(x)[:, None] * direction(x)[..., None]

    law = ff.Nonlinear(lambda x, t, u: 1 + x[:, 0] + u**2) if nonlinear else lambda x: matrix(x, 0)
    problem = ff.Heat(
        SQUARE,
        law,
        lambda x: 2 + x[:, 1],
        lambda x, t: x[:, 0] * t,
        boundary=ff.Robin(3, lambda x, t: t),
        initial=0.5,
        duration=2,
    )
    loss = ff.HeatLoss(problem, 100, 40, weights=(0.2, 0.3, 0.5))
    net, p, edge = net_for(loss), loss.points.clone().requires_grad_(), wall_points(loss)

    def flux(at):
        u = net(at)[:, 0]
        return u, (matrix(at[:, :2], u) @ grad(u, at)[:, :2, None])[..., 0]

    (u, sigma), (wall, across) = flux(p), flux(edge)
    divergence = grad(sigma[:, 0], p)[:, 0] + grad(sigma[:, 1], p)[:, 1]
    normal = (edge[:, :2] == 1).double() - (edge[:, :2] == 0).double()
    pde = (2 + p[:, 1]) * grad(u, p)[:, 2] - divergence - p[:, 0] * p[:, 2]
    truth = {
        "pde": pde.square().mean(),
        "initial": (net(loss.initial_points) - 0.5).square().mean(),
        "boundary": ((across * normal).sum(1) + 3 * (wall - edge[:, 2])).square().mean(),
    }
    agree(
        loss, net, truth, {"pde": 0.2, "initial": 0.3, "boundary": 0.5}, 1e-6 if nonlinear else 1e-9
    )
