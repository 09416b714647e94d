"""The linear problem that one least-squares system stands for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..._physics.scales import Scales
from ..._problems.conductivity import is_uniform
from ..._problems.data import At, evaluate
from ..._problems.problems import Heat, Problem

State = Callable[[Tensor], Tensor]  # x [N, d] to the jets [N, 1 + d, 1 + d] of (u - offset, σ)


@dataclass(frozen=True, eq=False)
class Operator:
    """The linear problem (shift·c - div Λ∇) u = data that rows are made for."""

    problem: Problem
    scales: Scales
    exponent: float = 1.0  # the flux scale is λ_min^(1 - exponent) · λ_max^exponent
    penalty: float = 0.0  # the weight of the least parallel flux
    shift: float = 0.0
    ridge: float = 1e-14
    mode_ridge: float = 0.0  # the least ridge of the singular modes
    time: float | None = None
    state: State | None = None  # what a nonlinear problem is linearised about

    @property
    def tied(self) -> bool:
        """Whether patches have σ = Λ∇u built in, which leaves a quarter of the unknowns and rows.

        That takes constant and mildly anisotropic Λ. In the plane it would save too little.
        """
        uniform = all(is_uniform(medium.conductivity) for medium in self.problem.media)
        return self.problem.dimension == 3 and uniform and self.scales.anisotropy < 30

    def about(self, x: Tensor) -> Tensor:
        d = x.shape[1]
        return x.new_zeros(len(x), 1 + d, 1 + d) if self.state is None else self.state(x)

    def u(self, x: Tensor) -> Tensor:
        return self.about(x)[:, 0, 0] + self.scales.offset

    def initial(self, x: Tensor) -> Tensor:
        """The initial data less the offset, [N]."""
        assert isinstance(self.problem, Heat)
        return evaluate(self.problem.initial, "initial", At(x)) - self.scales.offset

    def at_rest(self, x: Tensor) -> Tensor:
        """The initial data as a state, with no slope or flux."""
        jets = x.new_zeros(len(x), 1 + x.shape[1], 1 + x.shape[1])
        jets[:, 0, 0] = self.initial(x)
        return jets

    def at(self, x: Tensor) -> At:
        return At(x, None if self.time is None else x.new_full((len(x),), self.time))


def rough_ridge(tol: float) -> float:
    """A transient's ridge. Rough data draw weights of 1/ridge, whose rounding must be below tol."""
    return min(max(1e-3 * tol, 1e-14), 1e-11)
