"""What every loss does: hold its terms as kernel batches, and give their sum for a network."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._kernels import Layers
from ..._problems.data import whole
from ..objective import Objective, Term
from ..ranks import Ranks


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
        return self.objective.value(self.layers(net))

    def terms(self, net: nn.Module) -> dict[str, Tensor]:
        """The named parts of the loss, before their weights."""
        return self.objective.parts(self.layers(net))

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

    def layers(self, net: nn.Module) -> Layers:
        """The kernels' view of a network, which all ranks must ask for and then agree on."""
        layers = self._fitting(net)
        if self._ranks.count > 1 and layers.weights[0] is not self._agreed:
            self._ranks.agree(layers.parameters)
            self._agreed = layers.weights[0]  # which marks the network, wrapped or not
        return layers

    def _fitting(self, net: nn.Module) -> Layers:
        if isinstance(net, nn.parallel.DistributedDataParallel):
            if self._ranks.count == 1 and Ranks.world().count > 1:
                raise ValueError("net is DistributedDataParallel, but the loss is not distributed")
            net = net.module  # the loss sums gradients over the ranks itself
        layers = Layers.of(net)
        if layers.inputs != self.inputs or layers.outputs != self.outputs:
            raise ValueError(
                f"net has {layers.inputs} inputs and {layers.outputs} outputs, but this loss needs "
                f"{self.inputs} and {self.outputs}; build MLP([loss.inputs, ..., loss.outputs])"
            )
        return layers

    @torch.inference_mode(False)  # the points outlive the caller's mode
    def _draw(self, draws: int) -> None:
        terms = self._terms((self.seed + 1_000_003 * draws) % 2**32)
        self.objective = Objective(terms, self._feed, self.outputs, self.backend, self._ranks)
        self._draws = draws

    def _feed(self, points: Tensor) -> Tensor:
        return points

    def _terms(self, seed: int) -> list[Term]:
        raise NotImplementedError
