"""The container of a saved solution, and writing files so that a failure loses nothing."""

from __future__ import annotations

import contextlib
import json
import os
import reprlib
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .codec import POOLS, Kind, Reader, Unsaveable, Writer, require

FORMAT, VERSION = "fosls_fast", 2
TENSORS = {"index": "U8", "reals": "F64", "integers": "I64"}
MAX_INDEX = 1 << 26  # bytes of JSON
PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """A file's name as users give it."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, got {reprlib.repr(path)}")
    name = os.path.expanduser(path)
    if not os.path.basename(name):  # Path would drop the slash, and make "out/" a file
        raise ValueError(f"path {name!r} names a folder; give a file's name")
    return Path(name)


@contextlib.contextmanager
def replacing(paths: list[Path]) -> Iterator[list[Path]]:
    """Drafts to write, which replace `paths` in order once all are complete."""
    for path in filter(Path.exists, paths):
        _require_file(path, "rb+")  # a rename would replace even a write-protected file
    targets = [path.resolve() for path in paths]  # write through a link, as open() does
    with contextlib.ExitStack() as stack:
        folders = {}
        for parent in {target.parent for target in targets}:
            if not parent.is_dir():
                raise FileNotFoundError(f"the folder {str(parent)!r} does not exist; create it")
            try:
                folder = tempfile.TemporaryDirectory(None, ".", parent)
            except OSError as error:  # name the user's folder, not the hidden one
                raise OSError(error.errno, error.strerror, str(parent)) from None
            folders[parent] = stack.enter_context(folder)
        drafts = [Path(folders[target.parent], target.name) for target in targets]
        yield drafts
        for draft, target in zip(drafts, targets, strict=True):
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
        for draft, target in zip(drafts, targets, strict=True):
            draft.replace(target)


def write(path: PathLike, kind: Kind, value: Any) -> None:
    """Save a value, which must hold a layout."""
    with replacing([as_path(path)]) as (draft,):
        writer = Writer()
        try:
            content = kind.write(value, writer)
        except Unsaveable as error:
            raise ValueError(
                f"this cannot be saved, because it calls your own function ({error}), and a file "
                "holds no code. Save the network with torch.save(net.state_dict(), path), and "
                "later rebuild the loss and call loss.solution(net)"
            ) from None
        pools = {pool: np.concatenate(arrays) for pool, arrays in writer.arrays.items()}
        draft.write_bytes(pack({"layout": writer.layout, "content": content}, pools))
        try:
            read(draft, kind)
        except ValueError as error:  # past a limit of the format: say so now, not at loading
            raise ValueError(f"this cannot be saved: {error.__cause__ or error}") from error


def read(path: PathLike, kind: Kind) -> Any:
    """The value in a file, checked throughout."""
    index, pools = unpack(path := as_path(path))
    with _blaming(path):
        reader = Reader(pools, index["layout"])
        value = kind.read(index["content"], reader, {})
        require(not any(map(len, reader.left.values())), "it holds numbers that no record uses")
    return value


def pack(index: Any, pools: dict[str, np.ndarray]) -> bytes:
    """The bytes of a file."""
    from safetensors.numpy import save

    text = json.dumps(index, separators=(",", ":"), allow_nan=False).encode()
    tensors = {"index": np.frombuffer(text, np.uint8), **pools}
    return save(tensors, {"format": FORMAT, "version": str(VERSION), "crc32": _checksum(tensors)})


def unpack(path: Path) -> tuple[Any, dict[str, np.ndarray]]:
    """The index and the flat arrays of a file. safetensors holds its header to its length."""
    from safetensors import SafetensorError, safe_open

    name = repr(str(path))
    _require_file(path, "rb")  # safetensors calls any file that it cannot open missing
    try:
        opened = safe_open(path, "numpy")
    except SafetensorError as error:
        raise ValueError(f"{name} is cut short, or is no saved solution: {error}") from None
    with opened as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise ValueError(f"{name} is a safetensors file, but fosls_fast did not save it")
        if (version := metadata.get("version")) not in [str(v + 1) for v in range(VERSION)]:
            raise ValueError(
                f"{name} has format version {reprlib.repr(version)}, and this release reads "
                f"versions up to {VERSION}; upgrade fosls_fast to read a newer file"
            )
        with _blaming(path):
            require(set(file.keys()) == set(TENSORS), f"its tensors are not {list(TENSORS)}")
            for key, dtype in TENSORS.items():
                part = file.get_slice(key)
                require(part.get_dtype() == dtype, f"its {key} must be {dtype}")
                require(len(part.get_shape()) == 1, f"its {key} must be flat")
            tensors = {key: file.get_tensor(key) for key in TENSORS}
            require(metadata.get("crc32") == _checksum(tensors), "its checksum is wrong")
            require(len(tensors["index"]) <= MAX_INDEX, f"its index is over {MAX_INDEX} bytes")
            return json.loads(tensors["index"].tobytes()), {pool: tensors[pool] for pool in POOLS}


def _require_file(path: Path, mode: str) -> None:
    """Refuse all but a regular file that opens in this mode."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError(f"path {str(path)!r} is a folder or a device; give a file's name")
    path.open(mode).close()


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Whatever goes wrong with a file's content is the file's fault."""
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, ValueError) else repr(error)
        raise ValueError(f"{str(path)!r} is damaged: {reason:.400}") from error


def _checksum(tensors: dict[str, np.ndarray]) -> str:
    total = 0
    for key in TENSORS:
        total = zlib.crc32(tensors[key].data, total)
    return f"{total:08x}"
