"""Which back end runs a call."""

import importlib
import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .cuda import Cards


def _load() -> tuple[Any, str | None]:
    """The extension, or why there is none."""
    try:
        return importlib.import_module("fosls_fast._native"), None
    except ModuleNotFoundError:
        note = Path(__file__).with_name("not_built.txt")
        cause = f"at installation {note.read_text()}" if note.exists() else "it was never built"
        return None, f"the extension is missing: {cause}; reinstall with a C++ compiler"
    except ImportError as error:
        return None, f"the extension failed to load: {error}"


native, _MISSING = _load()
INSTRUCTION_SETS: list[str] = [n for n in native.backends() if "cuda" not in n] if native else []
cards = Cards(native)
instruction_set = os.environ.get("FOSLS_FAST_ISA") or next(iter(INSTRUCTION_SETS), "")
_warned: set[str] = set()


def _obstacle(device: torch.device, dtype: torch.dtype, programs: bool = False) -> str | None:
    """Why the fused kernels cannot take tensors of this kind."""
    if _MISSING:
        return _MISSING
    if dtype not in (torch.float32, torch.float64):
        return f"they take float32 and float64, not {dtype}"
    if device.type == "cuda":
        return cards.obstacle(device, dtype, programs)
    if device.type != "cpu":
        return f"there are none for {device.type} devices"
    if instruction_set not in INSTRUCTION_SETS:
        return f"FOSLS_FAST_ISA is {instruction_set!r}, but this machine has {INSTRUCTION_SETS}"
    return None


def transform() -> str | None:
    """Which of torch's transforms is at work, and would be blind to the kernels."""
    if torch._C._are_functorch_transforms_active():
        return "torch.func transforms cannot see into them"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode AD cannot see into them"
    return None


def check_backend(backend: str) -> str:
    if backend not in ("auto", "fused", "reference"):
        raise ValueError(f"backend must be 'auto', 'fused' or 'reference'; got {backend!r}")
    return backend


def is_fused(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    obstacle: str | None = None,
    programs: bool = False,
) -> bool:
    """Whether a call takes the fused kernels. `obstacle` is the caller's own reason not to."""
    if check_backend(backend) == "reference":
        return False
    obstacle = transform() or obstacle or _obstacle(device, dtype, programs)
    if obstacle is None:
        return True
    message = f"the fused kernels cannot run: {obstacle}"
    if backend == "fused":
        raise RuntimeError(f"{message}. Pass backend='auto' to use the pure-PyTorch back end")
    # A warning would break a compiled graph.
    if not torch.compiler.is_compiling() and obstacle not in _warned:
        _warned.add(obstacle)
        warnings.warn(
            f"fosls_fast runs on its slower pure-PyTorch back end, as {message}", stacklevel=3
        )
    return False


def has_perceptrons(like: torch.Tensor) -> bool:
    """Whether the kernels for perceptrons run here. On a card, programs have another trial."""
    return not _obstacle(like.device, like.dtype)


_allocate_on_cpu = partial(torch.empty, dtype=torch.uint8, device=torch.device("cpu"))


def target(like: torch.Tensor, programs: bool = False) -> tuple[Any, ...]:
    """Where the extension is to run: see `Target` in csrc/bindings.cpp."""
    if like.is_cuda:
        return cards.target(like, programs)
    return instruction_set, _allocate_on_cpu, torch.get_num_threads(), 0, False


def backend_info() -> dict[str, Any]:
    """What is in use: the `backend` for CPU tensors, with the `reason` if it is not "fused"."""
    reason = _obstacle(torch.device("cpu"), torch.float32)
    return {
        "backend": "reference" if reason else "fused",
        "reason": reason,
        "instruction_set": None if reason else instruction_set,
        "instruction_sets": list(INSTRUCTION_SETS),
        "threads": torch.get_num_threads(),
        "cuda_built": cards.built,
        "cuda_variants": {str(key): refusal or "passed" for key, refusal in cards.verdicts.items()},
    }
