"""PINNs as their authors write them: a class with a `forward`, and nested `torch.autograd.grad`.

Each case also states the same loss as `Residual`s. `PINNS[name](scale)` builds one, seeded, in
the default dtype and on the default device, with `scale` times its usual number of points.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import nn

import fosls_fast as ff

PI = math.pi


@dataclass
class Pinn:
    net: nn.Module
    nested: Callable  # the author's loss of a network
    residuals: dict
    derivatives: list  # those that the residual "pde" reads
    bounds: tuple
    exact: Callable | None = None  # [N, D] -> [N, O]
    outputs: int = 1
    coefficients: list = field(default_factory=list)

    @property
    def parameters(self):
        return [*self.net.parameters(), *self.coefficients]

    def loss(self, **options):
        return ff.ResidualLoss(self.residuals, self.outputs, **options)

    def by_jet(self, net, backend="auto"):
        """The loss from `ff.jet`, with the residuals in eager torch."""
        total = 0
        for name, r in self.residuals.items():
            groups = r.points if isinstance(r.points, tuple) else [r.points]
            wanted = self.derivatives if name == "pde" else []
            jets = [ff.jet(net, x, backend=backend, derivatives=wanted) for x in groups]
            rows = r.function(r.points, *jets, *([] if r.data is None else [r.data]))
            total = total + r.weight * rows.square().sum() / len(rows)
        return total

    @torch.no_grad()
    def error(self, points=4096):
        """The largest relative L2 error of an output."""
        x = box(points, *self.bounds, seed=99).to(next(self.net.parameters()))
        truth = self.exact(x)
        return ((self.net(x) - truth).norm(dim=0) / truth.norm(dim=0)).max().item()


def grad(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def mse(r):
    return torch.mean(r**2)


def box(count, lo, hi, seed=0):
    generator = torch.Generator().manual_seed(seed)
    unit = torch.rand(max(2, round(count)), len(lo), generator=generator, device="cpu")
    lo, hi = torch.tensor(lo), torch.tensor(hi)
    return lo + (hi - lo) * unit.to(lo.device)


def walls(count, lo, hi, axes=None):
    """Points on the faces of a box across these axes."""
    x, axes = box(count, lo, hi, seed=1), list(axes or range(len(lo)))
    for face in range(2 * len(axes)):
        axis = axes[face // 2]
        x[face :: 2 * len(axes), axis] = (lo, hi)[face % 2][axis]
    return x


def start(count, lo, hi):
    return box(count, lo, [*hi[:-1], lo[-1]], seed=2)


def fit(points, values, weight=1.0):
    return ff.Residual(lambda x, j, data: j.value - data, points, weight=weight, data=values)


class Net(nn.Module):
    def __init__(self, widths, lo=None, hi=None, linear=nn.Linear):
        super().__init__()
        torch.manual_seed(len(widths))
        self.layers = nn.ModuleList(linear(m, n) for m, n in pairwise(widths))
        for layer in self.layers if linear is nn.Linear else ():
            nn.init.xavier_normal_(layer.weight)
            nn.init.normal_(layer.bias, std=0.01)
        self.scaled = lo is not None
        if self.scaled:
            self.register_buffer("lo", torch.tensor(lo))
            self.register_buffer("hi", torch.tensor(hi))

    def forward(self, x):
        h = 2.0 * (x - self.lo) / (self.hi - self.lo) - 1.0 if self.scaled else x
        for layer in self.layers[:-1]:
            h = torch.tanh(layer(h))
        return self.layers[-1](h)


def cole_hopf(p, nu=0.01 / PI):
    """Burgers' equation from -sin πx, by Gauss-Hermite quadrature."""
    z, w = (torch.tensor(a, device=p.device) for a in np.polynomial.hermite.hermgauss(150))
    y = p[:, :1].double() - (4 * nu * p[:, 1:].double()).sqrt() * z
    density = torch.softmax(w.log() - torch.cos(PI * y) / (2 * PI * nu), 1)
    return -(density * torch.sin(PI * y)).sum(1, keepdim=True).to(p)


def burgers(scale=1.0, inverse=False):
    bounds = [-1.0, 0.0], [1.0, 1.0]
    net, log_nu = Net([2, *[20] * 8, 1], *bounds), nn.Parameter(torch.tensor(-6.0))
    if inverse:
        inside = known = box(2000 * scale, *bounds)
    else:
        inside = box(10_000 * scale, *bounds)
        known = torch.cat([walls(100 * scale, *bounds, [0]), start(100 * scale, *bounds)])
    values = cole_hopf(known)

    def nu():
        return torch.exp(log_nu) if inverse else 0.01 / PI

    def nested(net):
        x, t = (column.clone().requires_grad_() for column in inside.split(1, 1))
        u = net(torch.cat([x, t], dim=1))
        u_t, u_x = grad(u, t), grad(u, x)
        return mse(u_t + u * u_x - nu() * grad(u_x, x)) + mse(net(known) - values)

    def pde(x, j):
        return j.d(1) + j.value * j.d(0) - nu() * j.d(0, 0)

    residuals = {"pde": ff.Residual(pde, inside), "data": fit(known, values)}
    return Pinn(net, nested, residuals, [(1,), (0, 0)], bounds, cole_hopf, 1, [log_nu] * inverse)


class Periodic(Net):
    def __init__(self, modes=5):
        super().__init__([2 * modes + 1, *[128] * 4, 1])
        self.register_buffer("k", PI * torch.arange(1.0, modes + 1))

    def forward(self, p):
        x, t = p[:, 0:1], p[:, 1:2]
        features = torch.cat([t, torch.cos(x * self.k), torch.sin(x * self.k)], dim=-1)
        return x**2 * torch.cos(PI * x) + t * super().forward(features)


def phase_field(x, j):
    return j.d(1) - 1e-4 * j.d(0, 0) + 5 * j.value**3 - 5 * j.value


def allen_cahn(scale=1.0):
    bounds, windows = ([-1.0, 0.0], [1.0, 1.0]), 16
    inside = box(windows * math.ceil(256 * scale), *bounds)
    inside = inside[inside[:, 1].argsort()]

    def causal(r):
        """Each window of time counts once the earlier ones are solved."""
        losses = r.detach().square().view(windows, -1).mean(1)
        weights = torch.exp(-0.1 * (losses.cumsum(0) - losses))
        return (weights.sqrt()[:, None] * r.view(windows, -1)).view(-1, 1)

    def nested(net):
        p = inside.clone().requires_grad_()
        u = net(p)
        du = grad(u, p)
        u_xx = grad(du[:, 0:1], p)[:, 0:1]
        return mse(causal(du[:, 1:2] - 1e-4 * u_xx + 5 * u**3 - 5 * u))

    def pde(x, j):
        return causal(phase_field(x, j))

    return Pinn(Periodic(), nested, {"pde": ff.Residual(pde, inside)}, [(1,), (0, 0)], bounds)


def kovasznay(scale=1.0):
    bounds, nu = ([-0.5, -0.5], [1.0, 1.5]), 1 / 20
    rate = 1 / (2 * nu) - math.sqrt(1 / (4 * nu**2) + 4 * PI**2)
    inside, edge = box(2601 * scale, *bounds), walls(400 * scale, *bounds)

    def exact(p):
        decay, angle = torch.exp(rate * p[:, 0]), 2 * PI * p[:, 1]
        v = rate / (2 * PI) * decay * angle.sin()
        return torch.stack([1 - decay * angle.cos(), v, (1 - decay**2) / 2], 1)

    values = exact(edge)

    def nested(net):
        x = inside.clone().requires_grad_()
        out = net(x)
        u, v, p = out[:, 0], out[:, 1], out[:, 2]
        du, dv, dp = grad(u, x), grad(v, x), grad(p, x)
        total = mse(du[:, 0] + dv[:, 1]) + 3 * mse(net(edge) - values)
        for i, d in enumerate((du, dv)):
            laplacian = grad(d[:, 0], x)[:, 0] + grad(d[:, 1], x)[:, 1]
            total = total + mse(u * d[:, 0] + v * d[:, 1] + dp[:, i] - nu * laplacian)
        return total

    def pde(x, j):
        u, v, _ = j.value.split(1, 1)
        transport = u * j.d(0) + v * j.d(1) - nu * (j.d(0, 0) + j.d(1, 1))
        divergence = j.d(0)[:, :1] + j.d(1)[:, 1:2]
        return torch.cat([transport[:, :2] + j.first[:, 2], divergence], 1)

    residuals = {"pde": ff.Residual(pde, inside), "walls": fit(edge, values)}
    return Pinn(Net([2, *[50] * 4, 3]), nested, residuals, [(0, 0), (1, 1)], bounds, exact, 3)


class Fourier(Net):
    def __init__(self):
        super().__init__([64, 64, 64, 64, 1])
        self.register_buffer("B", torch.randn(2, 32))

    def forward(self, x):
        angles = 2 * PI * x @ self.B
        return super().forward(torch.cat([angles.sin(), angles.cos()], -1))


class Siren(nn.Module):
    def __init__(self, widths=(2, 64, 64, 64, 1), omega=6.0):
        super().__init__()
        torch.manual_seed(0)
        self.omega = omega
        self.layers = nn.ModuleList(nn.Linear(m, n) for m, n in pairwise(widths))
        for layer in self.layers[1:]:
            bound = math.sqrt(6 / layer.in_features) / omega
            nn.init.uniform_(layer.weight, -bound, bound)

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = torch.sin(self.omega * layer(x))
        return self.layers[-1](x)


class Factorised(nn.Module):
    """Random weight factorisation: W = diag(exp s) V."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.s = nn.Parameter(0.5 + 0.1 * torch.randn(outputs, 1))
        self.v = nn.Parameter(nn.init.xavier_normal_(torch.empty(outputs, inputs)))
        self.bias = nn.Parameter(0.01 * torch.randn(outputs))

    def forward(self, x):
        return nn.functional.linear(x, self.s.exp() * self.v, self.bias)


def laplace(net, inside, edge, exact, source, bounds, shift=0.0, weight=1.0):
    """Δu + shift·u = source, with u given on the walls."""
    f, values, axes = source(inside), exact(edge), range(inside.shape[1])

    def nested(net):
        x = inside.clone().requires_grad_()
        u = net(x)
        du = grad(u, x)
        laplacian = sum(grad(du[:, i], x)[:, i : i + 1] for i in axes)
        return mse(laplacian + shift * u - f) + weight * mse(net(edge) - values)

    def pde(x, j, f):
        return sum(j.d(i, i) for i in axes) + shift * j.value - f

    residuals = {"pde": ff.Residual(pde, inside, data=f), "walls": fit(edge, values, weight)}
    return Pinn(net, nested, residuals, [(i, i) for i in axes], bounds, exact)


def helmholtz(make, scale=1.0):
    bounds = [-1.0, -1.0], [1.0, 1.0]

    def exact(x):
        return torch.sin(PI * x[:, :1]) * torch.sin(4 * PI * x[:, 1:])

    inside, edge = box(4096 * scale, *bounds), walls(400 * scale, *bounds)
    return laplace(
        make(), inside, edge, exact, lambda x: (1 - 17 * PI**2) * exact(x), bounds, 1, 100
    )


def poisson(dimension, scale=1.0):
    bounds = [0.0] * dimension, [1.0] * dimension

    def exact(x):
        return torch.sin(PI * x).mean(1, keepdim=True)

    inside, edge = box(3000 * scale, *bounds), walls(500 * scale, *bounds)
    net = Net([dimension, *[100] * 5, 1])
    return laplace(net, inside, edge, exact, lambda x: -(PI**2) * exact(x), bounds)


def kdv(scale=1.0):
    bounds = [-1.0, 0.0], [1.0, 1.0]
    inside, first = box(5000 * scale, *bounds), start(200 * scale, *bounds)
    left, right = (box(200 * scale, [end, 0.0], [end, 1.0], seed=3) for end in (-1.0, 1.0))
    values = torch.cos(PI * first[:, :1])

    def slope(u, p):
        return grad(u, p)[:, :1]

    def nested(net):
        p, a, b = (x.clone().requires_grad_() for x in (inside, left, right))
        u, u_a, u_b = net(p), net(a), net(b)
        u_x, u_t = grad(u, p).split(1, 1)
        ends = mse(u_a - u_b) + mse(slope(u_a, a) - slope(u_b, b))
        r = u_t + u * u_x + 0.0025 * slope(slope(u_x, p), p)
        return mse(r) + ends + mse(net(first) - values)

    def pde(x, j):
        return j.d(1) + j.value * j.d(0) + 0.0025 * j.d(0, 0, 0)

    def ends(x, a, b):
        return torch.cat([a.value - b.value, a.d(0) - b.d(0)], 1)

    residuals = {
        "pde": ff.Residual(pde, inside),
        "ends": ff.Residual(ends, (left, right)),
        "initial": fit(first, values),
    }
    return Pinn(Net([2, *[50] * 4, 1]), nested, residuals, [(1,), (0, 0, 0)], bounds)


class Gated(nn.Module):
    """The modified MLP: each layer's output mixes two encodings of the input."""

    def __init__(self, inputs=2, width=64, depth=4):
        super().__init__()
        torch.manual_seed(0)
        self.u, self.v = nn.Linear(inputs, width), nn.Linear(inputs, width)
        self.gates = nn.ModuleList(nn.Linear(width if i else inputs, width) for i in range(depth))
        self.out, self.activation = nn.Linear(width, 1), nn.Tanh()

    def forward(self, x):
        u, v = self.activation(self.u(x)), self.activation(self.v(x))
        for gate in self.gates:
            z = self.activation(gate(x))
            x = (1 - z) * u + z * v
        return self.out(x)


def kuramoto_sivashinsky(scale=1.0):
    bounds = [-1.0, 0.0], [1.0, 0.1]
    inside, first = box(4096 * scale, *bounds), start(256 * scale, *bounds)
    values = -torch.sin(PI * first[:, :1])

    def nested(net):
        p = inside.clone().requires_grad_()
        u = net(p)
        du = grad(u, p)
        d = [u, du[:, :1]]
        for _ in range(3):
            d.append(grad(d[-1], p)[:, :1])
        return mse(du[:, 1:] + 5 * u * d[1] + 0.5 * d[2] + 0.005 * d[4]) + mse(net(first) - values)

    def pde(x, j):
        return j.d(1) + 5 * j.value * j.d(0) + 0.5 * j.d(0, 0) + 0.005 * j.d(0, 0, 0, 0)

    residuals = {"pde": ff.Residual(pde, inside), "initial": fit(first, values)}
    return Pinn(Gated(), nested, residuals, [(1,), (0, 0, 0, 0)], bounds)


def plate(scale=1.0):
    bounds = [0.0, 0.0], [1.0, 1.0]
    inside, edge = box(2500 * scale, *bounds), walls(400 * scale, *bounds)
    normals = (edge == 1).to(edge) - (edge == 0).to(edge)

    def laplacian(u, x):
        du = grad(u, x)
        return grad(du[:, 0], x)[:, 0] + grad(du[:, 1], x)[:, 1]

    def nested(net):
        x, y = inside.clone().requires_grad_(), edge.clone().requires_grad_()
        w = net(y)
        clamped = mse(w) + mse((grad(w, y) * normals).sum(1))
        return mse(laplacian(laplacian(net(x), x), x) - 1) + 100 * clamped

    def pde(x, j):
        return j.d(0, 0, 0, 0) + 2 * j.d(0, 0, 1, 1) + j.d(1, 1, 1, 1) - 1

    def clamp(x, j, n):
        return torch.stack([j.value[:, 0], (j.first[:, 0] * n).sum(1)], 1)

    residuals = {
        "pde": ff.Residual(pde, inside),
        "edge": ff.Residual(clamp, edge, weight=100, data=normals),
    }
    derivatives = [(0, 0, 0, 0), (0, 0, 1, 1), (1, 1, 1, 1)]
    return Pinn(Net([2, *[50] * 4, 1]), nested, residuals, derivatives, bounds)


class TwoFields(nn.Module):
    def __init__(self):
        super().__init__()
        self.u, self.k = Net([2, 50, 50, 50, 1]), Net([2, 20, 20, 1])

    def forward(self, x):
        return torch.cat([self.u(x), nn.functional.softplus(self.k(x))], dim=1)


def conductivity(scale=1.0):
    """-div(k ∇u) = f, with u measured inside and k known on the walls."""
    bounds = [0.0, 0.0], [1.0, 1.0]
    inside, edge = box(4096 * scale, *bounds), walls(200 * scale, *bounds)
    probes = box(500 * scale, *bounds, seed=4)

    def exact(x):
        return torch.stack([torch.sin(PI * x).prod(1), 1 + x[:, 0] ** 2 + x[:, 1]], 1)

    def divergence(out, x):
        flux = out[:, 1:] * grad(out[:, 0], x)
        return grad(flux[:, 0], x)[:, 0] + grad(flux[:, 1], x)[:, 1]

    x = inside.clone().requires_grad_()
    f, measured, values = -divergence(exact(x), x).detach(), exact(probes)[:, 0], exact(edge)

    def nested(net):
        x = inside.clone().requires_grad_()
        data = mse(net(probes)[:, 0] - measured) + 2 * mse(net(edge) - values)
        return mse(divergence(net(x), x) + f) + data

    def pde(x, j, f):
        laplacian = (j.d(0, 0) + j.d(1, 1))[:, 0]
        return j.value[:, 1] * laplacian + (j.first[:, 0] * j.first[:, 1]).sum(1) + f

    residuals = {
        "pde": ff.Residual(pde, inside, data=f),
        "probes": ff.Residual(lambda x, j, u: j.value[:, 0] - u, probes, data=measured),
        "walls": fit(edge, values),
    }
    return Pinn(TwoFields(), nested, residuals, [(0, 0), (1, 1)], bounds, exact, 2)


PINNS = {
    "N1": burgers,
    "N2": partial(burgers, inverse=True),
    "N3": allen_cahn,
    "N4": kovasznay,
    "N5-fourier": partial(helmholtz, Fourier),
    "N5-siren": partial(helmholtz, Siren),
    "N5-factorised": partial(helmholtz, lambda: Net([2, 64, 64, 64, 1], linear=Factorised)),
    "N6": kdv,
    "N7-gated": kuramoto_sivashinsky,
    "N7-plate": plate,
    "N8-2": partial(poisson, 2),
    "N8-5": partial(poisson, 5),
    "N8-20": partial(poisson, 20),
    "N9": conductivity,
}
