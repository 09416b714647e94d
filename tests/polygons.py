"""Seeded random polygons with holes, materials and mixed conditions, and scikit-fem's solution.

Everything lies on a jittered grid of triangles, so the mesh fits every edge with no mesher.
"""

import numpy as np
import shapely
import skfem
from skfem.helpers import dot, grad, mul

import fosls_fast as ff

N = 7


def random_part(seed):
    """The problem, and a function from a number of refinements to its finite-element solution."""
    rng = np.random.default_rng([11, seed])
    base = skfem.MeshTri.init_tensor(np.arange(N + 1.0), np.arange(N + 1.0))
    nodes = base.p + rng.uniform(-0.22, 0.22, base.p.shape)
    square = np.floor(base.p[:, base.t].mean(1)).astype(int).T

    def block(i, j, width, height):
        return ((square >= [i, j]) & (square < [i + width, j + height])).all(1)

    def polygon(triangles):
        """The outline of some triangles."""
        union = shapely.union_all([shapely.Polygon(base.p[:, t].T) for t in base.t.T[triangles]])
        ring = np.array(union.exterior.coords[:-1])
        index = [int(np.flatnonzero((point == base.p.T).all(1))[0]) for point in ring]
        return nodes[:, index].T

    notch = block(*rng.choice([0, N - 2], 2), 2, 2)
    hole = block(*rng.integers(3, 5, 2) - [0, 1], 1, rng.integers(1, 3)) & (rng.random() < 0.8)
    if shapely.Polygon(polygon(notch)).distance(shapely.Polygon(polygon(hole | ~hole.any()))) < 0.1:
        hole &= False
    patches = [block(*rng.integers(0, N - 2, 2), *rng.integers(2, 4, 2)) for _ in range(2)]
    outer = polygon(~notch)
    names = [f"side{k}" for k in np.arange(len(outer)) * 4 // len(outer)]
    domain = ff.Polygon(outer, sides=names)
    if hole.any():
        domain = domain - ff.Polygon(polygon(hole), name="hole")

    def tensor():
        root = rng.normal(size=(2, 2))
        shape = root @ root.T + 0.3 * np.eye(2) if rng.random() < 0.5 else np.eye(2)
        return 10 ** rng.uniform(-1.5, 1.5) * shape

    tensors, sources = [tensor() for _ in range(3)], rng.normal(size=3) * 0.1
    slope = rng.normal(size=2) / N
    boundary = {"side0": ff.Dirichlet(lambda p: np.sin(np.asarray(p) @ slope))}
    for side in domain.sides:
        choices = ff.Neumann(0.1 * rng.normal()), ff.Robin(10 ** rng.uniform(-1, 1), rng.normal())
        boundary.setdefault(side, (*choices, boundary["side0"])[rng.integers(3)])
    materials = [
        ff.Material(ff.Polygon(polygon(patch)), conductivity=k, source=f)
        for patch, k, f in zip(patches, tensors[1:], sources[1:], strict=True)
    ]
    problem = ff.Diffusion(domain, tensors[0], sources[0], boundary=boundary, materials=materials)
    mesh = skfem.MeshTri(nodes, base.t).remove_elements(np.flatnonzero(notch | hole))
    return problem, lambda *levels: finite_elements(problem, mesh.remove_unused_nodes(), *levels)


def finite_elements(problem, mesh, levels, uniform=2):
    """Cubic triangles on `mesh`, refined `levels` times at vertices, then `uniform` times.

    Returns quadrature points, weights and u there. Coefficients must be constant in each region.
    """
    corners = np.array([v.point for v in problem.layout.vertices]).T
    for _ in range(levels):
        near = np.abs(mesh.p[:, :, None] - corners[:, None]).max(0).min(1) < 1e-11
        mesh = mesh.refined(np.flatnonzero(near[mesh.t].any(0)))
    mesh = mesh.refined(uniform)
    basis = skfem.Basis(mesh, skfem.ElementTriP3())
    media = [problem.media[r] for r in problem.layout.region(mesh.p[:, mesh.t].mean(1).T)]
    k = np.array([np.asarray(m.conductivity) for m in media]).transpose(1, 2, 0)[..., None]
    f = np.array([m.source for m in media])[:, None]
    matrix = skfem.BilinearForm(lambda u, v, _: dot(mul(k, grad(u)), grad(v))).assemble(basis)
    load = skfem.LinearForm(lambda v, _: f * v).assemble(basis)
    walls, u, fixed = mesh.boundary_facets(), basis.zeros(), []
    sides, _ = problem.layout.locate_boundary(mesh.p[:, mesh.facets[:, walls]].mean(1).T)
    for i, side in enumerate(problem.domain.sides):
        condition, facets = problem.boundary[side], walls[sides == i]
        if isinstance(condition, ff.Dirichlet):
            fixed.append(dofs := basis.get_dofs(facets).all())
            u[dofs] = condition.g(basis.doflocs[:, dofs].T)
            continue
        rim = basis.boundary(facets)
        h = getattr(condition, "h", 0.0)
        matrix += h * skfem.BilinearForm(lambda u, v, _: u * v).assemble(rim)
        inflow = h * condition.ambient if h else condition.g
        load += inflow * skfem.LinearForm(lambda v, _: v).assemble(rim)
    u = skfem.solve(*skfem.condense(matrix, load, u, D=np.unique(np.concatenate(fixed))))
    points = np.asarray(basis.global_coordinates()).reshape(2, -1).T
    return points, basis.dx.ravel(), np.asarray(basis.interpolate(u)).ravel()


def distance(solution, reference):
    """The error of a solution against `finite_elements`, in the measure that tol means."""
    points, w, u = reference
    variance = w @ (u - w @ u / w.sum()) ** 2
    return float(np.sqrt(w @ (solution(points).numpy() - u) ** 2 / variance))
