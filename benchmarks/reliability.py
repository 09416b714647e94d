"""How often `ff.solve` converges on random problems, and how well it knows its own error."""

import argparse
import math
import sys
import time
from pathlib import Path
from typing import NamedTuple

sys.path[:0] = [str(Path(__file__).parents[1] / "tests")]

from generator import random_problem  # noqa: E402
from manufactured import error  # noqa: E402

import fosls_fast as ff  # noqa: E402
from fosls_fast._solver import limits  # noqa: E402

limits.monotonic = time.process_time  # so that a busy machine refuses no more problems


class Outcome(NamedTuple):
    seed: int
    kind: str
    tol: float
    seconds: float
    returned: bool
    error: float = math.nan
    estimate: float = math.nan
    imbalance: float = math.nan  # as the solution reports it
    net: float = math.nan  # of the outflows, over their magnitudes, if nothing is made or stored


def net_outflow(problem, solution):
    if problem.duration or any(medium.source != 0 for medium in problem.media):
        return math.nan
    try:
        flows = [solution.outflow(side).item() for side in problem.domain.sides]
    except (ff.NotConverged, ValueError):  # the flux is not resolved, or is infinite
        return math.nan
    return abs(sum(flows)) / sum(map(abs, flows))


def outcome(seed, max_seconds):
    kind, case = random_problem(seed)
    start = time.process_time()
    try:
        solution, returned = ff.solve(case.problem, case.tol, max_seconds=max_seconds), True
    except ff.NotConverged as refusal:
        solution, returned = refusal.solution, False
    except Exception as fault:  # one crash must not hide the rest
        solution, returned, kind = None, False, f"{kind}, raised {fault!r}"
    found = Outcome(seed, kind, case.tol, time.process_time() - start, returned)
    if solution is None:
        return found
    measures = error(solution, case), solution.error_estimate, solution.imbalance
    return Outcome(*found[:5], *measures, net_outflow(case.problem, solution))


def summary(outcomes):
    returned = [o for o in outcomes if o.returned]
    refused = [o for o in outcomes if not o.returned]

    def worst(among, measure):
        known = [(measure(o), o.seed) for o in among if not math.isnan(measure(o))]
        return "{:.2g} (seed {})".format(*max(known)) if known else "none"

    yield f"Converged: {len(returned)} of {len(outcomes)}"
    yield f"Within tol: {sum(o.error <= o.tol for o in returned)} of {len(returned)}"
    yield f"Largest error over tol: {worst(returned, lambda o: o.error / o.tol)}"
    yield f"Error over estimate, if refused: {worst(refused, lambda o: o.error / o.estimate)}"
    yield f"Largest imbalance: {worst(returned, lambda o: o.imbalance)}"
    yield f"Largest net outflow: {worst(returned, lambda o: o.net)}"
    yield f"Longest, in seconds: {worst(returned, lambda o: o.seconds)}"
    yield f"Refused: {', '.join(f'{o.seed} ({o.kind})' for o in refused)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[500], help="as for `range`")
    parser.add_argument("--max-seconds", type=float, default=120.0, help="of each `ff.solve`")
    arguments, outcomes = parser.parse_args(), []
    for seed in range(*arguments.seeds):
        outcomes.append(outcome(seed, arguments.max_seconds))
        fields = outcomes[-1]._asdict().items()
        print(
            *(f"{k}={v:.2g}" if isinstance(v, float) else f"{k}={v}" for k, v in fields),
            file=sys.stderr,
        )
    print(*summary(outcomes), sep="\n")
