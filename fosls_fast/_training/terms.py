"""The terms of a loss, and what an objective asks of the object that evaluates one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from .._kernels import Jet, Layers, Pointwise, first_tensor
from .._lsq.derivatives import Pairs
from .._problems.data import on_cpu

Function = Callable[[Jet], Tensor]
Place = tuple[torch.dtype, torch.device]
FLOAT64: Place = torch.float64, torch.device("cpu")
Squares = Tensor | list[Pointwise]  # a sum, or rows that the kernels can sum with other terms'
Index = slice | Tensor | None  # some of a rank's points, or all


@dataclass(frozen=True, eq=False)
class Term:
    """weight · share · mean over `points` [N, D] of the squared rows of a residual.

    `residual(block)` is the function from the network's jet at `points[block]` to rows [N, R], in
    float64 on the CPU. `names` has a name for each row, or one for all. Terms of one name add up
    to a part of the loss, which is reported before its `weight`. `inputs`, if given, maps the
    points to the network's inputs in place of the objective's own map. A term that is built
    `often` repays compiling its rows. `watch` gives numbers that change if its functions do.
    """

    names: tuple[str, ...]
    points: Tensor
    residual: Callable[[Any], Function]
    pairs: Pairs = ()
    linear: bool = True
    weight: float = 1.0
    share: float = 1.0
    inputs: Callable[[Tensor], Tensor] | None = None
    often: bool = False
    watch: Callable[[], list[Any]] | None = None


@dataclass(frozen=True, eq=False)
class UserTerm:
    """The same for a user's `function(x, *jets, data)`, with a jet for each of `groups` [N, D].

    The jets are those of `model(net)` if there is a model, and otherwise those of the network.
    """

    names: tuple[str]
    groups: tuple[Tensor, ...]
    function: Callable[..., Tensor]
    data: Tensor | None = None
    pairs: Pairs = ()
    weight: float = 1.0
    share: float = 1.0
    model: Callable[[Any], Callable[[Tensor], Tensor]] | None = None
    backend: str | None = None  # in place of the objective's

    @property
    def points(self) -> Tensor:
        return self.groups[0]


class Subject(NamedTuple):
    """A network as one call sees it, with its `layers` if it is a plain multilayer perceptron."""

    net: Callable[[Tensor], Tensor]
    layers: Layers | None
    place: Place

    @staticmethod
    def of(net: Callable[[Tensor], Tensor], widths: tuple[int, int]) -> Subject:
        if layers := Layers.of(net):
            if (layers.inputs, layers.outputs) != widths:
                raise ValueError(
                    f"net has {layers.inputs} inputs and {layers.outputs} outputs, but this loss "
                    f"needs {widths[0]} and {widths[1]}; "
                    "build MLP([loss.inputs, ..., loss.outputs])"
                )
            return Subject(net, layers, (layers.dtype, layers.device))
        like = first_tensor(net)
        like = torch.empty(0) if like is None else like
        return Subject(net, None, (like.dtype, like.device))


class Evaluator(Protocol):
    """A rank's part of one term. Rows include the factor √(share / N), and no weight."""

    share: range  # of the term's points

    def rows(self, subject: Subject, index: Index) -> Tensor:
        """[n, R], differentiable."""

    def squares(self, subject: Subject, index: Index, weights: Tensor) -> Squares:
        """Σ weights · rows², for one weight or R of them; differentiable."""

    def jacobian(
        self, subject: Subject, index: Index, parameters: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The rows [n, R] and their derivatives [n R, P]."""

    def parameters(self, subject: Subject) -> list[Tensor]:
        """The leaves that the rows depend on."""

    def capturable(self, subject: Subject) -> bool:
        """Whether `squares` runs wholly on the network's device."""


@contextmanager
def lasting() -> Iterator[None]:
    """For tensors that outlive the call: they belong to no mode or transform of the caller's."""
    with torch.inference_mode(False), temporarily_clear_interpreter_stack(), on_cpu():
        yield
