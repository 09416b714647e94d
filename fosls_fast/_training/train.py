"""Gauss-Newton training of a whole network."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._problems.data import number, whole
from .._results.plots import draw_losses
from .losses.base import Loss
from .marquardt import Marquardt

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PARAMETERS = 15_000  # two float64 matrices of this order take 3.6 GB


@dataclass(frozen=True)
class History:
    """The loss before training and after each iteration, and why training stopped.

    `reason` is "iterations", "tol", "max_seconds" or "stalled" (no step lowers the loss).
    Pass `damping` to the next `train` to go on exactly as if there had been no break.
    """

    losses: list[float]
    reason: str
    damping: float | None
    seconds: float

    def plot(self, ax: Axes | None = None, **style: Any) -> Axes:
        """Draw the losses on `ax` or a new figure. `style` goes to matplotlib's `plot`."""
        return draw_losses(self.losses, ax, style)

    def __repr__(self) -> str:
        return (
            f"History(loss {self.losses[0]:.2e} to {self.losses[-1]:.2e} in "
            f"{len(self.losses) - 1} iterations, {self.seconds:.2g} s, reason={self.reason!r})"
        )


@torch.inference_mode(False)
def train(
    net: nn.Module,
    loss: Loss,
    iterations: int = 100,
    *,
    tol: float = 0.0,
    max_seconds: float | None = None,
    damping: float | None = None,
    progress: bool | None = None,
) -> History:
    """Minimise `loss` over the parameters of `net`, in place, by Levenberg-Marquardt.

    The work is done in float64 whatever the dtype of `net`, a block of points at a time. After
    Ctrl-C, `net` holds the best parameters so far.

    Args:
        tol: stop once the loss is at most this.
        damping: where the damping starts; by default, from the first Jacobian.
        progress: whether to show a bar; by default, on a terminal.
    """
    from tqdm import tqdm

    if not isinstance(loss, Loss):
        raise TypeError(
            f"loss must be one of the library's, such as FoslsLoss, got {type(loss).__name__}"
        )
    iterations, tol = whole(iterations, "iterations", 0), number(tol, "tol")
    timed = max_seconds not in (None, math.inf)
    limit = number(max_seconds, "max_seconds", positive=True) if timed else math.inf
    damping = None if damping is None else number(damping, "damping", positive=True)
    net, ranks, start = loss.network(net), loss.objective.ranks, time.perf_counter()
    parameters = loss.objective.parameters(net)
    count = sum(p.numel() for p in parameters)
    if count == 0:
        raise ValueError("net has no parameter that requires grad, so there is nothing to train")
    if count > MAX_PARAMETERS:
        raise ValueError(
            f"net has {count:,} parameters to train, and train takes at most {MAX_PARAMETERS:,}; "
            "use a smaller network, or torch.optim.Adam and then torch.optim.LBFGS on loss(net)"
        )

    method = Marquardt(loss.objective, net, parameters, damping)

    def late() -> bool:  # on any rank, so that all stop together
        over = method.theta.new_tensor(time.perf_counter() - start > limit)
        return timed and bool(ranks.add(over))

    reason = ""
    hidden = True if ranks.rank else None if progress is None else not progress
    try:
        method.begin()
        if not math.isfinite(method.value):
            raise ValueError(f"the loss of net is {method.value}; are its parameters finite?")
        losses = [method.value]
        with tqdm(total=iterations, desc="train", disable=hidden) as bar:
            while not reason:
                if method.value <= tol:
                    reason = "tol"
                elif len(losses) > iterations:
                    reason = "iterations"
                elif late():
                    reason = "max_seconds"
                elif not method.step():
                    reason = "stalled"
                else:
                    losses.append(method.value)
                    bar.set_postfix_str(f"loss {method.value:.2e}", refresh=False)
                    bar.update()
    finally:
        method.store()
    return History(losses, reason, method.damping, time.perf_counter() - start)
