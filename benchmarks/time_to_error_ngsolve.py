"""Steady problems on boxes by NGSolve: on Netgen's tetrahedra (P), or on tensor meshes (Q)."""

import ngsolve as ngs
import numpy as np
from netgen import meshing, occ

import fosls_fast as ff

ngs.SetNumThreads(1)
RADIUS = ngs.sqrt(ngs.x**2 + ngs.y**2 + ngs.z**2)


def _patch(side):
    return ngs.IfPos(side - ngs.x, ngs.IfPos(side - ngs.y, 1, 0), 0)


# NGSolve cannot call Python for data, so the problems' functions are written again as formulas.
FORMULAS = {
    "P5": {"g": 2e5 + 5e6 * _patch(0.5e-3)},
    "P6": {"g": 7.5e4 * _patch(10e-3)},
    "P7": {"g": RADIUS**0.5, "source": -0.75 / RADIUS**1.5},
}


def solve(name, problem, plan, setting):
    """The solution as a function of points."""
    mesh = (_tetrahedra if setting.element[0] == "P" else _hexahedra)(problem, plan, setting)

    def formula(owner, key):
        if isinstance(datum := getattr(owner, key), ff.Gridded):
            corners = map(tuple, problem.domain.bounds)
            return ngs.VoxelCoefficient(*corners, np.asarray(datum.values).T.copy(), linear=False)
        return FORMULAS[name][key] if callable(datum) else datum

    def by_material(key):
        return ngs.CF([formula(problem.media[int(m)], key) for m in mesh.GetMaterials()])

    held = {s: formula(c, "g") for s, c in problem.boundary.items() if isinstance(c, ff.Dirichlet)}
    space = ngs.H1(mesh, order=int(setting.element[1:]), dirichlet="|".join(held))
    (u, v), solution = space.TnT(), ngs.GridFunction(space)
    form, load = ngs.BilinearForm(space, symmetric=True, condense=True), ngs.LinearForm(space)
    form += by_material("conductivity") * ngs.grad(u) * ngs.grad(v) * ngs.dx
    if any(medium.source for medium in problem.media):
        load += by_material("source") * v * ngs.dx
    for side, condition in problem.boundary.items():
        if isinstance(condition, ff.Robin):
            form += condition.h * u * v * ngs.ds(side)
            load += condition.h * condition.ambient * v * ngs.ds(side)
        elif isinstance(condition, ff.Neumann) and condition.g:
            load += formula(condition, "g") * v * ngs.ds(side)
    if held:
        solution.Set(mesh.BoundaryCF(held), ngs.BND)
    matrix, free = form.Assemble().mat, space.FreeDofs(True)
    if setting.solver == "lu":
        inverse = matrix.Inverse(free, inverse="sparsecholesky")
    else:
        tol = 10.0 ** -int(setting.solver.removeprefix("cg"))
        inverse = ngs.solvers.CGSolver(matrix, matrix.CreateSmoother(free), tol=tol, maxiter=2000)
    right = load.Assemble().vec
    right.data += form.harmonic_extension_trans * right
    solution.vec.data += inverse * (right - matrix * solution.vec).Evaluate()
    solution.vec.data += form.harmonic_extension * solution.vec
    solution.vec.data += form.inner_solve * right
    return lambda points: solution(mesh(*points.T.copy()))[:, 0]


def _hexahedra(problem, plan, setting):
    boxes, mesh = plan.grid(problem, setting).mesh, meshing.Mesh(dim=3)
    mesh.AddPoints(boxes.p.T.copy())
    unit = boxes.p[:, boxes.t[:, 0]].mean(1) < boxes.p[:, boxes.t[:, 0]].T
    cells = boxes.t[np.argsort(unit @ [1, 2, 4])[[0, 1, 3, 2, 4, 5, 7, 6]]].T
    regions = problem.layout.label(boxes.p[:, boxes.t].mean(1).T)
    for region in np.unique(regions):
        mesh.AddElements(3, mesh.AddRegion(str(region), dim=3), cells[regions == region].copy())
    faces = boxes.facets[:, boxes.boundary_facets()]
    sides = problem.layout.locate_boundary(boxes.p[:, faces].mean(1).T)[0]
    for k, side in enumerate(problem.domain.sides):
        mesh.AddElements(2, mesh.AddRegion(side, dim=2), faces.T[sides == k].copy())
    return ngs.Mesh(mesh)


def _tetrahedra(problem, plan, setting):
    """From the boxes' geometry, with hp-refinement at the edges that lie in foci."""
    (lo, hi), layout = problem.domain.bounds, problem.layout
    extent, layers = max(hi - lo), max(setting.depth - 3, 0)

    def solid(tree, k=0):
        shape = occ.Box(tuple(tree[k].shape.lo / extent), tuple(tree[k].shape.hi / extent))
        for j, node in enumerate(tree):
            shape = shape - solid(tree, j) if node.parent == k else shape
        return shape

    rest, solids = solid(problem.domain.tree), []
    for k, material in reversed(list(enumerate(problem.materials, 1))):
        region = solid(material.region.tree)
        solids.append((rest * region).mat(str(k)))
        rest -= region
    solids.append(rest.mat("0"))
    if len(patch := np.divide(plan.planes(1)[0], extent)):
        solids.append(occ.WorkPlane().Rectangle(patch[0], patch[0]).Face())
    shape = occ.Glue(solids)
    foci = [layout.planes(a)[1:-1] for a in range(3)] if plan.foci == "planes" else plan.foci
    for edge in shape.edges if layers else ():
        ends = extent * np.array([tuple(edge.start), tuple(edge.end)]).T
        within = [
            (abs(e[:, None] - f) < 1e-9 * extent).all(0).any()
            for e, f in zip(ends, foci, strict=True)
        ]
        if sum(within) >= 2:
            edge.hpref = 1
            edge.vertices.hpref = 1
    mesh = occ.OCCGeometry(shape).GenerateMesh(
        maxh=1 / setting.cells, grading=min(setting.growth / 2, 1)
    )
    mesh.Scale(extent)  # Netgen needs sizes near 1
    mesh.SetGeometry(None)
    faces = mesh.Elements2D().NumPy()
    indices, first = np.unique(faces["index"], return_index=True)
    centres = mesh.Coordinates()[faces["nodes"][first, :3] - 1].mean(1)
    for index, side in zip(indices, layout.locate_boundary(centres)[0], strict=True):
        mesh.SetBCName(int(index) - 1, (*problem.domain.sides, "interface")[side])
    mesh = ngs.Mesh(mesh)
    if layers:
        mesh.Refine()  # else hp-refinement meets cells that it cannot split
        mesh.RefineHP(layers, 0.25)
    return mesh
