"""`ff.fuse` inside DeepXDE and PINA, each in a process of its own, as they change torch's state."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

START = """
import numpy as np, torch, fosls_fast as ff
from benchmarks import frameworks
wraps = lambda net: net, lambda net: ff.fuse(net, "fused")
"""
SCRIPTS = {
    "deepxde": """
for problem, optimizer in (frameworks.kovasznay, "adam"), (frameworks.burgers, "L-BFGS"):
    plain, fused = (frameworks.deepxde(problem, wrap, 3, optimizer)[0] for wrap in wraps)
    np.testing.assert_allclose(fused.train_state.loss_train, plain.train_state.loss_train, 1e-3)
x = np.random.rand(9, 2)
plain.restore(fused.save(r"{folder}/model"))
np.testing.assert_allclose(fused.predict(x), plain.predict(x), atol=1e-6)
residuals = [model.predict(x, operator=model.data.pde) for model in (plain, fused)]
np.testing.assert_allclose(*residuals, atol=1e-5)
""",
    "pina": "np.testing.assert_allclose(*[frameworks.pina(w, 5, 200)[0] for w in wraps], 1e-4)",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_training_is_unchanged(name, tmp_path):
    if not find_spec(name):
        pytest.skip(f"{name} is not installed")
    script, root = START + SCRIPTS[name].format(folder=tmp_path), Path(__file__).parents[2]
    ran = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
