"""Sparse Chebyshev series in the parameters, by weighted least squares on scattered samples.

Unlike interpolation on a sparse grid, least squares can weight each sample by one over its size,
which a u that spans decades needs; it averages the solver's errors; and it can use every sample
that first served as a check. Leaving one sample out at a time chooses terms and coordinates.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._results.surrogate import MOST_DEGREE, Parameter, coordinates


class Series(NamedTuple):
    """Terms in these coordinates, and each sample's error [S] were it left out."""

    parameters: tuple[Parameter, ...]
    degrees: list[tuple[int, ...]]
    errors: np.ndarray

    @property
    def score(self) -> float:
        return float(np.sqrt(np.mean(self.errors**2)))


class Regression:
    """Fits `rows` [S, c] at `values` [S, n]. Times `weights` [S], their errors are relative.

    `metric` [c] weights the columns, and errors below `floor` are not worth a term.
    """

    def __init__(
        self, values: Tensor, rows: Tensor, weights: Tensor, metric: Tensor, floor: float
    ) -> None:
        self.values, self.rows, self.weights, self.floor = values, rows, weights[:, None], floor
        left, sizes, _ = torch.linalg.svd(rows * self.weights * metric, full_matrices=False)
        self.targets = (left * sizes)[:, : 1 + int((sizes > 0.1 * floor).sum())].numpy()

    def coefficients(self, series: Series) -> tuple[Tensor, Tensor]:
        """The series in plain Chebyshev products: their degrees [m, n] and coefficients [m, c]."""
        z, pivot = self._coordinates(series.parameters)
        design = torch.from_numpy(_terms(z, pivot, series.degrees).T) * self.weights
        order = self.weights[:, 0].argsort(descending=True)  # QR needs the heavy rows first
        q, r = torch.linalg.qr(design[order])
        own = torch.linalg.solve_triangular(r, q.T @ (self.rows * self.weights)[order], upper=True)
        plain: dict[tuple[int, ...], Tensor] = {}
        for term, row in zip(series.degrees, own, strict=True):
            factors = [
                [(d, 0.5), (abs(d - 2), 0.5), (d - 1, -c)] if d else [(0, 1.0)]
                for d, c in zip(term, pivot, strict=True)
            ]
            for product in itertools.product(*factors):
                degrees, shares = zip(*product, strict=True)
                plain[degrees] = plain.get(degrees, 0) + math.prod(shares) * row
        return torch.tensor(list(plain)), torch.stack(list(plain.values()))

    def _coordinates(self, parameters: tuple[Parameter, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The samples' [S, n], and their weighted mean, which lies where u is least."""
        z = coordinates(parameters, self.values).numpy()
        return z, np.average(z, 0, self.weights[:, 0].square().numpy())

    def search(self, parameters: tuple[Parameter, ...], check: Callable[[], None]) -> Series:
        """The best series, trying other coordinates for one parameter at a time."""
        best = self.series(parameters)
        for j in range(len(parameters)):
            for other in _alternatives(parameters[j], self.values[:, j]):
                check()
                trial = self.series((*best.parameters[:j], other, *best.parameters[j + 1 :]))
                if max(trial.score, self.floor) < 0.8 * best.score:
                    best = trial
        return best

    def series(self, parameters: tuple[Parameter, ...]) -> Series:
        """Add the term that explains most, again and again, and keep the best stage.

        The candidates lie one or two degrees beyond a chosen term, since symmetry may leave
        every other degree without effect.
        """
        (z, pivot), weights = self._coordinates(parameters), self.weights.numpy()
        (count, n), left = z.shape, self.targets.copy()
        basis, leverage = np.empty((int(0.75 * count), count)), np.zeros(count)
        terms, offered, seen = [], [(0,) * n], {(0,) * n}
        columns, sizes = weights.T.copy(), np.linalg.norm(weights, axis=0)
        dots, best = columns @ left, (math.inf, 0, leverage)
        for m in range(len(basis)):
            lengths = np.linalg.norm(columns, axis=1)
            gains = np.linalg.norm(dots, axis=1) / np.maximum(lengths, 1e-300)
            if not (usable := lengths > 1e-13 * sizes).any():
                break
            i = int(np.where(usable, gains, -1).argmax())
            q = columns[i] - basis[:m] @ columns[i] @ basis[:m]
            basis[m] = q = q / np.linalg.norm(q)
            explained, overlaps = q @ left, columns @ q
            left -= q[:, None] * explained
            columns -= overlaps[:, None] * q
            dots -= overlaps[:, None] * explained
            leverage, sizes[i] = leverage + q**2, math.inf
            terms.append(offered[i])
            errors = np.linalg.norm(left, axis=1) / np.maximum(1 - leverage, 1e-13)
            if (score := np.sqrt(np.mean(errors**2))) < best[0]:
                best = score, m + 1, errors
            if errors.max() < self.floor or m > 1.5 * best[1] + 30:
                break
            if new := [term for term in _beyond(offered[i]) if term not in seen]:
                added = _terms(z, pivot, new) * weights.T
                sizes = np.append(sizes, np.linalg.norm(added, axis=1))
                added -= added @ basis[: m + 1].T @ basis[: m + 1]
                columns, dots = np.vstack([columns, added]), np.vstack([dots, added @ left])
                offered += new
                seen.update(new)
        return Series(parameters, terms[: best[1]], best[2])


def _terms(z: np.ndarray, pivot: np.ndarray, degrees: list[tuple[int, ...]]) -> np.ndarray:
    """Products [m, S] of the polynomials 1 and (z - pivot)·T_(d-1)(z).

    Where u vanishes, as at a source of 0, the weights are huge. A plain T_d would then help only
    together with a partner that cancels it there, which a greedy choice cannot find.
    """
    d = np.array(degrees)[:, None]
    return np.where(d > 0, (z - pivot) * np.cos((d - 1) * np.arccos(z)), 1).prod(2)


def _beyond(term: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    steps = np.eye(len(term), dtype=int)
    for step in sorted({tuple(a + b) for a in steps for b in (0 * a, *steps)}):
        if max(new := tuple(int(d + s) for d, s in zip(term, step, strict=True))) <= MOST_DEGREE:
            yield new


def logarithmic(p: Parameter) -> Parameter:
    """With a coordinate logarithmic over the whole range or, if that holds 0, over four decades."""
    least, most = sorted([abs(p.low), abs(p.high)])
    crosses = p.low <= 0 <= p.high
    return dataclasses.replace(p, knee=most / 10**4 if crosses else 1e-6 * least)


def _alternatives(p: Parameter, values: Tensor) -> list[Parameter]:
    """Other coordinates: all while the samples are few, then only the plainest and the nearest.

    A knee far below every sample would be a guess.
    """
    least, most = values[values != 0].abs().min().item(), max(abs(p.low), abs(p.high))
    decades = math.floor(math.log10(most / least)) + (p.low <= 0 <= p.high)
    knees = [math.inf, *(most / 10**i for i in range(1, min(decades, 16) + 1))]
    knees += [] if p.low <= 0 <= p.high else [logarithmic(p).knee, 0.0]
    if len(values) > 64:
        here = sum(knee > p.knee for knee in knees)
        near = knees[max(here - 1, 1) : here + 2]
        knees = [math.inf, *near] if len(values) <= 600 else []
    return [dataclasses.replace(p, knee=knee) for knee in knees if knee != p.knee]
