"""A graph run by torch: the definition of what its program computes, and differentiable."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..jets import Axes
from .graph import Node, ordered

_FUNCTIONS: dict[str, Any] = {
    "softplus": lambda z: torch.nn.functional.softplus(z, threshold=40),
    "less": torch.lt,
    "at_most": torch.le,
    "equal": torch.eq,
}


def mock(y: Tensor, axes: Axes) -> Tensor:
    """A cheap and distinct stand-in for a derivative, for checking a graph against its source."""
    return y * (1 + sum(1 / (2 + k + 2.7 * axis) for k, axis in enumerate(axes)))


def evaluate(roots: Sequence[Node], inputs: Sequence[Tensor], uniforms: Sequence[Tensor]) -> Tensor:
    """The `roots` side by side, [N, Σ widths], for `inputs` [N, C]. Derivatives are mocked."""
    like, nodes = inputs[0], ordered(roots)
    uses = Counter([*roots, *[arg for node in nodes for arg in node.args]])
    values: dict[Node, Tensor] = {}
    for node in nodes:
        args = [values[arg] for arg in node.args]
        values[node] = _apply(node, args, inputs, uniforms).expand(len(like), node.width)
        uses.subtract(node.args)
        for arg in set(node.args):
            if not uses[arg]:
                del values[arg]
    return torch.cat([values[root] for root in roots], 1)


def _apply(
    node: Node, args: list[Tensor], inputs: Sequence[Tensor], uniforms: Sequence[Tensor]
) -> Tensor:
    data = node.data
    match node.op:
        case "constant":
            return inputs[0].new_full((), data)
        case "input":
            return inputs[data[0]][:, data[2], None]
        case "uniform":
            return uniforms[data[0]].reshape(-1)[data[1] : data[1] + node.width]
        case "linear":
            flat = uniforms[data.slot].reshape(-1)[data.offset :][: data.inputs * data.outputs]
            return args[0] @ (
                flat.view(data.inputs, -1) if data.transposed else flat.view(-1, data.inputs).T
            )
        case "scale":
            return data * args[0]
        case "add":
            return args[0] + args[1]
        case "multiply":
            return args[0] * args[1]
        case "function" if data[0] == "power":
            return args[0] ** data[1]
        case "function":
            return (_FUNCTIONS.get(data[0]) or getattr(torch, data[0]))(args[0])
        case "compare":
            return _FUNCTIONS[data](*args).to(args[0].dtype)
        case "select":
            return torch.where(args[0] != 0, args[1], args[2])
        case "total":
            return args[0].sum(1, keepdim=True)
        case "slice":
            return args[0][:, data : data + node.width]
        case "concat":
            return torch.cat(args, 1)
        case "stop":
            return args[0].detach()
        case "derivative":
            return mock(args[0], data[1])
    return args[0]  # spread, variable
