"""Networks for the G and D of an ansatz, trained to a threshold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._kernels import MLP
from .._physics.ansatz import Form, Trial
from .._physics.given import Ansatz
from .._physics.inputs import is_box
from .._physics.units import Units
from .._problems.conditions import Dirichlet, Neumann
from .._problems.data import At, evaluate, number, whole
from .._problems.problems import Heat
from .._results.solution import NotConverged
from .losses.model import Part
from .losses.posed import Equation, ProblemLoss, require_kind
from .terms import lasting
from .train import History, train


class Pretrained(Ansatz):
    """An ansatz of two networks, with the `History` of each under "G" and "D"."""

    histories: dict[str, History]


@lasting()
def pretrain(
    problem: Heat,
    hidden: Sequence[int] = (16, 16),
    threshold: float = 1e-6,
    *,
    activation: str = "tanh",
    points: Any = 1024,
    iterations: int = 500,
    seed: int = 0,
) -> Pretrained:
    """Networks G and D, from raw float64 points [N, d + 1], for `HeatLoss(ansatz=...)`.

    G is trained on the initial and boundary conditions. D is trained to vanish at t = 0 and on
    Dirichlet sides, to be flat across the others, and to be positive elsewhere. Each stops when
    its mean square misfit, relative to its size, reaches `threshold`; u is then good to about
    √threshold at best. Raises `NotConverged` if `iterations` do not get there. The result's
    `histories` holds the two loss curves.
    """
    require_kind(problem, (Heat,), "pretrain")
    if problem.materials:
        raise ValueError("problem has materials, whose kinks no ansatz holds; use HeatLoss alone")
    threshold = number(threshold, "threshold", positive=True)
    iterations = whole(iterations, "iterations", 1)
    if not isinstance(hidden, Sequence):
        raise TypeError(f"hidden must be a list of widths such as [16, 16], got {hidden!r}")
    if activation == "relu":
        raise ValueError("activation is 'relu', which has no second derivative; use 'tanh'")
    g = _Conditions(problem, points, seed)
    problem = g.problem  # a box's sides are now called xmin, xmax, …
    held = {side: c for side, c in problem.boundary.items() if isinstance(c, Dirichlet)}
    if problem.periodic or (held and not is_box(problem)):
        raise ValueError(
            "pretrain cannot shape D for Periodic sides, or for Dirichlet sides that are not a "
            "box's; use HeatLoss without an ansatz"
        )

    def nearness(at: At, side: str) -> tuple[Tensor, At]:
        """A parabola that is 1 on a side and flat at 0 opposite it, and the points on the side."""
        axis, x = "xyz".index(side[0]), at.x.clone()
        far, near = (b[axis] for b in problem.domain.bounds[:: 1 if "max" in side else -1])
        x[:, axis] = near
        return ((at.x[:, axis] - far) / (near - far)) ** 2, At(x, at.t)

    def bubble(at: At) -> Tensor:
        assert at.t is not None
        d = -torch.expm1(-at.t / g.units.pace)
        for side in held:
            d = d * (1 - nearness(at, side)[0])
        return d

    def fading(at: At) -> Tensor:
        """The initial state, fading to the mean inside and following the Dirichlet sides."""
        f = evaluate(problem.initial, "initial", At(at.x))
        u = f + bubble(at) * (g.units.offset - f)
        for side, condition in held.items():
            share, wall = nearness(at, side)
            start = evaluate(problem.initial, "initial", At(wall.x))
            u = u + share * (evaluate(condition.g, "Dirichlet's g", wall) - start)
        return u

    sides = {side: Dirichlet(0) if side in held else Neumann(0) for side in problem.boundary}
    still = Heat(
        problem.domain, g.units.conductivity, boundary=sides, initial=0, duration=problem.duration
    )
    d = _Conditions(still, points, seed, replace(g.units, offset=0.0, spread=1.0), bubble)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(g.seed)
        nets = [MLP([g.inputs, *hidden, 1], activation).double() for _ in range(2)]
    # The conditions say nothing of G inside; start it tame, or the main network must undo it.
    tame = _Conditions(problem, points, seed, g.units, fading)
    train(nets[0], tame, min(iterations, 100), tol=1e-4, progress=False)
    ansatz = Pretrained(*nets)
    ansatz.histories = {}
    for name, net, loss in zip("GD", nets, (g, d), strict=True):
        history = train(net, loss, iterations, tol=threshold, progress=False)
        ansatz.histories[name] = history
        if not (reached := history.losses[-1]) <= threshold:
            raise NotConverged(
                f"{name} reached {reached:.1e} in {iterations} iterations, short of the threshold "
                f"{threshold:.1e}; raise threshold, iterations or hidden. Where initial and "
                "boundary data conflict no smooth G exists, and HeatLoss's own ansatz is better"
            )
        loss.absorb(net)
    return ansatz


class _Conditions(ProblemLoss):
    """The initial and boundary conditions alone, and the misfit to a `target` if there is one."""

    kinds = (Heat,)
    problem: Heat
    _defaults = {}  # all 1, so that the loss is the misfit that `threshold` bounds

    def __init__(
        self,
        problem: Heat,
        points: Any,
        seed: int,
        units: Units | None = None,
        target: Callable[[At], Tensor] | None = None,
    ) -> None:
        super().__init__(problem, None, seed, "auto", True)
        self.units, self._target = units or self._measure()[0], target
        lo, hi = (torch.from_numpy(bound) for bound in problem.domain.bounds)
        self._radius = nn.functional.pad(hi - lo, (0, 1), value=problem.duration) / 2
        self._centre = nn.functional.pad(lo, (0, 1)) + self._radius
        self._begin(self._parted([self.units], [Trial(form=Form(self.units))], 1), points, points)

    @torch.no_grad()
    def absorb(self, net: nn.Sequential) -> None:
        """Fold the scaling of inputs and output into `net`, which then works in user units."""
        tensors = list(net.parameters())
        first, last = tensors[:2], tensors[-2:]
        first[0].div_(self._radius)
        first[1].sub_(first[0] @ self._centre)
        last[0].mul_(self.units.spread)
        last[1].mul_(self.units.spread).add_(self.units.offset)

    def _feed(self, points: Tensor) -> Tensor:
        return (points - self._centre) / self._radius

    def _equation(self, part: Part) -> Equation | None:
        if (target := self._target) is None:
            return None
        return Equation(("shape",), lambda at, jet: jet.value[:, 0] - target(at))
