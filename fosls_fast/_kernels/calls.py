"""A call of a model, with whatever arguments and results, as a function of matrices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from .compiler.graph import ordered
from .compiler.recording import StandIn, Untraceable, as_matrix
from .compiler.trace import Trace
from .derivatives import trace_network

NO_POINTS = "is not called with points [N, D]"


class FlatCall:
    """The points are the floating-point `tensors` whose leading axes are those of the first.

    They make one matrix. If only some of them require grad, the others make a second.
    """

    _arguments: Any
    _results: Any

    def __init__(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._forward = forward
        bare = not kwargs and all([isinstance(arg, Tensor) for arg in args])  # a pytree is slow
        self._given, self._arguments = (list(args), None) if bare else tree_flatten((args, kwargs))
        self._floating = [
            i for i, v in enumerate(self._given) if isinstance(v, Tensor) and v.is_floating_point()
        ]
        self.tensors: list[Tensor] = [self._given[i] for i in self._floating]

    def trace(self, axes: int, like: Tensor | None, backend: str) -> Trace | str | None:
        """As `trace_network`, for points along this many `axes`, in the dtype of `like`."""
        given, self._leading = self._given, self.tensors[0].shape[:axes]
        places = [i for i in self._floating if given[i].shape[:axes] == self._leading]
        self.points = [given[i] for i in places]
        # A lone vector would be one point, not a column of them.
        if not self._leading or len(places) == 1 == self.points[0].ndim:
            return NO_POINTS
        kinds = [[i for i in places if given[i].requires_grad == kind] for kind in (True, False)]
        self._groups = [group for group in kinds if group]
        self.matrices = [_join([given[i] for i in group], axes) for group in self._groups]
        if like is not None and any([x.dtype != like.dtype for x in self.matrices]):
            self.matrices = [x.to(like.dtype) for x in self.matrices]
        trace = trace_network(self, self.matrices[0], backend, self.matrices[1:])
        return (isinstance(trace, Trace) and self._obstacle(trace, places)) or trace

    def _obstacle(self, trace: Trace, places: list[int]) -> str | None:
        """A trace has derivatives in the points alone, and the caller may want others."""
        if trace.requires_grad:
            detaches = any(node.op == "stop" for node in ordered(trace.graph.outputs))
            if detaches or not all(x.requires_grad for x in self.points):
                return "makes a tensor require grad"
        if len(self._outputs) > 1 and trace.graph.has_dependent_outputs:
            return "returns a tensor together with one that is computed from it"
        others = [self._given[i] for i in self._floating if i not in places]
        if any(type(x) is Tensor and x.requires_grad and x.ndim > 1 < len(x) for x in others):
            return "takes two sets of points of different lengths"
        return None

    @torch.no_grad()
    def agrees(self) -> bool:
        """Whether the model gives the same for the matrices as for its own arguments."""
        flat = self(*[x.clone() for x in self.matrices])
        own = self._run([v.clone() if isinstance(v, Tensor) else v for v in self._given])
        parts = tree_flatten(own)[0]
        if [part.shape for part in parts] != [self._leading + shape for shape in self._outputs]:
            return False
        gaps = (_join(parts, len(self._leading)) - flat).abs()
        return not (gaps > 1000 * torch.finfo(flat.dtype).eps * flat.square().mean().sqrt()).any()

    def __call__(self, *matrices: Tensor) -> Tensor:
        given, axes = list(self._given), len(self._leading)
        leading = (1,) * (axes - 1) + matrices[0].shape[:1]
        for group, matrix in zip(self._groups, matrices, strict=True):
            shapes = [given[i].shape[axes:] for i in group]
            for i, piece in zip(group, _split(matrix, leading, shapes), strict=True):
                given[i] = piece
        out = self._run(given)
        parts, self._results = ([out], None) if isinstance(out, Tensor) else tree_flatten(out)
        if not all([isinstance(part, Tensor) and part.shape[:axes] == leading for part in parts]):
            raise Untraceable("returns something other than tensors with a row for each point")
        self._outputs = [part.shape[axes:] for part in parts]
        return _join(parts, axes)

    def _run(self, given: list[Any]) -> Any:
        args, kwargs = tree_unflatten(given, self._arguments) if self._arguments else (given, {})
        return self._forward(*args, **kwargs)

    def result(self, matrix: Tensor) -> Any:
        """What the model would have returned, with the class of its points, as torch passes on."""
        parts, kind = _split(matrix, self._leading, self._outputs), type(self.points[0])
        if kind not in (Tensor, nn.Parameter):
            parts = [part.as_subclass(kind) for part in parts]
        return parts[0] if self._results is None else tree_unflatten(parts, self._results)


def _join(tensors: list[Tensor], axes: int) -> Tensor:
    """A plain matrix from tensors whose first `axes` count the points."""
    plain = [t if type(t) in (Tensor, StandIn) else t.as_subclass(Tensor) for t in tensors]
    columns = [as_matrix(t if axes == 1 else t.flatten(0, axes - 1)) for t in plain]
    return columns[0] if len(columns) == 1 else torch.cat(columns, 1)


def _split(matrix: Tensor, leading: tuple[int, ...], shapes: list[torch.Size]) -> list[Tensor]:
    """Tensors [*leading, *shape] from the columns of a matrix."""
    pieces, start = [], 0
    for shape in shapes:
        piece = matrix if len(shapes) == 1 else matrix[:, start : start + shape.numel()]
        pieces.append(piece if len(leading) == len(shape) == 1 else piece.reshape(*leading, *shape))
        start += shape.numel()
    return pieces
