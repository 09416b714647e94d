"""What each of two ranks runs for `test_ranks.py`: python ranks.py FOLDER RANK."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.autograd import forward_ad

import fosls_fast as ff


def run(wrap=lambda net: net, seed=0):
    """The loss, its terms, its gradient and a short history, for a nonlinear problem."""
    sides = {"xmin": ff.Dirichlet(1), "xmax": ff.Radiation(1, 300)}
    loss = ff.FoslsLoss(ff.Diffusion(ff.Interval(0, 1), 2, 500, boundary=sides), 101, 2)
    torch.manual_seed(seed)
    net = wrap(ff.MLP([loss.inputs, 8, 8, loss.outputs]).double())
    (3 * loss(net)).backward()
    gradients = [p.grad for p in net.parameters()]
    if seed == 0:  # one rank alone may look at another network, such as its best so far
        loss.solution(ff.MLP([loss.inputs, 4, loss.outputs]))
    return loss(net), loss.terms(net), gradients, ff.train(net, loss, 4).losses


def sketched():
    """The parameters and history after training a network that is too large for exact steps."""
    loss = ff.FoslsLoss(ff.Diffusion(ff.Interval(0, 1), 2, 5, boundary=ff.Dirichlet(1)), 999, 2)
    net = ff.MLP([loss.inputs, 64, 64, loss.outputs])
    return ff.train(net, loss, 20, max_seconds=1e3).losses, net.state_dict()


def curvature():
    """How often a hook ran, the gradient, a Hessian-vector product and a forward derivative."""
    torch.manual_seed(0)
    net, c = ff.MLP([1, 8, 1]).double(), torch.ones(()).double().requires_grad_()
    residuals = {
        "own": ff.Residual(lambda x, j: j.d(0) - c * j.value.cumsum(0) ** 2, POINTS),
        "local": ff.Residual(lambda x, j: j.d(0, 0) - c * j.value**2, POINTS),
        "one": ff.Residual(lambda x, j: j.value - 1, POINTS[:1], linear=True),
    }
    loss, parameters, calls = ff.ResidualLoss(residuals), [*net.parameters(), c], []
    with net[0].weight.register_hook(calls.append):
        loss(net).backward()
    slopes = torch.autograd.grad(loss(net) ** 2, parameters, create_graph=True)
    product = torch.autograd.grad(sum(slope.sum() for slope in slopes), parameters)
    with forward_ad.dual_level():
        c = forward_ad.make_dual(c, torch.ones_like(c))
        tangent = forward_ad.unpack_dual(loss(net)).tangent
    return len(calls), [p.grad for p in parameters], product, tangent


def jet_gradient(x, wrap=lambda module: module):
    class Laplacian(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = ff.MLP([1, 8, 1]).double()

        def forward(self, x):
            return ff.jet(self.net, x, second=[(0, 0)]).second

    torch.manual_seed(0)
    module = wrap(Laplacian())
    module(x).square().mean().backward()
    return [p.grad for p in module.parameters()]


POINTS = torch.linspace(0, 1, 20, dtype=torch.float64)[:, None]

if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    parallel = torch.nn.parallel.DistributedDataParallel
    results = run(seed=rank), run(parallel), jet_gradient(POINTS.chunk(2)[rank], parallel)
    torch.save((*results, curvature()), folder / f"{rank}.pt")
    torch.save(sketched(), folder / f"sketched{rank}.pt")
    dist.barrier()
    if rank == 1:
        os._exit(0)
    run()  # its partner is gone
