"""What `train` asks of a method, and what the two Gauss-Newton methods share."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..._kernels import cholesky
from ..losses.base import Loss

ENTRIES = 1 << 20  # of a Jacobian held at once on a CPU; a GPU takes 64 times as many
TILE = 48  # points that the widest CPU kernels take at once


class OutOfTime(Exception):  # noqa: N818
    """`max_seconds` passed within an iteration, which is given up."""


class Method(ABC):
    """Lowers `loss` for `net`, until the `deadline` on `time.perf_counter` at the latest."""

    damping: float | None = None

    def __init__(self, net: nn.Module, loss: Loss, deadline: float) -> None:
        self.net, self.loss, self.deadline, self.ranks = net, loss, deadline, loss.objective.ranks
        self.parameters = loss.objective.parameters(net)
        if not self.parameters:
            raise ValueError(
                "net has no parameter that requires grad, so there is nothing to train"
            )
        self.device = self.parameters[0].device
        self.losses: list[float] = []
        self.iterations = 0

    @abstractmethod
    def advance(self, most: int) -> bool:
        """Take from one to `most` iterations; False if no step lowers the loss."""

    @abstractmethod
    def resume(self) -> None:
        """Take the network and the loss as they now are, at the start or after a `pause`."""

    @abstractmethod
    def pause(self) -> None:
        """Leave the network as its user may see it."""

    def finish(self) -> None:  # noqa: B027
        """Complete `losses`."""

    def expired(self) -> bool:
        """Whether time is up on this rank. Loops that break on it end with `check_time`."""
        return time.perf_counter() > self.deadline

    def check_time(self) -> None:
        """Stop all ranks together if time is up on any."""
        if self.deadline < math.inf and self.on_any_rank(self.expired()):
            raise OutOfTime

    def on_any_rank(self, flag: bool) -> bool:
        if self.ranks.count == 1:
            return flag
        return bool(self.ranks.add(torch.tensor(float(flag), device=self.device)))


class GaussNewton(Method):
    """Moves the parameters as one vector, `theta`, and only to where the loss is lower.

    `rows` holds this rank's weighted residuals at `theta`, [n, R] for each term.
    """

    theta: Tensor
    rows: list[Tensor]
    value: float
    _running = False  # the parameters may hold a trial step

    def __init__(self, net: nn.Module, loss: Loss, deadline: float, damping: float | None) -> None:
        super().__init__(net, loss, deadline)
        self.damping, self.sizes = damping, [p.numel() for p in self.parameters]
        # Damping holds each step to about 1 in these units. That suits weights, but a physical
        # coefficient may be 400, so one that the network does not own goes by its own size.
        own = {id(p) for p in net.parameters()} if isinstance(net, nn.Module) else set()
        self.units = self.flat(
            [
                p.abs().clamp(min=1) if id(p) not in own or p.numel() == 1 else torch.ones_like(p)
                for p in self.parameters
            ]
        )

    @abstractmethod
    def step(self) -> bool:
        """Take one step that lowers `value`; False if there is none."""

    def advance(self, most: int) -> bool:
        if not self.step():
            return False
        self.losses.append(self.value)
        self.iterations += 1
        return True

    def resume(self) -> None:
        """A fresh network may be outside the range in which nonlinear data are defined; its
        outputs are then drawn in towards zero."""
        self.theta, self.value = self.flat(self.parameters), math.inf
        self._running = True
        start, own = self.theta, list(self.net.parameters()) if self._is_fresh_module else []
        last = [any(p is other for other in own[-2:]) for p in self.parameters]
        halves = self.flat(
            [
                torch.full_like(p, 1 - is_last / 2)
                for p, is_last in zip(self.parameters, last, strict=True)
            ]
        )
        if not any(self.improves(start * halves**k) for k in range(10)):
            self.move(start)
            with torch.no_grad():
                value = self.loss(self.net).item()  # raises the cause, if it is in the data
            raise ValueError(f"the loss of net is {value}; are its parameters finite?")
        self.losses = self.losses or [self.value]

    def pause(self) -> None:
        if self._running:
            self.move(self.theta)
        self._running = False

    @property
    def _is_fresh_module(self) -> bool:
        return not self.losses and isinstance(self.net, nn.Module)

    def flat(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([t.detach().flatten().to(self.device, torch.float64) for t in tensors])

    @torch.no_grad()
    def move(self, theta: Tensor) -> None:
        """Write `theta` into the parameters."""
        for parameter, part in zip(self.parameters, theta.split(self.sizes), strict=True):
            parameter.copy_(part.view(parameter.shape))

    @torch.no_grad()
    def rows_at(
        self, theta: Tensor, chosen: dict[int, Tensor] | None = None
    ) -> list[Tensor] | None:
        """The rows of all points, or of those `chosen` for some terms; None outside the range
        in which nonlinear data are defined."""
        self.move(theta)
        objective = self.loss.objective
        indices = dict.fromkeys(range(len(objective.terms))) if chosen is None else chosen
        try:
            return [objective.rows(self.net, k, index) for k, index in indices.items()]
        except ValueError:
            return None

    def total(self, rows: Sequence[Tensor] | None) -> float:
        """The sum of squares over all ranks."""
        total = self.theta.new_full((), math.inf if rows is None else 0.0)
        for r in rows or ():
            total += r.double().square().sum()
        return self.ranks.add(total).item()

    def improves(self, theta: Tensor) -> bool:
        """Go to `theta` if the loss is lower there. `tried` is then that loss, either way."""
        rows = self.rows_at(theta)
        self.tried = self.total(rows)
        if rows is None or not self.tried < self.value:
            return False
        self.theta, self.rows, self.value = theta, rows, self.tried
        return True

    def block(self, least: int, rows_a_point: int, size: int = 1) -> int:
        """The points whose Jacobian is formed at once: `size` times `ENTRIES`, or `least` rows."""
        entries = size * ENTRIES * (1 if self.device.type == "cpu" else 64)
        points = max(1, max(least, entries // len(self.theta)) // rows_a_point)
        return points // TILE * TILE or points

    def factorise(self, matrix: Tensor, diagonal: Tensor) -> Tensor | None:
        """The Cholesky factor of `matrix` with this `diagonal`, if it has one."""
        matrix.diagonal().copy_(diagonal)
        return cholesky(matrix, self.loss.objective.backend)


def solve(factor: Tensor, right: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(factor, right[:, None], upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)[:, 0]
