"""Two gloo ranks on loopback give the result of one process."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fosls_fast as ff

SCRIPT = Path(__file__).with_name("ranks.py")


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(ff.__file__).parents[1]),
    }
    commands = [[sys.executable, SCRIPT, folder, str(rank)] for rank in range(2)]
    ranks = [
        subprocess.Popen(c, env=environment, stderr=subprocess.PIPE, text=True) for c in commands
    ]
    try:
        return folder, [rank.communicate(timeout=300)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("rank", [0, 1])
def test_ranks_match_one_process(outcome, rank):
    folder, errors = outcome
    assert (folder / f"{rank}.pt").exists(), errors[rank]
    alone = runpy.run_path(str(SCRIPT))
    expected = alone["run"](), alone["run"](), alone["jet_gradient"](alone["POINTS"])
    expected += (alone["curvature"](),)
    torch.testing.assert_close(torch.load(folder / f"{rank}.pt"), expected, rtol=1e-7, atol=1e-12)


def test_ranks_take_the_same_sketched_steps(outcome):
    first, second = (torch.load(outcome[0] / f"sketched{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first[0][-1] < 1e-6 * first[0][0]


def test_a_lost_rank_is_an_error(outcome):
    _, (survivor, _) = outcome
    assert "its partner is gone" in survivor and "Connection" in survivor
