"""Gaussian beams that move over insulated boxes, with exact solutions by images."""

from dataclasses import dataclass

import numpy as np
import torch
from manufactured import earliest
from numpy.polynomial.legendre import leggauss

import fosls_fast as ff


def composite(edges, order):
    nodes, weights = leggauss(order)
    widths = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + widths * (nodes + 1)).ravel(), (widths * weights).ravel()


@dataclass
class Beam:
    """`path` takes times to the centre's coordinates, and `sigmas` are its widths.

    With one of those too few it falls on the top. It is on for a `pulse` in each `period`.
    """

    lengths: tuple
    sigmas: tuple
    path: object
    diffusivity: float
    duration: float
    tol: float
    pulse: float = np.inf
    period: float = np.inf

    def on(self, t):
        return t % self.period < self.pulse

    @property
    def problem(self):
        def heat(x, t):
            x, t = np.asarray(x), np.asarray(t)
            parts = zip(x.T, self.path(t), self.sigmas, strict=False)
            square = sum(((s - centre) / sigma) ** 2 for s, centre, sigma in parts)
            peak = 1 / np.prod(self.sigmas) / (2 * np.pi) ** (len(self.sigmas) / 2)
            return peak * np.exp(-square / 2) * self.on(t)

        d, walls = len(self.lengths), {"rest": ff.Neumann(0)}
        if surface := len(self.sigmas) < d:
            walls["xyz"[d - 1] + "max"] = ff.Neumann(heat)
        return ff.Heat(
            ff.Box([0] * d, self.lengths),
            self.diffusivity,
            source=0 if surface else heat,
            boundary=walls,
            initial=0,
            duration=self.duration,
        )

    def exact(self, axes, t):
        """u on the grid of these axes."""
        starts = np.arange(0, t, min(self.period, t))
        switches = (t - np.r_[starts, starts + self.pulse]).clip(0)
        edges = np.unique(
            np.r_[t * np.linspace(0, 1, 200), t * np.geomspace(1e-9, 1, 40), switches]
        )
        roots, w = composite(
            np.sqrt(edges), 5
        )  # of the age, as the kernel on a wall goes as 1/root
        age, factors = roots**2, []
        centres = [*self.path(t - age), self.lengths[-1]]
        for s, centre, sigma, length in zip(
            axes, centres, [*self.sigmas, 0], self.lengths, strict=False
        ):
            variance = sigma**2 + 2 * self.diffusivity * age
            reach = 1 + int(3 * variance.max() ** 0.5 / length)
            images = [
                k * centre + 2 * n * length for k in (1, -1) for n in range(-reach, reach + 2)
            ]
            bells = sum(np.exp(-((s[:, None] - image) ** 2) / (2 * variance)) for image in images)
            factors.append(bells / np.sqrt(2 * np.pi * variance))
        product = 2 * roots * w * self.on(t - age)
        for factor in factors[:-1]:
            product = product[..., None, :] * factor
        return product @ factors[-1].T

    def error(self, solution):
        """In the measure of `tol`, on a grid that resolves the beam, at some times of each kind."""
        edges = [
            np.linspace(0, length, 2 + int(length / sigma / 2))
            for length, sigma in zip(self.lengths, self.sigmas, strict=False)
        ]
        if len(edges) < len(self.lengths):
            edges.append(self.lengths[-1] * (1 - np.r_[np.geomspace(1, 1e-3, 7), 0]))
        axes, weights = zip(*(composite(own, 3) for own in edges), strict=True)
        x = torch.from_numpy(np.stack(np.meshgrid(*axes, indexing="ij"), -1)).flatten(0, -2)
        w = np.prod(np.meshgrid(*weights, indexing="ij"), 0).ravel()
        count = 8 if self.pulse == np.inf else 67
        s, end, errors = (np.arange(count) + 0.618) / count, self.duration, []
        for times in end * s, end * (earliest(self.problem) / end) ** (1 - s):
            exact = np.array([self.exact(axes, t).ravel() for t in times])
            found = np.array([solution(x, t).numpy() for t in times])
            about = exact - exact.mean(0) @ w / w.sum()
            errors.append(np.sqrt(((found - exact) ** 2 @ w).sum() / (about**2 @ w).sum()))
        return max(errors)


def line(start, velocity):
    return lambda t: [x + v * t for x, v in zip(start, velocity, strict=True)]


def circle(centre, radius, rate):
    return lambda t: [centre + radius * np.cos(rate * t), centre + radius * np.sin(rate * t)]


def through(duration, *points):
    """Along a polygon at an even speed."""
    lengths = np.r_[0, np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum()]
    times = duration * lengths / lengths[-1]
    return lambda t: [np.interp(t, times, column) for column in np.transpose(points)]


BEAMS = {
    "rod": Beam((40,), (0.5,), line([8], [12]), 2, 2, 1e-6),
    "edge": Beam((20, 6), (0.8,), line([5], [10]), 4, 1, 1e-3),
    "short": Beam((20, 12), (1, 1), line([6, 6], [8, 1]), 3, 1, 1e-3),
    "blinking": Beam((20, 12), (1, 1), line([6, 6], [8, 0]), 3, 1, 1e-3, 0.2, 0.4),
    "cooling": Beam((20, 12), (1, 1), line([6, 6], [8, 0]), 3, 40, 1e-4, 1),
    "wall": Beam((30, 8), (0.7,), line([5], [10]), 5, 2, 1e-4),
    "fast": Beam((60, 20), (0.6, 0.6), line([8, 10], [80, 0]), 5, 0.5, 1e-4),
    "slow": Beam((40, 20), (0.8, 0.8), line([8, 9], [0.8, 0]), 20, 30, 1e-4),
    "narrow": Beam((100, 100), (0.3, 0.3), line([30, 40], [15, 5]), 5, 2, 1e-4),
    "circle": Beam((30, 30), (0.6, 0.6), circle(15, 8, 2), 8, 2, 1e-4),
    "orbits": Beam((30, 30), (1, 1), circle(15, 6, 10), 8, 3, 1e-4),
    "raster": Beam(
        (30, 20),
        (0.5, 0.5),
        through(3, (5, 7), (25, 7), (25, 10), (5, 10), (5, 13), (25, 13)),
        5,
        3,
        1e-4,
    ),
    "pulsed": Beam((40, 15), (0.5, 0.5), line([10, 7], [10, 0]), 5, 2, 1e-4, 0.05, 0.1),
    "laser": Beam((30, 12, 5), (1, 1), line([5, 6], [8, 0]), 4, 2.5, 1e-3),
    "fast laser": Beam((40, 10, 6), (0.75, 0.75), line([5, 5], [30, 0]), 2.5, 1, 1e-3),
    "diagonal laser": Beam((20, 12, 5), (0.6, 0.6), line([3, 3], [8, 4]), 3.75, 1.5, 1e-3),
    "turning laser": Beam(
        (25, 20, 5), (0.9, 0.9), through(2, (5, 6), (19, 6), (19, 15)), 4, 2, 1e-3
    ),
    "circling laser": Beam((24, 24, 4), (1, 1), circle(12, 5, 2), 5, 3, 1e-3),
    "pulsed laser": Beam((30, 12, 5), (1, 1), line([5, 6], [8, 0]), 4, 2.5, 1e-3, 0.25, 0.5),
    "long laser": Beam((45, 12, 5), (0.5, 0.5), line([5, 5], [12, 0.5]), 4, 3, 1e-3),
    "weld": Beam((100, 50, 16), (3, 2, 1.3), line([15, 25, 8], [5, 0, 0]), 6, 14, 1e-3),
}
