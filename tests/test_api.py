"""docs/api.md against the package."""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import pytest

import fosls_fast as ff

ROOT = Path(__file__).parents[1]
ROWS = re.findall(r"^\| `([\w.]+)(\(.*?\))?` \|", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
# Users never construct these, or pass them nothing.
NO_SIGNATURE = {"Fit", "History", "Sine", "Solution", "Surrogate"}


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in found if p.name != "self"]


def test_every_public_name_is_listed_once():
    assert sorted(name for name, _ in ROWS if "." not in name) == sorted(ff.__all__)
    assert {name for name in vars(ff) if not name.startswith("_")} == set(ff.__all__)


@pytest.mark.parametrize(("name", "signature"), ROWS, ids=[name for name, _ in ROWS])
def test_signatures_match(name, signature):
    actual = attrgetter(name)(ff)
    if signature:
        assert parameters(eval(f"lambda {signature[1:-1]}: None")) == parameters(actual)
    else:
        assert name in NO_SIGNATURE or not callable(actual)
