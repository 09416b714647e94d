"""The singular modes against their formulas, differentiated by autograd."""

import pytest
import torch

from fosls_fast._physics.singular import Poles, Powers


def draw(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.rand(*shape, dtype=torch.float64, generator=generator)


def powers():
    exponents = [(0, 2 / 3, 0, 0), (1, 2, 0, 1), (1, 0, 0, 1), (0, 0.4, 0.3, 0), (1, -3, 0, 0)]
    terms = [(*exponent, part) for exponent in exponents for part in (1, 0)][1:]
    tensors = draw(2, 2, 2) @ draw(2, 2, 2).mT
    modes = Powers(-draw(2, 2), draw(2, 2, 2), tensors, torch.tensor(terms, dtype=torch.float64))

    def u(x):
        z = torch.complex(*(modes.g * (x - modes.centres)[:, None]).sum(2).T)
        values = [z[v] ** complex(a, b) * (z[v].log() if n else 1) for v, a, b, n, _ in terms]
        return torch.stack([f.imag if t[4] else f.real for f, t in zip(values, terms, strict=True)])

    return modes, u, tensors[[term[0] for term in terms]]


def poles():
    tensor = torch.eye(3) + draw(3, 3) @ draw(3, 3).T
    modes = Poles(-1 - draw(5, 3), tensor.inverse())

    def u(x):
        y = x - modes.centres
        return (y @ modes.resistivity * y).sum(1) ** -0.5

    return modes, u, tensor.expand(5, 3, 3)


@pytest.mark.parametrize("make", [powers, poles])
@pytest.mark.parametrize("derivatives", [False, True])
def test_jets_and_their_combinations_follow_the_formula(make, derivatives):
    modes, u, tensors = make()

    def outputs(x):
        flux = tensors @ torch.func.jacrev(u)(x)[..., None]
        return torch.cat([u(x)[None], flux[..., 0].T])

    def jet(x):
        return torch.cat([outputs(x)[None], torch.func.jacrev(outputs)(x).movedim(2, 0)])

    x, amplitudes = draw(4, tensors.shape[1]), draw(len(modes), 2)
    expected = torch.stack([jet(point) for point in x])[:, : None if derivatives else 1]
    close = {"rtol": 1e-11, "atol": 1e-11}
    torch.testing.assert_close(modes.jets(x, derivatives), expected, **close)
    combined = modes.combine(x, amplitudes, derivatives)
    torch.testing.assert_close(combined, expected @ amplitudes, **close)
