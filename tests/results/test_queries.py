"""The quick ways to answer a query give what the plain way does."""

import numpy as np
import pytest
import torch
from samples import SAMPLES, query, saved

import fosls_fast as ff
from fosls_fast._results.polynomials import Polynomials
from fosls_fast._results.solution import outflows


@pytest.mark.parametrize("name", SAMPLES)
def test_u_alone_is_the_first_of_the_fields(name):
    solution = saved(name)
    x, t = (None if part is None else torch.from_numpy(part) for part in query(solution))
    torch.testing.assert_close(solution(x, t), solution.field(x, t)[:, 0], rtol=1e-14, atol=0)


@pytest.mark.parametrize("name", ["inclusion", "cavity"])
def test_one_sides_outflow_is_its_part_of_the_heat_balance(name):
    solution = saved(name)
    each = {side: solution.outflow(side) for side in solution.layout.domain.sides}
    truth = outflows(solution.field, solution.layout, None)
    torch.testing.assert_close(each, truth, rtol=0, atol=1e-12)


@pytest.fixture(params=["rod", "network", "plate"])
def transient(request):
    if request.param != "plate":
        return saved(request.param)
    walls = {"xmax": ff.Robin(2, 0), "rest": ff.Neumann(0)}
    plate = ff.Heat(ff.Box([0, 0], [1, 1]), 1, boundary=walls, initial=1, duration=1)
    return ff.solve(plate, 1e-2)


def test_outflows_at_many_times_are_those_at_each(transient):
    """Early weights cancel, so the order of a sum moves the flux by 1e-8."""
    t = np.random.default_rng(0).random((200, 2)) ** 4
    together = transient.outflow("xmax", t)
    each = [transient.outflow("xmax", s) for s in t[:20, 0]]
    summed = outflows(transient.field, transient.layout, 0.5)["xmax"]
    slack = 0.1 if isinstance(transient.field, Polynomials) else 1e-7  # √tol: it has its own flux
    assert transient.outflow("xmax", 0.5).item() == pytest.approx(summed.item(), rel=slack)
    torch.testing.assert_close(together[:20, 0], torch.stack(each), rtol=1e-7, atol=0)
    torch.testing.assert_close(transient.outflow("xmax", t[0, 0]), each[0], rtol=1e-7, atol=0)
    assert together.shape == t.shape and transient.outflow("xmax", []).shape == (0,)


def test_a_row_of_times_is_not_paired_with_a_column_of_points():
    rod, s = saved("rod"), np.linspace(0, 1, 5)
    with pytest.raises(ValueError, match="each time in turn"):
        rod(s[:, None], s[None])
    with pytest.raises(ValueError, match="column_stack"):
        rod(*np.meshgrid(s, s))
    assert torch.equal(rod(s, s[:, None]), rod(s, s)) and rod(0.5, s[None]).shape == (5,)
