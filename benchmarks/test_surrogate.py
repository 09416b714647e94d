"""A surrogate over anisotropy 1 to 1e6 and field angle, beside new solves. Run with -s."""

import math
import statistics
import time
import timeit

import numpy as np
from families import channel, wave

import fosls_fast as ff


def test_beside_new_solves():
    start = time.perf_counter()
    model = ff.surrogate(channel, {"k": (1, 1e6), "angle": (0, math.pi / 2)}, 1e-4)
    build = time.perf_counter() - start

    rng = np.random.default_rng(1)
    x, draws = rng.random((1000, 2)), rng.random((1000, 2))
    unseen = [{"k": 1e6**a, "angle": b * math.pi / 2} for a, b in draws.tolist()]
    pairs = [(model(x, **values).numpy(), wave(x, **values)) for values in unseen]
    errors = [np.sqrt(np.mean((u - exact) ** 2)) / exact.std() for u, exact in pairs]

    def seconds(call, count):
        times = [timeit.timeit(lambda v=values: call(v), number=1) for values in unseen[:count]]
        return statistics.median(times)

    query = seconds(lambda values: model(x, **values), 1000)
    solve = seconds(lambda values: ff.solve(channel(**values), 1e-4)(x), 40)
    print(
        f"\nbuilt in {build:.1f} s from {model.solves} solves; estimate {model.error_estimate:.1e}"
        f"\nerror at unseen values: median {np.median(errors):.1e}, worst {max(errors):.1e}"
        f"\n1,000 points: {1e3 * query:.3f} ms, and {1e3 * solve:.1f} ms by a new solve: "
        f"{solve / query:.0f} times faster\nit pays after {build / (solve - query):.0f} queries"
    )
    assert max(errors) < 1e-4
