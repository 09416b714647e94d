"""`train`: Gauss-Newton at any size, or any torch optimiser."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._problems.data import number, whole
from .._results.plots import draw_losses
from .losses.base import Loss
from .methods.base import GaussNewton, Method, OutOfTime
from .methods.marquardt import Marquardt
from .methods.optimizer import Stepper
from .methods.sketched import Sketched

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The most multiplications in an exact iteration on a CPU, about a fifth of a second of one core.
# Beyond that a sketch is sooner at any error. A GPU is given 64 times as many.
EXACT_WORK = 1.2e10


@dataclass(frozen=True)
class History:
    """The loss before training and after each iteration, and why training stopped.

    `reason` is "iterations", "tol", "max_seconds", "callback", "stalled" (no step lowers the
    loss) or "diverged" (an optimiser made it infinite or NaN). Pass `damping` to the next `train`
    to go on from where this one stopped.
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
    optimizer: torch.optim.Optimizer | Callable[..., torch.optim.Optimizer] | None = None,
    callback: Callable[[int, float], Any] | None = None,
    *,
    tol: float = 0.0,
    max_seconds: float | None = None,
    damping: float | None = None,
    progress: bool | None = None,
) -> History:
    """Minimise `loss` in place, over the parameters of `net` and all others that it reads.

    By default the method is Levenberg-Marquardt: exact for a small network, and on a random
    sketch of the Jacobian for a large one. After Ctrl-C, `net` then holds the best parameters.

    Args:
        optimizer: a torch optimiser to use instead, or a function such as `torch.optim.Adam`
            from the list of those parameters to one. On a GPU its steps run as a CUDA graph.
        callback: called after each iteration with its number, from 1, and the latest loss. It
            may resample, reweigh or step a scheduler, and stops training by returning True.
        tol: stop once the loss is at most this.
        damping: where the damping starts.
        progress: whether to show a bar; by default, on a terminal.
    """
    from tqdm import tqdm

    start = time.perf_counter()
    if not isinstance(loss, Loss):
        raise TypeError(
            f"loss must be one of the library's, such as FoslsLoss, got {type(loss).__name__}"
        )
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function of (iteration, loss), got {callback!r:.80}")
    iterations, tol = whole(iterations, "iterations", 0), number(tol, "tol")
    timed = max_seconds not in (None, math.inf)
    deadline = start + (number(max_seconds, "max_seconds", positive=True) if timed else math.inf)
    damping = None if damping is None else number(damping, "damping", positive=True)
    if optimizer is not None and damping is not None:
        raise ValueError("damping belongs to Gauss-Newton; leave it out, or leave out optimizer")
    net = loss.network(net)
    method: Method
    if optimizer is None:
        method = _gauss_newton(net, loss)(net, loss, deadline, damping)
    else:
        method = Stepper(net, loss, deadline, optimizer)

    hidden = True if method.ranks.rank else None if progress is None else not progress
    try:
        with tqdm(total=iterations, desc="train", disable=hidden) as bar:
            method.resume()
            while not (reason := _advance(method, iterations, tol, callback)):
                if not bar.disable:
                    bar.set_postfix_str(f"loss {method.losses[-1]:.2e}", refresh=False)
                    bar.update(method.iterations - bar.n)
    finally:
        method.pause()
    method.finish()
    if not math.isfinite(method.losses[0]):
        raise ValueError(f"the loss of net is {method.losses[0]}; are its parameters finite?")
    if not math.isfinite(method.losses[-1]):
        reason = "diverged"
        warnings.warn("training diverged; start again with a lower learning rate", stacklevel=3)
    return History(method.losses, reason, method.damping, time.perf_counter() - start)


@torch.no_grad()
def _gauss_newton(net: nn.Module, loss: Loss) -> type[GaussNewton]:
    objective, parameters = loss.objective, loss.objective.parameters(net)
    if not parameters or not Marquardt.takes(net, parameters):
        return Sketched
    size = sum(p.numel() for p in parameters)
    rows = sum(
        len(term.points) * objective.rows(net, k, slice(1)).shape[1]
        for k, term in enumerate(objective.terms)
    )
    allowed = EXACT_WORK * (1 if parameters[0].is_cpu else 64)
    return Marquardt if (rows + size) * size**2 <= allowed else Sketched


def _advance(
    method: Method, iterations: int, tol: float, callback: Callable[[int, float], Any] | None
) -> str:
    """Go on for one iteration or more, or give the reason to stop."""
    if method.losses and not math.isfinite(method.losses[-1]):
        return "diverged"
    if method.losses and method.losses[-1] <= tol:
        return "tol"
    if method.iterations == iterations:
        return "iterations"
    try:
        method.check_time()
        if not method.advance(1 if callback else iterations - method.iterations):
            return "stalled"
    except OutOfTime:
        return "max_seconds"
    if callback:
        method.pause()
        if method.on_any_rank(_is_true(callback(method.iterations, method.losses[-1]))):
            return "callback"
        method.resume()
    return ""


def _is_true(answer: Any) -> bool:
    """Only a truth value stops training, since a lambda returns whatever its last call did."""
    return answer is True or (str(getattr(answer, "dtype", "")).endswith("bool") and bool(answer))
