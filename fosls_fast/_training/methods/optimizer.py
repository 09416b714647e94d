"""Steps of a torch optimiser, replayed from a CUDA graph on a GPU."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._kernels import Layers
from ..losses.base import Loss
from ..terms import Term
from .base import Method

WARM_UP = 3  # plain steps before a capture; they move the rows to the card and make the state
BURST = 0.02  # seconds of steps that a GPU is given before the host waits for their losses


class Stepper(Method):
    """`losses[i]` is the loss that iteration i + 1 started from.

    Adam and AdamW are captured whole. Any other optimiser steps as usual, on a loss and gradient
    that are replayed.
    """

    def __init__(self, net: nn.Module, loss: Loss, deadline: float, optimizer: Any) -> None:
        super().__init__(net, loss, deadline)
        if callable(optimizer):
            optimizer = optimizer(self.parameters)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                "optimizer must be a torch optimiser, or a function such as torch.optim.Adam from "
                f"a list of parameters to one, got {optimizer!r:.80}"
            )
        self.optimizer = optimizer
        if not {id(p) for p in self._held()} & {id(p) for p in self.parameters}:
            raise ValueError("optimizer holds none of the parameters that the loss reads")
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._searches = closure is not None and closure.default is closure.empty  # as L-BFGS does
        self._graph: _Graph | None = None
        self._state: tuple[Any, ...] = ()
        self._steady, self._burst = 0, 1

    def resume(self) -> None:
        """Keep the graph only if all that it has built in is unchanged."""
        groups, objective = self.optimizer.param_groups, self.loss.objective
        self._fused = type(self.optimizer) in (torch.optim.Adam, torch.optim.AdamW) and all(
            group["fused"] is not False
            and not (group["foreach"] is not None or group["differentiable"])
            and all(p.is_contiguous() and p.device == self.device for p in group["params"])
            for group in groups
        )
        if self.device.type != "cuda":
            return
        # A callback may change any Python value that a module or a user's residual reads.
        fixed = all(isinstance(t, Term) and not t.watch for t in objective.terms)
        opaque = not (fixed and Layers.of(self.net))
        state = (
            objective,
            id(self.optimizer.state),
            [(p.data_ptr(), p.requires_grad) for p in (*self.parameters, *self._held())],
            [repr(v) for g in groups for k, v in g.items() if k not in ("params", "lr")],
        )
        if state != self._state or opaque:
            self._graph, self._state, self._steady = None, state, 0
        elif self._graph:
            objective.reweigh()
            self._graph.follow(self.optimizer)

    def pause(self) -> None:
        pass

    def advance(self, most: int) -> bool:
        count, start = min(most, self._burst), time.perf_counter()
        values = [self._iterate() for _ in range(count)]
        self.losses += torch.stack(values).tolist()
        self.iterations += count
        if self.device.type != "cpu" and self.ranks.count == 1:
            fitting = int(count * BURST / (time.perf_counter() - start))
            self._burst = max(1, min(fitting, 4 * count))
        return True

    @torch.no_grad()
    def finish(self) -> None:
        self.losses.append(self.loss(self.net).item())

    def _held(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def _iterate(self) -> Tensor:
        self._steady += 1
        if self._steady == WARM_UP + 1 and self._capturable():
            self._graph = self._capture()
        if self._graph and self._fused:
            return self._graph.replay()
        return self._step(self._graph.replay_gradients if self._graph else self._gradients)

    @torch.enable_grad()
    def _gradients(self) -> Tensor:
        for p in self._held():
            p.grad = None
        value = self.loss.objective.value(self.net)
        value.backward()
        return value.detach()

    def _step(self, gradients: Callable[[], Tensor], rates: list[Tensor] | None = None) -> Tensor:
        if self._searches:
            values: list[Tensor] = []

            def closure() -> Any:
                values.append(gradients())
                return values[-1]

            self.optimizer.step(closure)
            return values[0]
        value = gradients()
        with self._fusing(rates):
            self.optimizer.step()
        return value

    @contextmanager
    def _fusing(self, rates: list[Tensor] | None) -> Iterator[None]:
        """Adam in one kernel, unless its user chose otherwise. A graph reads `rates`."""
        groups = self.optimizer.param_groups if self._fused else []
        before = [dict(group) for group in groups]
        if groups and self._steady == 1:  # plain Adam counts its steps on the CPU
            for state in filter(None, self.optimizer.state.values()):
                state["step"] = state["step"].to(self.device, torch.float32)
        for k, group in enumerate(groups):
            group.update({"fused": True} | ({"capturable": True, "lr": rates[k]} if rates else {}))
        try:
            yield
        finally:
            for group, old in zip(groups, before, strict=True):
                group.update(old)

    def _capturable(self) -> bool:
        alone = self.ranks.count == 1
        on_card = all(p.is_cuda and p.device == self.device for p in self.parameters)
        return alone and on_card and self.loss.objective.capturable(self.net)

    def _capture(self) -> _Graph:
        if not self._fused:
            return _Graph(self._gradients, self._held(), [])
        groups = self.optimizer.param_groups
        rates = [torch.zeros((), dtype=torch.float32, device=self.device) for _ in groups]
        graph = _Graph(lambda: self._step(self._gradients, rates), self._held(), rates)
        graph.follow(self.optimizer)
        return graph


class _Graph:
    """The kernels of `work`, which returns the loss and sets the gradients of `parameters`."""

    def __init__(
        self, work: Callable[[], Tensor], parameters: list[Tensor], rates: list[Tensor]
    ) -> None:
        self.graph, self.rates = torch.cuda.CUDAGraph(), rates
        device = parameters[0].device
        with torch.cuda.device(device), torch.cuda.graph(self.graph, stream=torch.cuda.Stream()):
            self.value = work()
        self.gradients = [(p, p.grad) for p in parameters]

    def follow(self, optimizer: Optimizer) -> None:
        """Take over the learning rates, which a scheduler may have changed."""
        for rate, group in zip(self.rates, optimizer.param_groups, strict=False):
            rate.fill_(float(group["lr"]))

    def replay(self) -> Tensor:
        self.graph.replay()
        return self.value.clone()

    def replay_gradients(self) -> Tensor:
        for p, gradient in self.gradients:
            p.grad = gradient
        return self.replay()
