"""Finds the setting with which a peer meets a goal soonest, by the true error."""

import itertools
import math
import time

from time_to_error_meshes import Setting, triangles

SECONDS = 8.0  # a family of settings is given up once a call takes this long
BUDGET = 30.0  # and no other family is begun once the search has taken this long
FLOOR = 0.025  # a peer's time counts as at least this, so nothing sooner is sought
KNOBS = "depth", "grading", "cells", "steps"


def elements(peer, problem, plan, goal):
    if peer != "scikit-fem":
        return [{"NGSolve": "P", "NGSolve-hex": "Q"}[peer] + str(order) for order in (4, 5, 3)]
    plane = "Q4 Q3 Q6 Q2 Q5" if goal > 1e-6 else "Q8 Q6 Q10 Q5 Q12"
    usual = {1: "Q6 Q4 Q12", 2: plane, 3: "S2 Q2"}[problem.dimension]
    return (plan.elements or ("P3 P4 P2" if plan.mesher is triangles else usual)).split()


def turned(setting, knob, way):
    """The setting with one knob a notch up or down: by 1, or by a share of a large count."""
    value = getattr(setting, knob)
    notch = max(1, value // {"steps": 3, "cells": 5}.get(knob, 100))
    return setting._replace(**{knob: max(value + way * notch, int(knob in KNOBS[2:]))})


def search(solve, error, families, knobs, solvers, goal, runs):
    """Adds the seconds, error and setting of each run to `runs`, starting from `families`."""
    budget = time.process_time() + BUDGET

    def run(setting):
        if setting not in runs:
            start = time.process_time()
            solution = solve(setting)
            runs[setting] = time.process_time() - start, error(solution), setting
        return runs[setting]

    def best():
        return min((r for r in runs.values() if r[1] <= goal), default=(SECONDS, math.inf, None))

    def step(setting, knob):
        """The knob turned up until it has an effect, and the fall of log error that it brings."""
        trial = setting
        for _ in range(3):
            trial = turned(trial, knob, 1)
            if abs(gain := math.log(run(setting)[1] / run(trial)[1])) > 1e-9:
                break
        return trial, gain

    def climb(setting):
        """Turns up the knobs that pay most, or all if none does, until the goal is met."""
        stalls = 0
        while run(setting)[1] > goal and run(setting)[0] < best()[0] and stalls < 3:
            trials, gains = zip(*(step(setting, knob) for knob in knobs), strict=True)
            if met := [run(trial) for trial in trials if run(trial)[1] <= goal]:
                return min(met)[2]
            stalls = stalls + 1 if max(gains) < 0.03 else 0
            for knob, trial, gain in zip(knobs, trials, gains, strict=True):
                if stalls or gain >= max(gains) / 2:
                    setting = setting._replace(**{knob: getattr(trial, knob)})
        return setting

    def trim(setting):
        for knob in knobs:
            while (less := turned(setting, knob, -1)) != setting and run(less)[1] <= goal:
                setting = less

    for setting in families:
        if best()[0] <= FLOOR or time.process_time() > budget:
            break
        if run(setting := climb(setting))[1] <= goal:
            trim(setting)
    if best()[0] > FLOOR and (setting := best()[2]):
        for solver in solvers:
            for digits in [""] if solver == "lu" else range(2, 9):
                seconds, reached, _ = run(setting._replace(solver=f"{solver}{digits}"))
                if reached <= goal or seconds > best()[0]:
                    break


def soonest(peer, solve, truth, plan, goal, runs):
    """The goal and the setting. If the target is out of reach, the goal is loosened by tens."""
    problem = truth.case.problem
    solvers = plan.solvers.split() if peer == "scikit-fem" else ["lu"]
    first = solvers[0] if solvers[0] == "lu" else f"{solvers[0]}{2 - round(math.log10(goal))}"
    families = [
        Setting(element, *plan.start, first) for element in elements(peer, problem, plan, goal)
    ]
    graded = plan.foci or plan.mesher is triangles
    knobs = list(itertools.compress(KNOBS, [plan.foci, graded, True, problem.duration]))
    search(solve, truth.error, families, knobs, solvers, goal, runs)
    if met := [run for run in runs.values() if run[1] <= goal]:
        return goal, min(met)[2]
    reached = math.ceil(math.log10(min(run[1] for run in runs.values())))
    return soonest(peer, solve, truth, plan, 10.0**reached, runs)
