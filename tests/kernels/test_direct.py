"""A loss's own `backward` is the autograd engine's in all that a program can see."""

import io

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from fosls_fast._kernels import Layers, backend_info, direct, squares

from .truth import shaped_case

pytestmark = pytest.mark.skipif(backend_info()["backend"] != "fused", reason="needs the extension")


@pytest.fixture
def case():
    return shaped_case([2, 5, 5, 5, 1], 9)


def loss_of(case):
    return squares(case.layers, [case.batch], "fused")


def test_a_plain_backward_skips_the_engine(case, monkeypatch):
    monkeypatch.setattr(torch.autograd, "backward", None)
    loss_of(case).backward()
    assert all(parameter.grad.any() for parameter in case.net.parameters())


def test_a_backward_on_another_stream_takes_the_engine(case, monkeypatch):
    loss, calls = loss_of(case), []
    monkeypatch.setattr(direct, "_current_stream", lambda like: 7)
    monkeypatch.setattr(torch.autograd, "backward", lambda root, *_, **__: calls.append(root))
    loss.backward()
    assert len(calls) == 1


def plain(case, backward, seen):
    backward(loss_of(case))
    for parameter in case.net.parameters():
        parameter.grad.detach_()  # which a view refuses


def kept(case, backward, seen):
    backward(loss := loss_of(case))
    memory = StorageWeakRef(case.net[0].weight.grad.untyped_storage())
    case.net.zero_grad()
    assert memory.expired() and loss > 0


def accumulated(case, backward, seen):
    for _ in range(3):
        backward(loss_of(case))
        seen.append(case.net[0].weight.grad.clone())
        torch.nn.utils.clip_grad_norm_(case.net.parameters(), 0.1)


def retained(case, backward, seen):
    loss = loss_of(case)
    backward(loss, retain_graph=True)
    case.net[0].weight.grad.zero_()
    backward(loss)


def twice(case, backward, seen):
    loss = loss_of(case)
    backward(loss)
    for again in (loss, 2 * loss):
        with pytest.raises(RuntimeError, match="second time"):
            backward(again)


def stale(case, backward, seen):
    loss = loss_of(case)
    case.net[0].weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        backward(loss)


def weighted(case, backward, seen):
    backward(loss_of(case), torch.tensor(3.0))
    backward(loss_of(case), inputs=[case.net[0].bias])


def changed_in_place(case, backward, seen):
    loss = loss_of(case)
    loss += case.net[0].weight.sum()
    backward(loss)


def tied_frozen_and_transposed(case, backward, seen):
    case.net[2].weight = case.net[4].weight
    case.net[0].bias.requires_grad_(False)
    backward(loss_of(case))
    case.net[0].weight = torch.nn.Parameter(case.net[0].weight.detach().T.contiguous().T)
    backward(loss_of(case))
    seen.append(torch.tensor(case.net[0].weight.grad.stride()))


def checkpointed_or_offloaded(case, backward, seen):
    backward(checkpoint(lambda: loss_of(case), use_reentrant=False))
    for pack in (torch.clone, torch.detach, lambda tensor: tensor):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss = loss_of(case)
        backward(loss)


def computed_weights(case, backward, seen):
    layers = case.layers
    layers = Layers([2 * weight for weight in layers.weights], layers.biases, layers.activations)
    backward(squares(layers, [case.batch], "fused"))


def hooked_parameter(case, backward, seen):
    case.net[0].weight.register_hook(lambda gradient: 2 * gradient)
    backward(loss_of(case))


def hooked_after_accumulation(case, backward, seen):
    case.net[0].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    backward(loss_of(case))


def hooked_accumulator(case, backward, seen):
    node = torch.autograd.graph.get_gradient_edge(case.net[2].bias).node
    node.register_prehook(lambda gradients: (2 * gradients[0],))
    backward(loss_of(case))


def hooked_loss(case, backward, seen):
    losses = [loss_of(case) for _ in range(3)]
    losses[0].register_hook(lambda gradient: 2 * gradient)
    losses[1].grad_fn.register_prehook(lambda gradients: (4 * gradients[0],))
    losses[2].retain_grad()
    for loss in losses:
        backward(loss)
    seen.append(losses[2].grad)


PROGRAMS = [plain, kept, accumulated, retained, twice, stale, weighted, changed_in_place]
PROGRAMS += [tied_frozen_and_transposed, hooked_parameter, hooked_after_accumulation]
PROGRAMS += [hooked_accumulator, hooked_loss, checkpointed_or_offloaded, computed_weights]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_sees_what_the_engine_would_give(case, program):
    def outcome(backward):
        copy, seen = case.to(), []
        program(copy, backward, seen)
        return seen, [parameter.grad for parameter in copy.net.parameters()]

    own = outcome(lambda loss, *arguments, **options: loss.backward(*arguments, **options))
    torch.testing.assert_close(own, outcome(torch.Tensor.backward))


def test_it_prints_saves_and_computes_as_a_tensor(case):
    loss, file = loss_of(case), io.BytesIO()
    assert f"{loss:.3e}" == f"{loss.item():.3e}"
    assert repr(loss).startswith("tensor(") and "grad_fn" in repr(loss)
    torch.save({"loss": loss}, file)
    file.seek(0)
    assert torch.load(file)["loss"] == loss
    assert {type(x) for x in (loss + 1, loss.detach(), torch.stack([loss]))} == {torch.Tensor}
    assert torch.compile(lambda x: 2 * x, backend="eager", fullgraph=True)(loss) == 2 * loss
