"""How the time and peak memory of `ff.solve` grow with an n×n array of inclusions."""

import argparse
import multiprocessing
import resource
import sys
import time

import fosls_fast as ff


def array(n):
    """A unit square of n×n discs that conduct 100 times better, with a unit drop across it."""
    centres = [[(i + 0.5) / n, (j + 0.5) / n] for i in range(n) for j in range(n)]
    discs = [ff.Material(ff.Disk(centre, 0.3 / n), conductivity=100) for centre in centres]
    sides = {"xmin": ff.Dirichlet(1), "xmax": ff.Dirichlet(0), "rest": ff.Neumann(0)}
    return ff.Diffusion(ff.Box([0, 0], [1, 1]), 1, boundary=sides, materials=discs)


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def row(n, tol):
    """By symmetry the outflow is the same for every n, which checks the solution."""
    ff.solve(array(1), 1e-2)  # loads what the first call needs
    before, start = peak_megabytes(), time.perf_counter()
    solution = ff.solve(array(n), tol)
    seconds, growth = time.perf_counter() - start, peak_megabytes() - before
    return (
        f"| {n}×{n} | {seconds:.2f} | {1e3 * seconds / n**2:.0f} | {growth:.0f} "
        f"| {solution.error_estimate:.0e} | {float(solution.outflow('xmax')):.7f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[2, 3, 4, 6, 8])
    parser.add_argument("--tol", type=float, default=1e-4)
    arguments = parser.parse_args()
    print("| Discs | Seconds | ms a disc | Growth of peak memory, MB | Estimate | Outflow |")
    print("|---" * 6 + "|")
    # A process for each size, since a peak cannot be reset.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for size in arguments.sizes:
            print(pool.apply(row, (size, arguments.tol)), flush=True)
