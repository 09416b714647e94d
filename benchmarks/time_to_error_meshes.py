"""The peers' meshes, and for each reference problem what an analyst would know of its mesh."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import skfem
import triangle

import fosls_fast as ff

MM = 1e-3
TENSOR_MESHES = {1: skfem.MeshLine1, 2: skfem.MeshQuad, 3: skfem.MeshHex}


class Setting(NamedTuple):
    """What the search chooses."""

    element: str  # Q4 on boxes, S2 for serendipity, P3 on simplices
    depth: int = 0  # the cells at a focus are the domain's size over 2 to this power
    grading: int = 0  # the higher, the more slowly they grow from there
    cells: int = 1  # across the domain, or as the plan has it
    steps: int = 1  # in time: Ritz vectors, samples of the data, or time steps
    solver: str = "lu"  # or "cg" and "amg" with the digits of the residual, "amg4"

    @property
    def growth(self):
        """Of the size of cells, with distance."""
        return 2 * 0.8**self.grading

    @property
    def layers(self):
        """The relative sizes of layers that shrink geometrically to a focus."""
        count = round(self.depth * np.log(2) / self.growth)
        return np.exp(-self.growth * np.arange(1, count + 1))


@dataclass
class Grid:
    mesh: skfem.Mesh
    mapping: skfem.Mapping | None = None
    axes: list | None = None  # the nodes along each axis, if it is a tensor mesh


def tensor(problem, plan, setting):
    """Boxes on the planes of the materials, graded geometrically towards the plan's foci."""
    lo, hi = problem.domain.bounds
    extent, axes = max(hi - lo), []
    for axis in range(problem.dimension):
        planes = np.r_[problem.layout.planes(axis), plan.planes(setting.cells)[axis]]
        planes = np.sort(planes[(planes >= lo[axis]) & (planes <= hi[axis])])
        planes = planes[np.r_[True, np.diff(planes) > 1e-13 * extent]]
        foci = planes[1:-1] if plan.foci == "planes" else plan.foci[axis] if plan.foci else []
        largest = extent / setting.cells if plan.divided else np.inf
        axes.append(_graded(planes, foci, extent / 2**setting.depth, largest, setting.growth))
    mesh = TENSOR_MESHES[problem.dimension].init_tensor(*axes)
    if len(problem.domain.tree) > 1 or isinstance(problem.domain, ff.Polygon):
        outside = problem.layout.label(mesh.p[:, mesh.t].mean(1).T) < 0
        mesh = mesh.remove_elements(np.flatnonzero(outside)) if outside.any() else mesh
    return Grid(mesh, axes=axes)


def _graded(planes, foci, smallest, largest, growth):
    """Nodes on the planes and between them, equally spaced in ∫ dx / size(x)."""
    if not len(foci) and largest == np.inf:
        return planes
    nodes, half = [planes[:1]], np.geomspace(1e-10, 0.5, 300)
    for a, b in itertools.pairwise(planes):
        x = a + (b - a) * np.r_[0, half, 1 - half[-2::-1], 1]
        distance = abs((x[1:] + x[:-1])[:, None] / 2 - foci).min(1, initial=np.inf)
        ranks = np.r_[0, np.cumsum(np.diff(x) / np.minimum(smallest + growth * distance, largest))]
        count = max(1, int(ranks[-1] + 0.7))
        nodes.append(np.r_[np.interp(np.linspace(0, ranks[-1], count + 1)[1:-1], ranks, x), b])
    return np.concatenate(nodes)


def rings(core, scales):
    """A square mesh about the origin, wrapped in copies of its outline at these scales."""
    edges = core.facets[:, core.boundary_facets()]  # each runs along +x or +y
    edges = edges[:, abs(core.p[:, edges].mean(1)).max(0) > 0.999 * core.p.max()]
    rim, count = np.unique(edges), core.nvertices
    points, cells, inner = [core.p], [core.t], edges
    for scale in scales:
        outer = count + np.searchsorted(rim, edges)
        points.append(scale * core.p[:, rim])
        cells.append(np.array([inner[0], inner[1], outer[1], outer[0]]))
        inner, count = outer, count + len(rim)
    return skfem.MeshQuad(np.hstack(points), np.hstack(cells))


def l_shape(problem, plan, setting):
    *scales, side = np.r_[1, setting.layers]
    core = skfem.MeshQuad.init_tensor(*[np.linspace(-side, side, 2 * setting.cells + 1)] * 2)
    core = core.remove_elements(core.elements_satisfying(lambda x: (x[0] > 0) & (x[1] < 0)))
    return Grid(rings(core, np.array(scales[::-1]) / side))


class Bent(skfem.MappingIsoparametric):
    """Bends a mesh's square rings: those of half-side s where `roundness(s)` = s to circles."""

    def __init__(self, mesh, roundness):
        super().__init__(mesh, mesh.elem(), mesh.bndelem)
        self.roundness = roundness

    def F(self, X, tind=None):
        x = super().F(X, tind) + 1e-100  # rays are undefined at the origin
        s = abs(x).max(0)
        return x + self.roundness(s) * (x / np.hypot(*x) - x / s)

    def _J(self, i, j, X, tind=None):
        step = 1e-6 * np.eye(2)[j].reshape(2, *[1] * (X.ndim - 1))
        return (self.F(X + step, tind)[i] - self.F(X - step, tind)[i]) / 2e-6


def _o_grid(cells, radius, outer, last):
    """An exact circle about the origin, and `outer` rings out to 1, where roundness is `last`."""
    core = skfem.MeshQuad.init_tensor(*[np.linspace(-radius / 2, radius / 2, cells + 1)] * 2)
    mesh = rings(core, np.r_[radius, outer] * 2 / radius)
    return Grid(
        mesh, Bent(mesh, lambda s: np.interp(s, [radius / 2, radius, 1], [0, radius, last]))
    )


def inclusion(problem, plan, setting):
    radius = problem.layout.spheres[0][1]
    return _o_grid(setting.cells, radius, np.geomspace(radius, 1, (setting.cells + 3) // 2)[1:], 0)


def disc(problem, plan, setting):
    return _o_grid(setting.cells, 0.7, np.r_[1 - 0.3 * setting.layers, 1], 1)


def triangles(problem, plan, setting):
    """Shewchuk's Triangle, graded from circles and from the foci, with quadratic edges on arcs."""
    (lo, hi), circles = problem.domain.bounds, problem.layout.spheres
    growth, around = setting.growth / 2, 4 * (setting.cells + 2)
    smallest = max(hi - lo) / 2**setting.depth
    seeds = [(c, r, 2 * np.pi * r / around) for c, r in circles]
    seeds += [(focus, 0, smallest) for focus in zip(*plan.foci or (), strict=True)]

    def size(x):
        sizes = [h + growth * abs(np.linalg.norm(x - c, axis=-1) - r) for c, r, h in seeds]
        return np.min([np.full(len(x), growth * max(hi - lo)), *sizes], 0)

    lines = np.array([line for line, *_ in problem.layout.outline() if len(line) == 2])
    if len(plan.planes(1)[0]):  # the edges of gridded data, which replace the outline
        nodes = np.stack(np.meshgrid(*plan.planes(1)[:2], indexing="ij"), -1)
        pairs = [np.stack([p[:-1], p[1:]], 2) for p in (nodes, nodes.swapaxes(0, 1))]
        lines = np.concatenate([pair.reshape(-1, 2, 2) for pair in pairs])
    lines = lines.reshape(-1, 2, 2)
    while (long := np.linalg.norm(lines[:, 1] - lines[:, 0], axis=1) > size(lines.mean(1))).any():
        (a, b), middle = lines[long].swapaxes(0, 1), lines[long].mean(1)
        lines = np.concatenate([lines[~long], np.stack([a, middle], 1), np.stack([middle, b], 1)])
    angles = 2 * np.pi / around * (np.arange(around)[:, None] + [0, 1])
    unit = np.stack([np.cos(angles), np.sin(angles)], -1)
    ends = np.concatenate([lines, *(c + r * unit for c, r in circles)]).reshape(-1, 2)
    keys = np.round(ends @ [1, 1j] / max(hi - lo), 12)
    _, first, index = np.unique(keys, return_index=True, return_inverse=True)
    holes = [c for c, _ in circles if problem.layout.label(c[None])[0] < 0]
    found = {"vertices": ends[first], "segments": index.reshape(-1, 2)}
    found = triangle.triangulate(found | ({"holes": holes} if holes else {}), "pYY")
    for _ in range(30):
        count, centres = len(found["vertices"]), found["vertices"][found["triangles"]].mean(1)
        found["triangle_max_area"] = size(centres)[:, None] ** 2 / 2
        found = triangle.triangulate(found, "rpqaYY")
        if len(found["vertices"]) == count:
            break
    mesh = skfem.MeshTri(found["vertices"].T.copy(), found["triangles"].T.copy())
    if not circles:
        return Grid(mesh)
    straight, mesh = mesh, skfem.MeshTri2.from_mesh(mesh)
    for c, r in circles:
        on = abs(np.linalg.norm(straight.p.T - c, axis=1) - r) < 1e-9 * r
        arcs = straight.nvertices + np.flatnonzero(on[straight.facets].all(0))
        rays = mesh.doflocs[:, arcs].T - c
        lengths = np.linalg.norm(rays, axis=1, keepdims=True)
        near = lengths > r * np.cos(1.5 * np.pi / around)  # a longer chord is no arc
        mesh.doflocs[:, arcs] = (c + rays * np.where(near, r / lengths.clip(r / 2), 1)).T
    return Grid(mesh)


@dataclass
class Plan:
    mesher: Callable = tensor
    foci: tuple | str = ()  # their coordinates by axis; "planes" for every plane inside the domain
    planes: Callable = lambda cells: ([], [], [])  # besides those of the materials, by axis
    divided: bool = True  # whether `cells` also bounds the size of every cell
    elements: str = ""  # those worth trying, if not the usual ones
    solvers: str = "lu"  # the search for a mesh uses the first
    reference: Setting | None = None  # of the solution that counts as exact, if none is known
    start: tuple = (3, 1, 1, 1)  # the depth, grading, cells and steps from which to search

    def grid(self, problem, setting):
        return self.mesher(problem, self, setting)


def _pixels(counts, ends):
    """`cells` cells for each of these counts."""
    return lambda cells: [
        np.linspace(0, end, cells * n + 1) for n, end in zip(counts, ends, strict=True)
    ]


def _image(d, coarsest, **rest):
    """The cells halve with each step of `cells`, so that they meet the pixels."""
    planes = _pixels([coarsest] * d, [1] * d)
    return Plan(planes=lambda cells: planes(2 ** (cells - 1)), divided=False, **rest)


AQUIFER = _pixels([60, 220], [365.76, 670.56])
PLANS = {
    "S8": Plan(solvers="cg lu amg"),
    "H4": Plan(foci=([1],)),
    "H5": Plan(foci=([0, 0.1],)),
    "H6": Plan(foci=([], [0]), divided=False, planes=lambda n: ([], np.linspace(0, 0.02, n + 1))),
    "H7": Plan(foci=([0, 1], [1])),
    "H8": Plan(divided=False, planes=lambda n: (np.linspace(0, 1, 5 * n + 1), [])),
    "R1": Plan(l_shape, ([0], [0])),
    "R2": Plan(foci=([0.6], [0])),
    "R3": Plan(triangles),
    "R4": Plan(inclusion),
    "R5": Plan(triangles),
    "R6": Plan(triangles),
    "R7": Plan(planes=lambda n: [[0.2, 0.3, 0.7, 0.8]] * 2, reference=Setting("Q4", cells=80)),
    "R8": Plan(foci="planes", reference=Setting("Q4", 14, 2, 10)),
    "P1": Plan(foci="planes", reference=Setting("Q6", 16, 2, 10)),
    "P2": Plan(
        foci=([0.05, 0.2], [-0.1, 0, 0.05, 0.2], [1, 1.15, 1.2]),
        solvers="amg lu",
        reference=Setting("Q5", 7, 2, 3),
    ),
    "P3": Plan(
        foci=([0.45, 0.55], [0, 0.2], [0.475, 0.525]),
        solvers="amg lu",
        reference=Setting("Q5", 8, 3, 3),
    ),
    "P4": Plan(foci="planes", reference=Setting("Q5", 13, 2, 10)),
    "P5": Plan(
        foci=([0.5 * MM], [0.5 * MM], [0]),
        planes=lambda n: ([0.5 * MM], [0.5 * MM], []),
        solvers="lu amg",
        reference=Setting("Q5", 8, 3, 4),
    ),
    "P6": Plan(
        foci=(MM * np.array([4, 6, 10, 12, 14, 20, 22, 28]), [10 * MM], [0, 5 * MM]),
        planes=lambda n: ([10 * MM], [10 * MM], []),
        solvers="lu amg",
        reference=Setting("Q5", 8, 3, 4),
    ),
    "P7": Plan(foci="planes", solvers="amg lu"),
    "P8": Plan(
        foci=([0, 0.5, 0.625, 0.75], [0.5, 0.625, 0.75]), reference=Setting("Q5", 12, 3, 10)
    ),
    "P9": Plan(planes=AQUIFER, divided=False, elements="Q2 Q1 Q3", reference=Setting("Q4")),
    "P9-wells": Plan(triangles, planes=AQUIFER, elements="P2 P3", reference=Setting("P4", 0, 4, 6)),
    "P10": _image(2, 64, elements="Q2 Q1 Q3", reference=Setting("Q4", cells=2)),
    "P10-512": _image(2, 128, elements="Q1", solvers="lu amg", reference=Setting("Q2", cells=3)),
    "P10-cube": _image(
        3, 32, elements="Q1", solvers="cg amg", reference=Setting("Q2", cells=2, solver="cg6")
    ),
    "P11": Plan(triangles, reference=Setting("P4", 0, 8, 12)),
    "P12": Plan(triangles, ([0], [0])),
    "T1": Plan(
        foci=([0, 0.01, 0.13, 0.33, 0.345],),
        reference=Setting("Q8", 10, 4, 10, 8760),
        start=(3, 1, 1, 8760),
    ),
    "T2": Plan(triangles, reference=Setting("P4", 0, 8, 12, steps=80), start=(0, 1, 1, 8)),
    "T3": Plan(
        foci=([], [0]),
        planes=lambda n: (MM * np.r_[5, np.linspace(8, 32, 4 * n + 1), 35], []),
        divided=False,
        elements="Q4 Q6 Q3",
        start=(4, 1, 3, 16),
    ),
    "T4": Plan(
        foci=([], [5], [6]),
        planes=lambda n: (np.linspace(2, 38, 8 * n + 1), [5], []),
        divided=False,
        start=(4, 1, 3, 16),
    ),
    "T5": Plan(foci=([0],), start=(14, 1, 1, 1)),
    "T6-disc": Plan(disc, ([1],), start=(3, 1, 1, 8)),
    "T6-cube": Plan(foci=([0, 1],) * 3, start=(4, 1, 1, 8)),
}


def plan_of(name):
    return PLANS.get(name) or PLANS.get(name.partition("-")[0]) or Plan()
