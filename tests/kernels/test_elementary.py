"""The vector functions, seen through a network with one hidden unit and weights of 1."""

import functools
import math

import mpmath
import numpy as np
import pytest
import torch

from fosls_fast._kernels import Layers, Seeds, backend, jet_forward
from fosls_fast._kernels.network import ACTIVATIONS

from .truth import CARDS

pytestmark = pytest.mark.parametrize("engine", [*backend.INSTRUCTION_SETS, *CARDS], indirect=True)

# Name: the activation, the stream that shows the function, and its exact form.
FUNCTIONS = {
    "tanh": ("tanh", 0, mpmath.tanh),
    "sin": ("sin", 0, mpmath.sin),
    "cos": ("sin", 1, mpmath.cos),
    "exp": ("sigmoid", 0, lambda z: 1 / (1 + mpmath.exp(-z))),
    "log1p": ("softplus", 0, lambda z: z if z > 20 else mpmath.log1p(mpmath.exp(z))),
}


def evaluate(activation, z, engine):
    layers = Layers([z.new_ones(1, 1)] * 2, [None] * 2, [activation])
    return jet_forward(layers, Seeds.axes(z[:, None]), engine)[:, :, 0]


@functools.cache
def table(name, dtype):
    """Arguments of every size, and the exact values as sums of two doubles."""
    random, limits = np.random.default_rng(0), torch.finfo(dtype)
    sizes = [
        random.uniform(0, 1, 1000),
        random.uniform(0, 25, 1000),
        random.uniform(0, -math.log(limits.tiny) - 1, 300),
        np.geomspace(limits.tiny * 1e3, 1, 200),
    ]
    if name in ("sin", "cos"):  # the neighbours of their zeros are the hardest
        zeros = np.round(np.geomspace(1, 1e9, 1000)) * np.pi / 2
        sizes += [zeros, np.geomspace(1, 1e9, 500), np.geomspace(1, limits.max / 2, 200)]
    z = np.concatenate(sizes)
    z = torch.tensor(z * random.choice([-1, 1], len(z)), dtype=dtype, device="cpu")
    with mpmath.workprec(120):
        exact = [FUNCTIONS[name][2](mpmath.mpf(value)) for value in z.tolist()]
        return z, np.array([(float(y), float(y - float(y))) for y in exact]).T


@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_four_ulp(name, dtype, engine):
    activation, stream, _ = FUNCTIONS[name]
    z, (high, low) = table(name, dtype)
    actual = evaluate(activation, z.to(torch.get_default_device()), engine)[:, stream].cpu().numpy()
    ulp = np.spacing(np.abs(high).astype(actual.dtype))
    assert (np.abs(actual - high - low) / ulp).max() <= 4


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_propagates_to_its_own_point_only(activation, dtype, engine):
    z = torch.linspace(-3, 3, 21, dtype=dtype)
    z[5] = math.nan
    out = evaluate(activation, z, engine)
    assert torch.equal(out.isnan(), z.isnan()[:, None].expand(-1, 2))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_tails_match_torch(activation, dtype, engine):
    sizes = torch.tensor([0, 1e-30, 5, 19.9, 20.1, 87, 89, 104, 709, 746, 1e10, 1e30], dtype=dtype)
    z = torch.cat([sizes, -sizes, torch.linspace(-12, 12, 500, dtype=dtype)])
    exact = z.double().requires_grad_()
    value = ACTIVATIONS[activation]()(exact)
    expected = torch.stack([value, *torch.autograd.grad(value.sum(), exact)], dim=1)
    eps = torch.finfo(dtype).eps
    actual = evaluate(activation, z, engine).double()
    torch.testing.assert_close(actual, expected, rtol=4 * eps, atol=8 * eps)
