"""The domains that users build: intervals, boxes, polygons, discs, balls and their differences."""

import reprlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .arrays import as_array, as_points, lattice, resolution
from .line import Line
from .partition import Partition
from .plane import Plane
from .records import OUTSIDE, Array, Mask
from .scene import Scene
from .shapes import MAX_FACES, Block, Node, Ring, Round, Shape, graft
from .space import Space

_FACES = ("xmin", "xmax", "ymin", "ymax", "zmin", "zmax")
_RANGE = 1e50  # lengths between this and its inverse have squares and cubes that float64 holds


def partition_of(domain: "Domain", regions: Sequence["Domain"] = ()) -> Partition:
    """The surfaces between a domain's regions, by the method for its dimension."""
    kinds: tuple[type[Line], type[Plane], type[Space]] = (Line, Plane, Space)
    return kinds[domain.dimension - 1](Scene([part.tree for part in (domain, *regions)]))


class Domain:
    """A bounded part of space with named sides. `a - b` cuts b out of a."""

    def __init__(self, tree: tuple[Node, ...], recipes: tuple[dict[str, Any], ...]) -> None:
        self.tree = tree
        self._recipes = recipes  # for each shape of the tree, its kind and arguments
        self.dimension = len(tree[0].shape.lo)

    @cached_property
    def partition(self) -> Partition:
        """The domain's boundary, worked out when first needed."""
        return partition_of(self)

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        """The corners lo, hi of the least box around the domain."""
        shape = self.tree[0].shape
        lo, hi = (shape.lo, shape.hi) if len(self.tree) == 1 else self.partition.bounds()
        return lo.copy(), hi.copy()

    @cached_property
    def sides(self) -> tuple[str, ...]:
        """The names that occur on the boundary."""
        if len(self.tree) == 1:
            return tuple(dict.fromkeys(self.tree[0].shape.names))
        return self.partition.sides

    def contains(self, x: ArrayLike) -> Mask:
        """Whether each point of x [N, d] is in the closed domain, forgiving float32 rounding."""
        return np.asarray(self.partition.region(as_points(x, self.dimension)) != OUTSIDE)

    @cached_property
    def _witnesses(self) -> Array:
        """Some points inside, so that most subtractions are seen at once to leave something."""
        x = lattice(self.tree[0].shape.lo, self.tree[0].shape.hi, 256)
        return x[Scene([self.tree]).label(x) == 0]

    def __sub__(self, other: "Domain") -> "Domain":
        if not isinstance(other, Domain):
            raise TypeError(f"only a domain can be cut out of a domain, got {reprlib.repr(other)}")
        if other.dimension != self.dimension:
            raise ValueError(
                f"cannot cut the {other.dimension}-D {other} out of the {self.dimension}-D {self}; "
                "give both the same dimension"
            )
        tree = list(self.tree)
        graft(tree, other.tree, 0)
        rest = Domain(tuple(tree), self._recipes + other._recipes)
        rest._witnesses = self._witnesses[Scene([other.tree]).label(self._witnesses) != 0]
        if not len(rest._witnesses):
            if not rest.sides:
                raise ValueError(f"the domain is empty: {other} covers all of {self}; cut out less")
            unit = lattice(np.zeros(self.dimension), np.ones(self.dimension), 256)
            rest._witnesses = rest.partition.scatter(unit)
        return rest

    def terms(self) -> list["Domain"]:
        """The outer shape, and the outer shape of each part that is cut out of it."""
        pairs = zip(self.tree, self._recipes, strict=True)
        return [Domain((Node(n.shape, -1),), (recipe,)) for n, recipe in pairs if n.parent <= 0]

    def __repr__(self) -> str:
        def show(k: int) -> str:
            holes = [j for j, node in enumerate(self.tree) if node.parent == k]
            terms = [_show(self._recipes[k])]
            if len(self.tree) > 4:
                return f"{terms[0]} - <{len(self.tree) - 1} shapes>"
            text = " - ".join(terms + [show(j) for j in holes])
            return f"({text})" if k and holes else text

        return show(0)

    def describe(self) -> dict[str, Any]:
        """A JSON-able description: each shape's kind, arguments and the shape it is cut from."""
        return {
            "shapes": [
                {key: np.asarray(value).tolist() for key, value in recipe.items()}
                | {"parent": node.parent}
                for recipe, node in zip(self._recipes, self.tree, strict=True)
            ]
        }

    @staticmethod
    def from_description(description: dict[str, Any]) -> "Domain":
        """The domain that `describe` described. Anything else raises ValueError."""
        kinds = {kind.__name__: kind for kind in (Interval, Box, Polygon, Disk, Ball)}
        try:
            if not 0 < len(entries := description["shapes"]) <= MAX_FACES:
                raise ValueError(f"it must have 1 to {MAX_FACES} shapes")
            parts: list[Domain] = []
            tree = []
            for k, entry in enumerate(entries):
                arguments = dict(entry)
                kind, parent = arguments.pop("kind"), arguments.pop("parent")
                parts.append(kinds[kind](**arguments))
                if type(parent) is not int or not min(k - 1, 0) <= parent < k:
                    raise ValueError(f"shape {k} has parent {reprlib.repr(parent)}")
                if parts[k].dimension != parts[0].dimension:
                    raise ValueError("its shapes differ in dimension")
                tree.append(Node(parts[k].tree[0].shape, parent))
            domain = Domain(tuple(tree), tuple(part._recipes[0] for part in parts))
            if not domain.sides:
                raise ValueError("the domain is empty")
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"description does not describe a domain: {error!r}") from None
        return domain if len(parts) > 1 else parts[0]


class _Primitive(Domain):
    def _become(self, shape: Shape, thickness: float, **arguments: Any) -> None:
        """Be this one shape, made from these arguments."""
        recipe = {key: value for key, value in arguments.items() if value is not None}
        super().__init__((Node(shape, -1),), ({"kind": type(self).__name__} | recipe,))
        tol = resolution((shape.hi - shape.lo).max(), np.abs([shape.lo, shape.hi]).max())
        if thickness <= max(16 * tol, 1 / _RANGE):
            raise ValueError(
                f"{self} is only {thickness:.3g} thick, which rounding cannot tell from empty at "
                "its size and position; make it thicker or move the origin closer"
            )


class Box(_Primitive):
    """The box lo ≤ x ≤ hi in 1 to 3 dimensions.

    Its sides are xmin, xmax, ymin, … zmax, unless `name` gives one name to all of them or `sides`
    one to each, in that order.
    """

    def __init__(
        self,
        lo: ArrayLike,
        hi: ArrayLike,
        name: str | None = None,
        sides: Sequence[str] | None = None,
    ) -> None:
        a, b = np.atleast_1d(_finite(lo, "lo"), _finite(hi, "hi"))
        if a.shape != b.shape or a.ndim != 1 or not 1 <= len(a) <= 3:
            raise ValueError(
                "lo and hi must be corners with the same 1 to 3 coordinates, got "
                f"{reprlib.repr(a.tolist())} and {reprlib.repr(b.tolist())}"
            )
        if (a >= b).any():
            raise ValueError(
                f"lo must be below hi on every axis, got {a.tolist()} and {b.tolist()}"
            )
        self._span(a, b, name, sides, lo=a, hi=b)

    def _span(
        self, start: Array, stop: Array, name: str | None, sides: Sequence[str] | None, **ends: Any
    ) -> None:
        names = _names(name, sides, [2 * len(start)])
        shape = Block(start, stop, names or _FACES[: 2 * len(start)], bool(names))
        self._become(shape, (stop - start).min(), **ends, name=name, sides=None if name else names)


class Interval(Box):
    """The interval a ≤ x ≤ b, with sides xmin and xmax unless named as for a `Box`."""

    def __init__(
        self, a: float, b: float, name: str | None = None, sides: Sequence[str] | None = None
    ) -> None:
        start, stop = _number(a, "a"), _number(b, "b")
        if start >= stop:
            raise ValueError(f"a must be below b, got {start} and {stop}")
        self._span(np.array([start]), np.array([stop]), name, sides, a=start, b=stop)


class Polygon(_Primitive):
    """A simple polygon, in either orientation, with or without its first vertex repeated.

    Edge i runs from vertex i and is called `sides[i]`, by default edge0, edge1, …. Edges may share
    a name; `name` gives one to all.
    """

    def __init__(
        self, vertices: ArrayLike, sides: Sequence[str] | None = None, name: str | None = None
    ) -> None:
        import shapely

        given = _finite(vertices, "vertices")
        if given.ndim != 2 or given.shape[1] != 2 or not 3 <= len(given) <= MAX_FACES:
            raise ValueError(
                f"vertices must have shape [N, 2] with N from 3 to {MAX_FACES}, "
                f"got {list(given.shape)}"
            )
        tol = resolution(np.ptp(given, axis=0).max(), np.abs(given).max())
        edges = np.flatnonzero(np.abs(np.roll(given, -1, 0) - given).max(1) > tol)
        if len(edges) < 3:
            raise ValueError(f"vertices must hold 3 distinct points, got {len(edges) or 1}")
        names = _names(name, sides, sorted({int(edges[-1]) + 1, len(given)}))
        labels = [names[i] if names else f"edge{i}" for i in edges]
        corners = given[edges]
        polygon = shapely.Polygon(corners)
        if not polygon.is_valid:
            raise ValueError(
                "vertices must outline an area without crossing or touching themselves, got "
                f"{shapely.is_valid_reason(polygon)}; list them in order round the boundary, "
                "and cut holes with a - b"
            )
        order = tuple(dict.fromkeys(labels))
        if not polygon.exterior.is_ccw:
            corners, labels = np.roll(corners[::-1], 1, 0), labels[::-1]
        shape = Ring(corners.min(0), corners.max(0), tuple(labels), bool(names), corners, polygon)
        thickness = 2 * polygon.area / polygon.length
        self._become(shape, thickness, vertices=given, name=name, sides=None if name else names)
        self.sides = order


class _Round(_Primitive):
    def _surround(
        self, center: ArrayLike, radius: float, name: str | None, dimension: int, default: str
    ) -> None:
        c, r = _finite(center, "center"), _number(radius, "radius")
        if c.shape != (dimension,):
            raise ValueError(
                f"center must have {dimension} coordinates, got {reprlib.repr(c.tolist())}; "
                "a Disk has two and a Ball three"
            )
        if r <= 0:
            raise ValueError(f"radius must be positive, got {r}")
        names = _names(name, None, [1])
        shape = Round(c - r, c + r, names or (default,), bool(names), c, r)
        self._become(shape, r, center=c, radius=r, name=name)


class Disk(_Round):
    """A disc in the plane. Its one side is called `name`, by default circle."""

    def __init__(self, center: ArrayLike, radius: float, name: str | None = None) -> None:
        self._surround(center, radius, name, 2, "circle")


class Ball(_Round):
    """A ball in space. Its one side is called `name`, by default sphere."""

    def __init__(self, center: ArrayLike, radius: float, name: str | None = None) -> None:
        self._surround(center, radius, name, 3, "sphere")


def _finite(value: Any, name: str) -> Array:
    array = as_array(value, name, decimal=True).copy()
    if not (np.abs(array) < _RANGE).all():
        raise ValueError(
            f"{name} must be finite and below {_RANGE:g}, got {reprlib.repr(array.tolist())}"
        )
    return array


def _number(value: Any, name: str) -> float:
    array = _finite(value, name)
    if array.size != 1:
        raise ValueError(f"{name} must be one number, got {reprlib.repr(array.tolist())}")
    return float(array.item())


def _names(name: Any, sides: Any, counts: list[int]) -> tuple[str, ...] | None:
    """The user's name for each face, if any; `counts` are the numbers of names that will do."""
    if name is None and sides is None:
        return None
    if name is not None and sides is not None:
        raise ValueError("give either name (one for all sides) or sides (one for each), not both")
    if name is None and not isinstance(sides, list | tuple | np.ndarray):
        raise TypeError(
            f"sides must be a list of names, got {reprlib.repr(sides)}; use name= for one"
        )
    names = (name,) * counts[0] if sides is None else tuple(sides)
    if len(names) not in counts:
        raise ValueError(f"sides must have {counts[0]} names, one for each side, got {len(names)}")
    for each in names:
        if not isinstance(each, str):
            raise TypeError(f"a side's name must be a string, got {reprlib.repr(each)}")
        if each in ("", "rest"):
            raise ValueError(
                f"a side's name cannot be empty or 'rest', got {each!r}; choose another"
            )
    return tuple(map(str, names))


def _show(recipe: dict[str, Any]) -> str:
    terms = []
    for key, value in list(recipe.items())[1:]:
        if key == "vertices" and len(value) > 4:
            terms.append(f"<{len(value)} vertices>")
        elif key in ("name", "sides"):
            terms.append(f"{key}={reprlib.repr(value)}")
        else:
            terms.append(repr(np.asarray(value).tolist()))
    return f"{recipe['kind']}({', '.join(terms)})"
