"""What a loss makes of a network's outputs: a trial function on each subdomain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..._kernels import Jet
from ..._lsq.derivatives import Pairs
from ..._physics.ansatz import Trial
from ..._physics.units import Units
from ..._problems.data import At, on_cpu, require
from ..._problems.geometry.rules import groups
from ..._problems.problems import Medium
from ..._problems.subdomains import Subdomains
from ..._results.trained import outputs


@dataclass(frozen=True, eq=False)
class Part:
    """A subdomain, whose fields come from these `columns` of the network's outputs.

    One smooth output cannot hold the kink in u at an interface, so each subdomain has its own.
    They share the hidden layers, and rows on the interfaces join them.
    """

    medium: Medium
    units: Units
    trial: Trial
    columns: slice

    def lift(self, points: Tensor, pairs: Pairs, often: bool) -> Callable[[Jet], Jet]:
        """The function from the network's jet at points to the jet of this part's fields."""
        lift = self.trial.lift(points, pairs, often)
        return lambda jet: lift(Jet(*(part[:, self.columns] for part in jet)))

    def reach(self, at: At) -> Tensor:
        """The length that turns a residual into an error in u; it vanishes at a fan."""
        reach, inputs = self.units.reach(at.t), self.trial.inputs
        return reach if inputs is None else reach / (1 + reach * inputs.nearness(at.x))


class Model(nn.Module):
    """u [N, 1] at the user's points [N, D], in their dtype and on their device.

    If `rule` holds quadrature points and weights, the mean of u by that rule is taken away.
    """

    def __init__(
        self,
        net: Callable[[Tensor], Tensor],
        feed: Callable[[Tensor], Tensor],
        parts: Sequence[Part],
        subdomains: Subdomains,
        rule: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.net, self.feed, self.parts, self.subdomains = net, feed, parts, subdomains
        self.rule, self.dimension = rule, subdomains.layout.domain.dimension
        self.columns = self.dimension + (parts[0].units.duration is not None)

    @on_cpu()
    def forward(self, points: Tensor) -> Tensor:
        if not isinstance(points, Tensor) or points.ndim != 2 or points.shape[1] != self.columns:
            got = list(points.shape) if isinstance(points, Tensor) else type(points).__name__
            raise ValueError(f"points must be a tensor [N, {self.columns}], got {got}")
        u = self._u(points.to("cpu", torch.float64))
        if self.rule is not None:
            x, w = self.rule
            u = u - w @ self._u(x) / w.sum()
        return u.to(points) if points.is_floating_point() else u

    def _u(self, points: Tensor) -> Tensor:
        out = outputs(self.net, self.feed(points))
        if len(self.parts) == 1:
            return self.parts[0].trial.values(points, out)[:, :1]
        x, u = points.detach()[:, : self.dimension], out.new_zeros(len(out), 1)
        found = self.subdomains.locate(x.numpy())
        require(torch.from_numpy(found >= 0), "points has one outside the domain", At(x))
        for k, index in groups(found):
            part = self.parts[k]
            u[index] = part.trial.values(points[index], out[index, part.columns])[:, :1]
        return u
