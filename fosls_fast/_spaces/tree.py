"""A binary tree of axis-aligned boxes (a k-d tree), worked on a whole level at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._problems.geometry.records import Array, Indices, Mask
from .._problems.geometry.rules import groups, ragged


@dataclass(frozen=True, eq=False)
class Tree:
    """Node 0 is the root. A leaf has the axis -1; other nodes have two children, side by side.

    Splitting appends nodes, so a node keeps its number in every tree that is made from this one.
    """

    lo: Array  # [nodes, d]
    hi: Array
    axes: Indices  # [nodes]
    children: Indices  # the one below the cut; the one above follows it

    @classmethod
    def of(cls, lo: Array, hi: Array) -> Tree:
        """One box."""
        return cls(lo[None], hi[None], np.array([-1]), np.array([0]))

    @classmethod
    def from_cuts(cls, lo: Array, hi: Array, axes: Indices, cuts: Array, children: Indices) -> Tree:
        """The tree in a box whose nodes have these axes, cuts and children."""
        boxes, level = np.empty((2, len(axes), len(lo))), np.array([0])
        boxes[:, 0] = lo, hi
        while len(level := level[axes[level] >= 0]):
            first = children[level]
            boxes[:, first] = boxes[:, first + 1] = boxes[:, level]
            boxes[1, first, axes[level]] = boxes[0, first + 1, axes[level]] = cuts[level]
            level = np.r_[first, first + 1]
        return cls(boxes[0], boxes[1], axes, children)

    @cached_property
    def cuts(self) -> Array:
        return np.where(self.axes < 0, 0.0, self.hi[self.children, self.axes])

    @cached_property
    def parents(self) -> Indices:
        inner, parents = np.flatnonzero(self.axes >= 0), np.zeros(len(self.axes), np.intp)
        parents[self.children[inner]] = parents[self.children[inner] + 1] = inner
        return parents

    def split(self, leaves: Indices, axes: Indices, cuts: Array) -> Tree:
        """Cut distinct leaves in two. The children of leaves[i] are the new nodes 2i and 2i + 1."""
        rows, lo, hi = 2 * np.arange(len(leaves)), self.lo[leaves], self.hi[leaves]
        lo, hi = lo.repeat(2, 0), hi.repeat(2, 0)
        hi[rows, axes] = lo[rows + 1, axes] = cuts
        every = np.concatenate([self.axes, np.full(len(lo), -1)])
        children = np.concatenate([self.children, np.zeros(len(lo), np.intp)])
        every[leaves], children[leaves] = axes, len(self.axes) + rows
        return Tree(np.vstack([self.lo, lo]), np.vstack([self.hi, hi]), every, children)

    def divide(self, leaves: Indices, cuts: Array) -> tuple[Tree, Indices, Indices]:
        """Cut each leaf into a grid at cuts [K, d, m], which ascend and then are NaN.

        Also returns the new leaves, and the index of the old one that each lies in.
        """
        tree, owners = self, np.arange(len(leaves))
        for axis in range(cuts.shape[1]):
            done = []
            for at in cuts[:, axis].T:
                if not (more := ~np.isnan(at[owners])).any():
                    break
                first = len(tree.axes) + 2 * np.arange(more.sum())
                done += [(leaves[~more], owners[~more]), (first, owners := owners[more])]
                tree, leaves = (
                    tree.split(leaves[more], np.full(len(first), axis), at[owners]),
                    first + 1,
                )
            leaves, owners = map(np.concatenate, zip(*done, (leaves, owners), strict=True))
        return tree, leaves, owners

    def merge(self, nodes: Indices) -> tuple[Tree, Mask]:
        """Make leaves of nodes whose children are leaves. Also returns which nodes are kept."""
        kept, axes = np.ones(len(self.axes), bool), self.axes.copy()
        kept[self.children[nodes]] = kept[self.children[nodes] + 1] = False
        axes[nodes] = -1
        children = np.where(axes < 0, 0, (np.cumsum(kept) - 1)[self.children])
        return Tree(self.lo[kept], self.hi[kept], axes[kept], children[kept]), kept

    def inherit(self, values: np.ndarray) -> np.ndarray:
        """Values for the nodes of an earlier tree, handed down to those added since."""
        source = np.arange(len(self.axes))
        while (new := source >= len(values)).any():
            source[new] = self.parents[source[new]]
        return values[source]

    def locate(self, x: Array, reach: Array) -> tuple[Indices, Mask]:
        """The leaf of each point, and whether it passed within `reach` [d] of a cut."""
        node, active = np.zeros(len(x), np.intp), np.arange(len(x))
        near = np.zeros(len(x), bool)
        while len(active := active[self.axes[node[active]] >= 0]):
            at = node[active]
            axis = self.axes[at]
            beyond = x[active, axis] - self.cuts[at]
            node[active] = self.children[at] + (beyond >= 0)
            near[active[abs(beyond) <= reach[axis]]] = True
        return node, near

    def touching(self, lo: Array, hi: Array, tol: float) -> tuple[Indices, Indices]:
        """The pairs of a leaf and a box lo[k], hi[k] that meet.

        Along an axis on which the box is flat it is enough to touch; along others they overlap.
        """
        margin = np.where(hi - lo <= tol, tol, -tol)
        lo, hi = lo - margin, hi + margin
        box = np.flatnonzero(((lo <= self.hi[0]) & (hi >= self.lo[0])).all(1))
        node, found = np.zeros(len(box), np.intp), [(box[:0], box[:0])]
        while len(node):
            leaf = self.axes[node] < 0
            found.append((node[leaf], box[leaf]))
            node, box = node[~leaf], box[~leaf]
            axis, cut, first = self.axes[node], self.cuts[node], self.children[node]
            below, above = lo[box, axis] <= cut, hi[box, axis] >= cut
            node = np.concatenate([first[below], first[above] + 1])
            box = np.concatenate([box[below], box[above]])
        leaves, boxes = map(np.concatenate, zip(*found, strict=True))
        return leaves, boxes

    def near(
        self, lo: Array, hi: Array, share: float, tol: float
    ) -> tuple[Indices, Indices, Array]:
        """The pairs of a leaf and a point or edge within this share of its size, and their gaps.

        Sizes and gaps are across an edge; along it, the two overlap.
        """
        flat, site = hi - lo <= tol, np.arange(len(lo))
        node, found = 0 * site, [(site[:0], site[:0], np.empty(0))]
        while len(node):
            start, stop, across = self.lo[node], self.hi[node], flat[site]
            gaps = np.maximum(start - hi[site], lo[site] - stop)
            gap, size = (gaps * across).max(1).clip(0), ((stop - start) * across).max(1)
            close = (gap <= share * size + tol) & (across | (gaps < -tol)).all(1)
            leaf, inner = close & (self.axes[node] < 0), close & (self.axes[node] >= 0)
            found.append((node[leaf], site[leaf], gap[leaf]))
            first = self.children[node[inner]]
            node, site = np.concatenate([first, first + 1]), np.tile(site[inner], 2)
        leaves, sites, gaps = map(np.concatenate, zip(*found, strict=True))
        return leaves, sites, gaps

    def neighbours(self, periodic: Sequence[int], tol: float) -> tuple[Indices, Indices, Indices]:
        """The pairs of leaves with part of a face in common, the lower first, and its axis.

        Across a periodic axis, the leaf at the top of the root comes first.
        """
        inner, roots = np.flatnonzero(self.axes >= 0), np.zeros(len(periodic), np.intp)
        first = self.children[inner]
        pairs = np.stack([np.r_[first, roots], np.r_[first + 1, roots]])
        axis = np.concatenate([self.axes[inner], np.array(periodic, np.intp)])
        found = [(pairs[:, :0], axis[:0])]
        while len(axis):
            done = (self.axes[pairs] < 0).all(0)
            found.append((pairs[:, done], axis[done]))
            pairs, axis = pairs[:, ~done], axis[~done]
            for side in (0, 1):  # open one node of each pair, and keep the children that still face
                node, other = pairs[side], pairs[1 - side]
                along, cut, first = self.axes[node], self.cuts[node], self.children[node]
                across, opened = along == axis, along >= 0
                lower = np.where(across, side == 1, self.lo[other, along] < cut - tol) | ~opened
                upper = np.where(across, side == 0, self.hi[other, along] > cut + tol) & opened
                children = np.concatenate([np.where(opened, first, node)[lower], first[upper] + 1])
                kept = np.concatenate([np.flatnonzero(lower), np.flatnonzero(upper)])
                pairs, axis = pairs[:, kept], axis[kept]
                pairs[side] = children
        pairs, axis = (np.concatenate(parts, -1) for parts in zip(*found, strict=True))
        return pairs[0], pairs[1], axis

    def conform(self, lo: Array, hi: Array, tol: float, near: Array | float = 0.0) -> Tree:
        """Cut leaves until the boxes lo, hi [K, d], which may be flat, end only at leaves' ends.

        Cuts that a box backs across the whole leaf come first, and then those near the middle.
        A leaf's end will do for a box's if it is this `near`, and far nearer than its other end.
        """
        tree, (leaf, box) = self, self.touching(lo, hi, tol)
        ends, d = np.stack([lo, hi], 1), lo.shape[1]
        margin = np.where(hi - lo <= tol, tol, -tol)
        while len(leaf):
            start, stop, at = tree.lo[leaf][:, None], tree.hi[leaf][:, None], ends[box]
            gap = np.minimum(near, 1e-4 * (stop - start)) + 4 * tol
            inside = (at > start + gap) & (at < stop - gap)
            live = inside.any((1, 2))
            leaf, box, inside = leaf[live], box[live], inside[live]
            start, stop, at = start[live], stop[live], at[live]
            if not len(leaf):
                break
            share = ((at - start) / (stop - start)).clip(0, 1)
            covered = share[:, 1] - share[:, 0]
            backing = np.stack([np.delete(covered, k, 1).prod(1) for k in range(d)], 1)[:, None]
            score = np.where(inside, 2 * backing - abs(share - 0.5), -np.inf).reshape(len(leaf), -1)
            choice = score.argmax(1)
            order = np.lexsort((-score.max(1), leaf))
            leaves, firsts, group = np.unique(leaf[order], return_index=True, return_inverse=True)
            best, box = order[firsts], box[order]
            axes, cuts = choice[best] % d, at.reshape(len(leaf), -1)[best, choice[best]]
            first, axis, cut = len(tree.axes) + 2 * group, axes[group], cuts[group]
            tree = tree.split(leaves, axes, cuts)
            slack = margin[box, axis]
            below, above = lo[box, axis] - slack <= cut, hi[box, axis] + slack >= cut
            leaf, box = np.r_[first[below], first[above] + 1], np.r_[box[below], box[above]]
        return tree

    def fit(self, lo: Array, hi: Array, sizes: Array) -> Tree:
        """Cut leaves to the `sizes` [K, d] at boxes lo, hi, plus their distance from those.

        The longest side is cut first, where that parts whole numbers of such sizes.
        """
        tree, leaves, steps = self, np.flatnonzero(self.axes < 0), np.linspace(0, 1, 17)
        while True:
            start, sides = tree.lo[leaves], (tree.hi - tree.lo)[leaves]
            gaps = np.maximum(lo - tree.hi[leaves, None], start[:, None] - hi).clip(0) ** 2
            x = start[:, None] + sides[:, None] * (steps[1:, None, None, None] - steps[1] / 2)
            along = np.maximum(lo - x, x - hi).clip(0) ** 2  # [steps, leaves, K, d]
            allowed = (sizes + np.sqrt(along + (gaps.sum(2, keepdims=True) - gaps))).min(2)
            sums = np.pad((steps[1] * sides / allowed).cumsum(0), [(1, 0), (0, 0), (0, 0)])
            counts = np.ceil(sums[-1] - 0.2)
            if not len(large := np.flatnonzero(counts.max(1) > 1)):
                return tree
            at = large, (sides * (counts > 1))[large].argmax(1)
            shares = []
            for n, own in zip(counts[at], sums[:, *at].T, strict=True):
                both = np.interp([n // 2, n - n // 2], own * n / own[-1], steps)
                shares.append(both[abs(both - 0.5).argmin()])
            first = len(tree.axes)
            tree = tree.split(leaves[large], at[1], start[at] + sides[at] * shares)
            leaves = np.arange(first, len(tree.axes))

    def separate(self, lo: Array, hi: Array) -> Tree:
        """Cut leaves midway between boxes lo, hi [K, d], wherever a whole cut misses them all."""
        tree, done = self, set[int]()
        while True:
            leaf, box, cuts = *tree.touching(lo, hi, 0.0), []
            for node, rows in groups(leaf):
                if len(rows) < 2 or node in done:
                    continue
                done.add(node)
                starts, stops = np.sort(lo[box[rows]], 0)[1:], np.sort(hi[box[rows]], 0)[:-1]
                middles = (starts + stops) / 2
                room = np.minimum(middles - tree.lo[node], tree.hi[node] - middles) * (
                    starts > stops
                )
                i, axis = np.unravel_index(room.argmax(), room.shape)
                cuts += [(node, axis, middles[i, axis])] * bool(room.max() > 0)
            if not cuts:
                return tree
            tree = tree.split(*map(np.array, zip(*cuts, strict=True)))

    def grade(self, lo: Array, hi: Array, sizes: Array, ratio: float, tol: float) -> Tree:
        """Shrink leaves geometrically towards points or edges, until those at each fit its size.

        Only long sides are cut, so that the last leaves are about as wide as they are long. In the
        plane both are cut at once, which keeps each leaf its own size from the point. In space
        those further leaves cost more than they gain, so the longest goes first.
        """
        tree, flat = self.conform(lo, hi, tol), hi - lo <= tol
        leaf, site = tree.touching(lo, hi, tol)
        while True:
            sides = (tree.hi - tree.lo)[leaf] * flat[site]
            longest = sides.max(1, keepdims=True)
            live = longest[:, 0] > np.maximum(sizes[site], 1e3 * tol) * (1 + 1e-9)
            if not live.any():
                return tree
            leaf, site, long = leaf[live], site[live], (sides > longest * ratio**0.5)[live]
            if lo.shape[1] == 3:
                long = np.arange(3) == sides[live].argmax(1)[:, None]
            leaves, group = np.unique(leaf, return_inverse=True)
            start, stop = tree.lo[leaves], tree.hi[leaves]
            upper, ends = lo[site] > (start + stop)[group] / 2, np.zeros((2, *start.shape), bool)
            for end, there in zip(ends, (~upper, upper), strict=True):
                np.logical_or.at(end, group, long & there)
            shares = np.array([np.nan, ratio, 1 - ratio, 0.5])[ends[0] + 2 * ends[1]]
            tree, children, owners = tree.divide(
                leaves, (start + shares * (stop - start))[..., None]
            )
            order, counts = np.argsort(owners, kind="stable"), np.bincount(owners)
            pair, place = ragged(counts[group])
            leaf, site = (
                children[order[(counts.cumsum() - counts)[group[pair]] + place]],
                site[pair],
            )
            apart = (lo[site] > tree.hi[leaf] + tol) | (hi[site] < tree.lo[leaf] - tol)
            leaf, site = leaf[~apart.any(1)], site[~apart.any(1)]
