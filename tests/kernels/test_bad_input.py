"""Bad input gets a clear error at every level, down to the extension module."""

import random

import pytest
import torch
from torch import nn

import fosls_fast as ff
from fosls_fast._kernels import Batch, Layers, Seeds, backend, gram, loss_and_gradient, ops
from fosls_fast._kernels.autograd import flatten

from .truth import random_batch, shaped_case


def around(*modules):
    return nn.Sequential(nn.Linear(2, 4), *modules, nn.Linear(4, 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "net", "must be a module or a function"),
        (lambda: lambda x: x.sum(), r"must return \[N, O\]"),
        (lambda: around(nn.Tanh(), nn.Linear(5, 4), nn.Tanh()), r"\[4, 5\] after 4 units"),
        (lambda: around(nn.Tanh(), nn.Linear(4, 4).double(), nn.Tanh()), "mixes torch.float32"),
        (lambda: around(nn.ReLU()), "no second derivative"),
        (lambda: ff.MLP([2]), "widths"),
        (lambda: ff.MLP([2, 0, 1]), "widths"),
        (lambda: ff.MLP([2, 4.5, 1]), "widths"),
        (lambda: ff.MLP([2, 4, 1], "cosh"), "activation must be one of"),
    ],
)
def test_networks(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ff.jet(make(), torch.zeros(3, 2), second=[(0, 0)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.zeros(2)}, r"x must have shape \[N, 2\]"),
        ({"x": torch.zeros(3, 3)}, r"x must have shape \[N, 2\]"),
        ({"x": "points"}, "x must be a tensor"),
        ({"x": [[1, 2], [3]]}, "x must be a tensor"),
        ({"x": torch.zeros(3, 2, dtype=torch.complex64)}, "x must be real"),
        ({"x": torch.zeros(3, 2, device="meta")}, "on meta"),
        ({"second": (0, 0)}, "list of pairs"),
        ({"second": [(0, 2)]}, "axes from 0 to 1"),
        ({"derivatives": (0, 0)}, "by its axes"),
        ({"derivatives": [(0, 0, 2)]}, "axes from 0 to 1"),
        ({"backend": "gpu"}, "backend must be"),
    ],
)
def test_jet_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ff.jet(ff.MLP([2, 4, 1]), **{"x": torch.zeros(3, 2), **arguments})


def test_seeds_and_batches():
    good, layers = random_batch(5, 2, 3), Layers.of(ff.MLP([2, 4, 1]))
    streams = good.seeds.streams
    for call, message in [
        (lambda: Seeds(streams, 4), "first"),
        (lambda: Seeds(streams, 2, ((2, 1, 1),)), "products"),
        (lambda: Seeds(streams, 2, ((3, 1, 1),), torch.ones(5, 2)), "coefficients"),
        (lambda: Batch(good.seeds, good.a[:4], good.b), "a must have shape"),
        (lambda: Batch(good.seeds, good.a, good.b.double()), "b must be torch.float32"),
        (lambda: loss_and_gradient(layers, [good]), "the rows need 3"),
        (lambda: loss_and_gradient(layers, [random_batch(5, 3, 1)]), "the points have 3"),
        (lambda: gram(torch.ones(3, 2), torch.ones(3, 3)), r"out \[P, P\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def valid_calls():
    """For each function of the extension: the op's arguments, then the module's own."""
    case = shaped_case([2, 5, 3], 7)
    tensors, codes, wanted = [t.detach() for t in case.layers.tensors], [0], [True] * 4
    rows, plan = flatten([case.batch])
    seeds, cotangent, new = [*rows[:2], plan], torch.ones(7, 4, 3), torch.zeros
    common = [tensors, codes, wanted, rows, plan]
    return {
        "jet_forward": ([tensors, codes, *seeds], [tensors, codes, *seeds, new(7, 4, 3)]),
        "jet_backward": (
            [tensors, codes, wanted, True, *seeds, cotangent],
            [tensors, codes, wanted, *seeds, cotangent, new(33), new(7, 4, 2)],
        ),
        "loss_and_gradient": (common, [*common, new(()), new(33)]),
        "jacobian": (common, [*common, new(7, 2), new(7, 2, 33)]),
        "gram": ([new(9, 4), new(4, 4)], [new(9, 4), new(4, 4)]),
    }


def spoiled(value):
    """Invalid versions of one argument."""
    if isinstance(value, torch.Tensor):
        hollow = value.clone()
        hollow.untyped_storage().resize_(0)
        yield from (value.double(), value.int(), value.half(), value[None], "text", hollow)
        yield from (value.to("meta"), value.to_sparse(), value.numpy())
        if value.ndim:
            yield from (value[..., 1:].contiguous(), value[..., 1:])
    elif isinstance(value, list):
        yield from (value[1:], None)
        for i, item in enumerate(value):
            others = (-1, 99, 2**40) if type(item) is int else spoiled(item)
            yield from ([*value[:i], other, *value[i + 1 :]] for other in others)


@pytest.mark.parametrize(
    "name", ["jet_forward", "jet_backward", "loss_and_gradient", "jacobian", "gram"]
)
def test_the_extension_refuses_every_spoiled_argument(name):
    function, arguments = getattr(backend.native, name), valid_calls()[name][1]
    target = backend.target(torch.zeros(1))
    function(target, *arguments)
    for i, argument in enumerate(arguments):
        for other in spoiled(argument):
            with pytest.raises((ValueError, TypeError, RuntimeError, BufferError)):
                function(target, *arguments[:i], other, *arguments[i + 1 :])


def test_the_extension_refuses_a_strided_output():
    *inputs, out = valid_calls()["jet_forward"][1]
    with pytest.raises(ValueError, match="out must be contiguous"):
        backend.native.jet_forward(backend.target(out), *inputs, torch.zeros(1).expand_as(out))


def test_the_extension_checks_its_target():
    name, allocate, *rest = backend.target(torch.zeros(1))
    for target, message in [
        (("mmx", allocate), "back end"),
        ((name, lambda size: allocate(size - 1)), "workspace"),
        ((name, lambda size: allocate(1).expand(size)), "workspace"),
        ((name, lambda size: allocate(1 << 60)), "memory"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            backend.native.loss_and_gradient(
                (*target, *rest), *valid_calls()["loss_and_gradient"][1]
            )


@pytest.mark.parametrize(
    "name", ["jet_forward", "jet_backward", "loss_and_gradient", "jacobian", "gram"]
)
def test_the_ops_survive_mismatched_tensors(name):
    draw, refused = random.Random(0), 0

    def shaken(value):
        if isinstance(value, list):
            return [shaken(item) for item in value if draw.random() > 0.02]
        if isinstance(value, torch.Tensor) and draw.random() < 0.2:
            return torch.ones([draw.choice([size, size, 0, 1, size + 1]) for size in value.shape])
        return value + draw.randint(-2, 2) if type(value) is int and draw.random() < 0.1 else value

    arguments = valid_calls()[name][0]
    for _ in range(300):
        try:
            getattr(ops, name)(*map(shaken, arguments))
        except (ValueError, TypeError, IndexError, RuntimeError):
            refused += 1
    assert 0 < refused < 300
