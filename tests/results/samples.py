"""Small problems with exact solutions, and the files that release 0.1 saved for them.

A release must open every file of an earlier one, so those under saved/ never change once
released. `python tests/results/samples.py` writes the files of the current format version: run
it only while that version is unreleased.
"""

import functools
from pathlib import Path

import numpy as np
import torch

import fosls_fast as ff
from fosls_fast._results.files import VERSION

SAVED = Path(__file__).parent / "saved"


class Inclusion:
    """A disc of conductivity 5 in a uniform gradient; the patches have modes."""

    tolerance = 1e-4

    def exact(self, x, t=None):
        square = np.maximum((x**2).sum(1, keepdims=True), 0.16)
        inside, pull = square == 0.16, -0.16 * 2 / 3 / square
        slope = [1, 0] * (1 + pull) - 2 * pull * x[:, :1] * x / square
        return x[:, 0] * (1 + pull[:, 0]), -np.where(inside, [5 / 3, 0], slope)

    def problem(self):
        wall = ff.Dirichlet(lambda x: self.exact(x.numpy())[0])
        disc = ff.Material(ff.Disk([0, 0], 0.4), conductivity=5)
        plate = ff.Box([-1, -1], [1, 1]) - ff.Polygon([(1, 0.5), (1, 1), (0.5, 1)], name="bevel")
        return ff.Diffusion(plate, 1, boundary=wall, materials=[disc])

    def solution(self):
        return ff.solve(self.problem(), self.tolerance)


class Cavity(Inclusion):
    """A point source in a spherical hole; the patches have poles."""

    tolerance = 1e-2

    def exact(self, x, t=None):
        r = np.linalg.norm(x, axis=1, keepdims=True)
        return 1 / r[:, 0], x / r**3

    def problem(self):
        body = ff.Box([-1, -1, -1], [1, 1, 1]) - ff.Ball([0, 0, 0], 0.5)
        return ff.Diffusion(body, 1, boundary=ff.Dirichlet(lambda x: self.exact(x.numpy())[0]))


class Rod(Inclusion):
    """One mode that decays, between an insulated end and one held at 300."""

    def exact(self, x, t):
        size = np.exp(-2 * t)
        return 300 + size * np.cos(x[:, 0]), 2 * size[:, None] * np.sin(x)

    def problem(self):
        ends = {"xmin": ff.Neumann(0), "xmax": ff.Dirichlet(300)}
        rod = ff.Interval(0, np.pi / 2)
        return ff.Heat(rod, 2, boundary=ends, initial=lambda x: 300 + x.cos(), duration=1)


class Network(Rod):
    """The same, by a trained network in the library's ansatz."""

    tolerance = 1e-3

    def solution(self):
        return trained(ff.HeatLoss(self.problem(), points=400), 30)


def trained(loss, iterations):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = ff.MLP([loss.inputs, 8, 8, loss.outputs])
    ff.train(net, loss, iterations, progress=False)
    return loss.solution(net)


SAMPLES = {"inclusion": Inclusion(), "cavity": Cavity(), "rod": Rod(), "network": Network()}


def saved(name):
    """A sample's solution from its first file, which is quicker than solving."""
    return ff.load(SAVED / f"v1-{name}.safetensors")


@functools.cache
def solved(name):
    return SAMPLES[name].solution()


def query(solution, n=200):
    """Points of the domain, with times if they are wanted."""
    x = solution.layout.sample(n, 1)
    return x, solution.duration and solution.duration * np.random.default_rng(0).random(n)


if __name__ == "__main__":
    for name in SAMPLES:
        solved(name).save(SAVED / f"v{VERSION}-{name}.safetensors")
