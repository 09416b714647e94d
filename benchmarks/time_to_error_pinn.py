"""The reference problems by DeepXDE: PyTorch back end, float64, Adam and then L-BFGS.

Zero Dirichlet data are built into the network; all other conditions are penalties.
"""

import copy
import os
import time

import numpy as np
import torch
from time_to_error_fem import at, conductivity

import fosls_fast as ff

os.environ["DDE_BACKEND"] = "pytorch"
import deepxde as dde  # noqa: E402

HIDDEN, ACTIVATION, POINTS, ADAM = [20, 20, 20], "sin", 512, 300
PENALTY = 100.0
MAGNIFY = 1e6  # torch's L-BFGS stops learning curvature once the loss is small


class Snapshots(dde.callbacks.Callback):
    """Keeps the network at growing intervals, and stops the training after `seconds`."""

    def __init__(self, seconds, clock):
        super().__init__()
        self.seconds, self.clock, self.start, self.kept = seconds, clock, clock(), []

    def on_epoch_end(self):
        now = self.clock() - self.start
        self.model.stop_training = now > self.seconds
        if self.model.stop_training or not self.kept or now > 1.1 * self.kept[-1][0]:
            self.kept.append((now, copy.deepcopy(self.model.net.state_dict())))


def train(problem, seconds, clock=time.perf_counter):
    """Yields the time and the solution at many moments of one run."""
    dde.config.set_default_float("float64")
    dde.config.set_random_seed(0)
    snapshots = Snapshots(seconds, clock)
    data, ansatz = (_steady if problem.duration is None else _rod)(problem)
    net = dde.nn.FNN([2, *HIDDEN, 1], ACTIVATION, "Glorot normal")
    ansatz(net)
    model, weights = dde.Model(data, net), [MAGNIFY] + [MAGNIFY * PENALTY] * len(data.bcs)
    model.compile("adam", lr=3e-3, loss_weights=weights, verbose=0)
    model.train(iterations=ADAM, callbacks=[snapshots], verbose=0)
    dde.optimizers.set_LBFGS_options(maxcor=50, ftol=0, gtol=0, maxiter=10**6)
    dde.optimizers.LBFGS_options.update(iter_per_step=100, fun_per_step=125)
    model.compile("L-BFGS", loss_weights=weights, verbose=0)
    model.train(callbacks=[snapshots], verbose=0)
    for moment, state in snapshots.kept:
        net.load_state_dict(state)
        yield moment, lambda *where: torch.from_numpy(model.predict(np.column_stack(where))[:, 0])


def _steady(problem):
    square = dde.geometry.Rectangle([0, 0], [1, 1])
    law = problem.media[0].conductivity
    strongest = law.parallel

    def coefficients(points):
        """The source, and the factors of u_x, u_y, u_xx, u_xy and u_yy."""
        x = points.T
        drift = sum(
            (conductivity(law, x + h)[i] - conductivity(law, x - h)[i]) / 2e-6
            for i, h in enumerate(1e-6 * np.eye(2)[:, :, None])
        )
        (xx, xy), (_, yy) = conductivity(law, x)
        table = np.array([at(problem.media[0].source, x), *drift, xx, 2 * xy, yy])
        return table.T / strongest

    def equation(x, u, table):
        slope = dde.grad.jacobian(u, x, i=0)
        along_x, along_y = (dde.grad.jacobian(slope, x, i=i) for i in (0, 1))
        terms = torch.cat([slope, along_x, along_y[:, 1:]], 1)
        return table[:, :1] + (table[:, 1:] * terms).sum(1, keepdim=True)

    conditions, zeros = [], []
    for side, condition in problem.boundary.items():
        axis, end = "xy".index(side[0]), float(side.endswith("max"))
        points = np.insert(np.linspace(0, 1, 32)[:, None], axis, end, 1)
        g = at(condition.g, points.T)[:, None]
        if isinstance(condition, ff.Neumann):  # the field meets these sides at right angles

            def inflow(x, u, _, axis=axis, end=end):
                return (2 * end - 1) * dde.grad.jacobian(u, x, j=axis)

            conditions.append(dde.icbc.PointSetOperatorBC(points, g / strongest, inflow))
        elif abs(g).max() > 1e-14:
            conditions.append(dde.icbc.PointSetBC(points, g))
        else:
            zeros.append((axis, end))

    def vanishing(x, u):
        for axis, end in zeros:
            u = u * 2 * (x[:, axis, None] - end)
        return u

    def ansatz(net):
        net.apply_feature_transform(lambda x: 4 * x - 2)
        net.apply_output_transform(vanishing)

    inside = square.random_points(POINTS, "Hammersley")
    data = dde.data.PDE(
        square, equation, conditions, anchors=inside, auxiliary_var_function=coefficients
    )
    return data, ansatz


def _rod(problem):
    """An insulated rod on [-1, 1], seen in logarithmic time."""
    times = dde.geometry.TimeDomain(0, problem.duration)
    region = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), times)

    def equation(x, u):
        residual = dde.grad.jacobian(u, x, j=1) - dde.grad.hessian(u, x, i=0, j=0)
        return residual * 6 * (x[:, 1:] + 0.01).sqrt()  # tames the first instants

    def ansatz(net):
        net.apply_feature_transform(lambda x: torch.stack([2 * x[:, 0], age(x)[:, 0] - 1.5], 1))

    def age(x):
        return (x[:, 1:] / 0.05).log1p()

    inside = dde.geometry.Rectangle([-1, 0], [1, 1]).random_points(POINTS, "Hammersley")
    inside[:, 1] = problem.duration * inside[:, 1] ** 3
    ends = np.array([(x, t) for x in (-1, 1) for t in np.linspace(0.15, 1, 32) ** 3])
    slope = dde.icbc.PointSetOperatorBC(ends, 0.0, lambda x, u, _: dde.grad.jacobian(u, x, j=0))
    first = np.column_stack([np.linspace(-1, 1, 64), np.zeros(64)])
    start = dde.icbc.PointSetBC(first, at(problem.initial, first.T[:1])[:, None])
    return dde.data.PDE(region, equation, [slope, start], anchors=inside), ansatz
