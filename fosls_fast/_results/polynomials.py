"""The fields that `solve` returns: a few shapes on a space, times amplitudes that vary in time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._problems.geometry import Layout
from .._problems.geometry.records import Array, Indices
from .._spaces.amplitudes import Amplitudes
from .._spaces.space import Space
from .._spaces.table import tables_at
from .field import Field, Piece

MOST_NUMBERS = 1 << 22  # of amplitudes at once


@dataclass(frozen=True, eq=False)
class Shapes:
    """k functions u of a space, each with σ = tensor·∇u + correction, and its inflow by side.

    The inflows are the solver's own numerical fluxes, which balance the heat exactly.
    """

    space: Space
    u: Array  # [k, N]
    tensors: Array  # [C, d, d]
    corrections: Array | None  # [k, d, N]
    inflows: Array  # [k, sides]

    def combined(self, weights: Array) -> Shapes:
        """The combinations of these with weights [m, k]."""
        more = None if self.corrections is None else np.tensordot(weights, self.corrections, 1)
        return Shapes(self.space, weights @ self.u, self.tensors, more, weights @ self.inflows)

    def at(self, x: Array, flux: bool, amplitudes: Array | None = None) -> Array:
        """u and, if asked, σ: [N, 1 or 1 + d], for amplitudes [N, k] or of the one shape."""
        k, d = len(self.u), x.shape[1]
        values = np.empty((len(x), 1 + d * flux))
        for some, table in tables_at(self.space, x, k * (1 + d * flux)):
            weights = np.ones((1, len(some))) if amplitudes is None else amplitudes[some].T
            jets = table.jets(self.u) if flux else table.values(self.u)[:, None]
            jets = np.einsum("kp,kcp->cp", weights, jets)
            if flux:
                jets[1:] = np.einsum("pab,bp->ap", self.tensors[table.cells], jets[1:])
            if flux and self.corrections is not None:
                more = table.values(self.corrections.reshape(k * d, -1)).reshape(k, d, -1)
                jets[1:] += np.einsum("kp,kcp->cp", weights, more)
            values[some] = jets.T
        return values


@dataclass(frozen=True, eq=False)
class Window:
    """A field over some span of time or, with one shape and no amplitudes, a steady one."""

    shapes: Shapes
    amplitudes: Amplitudes | None

    def at(self, x: Array, t: Array | None, flux: bool) -> Array:
        """u - offset and, if asked, σ."""
        if self.amplitudes is None or t is None:
            return self.shapes.at(x, flux)
        if t.min() == t.max():
            return self.shapes.combined(self.amplitudes(t[:1])).at(x, flux)
        parts = np.array_split(np.arange(len(x)), 1 + len(x) * len(self.amplitudes) // MOST_NUMBERS)
        values = []
        for some in parts:
            times, which = np.unique(t[some], return_inverse=True)
            values.append(self.shapes.at(x[some], flux, self.amplitudes(times)[which]))
        return np.concatenate(values)


@dataclass(frozen=True, eq=False)
class Polynomials(Field):
    """One steady window, or windows that follow one another in time. Each gives u - offset."""

    windows: tuple[Window, ...]
    offset: float

    def __call__(self, x: Tensor, t: Tensor | None) -> Tensor:
        return self._at(x, t, True)

    def u(self, x: Tensor, t: Tensor | None) -> Tensor:
        return self._at(x, t, False)

    def pieces(self, t: float | None) -> list[Piece]:
        window, _ = next(self.during(None if t is None else np.array([t]), 1))
        return [Piece(*piece) for piece in window.shapes.space.mesh.pieces()]

    def inflow(self, layout: Layout, side: str, t: Tensor | None) -> Tensor:
        times, column = None if t is None else t.numpy(), layout.domain.sides.index(side)
        result = np.empty(1 if t is None else len(t))
        for window, index in self.during(times, 1):
            inflows = window.shapes.inflows[:, column]
            steady = times is None or window.amplitudes is None
            result[index] = inflows[0] if steady else window.amplitudes(times[index]) @ inflows  # type: ignore[index, misc]
        return torch.from_numpy(result)

    def during(self, t: Array | None, count: int) -> Iterator[tuple[Window, Indices]]:
        """Each window with the indices of its times, or the steady one with all `count`."""
        if t is None:
            yield self.windows[0], np.arange(count)
            return
        ends = [window.amplitudes.edges[-1] for window in self.windows[:-1] if window.amplitudes]
        which = np.searchsorted(ends, t)
        for i in np.flatnonzero(np.bincount(which)).tolist():
            yield self.windows[i], np.flatnonzero(which == i)

    def _at(self, x: Tensor, t: Tensor | None, flux: bool) -> Tensor:
        if (t is None) != (self.windows[0].amplitudes is None):
            raise ValueError("the field and its solution disagree on whether it is steady")
        points, times = x.numpy(), None if t is None else t.numpy()
        values = np.empty((len(x), 1 + x.shape[1] * flux))
        for window, index in self.during(times, len(x)) if len(x) else ():
            values[index] = window.at(points[index], None if times is None else times[index], flux)
        values[:, 0] += self.offset
        return torch.from_numpy(values)
