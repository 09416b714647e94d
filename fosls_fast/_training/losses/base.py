"""What every loss does: hold its terms as kernel batches, and give their sum for a network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._kernels import first_tensor
from ..._problems.data import whole
from ..objective import Objective
from ..ranks import Ranks
from ..terms import Term, UserTerm


class Loss:
    """A sum of mean squares. A network for it has `inputs` inputs and `outputs` outputs.

    If `torch.distributed` is initialised and `distributed` is left on, each rank holds a share
    of the points, and every rank gets the whole loss and the whole gradient.
    """

    inputs: int
    outputs: int

    def __init__(self, seed: int, backend: str, distributed: bool) -> None:
        if backend not in ("auto", "fused", "reference"):
            raise ValueError(f"backend must be 'auto', 'fused' or 'reference', got {backend!r}")
        self.seed, self.backend = whole(seed, "seed", 0, 2**32 - 1), backend
        self._ranks = Ranks.world() if distributed else Ranks()
        self._agreed: Tensor | None = None
        self._draws = 0

    def __call__(self, net: nn.Module) -> Tensor:
        """The loss: a scalar in the dtype of `net`, on its device."""
        return self.objective.value(self.network(net))

    def terms(self, net: nn.Module) -> dict[str, Tensor]:
        """The named parts of the loss, before their weights."""
        return self.objective.parts(self.network(net))

    def resample(self) -> None:
        """Draw new points where a count was given. Grids and given points stay."""
        self._draw(self._draws + 1)

    def state_dict(self) -> dict[str, Any]:
        """What a loss built with the same arguments needs to go on with the same points."""
        return {"seed": self.seed, "draws": self._draws}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Return to the points of `state_dict`."""
        if not isinstance(state, Mapping) or set(state) != {"seed", "draws"}:
            raise ValueError(f"state must come from a loss's state_dict(), got {state!r:.80}")
        draws = whole(state["draws"], "the state's draws", 0)
        self.seed = whole(state["seed"], "the state's seed", 0, 2**32 - 1)
        self._draw(draws)

    def __repr__(self) -> str:
        terms = dict.fromkeys(name for term in self.objective.terms for name in term.names)
        return (
            f"{type(self).__name__}(inputs={self.inputs}, outputs={self.outputs}, "
            f"terms={list(terms)})"
        )

    def network(self, net: nn.Module) -> nn.Module:
        """The network to evaluate, which all ranks must ask for and then agree on."""
        net = self._fitting(net)
        if self._ranks.count > 1 and (mark := first_tensor(net)) is not self._agreed:
            buffers = net.buffers() if isinstance(net, nn.Module) else ()
            frozen = net.parameters() if isinstance(net, nn.Module) else ()
            tensors = {id(t): t for t in (*frozen, *buffers, *self.objective.parameters(net))}
            self._ranks.agree(list(tensors.values()))
            self._agreed = mark  # of the network, wrapped or not
        return net

    def _fitting(self, net: nn.Module) -> nn.Module:
        if isinstance(net, nn.parallel.DistributedDataParallel):
            if self._ranks.count == 1 and Ranks.world().count > 1:
                raise ValueError("net is DistributedDataParallel, but the loss is not distributed")
            net = net.module  # the loss sums gradients over the ranks itself
        if not callable(net):
            raise TypeError(f"net must be a module, got {type(net).__name__}")
        return net

    @torch.inference_mode(False)  # the points outlive the caller's mode
    def _draw(self, draws: int) -> None:
        terms = self._terms((self.seed + 1_000_003 * draws) % 2**32)
        self.objective = Objective(
            terms, self._feed, (self.inputs, self.outputs), self.backend, self._ranks
        )
        self._draws = draws

    def _feed(self, points: Tensor) -> Tensor:
        return points

    def _terms(self, seed: int) -> Sequence[Term | UserTerm]:
        raise NotImplementedError
