"""The solver's building blocks against dense linear algebra, autograd and closed forms."""

import numpy as np
import pytest
import torch

from fosls_fast._lsq.frontal import Element, Factorisation
from fosls_fast._lsq.slabs import Slabs
from fosls_fast._physics.singular import Poles, Powers, Ridges, Wedge, exponents, isotropic_axes
from fosls_fast._problems.breaks import breaks
from fosls_fast._problems.geometry import Sector


@pytest.mark.parametrize("seed", range(8))
def test_frontal_qr_solves_the_coupled_problem(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 7, rng.integers(1, 9))
    starts = np.r_[0, sizes.cumsum()]
    own = [rng.normal(size=(n + 3, n)) for n in sizes]
    loads = [rng.normal(size=(len(a), 2)) for a in own]
    ties, rows = [[] for _ in sizes], [[a] for a in own]
    dense = [
        np.pad(a, ((0, 0), (s, starts[-1] - s - a.shape[1])))
        for a, s in zip(own, starts, strict=False)
    ]
    for key in range(2 * len(sizes)):  # some tie an element to itself
        count = rng.integers(1, 4)
        weights, jump = 10 ** rng.uniform(-1, 1, (2, count)), np.zeros((count, starts[-1]))
        for e, w, sign in zip(rng.integers(len(sizes), size=2), weights, (1, -1), strict=True):
            trace = rng.normal(size=(count, sizes[e]))
            jump[:, starts[e] : starts[e + 1]] += sign * trace
            rows[e].append(w[:, None] * trace)
            ties[e].append((key, torch.tensor(w)))
        dense.append(jump / np.hypot(*(1 / weights))[:, None])
    elements = [
        Element(torch.tensor(np.vstack(r)), t, 1e-14) for r, t in zip(rows, ties, strict=True)
    ]
    found = Factorisation(elements, lambda _: None).solve([*map(torch.tensor, loads)])
    matrix, load = np.vstack(dense), np.vstack(loads)
    expected = np.linalg.lstsq(matrix, np.pad(load, ((0, len(matrix) - len(load)), (0, 0))))[0]
    assert np.allclose(torch.cat(found), expected, atol=1e-10)


def modes_and_tensor(kind):
    rng = np.random.default_rng(1)
    d = 2 if kind == "powers" else 3
    root = rng.normal(size=(d, d))
    tensor = torch.tensor(root @ root.T + 0.3 * np.eye(d))
    if kind == "poles":
        return Poles(torch.tensor(rng.normal(size=(3, 3)) - 4), tensor.inverse()), tensor
    g = isotropic_axes(tensor[:2, :2].numpy()) @ np.eye(d)[:2]
    terms = [
        (0, *term, part)
        for term in [(0, 0, 1), (0.6, 0.2, 0), (2, 0, 1), (-2, 0, 0)]
        for part in (0, 1)
    ]
    arrays = (
        np.full((1, d), -0.1),
        np.array([[g.real, g.imag]]),
        tensor[None].numpy(),
        np.array(terms),
    )
    powers = Powers(*map(torch.tensor, arrays))
    return powers if d == 2 else Ridges(powers, tensor.new_tensor([[0, 0, 1.3]]), 4), tensor


@pytest.mark.parametrize("kind", ["powers", "ridges", "poles"])
def test_modes_carry_their_own_flux_and_derivatives(kind):
    modes, tensor = modes_and_tensor(kind)
    x = torch.tensor(np.random.default_rng(2).uniform(0.2, 1, (5, len(tensor))))
    jets = modes.jets(x, True)
    slopes = torch.autograd.functional.jacobian(lambda p: modes.jets(p, False)[:, 0].sum(0), x)
    assert torch.allclose(jets[:, 1:], slopes.permute(2, 3, 0, 1), atol=1e-10)
    assert torch.allclose(jets[:, 0, 1:], tensor @ jets[:, 1:, 0], atol=1e-10)
    if kind != "ridges":
        assert jets[:, 1:, 1:].diagonal(dim1=1, dim2=2).sum(-1).abs().max() < 1e-10


def wedges(angles, conductivities):
    pairs = zip(angles, angles[1:], conductivities, strict=False)
    return [Wedge(Sector(a, b, 0, None, None), k * np.eye(2)) for a, b, k in pairs]


@pytest.mark.parametrize("k", [4.0, 161.4476387975881, 1e8])
def test_exponents_match_closed_forms(k):
    chequers = exponents(wedges(np.arange(5) * np.pi / 2, [k, 1, k, 1]), None)
    assert chequers.real.min() == pytest.approx(4 / np.pi * np.arctan(k**-0.5), rel=1e-7)
    notch = wedges([0, 1, 1.5 * np.pi], [k, k])
    assert exponents(notch, (True, True)).real.min() == pytest.approx(2 / 3)
    assert exponents(notch, (True, False)).real.min() == pytest.approx(1 / 3)


def test_breaks_are_found_and_smooth_bends_are_not():
    found = breaks(lambda s: (np.sin(9 * s) + (s > 0.3141) + abs(s - 0.777))[:, None])
    assert sorted(found) == pytest.approx([0.3141, 0.777], abs=1e-10)
    assert breaks(lambda s: np.stack([np.tanh(300 * (s - 0.4)), np.sin(200 * s)], 1)) == []


def test_slabs_relax_as_the_exponential_does():
    slabs = Slabs(torch.tensor([0, *np.geomspace(1e-3, 1, 11)]), 12)
    rates = torch.tensor([0.5, 40 + 3j, 1e9], dtype=torch.complex128)
    goals = (rates * torch.ones(*slabs.nodes.shape, 1)).to(rates.dtype)
    a, slope = slabs.relax(rates, goals, torch.zeros_like(rates))
    decay = (-rates * slabs.nodes[..., None]).exp()
    assert torch.allclose(a[2:], (1 - decay)[2:], atol=1e-8)
    assert torch.allclose(slope[2:, :, :2], (rates * decay)[2:, :, :2], atol=1e-6)
