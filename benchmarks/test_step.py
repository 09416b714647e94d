"""`loss(net).backward()` as users call it, beside the same loss on each peer."""

import functools
import math

import pytest
import torch

import fosls_fast as ff
from benchmarks import peers
from fosls_fast._kernels import Layers

NESTED_BLOCK = 1 << 23  # points times units that nested autograd takes at once, to fit in memory


def plasma():
    def direction(x):
        s, c = torch.sin(math.pi * x), torch.cos(math.pi * x)
        return torch.stack([-s[:, 0] * c[:, 1], c[:, 0] * s[:, 1]], dim=1)

    return ff.Diffusion(
        ff.Box([0, 0], [1, 1]),
        ff.FieldAligned(direction, parallel=1e9, perpendicular=1.0),
        source=lambda x: 2 * math.pi**2 * torch.sin(math.pi * x).prod(1),
        boundary=ff.Dirichlet(0.0),
    )


def rod():
    return ff.Heat(
        ff.Interval(-1, 1),
        1.0,
        boundary=ff.Neumann(0.0),
        initial=lambda x: torch.exp(-(x[:, 0] ** 2) / 0.2) / math.sqrt(0.2 * math.pi),
        duration=1.0,
    )


@functools.lru_cache(maxsize=2)
def make_loss(name, points):
    if name == "FoslsLoss":
        return ff.FoslsLoss(plasma(), points=points)
    return ff.HeatLoss(rod(), points=points)


def as_task(batches):
    """The loss's own streams and rows as a hand would write them, with no work on zeros."""
    data, structure = [], []
    for batch in batches:
        seeds, a = batch.seeds, batch.a.permute(1, 2, 3, 0).contiguous()
        streams = [s[:1] if (s == s[:1]).all() else s for s in seeds.streams.unbind(1)]
        c = seeds.coefficients
        entries = [row.any(2).nonzero().tolist() for row in a]
        data.append(
            [
                [stream.contiguous() for stream in streams],
                None if c is None else [column.contiguous() for column in c.split(1, dim=1)],
                [[a[r, s, o].clone() for s, o in row] for r, row in enumerate(entries)],
                [column.contiguous() for column in batch.b.unbind(1)],
            ]
        )
        structure.append((seeds.products, entries))

    def task(push, data):
        total = 0
        for (products, entries), (streams, c, a, b) in zip(structure, data, strict=True):
            d = push(peers.Inputs(streams, products, c))
            for r, row in enumerate(entries):
                residual = sum([a[r][i] * d(s, o) for i, (s, o) in enumerate(row)]) - b[r]
                total = total + (residual * residual).sum()
        return total

    return task, data


def step_flops(layers, batches):
    """Three products with each weight matrix, but no backward one through the first."""
    weights = 3 * sum(weight.numel() for weight in layers.weights) - layers.weights[0].numel()
    return 2 * weights * sum(batch.seeds.streams[:, :, 0].numel() for batch in batches)


def nested(net, batches):
    size = NESTED_BLOCK // sum(linear.out_features for linear in net[::2])
    blocks = [batch[i : i + size] for batch in batches for i in range(0, len(batch), size)]
    if len(blocks) == len(batches):
        return peers.nested(net, *as_task(batches))
    steps = [peers.nested(net, *as_task([block])) for block in blocks]

    def step():
        losses, gradients = zip(*[part() for part in steps], strict=True)
        return sum(losses), [sum(parts) for parts in zip(*gradients, strict=True)]

    return step


@pytest.mark.parametrize("method", ["fused", *peers.COMPILED, "nested"])
@pytest.mark.parametrize("name", ["FoslsLoss", "HeatLoss"])
def test_step(race, make_net, shape, name, method):
    loss = make_loss(name, shape[2])
    net = make_net(loss.inputs, loss.outputs)
    layers, flops = Layers.of(net), None
    batches = loss.objective.batches(net)
    if method == "fused":
        step = peers.torch_step(net, lambda: loss(net))
        flops = step_flops(layers, batches)
    elif method == "nested":
        step = nested(net, batches)
    else:
        step = peers.COMPILED[method](net, *as_task(batches))
    race("loss(net).backward()", name, method, step, flops)
