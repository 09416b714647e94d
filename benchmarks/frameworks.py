"""DeepXDE and PINA as their users set them up, with and without the one line `ff.fuse`.

    python -m benchmarks.frameworks [iterations]

Both runs start from the same weights, so their losses must agree. Times are the process's own.
The runs on Burgers' equation are short, so those are the median of five.
"""

import contextlib
import io
import logging
import math
import os
import random
import sys
import time

import numpy as np
import torch

import fosls_fast as ff

os.environ["DDE_BACKEND"] = "pytorch"


def burgers(dde):
    """The sizes are those of DeepXDE's own example."""
    domain = dde.geometry.GeometryXTime(
        dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 0.99)
    )

    def pde(x, u):
        u_x, u_t = (dde.grad.jacobian(u, x, j=j) for j in (0, 1))
        return u_t + u * u_x - 0.01 / math.pi * dde.grad.hessian(u, x, i=0, j=0)

    conditions = [
        dde.icbc.DirichletBC(domain, lambda x: 0, lambda _, on: on),
        dde.icbc.IC(domain, lambda x: -np.sin(np.pi * x[:, :1]), lambda _, on: on),
    ]
    data = dde.data.TimePDE(domain, pde, conditions, 2540, 80, 160)
    return data, dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal")


def kovasznay(dde):
    domain, rate = dde.geometry.Rectangle([-0.5, -0.5], [1, 1.5]), 10 - math.hypot(10, 2 * math.pi)

    def pde(x, y):
        d, rows = [[dde.grad.jacobian(y, x, i, j) for j in (0, 1)] for i in range(3)], []
        for i in (0, 1):
            laplacian = sum(dde.grad.hessian(y, x, component=i, i=j, j=j) for j in (0, 1))
            rows.append(y[:, :1] * d[i][0] + y[:, 1:2] * d[i][1] + d[2][i] - laplacian / 20)
        return [*rows, d[0][0] + d[1][1]]

    exact = [
        lambda x: 1 - np.exp(rate * x[:, :1]) * np.cos(2 * np.pi * x[:, 1:]),
        lambda x: rate / (2 * np.pi) * np.exp(rate * x[:, :1]) * np.sin(2 * np.pi * x[:, 1:]),
        lambda x: (1 - np.exp(2 * rate * x[:, :1])) / 2,
    ]
    places = [lambda x, on: on] * 2 + [lambda x, on: on and np.isclose(x[0], 1)]
    conditions = [dde.icbc.DirichletBC(domain, exact[i], places[i], component=i) for i in range(3)]
    data = dde.data.PDE(domain, pde, conditions, 2601, 400)
    return data, dde.nn.FNN([2, 50, 50, 50, 50, 3], "tanh", "Glorot normal")


def deepxde(problem, wrap, iterations, optimizer="adam"):
    """The trained model, with the seconds that its iterations took after the first three."""
    import deepxde as dde

    with contextlib.redirect_stdout(io.StringIO()):
        dde.config.set_random_seed(0)
        data, net = problem(dde)
        model = dde.Model(data, wrap(net))
        model.compile("adam", lr=1e-3)
        model.train(iterations=3)
        if optimizer == "L-BFGS":
            dde.optimizers.set_LBFGS_options(maxiter=iterations)
            dde.optimizers.LBFGS_options["iter_per_step"] = iterations  # or it takes 1,000
            model.compile(optimizer)
        start = time.process_time()
        model.train(iterations=iterations)
    return model, time.process_time() - start


def pina(wrap, iterations, points=2500):
    """The last loss of Poisson's equation, and the seconds that training took."""
    from pina import Condition, Trainer
    from pina.domain import CartesianDomain
    from pina.equation import Equation
    from pina.equation.zoo import FixedValue
    from pina.model import FeedForward
    from pina.operator import laplacian
    from pina.problem import SpatialProblem
    from pina.solver import PhysicsInformedSingleModelSolver

    def residual(x, u):
        return laplacian(u, x) - torch.sin(math.pi * x.extract("x")) * x.extract("y")

    square = CartesianDomain({"x": [0, 1], "y": [0, 1]})

    class Poisson(SpatialProblem):
        output_variables, spatial_domain = ["u"], square
        domains = {"inside": square, "walls": square.partial()}
        conditions = {
            "inside": Condition(domain="inside", equation=Equation(residual)),
            "walls": Condition(domain="walls", equation=FixedValue(0.0)),
        }

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.manual_seed(0)
    random.seed(0)
    problem = Poisson()
    problem.discretise_domain(points, "random", domains=["inside"])
    problem.discretise_domain(points // 10, "random", domains=["walls"])
    net = wrap(FeedForward(2, 1, layers=[50] * 4))
    solver = PhysicsInformedSingleModelSolver(problem, net)
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = Trainer(solver, max_epochs=iterations, accelerator="cpu", **quiet)
    start = time.process_time()
    trainer.train()
    return trainer.callback_metrics["train_loss"].item(), time.process_time() - start


def main():
    iterations = int(sys.argv[1]) if sys.argv[1:] else 200

    def run(problem, optimizer):
        def once(wrap):
            model, seconds = deepxde(problem, wrap, iterations, optimizer)
            return sum(model.train_state.loss_train), seconds

        return once

    runs = {
        "DeepXDE, Burgers, Adam": run(burgers, "adam"),
        "DeepXDE, Burgers, L-BFGS": run(burgers, "L-BFGS"),
        "DeepXDE, Kovasznay, Adam": run(kovasznay, "adam"),
        "PINA, Poisson, Adam": lambda wrap: pina(wrap, iterations),
    }
    for name, once in runs.items():
        pairs = [
            (once(lambda net: net), once(lambda net: ff.fuse(net, "fused")))
            for _ in range(5 if "Burgers" in name else 1)
        ]
        pairs.sort(key=lambda pair: pair[0][1] / pair[1][1])
        (plain, slow), (fused, fast) = pairs[len(pairs) // 2]
        print(f"{name}: {slow:.2f} s, fused {fast:.2f} s ({slow / fast:.2f} times)", end="; ")
        print(f"losses {plain:.5g} and {fused:.5g}", flush=True)


if __name__ == "__main__":
    main()
