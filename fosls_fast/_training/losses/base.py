"""What every loss does: hold its terms as kernel batches, and give their sum for a network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._kernels import first_tensor
from ..._problems.data import whole
from ..objective import Objective
from ..ranks import Ranks
from ..terms import Term, UserTerm, lasting


class Loss:
    """A sum of mean squares. A network for it has `inputs` inputs and `outputs` outputs.

    `weights` holds the weight of each term by its name, and may be changed between steps.

    If `torch.distributed` is initialised and `distributed` is left on, each rank holds a share
    of the points, and every rank gets the whole loss and the whole gradient.
    """

    inputs: int
    outputs: int

    def __init__(self, seed: int, backend: str, distributed: bool) -> None:
        if backend not in ("auto", "fused", "reference"):
            raise ValueError(f"backend must be 'auto', 'fused' or 'reference', got {backend!r}")
        self.seed, self.backend = whole(seed, "seed", 0, 2**32 - 1), backend
        self._distributed, self._weights = distributed, dict[str, float]()
        self._ranks = Ranks.world() if distributed else Ranks()
        self._agreed: Tensor | None = None
        self._draws, self._redrawn = 0, False

    def __call__(self, net: nn.Module) -> Tensor:
        """The loss: a scalar in the dtype of `net`, on its device."""
        return self.objective.value(self.network(net))

    def terms(self, net: nn.Module) -> dict[str, Tensor]:
        """The named parts of the loss, before their weights."""
        return self.objective.parts(self.network(net))

    @property
    def weights(self) -> dict[str, float]:
        return self._weights

    @weights.setter
    def weights(self, weights: Mapping[str, float]) -> None:
        self._weights.update(weights)

    def model(self, net: nn.Module) -> nn.Module:
        """A module from the user's points to the fields, which here is `net` itself."""
        return self._fitting(net)

    def pointwise(self, net: nn.Module, x: Any = None) -> dict[str, Tensor]:
        """The rows [N, R] of terms by name, before their weights and with no graph.

        At points `x`, these are the terms that can be evaluated anywhere: not the conditions,
        nor residuals with data or paired points. By default, all terms at their own points.
        """
        with lasting():
            terms = [(t, None) for t in self.objective.terms] if x is None else self._terms_at(x)
        return self._rows(self._fitting(net), terms)

    def resample(self) -> None:
        """Draw new points where a count was given. Grids and given points stay."""
        self._draw(self._draws + 1)

    def state_dict(self) -> dict[str, Any]:
        """What a loss built with the same arguments needs to go on: its points and weights."""
        return {"seed": self.seed, "draws": self._draws, "weights": dict(self.weights)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Return to the points and weights of `state_dict`."""
        if not isinstance(state, Mapping) or set(state) - {"weights"} != {"seed", "draws"}:
            raise ValueError(f"state must come from a loss's state_dict(), got {state!r:.80}")
        draws = whole(state["draws"], "the state's draws", 0)
        self.seed = whole(state["seed"], "the state's seed", 0, 2**32 - 1)
        self._draw(draws)
        self.weights = state.get("weights", {})

    def __getstate__(self) -> dict[str, Any]:
        """The library's rows are built again from the seed. A user's points are kept, since the
        function that drew them may not repeat."""
        state = {**vars(self), "_agreed": None}
        if objective := state.pop("objective", None):
            state["_kept"] = [t if isinstance(t, UserTerm) else None for t in objective.terms]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._ranks = Ranks.world() if self._distributed else Ranks()
        if "_kept" in state:
            self._draw(self._draws, vars(self).pop("_kept"))

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(inputs={self.inputs}, outputs={self.outputs}, "
            f"terms={list(self.weights)})"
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

    @lasting()
    def _draw(self, draws: int, kept: Sequence[UserTerm | None] = ()) -> None:
        self._redrawn = draws > 0
        terms = self._terms((self.seed + 1_000_003 * draws) % 2**32)
        terms = [old or new for new, old in zip_longest(terms, kept)]
        self.objective, self._draws = self._objective(terms, self._ranks), draws
        self._weights.update(self.objective.weights | self._weights)
        self.objective.weights = self._weights

    def _objective(self, terms: Sequence[Term | UserTerm], ranks: Ranks) -> Objective:
        return Objective(terms, self._feed, (self.inputs, self.outputs), self.backend, ranks)

    @torch.no_grad()
    def _rows(
        self, net: nn.Module, terms: Sequence[tuple[Term | UserTerm, Any]]
    ) -> dict[str, Tensor]:
        """The rows of terms, joined by name. Each comes with the places of its points, or None."""
        with lasting():
            objective = self._objective([term for term, _ in terms], Ranks())
        found: dict[str, list[tuple[Tensor, Any]]] = {}
        for k, (term, index) in enumerate(terms):
            rows = objective.rows(net, k, weighted=False)
            for name in dict.fromkeys(term.names):
                own = [r for r, other in enumerate(term.names) if other == name]
                named = rows if len(own) == len(term.names) else rows[:, own]
                found.setdefault(name, []).append((named, index))
        joined = {name: torch.cat([rows for rows, _ in parts]) for name, parts in found.items()}
        for name, parts in found.items():
            if parts[0][1] is not None:
                joined[name] = joined[name][np.concatenate([i for _, i in parts]).argsort()]
        return joined

    def _terms_at(self, x: Any) -> Sequence[tuple[Term | UserTerm, Any]]:
        """The terms that need nothing but points, at the points `x`, as `_rows` takes them."""
        raise NotImplementedError

    def _feed(self, points: Tensor) -> Tensor:
        return points

    def _terms(self, seed: int) -> Sequence[Term | UserTerm]:
        raise NotImplementedError
