"""Each layer imports only from those below it, and importing the package changes nothing."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["_kernels", "_lsq", "_linalg", "_problems", "_physics", "_spaces", "_results", "_solver"]
LAYERS += ["_training", "_inverse", "_surrogate"]


def imports(path):
    """The full names that a file imports, in functions and for type checking too."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_every_module_is_in_a_layer():
    files = (ROOT / "fosls_fast").rglob("*.py")
    assert {path.relative_to(ROOT).parts[1] for path in files} == {"__init__.py", *LAYERS}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_go_downwards(layer):
    allowed = tuple(f"fosls_fast.{name}." for name in LAYERS[: LAYERS.index(layer) + 1])
    upward = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in (ROOT / "fosls_fast" / layer).rglob("*.py")
        for name in imports(path)
        if name.split(".")[0] == "fosls_fast" and not name.startswith(allowed)
    ]
    assert not upward


LEAN = """
import sys, warnings
import numpy, torch

def state():
    seeds = torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist()
    return seeds, torch.get_default_dtype(), torch.get_num_threads(), list(warnings.filters)

sys.modules.update(shapely=None, meshio=None, matplotlib=None)  # importing them now fails
before = state()
import fosls_fast as ff
assert state() == before

plate = ff.Diffusion(ff.Box([0, 0], [1, 1]), 1.0, 1.0, boundary=ff.Dirichlet(0))
rod = ff.Heat(ff.Interval(0, 1), 1.0, boundary=ff.Dirichlet(0), initial=1.0, duration=1.0)
for loss in ff.FoslsLoss(plate, 64), ff.EigenframeLoss(plate, 64), ff.HeatLoss(rod, 64):
    net = ff.MLP([loss.inputs, 8, loss.outputs])
    loss(net).backward()
    assert net[0].weight.grad.any()
"""


def test_import_has_no_side_effects_and_the_losses_need_no_shapely_meshio_or_matplotlib():
    ran = subprocess.run([sys.executable, "-c", LEAN], cwd=ROOT, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "", "")
