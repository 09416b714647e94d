"""Residuals that are functions of tensors with a row for each point, and treat each point alone."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .nested import dense_jacobian, leaves

POINTS_AT_ONCE = 32  # the cost of a Jacobian by torch grows as the square of this


class Pointwise:
    """The rows `function(*inputs)` [N, R], run by torch."""

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
        self.function, self.inputs = function, inputs

    def rows(self) -> Tensor:
        return self.function(*self.inputs)

    def squares(self, weights: Tensor) -> Tensor:
        """Σ weights · rows², for one weight or one for each of the R rows."""
        return (self.rows().square().sum(0) * weights).sum()

    def jacobian(self, parameters: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The rows [N, R] and their derivatives [N R, P]."""
        with torch.enable_grad():
            pieces = zip(*[tensor.split(POINTS_AT_ONCE) for tensor in self.inputs], strict=True)
            rows = (self.function(*piece) for piece in pieces)
            parts = [(r.detach(), dense_jacobian(r, parameters)) for r in rows]
        return torch.cat([r for r, _ in parts]), torch.cat([matrix for _, matrix in parts])

    def parameters(self) -> list[Tensor]:
        """The leaves that the rows depend on."""
        with torch.enable_grad():
            return leaves([self.function(*[tensor[:2] for tensor in self.inputs])])
