"""What an integrator returns: a solution on one space, with what it takes to judge it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from .._linalg import triangle
from .._problems.geometry.records import Array
from .._results.polynomials import Shapes, Window
from .._spaces.amplitudes import Amplitudes
from .factors import Factors
from .form import Conduction, Form


class Drift(NamedTuple):
    """The last sweep of iterated penalty."""

    change: Array
    multiple: float  # of such changes that all further sweeps would add up to, with this one
    unfinished: bool  # whether the changes were still shrinking


@dataclass(frozen=True, eq=False)
class Approximation:
    """k functions of the form's basis, to be weighted by `amplitudes`; one, if steady."""

    form: Form
    conduction: Conduction
    factors: Factors  # of conduction + shift·mass, for the dual problem
    shift: float
    functions: Array  # [k, N]
    tensors: Array  # with `corrections` and `inflows`, as in `Shapes`
    corrections: Array | None
    inflows: Array
    amplitudes: Amplitudes | None = None
    imbalance: tuple[float, float] = (0.0, 0.0)  # heat that is left over, and that moves in all
    drift: Drift | None = None
    driven: bool = False  # see `Conduction.drives`
    unsettled: float = 0.0  # the relative error that more modes would remove

    def at(self, times: Array | None) -> Array:
        """The functions' weights [m, k]."""
        return (
            np.ones((1, 1)) if times is None or self.amplitudes is None else self.amplitudes(times)
        )

    @property
    def end(self) -> float:
        return 0.0 if self.amplitudes is None else float(self.amplitudes.edges[-1])

    @cached_property
    def window(self) -> Window:
        """The same in the user's units, apart from the solver."""
        basis, unit = self.form.basis, self.form.unit
        more = None if self.corrections is None else unit * basis.to_space(self.corrections)
        u = basis.to_space(self.functions)
        return Window(
            Shapes(basis.space, u, unit * self.tensors, more, self.inflows), self.amplitudes
        )


class Integrator(Protocol):
    """Solves a form over its own span of time, to a relative `accuracy`.

    `size` is the variation of u, or 0 if that is not yet known. `like` is an earlier result on any
    space, which may serve as a guess.
    """

    def __call__(
        self, form: Form, accuracy: float, size: float, like: Window | None
    ) -> Approximation: ...


def norms(form: Form, weights: Array, functions: Array) -> Array:
    """The RMS of each mix `weights @ functions`. If they are many, they are not formed."""
    roots = np.sqrt(form.basis.shares)
    if len(weights) < 4 * len(functions):
        rows = weights @ functions * roots
    else:
        rows = weights @ triangle((functions * roots).T).T
    largest = abs(rows).max(initial=0) or 1.0
    return largest * np.linalg.norm(rows / largest, axis=1)


def variation(form: Form, function: Array) -> float:
    """The RMS of a function about its mean."""
    starts, volumes, rest = form.basis.space.starts, form.basis.volumes, function.ravel().copy()
    rest[starts] -= rest[starts] @ volumes / volumes.sum()
    return form.norm(rest)
