"""`load`: what `save` wrote."""

from __future__ import annotations

from typing import Any

from .._results import files
from .._results.codec import Either
from .._results.solution import SOLUTION
from .._results.surrogate import SURROGATE

CONTENT = Either(SOLUTION, SURROGATE)


def load(path: files.PathLike) -> Any:
    """The solution or surrogate in a file that `save` wrote, in this release or an earlier one.

    The file holds no code, and the problem's functions are not needed.

    Raises:
        ValueError: if the file is cut short, damaged, of another kind or of a newer format.
    """
    return files.read(path, CONTENT)
