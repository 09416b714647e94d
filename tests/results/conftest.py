import sys
from pathlib import Path

import matplotlib
import pytest

sys.path.insert(0, str(Path(__file__).parent))  # for `samples`
matplotlib.use("agg")


@pytest.fixture
def ax():
    """Axes that pyplot knows nothing of. Whatever is put on them must also draw."""
    from matplotlib.figure import Figure

    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()
