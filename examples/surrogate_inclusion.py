"""One model of a plate with an insert of any conductivity, and a design found by autograd."""

import torch

import fosls_fast as ff


def plate(k):
    insert = ff.Material(ff.Disk([0.5, 0.5], 0.3), conductivity=k)
    sides = {"xmin": ff.Neumann(100), "xmax": ff.Dirichlet(300), "rest": ff.Neumann(0)}
    return ff.Diffusion(ff.Box([0, 0], [1, 1]), 1, boundary=sides, materials=[insert])


model = ff.surrogate(plate, {"k": (1e-3, 1e3)})
print(model, "from", model.solves, "solves")

# Which insert holds the middle of the heated side at 370 K? Newton's method in log k.
hot, log_k = [0, 0.5], torch.zeros((), dtype=torch.float64, requires_grad=True)
for _ in range(5):
    excess = model(hot, k=log_k.exp())[0] - 370
    log_k = (log_k - excess / torch.autograd.grad(excess, log_k)[0]).detach().requires_grad_()
k = log_k.exp().item()
print(f"k = {k:.4f}, where a direct solve gives {ff.solve(plate(k))(hot).item():.3f} K")
