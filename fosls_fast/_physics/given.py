"""A user's own ansatz, and the checks that keep it from leading to a wrong answer."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._kernels import Jet
from .._lsq.derivatives import derive
from .._lsq.rows import zero_jet
from .._problems.conditions import Dirichlet, Neumann, Periodic
from .._problems.data import At, as_float64, evaluate, scalars
from .._problems.points import Sampler
from .._problems.problems import Heat
from .ansatz import Trial
from .classical import gradient_flux
from .differences import find_jump, slope, strictly_in
from .inputs import Inputs, is_box
from .residuals import boundary
from .units import Units, located

SLACK = 2e-2  # the RMS misfit of a condition that is accepted, relative to the spread of u
KINKED = (nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.RReLU, nn.Hardtanh, nn.Hardswish, nn.SELU)
ADVICE = "use the library's own ansatz (leave `ansatz` out), or networks from pretrain"


class Ansatz(NamedTuple):
    """u = G + D·net, for torch functions or networks from points [N, d + 1] to values [N].

    G meets the initial and boundary conditions. D vanishes at t = 0 and on Dirichlet sides and
    nowhere else; at a Neumann wall its slope vanishes instead. Time is the last column.
    """

    G: Callable[[Tensor], Any]
    D: Callable[[Tensor], Any]


@dataclass(frozen=True, eq=False)
class GivenForm:
    """G beside `size`·D."""

    ansatz: Ansatz
    size: float = 1.0

    def __call__(self, points: Tensor) -> Tensor:
        g, d = (_values(f, name, points) for name, f in zip("GD", self.ansatz, strict=True))
        return torch.stack([g, self.size * d], 1)


def given_trial(problem: Heat, units: Units, ansatz: Ansatz) -> Trial:
    """The trial function for a user's ansatz, once it is seen to meet the conditions."""
    if not isinstance(ansatz, Ansatz):
        raise TypeError(f"ansatz must be an Ansatz(G, D), got {ansatz!r:.80}")
    form = GivenForm(Ansatz(*(_frozen(f, name) for name, f in zip("GD", ansatz, strict=True))))
    sampler = Sampler(problem.layout, problem.duration)
    points = sampler.interior(512, 0)
    _require_derivatives(problem, form, points)
    d = form(points)[:, 1].detach()
    typical = d.square().mean().sqrt().item()
    if (d == 0).any() or min(d.max(), -d.min()) > SLACK * typical:
        raise ValueError("the ansatz's D vanishes inside the domain, which pins u there to G")
    form = GivenForm(form.ansatz, units.spread / typical)

    start = sampler.initial(512, 512, 0)
    g, d = form(start).detach().unbind(1)
    f = evaluate(problem.initial, "initial", At(start[:, :-1]))
    # Where D is only nearly zero, a large enough network output would undo the condition, and
    # any solution of the equation would do. Such conditions keep their penalty.
    meets = ["initial"] * _require_small(
        g - f, d, units, "the initial condition", "vanish at t = 0"
    )
    flat = []
    for name, side in sampler.boundary(256 * len(problem.boundary), 0).items():
        flatten, exact = _check_side(problem, units, form, name, *side)
        flat += [name] * flatten
        meets += [name] * exact
    _require_smooth(problem, form, points, units)
    return Trial(Inputs.of(problem, units, flat), form, tuple(meets))


def _check_side(
    problem: Heat, units: Units, form: GivenForm, name: str, points: Tensor, normals: Tensor
) -> tuple[bool, bool]:
    """Refuse an ansatz that fails on a side; say if inputs are to be flat, and if it is exact."""
    condition, at = problem.boundary[name], located(problem, points, units.offset)
    both, what = derive(form, points), f"the {type(condition).__name__} condition on {name!r}"
    g, d = (Jet(*(part[:, k : k + 1] for part in both)) for k in (0, 1))
    if isinstance(condition, Periodic):
        axis = "xyz".index(name[0])
        across = points.clone()
        across[:, axis] = float(problem.domain.bounds[name.endswith("min")][axis])
        other = derive(form, across)
        steps = (both.first - other.first)[:, :, axis] * units.length
        gaps = torch.cat([both.value - other.value, steps])
        _require_small(gaps[:, 0], gaps[:, 1], units, what, "repeat")
        return False, True
    if isinstance(condition, Dirichlet):
        misfit = boundary(condition, at, g.value[:, 0], g.value[:, 0], 1.0, 1.0)
        return False, _require_small(misfit, d.value[:, 0], units, what, "vanish there")
    if _rms(d.value) < SLACK * units.spread:
        raise ValueError(
            f"the ansatz's D vanishes on {name!r}, which pins u there to G, but that side leaves "
            "u free and fixes only the flux; let D vanish only at t = 0 and on Dirichlet sides"
        )

    def inflow(jet: Jet) -> Tensor:
        state = jet._replace(value=g.value)
        return (gradient_flux(problem.media[0].conductivity, at, state) * normals).sum(1)

    # Flat inputs stop the normal slope; that stops the flux only if no other slope feeds it.
    along = zero_jet(len(points), 1, points.shape[1])
    along.first[:, 0, :-1] = (1 - normals.abs()) * torch.arange(1, points.shape[1]).sqrt()
    aligned = _rms(inflow(along)) < 1e-9 * units.conductivity
    if not (isinstance(condition, Neumann) and is_box(problem) and aligned):
        return False, False  # left to a penalty
    length = units.scale
    misfit = boundary(condition, at, g.value[:, 0], inflow(g), length, units.conductivity)
    leak = inflow(d) * length / units.conductivity
    exact = _require_small(misfit, leak, units, what, "have no slope across it")
    flatten = not problem.nonlinear or condition.g == 0
    return flatten, flatten and exact


def _rms(values: Tensor) -> float:
    return values.square().mean().sqrt().item()


def _require_small(of_g: Tensor, of_d: Tensor, units: Units, what: str, duty: str) -> bool:
    """Refuse misfits of G and D that are not small; True if that of D is only rounding."""
    for misfit, fault in ((of_g, "G misses it"), (of_d, f"D must {duty}, and misses that")):
        if (relative := _rms(misfit) / units.spread) > SLACK:
            raise ValueError(
                f"the ansatz does not meet {what}: {fault} by {relative:.1%} of the spread of u, "
                f"and training would not mend that; {ADVICE}"
            )
    return _rms(of_d) < 1e-12 * units.spread


def _frozen(function: Any, name: str) -> Callable[[Tensor], Any]:
    """A network is copied to float64, so that nothing done to it later changes the loss."""
    if not callable(function):
        raise TypeError(
            f"the ansatz's {name} must be a function or a network, got {function!r:.80}"
        )
    if not isinstance(function, nn.Module):
        return function
    for module in function.modules():
        if isinstance(module, KINKED):
            raise ValueError(
                f"the ansatz's {name} uses {type(module).__name__}, which has no second "
                "derivative; use a smooth activation such as tanh"
            )
    return copy.deepcopy(function).to("cpu", torch.float64).requires_grad_(False).eval()


def _values(function: Callable[[Tensor], Any], name: str, points: Tensor) -> Tensor:
    name = f"the ansatz's {name}"
    try:
        result = function(points.clone())
    except (RuntimeError, TypeError) as error:
        raise TypeError(
            f"{name} must be a torch function of float64 points [N, d + 1] that autograd can "
            f"differentiate, but it raised: {error}; {ADVICE}"
        ) from error
    result = result.double() if isinstance(result, Tensor) else as_float64(result, name)
    return scalars(result, name, At(points.detach()))


def _inside(problem: Heat, points: Tensor) -> Tensor:
    t = points[:, -1]
    return strictly_in(problem.domain, points[:, :-1]) & (t > 0) & (t <= problem.duration)


def _require_derivatives(problem: Heat, form: GivenForm, points: Tensor) -> None:
    """Autograd must see the whole of G and D: what it cannot see, it takes for constant."""
    jet, spans = derive(form, points), points.amax(0) - points.amin(0)
    for axis, step in enumerate(torch.diag(spans)):
        seen = jet.first[:, :, axis] * spans[axis]
        true = slope(
            lambda s, e=step: form(points + s[:, None] * e).detach(),  # type: ignore[misc]
            lambda s, e=step: _inside(problem, points + s * e),  # type: ignore[misc]
            1e-4,
        ).nan_to_num()
        noise = 1e-2 * true.abs().mean(0) + 3e-3 * jet.value.std(0) + 1e-9 * jet.value.abs().amax(0)
        for name, wrong in zip("GD", ((seen - true).abs() > noise).double().mean(0), strict=True):
            if wrong > 0.05:
                raise ValueError(
                    f"the ansatz's {name} varies in a way that autograd cannot follow (NumPy, or a "
                    f"detached tensor), so its derivatives are unknown; {ADVICE}"
                )


def _require_smooth(problem: Heat, form: GivenForm, points: Tensor, units: Units) -> None:
    """A kink in x is a line source that no residual at points can see."""

    def levels_and_slopes(p: Tensor) -> Tensor:
        jet = derive(form, p)
        slopes = jet.first[:, :, :-1].flatten(1) * units.scale
        return torch.cat([jet.value, slopes], 1) / units.spread

    kink = find_jump(levels_and_slopes, lambda p: _inside(problem, p), points, 1e-3)
    if kink is not None:
        raise ValueError(
            f"the ansatz's G or D has a kink or a jump near {kink.tolist()} (from ReLU, abs or "
            "min?), so it has no second derivative there; make it smooth"
        )
