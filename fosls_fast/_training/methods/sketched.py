"""Levenberg-Marquardt on a random sketch of the Jacobian, for networks of any size.

Damping λ leaves only d = tr K (K + λ)⁻¹ directions of K = JᵀJ in play, and for a network d is
some hundreds, however many parameters and points there are. So each step takes

- a fresh sample of the points, drawn with a bias to large residuals and weighted to undo it, and
- a fresh subspace of a few d directions. Each is a sum of parameters with random signs (a
  CountSketch, S), which keeps J S Sᵀ Jᵀ close to J Jᵀ;

and solves  min ‖W (r + J (μ v + S y))‖² + λ ‖y‖²  for the step μ v + S y. Here v is the last
step, which carries what earlier samples found, as in SPRING (Goldshlager et al. 2024).

S y has the right effect on the linear model, but with P parameters and k directions it is √(P/k)
times as long as it need be, and so bends the model sooner. If the sample's J fits in memory, the
sketch therefore preconditions conjugate gradients on (J Jᵀ + λ) w = -r, for the shortest step Jᵀw,
and S y only cancels what they leave.

A step is taken only if it lowers the loss at all points. One that fails on its own sample was too
long, and λ rises. One that gains on its sample but not elsewhere had too few points, and the sample
grows. Raising λ for both, as the classical rule would, shrinks the steps to nothing.

Training begins with L-BFGS, for as long as that is quick. Gradients fit the smooth part of a
solution first, whereas Gauss-Newton uses rough features as readily as smooth ones, and from a cold
start on random Fourier features it never recovers from that.
"""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._kernels import gram
from ..._kernels.nested import gradients
from .base import TILE, GaussNewton, solve

MOMENTUM = 0.9  # μ
BEND = 0.75  # the longest correction for curvature that is trusted, relative to the step
DIRECTIONS = 3.0  # of the subspace, for each of the d in play
ROWS = 2.0  # the fewest of the sample, for each of the d in play
GROWTH = 1.3  # of the sample, after a step that gained under half as much elsewhere as on it
ATTEMPTS = 8  # dampings tried on one sketch, and sketches tried before training has stalled
# The least and the most directions. Below the least, a step's time is Python's.
CPU_LIMITS, GPU_LIMITS = (256, 2048), (1024, 8192)
BURST = 12  # steps of L-BFGS in one iteration; they go on while a burst halves the loss
FEW = 768  # the points of each term that a burst sees
REFINEMENTS = 8  # the most conjugate gradients for one step
SLACK = 2.0  # they stop once S y is at most this many times as long as their own part
KEPT_BYTES = 1 << 30  # of the sample's Jacobian on a CPU; a GPU takes four times as many
MOST_ROWS = 16  # for each of the most directions, which bounds the memory


class _Sketch(NamedTuple):
    """This rank's part of the linear model, in float64."""

    chosen: dict[int, Tensor]  # the points of each term
    weights: Tensor  # W, [m]
    r: Tensor  # W r, [m]
    drift: Tensor  # W J v, [m]
    matrix: Tensor  # W J S, [m, directions]
    signs: Tensor  # [P]; parameter i lies in direction i mod directions
    blocks: list[Tensor] | None  # the rows of J diag(signs), in the network's dtype, if kept

    def expand(self, y: Tensor) -> Tensor:
        """S y, but for the signs."""
        size = len(self.signs)
        return y.repeat(-(-size // len(y)))[:size]

    def push(self, step: Tensor) -> Tensor:
        """W J diag(signs) step."""
        parts = [block @ step.to(block) for block in self.blocks or ()]
        return torch.cat([self.r[:0], *parts]) * self.weights

    def pull(self, rows: Tensor) -> Tensor:
        """The transpose of `push`."""
        blocks, total = self.blocks or [], torch.zeros_like(self.signs)
        for part, block in zip(
            (rows * self.weights).split([*map(len, blocks)]), blocks, strict=True
        ):
            total += part.to(block) @ block
        return total


class Sketched(GaussNewton):
    """The network runs in its own dtype. The normal equations, which square the condition
    number, are in float64."""

    def resume(self) -> None:
        fresh = not self.losses
        super().resume()
        if fresh:
            self._limits = CPU_LIMITS if self.device.type == "cpu" else GPU_LIMITS
            self._directions = self._sample = float(self._limits[0])
            self._velocity, self._cold = torch.zeros_like(self.theta), self.damping is None
            # λ = c · loss bounds a step by 1/(2√c), whatever the units of the residuals.
            self._c = 0.1 if self.damping is None else self.damping / (self.value or 1.0)
            # The loss is in the seed so that a second call of `train` draws afresh.
            seed = hash((self.loss.seed, self.value)) % 2**62
            self._shared = torch.Generator(self.device).manual_seed(seed)
            self._own = torch.Generator(self.device).manual_seed(seed + 1 + self.ranks.rank)

    def step(self) -> bool:
        if self._cold and self._warm_up():
            return True
        for _ in range(ATTEMPTS):
            if self._descend(self._sketch()):
                self.damping = self._c * self.value
                return True
            self._velocity.zero_()
            self._sample *= GROWTH**2
        return False

    def _warm_up(self) -> bool:
        """A burst of L-BFGS on a sample; False if it did not lower the loss at all points."""
        theta, before, objective = self.theta.clone(), self.value, self.loss.objective
        few = {
            k: torch.randperm(len(r), generator=self._own, device=self.device)[:FEW].sort()[0]
            for k, r in enumerate(self.rows)
            if len(r)
        }

        @torch.enable_grad()
        def closure() -> Tensor:
            self.check_time()
            self.move(theta)
            sums = theta.new_zeros(1 + len(theta))
            try:
                for k, index in few.items():
                    part = objective.squares(self.net, k, index) * (len(self.rows[k]) / len(index))
                    sums += self.flat([part, *gradients(part, self.parameters)])
            except ValueError:  # the step left the range in which nonlinear data are defined
                sums[0] = math.inf
            sums = self.ranks.add(sums) / before  # its tolerances are absolute
            if not sums.isfinite().all():
                raise FloatingPointError
            theta.grad = sums[1:]
            return sums[0]

        with contextlib.suppress(FloatingPointError):
            torch.optim.LBFGS([theta], max_iter=BURST, line_search_fn="strong_wolfe").step(closure)
        better = self.improves(theta.detach())
        self._cold = self.value < before / 2
        return better

    def _descend(self, sketch: _Sketch) -> bool:
        """Try steps of rising damping on one sketch."""
        a, before = sketch.matrix, self.value
        normal = a.new_zeros(a.shape[1], a.shape[1])
        gram(a, normal, self.loss.objective.backend)
        diagonal = self.ranks.add(normal).diagonal().clone()
        floor, sampled = 1e-14 * diagonal.max().item(), self.total([sketch.r])
        if not (0 < floor < math.inf and sampled > 0):
            return False
        c, overfitted = max(self._c, floor / before), False
        for attempt in range(ATTEMPTS):
            self.check_time()
            damping = c * 3**attempt * before
            factor = self.factorise(normal, diagonal + damping)
            if factor is None:
                continue
            velocity, theta = self._propose(sketch, factor, damping, MOMENTUM / 2**attempt)
            gain = 1 - self.total(self._sampled_rows(sketch, theta)) / sampled
            if not gain > 0:
                continue
            better = self.improves(theta)
            if not overfitted:
                carried = (1 - self.tried / before) / gain
                self._sample *= GROWTH**-0.5 if carried > 0.5 else GROWTH
            if better:
                self._velocity, self._c = velocity, c * 3**attempt if attempt else c / 2
                self._resize(a, factor)
                return True
            if overfitted:
                self._c = c * 3 ** (attempt - 1)
                return False
            overfitted = True
        self._c = 3 * c  # and no more: if rounding hid the gain, shorter steps are no remedy
        return False

    def _propose(
        self, sketch: _Sketch, factor: Tensor, damping: float, momentum: float
    ) -> tuple[Tensor, Tensor]:
        """The step, and where it leads once what the linear model missed is corrected too."""
        start = sketch.r + momentum * sketch.drift
        step, change = self._cancel(sketch, factor, damping, start, 0.0)
        velocity, predicted = momentum * self._velocity + step, start + change
        length = (velocity / self.units).norm().item()
        (actual,) = self._sampled_rows(sketch, self.theta + velocity) or (predicted,)
        correction, _ = self._cancel(sketch, factor, damping, actual - predicted, length)
        trusted = (correction / self.units).norm() <= BEND * length
        return velocity, self.theta + velocity + (correction if trusted else 0)

    def _cancel(
        self, sketch: _Sketch, factor: Tensor, damping: float, rows: Tensor, enough: float
    ) -> tuple[Tensor, Tensor]:
        """The damped step against these rows, and its effect on them.

        An S y that is shorter than `enough` needs no conjugate gradients.
        """
        a, add = sketch.matrix, self.ranks.add
        step, change = torch.zeros_like(self.theta), torch.zeros_like(rows)
        left, direction, before = -rows, torch.zeros_like(rows), 1.0
        for remaining in range(0 if sketch.blocks is None else REFINEMENTS, -1, -1):
            y = solve(factor, add(left @ a))
            rest, effect = sketch.expand(y), a @ y
            if not remaining or rest.norm() <= max(SLACK * step.norm().item(), enough):
                break
            z = (left - effect) / damping  # (A Aᵀ + λ)⁻¹ left, by Woodbury's identity
            if not (size := add(left @ z).item()) > 0:
                break
            direction, before = z + size / before * direction, size
            pulled = add(sketch.pull(direction))
            pushed = sketch.push(pulled)
            alpha = size / (pulled @ pulled + damping * add(direction @ direction))
            step, change = step + alpha * pulled, change + alpha * pushed
            left = left - alpha * (pushed + damping * direction)
        return (step + rest) * sketch.signs, change + effect

    def _sampled_rows(self, sketch: _Sketch, theta: Tensor) -> list[Tensor] | None:
        rows = self.rows_at(theta, sketch.chosen)
        return None if rows is None else [self.flat([sketch.r[:0], *rows]) * sketch.weights]

    def _resize(self, a: Tensor, factor: Tensor) -> None:
        """Follow d = tr A (AᵀA + λ)⁻¹ Aᵀ, by Hutchinson's estimate from one vector."""
        z = self.ranks.add(_signs(len(a), self._own) @ a)
        d, (least, most) = (z @ solve(factor, z)).item(), self._limits
        self._directions = min(max(math.sqrt(self._directions * DIRECTIONS * d), least), most)
        self._sample = max(self._sample, ROWS * d, least / 2)

    def _sketch(self) -> _Sketch:
        self.move(self.theta)
        chosen, weights = self._draw()
        signs = _signs(len(self.theta), self._shared) * self.units
        directions = min(int(self._directions), len(self.theta))
        r, drift = self.theta.new_empty(2, len(weights))
        matrix, dtype = self.theta.new_empty(len(weights), directions), self.rows[0].dtype
        own_signs, velocity, at = signs.to(dtype), self._velocity.to(dtype), 0
        room = KEPT_BYTES * (1 if self.device.type == "cpu" else 4) // dtype.itemsize
        keeps = directions < len(signs) and not self.on_any_rank(len(r) * len(signs) > room)
        blocks = []
        for k, index in chosen.items():
            for some in index.split(self.block(TILE, self.rows[k].shape[1], 4)):
                if not self.expired():
                    rows, block = self.loss.objective.jacobian(self.net, k, self.parameters, some)
                    here, at = slice(at, at + len(rows)), at + len(rows)
                    r[here], drift[here] = rows, block @ velocity
                    matrix[here] = _fold(block.mul_(own_signs), directions)
                    blocks += [block] * keeps
        self.check_time()
        matrix *= weights[:, None]
        kept = blocks if keeps else None
        return _Sketch(chosen, weights, r * weights, drift * weights, matrix, signs, kept)

    def _draw(self) -> tuple[dict[int, Tensor], Tensor]:
        """The points of a sample, and for each of their rows the weight 1/√(its chance).

        Half of a term's draws follow the squared residual, which finds shocks and layers. Terms
        share the sample by the roots of their sizes, so that a short boundary is always in it.
        """
        sizes = [r.numel() for r in self.rows]
        everything = self.ranks.add(self.theta.new_tensor(sum(sizes))).item()
        self._sample = min(self._sample, MOST_ROWS * self._limits[1], GROWTH * everything)
        wanted, parts = self._sample * sum(sizes) / everything, []
        for r in self.rows:
            squares = r.double().square().sum(1)
            mixed = squares / squares.sum().clamp(min=1e-300) + 1 / max(len(r), 1)
            parts.append(mixed * math.sqrt(len(r) / r.shape[1]))
        each = torch.cat(
            [p.new_full(p.shape, r.shape[1]) for p, r in zip(parts, self.rows, strict=True)]
        )
        chance = torch.cat(parts) if wanted < sum(sizes) else torch.ones_like(each)
        for _ in range(4):  # what the certain points cannot take goes to the others
            chance = (chance * (wanted / (chance @ each))).clamp(max=1)
        luck = torch.rand(len(each), generator=self._own, dtype=each.dtype, device=self.device)
        taken = luck < chance
        masks = enumerate(taken.split([len(r) for r in self.rows]))
        chosen = {k: index for k, mask in masks if len(index := mask.nonzero()[:, 0])}
        return chosen, chance[taken].rsqrt().repeat_interleave(each[taken].long())


def _signs(n: int, generator: torch.Generator) -> Tensor:
    signs = torch.empty(n, dtype=torch.float64, device=generator.device)
    return signs.bernoulli_(0.5, generator=generator).mul_(2).sub_(1)


def _fold(matrix: Tensor, width: int) -> Tensor:
    """The sums of the columns whose numbers are equal modulo `width`."""
    whole = matrix.shape[1] // width * width
    folded = matrix[:, :whole].unflatten(1, (-1, width)).sum(1)
    folded[:, : matrix.shape[1] - whole] += matrix[:, whole:]
    return folded
