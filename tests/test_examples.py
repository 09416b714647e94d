"""Runs every example, and the `python` blocks of the README and of each page of the manual.

A page's blocks run in order, as one script. A line `print(...)  # text` must print that text.
"""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch

import fosls_fast as ff

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOT_RUN = {"gpu.md": "needs a GPU", "format.md": "quotes the source"}

# For each example, patterns of the numbers that it prints, each with its true value and allowance.
# The values of the aquifer, the heat sink and the island are from refined scikit-fem solutions.
EXAMPLES = {
    "aquifer": {r"Seepage: (\S+)": (18.97, 0.03), r"weir: (\S+) m": (3.4934, 0.002)},
    "classic_heat": {r"series: (\S+)": (0, 2e-2), r"t = 1: (\S+)": (0.9984, 0.01)},
    "demo": {r"S2.*\n  error (\S+),": (0, 1e-10), r"H1.*\n  error (\S+),": (0, 1e-6)},
    "eigenframe_jump": {
        r"decaying ζ: error (\S+),": (0, 1e-3),
        r"materials: error (\S+),": (0, 1e-5),
    },
    "fit_quench": {r"k = (\S+)": (28, 0.5), r"h = (\S+)": (1500, 30)},
    "heat_sink": {r"reaches (\S+)": (75.932, 0.01), r"takes (\S+)": (600, 0.5)},
    "iso_10211": {r"Case 1.* by (\S+),": (0, 0.1), r"Case 4, highest.* by (\S+),": (0, 0.005)},
    "magnetic_island": {r"e\+02.* by (\S+)": (0.14371, 2e-4), r"e\+04.* by (\S+)": (5e-4, 2e-4)},
    "own_physics": {r"grid: (\S+)": (0, 2e-2)},
    "surrogate_inclusion": {r"gives (\S+)": (370, 0.02)},
}
SLOW = {"classic_heat", "surrogate_inclusion"}


def code(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example"])
    plt.switch_backend("agg")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    plt.close("all")


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.stem in SLOW))
        for path in sorted(ROOT.glob("examples/*.py"))
    ],
)
def test_example(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    printed = capsys.readouterr().out
    for pattern, (value, allowance) in EXAMPLES[path.stem].items():
        assert abs(float(re.search(pattern, printed)[1]) - value) <= allowance, printed
    pictures = list(Path("out").glob("*.png"))
    assert bool(pictures) == ("savefig" in path.read_text("utf-8"))
    assert all(plt.imread(picture).std() > 0.05 for picture in pictures)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if code(p) and p.name not in NOT_RUN], ids=lambda page: page.name
)
def test_page(page, capsys):
    names = {}
    exec(compile(code(page), page.name, "exec"), names)
    printed = capsys.readouterr().out.splitlines()
    claims = re.findall(r"^print\(.*\)  # (.*)", code(page), re.M)
    assert [claim for claim in claims if claim not in printed] == []
    for solution in names.values():
        if isinstance(solution, ff.Solution):
            assert solution.error_estimate < 1e-2
    for written in re.findall(r"\.(?:save|savefig|write)\(\"(.*?)\"", code(page)):
        assert Path(written).stat().st_size > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.S)
    links = re.findall(r"\]\((?!http)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
