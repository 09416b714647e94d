"""The reference problems by scikit-fem, from the same problem objects as `ff.solve` is given."""

import functools

import numpy as np
import pyamg
import scipy.sparse.linalg
import scipy.spatial
import skfem
import time_to_error_steps as steps
import torch
from manufactured import earliest, remembered
from scipy.constants import Stefan_Boltzmann
from skfem.helpers import dot, mul

import fosls_fast as ff


def element_of(name, dimension):
    family, order = name[0], int(name[1:])
    if family == "P":
        return getattr(skfem, f"ElementTriP{order}")()
    if order > 2:
        return {1: skfem.ElementLinePp, 2: skfem.ElementQuadP}[dimension](order)
    cell = {1: "LineP", 2: "Quad", 3: "Hex"}[dimension]
    return getattr(skfem, f"Element{cell}{name.removeprefix('Q')}")()


def solve(problem, plan, setting):
    """The solution as a function of points (and times)."""
    grid, order = plan.grid(problem, setting), int(setting.element[1:])
    mapping = grid.mapping or grid.mesh.mapping()
    if isinstance(mapping, skfem.MappingIsoparametric):  # its own 1e-12 is too fine for thin cells
        mapping.invF = functools.partial(mapping.invF, newton_tol=1e-6)
    # Each basis needs an element of its own, since one of high order keeps its last values.
    element = functools.partial(element_of, setting.element, problem.dimension)
    basis = skfem.Basis(grid.mesh, element(), mapping, intorder=2 * order)
    x = np.asarray(basis.global_coordinates())
    regions = problem.layout.label(x.mean(2).T) if problem.materials else np.zeros(x.shape[1], int)

    def by_material(key, evaluate=at):
        return _piecewise([getattr(medium, key) for medium in problem.media], regions, x, evaluate)

    matrix = _stiffness(by_material("conductivity", conductivity)).assemble(basis)
    sources = [medium.source for medium in problem.media]
    loads = [(basis, sources[0] if len(set(sources)) == 1 else by_material("source"), 1)]
    held, radiating, fixed = [], [], np.empty(0, int)
    for condition, facets in _walls(problem, grid.mesh):
        if isinstance(condition, ff.Dirichlet):
            fixed = np.union1d(fixed, basis.get_dofs(facets).all())
        if getattr(condition, "g", None) == 0 and not (
            held and isinstance(condition, ff.Dirichlet)
        ):
            continue
        wall = skfem.FacetBasis(grid.mesh, element(), mapping, 2 * order, facets=facets)
        if isinstance(condition, ff.Robin):
            matrix += _mass(condition.h, wall)
            loads.append((wall, condition.ambient, condition.h))
        elif isinstance(condition, ff.Radiation):
            radiating.append((wall, condition))
        else:
            (held if isinstance(condition, ff.Dirichlet) else loads).append((wall, condition.g, 1))
    load, free = _integrals(loads, basis), np.setdiff1d(np.arange(basis.N), fixed)
    hold = _projection(held, fixed, basis)
    if problem.duration is None:
        floating = {type(condition) for condition in problem.boundary.values()} == {ff.Neumann}
        u = _steady(matrix, load()[:, 0], hold()[:, 0], free[floating:], radiating, setting.solver)
        if floating:
            u -= _one(basis) * (basis.interpolate(u) * basis.dx).sum() / basis.dx.sum()
        return lambda points: probes(grid, basis, points.T) @ u
    capacity = by_material("capacity")
    content = _integrals([(basis, capacity * at(problem.initial, x), 1)], basis)()[:, 0]
    mass = _mass(capacity, basis)
    system = steps.System(matrix, mass, free, load, hold, content, problem.duration)
    if not any(callable(datum) for _, datum, _ in loads + held):
        evolved = steps.ritz(system, setting.steps, earliest(problem))
    elif problem.dimension == 1:
        evolved = steps.modal(system, setting.steps)
    else:
        evolved = steps.radau(system, setting.steps, problem.initial * _one(basis))
    rows = remembered(functools.partial(probes, grid, basis))
    return lambda points, t: evolved(rows(points.T), t)


def at(datum, x, *t):
    """A datum at x [d, ...] and t [...], with the components of a vector first."""
    if not callable(datum):
        return np.multiply.outer(np.asarray(datum, float), np.ones(x.shape[1:]))
    arguments = x.reshape(len(x), -1).T, *(s.ravel() for s in t)
    values = np.asarray(datum(*map(torch.tensor, arguments)))
    return values.T.reshape(*(n for n in values.shape[1:] if n > 1), *x.shape[1:])


def conductivity(given, x):
    """Λ at x [d, ...] as [d, d, ...], or as [...] if it is a scalar."""
    if not isinstance(given, ff.FieldAligned):
        return at(given, x)
    b = at(given.direction, x)
    along = b[:, None] * b / np.maximum((b * b).sum(0), 1e-300)
    across = given.perpendicular * at(np.eye(len(x)), x)
    return across + (given.parallel - given.perpendicular) * along


def _piecewise(data, regions, x, evaluate):
    values = evaluate(data[0], x)
    for region in np.unique(regions[regions > 0]):
        values[..., regions == region, :] = evaluate(data[region], x[:, regions == region])
    return values


def _stiffness(tensor):
    fluxes = {}  # the form is called for every pair of shape functions

    def form(u, v, _):
        if id(u) not in fluxes:
            fluxes.clear()
            fluxes[id(u)] = tensor * u.grad if tensor.ndim == 2 else mul(tensor, u.grad)
        return dot(fluxes[id(u)], v.grad)

    return skfem.BilinearForm(form)


def _mass(weight, basis):
    form = skfem.BilinearForm(lambda u, v, _: weight * np.asarray(u) * np.asarray(v))
    return form.assemble(basis)


def _integrals(terms, basis):
    """From times [T], or none, to Σ ∫ factor · datum · v over the terms (basis, datum, factor)."""
    constant, varying = np.zeros((basis.N, 1)), []
    for part, datum, factor in terms:
        if callable(datum) or np.any(datum):
            # Weights as a matrix, so that each time costs one product and no assembly.
            weights = factor * part.dx * np.array([v for (v,) in part.basis])
            places = part.element_dofs[..., None], np.arange(part.dx.size).reshape(part.dx.shape)
            places = tuple(np.broadcast_to(p, weights.shape).ravel() for p in places)
            matrix = scipy.sparse.coo_array((weights.ravel(), places), (basis.N, part.dx.size))
            if callable(datum):
                x = np.asarray(part.global_coordinates())
                varying.append((matrix.tocsr(), datum, x.reshape(len(x), -1, 1)))
            else:
                constant[:, 0] += matrix @ np.broadcast_to(datum, part.dx.shape).ravel()

    def integrals(*t):
        total = np.repeat(constant, len(t[0]) if t else 1, 1)
        for matrix, datum, x in varying:
            x = np.repeat(x, total.shape[1], 2)
            total += matrix @ at(datum, x, *(np.broadcast_to(s, x.shape[1:]) for s in t))
        return total

    return integrals


def _projection(held, fixed, basis):
    """From times, or none, to the Dirichlet data projected onto the walls' functions."""
    integrals = _integrals(held, basis)
    if not held:
        return integrals
    solve = steps.factored(sum(_mass(1, wall) for wall, _, _ in held)[fixed][:, fixed])

    def projected(*t):
        u = np.zeros_like(loads := integrals(*t))
        u[fixed] = solve(loads[fixed])
        return u

    return projected


def _one(basis):
    """The unknowns of u = 1. In hierarchical elements only those of the vertices are not 0."""
    u = np.full(basis.N, float(not isinstance(basis.elem, skfem.ElementLinePp)))
    u[basis.nodal_dofs] = 1
    return u


def _steady(matrix, load, u, free, radiating, solver):
    """Newton's method on radiating walls; one step if there are none."""
    for _ in range(50):
        jacobian, residual = matrix, load - matrix @ u
        for wall, condition in radiating:
            surface, factor = (
                np.asarray(wall.interpolate(u)),
                condition.emissivity * Stefan_Boltzmann,
            )
            jacobian = jacobian + _mass(4 * factor * surface**3, wall)
            residual += _integrals([(wall, condition.ambient**4 - surface**4, factor)], wall)()[
                :, 0
            ]
        change = _linear(jacobian[free][:, free], residual[free], solver)
        u[free] += change
        if not radiating or abs(change).max() < 1e-7 * abs(u).max():
            return u
    raise ArithmeticError("Newton's method did not converge")


def _linear(matrix, load, solver):
    if solver == "lu":
        return steps.factored(matrix)(load) if len(load) else load
    if solver.startswith("amg"):
        preconditioner = pyamg.smoothed_aggregation_solver(matrix).aspreconditioner()
    else:
        preconditioner = scipy.sparse.diags_array(1 / matrix.diagonal())
    rtol = 10.0 ** -int(solver.lstrip("acgm"))
    return scipy.sparse.linalg.cg(matrix, load, rtol=rtol, maxiter=2000, M=preconditioner)[0]


def _walls(problem, mesh):
    """Each condition with its facets. Zero data come last: alone, they need no projection."""
    facets, conditions = mesh.boundary_facets(), list(problem.boundary.values())
    if len({id(condition) for condition in conditions}) == 1:
        return [(conditions[0], facets)]
    curved = isinstance(mesh, skfem.MeshTri2)
    middles = (
        mesh.p[:, mesh.nvertices + facets] if curved else mesh.p[:, mesh.facets[:, facets]].mean(1)
    )
    owners = np.array([id(c) for c in conditions])[problem.layout.locate_boundary(middles.T)[0]]
    distinct = sorted({id(c): c for c in conditions}.values(), key=lambda c: vars(c).get("g") == 0)
    return [(condition, facets[owners == id(condition)]) for condition in distinct]


def probes(grid, basis, x):
    """The matrix from a solution to its values at x [d, N]. Unlike `basis.probes`, it is quick."""
    mesh, mapping, (d, n) = grid.mesh, basis.mapping, x.shape
    middle = mesh.refdom.p.mean(1, keepdims=True)

    def ranks(x):
        """On a tensor mesh, in units of cells: where the nearest centre is the right cell's."""
        pairs = zip(x, grid.axes or (), strict=False)
        return np.transpose([np.interp(s, a, np.arange(len(a))) for s, a in pairs] or x)

    tree = scipy.spatial.KDTree(ranks(mapping.F(middle)[..., 0]))
    cells, local, misses = np.zeros(n, int), np.zeros((d, n)), np.full(n, np.inf)
    for k in range(1, min(mesh.nelements, 60) + 1):
        if not len(todo := np.flatnonzero(misses > 1e-7)):
            break
        tried, X = (
            tree.query(ranks(x[:, todo]), [k])[1][:, 0],
            middle[..., None].repeat(len(todo), 1),
        )
        for _ in range(8):
            gap = x[:, todo, None] - mapping.F(X, tried)
            step = np.einsum("ij...,j...->i...", mapping.invDF(X, tried), gap)
            X = (X + step).clip(-0.2, 1.2)
            if abs(step).max() < 1e-8:
                break
        beyond = X.sum(0) - 1 if isinstance(mesh, skfem.MeshTri) else X.max(0) - 1
        miss = (np.maximum(beyond, -X.min(0)).clip(0) + abs(step).max(0))[:, 0]
        better = miss < misses[todo]  # a point may lie just outside a curved mesh
        found = todo[better]
        cells[found], local[:, found], misses[found] = tried[better], X[:, better, 0], miss[better]
    element = type(basis.elem)(basis.elem.p) if hasattr(basis.elem, "p") else basis.elem
    values = np.array([element.lbasis(local, i)[0] for i in range(basis.Nbfun)])
    where = np.tile(np.arange(n), basis.Nbfun), basis.element_dofs[:, cells].ravel()
    return scipy.sparse.csr_array((values.ravel(), where), shape=(n, basis.N))
