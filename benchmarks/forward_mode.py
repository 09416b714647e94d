"""Forward mode as a careful hand would write it for JAX or torch.compile, for any traced residual.

The source is made from the residual's graph: each derivative that is read has a stream of its own,
lower ones are shared, and nothing is spent on zeros or on streams that all points share. Computed
weights count as parameters, which spares the peers their computation.
"""

from unittest import mock

from fosls_fast._kernels.compiler import calculus, graph, schedule

FUNCTIONS = {
    "reciprocal": "1 / {}",
    "sigmoid": "nn.sigmoid({})",
    "softplus": "nn.softplus({})",
    "less": "({} < {})",
}


def source(outputs, columns):
    """The text of `f(xp, nn, inputs, uniforms)`, the mean over points of the squared `outputs`.

    With `columns`, each layer is held as [units, N].
    """
    with mock.patch.object(calculus, "_collapse", lambda roots, *_: roots):
        roots = schedule.primitive(calculus.differentiate(outputs))
    names, lines = {}, ["def f(xp, nn, inputs, uniforms):"]
    for node in graph.ordered(roots):
        args = [names[arg] for arg in node.args]
        names[node] = f"v{len(names)}"
        lines.append(f"    {names[node]} = {expression(node, args, columns)}")
    lines.append("    return " + " + ".join(f"({names[root]} ** 2).mean()" for root in roots))
    return "\n".join(lines)


def expression(node, args, columns):
    data, turn, axis = node.data, ".T" * columns, int(not columns)
    match node.op:
        case "constant":
            return repr(data)
        case "input":
            return f"inputs[{data[0]}][:, {data[2]}:{data[2] + 1}]{turn}"
        case "uniform":
            return f"uniforms[{data[0]}].reshape(1, -1)[:, {data[1]}:{data[1] + node.width}]{turn}"
        case "linear":
            weight = f"uniforms[{data.slot}]{'.T' * (data.transposed == columns)}"
            return f"{weight} @ {args[0]}" if columns else f"{args[0]} @ {weight}"
        case "scale":
            return f"{data!r} * {args[0]}"
        case "add" | "multiply":
            return (" + " if node.op == "add" else " * ").join(args)
        case "function" | "compare":
            name = data if node.op == "compare" else data[0]
            return FUNCTIONS.get(name, f"xp.{name}({{}})").format(*args)
        case "select":
            return f"xp.where({', '.join(args)})"
        case "slice":
            return f"{args[0]}[{':, ' * axis}{data}:{data + node.width}]"
        case "concat":
            shared = not any(below.op == "input" for below in graph.ordered([node]))
            ones = f"xp.ones_like(inputs[0][:{'1' * shared}, :1]{turn})"
            return f"xp.concatenate([{', '.join(f'{arg} * {ones}' for arg in args)}], {axis})"
        case "spread":
            return f"{args[0]} * xp.ones_like(uniforms[0].reshape(1, -1)[:, :{node.width}]{turn})"
    raise NotImplementedError(node.op)
