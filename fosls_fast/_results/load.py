"""`load`: what `save` wrote."""

from __future__ import annotations

from typing import Any

from .._problems.data import on_cpu
from . import files
from .codec import Either
from .solution import SOLUTION
from .surrogate import SURROGATE, SURROGATE_1

CONTENT = Either(SOLUTION, SURROGATE, SURROGATE_1)


@on_cpu()
def load(path: files.PathLike) -> Any:
    """The solution or surrogate in a file that `save` wrote, in this release or an earlier one.

    The file holds no code, and the problem's functions are not needed.

    Raises:
        ValueError: if the file is cut short, damaged, of another kind or of a newer format.
    """
    return files.read(path, CONTENT)
