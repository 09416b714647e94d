"""The true error of a solution, by an exact solution or by much finer finite elements."""

import functools
import hashlib
from pathlib import Path

import numpy as np
import time_to_error_fem as fem
from manufactured import earliest
from scipy.optimize import brentq
from time_to_error_meshes import Setting, plan_of

CACHE = Path(__file__).parents[1] / "out/references"
POINTS = 30_000


def r2_exact(points):
    """NAFEMS T4 by separation of variables."""
    biot = 750 / 52

    def equation(w):
        return w * np.sin(0.6 * w) - biot * np.cos(0.6 * w)

    starts = np.arange(2000) * np.pi / 0.6
    w = np.array([brentq(equation, a, a + np.pi / 1.2, xtol=1e-14) for a in starts])
    reflected = (w - biot) / (w + biot)
    a = 400 * np.sin(0.6 * w) / (1.2 * w + np.sin(1.2 * w)) / (1 + reflected * np.exp(-2 * w))
    return np.concatenate(
        [
            np.cos(w * x) * (np.exp(-w * y) + reflected * np.exp(w * (y - 2))) @ a
            for x, y in np.array_split(points.T[..., None], 40, 1)
        ]
    )


def reference(name, problem):
    """By scikit-fem, or in 3-D by NGSolve, which has higher orders there."""
    plan = plan_of(name)
    if problem.dimension < 3:
        return fem.solve(problem, plan, plan.reference)
    from time_to_error_ngsolve import solve

    return solve(name, problem, plan, plan.reference)


class Truth:
    """u at weighted random points: half even in volume, half crowded where cells are small."""

    def __init__(self, name, case):
        self.name, self.case, problem = name, case, case.problem
        plan, rng = plan_of(name), np.random.default_rng(99)
        grid = plan.grid(problem, Setting("Q1", max(10, plan.start[0] + 4), 1))
        mesh, mapping = grid.mesh, grid.mapping or grid.mesh.mapping()
        sizes = abs(mapping.detDF(mesh.refdom.p.mean(1, keepdims=True))[:, 0])
        chances = (sizes / sizes.sum() + 1 / len(sizes)) / 2
        cells, X = rng.choice(len(sizes), POINTS, p=chances), rng.random((mesh.dim(), POINTS, 1))
        if mesh.t.shape[0] == 3:
            X = np.where(X.sum(0) > 1, 1 - X, X)
        points = mapping.F(X, cells)[..., 0].T
        inside = problem.layout.label(points) >= 0
        weights = (abs(mapping.detDF(X, cells))[:, 0] / chances[cells])[inside]
        self.weights, self.queries = weights / weights.sum(), [(points[inside],)]
        if end := problem.duration:
            s = rng.random(inside.sum())
            times = end * s, end * (earliest(problem) / end) ** s
            self.queries = [(points[inside], t) for t in times]

    @functools.cached_property
    def values(self):
        if exact := r2_exact if self.name == "R2" else self.case.exact:
            return [np.asarray(exact(*at)) for at in self.queries]
        key = repr(plan_of(self.name).reference).encode() + self.queries[-1][-1].tobytes()
        path = CACHE / f"{self.name}-{hashlib.sha256(key).hexdigest()[:8]}.npy"
        if not path.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            solution = reference(self.name, self.case.problem)
            np.save(path, [solution(*at) for at in self.queries])
        return np.load(path)

    def error(self, solution):
        """RMS error over the RMS of u about its mean; the worse of the two scales of time."""
        w, pairs = self.weights, zip(self.queries, self.values, strict=True)
        squares = [
            w @ (np.asarray(solution(*at)) - u) ** 2 / (w @ (u - w @ u) ** 2) for at, u in pairs
        ]
        return float(np.fmin(np.max(squares), 1e6) ** 0.5)
