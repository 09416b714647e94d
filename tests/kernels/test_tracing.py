"""Any network: what is traced is right, and what is not runs on torch and says why."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from networks import PINNS, Factorised, Net
from torch import nn
from torch.nn import functional as F

import fosls_fast as ff
from fosls_fast._kernels import Layers, Pointwise, backend, ops
from fosls_fast._kernels.compiler import graph, schedule, trace
from fosls_fast._kernels.compiler.formulas import FORMULAS

from .modules import check_random, nested_derivative
from .truth import assert_agree, gradient

F64 = torch.float64


@pytest.mark.parametrize("seed", range(6))
def test_random_modules_and_residuals(seed, dtype, engine):
    check_random(seed, dtype, engine, points=5 if engine == "reference" else None)


@pytest.mark.parametrize(
    "seed",
    [
        *range(12, 20),
        *[pytest.param(seed, marks=pytest.mark.slow) for seed in (*range(6, 12), *range(20, 500))],
    ],
)
def test_more_random_modules_and_residuals(seed):
    check_random(seed, F64, "fused")


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_repeat_bit_for_bit(threads, dtype, set_threads):
    pinn = PINNS["N9"](0.2)
    loss, exact = pinn.loss(), copy.deepcopy(pinn.net).double()
    truth = gradient(pinn.loss(backend="reference")(exact), [*exact.parameters()])
    net = pinn.net.to(dtype)
    set_threads(threads)
    first, again = (gradient(loss(net), [*net.parameters()]) for _ in range(2))
    assert torch.equal(first, again)
    assert_agree(first, truth)


def test_float32_sums_stay_accurate_over_many_points():
    net, x = Net([1, 4, 1]), torch.full((1 << 21, 1), 0.3)  # equal terms are the worst case
    loss, exact = (
        ff.ResidualLoss({"r": ff.Residual(lambda x, j: j.value, x)}),
        copy.deepcopy(net).double(),
    )
    truth = exact(x[:1].double()).square().sum()
    assert_agree(gradient(loss(net), [*net.parameters()]), gradient(truth, [*exact.parameters()]))


def check(function, order=2, dtype=F64, backend="fused", parameters=()):
    """The derivatives of a function of points [N, 2], and the gradient of the highest."""
    x = (4 * torch.rand(29, 2) - 2).double().requires_grad_()
    own = x.detach().to(dtype).requires_grad_()
    wanted = [(0, 1, 0, 0)[:k] for k in range(order + 1)]
    j, u = ff.jet(function, own, backend=backend, derivatives=wanted), function(x.clone())
    u = 0 * x.sum(1, keepdim=True).exp() + u.reshape(len(x), -1)  # which autograd can go on with
    for axes in wanted:
        exact = nested_derivative(u, x, axes)
        assert_agree(j.d(*axes), exact, 256)
    actual = gradient(j.d(*axes).square().sum(), [own, *parameters])
    assert_agree(actual, gradient(exact.square().sum(), [x, *parameters]), 256)


def positive(z):
    return z * z + 0.5


POINTWISE = {
    **{
        name: getattr(torch, name)
        for name in (
            *("neg", "exp", "exp2", "expm1", "sin", "cos", "atan", "sinh", "cosh", "tanh", "erf"),
            *("erfc", "floor", "ceil", "abs", "sign", "sgn", "sigmoid", "relu"),
        )
    },
    **{
        name: lambda z, name=name: getattr(torch, name)(positive(z))
        for name in ("reciprocal", "sqrt", "rsqrt", "log", "log2", "log10", "log1p")
    },
    **{
        name: lambda z, name=name: getattr(torch, name)(z, z.cos())
        for name in ("add", "sub", "mul", "maximum", "minimum", "atan2", "hypot")
    },
    **{
        name: lambda z, name=name: torch.where(getattr(z, name)(0.25), z, z.sin())
        for name in ("lt", "le", "gt", "ge", "eq", "ne")
    },
    **{name: getattr(F, name) for name in ("silu", "mish", "hardswish", "hardsigmoid")},
    "rsub": lambda z: 2 - z,
    "div": lambda z: z / positive(z) / -3,
    "asin": lambda z: torch.asin(z / 4),
    "acos": lambda z: torch.acos(z / 4),
    "asinh": torch.asinh,
    "acosh": lambda z: torch.acosh(1.5 + z * z),
    "special_erfcx": lambda z: torch.special.erfcx(z / 4) + torch.special.erfcx(4.25 + z / 8),
    "atanh": lambda z: torch.atanh(z / 4),
    "tan": lambda z: torch.tan(z / 4),
    "pow": lambda z: z**3 + positive(z) ** 1.3 + positive(z) ** -1.5 + 2**z,
    "addcmul": lambda z: torch.addcmul(z, z, z.sin(), value=2),
    "addcdiv": lambda z: torch.addcdiv(z, z, positive(z), value=2),
    "lerp": lambda z: torch.lerp(z, z.sin(), z.cos()),
    "remainder": lambda z: (z % 0.75) ** 2,
    "clamp": lambda z: z.clamp(-1, 0.5) * z.clamp(max=1),
    "clamp_min": lambda z: z.clamp_min(0) ** 2,
    "clamp_max": lambda z: z.clamp_max(0) ** 2,
    "where": lambda z: torch.where(z > 0, 2.0, z**2),
    "masked_fill": lambda z: z.exp().masked_fill(z > 0, 2),
    "logical_not": lambda z: (~(z > 0)).to(z.dtype) * z,
    "logical_and": lambda z: torch.logical_and(z > 0, z < 1) * z,
    "logical_or": lambda z: torch.logical_or(z < 0, z > 1) * z,
    "bitwise_and": lambda z: ((z > 0) & (z < 1)) * z,
    "bitwise_or": lambda z: ((z < 0) | (z > 1)) * z,
    "gelu": lambda z: F.gelu(z) + F.gelu(z, approximate="tanh"),
    "softplus": lambda z: F.softplus(z, 3, 2),
    "log_sigmoid": F.logsigmoid,
    "leaky_relu": lambda z: F.leaky_relu(z.sin(), 0.2),
    "_prelu_kernel": lambda z: F.prelu(z.sin()[:, None], torch.full((1,), 0.25, dtype=z.dtype)),
    "elu": lambda z: F.elu(z, 0.5) + F.selu(z),
    "celu": lambda z: F.celu(z, 0.5),
    "hardtanh": lambda z: F.hardtanh(z) * F.relu6(4 * z),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_each_pointwise_operator(name):
    # Torch has one derivative of hardsigmoid, and rounds that to float32.
    order, dtype = (0, torch.float32) if name == "hardsigmoid" else (4, F64)
    check(lambda x: POINTWISE[name](x[:, 0] + 0.25 * x[:, 0] * x[:, 1]), order, dtype)


def test_the_functions_of_each_back_end(dtype, engine):
    names = "exp expm1 sin cos atan tanh erfc floor sigmoid sqrt log log1p pow softplus ge lt eq"
    for name in names.split():
        check(lambda x, name=name: x[:, 0] * POINTWISE[name](x.sum(1)), 1, dtype, engine)


def filled(x, w, b):
    out = torch.zeros(x.shape[0], 3, dtype=x.dtype, device=x.device)
    out[:, 1:] = x.sin() @ w[:2, :2]
    out[:, 0] += 2.0
    out[:, 1].mul_(x[:, 1])
    out[x[:, 0] > 0.5] = 0.25
    return F.silu(out + 1, inplace=True)


LAYOUTS = {
    "einsum": lambda x, w, b: torch.einsum("ni,oi->no", x.sin(), w[:, :2].contiguous()),
    "columns": lambda x, w, b: (w @ torch.cat([x, x.exp()], 1).T + b[:, None]).tanh().T,
    "vector": lambda x, w, b: x.repeat(1, 2).sin() @ b,
    "batched": lambda x, w, b: torch.bmm(x.sin().expand(4, -1, -1), w.view(4, 2, 2)).sum(0),
    "outer": lambda x, w, b: (x[:, :, None] @ x.sin()[:, None, :]).diagonal(dim1=1, dim2=2),
    "index": lambda x, w, b: x[:, [1, 0, 1]] * x.flip(1)[:, torch.tensor([0, 1, 1])].sin(),
    "pieces": lambda x, w, b: math.prod(F.linear(x.repeat(1, 2), w, b).sin().chunk(2, -1)),
    "in place": filled,
    "product": lambda x, w, b: (x[:, :1] * b + x[:, 1:]).exp().sigmoid().prod(1),
    "permuted": lambda x, w, b: torch.einsum(
        "nid,iod->no", (x[..., None] * b[:2]).sin(), w.view(2, 4, 2)
    ),
    "powers": lambda x, w, b: (
        (x[:, :1] ** torch.arange(4) * np.float64(2) + np.float32(1) * x[:, 1:]) @ w
    ),
    "extremes": lambda x, w, b: (x @ w[:2]).sin().amax(1) * (x @ w[2:]).amin(1),
    "variance": lambda x, w, b: F.pad(x @ w[:2], (1, 0), value=2.0).var(1),
    "repeated": lambda x, w, b: F.normalize(torch.as_tensor(x).repeat_interleave(2, 1) + b),
    "batch norm": lambda x, w, b: F.batch_norm(
        x @ w[:2], w[2].detach(), w[3].detach().exp(), b, b
    ).sin(),
    "constants": lambda x, w, b: (
        (x * x.new_tensor([1.0, 2.0]) + x.new_ones(x.size(0), 1)).type_as(w).sin()
    ),
    "cross": lambda x, w, b: torch.linalg.cross(x @ w[:2, :3], (x @ w[2:, 1:]).sin()),
    "gated": lambda x, w, b: F.glu(x @ w[:2] + b),
    "softmax": lambda x, w, b: (x[:, :1] * b).softmax(1) * x.mean(1, keepdim=True),
    "norm": lambda x, w, b: torch.linalg.norm(x[:, None] - w[:, :2], dim=2),
    "tied": lambda x, w, b: (x.repeat(1, 2) @ w).tanh() @ w.T + F.linear(x[:, :1] * b, w),
    "integers": lambda x, w, b: torch.sin(x[:, :1] * torch.arange(4)) * torch.ones_like(x[:, 1:]),
    "detached": lambda x, w, b: x.sin() * (x * b[:2]).detach().exp(),
    "a jet": lambda x, w, b: ff.jet(lambda y: (y @ w[:2]).sin(), x.exp()).first[:, :, 0],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_ways_to_lay_out_a_network(name):
    w, b = torch.randn(4, 4, dtype=F64).requires_grad_(), torch.randn(4, dtype=F64).requires_grad_()
    check(lambda x: LAYOUTS[name](x, w, b), parameters=[w, b])


def test_inference_mode_and_autocast_change_nothing():
    net, x = Net([2, 5, 1], linear=Factorised), torch.rand(7, 2)
    with torch.inference_mode(), torch.autocast("cpu"):
        first = ff.jet(net, x, backend="fused").d(0, 0, 1)
    again = ff.jet(net, x, backend="fused").d(0, 0, 1)
    assert torch.equal(first, again) and again.requires_grad


def test_a_jacobian_reaches_computed_weights_under_no_grad():
    w, x = torch.randn(2, 4, 2, requires_grad=True), torch.rand(5, 2, 2).double()

    def rows(x):
        return torch.einsum("nid,iod->no", x, w.to(x)).sin()

    with torch.no_grad():
        pointwise = Pointwise(rows, [x], "fused")
        _, matrix = pointwise.jacobian([w])
    assert pointwise.trace
    assert_agree(matrix.sum(0).float(), gradient(rows(x).sum(), [w]).double())


def test_distances():
    centres = torch.randn(3, 2, dtype=F64, requires_grad=True)
    check(lambda x: torch.cdist(x, centres), 0, parameters=[centres])  # torch goes no further


def test_layer_norm():
    norm = nn.LayerNorm(4, dtype=F64)
    nn.init.normal_(norm.weight)
    # Torch's own derivatives of it are wrong past the second, and the gradient counts as one.
    check(lambda x: norm(torch.cat([x, x.exp()], 1)), 1, parameters=[norm.weight])


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0] ** 2  # not the true derivative, but what autograd takes


def with_backward_hook():
    linear = nn.Linear(2, 2).double()
    linear.register_full_backward_hook(lambda module, given, taken: (2 * given[0],))
    return lambda x: linear(x).sin()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: lambda x: torch.lgamma(x + 3), "uses lgamma"),
        (lambda: lambda x: (x - x.mean(0)).sin(), "mixes points"),
        (lambda: lambda x: x.roll(1, 0).sin(), "mixes points"),
        (lambda: lambda x: x.sin() / len(x), "other values"),
        (lambda: lambda x: x.sin() if x[0, 0].isfinite() else x, "reads the values"),
        (lambda: torch.jit.script(ff.MLP([2, 3, 1]).double()), "TorchScript"),
        (lambda: Cube.apply, "autograd.Function"),
        (with_backward_hook, "autograd.Function"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_what_cannot_be_traced_is_right_and_warns_once(make, reason, monkeypatch):
    monkeypatch.setattr(backend, "_warned", set())
    net, x = make(), torch.rand(29, 2, dtype=F64).requires_grad_()
    with pytest.warns(UserWarning, match=reason) as caught:
        jets = [ff.jet(net, x) for _ in range(2)]
    assert [w.category for w in caught].count(UserWarning) == 1
    assert_agree(jets[1].d(0, 0), nested_derivative(net(x), x, (0, 0)))
    with pytest.raises(RuntimeError, match=reason):
        ff.jet(net, x, backend="fused")


def test_a_trace_follows_its_network(monkeypatch):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.f, self.omega = nn.Linear(2, 3), torch.sin, 1.0

        def forward(self, x):
            return self.f(self.omega * self.linear(x)) + self.training

    net = Net().double()
    for change in [
        lambda: setattr(net, "f", torch.tanh),
        lambda: setattr(net, "linear", nn.Linear(2, 5).double()),
        lambda: net.linear.register_forward_hook(lambda module, inputs, out: out**2),
        lambda: net.linear.bias.requires_grad_(False),
        net.eval,
        *[lambda: setattr(net, "omega", net.omega + 0.25)] * 6,
    ]:
        change()
        check(net, parameters=[net.linear.weight])
    monkeypatch.setattr(trace, "schedule", None)  # a number that keeps changing compiles nothing
    net.omega = 0.123
    check(net, parameters=[net.linear.weight])


def test_a_tensor_kept_from_inside_says_what_it_is():
    kept = []
    ff.jet(lambda x: kept.append(x.sin()) or kept[-1], torch.rand(5, 2))
    with pytest.raises(RuntimeError, match="kept from inside"):
        kept[0].sum()


def compiled(function, inputs=2):
    """The code of the loss of a residual of an MLP that only a program runs, and what it takes."""
    net, x = ff.MLP([inputs, 9, 9, 1], "silu"), torch.rand(30, inputs)
    traced = trace.Trace(lambda x: function(ff.jet(net, x)), [x])
    traced.graph.programs.clear()
    offsets, size = trace.lay_out(traced.uniforms, [True] * len(traced.uniforms))
    traced.squares(torch.ones(1), offsets, (False,), sums := torch.zeros(size + 1))
    (program,) = filter(None, traced.graph.programs.values())
    return program.code, ([*traced.uniforms, torch.ones(1)], [x], [], sums)


@pytest.mark.parametrize(
    ("function", "inputs", "streams"),
    [
        (lambda j: j.value, 3, 1),
        (lambda j: j.first[:, 0, 1], 3, 2),
        (lambda j: j.d(1) + j.value * j.d(0) - 0.01 * j.d(0, 0), 2, 3),
        (lambda j: j.value * sum(j.d(i, i) for i in range(20)), 20, 22),
        (lambda j: j.d(1) + j.d(0, 0) + j.d(0, 0, 0, 0), 2, 5),
    ],
)
def test_only_the_streams_that_are_needed_are_carried(function, inputs, streams):
    code, _ = compiled(function, inputs)
    steps = [schedule.Step(schedule.ACTIONS[step[0]], *step[1:-1]) for step in code.steps]
    hidden = [s.length for s in steps if s.action != "map" and (s.width, s.depth) == (9, 9)]
    assert hidden == [streams] * 3  # forward, back, and the weights' gradient


def test_the_extension_survives_any_program():
    (steps, setup, instructions, pairs), tensors = compiled(lambda j: j.value * j.d(0, 0))
    draw, refused = random.Random(0), 0

    def shaken(rows):
        def number(n):
            return (
                draw.choice([-1, 0, n + 1, n + 9, 999, 2**31 - 1]) if draw.random() < 0.004 else n
            )

        return [tuple(map(number, row)) for row in rows]

    for _ in range(300):
        try:
            ops.Program((shaken(steps), setup, shaken(instructions), shaken(pairs))).run(*tensors)
        except (ValueError, TypeError):
            refused += 1
    assert 0 < refused < 300


def test_the_extension_survives_any_formula():
    layers, x = Layers.of(ff.MLP([2, 9, 1])), torch.rand(30, 2)
    u, f = given = [graph.make("input", data=(0, 0, i)) for i in range(2)]
    steps, _, instructions, _ = schedule.formula(given, [2 * (u - f), (u - f) * (u - f)])

    def run(steps=steps, instructions=instructions, data=x[:, :1], extra=0):  # noqa: B008
        seeds, program = (x[:, None], None, [0, 0]), ops.Program((steps, 0, instructions, []))
        arrays = data, torch.empty(30, extra)
        return program.between(layers.tensors, layers.codes, [True] * 4, seeds, *arrays)

    assert run()[-1] > 0
    wide, temporary = (steps[0][0], 2, *steps[0][2:]), (0, schedule.TEMPORARY, 0, 0, 0, 1.0)
    for wrong in (
        {"steps": steps * 2},
        {"steps": [wide]},
        {"instructions": [temporary, *instructions]},
        {"data": torch.rand(30, 9)},
        {"data": x[1:, :1]},
        {"extra": 9},
    ):
        with pytest.raises(ValueError, match="formula|data"):
            run(**wrong)
