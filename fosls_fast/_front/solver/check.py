"""Evidence about a solution that needs no exact one.

Every solution has a twin: a smaller network with other frequencies, fitted at other points. Each
is tried on the other's points, where it was not fitted, and the two are compared.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .collocation import Block
from .partition import Contact
from .system import System


@dataclass(frozen=True, eq=False)
class Snapshots:
    """A solution at m times (one, if steady). Its u_t is the patches at `rates`, less `memory`.

    Snapshots beyond the last of `times` are held to zero data.
    """

    system: System
    weights: Sequence[Tensor]  # [size, m] for each cell
    times: Tensor | None = None
    rates: Sequence[Tensor] | None = None
    memory: Callable[[Tensor], Tensor] | None = None  # x to [N, m]
    trust: Tensor | None = None  # [m]: scales the residuals
    exact: bool = False  # whether the rows change with time, so that `a` does not serve

    def rows(self, cell: int, blocks: Sequence[Block]) -> tuple[list[Tensor], Tensor]:
        """The residuals [N, R, m] of a cell's blocks, and the jets at the first block's points."""
        weights = self.weights[cell]
        m = weights.shape[1]
        if self.rates is not None:
            weights = torch.cat([weights, self.rates[cell]], 1)
        x = torch.cat([block.x for block in blocks])
        jets = (
            self.system.parts[cell].patch.jets(x, weights, True).split([len(b.x) for b in blocks])
        )
        rows = []
        for block, jet in zip(blocks, jets, strict=True):
            if self.exact and block.law is not None and self.times is not None:
                r = block.rows(block.law, self.times, jet[..., :m])
            else:
                r = block.a.flatten(2) @ jet[:, : block.a.shape[2], :, :m].flatten(1, 2)
                target = block.target(self.times)
                r[..., : target.shape[2]] -= target
            if block.a.shape[2] > 1 and self.rates is not None:
                r[:, 0] += block.rate[:, None] * jet[:, 0, 0, m:]
            if block.a.shape[2] > 1 and self.memory is not None:
                r[:, 0] -= block.rate[:, None] * self.memory(block.x)
            rows.append(r if self.trust is None else r * self.trust)
        return rows, jets[0][..., :m]


@dataclass(frozen=True, eq=False)
class Residual:
    """What a solution leaves of a system's rows, by cell [C, m] or in all [m]."""

    squares: Tensor  # at the scale of the points' spacing
    peaks: Tensor  # [C, 2, m]: the greatest square per unit weight, inside and on the walls
    leak: Tensor  # the mean of the balance row: heat that is made or lost between the points
    imbalance: Tensor
    moved: Tensor  # the heat that is produced or crosses the boundary
    jets: list[Tensor]
    inside: list[tuple[Tensor, Tensor]]  # for each cell, points and the squares [N, m] per weight

    @classmethod
    def of(cls, solution: Snapshots, system: System) -> Residual:
        m = solution.weights[0].shape[1]
        squares = torch.zeros(len(system.parts), m, dtype=torch.float64)
        peaks = squares.new_zeros(len(squares), 2, m)
        imbalance, moved, jets = squares.new_zeros(m), squares.new_zeros(m), []
        sides: dict[Contact, list[tuple[int, Tensor, Tensor, Block]]] = defaultdict(list)
        inside, leak = [], squares.new_zeros(m)
        for i, part in enumerate(system.parts):
            rows, jet = solution.rows(i, [*part.blocks, *(joint.block for joint in part.joints)])
            jets.append(jet)
            leak += (part.interior.w / system.operator.problem.layout.volume).sqrt() @ rows[0][:, 0]
            local = (rows[0] * part.interior.local[:, :, None]).square().sum(1)
            inside.append((part.interior.x, local / part.interior.w[:, None]))
            for block, r in zip(part.blocks, rows, strict=False):
                squares[i] += (r * block.local[:, :, None]).square().sum((0, 1))
                kind = int(block is not part.interior)
                peaks[i, kind] = torch.maximum(peaks[i, kind], density(block, r))
                imbalance += block.heat @ r[:, 0]
            for joint, r in zip(part.joints, rows[len(part.blocks) :], strict=True):
                sides[joint.contact].append((i, r, joint.weights[:, :, None], joint.block))
            w = part.interior.w
            moved += w @ jet[:, 1:, 1:].diagonal(dim1=1, dim2=2).sum(-1).abs()
            moved += w @ jet[:, 0, 1:].norm(dim=1) / system.operator.scales.length
        for (i, r, w, block), (j, s, v, other) in sides.values():
            # The trace that suits both best shares the jump out in inverse proportion to weight.
            jump = r / w - s / v
            stiffness = w * v / (w**2 + v**2)
            squares[i] += (jump * stiffness * v * block.local[:, :, None]).square().sum((0, 1))
            squares[j] += (jump * stiffness * w * other.local[:, :, None]).square().sum((0, 1))
            imbalance -= block.w @ jump[:, 1]
        return cls(squares, peaks, leak, imbalance, moved, jets, inside)


@dataclass(frozen=True, eq=False)
class Check:
    """Mean squares over the domain for each snapshot, [m], and by cell."""

    residual: Residual  # of the solution at its twin's points
    twin_residual: Tensor  # [C, m]
    fineness: Tensor  # [C]: the spacing of points over the length scale ℓ
    mean: Tensor  # of u - offset
    variance: Tensor
    flux: Tensor
    gap: Tensor  # between the twins' u
    flux_gap: Tensor
    roughness: Tensor  # [C, 2, d, m]: along each axis, the change of the gap and of u's slope
    bending: list[Tensor]  # for each cell, the last of these at each interior point, [N, d, m]
    gain: float  # about the most that a unit of residual can change u
    flux_gain: float  # the same for σ ℓ/S

    @classmethod
    def of(cls, solution: Snapshots, twin: Snapshots) -> Check:
        system = solution.system
        coarse = Residual.of(twin, system)
        volume = sum(part.interior.w.sum() for part in system.parts)
        m = solution.weights[0].shape[1]
        ws, values, gaps, roughness, bending, echoes = [], [], [], [], [], []
        for part, weights, noise, other in zip(
            system.parts, solution.weights, _noise(system), coarse.jets, strict=True
        ):
            jet = part.patch.jets(part.interior.x, torch.cat([weights, noise], 1), True)
            w, gap = part.interior.w / volume, jet[..., :m] - other
            extent = torch.from_numpy(part.collocator.cell.extent)[:, None]
            slopes = jet[:, 1:, 0, :m]
            changes = torch.stack([gap[:, 1:, 0], slopes - slopes.median(0).values], 1) * extent
            changes = changes.square() * w[:, None, None, None]
            roughness.append(changes.sum(0))
            bending.append(changes[:, 1])
            length, scale = part.collocator.gauge[:2]
            echo = jet[:, 0, :, m:] * w.sqrt()[:, None, None]
            echoes.append(torch.cat([echo[:, :1], echo[:, 1:] * (length / scale)], 1))
            ws.append(w)
            values.append(jet[:, 0, :, :m])
            gaps.append(gap[:, 0])
        w, value, gap = torch.cat(ws), torch.cat(values), torch.cat(gaps)
        mean = w @ value[:, 0]
        echo = torch.cat(echoes)
        return cls(
            residual=Residual.of(solution, twin.system),
            twin_residual=coarse.squares,
            fineness=w.new_tensor([part.collocator.fineness for part in system.parts]),
            mean=mean,
            variance=w @ (value[:, 0] - mean).square(),
            flux=w @ value[:, 1:].square().sum(1),
            gap=w @ gap[:, 0].square(),
            flux_gap=w @ gap[:, 1:].square().sum(1),
            roughness=torch.stack(roughness),
            bending=bending,
            gain=_gain(echo[:, 0]),
            flux_gain=_gain(echo[:, 1:].flatten(0, 1)),
        )


def _noise(system: System) -> list[Tensor]:
    """The response to white noise. It is large where the rows barely determine something."""
    generator = torch.Generator().manual_seed(system.resources.seed)
    weights = system.solve(
        [
            [torch.randn(*b.b.shape, 8, generator=generator, dtype=b.b.dtype) for b in part.blocks]
            for part in system.parts
        ]
    )
    system.release()  # this is their last use
    return weights


def _gain(echoes: Tensor) -> float:
    """About the largest singular value s of the map that turned white noise into `echoes` [n, k].

    Their squares average Σ s², and the squares of their products with one another Σ s⁴.
    """
    gram, k = echoes.T @ echoes, echoes.shape[1]
    return (2 * gram.triu(1).square().sum() / ((k - 1) * gram.trace())).sqrt().item()


def density(block: Block, rows: Tensor) -> Tensor:
    """The greatest square of a block's residuals per unit of quadrature weight, [m]."""
    used = (block.local > 0)[:, :, None]
    return ((rows * used).square().sum(1) / block.w[:, None])[block.w > 0].amax(0)
