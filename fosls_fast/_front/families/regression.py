"""Sparse Chebyshev series in the parameters, by weighted least squares on scattered samples.

Unlike interpolation on a sparse grid, least squares can weight each sample by one over its size,
which a u that spans decades needs; it averages the solver's errors; and it can use every sample
that first served as a check. Leaving one sample out at a time chooses terms and coordinates.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._results.surrogate import MOST_DEGREE, Parameter, chebyshev, coordinates


class Series(NamedTuple):
    """Terms [m, n] in these coordinates, and each sample's error [S] were it left out."""

    parameters: tuple[Parameter, ...]
    degrees: Tensor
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

    def coefficients(self, series: Series) -> Tensor:
        """[m, c]."""
        design = chebyshev(coordinates(series.parameters, self.values), series.degrees)
        order = self.weights[:, 0].argsort(descending=True)  # QR needs the heavy rows first
        q, r = torch.linalg.qr((design * self.weights)[order])
        return torch.linalg.solve_triangular(r, q.T @ (self.rows * self.weights)[order], upper=True)

    def search(self, parameters: tuple[Parameter, ...], check: Callable[[], None]) -> Series:
        """The best series, trying other coordinates for one parameter at a time."""
        best = self.series(parameters)
        for j in range(len(parameters)):
            for other in _alternatives(parameters[j], len(self.values)):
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
        angles, weights = coordinates(parameters, self.values).acos().numpy(), self.weights.numpy()
        (count, n), left = angles.shape, self.targets.copy()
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
                added = np.cos(angles * np.array(new)[:, None]).prod(2) * weights.T
                sizes = np.append(sizes, np.linalg.norm(added, axis=1))
                added -= added @ basis[: m + 1].T @ basis[: m + 1]
                columns, dots = np.vstack([columns, added]), np.vstack([dots, added @ left])
                offered += new
                seen.update(new)
        return Series(parameters, torch.tensor(terms[: best[1]]), best[2])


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


def _alternatives(p: Parameter, count: int) -> list[Parameter]:
    """Other coordinates: all kinds while samples are few, and then only the neighbouring knees."""
    least, most = sorted([abs(p.low), abs(p.high)])
    if p.low <= 0 <= p.high:
        knees = [most / 10**i for i in range(10, 0, -1)]
    else:
        decades = range(math.floor(math.log10(most / least)), 0, -1)
        knees = [0.0, logarithmic(p).knee, *(most / 10**i for i in decades)]
    knees.append(math.inf)
    here = knees.index(p.knee)
    near = knees if count <= 64 else knees[max(here - 1, 0) : here + 2] if count <= 300 else []
    return [dataclasses.replace(p, knee=knee) for knee in near if knee != p.knee]
