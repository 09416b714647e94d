"""Files that are cut, foreign, newer or inconsistent get a ValueError that names them."""

import copy
import json
import struct

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from samples import SAMPLES, SAVED, query, saved

import fosls_fast as ff
from fosls_fast._results import files
from fosls_fast._results.version1.fields import Mosaic, Patchwork

WHOLE = SAVED / "v1-inclusion.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "suspect.bin"


def refused(path, reason=""):
    with pytest.raises(ValueError, match=f"suspect.bin.*{reason}"):
        ff.load(path)


@pytest.mark.parametrize("length", [0, 5, 8, 100, 2000, -1])
def test_a_cut_file(path, length):
    path.write_bytes(WHOLE.read_bytes()[:length])
    refused(path, "cut short")


def test_a_flipped_bit(path):
    data = bytearray(WHOLE.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    refused(path, "checksum")


def test_foreign_files(path):
    torch.save({"weight": torch.zeros(3)}, path)
    refused(path, "no saved solution")
    save_file({"weight": np.zeros(3)}, path)
    refused(path, "did not save it")
    save_file({"weight": np.zeros(3)}, path, {"format": "fosls_fast", "version": "1"})
    refused(path, "tensors")


def test_a_newer_file(path):
    save_file(load_file(WHOLE), path, {"format": "fosls_fast", "version": str(files.VERSION + 1)})
    refused(path, "upgrade")


def test_headers_that_claim_more_than_there_is(path):
    path.write_bytes(struct.pack("<Q", 2**60) + b"{}")
    refused(path)
    header = json.dumps({"reals": {"dtype": "F64", "shape": [2**40], "data_offsets": [0, 2**43]}})
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode())
    refused(path)


def test_an_index_nested_without_end(path):
    tensors = load_file(WHOLE) | {"index": np.frombuffer(b"[" * 10**6, np.uint8)}
    metadata = {"format": "fosls_fast", "version": "1", "crc32": files._checksum(tensors)}
    save_file(tensors, path, metadata)
    refused(path, "damaged")


def _forked(**changes):
    """The inclusion's two patches on each half of the plate, with some arrays changed."""
    solution = saved("inclusion")
    old, (lo, hi) = solution.field.mosaic, solution.layout.domain.bounds
    first = [old.regions.tolist().index(region) for region in (0, 1)] * 2
    arrays = {
        "axes": [0, -1, -1],
        "cuts": [0.0, 0.0, 0.0],
        "children": [1, 0, 0],
        "leaves": [1, 1, 2, 2],
        "regions": [0, 1, 0, 1],
        "boxes": [[lo, [0, 1]]] * 2 + [[[0, -1], hi]] * 2,
    } | changes
    patches = tuple(old.patches[i] for i in first)
    mosaic = Mosaic(old.layout, *map(np.array, arrays.values()), patches)
    field = Patchwork(mosaic, tuple(solution.field.weights[i] for i in first), 0.0)
    return ff.Solution(field, old.layout, None, solution.accuracy)


@pytest.mark.parametrize(
    "changes, reason",
    [
        ({"children": [0, 0, 0]}, "no tree"),
        ({"axes": [0, 0, -1], "children": [1, 1, 0]}, "no tree"),
        ({"children": [2**62, 0, 0]}, "no tree"),
        ({"axes": [2, -1, -1]}, "no axis"),
        ({"cuts": [np.nan, 0, 0]}, "not finite"),
        ({"cuts": [7, 0, 0]}, "misses its box"),
        ({"cuts": [0.5, 0, 0]}, "not in its leaf"),
        ({"leaves": [0, 1, 2, 2]}, "no leaf"),
        ({"regions": [0, 1, 0, 7]}, "no region"),
        ({"regions": [0, 0, 0, 1]}, "islands"),
    ],
)
def test_a_broken_tree(path, changes, reason, monkeypatch):
    _forked().save(path)
    broken = _forked(**changes)
    with monkeypatch.context() as patch:
        patch.setattr(files, "read", lambda *_: None)  # or `save` would refuse it
        broken.save(path)
    refused(path, reason)


def _places(node):
    """Every container in some JSON with each of its keys, though only the start of a long list."""
    for key in list(node) if isinstance(node, dict) else range(min(len(node), 2)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", SAMPLES)
def test_any_value_in_the_index_is_refused_or_harmless(path, name):
    index, pools = files.unpack(SAVED / f"v1-{name}.safetensors")
    (x, t), rng = query(saved(name), 8), np.random.default_rng(0)
    values = [None, -1, 0, 3, 10**9, 10**400, 0.5, "nan", "tanh", True, [], [10**6] * 2, {}]
    outcomes = set()
    for node, key in _places(index):
        original = node[key]
        for choice in rng.choice(len(values), 3, replace=False):
            node[key] = copy.deepcopy(values[choice])
            path.write_bytes(files.pack(index, pools))
            try:
                solution = ff.load(path)
            except ValueError as error:
                assert "suspect.bin" in str(error)
                outcomes.add("refused")
            else:
                times = None if t is None else torch.from_numpy(t)
                assert solution.field(torch.from_numpy(x), times).shape == (8, 1 + x.shape[1])
                outcomes.add("harmless")
        node[key] = original
    assert outcomes == {"refused", "harmless"}


def test_a_huge_order_in_time(path):
    index, pools = files.unpack(SAVED / "v1-rod.safetensors")
    index["content"]["field"]["windows"][0]["slabs"]["order"] = 10**5
    path.write_bytes(files.pack(index, pools))
    refused(path, "order: cannot be 100000")


@pytest.mark.parametrize("name, kind, d", [("inclusion", "Disk", 2), ("cavity", "Ball", 3)])
def test_shapes_that_all_cross_each_other(path, name, kind, d):
    index, pools = files.unpack(SAVED / f"v1-{name}.safetensors")
    centres = (np.random.default_rng(0).random((2000, d)) / 2).tolist()
    holes = [{"kind": kind, "center": c, "radius": 0.3, "parent": 0} for c in centres]
    index["layout"]["domain"]["shapes"] += holes
    path.write_bytes(files.pack(index, pools))
    refused(path, "cross each other")
