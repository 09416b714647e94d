"""A parallel conductivity and a field angle from 50 exact measurements, beside DeepXDE.

Both start a factor of 10 and 20° away. Run with -s to see the table.
"""

import math
import os
import time

import numpy as np
import pytest
import torch
from families import ANGLE, K, bump, cooling, heating, plasma, sensors, slab

import fosls_fast as ff

START = {"k": 10 * K, "angle": ANGLE + math.radians(20)}
SECONDS = float(os.environ.get("PEER_SECONDS", 60))
X = sensors()


def error(k, angle):
    """The worse of the relative error of k and the error of the angle, which has period π."""
    return max(abs(k / K - 1), abs(math.remainder(angle - ANGLE, math.pi)))


def test_plasma(benchmark):
    result = benchmark.pedantic(ff.fit, (plasma, START, X, bump(X)), rounds=3, warmup_rounds=1)
    print(f"\nerror {error(**result.parameters):.1e}")
    assert error(**result.parameters) < 1e-6


def test_robin_coefficient_from_a_transient(benchmark):
    x, t = X.T
    arguments = slab, {"h": 20.0}, x, cooling(x, t, 2.0)
    result = benchmark.pedantic(ff.fit, arguments, {"t": t}, rounds=1)
    print(f"\nerror {abs(result.parameters['h'] / 2 - 1):.1e}")
    assert result.parameters["h"] == pytest.approx(2, rel=1e-6)


def deepxde_history(seconds, layers=(32, 32), points=250, adam=200, weight=10.0):
    """(seconds, error) along a run of DeepXDE's inverse mode: Adam, then L-BFGS, in float64.

    It is given every help: exact walls, log k as the unknown, and an equation scaled to order 1.
    """
    os.environ["DDE_BACKEND"] = "pytorch"
    dde = pytest.importorskip("deepxde")
    dde.config.set_default_float("float64")
    dde.config.set_random_seed(0)
    log_k, angle = dde.Variable(math.log(START["k"])), dde.Variable(START["angle"])

    def pde(x, u, f):
        xx, xy, yy = (dde.grad.hessian(u, x, i=i, j=j) for i, j in ((0, 0), (0, 1), (1, 1)))
        c, s, k = angle.cos(), angle.sin(), log_k.exp()
        return (xx + yy + (k - 1) * (c * c * xx + 2 * c * s * xy + s * s * yy) + f) / (10 * k)

    class Clock(dde.callbacks.Callback):
        def on_epoch_end(self):
            now = time.perf_counter() - start
            history.append((now, error(log_k.exp().item(), angle.item())))
            self.model.stop_training = now > seconds

    history, start = [], time.perf_counter()
    data = dde.data.PDE(
        dde.geometry.Rectangle([0, 0], [1, 1]),
        pde,
        [dde.icbc.PointSetBC(X, bump(X)[:, None])],
        num_domain=points,
        anchors=X,
        auxiliary_var_function=lambda x: heating(x)[:, None],
    )
    net = dde.nn.FNN([2, *layers, 1], "tanh", "Glorot normal")
    net.apply_feature_transform(lambda x: 2 * x - 1)
    net.apply_output_transform(lambda x, u: 16 * (x * (1 - x)).prod(1, keepdim=True) * u)
    model = dde.Model(data, net)
    # torch's L-BFGS drops updates below an absolute size, and stalls unless the loss is scaled up.
    shared = {"loss_weights": [1e8, 1e8 * weight], "external_trainable_variables": [log_k, angle]}
    model.compile("adam", lr=1e-2, verbose=0, **shared)
    model.train(adam, callbacks=[Clock()], verbose=0)
    dde.optimizers.set_LBFGS_options(maxcor=50, ftol=0, gtol=0, maxiter=10**6)
    dde.optimizers.LBFGS_options.update(iter_per_step=100, fun_per_step=125)
    model.compile("L-BFGS", verbose=0, **shared)
    model.train(callbacks=[Clock()], verbose=0)
    torch.set_default_dtype(torch.float32)
    return np.array(history)


def test_beside_deepxde():
    """For each error that DeepXDE gets below for good, the time that each of the two needs."""
    times, errors = deepxde_history(SECONDS).T
    held = np.maximum.accumulate(errors[::-1])[::-1]
    reached = errors[times > 0.9 * times[-1]].max()
    ff.fit(plasma, START, X, bump(X))
    print(f"\n{'error':>8} {'DeepXDE':>8} {'fit':>6} {'its error':>9} {'ratio':>6}")
    for goal in [goal for goal in (1e-2, 1e-3, 1e-4, 1e-5) if goal > reached] + [reached]:
        start = time.perf_counter()
        found = error(**ff.fit(plasma, START, X, bump(X), tol=min(goal, 0.5)).parameters)
        ours, theirs = time.perf_counter() - start, times[held <= goal][0]
        print(f"{goal:8.1e} {theirs:8.1f} {ours:6.2f} {found:9.1e} {theirs / ours:6.0f}")
        assert found < goal
