"""Solutions as VTK files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from .files import PathLike, as_path, replacing
from .sampling import Probes, Sampler

CELLS = ("line", "triangle", "tetra")
# ParaView cannot read the integer data that meshio writes in version 5.1 of the legacy format.
FORMATS = {".vtu": "vtu", ".vtk": "vtk42"}
RESOLUTIONS = (512, 128, 32)
FRAMES = 21  # of a time series, unless times are given


def write(
    sampler: Sampler, path: PathLike, times: Sequence[float] | None, resolution: Any, flux: bool
) -> None:
    """Write one .vtu or .vtk file, or a .pvd file and its frames."""
    import meshio

    path, d = as_path(path), sampler.layout.domain.dimension
    frames = _frames(sampler, path, times)
    series = path not in frames
    with replacing([*frames, path] if series else [path]) as drafts:
        mesh = sampler.mesh(resolution, RESOLUTIONS[d - 1], list(frames.values()))
        probes, in_space = Probes(sampler, mesh), ((0, 0), (0, 3 - d))
        points, cells = np.pad(mesh.points, in_space), {CELLS[d - 1]: mesh.cells.astype(np.int32)}
        regions = {"region": [mesh.regions.astype(np.int32)]}
        for draft, (frame, t) in zip(drafts, frames.items(), strict=False):
            values = probes.values([t])[0]
            data = {"u": values[:, 0], "flux": np.pad(values[:, 1:], in_space)}
            grid = meshio.Mesh(points, cells, data if flux else {"u": data["u"]}, regions)
            grid.write(draft, FORMATS[frame.suffix.lower()])
        if series:
            _collection(frames).write(drafts[-1], "utf-8", xml_declaration=True)


def _frames(
    sampler: Sampler, path: Path, times: Sequence[float] | None
) -> dict[Path, float | None]:
    """The files of values, each with its time."""
    suffix, end = path.suffix.lower(), sampler.duration
    if suffix in FORMATS:
        if times is not None and len(times) > 1:
            raise ValueError(
                f"t has {len(times)} times, but a {suffix} file holds one; for a time series "
                f"write {path.with_suffix('.pvd').name!r}"
            )
        return {path: end if times is None else times[0]}
    if suffix != ".pvd" or end is None:
        endings = ".vtu or .vtk" + (", as this is steady" if end is None else ", or .pvd")
        raise ValueError(f"path must end in {endings}; got {str(path)!r}")
    times = times or sampler.story(FRAMES)
    return {path.with_name(f"{path.stem}_{i:04}.vtu"): t for i, t in enumerate(sorted(set(times)))}


def _collection(frames: dict[Path, float | None]) -> ElementTree.ElementTree:
    root = ElementTree.Element("VTKFile", type="Collection", version="0.1")
    collection = ElementTree.SubElement(root, "Collection")
    for frame, t in frames.items():
        ElementTree.SubElement(collection, "DataSet", timestep=repr(t), part="0", file=frame.name)
    ElementTree.indent(root)
    return ElementTree.ElementTree(root)
