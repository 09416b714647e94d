"""The reference problems by scikit-fem, from the same problem objects as `ff.solve` is given.

Meshes are graded towards singular points and fitted to inclusions. Transients are integrated
exactly in time, by the modes of the discrete operator, which is quickest at these sizes.
"""

import numpy as np
import scipy.linalg
import scipy.sparse.linalg
import scipy.spatial
import skfem
import torch

import fosls_fast as ff

TRIANGLES = {3: skfem.ElementTriP3, 4: skfem.ElementTriP4}
RADIUS = 0.4  # of R4's inclusion
SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 128)


def ladders(name):
    """Lists of settings (cell, order, n, grading), each of growing cost."""
    elements = [("Q", p) for p in (6, 8, 7, 5, 4, 9, 10, 12, 3)] + [("P", p) for p in (4, 3)]
    if name == "H1":
        elements = [("Q", p) for p in (3, 4, 6, 8, 12)]
    if name == "H7":
        elements = [("Q", 3), ("Q", 4), ("Q", 5), ("P", 3), ("P", 4)]
    gradings = (0.4, 0.25, 0.5) if name in ("R1", "R2", "H7") else (None,)
    finest = 1e-7 if name == "R1" else 4e-4  # scikit-fem cannot map smaller cells off the origin
    return [
        [(*element, n, g) for n in SIZES if g is None or g**n > finest]
        for element in elements
        for g in gradings
    ]


def solve(name, problem, cell, order, n, grading):
    """The solution as a function of points (and times)."""
    mesh = _mesh(name, n, grading)
    if cell == "P":
        mesh, element = mesh.to_meshtri(), TRIANGLES[order]()
    else:
        element = (skfem.ElementLinePp if problem.dimension == 1 else skfem.ElementQuadP)(order)
    basis = skfem.Basis(mesh, element, intorder=2 * order)
    x = np.asarray(basis.global_coordinates())
    tensor = _inclusion(problem, x) if problem.materials else conductivity(problem, x)
    matrix = _stiffness(tensor).assemble(basis)
    load = _load(at(problem.media[0].source, x), basis)
    u, fixed, held = basis.zeros(), np.empty(0, int), []
    for condition, facets in _walls(problem, mesh):
        if isinstance(condition, ff.Neumann) and condition.g == 0:
            continue
        wall = skfem.FacetBasis(mesh, element, facets=facets, intorder=2 * order)
        on = np.asarray(wall.global_coordinates())
        if isinstance(condition, ff.Robin):
            matrix += condition.h * _mass.assemble(wall)
            load += _load(condition.h * at(condition.ambient, on), wall)
        elif isinstance(condition, ff.Neumann):
            load += _load(at(condition.g, on), wall)
        else:
            fixed = np.union1d(fixed, basis.get_dofs(facets).all())
            held.append((at(condition.g, on), wall))
    if any(abs(g).max() > 1e-14 for g, _ in held):  # project the data onto the walls' functions
        gram = sum(_mass.assemble(wall) for _, wall in held)
        u[fixed] = _direct(gram[fixed][:, fixed], sum(_load(*pair) for pair in held)[fixed])
    inner, load, _, free = skfem.condense(matrix, load, x=u, D=fixed)
    if problem.duration is None:
        u[free] = _direct(inner, load)
        straighten = _straighten if problem.materials else np.asarray
        return lambda points: torch.from_numpy(_probes(basis, straighten(points.T)) @ u)
    mass = _mass.assemble(basis)
    rates, modes = scipy.linalg.eigh(inner.toarray(), mass[free][:, free].toarray())
    start = (_load(at(problem.initial, x), basis) - mass @ u)[free] @ modes
    final = load @ modes / np.maximum(rates, 1e-300)

    def evolved(points, t):
        probes = _probes(basis, points.T)
        amplitudes = final + (start - final) * np.exp(-rates * t[:, None])
        return torch.from_numpy(probes @ u + (probes[:, free] @ modes * amplitudes).sum(1))

    return evolved


def at(datum, x):
    """A datum at x [d, ...], with the components of a vector first."""
    if not callable(datum):
        return np.multiply.outer(np.asarray(datum, float), np.ones(x.shape[1:]))
    values = np.asarray(datum(torch.from_numpy(x.reshape(len(x), -1).T)))
    return values.T.reshape(*values.shape[1:], *x.shape[1:])


def conductivity(problem, x):
    """Λ at x [d, ...] as [d, d, ...]."""
    given, identity = problem.media[0].conductivity, at(np.eye(len(x)), x)
    if not isinstance(given, ff.FieldAligned):
        return given * identity
    b = at(given.direction, x)
    along = b[:, None] * b / np.maximum((b * b).sum(0), 1e-300)
    return given.perpendicular * identity + (given.parallel - given.perpendicular) * along


def _stiffness(tensor):
    if len(tensor) == 1:
        return skfem.BilinearForm(lambda u, v, _: tensor[0, 0] * u.grad[0] * v.grad[0])
    fluxes = {}  # the form is called for every pair of shape functions

    def form(u, v, _):
        if id(u) not in fluxes:
            fluxes[id(u)] = np.einsum("ij...,j...->i...", tensor, u.grad)
        return np.einsum("i...,i...", fluxes[id(u)], v.grad)

    return skfem.BilinearForm(form)


_mass = skfem.BilinearForm(lambda u, v, _: np.asarray(u) * np.asarray(v))


def _load(values, basis):
    if abs(values).max() < 1e-14:
        return basis.zeros()
    return skfem.LinearForm(lambda v, _: values * v).assemble(basis)


def _direct(matrix, load):
    options = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
    return scipy.sparse.linalg.splu(matrix.tocsc(), diag_pivot_thresh=0, **options).solve(load)


def _walls(problem, mesh):
    """Each condition with its facets."""
    facets, walls = mesh.boundary_facets(), {}
    middles = mesh.p[:, mesh.facets[:, facets]].mean(1)
    if not isinstance(problem.domain, ff.Box):
        return [(next(iter(problem.boundary.values())), facets)]
    for side, condition in problem.boundary.items():
        axis = "xy".index(side[0])
        own = facets[middles[axis] == problem.domain.bounds[side.endswith("max")][axis]]
        walls.setdefault(id(condition), (condition, []))[1].extend(own)
    return [(condition, np.array(own)) for condition, own in walls.values()]


def _mesh(name, n, grading):
    """n cells each way or, with a `grading`, n layers that each shrink by that ratio."""
    even = np.linspace(0, 1, n + 1)
    if name == "H1":
        return skfem.MeshLine(2 * even - 1)
    if name.startswith("R4"):
        core = skfem.MeshQuad.init_tensor(*[RADIUS * (even - 0.5)] * 2)
        return _rings(core, np.r_[1, np.geomspace(2, 2 / RADIUS, 1 + (n + 1) // 2)])
    if grading is None:
        return skfem.MeshQuad.init_tensor(even, even)
    layers = np.r_[0, grading ** np.arange(n, -1, -1)]
    if name == "R1":
        core = skfem.MeshQuad.init_tensor(*[layers[1] * np.r_[-1, 0, 1]] * 2)
        notch = core.elements_satisfying(lambda x: (x[0] > 0) & (x[1] < 0))
        return _rings(core.remove_elements(notch), layers[1:] / layers[1])
    if name == "R2":
        return skfem.MeshQuad.init_tensor(0.6 * (1 - layers), np.r_[0.6 * layers, 0.9, 1])
    return skfem.MeshQuad.init_tensor(np.r_[layers / 2, 1 - layers[:-1] / 2], 1 - layers)


def _rings(core, scales):
    """A square mesh about the origin, wrapped in copies of its outline at these scales."""
    edges = core.facets[:, core.boundary_facets()]  # each runs along +x or +y
    edges = edges[:, abs(core.p[:, edges].mean(1)).max(0) > 0.999 * core.p.max()]
    rim, count = np.unique(edges), core.nvertices
    points, cells, inner = [core.p], [core.t], edges
    for scale in scales[1:]:
        outer = count + np.searchsorted(rim, edges)
        points.append(scale * core.p[:, rim])
        cells.append(np.array([inner[0], inner[1], outer[1], outer[0]]))
        inner, count = outer, count + len(rim)
    return skfem.MeshQuad(np.hstack(points), np.hstack(cells))


def _radii(x):
    """Along the ray through each point, the distances of the mesh's rings and of their images."""
    stretch = np.hypot(*x) / abs(x).max(0)
    straight = np.multiply.outer([0, RADIUS / 2, RADIUS, 1], stretch)
    bent = straight.copy()
    bent[2] = RADIUS
    return straight, bent


def _move(x, old, new):
    r = np.hypot(*x)
    crossed = ((r - old[:-1]) / np.diff(old, axis=0)).clip(0, 1)
    return x / r * (crossed * np.diff(new, axis=0)).sum(0)


def _straighten(x):
    return _move(x, *_radii(x)[::-1])


def _inclusion(problem, x):
    """Λ pulled back through a map that bends a square of the mesh into the exact circle."""
    x = x + 1e-12  # rays are undefined at the origin
    steps = at(1e-6 * np.eye(2), x)
    columns = [_move(x + h, *_radii(x + h)) - _move(x - h, *_radii(x - h)) for h in steps]
    (a, c), (b, d) = np.array(columns) / 2e-6
    inside, outside = problem.materials[0].conductivity, problem.media[0].conductivity
    metric = np.array([[d * d + b * b, -c * d - a * b], [-c * d - a * b, c * c + a * a]])
    return np.where(abs(x).max(0) < RADIUS, inside, outside) * metric / (a * d - b * c)


def _probes(basis, x):
    """The matrix from a solution to its values at x [d, N]. Unlike `basis.probes`, it is quick."""
    mesh, (d, n) = basis.mesh, x.shape
    corners, centres = mesh.p[:, mesh.t], mesh.p[:, mesh.t].mean(1)
    tree, cells, todo, k = scipy.spatial.KDTree(centres.T), np.zeros(n, int), np.arange(n), 0
    while len(todo):
        k += 1
        cells[todo] = tree.query(x[:, todo].T, [k])[1][:, 0]
        v = corners[:, :, cells[todo]] - x[:, None, todo]
        w = np.roll(v, 1, 1)
        sides = v[0] * [[1], [-1]] if d == 1 else v[0] * w[1] - v[1] * w[0]
        todo = todo[(sides.min(0) < 0) & (sides.max(0) > 0)]
    slack = {"newton_tol": 1e-7} if isinstance(mesh, skfem.MeshQuad) else {}  # for tiny cells
    local = basis.mapping.invF(x[:, :, None], tind=cells, **slack)[..., 0]
    values = np.array([basis.elem.lbasis(local, i)[0] for i in range(basis.Nbfun)])
    where = np.tile(np.arange(n), basis.Nbfun), basis.element_dofs[:, cells].ravel()
    return scipy.sparse.csr_array((values.ravel(), where), shape=(n, basis.N))
