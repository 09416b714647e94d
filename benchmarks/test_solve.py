"""`ff.solve` on every reference problem, at its target."""

import cases
import pytest
from manufactured import check

import fosls_fast as ff


@pytest.mark.parametrize("name", cases.CASES)
def test_solve(benchmark, name):
    case = cases.CASES[name]()
    benchmark.group = f"solve: {name[0]}"
    solution = benchmark.pedantic(ff.solve, (case.problem, case.tol))
    check(case, solution)
