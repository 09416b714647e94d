"""Which CUDA kernels run a call, and the check that each variant passes before its first use."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import reference
from .batch import Batch, Seeds
from .compiler import graph
from .compiler.reference import evaluate
from .compiler.schedule import Sink, formula, schedule
from .network import Layers

# As in csrc/cuda/job.cuh.
MOST_LAYERS, MOST_STREAMS, MOST_PRODUCTS = 100, 256, 256
# As in csrc/cuda/interpreter.cuh.
MOST_UNIFORMS, MOST_ARRAYS = 384, 16

# Compute capabilities whose tensor cores multiply TF32 over three times as fast as FMAs do float32.
# On the others, GeForce cards among them, three TF32 products would be slower than one by FMAs.
_FAST_TENSOR_CORES = {(8, 0), (9, 0), (10, 0), (10, 3)}

# Between them these networks use every activation, and every way to hold a tile: in the registers
# of one or two copies of the network, in shared memory with a stash, and in global memory. ReLU
# comes first, where rounding to TF32 cannot move a point across its kink.
_TRIALS = (
    ([3, 80, 33, 17, 36, 9, 20, 8, 2], "relu tanh sin sigmoid silu gelu softplus"),
    ([3, 20, 9, 2], "tanh tanh"),
    ([3, 9, 900, 2], "sin tanh"),
)


class Variant(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    engine: str  # "fma", "mma" (tensor cores) or "wgmma" (those of compute capability 9.0)
    tf32: bool = False  # one TF32 term to a product, not three
    programs: bool = False  # the interpreter, not the kernels for perceptrons

    def __str__(self) -> str:
        kernel = f"{'programs by ' * self.programs}{self.engine}{' in TF32' * self.tf32}"
        return f"{kernel} for {self.dtype} on {self.device}"


def excess(layers: Layers, jets: Sequence[Seeds]) -> str | None:
    """Which limit of the CUDA kernels a call is past."""
    if len(layers.weights) > MOST_LAYERS:
        return f"on CUDA they take at most {MOST_LAYERS} linear layers"
    for seeds in jets:
        if seeds.streams.shape[1] > MOST_STREAMS or len(seeds.products) > MOST_PRODUCTS:
            return f"on CUDA they take at most {MOST_STREAMS} streams and {MOST_PRODUCTS} products"
    return None


def side_by_side_on_card(jobs: Sequence[Callable[[], None]]) -> None:
    """Queue each job on a stream of its own. In a graph that costs the host nothing."""
    main = torch.cuda.current_stream()
    streams = [torch.cuda.Stream() for _ in jobs]
    for stream in streams:
        stream.wait_stream(main)
    for stream, job in zip(streams, jobs, strict=True):
        with torch.cuda.stream(stream):
            job()
    for stream in streams:
        main.wait_stream(stream)


def waits_for_card(work: Callable[[], object]) -> bool:
    """Whether `work` makes the host wait once it has run before, which a graph cannot capture."""
    work()
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


class Cards:
    """The CUDA side of the extension `native`, with the verdict on each variant tried so far."""

    def __init__(self, native: Any) -> None:
        self.native = native
        self.built = native is not None and "cuda_fma" in native.backends()
        self.hopper = self.built and "cuda_wgmma" in native.backends()
        self.forced = os.environ.get("FOSLS_FAST_CUDA_ENGINE", "")
        self.verdicts: dict[Variant, str | None] = {}
        self._capabilities: dict[torch.device, tuple[int, int]] = {}

    def obstacle(
        self, device: torch.device, dtype: torch.dtype, programs: bool = False
    ) -> str | None:
        """Why the kernels cannot take tensors of this kind."""
        if not self.built:
            return "they were built without CUDA; reinstall with nvcc 12.1 or later on the PATH"
        if self.forced not in ("", "fma", "mma"):
            return f"FOSLS_FAST_CUDA_ENGINE is {self.forced!r}, not 'fma' or 'mma'"
        # A graph that is being traced cannot hold the check; `target` makes it when the graph runs.
        if torch.compiler.is_compiling():
            return None
        return self._verdict(self.variant(device, dtype, programs))

    def target(self, like: Tensor, programs: bool = False) -> tuple[Any, ...]:
        """Where the extension is to run: see `Target` in csrc/bindings.cpp."""
        variant = self.variant(like.device, like.dtype, programs)
        if refusal := self._verdict(variant):
            raise RuntimeError(f"the fused kernels cannot run: {refusal}. Pass backend='reference'")
        return _target(variant)

    def variant(self, device: torch.device, dtype: torch.dtype, programs: bool = False) -> Variant:
        if device not in self._capabilities:
            self._capabilities[device] = torch.cuda.get_device_capability(device)
        capability = self._capabilities[device]
        if self.forced == "fma" or capability < (8, 0):
            return Variant(device, dtype, "fma", False, programs)
        single = dtype == torch.float32
        tf32 = single and torch.backends.cuda.matmul.fp32_precision == "tf32"
        if single and self.hopper and capability == (9, 0) and not (self.forced or programs):
            return Variant(device, dtype, "wgmma", tf32)
        tensor_cores = tf32 or self.forced == "mma" or capability in _FAST_TENSOR_CORES
        return Variant(device, dtype, "mma" if tensor_cores else "fma", tf32, programs)

    def _verdict(self, variant: Variant) -> str | None:
        if variant not in self.verdicts:
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "the fused kernels check themselves at first use, which a CUDA graph cannot "
                    "capture; run one step before capturing"
                )
            # A new thread is free of the caller's autograd, autocast and dispatch modes.
            with ThreadPoolExecutor(1) as thread:
                self.verdicts[variant] = thread.submit(_check, self.native, variant).result()
        return self.verdicts[variant]


def _target(variant: Variant) -> tuple[Any, ...]:
    # torch's allocator orders the workspace's reuse by stream, and keeps it for a captured graph.
    allocate = partial(torch.empty, dtype=torch.uint8, device=variant.device)
    stream = torch._C._cuda_getCurrentRawStream(variant.device.index)
    return f"cuda_{variant.engine}", allocate, 1, stream, variant.tf32


def upload(program: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A program's image on a device. It goes as `dtype`, like every tensor of a call."""
    return torch.frombuffer(bytearray(program.image()), dtype=dtype).to(device, copy=True)


@torch.no_grad()
def _check(native: Any, variant: Variant) -> str | None:
    """How `variant` fails on small problems, against the reference in float64 on the CPU."""
    tolerance = 0.02 if variant.tf32 else 256 * torch.finfo(variant.dtype).eps
    try:
        trials = [_results(native, variant, *_draw(w, names.split())) for w, names in _TRIALS]
        results = _program_results(native, variant) if variant.programs else chain(*trials)
        for name, got, wanted in results:
            error = float((got.cpu().double() - wanted).norm() / wanted.norm())
            if not error <= tolerance:
                return (
                    f"in a trial of {variant}, the {name} was off by {error:.1e}; "
                    "FOSLS_FAST_CUDA_ENGINE=mma or fma selects other kernels"
                )
    except RuntimeError as error:
        if not str(error).startswith("CUDA failed"):  # torch's own, such as a lack of memory
            raise
        return f"in a trial of {variant}, {error}; check the driver and TORCH_CUDA_ARCH_LIST"
    return None


def _draw(widths: list[int], activations: list[str]) -> tuple[Layers, Batch]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, scale: float = 1) -> Tensor:
        return (scale * torch.randn(shape, generator=generator, dtype=torch.float32)).double()

    weights = [normal(m, k, scale=k**-0.5) for k, m in pairwise(widths)]
    layers = Layers(weights, [normal(m) for m in widths[1:]], activations)
    seeds = Seeds(normal(13, 5, widths[0]), 2, ((3, 1, 1), (4, 1, 2), (4, 2, 2)), normal(13, 3))
    return layers, Batch(seeds, normal(13, 2, 5, widths[-1]), normal(13, 2))


def _results(
    native: Any, variant: Variant, layers: Layers, batch: Batch
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The name of each result, the kernels' value and the reference's."""
    device, dtype = variant.device, variant.dtype
    target, wanted, plan = _target(variant), [True] * len(layers.tensors), batch.seeds.plan
    tensors = [tensor.to(device, dtype) for tensor in layers.tensors]
    moved = batch.to(dtype, device)
    rows = [moved.seeds.streams, moved.seeds.coefficients, moved.a, moved.b]

    def blank(like: Tensor) -> Tensor:
        return torch.full(like.shape, torch.nan, dtype=dtype, device=device)

    streams = reference.jet_forward(layers, batch.seeds)
    out = blank(streams)
    native.jet_forward(target, tensors, layers.codes, *rows[:2], plan, out)
    yield "jet", out, streams

    r, matrix = reference.jacobian(layers, batch, wanted)
    got = blank(r), blank(matrix)
    native.jacobian(target, tensors, layers.codes, wanted, rows, plan, *got)
    yield from zip(("residual", "Jacobian"), got, (r, matrix), strict=True)

    with torch.enable_grad():
        seeds = replace(batch.seeds, streams=batch.seeds.streams.clone().requires_grad_())
        (pulled,) = torch.autograd.grad(
            reference.jet_forward(layers, seeds), seeds.streams, batch.a[:, 0]
        )
    got, cotangent = (blank(matrix[0, 0]), blank(pulled)), moved.a[:, 0].contiguous()
    native.jet_backward(target, tensors, layers.codes, wanted, *rows[:2], plan, cotangent, *got)
    yield from zip(("backward", "input gradient"), got, (matrix[:, 0].sum(0), pulled), strict=True)

    # A formula for the loss softplus(Σ a · jet), with that sum as an extra result.
    a, size = batch.a[:, 0].flatten(1), streams[0].numel()
    given = [graph.make("input", data=(0, 0, i)) for i in range(2 * size)]
    total = graph.add_all(z * c for z, c in zip(given[:size], given[size:], strict=True))
    loss = graph.function("softplus", total)
    slopes = [graph.function("sigmoid", total) * c for c in given[size:]]
    program = native.Program(*formula(given, [*slopes, loss, total]))
    totals = (a * streams.flatten(1)).sum(1)
    exact = [totals[:, None], totals.exp().log1p().sum(), totals.sigmoid() @ matrix[:, 0]]
    exact.append(totals.sigmoid()[:, None, None] * pulled)
    own, code = [*map(blank, exact)], (program, upload(program, device, dtype))
    arguments = *rows[:2], plan, *code, a.to(device, dtype)
    native.formula_and_gradient(target, tensors, layers.codes, wanted, *arguments, *own)
    names = "formula", "formula's sum", "formula's gradient", "formula's input gradient"
    yield from zip(names, own, exact, strict=True)

    # With enough copies of the batch, each block adds several tiles to its sums.
    narrow = all(len(weight) < 100 for weight in layers.weights)  # wide ones would need much memory
    copies = 4 * torch.cuda.get_device_properties(device).multi_processor_count if narrow else 2
    many = [None if tensor is None else torch.cat([tensor] * copies) for tensor in rows]
    sums = copies * r.square().sum(), 2 * copies * torch.einsum("nr,nrp->p", r, matrix)
    got = blank(sums[0]), blank(sums[1])
    native.loss_and_gradient(target, tensors, layers.codes, wanted, many, plan, *got)
    yield from zip(("loss", "gradient"), got, sums, strict=True)


def _program_results(native: Any, variant: Variant) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The same for a program that takes every kind of step."""
    device, dtype = variant.device, variant.dtype
    layers, batch = _draw([2, 37, 37], ["tanh"])
    x = batch.seeds.streams.flatten(0, 1)
    h = graph.concat([graph.make("input", data=(0, 0, i)) for i in range(2)], [1, 1])
    h = graph.linear(graph.Matrix(0, 0, 37, 2, False), h) + graph.make("uniform", (), (1, 0), 37)
    h = graph.function("tanh", h)
    g = graph.function("sin", graph.linear(graph.Matrix(2, 0, 37, 37, True), h))
    g = graph.linear(graph.Matrix(2, 0, 37, 37, False), g * graph.total(h, 37))
    masked, size = graph.MASK * g, 37 * 37
    sinks = [Sink((masked, h), 0), Sink((masked,), size), Sink((g, h), 0, 0), Sink((g,), size, 0)]
    g_at, h_at = evaluate([g, h], [x], layers.tensors).chunk(2, 1)
    wanted = torch.cat([(g_at[:, :, None] * h_at[:, None]).flatten(1), g_at], 1)

    program = native.Program(*schedule(sinks))
    x, *uniforms = (tensor.to(device, dtype) for tensor in (x, *layers.tensors))
    out, sums = x.new_full(wanted.shape, torch.nan), x.new_zeros(wanted.shape[1])
    native.run(
        _target(variant), program, uniforms, [x], [out], sums, upload(program, device, dtype)
    )
    yield from (("program's output", out, wanted), ("program's sum", sums, wanted.sum(0)))
