"""How soon `ff.train` reaches the error that DeepXDE reaches in two minutes, on usual PINNs.

    python benchmarks/networks_to_error.py [--seconds 120] [N1 N4 ...]

Both get the network, points and loss weights of tests/networks.py, in float32 on one thread, and
are timed in CPU seconds without the measuring of errors. DeepXDE spends half its time on Adam and
the rest on L-BFGS, and is credited with the least error that it passes through. Its results are
kept in out/, so that a second run repeats only `ff.train`.
"""

import argparse
import contextlib
import io
import json
import math
import os
import statistics
import sys
import time
from pathlib import Path

import torch

import fosls_fast as ff

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from networks import PINNS  # noqa: E402

NAMES = [name for name in PINNS if name[:2] in ("N1", "N2", "N4", "N5", "N8")]
SEEDS = 3


class Watch:
    """The errors of a case against the CPU time spent on training it."""

    def __init__(self, pinn, every):
        self.pinn, self.every, self.start, self.errors = pinn, every, time.process_time(), []

    @property
    def seconds(self):
        return time.process_time() - self.start

    def look(self):
        now = self.seconds
        if not self.errors or now > self.errors[-1][0] + self.every:
            self.errors.append((now, self.pinn.error()))
            self.start += self.seconds - now


def equation(name, pinn, dde):
    """The case's equation as DeepXDE's examples write it."""
    first, second = dde.grad.jacobian, dde.grad.hessian

    def burgers(x, u):
        nu = pinn.coefficients[0].exp() if pinn.coefficients else 0.01 / math.pi
        return first(u, x, j=1) + u * first(u, x, j=0) - nu * second(u, x, i=0, j=0)

    def kovasznay(x, y):
        def momentum(k):
            transport = y[:, :1] * first(y, x, i=k, j=0) + y[:, 1:2] * first(y, x, i=k, j=1)
            laplacian = sum(second(y, x, component=k, i=i, j=i) for i in (0, 1))
            return transport + first(y, x, i=2, j=k) - laplacian / 20

        return [momentum(0), momentum(1), first(y, x, i=0, j=0) + first(y, x, i=1, j=1)]

    def laplace(x, u):
        f = pinn.residuals["pde"].data
        f = torch.cat([f.new_zeros(len(x) - len(f), 1), f])  # the boundary's points come first
        return sum(second(u, x, i=i, j=i) for i in range(x.shape[1])) + (name[:2] == "N5") * u - f

    return {"N1": burgers, "N2": burgers, "N4": kovasznay}.get(name[:2], laplace)


def by_deepxde(name, seconds):
    """The least error, and when it was reached."""
    os.environ["DDE_BACKEND"] = "pytorch"
    import deepxde as dde

    pinn = PINNS[name]()
    inside, known = pinn.residuals.values()
    conditions = [
        dde.icbc.PointSetBC(known.points.numpy(), known.data[:, k : k + 1].numpy(), component=k)
        for k in range(pinn.outputs)
    ]
    box, pde = dde.geometry.Hypercube(*pinn.bounds), equation(name, pinn, dde)
    net = dde.nn.NN()
    net.own, net.forward = pinn.net, pinn.net.forward
    model = dde.Model(dde.data.PDE(box, pde, conditions, anchors=inside.points.numpy()), net)
    options = {
        "loss_weights": [1] * pinn.outputs + [known.weight] * pinn.outputs,
        "external_trainable_variables": pinn.coefficients or None,
    }
    watch = Watch(pinn, 1.0)

    class Until(dde.callbacks.Callback):
        def __init__(self, limit):
            super().__init__()
            self.limit = limit

        def on_epoch_end(self):
            watch.look()
            self.model.stop_training = watch.seconds > self.limit

    dde.optimizers.set_LBFGS_options(ftol=0, gtol=0, maxiter=10**6)
    dde.optimizers.LBFGS_options.update(iter_per_step=50, fun_per_step=63)
    with contextlib.redirect_stdout(io.StringIO()):
        model.compile("adam", lr=1e-3, **options)
        model.train(iterations=10**6, display_every=10**6, callbacks=[Until(seconds / 2)])
        model.compile("L-BFGS", **options)
        model.train(display_every=10**6, callbacks=[Until(seconds)])
    return min((error, when) for when, error in watch.errors if math.isfinite(error))


def by_train(name, seed, goal, seconds):
    """The seconds to reach `goal`, building the loss included, and the least error."""
    watch = Watch(pinn := PINNS[name](), 0.0)

    def callback(iteration, loss):
        watch.look()
        return watch.errors[-1][1] <= goal or watch.seconds > seconds

    ff.train(pinn.net, pinn.loss(seed=seed), 10**6, callback=callback, progress=False)
    when, error = watch.errors[-1]
    return when if error <= goal else math.inf, min(error for _, error in watch.errors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--seconds", type=float, default=120.0)
    parser.add_argument("--seeds", type=int, default=SEEDS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    ff.train(
        (pinn := PINNS["N1"](0.01)).net, pinn.loss(), 1, progress=False
    )  # imports are not timed
    for name in arguments.names:
        kept = Path("out", f"deepxde-{name}-{arguments.seconds:g}.json")
        if not kept.exists():
            kept.parent.mkdir(exist_ok=True)
            kept.write_text(json.dumps(by_deepxde(name, arguments.seconds)))
        goal, when = json.loads(kept.read_text())
        print(f"{name}: DeepXDE {goal:.1e} after {when:.0f} s", end="", flush=True)
        runs = [
            by_train(name, seed, goal, arguments.seconds / 4) for seed in range(arguments.seeds)
        ]
        if runs:
            seconds = statistics.median(run[0] for run in runs)
            print(f"; ff.train {seconds:.2f} s, {arguments.seconds / seconds:.0f}× sooner", end="")
            print("".join(f" ({run[0]:.1f} s, {run[1]:.1e})" for run in runs), end="")
        print(flush=True)
