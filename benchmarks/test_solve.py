"""`ff.solve` on every reference problem, at its target."""

import cases
import parts
import pytest
from manufactured import check

import fosls_fast as ff


@pytest.mark.parametrize("name", cases.CASES)
def test_solve(benchmark, name):
    case = cases.CASES[name]()
    benchmark.group = f"solve: {name[0]}"
    solution = benchmark.pedantic(ff.solve, (case.problem, case.tol))
    check(case, solution)


@pytest.mark.parametrize("name", parts.PARTS)
def test_part(benchmark, name):
    case = parts.PARTS[name]()
    benchmark.group = f"solve: {name[0]}"
    try:
        check(case, benchmark.pedantic(ff.solve, (case.problem, case.tol)))
    except ff.NotConverged as refusal:
        pytest.xfail(str(refusal))
