"""A loss keeps torch's promises: every kind of derivative of it is right."""

import pytest
import torch
from cases import SQUARE
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacfwd, vmap
from torch.nn.utils import parametrizations, parametrize, prune

import fosls_fast as ff
from fosls_fast._kernels import Layers

pytestmark = pytest.mark.filterwarnings("ignore:fosls_fast runs on its slower")

INSIDE = ff.sample(SQUARE, 20)
ROD = ff.Interval(0, 1)


def burgers(x, j):
    return j.d(1) + j.value * j.d(0) - 0.1 * j.d(0, 0)


LOSSES = {
    "linear": lambda: ff.FoslsLoss(ff.Diffusion(ROD, 2, 1, boundary=ff.Dirichlet(0)), 20),
    "radiating": lambda: ff.FoslsLoss(ff.Diffusion(ROD, 2, 5e4, boundary=ff.Radiation(1, 300)), 20),
    "nonlinear": lambda: ff.FoslsLoss(
        ff.Diffusion(ROD, 2, ff.Nonlinear(lambda _, u: 9 * u.sin() + 9), boundary=ff.Dirichlet(0)),
        20,
    ),
    "own": lambda: ff.ResidualLoss({"r": ff.Residual(burgers, INSIDE)}),
}


class Bound(nn.Module):
    def __init__(self, loss, net):
        super().__init__()
        self.loss, self.net = loss, net

    def forward(self):
        return self.loss(self.net)


@pytest.fixture(params=LOSSES)
def case(request, net_for):
    """A fresh loss as a function of a weight matrix, that matrix, and a direction."""
    loss = LOSSES[request.param]()
    bound = Bound(loss, net_for(loss, 6, 6))
    weight = bound.net[2].weight.detach()
    return lambda w: functional_call(bound, {"net.2.weight": w}), weight, torch.randn_like(weight)


def slope(f, w, **options):
    w = w if w.requires_grad else w.clone().requires_grad_()
    return torch.autograd.grad(f(w), w, **options)[0]


def test_hessian_vector_products(case):
    f, w, v = case
    product = slope(lambda w: (slope(f, w, create_graph=True) * v).sum(), w)
    difference = (slope(f, w + 1e-5 * v) - slope(f, w - 1e-5 * v)) / 2e-5
    assert (product - difference).norm() < 1e-6 * difference.norm()


def test_forward_mode(case):
    f, w, v = case
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(w, v))).tangent
    torch.testing.assert_close(tangent, (slope(f, w) * v).sum())


@pytest.mark.parametrize("transform", [grad, jacfwd])
def test_a_first_call_inside_a_transform_leaves_the_loss_whole(case, transform):
    f, w, _ = case
    torch.testing.assert_close(transform(f)(w), slope(f, w))


def test_a_batch_of_cotangents(case):
    f, w, _ = case
    scales = torch.tensor([1.0, -2.0]).double()
    both = slope(f, w, grad_outputs=scales, is_grads_batched=True)
    torch.testing.assert_close(both, scales[:, None, None] * slope(f, w))


@pytest.mark.parametrize("name", ["linear", "own"])
def test_vmap_over_an_ensemble(name, net_for):
    loss = LOSSES[name]()
    nets = [Bound(loss, net_for(loss, 6, seed=seed)) for seed in range(3)]
    stacked, _ = torch.func.stack_module_state(nets)
    values = vmap(lambda p: functional_call(nets[0], p))(stacked)
    torch.testing.assert_close(values, torch.stack([net() for net in nets]))


@pytest.mark.parametrize("derivatives", [None, [(0, 0)]])
def test_transforms_of_a_jet(derivatives):
    net, x = ff.MLP([2, 6, 1]).double(), INSIDE[:6]

    def bend(x):
        return ff.jet(net, x, [(0, 0)], derivatives=derivatives).second

    torch.testing.assert_close(vmap(bend)(x.view(2, 3, 2)).flatten(0, 1), bend(x))
    exact = torch.autograd.functional.jacobian(bend, x)
    torch.testing.assert_close(jacfwd(bend)(x), exact)
    torch.testing.assert_close(torch.autograd.functional.jacobian(bend, x, vectorize=True), exact)


@pytest.mark.parametrize("linear", [None, True])
def test_another_default_device(linear):
    net = ff.MLP([2, 6, 1]).double()

    def run():
        residual = ff.Residual(lambda x, j: j.d(0, 0) - x[:, :1], INSIDE, [(0, 0)], linear=linear)
        loss = ff.ResidualLoss({"r": residual})
        first = ff.jet(net, INSIDE.numpy(), [(0, 1)]).first
        return first, loss.terms(net), torch.autograd.grad(loss(net), net[0].weight)

    with torch.device("meta"):
        actual = run()
    torch.testing.assert_close(actual, run())


class Doubled(nn.Sequential):
    def __call__(self, x):
        return 2 * super().__call__(x)


def check_reproduced(net):
    x = INSIDE.clone().requires_grad_()
    (u_x, _) = torch.autograd.grad(net(x).sum(), x)[0].T
    torch.testing.assert_close(ff.jet(net, x).first[:, 0, 0], u_x)
    loss = ff.ResidualLoss({"r": ff.Residual(lambda x, j: j.d(0), INSIDE, linear=True)})
    torch.testing.assert_close(loss(net), u_x.square().mean())


def test_a_network_with_its_own_call():
    check_reproduced(Doubled(*ff.MLP([2, 6, 1])).double())


def test_a_network_under_a_global_hook():
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, out: out.sin()):
        check_reproduced(ff.MLP([2, 6, 1]).double())


def test_layers_that_were_pruned_or_parametrised():
    net = ff.MLP([2, 6, 1]).double()
    prune.l1_unstructured(net[0], "weight", 0.5)
    parametrizations.weight_norm(net[2])
    check_reproduced(net)
    prune.remove(net[0], "weight")
    parametrize.remove_parametrizations(net[2], "weight")
    assert Layers.of(net)
    check_reproduced(net)
