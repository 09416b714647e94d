"""A linear transient from one factorisation, by shift-and-invert Krylov.

Let T q be the u that solves (s·c - div Λ∇) u = c·q with zero data, and d(t) the one that solves it
with the data of time t. The heat equation is then u = d + T (s·u - u_t). T damps rough functions,
so a few dozen of its images span u over a whole window, whatever the partition, and on them the
equation is a small system of ODEs. Initial data enter only through T, so a conflict with the
boundary data leaves no trace at later times.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._lsq.slabs import Slabs
from ..._physics.residuals import capacity
from ..._results.patchwork import Window
from .resources import Exhausted
from .system import System

MOST_SHAPES = 480
MOST_SLABS = 4000


class Evolution:
    """Evolves the initial data to a relative `accuracy` at times after `start`.

    Vectors hold u at the interior points, scaled so that T is symmetric up to its own error.
    """

    def __init__(self, system: System, slabs: Slabs, start: float, accuracy: float) -> None:
        self.system, self.start, self.accuracy = system, start, accuracy
        parts = system.parts
        self.counts = [len(part.interior.x) for part in parts]
        c = torch.cat([capacity(part.collocator.medium, part.interior.x) for part in parts])
        w = torch.cat([part.interior.w for part in parts])
        self.root = (w * c / (w @ c)).sqrt()[:, None]
        self.plain = (w / w.sum()).sqrt()[:, None] / self.root  # to the norm that tol means
        self.samplers = [part.sampler() for part in parts]
        x = torch.cat([part.interior.x for part in parts])
        self.initial = system.operator.initial(x)[:, None] * self.root
        self.slabs, self.signals, self.shapes = self._data(slabs)
        self.forced = self._values(self.shapes)
        self.basis = self.images = self.initial[:, :0]
        self._expand(torch.cat([self.initial, self.forced], 1))

    def run(self, attention: Callable[[Slabs], Tensor], size: float) -> Window:
        """`attention` weights the nodes of slabs; `size` is that of u, or 0 if not yet known."""
        slabs, before = self.slabs, math.inf
        while True:
            self.system.resources.check_time()
            signals = self.slabs.interpolate(self.signals, slabs.nodes.flatten())
            state, amplitudes = self._reduced(slabs, signals.unflatten(0, slabs.nodes.shape))
            size = size or max(state.norm(dim=2).max().item(), 1e-100)
            allowed = max(self.accuracy * size, 1e-14 * state.abs().max().item())
            outside = torch.cat([self.forced, self.images], 1)
            outside = outside - self.basis @ (self.basis.T @ outside)
            weights, late = attention(slabs), slabs.nodes > self.start
            missing = _weighted(outside, amplitudes, weights * late)
            if (missing * self.plain).norm() < allowed:
                # The times before `start` are pursued only while that pays, as with smooth data.
                missing = _weighted(outside, amplitudes, ~late * (weights > 0) / (~late).sum())
                now = (missing * self.plain).norm().item()
                missing, before = missing * (3 * allowed < now < before / 3), now
            if self._expand(missing, 1e-2):
                continue
            coarse = slabs.tails(state) * (weights * late).sum(1) > allowed**2 / len(weights)
            coarse &= slabs.widths > 1e-12 * slabs.edges[1:]
            if not coarse.any() or len(weights) > MOST_SLABS:
                return Window(self.system.mosaic, tuple(self.shapes), slabs, amplitudes)
            slabs = slabs.bisect(coarse)

    def _reduced(self, slabs: Slabs, signals: Tensor) -> tuple[Tensor, Tensor]:
        """Solves h a' + (1 - s·h) a = d. Returns a, and the amplitudes of all shapes."""
        shift, h = self.system.operator.shift, self.basis.T @ self.images
        if not len(h):
            return signals * 0, signals
        values, vectors = torch.linalg.eig(h)
        rates = 1 / (values + 1e-30 / shift) - shift
        # A mode too rough to resolve may come out growing; it truly decays at once.
        rates = torch.complex(rates.real.abs(), rates.imag)
        given = self.basis.T @ torch.cat([self.initial, self.forced], 1)
        given = torch.linalg.solve(vectors, given.to(vectors.dtype))
        goals = signals.to(given.dtype) @ given[:, 1:].T * (rates + shift)
        a, slope = ((part @ vectors.T).real for part in slabs.relax(rates, goals, given[:, 0]))
        return a, torch.cat([signals, shift * a - slope], 2)

    def _expand(self, vectors: Tensor, cutoff: float = 1e-13) -> bool:
        """Add the leading directions of `vectors` and their images; False if none is new."""
        before = self.basis.shape[1]
        for _ in range(4):
            scale = vectors.norm()
            vectors = vectors - self.basis @ (self.basis.T @ vectors)
            left, values, _ = torch.linalg.svd(vectors, full_matrices=False)
            new = left[:, values > max(cutoff * values[0], 1e-13 * scale)]
            new = new[
                :, : min(MOST_SHAPES - self.shapes[0].shape[1], len(new) - self.basis.shape[1])
            ]
            if not new.shape[1]:
                break
            new = torch.linalg.qr(new - self.basis @ (self.basis.T @ new)).Q
            shapes = self._images(new)
            vectors, cutoff = self._values(shapes), 1e-2
            self.basis = torch.cat([self.basis, new], 1)
            self.images = torch.cat([self.images, vectors], 1)
            self.shapes = [torch.cat(pair, 1) for pair in zip(self.shapes, shapes, strict=True)]
        return self.basis.shape[1] > before

    def _images(self, vectors: Tensor) -> list[Tensor]:
        targets = []
        for part, q in zip(
            self.system.parts, (vectors / self.root).split(self.counts), strict=True
        ):
            target = q.new_zeros(*part.interior.b.shape, q.shape[1])
            target[:, 0] = part.interior.rate[:, None] * q
            targets.append([target])
        return self.system.solve(targets)

    def _values(self, shapes: Sequence[Tensor]) -> Tensor:
        return torch.cat([s @ w for s, w in zip(self.samplers, shapes, strict=True)]) * self.root

    def _data(self, slabs: Slabs) -> tuple[Slabs, Tensor, list[Tensor]]:
        """The data as a few shapes times signals [K, order, r] on slabs that resolve them."""
        blocks = [block for part in self.system.parts for block in part.blocks]
        sources = [(block, block.data) for block in blocks if block.data is not None]
        signals = torch.ones_like(slabs.nodes)[..., None]
        patterns = signals.new_zeros(0, 0)
        if sources:
            slabs, samples = self._sample(
                slabs, lambda t: -torch.cat([b.rows(law, t)[:, 0] for b, law in sources]).T
            )
            left, values, right = torch.linalg.svd(samples.flatten(0, 1), full_matrices=False)
            rank = min(int((values > 0.03 * self.accuracy * values[0]).sum()), MOST_SHAPES // 2)
            patterns = right[:rank].T * values[:rank] / len(left) ** 0.5
            varying = left[:, :rank].unflatten(0, slabs.nodes.shape) * len(left) ** 0.5
            signals = torch.cat([torch.ones_like(slabs.nodes)[..., None], varying], 2)
        targets, row = {}, 0
        for block in blocks:
            targets[block] = torch.nn.functional.pad(block.b[..., None], (0, patterns.shape[1]))
            if block.data is not None:
                targets[block][:, 0, 0] = 0
                targets[block][:, 0, 1:] = patterns[row : (row := row + len(block.x))]
        parts = self.system.parts
        return slabs, signals, self.system.solve([[targets[b] for b in p.blocks] for p in parts])

    def _sample(self, slabs: Slabs, data: Callable[[Tensor], Tensor]) -> tuple[Slabs, Tensor]:
        """Bisect slabs until `data` is resolved on them; returns it at their nodes."""
        known: dict[tuple[float, ...], Tensor] = {}
        while True:
            self.system.resources.check_time()
            keys = list(map(tuple, slabs.edges.unfold(0, 2, 1).tolist()))
            new = [i for i, key in enumerate(keys) if key not in known]
            values = data(slabs.nodes[new].flatten()).split(slabs.order)
            known |= zip((keys[i] for i in new), values, strict=True)
            samples = torch.stack([known[key] for key in keys])
            share = slabs.widths / slabs.edges[1:].clamp(min=self.start)
            allowed = self.accuracy**2 * (share @ samples.square().sum(2).mean(1)) / share.sum()
            coarse = (slabs.tails(samples) * share > allowed) & (share > 1e-12)
            if not coarse.any():
                return slabs, samples
            if len(keys) > MOST_SLABS or samples.numel() > 1 << 26:
                raise Exhausted("the data change too often in time")
            slabs = slabs.bisect(coarse)


def _weighted(vectors: Tensor, amplitudes: Tensor, weights: Tensor) -> Tensor:
    """As few columns as `vectors` has, with the same spread as all its weighted combinations."""
    return (
        vectors @ torch.linalg.qr((amplitudes * weights.sqrt()[..., None]).flatten(0, 1), "r").R.T
    )
