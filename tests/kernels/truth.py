"""Random cases, and their answers by nested autograd on a float64 copy of the network."""

import copy
import random
from dataclasses import dataclass

import torch

from fosls_fast._kernels import MLP, Batch, Layers, Seeds
from fosls_fast._kernels.network import ACTIVATIONS

CARDS = [
    f"cuda:{i}-{engine}"
    for i in range(torch.cuda.device_count())
    for engine in ("default", "mma", "fma")
]


def nested_jet_forward(net, seeds):
    """Each stream by the chain rule, from the network's own gradient and Hessian."""
    streams = seeds.streams
    x = streams[:, 0] if streams.requires_grad else streams[:, 0].clone().requires_grad_()

    def along(y, direction):
        if not y.requires_grad:
            return torch.zeros_like(y)
        (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True, materialize_grads=True)
        return torch.einsum("nd,nd->n", gradient, direction)

    columns = []
    for u in net(x).unbind(1):
        out = [u, *[along(u, streams[:, s]) for s in range(1, streams.shape[1])]]
        for t, (k, a, b) in enumerate(seeds.products):
            c = 1 if seeds.coefficients is None else seeds.coefficients[:, t]
            out[k] = out[k] + c * along(out[a], streams[:, b])
        columns.append(torch.stack(out, dim=1))
    return torch.stack(columns, dim=2)


def nested_rows(net, batch):
    return torch.einsum("nrso,nso->nr", batch.a, nested_jet_forward(net, batch.seeds)) - batch.b


def trained(net):
    return [p for p in net.parameters() if p.requires_grad]


def gradient(scalar, inputs, **options):
    parts = torch.autograd.grad(scalar, inputs, materialize_grads=True, **options)
    return torch.cat([part.flatten() for part in parts])


def assert_agree(actual, exact, multiple=64):
    """Within `multiple` epsilons of the largest exact entry, or of 1."""
    assert actual.shape == exact.shape
    scale = max(1.0, exact.abs().max().item()) if exact.numel() else 1.0
    tolerance = multiple * torch.finfo(actual.dtype).eps * scale
    torch.testing.assert_close(actual.double(), exact, rtol=0, atol=tolerance)


def random_batch(points, inputs, outputs, first=2, second=1, terms=1, rows=2, coefficients=True):
    """In float32, which float64 holds exactly."""
    count = 1 + first + second
    products = tuple(
        (1 + first + t % second, *torch.randint(1, first + 1, (2,)).tolist())
        for t in range(terms if first and second else 0)
    )
    c = torch.randn(points, len(products)) if coefficients else None
    seeds = Seeds(torch.randn(points, count, inputs), first, products, c)
    return Batch(seeds, torch.randn(points, rows, count, outputs), torch.randn(points, rows))


@dataclass
class Case:
    net: torch.nn.Module
    batch: Batch

    @property
    def layers(self):
        return Layers.of(self.net)

    def to(self, dtype=None, device=None):
        net = copy.deepcopy(self.net).to(device=device, dtype=dtype)
        return Case(net, self.batch.to(dtype, device))


def shaped_case(widths, points, activation="tanh", **structure):
    return Case(MLP(widths, activation), random_batch(points, widths[0], widths[-1], **structure))


def random_case(seed):
    """Sizes on both sides of every vector, block and tile, with any mix of layers and streams."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    sizes = [1, 2, 3, 7, 8, 9, 15, 16, 17, 20, 31, 32, 33, 50, 64, 65, 100, 129]
    widths = [draw.randint(1, 9), *draw.choices(sizes, k=draw.randint(1, 4)), draw.randint(1, 9)]
    activation = list(ACTIVATIONS)[seed % len(ACTIVATIONS)]
    case = shaped_case(
        widths,
        draw.choice([1, 2, 7, 8, 9, 15, 16, 17, 47, 63, 64, 65, 130, 193, 400]),
        activation,
        first=draw.choice([0, 1, 2, 2, 3, 8]),
        second=0 if activation == "relu" else draw.choice([0, 1, 1, 3]),
        terms=draw.randint(0, 4),
        rows=draw.randint(1, 4),
        coefficients=draw.random() < 0.5,
    )
    for linear in case.net[::2]:
        if draw.random() < 0.2:
            linear.bias = None
    parameters = list(case.net.parameters())
    for parameter in draw.sample(parameters, draw.choice([0, draw.randrange(len(parameters))])):
        parameter.requires_grad_(False)
    return case
