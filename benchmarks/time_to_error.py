"""Time to error of `ff.solve`, scikit-fem and DeepXDE: prints the tables and draws the plot.

Runs the solvers named and takes the others' results from out/time_to_error.json. "search" finds
scikit-fem's best orders and meshes by CPU time; "scikit-fem" then times only those.
"""

import argparse
import json
import math
import statistics
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

import cases  # noqa: E402
import numpy as np  # noqa: E402
import time_to_error_fem as fem  # noqa: E402
from manufactured import error, remembered  # noqa: E402
from scipy.optimize import brentq  # noqa: E402

import fosls_fast as ff  # noqa: E402

RESULTS, PLOT = ROOT / "out/time_to_error.json", ROOT / "out/time_to_error.png"
GOALS = {f"S{i}-{k:.0e}": 1e-8 for i in (1, 2, 3, 4) for k in (1, 1e3)}
GOALS |= dict.fromkeys(["S1-1e+09", "S2-1e+09", "S2-1e+12", "S3-1e+09", "S4-1e+09"], 1e-6)
GOALS |= {"H1": 1e-6, "H7": 1e-3, "R1": 1e-6, "R2": 1e-6, "R4-1e-04": 1e-7, "R4-1e+04": 1e-7}
TRAINED = ["S1-1e+00", "S3-1e+00", "S4-1e+00", "S1-1e+03", "S2-1e+03", "S3-1e+03", "S4-1e+03"]
TRAINED += ["S2-1e+09", "H1"]
PLOTTED = ["S1-1e+00", "S2-1e+03", "S2-1e+09", "S2-1e+12", "S3-1e+03", "S4-1e+03", "S4-1e+09"]
PLOTTED += ["H1", "H7", "R1", "R2", "R4-1e+04"]
TRAINING_SECONDS, SEARCH_SECONDS = 20.0, 1.0


def r2_exact(points):
    """NAFEMS T4 by separation of variables."""
    biot = 750 / 52

    def equation(w):
        return w * np.sin(0.6 * w) - biot * np.cos(0.6 * w)

    starts = np.arange(2000) * np.pi / 0.6
    w = np.array([brentq(equation, a, a + np.pi / 1.2, xtol=1e-14) for a in starts])
    reflected = (w - biot) / (w + biot)
    a = 400 * np.sin(0.6 * w) / (1.2 * w + np.sin(1.2 * w)) / (1 + reflected * np.exp(-2 * w))
    return np.concatenate(
        [
            np.cos(w * x) * (np.exp(-w * y) + reflected * np.exp(w * (y - 2))) @ a
            for x, y in np.array_split(points.T[..., None], 40, 1)
        ]
    )


def timed(call):
    """The result of a call, and its median time over five repeats, or fewer if it is slow."""
    times = []
    while len(times) < 5 and sum(times) < 1:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return result, statistics.median(times)


def run_fosls_fast(name, case, results):
    for tol in sorted({1e-1, 1e-2, 1e-4, 1e-6, 1e-8, GOALS[name]}, reverse=True):
        if tol >= GOALS[name]:
            solution, seconds = timed(lambda tol=tol: ff.solve(case.problem, tol))
            yield seconds, error(solution, case), tol


def run_search(name, case, results):
    """Climbs each ladder until it meets the goal, or costs more than another that did."""
    runs, limit = [], SEARCH_SECONDS
    for ladder in fem.ladders(name):
        for setting in ladder:
            start = time.process_time()
            solution = fem.solve(name, case.problem, *setting)
            seconds = time.process_time() - start
            if math.isfinite(reached := error(solution, case)):  # S4's data are NaN at the centre
                runs.append((seconds, reached, setting))
            if reached <= GOALS[name]:
                limit = min(limit, 1.2 * seconds)
            if reached <= GOALS[name] or seconds > limit:
                break
    # Near misses are kept as well, since these times are rough.
    return [run for run in runs if not any(t < run[0] / 1.1 and e < run[1] for t, e, _ in runs)]


def run_scikit_fem(name, case, results):
    if name not in results["search"]:
        sys.exit(f'scikit-fem has no settings for {name}: run "search" first')
    for _, reached, setting in results["search"][name]:
        _, seconds = timed(lambda setting=setting: fem.solve(name, case.problem, *setting))
        yield seconds, reached, setting


def run_deepxde(name, case, results):
    from time_to_error_pinn import train

    for seconds, solution in train(case.problem, TRAINING_SECONDS) if name in TRAINED else ():
        yield seconds, error(solution, case), None


SOLVERS = {
    "fosls_fast": run_fosls_fast,
    "search": run_search,
    "scikit-fem": run_scikit_fem,
    "deepxde": run_deepxde,
}


def frontier(runs):
    """The runs that no sooner run matches in error."""
    kept = []
    for run in sorted(runs, key=lambda run: run[:2]):
        if not kept or run[1] < kept[-1][1]:
            kept.append(run)
    return kept


def soonest(runs, goal):
    """The first run to meet the goal or, if none does, the most exact."""
    return next((run for run in frontier(runs) if run[1] <= goal), frontier(runs)[-1])


def title(name):
    case, _, value = name.partition("-")
    value = f"1e{math.log10(float(value)):.0f}".replace("1e0", "1") if value else ""
    return f"{case}, {'κ' if case == 'R4' else 'k'} = {value}" if value else case


def tables(results):
    ours = results["fosls_fast"]
    yield (
        "| Problem | Goal | `tol` = goal, ms | Its error | Best `tol`, ms | scikit-fem, ms "
        "| Its setting | Ratios |"
    )
    yield "|---" * 8 + "|"
    for name, runs in results["scikit-fem"].items():
        seconds, reached, goal = ours[name][-1]
        best = soonest(ours[name], goal)[0]
        theirs, least, (cell, order, n, grading) = soonest(runs, goal)
        row = f"{goal:.0e}", f"{1e3 * seconds:.0f}", f"{reached:.0e}", f"{1e3 * best:.0f}"
        setting = f"{cell}{order}, " + (f"{n} layers by {grading}" if grading else f"n = {n}")
        peer = f"{1e3 * theirs:.0f}", setting, f"{seconds / theirs:.1f}, {best / theirs:.1f}"
        if least > goal:
            peer = f"stops at {least:.0e}", setting, ""
        yield "| " + " | ".join([title(name), *row, *peer]) + " |"
    yield "\n| Problem | DeepXDE's best error | Reached in, s | `ff.solve`, ms | Error | Ratio |"
    yield "|---" * 6 + "|"
    for name in filter(results["deepxde"].get, GOALS):
        theirs, least, _ = frontier(results["deepxde"][name])[-1]
        seconds, reached, _ = soonest(ours[name], least)
        row = f"{theirs:.1f}", f"{1e3 * seconds:.0f}", f"{reached:.0e}", f"{theirs / seconds:.0f}"
        if least > 0.5:  # hardly better than a constant, so there is nothing to race to
            row = "", *row[1:3], ""
        yield "| " + " | ".join([title(name), f"{least:.0e}", *row]) + " |"


def plot(results):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.6), layout="constrained")
    panels = figure.subplots(3, 4, sharex=True, sharey=True).flatten()
    styles = {"fosls_fast": "C3o-", "scikit-fem": "C0.-", "deepxde": "C7-"}
    for panel, name in zip(panels, PLOTTED, strict=True):
        for solver, style in styles.items():
            if runs := frontier(results[solver].get(name, [])):
                if solver == "scikit-fem":  # its search ends at the goal
                    runs = runs[: runs.index(soonest(runs, GOALS[name])) + 1]
                elif solver == "deepxde":
                    runs.append([TRAINING_SECONDS, *runs[-1][1:]])
                seconds, errors, _ = zip(*runs, strict=True)
                errors = np.clip(errors, 2e-13, None)
                label = solver.replace("deepxde", "DeepXDE")
                panel.loglog(seconds, errors, style, drawstyle="steps-post", label=label, ms=4)
        panel.axhline(GOALS[name], color="k", linestyle=":", linewidth=0.7)
        panel.set(xlim=(1e-3, 40), ylim=(1e-13, 3), yticks=10.0 ** np.arange(-12, 1, 4))
        panel.set_title(title(name), fontsize=10)
        panel.minorticks_off()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supxlabel("seconds for the whole call", fontsize=10)
    figure.supylabel("true relative error (dotted: the goal)", fontsize=10)
    figure.savefig(PLOT, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solvers", nargs="*", help=f"any of {', '.join(SOLVERS)}")
    parser.add_argument("--cases", nargs="+", choices=GOALS, default=GOALS, metavar="NAME")
    arguments = parser.parse_args()
    if unknown := set(arguments.solvers) - set(SOLVERS):
        parser.error(f"unknown solvers: {', '.join(unknown)}")
    RESULTS.parent.mkdir(exist_ok=True)
    for solver in arguments.solvers:
        for name in arguments.cases:
            case = cases.CASES[name]()
            case.exact = remembered(case.exact or r2_exact)
            if runs := list(SOLVERS[solver](name, case, load())):
                results = load()
                results[solver][name] = runs
                RESULTS.write_text(json.dumps(results))
                print(solver, name, file=sys.stderr)
    if (results := load())["fosls_fast"].keys() == GOALS.keys():
        print(*tables(results), sep="\n")
        if results["scikit-fem"] and results["deepxde"]:  # else keep the full picture
            plot(results)


def load():
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {s: {} for s in SOLVERS}


if __name__ == "__main__":
    main()
