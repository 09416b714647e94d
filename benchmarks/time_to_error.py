"""Time to error of `ff.solve` beside scikit-fem, NGSolve and DeepXDE, on one thread.

Times the solvers named and prints the ratios, with the others' times from out/time_to_error.json.
The peers' settings are in time_to_error.json beside this file; --search finds them again.
"""

import argparse
import copy
import fnmatch
import functools
import json
import statistics
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

import cases  # noqa: E402
import parts  # noqa: E402
import threadpoolctl  # noqa: E402
import time_to_error_fem as fem  # noqa: E402
import torch  # noqa: E402
from time_to_error_meshes import Setting, plan_of  # noqa: E402
from time_to_error_search import FLOOR, soonest  # noqa: E402
from time_to_error_truth import Truth  # noqa: E402

import fosls_fast as ff  # noqa: E402

SETTINGS, RESULTS = Path(__file__).with_suffix(".json"), ROOT / "out/time_to_error.json"
CASES = cases.CASES | parts.PARTS
PEERS = {"scikit-fem": CASES}
PEERS |= dict.fromkeys(["NGSolve", "NGSolve-hex"], ["P2", "P3", "P5", "P6", "P7"])
TRAINED = ["S1-1e+00", "S3-1e+00", "S4-1e+00", "S1-1e+03", "S2-1e+03", "S3-1e+03", "S4-1e+03"]
TRAINED += ["S2-1e+09", "H1"]
TRAINING_SECONDS = 20.0


def load(path):
    return json.loads(path.read_text()) if path.exists() else {}


def record(path, key, value):
    rows = sorted((load(path) | {key: value}).items())
    path.parent.mkdir(exist_ok=True)
    path.write_text("{\n" + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in rows) + "\n}\n")


def timed(solve, problem, truth):
    """The median CPU time of five calls, or of fewer if they are slow, and the error."""
    times = []
    while len(times) < 5 and sum(times) < 1:
        fresh = copy.deepcopy(problem)  # a problem keeps what a solver has asked of its geometry
        start = time.process_time()
        solution = solve(fresh)
        times.append(time.process_time() - start)
    return {"seconds": statistics.median(times), "error": truth.error(solution)}


def ours(problem, truth, tol, patience):
    try:
        return timed(lambda fresh: ff.solve(fresh, tol, max_seconds=patience), problem, truth)
    except ff.NotConverged:
        return {"seconds": patience, "error": None}  # a refusal counts as all the time allowed


def peer_solver(peer, name):
    if peer == "scikit-fem":
        return lambda problem, setting: fem.solve(problem, plan_of(name), setting)
    from time_to_error_ngsolve import solve

    return lambda problem, setting: solve(name, problem, plan_of(name), setting)


def run(solver, name, problem, truth, arguments):
    """The result of one solver on one case, or None if that is not one of its cases."""
    if solver == "fosls_fast":
        goals = {goal for key, (goal, _) in load(SETTINGS).items() if key.split()[1] == name}
        goals = sorted(goals | {truth.case.tol})
        return {f"{goal:.0e}": ours(problem, truth, goal, arguments.max_seconds) for goal in goals}
    if solver == "DeepXDE" and name in TRAINED:
        from time_to_error_pinn import train

        least, seconds = min((truth.error(u), t) for t, u in train(problem, TRAINING_SECONDS))
        matched = ours(problem, truth, min(least, 0.1), arguments.max_seconds)
        return {"seconds": seconds, "error": least, "ours": matched}
    if name in PEERS.get(solver, ()):
        solve, key = peer_solver(solver, name), f"{solver} {name}"
        if arguments.search:
            each = functools.partial(solve, truth.case.problem)
            record(SETTINGS, key, soonest(solver, each, truth, plan_of(name), truth.case.tol, {}))
        setting = Setting(*load(SETTINGS)[key][1])
        return timed(functools.partial(solve, setting=setting), problem, truth)
    return None


def cells(result):
    if result["error"] is None:
        return [f"over {1e3 * result['seconds']:,.0f}", "refused"]
    return [f"{1e3 * result['seconds']:,.0f}", f"{result['error']:.0e}"]


def row(*entries):
    return "| " + " | ".join(entries) + " |"


def table(peer, names):
    results, settings, ratios = load(RESULTS), load(SETTINGS), {}
    if not (names := [name for name in names if f"{peer} {name}" in results]):
        return
    yield row(
        "Problem", "Goal", "`solve`, ms", "Error", f"{peer}, ms", "Error", "Setting", "Sooner by"
    )
    yield "|---" * 8 + "|"
    for name in names:
        theirs = results[f"{peer} {name}"]
        goal, setting = settings.get(f"{peer} {name}", (theirs["error"], []))
        mine = theirs.get("ours") or results.get(f"fosls_fast {name}", {}).get(f"{goal:.0e}")
        ratio = ""
        if mine and goal < 0.5:  # else the peer is hardly better than a constant
            ratios[name] = max(theirs["seconds"], FLOOR) / mine["seconds"]
            ratio = "under " * (mine["error"] is None) + f"{ratios[name]:.3g}"
        own = cells(mine) if mine else ["", ""]
        yield row(name, f"{goal:.0e}", *own, *cells(theirs), " ".join(map(str, setting)), ratio)
    if ratios:
        mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
        yield (
            f"\nSooner than {peer} by {mean:.3g} in geometric mean over {len(ratios)} problems; "
            f"{sum(r < 0.5 for r in ratios.values())} are over twice as late, and the least "
            f"is {ratios[worst]:.3g}, on {worst}.\n"
        )


def misses(names):
    """The goals and targets that `solve` did not meet."""
    for name in names:
        for goal, result in load(RESULTS).get(f"fosls_fast {name}", {}).items():
            if result["error"] is None or result["error"] > float(goal):
                yield f"{name} at {goal} ({cells(result)[1]})"


def main():
    solvers = ["fosls_fast", *PEERS, "DeepXDE"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solvers", nargs="*", help=f"any of {', '.join(solvers)}")
    parser.add_argument("--cases", nargs="+", default=["*"], help="names, or patterns like 'P*'")
    parser.add_argument("--search", action="store_true")
    parser.add_argument("--max-seconds", type=float, default=120.0, help="of each `ff.solve`")
    arguments = parser.parse_args()
    unknown = [p for p in arguments.cases if not fnmatch.filter(CASES, p)]
    if unknown := unknown + [s for s in arguments.solvers if s not in solvers]:
        parser.error(f"unknown: {', '.join(unknown)}")
    names = list(dict.fromkeys(n for p in arguments.cases for n in fnmatch.filter(CASES, p)))
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)
    for name in names if arguments.solvers else ():
        case = CASES[name]()
        problem, truth = copy.deepcopy(case.problem), Truth(name, case)
        for solver in arguments.solvers:
            if result := run(solver, name, problem, truth, arguments):
                record(RESULTS, f"{solver} {name}", result)
                print(solver, name, result, file=sys.stderr)
    for peer in solvers[1:]:
        for line in table(peer, names):
            print(line)
    print("Missed by `solve`:", ", ".join(misses(names)) or "nothing")


if __name__ == "__main__":
    main()
