"""How the time and peak memory of `ff.solve` grow when a problem has ten times as much in it."""

import argparse
import multiprocessing
import sys
import time
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1] / "tests")]

import numpy as np  # noqa: E402
import parts  # noqa: E402
from inclusions import peak_megabytes  # noqa: E402

import fosls_fast as ff  # noqa: E402

DROP = {"xmin": ff.Dirichlet(1), "xmax": ff.Dirichlet(0), "rest": ff.Neumann(0)}
SQUARE = ff.Box([0, 0], [1, 1])
LEAST_MEGABYTES = 10  # less growth than this is lost in what the allocator already holds


def scattered(n):
    """The centres and sizes of n shapes that do not touch, on a jittered grid."""
    side, rng = int(np.ceil(n**0.5)), np.random.default_rng(0)
    places = np.column_stack(np.divmod(rng.permutation(side**2)[:n], side))
    centres = (places + rng.uniform(0.4, 0.6, (n, 2))) / side
    return zip(centres, rng.uniform(0.2, 0.3, n) / side, strict=True)


def discs(n):
    materials = [ff.Material(ff.Disk(centre, r), 100) for centre, r in scattered(n)]
    return ff.Diffusion(SQUARE, 1, boundary=DROP, materials=materials), 1e-4


def blocks(n):
    materials = [ff.Material(ff.Box(centre - r, centre + r), 100) for centre, r in scattered(n)]
    return ff.Diffusion(SQUARE, 1, boundary=DROP, materials=materials), 1e-4


def holes(n):
    shape = SQUARE
    for centre, r in scattered(n):
        shape -= ff.Disk(centre, r, name="holes")
    return ff.Diffusion(shape, 1, boundary=DROP), 1e-4


def vertices(n):
    angles = 2 * np.pi * np.arange(n) / n
    outline = (1 + 0.2 * np.cos(5 * angles)) * np.array([np.cos(angles), np.sin(angles)])
    return ff.Diffusion(ff.Polygon(outline.T), 1, 1, boundary=ff.Robin(5, 0)), 1e-4


def cells(n):
    return parts.through(*parts.image(round(n**0.5))), 1e-3


def samples(n):
    return parts.wall(n), 1e-4


SIZES = {discs: 10, blocks: 10, holes: 10, vertices: 100, cells: 4096, samples: 10_000}


def cost(make, n, max_seconds):
    """CPU seconds and megabytes to state and solve a problem, and whether it converged."""
    ff.solve(*discs(1))  # loads what the first call needs
    before, start, converged = peak_megabytes(), time.process_time(), True
    try:
        ff.solve(*make(n), max_seconds=max_seconds)
    except ff.NotConverged:
        converged = False
    return time.process_time() - start, max(peak_megabytes() - before, LEAST_MEGABYTES), converged


if __name__ == "__main__":
    makers = {make.__name__: make for make in SIZES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=makers, help=f"any of {', '.join(makers)}")
    parser.add_argument("--max-seconds", type=float, default=120.0, help="of each `ff.solve`")
    arguments = parser.parse_args()
    print("| Kind | Count | Seconds | Growth | MB | Growth |\n" + "|---" * 6 + "|")
    # A process for each problem, since a peak cannot be reset.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for kind in arguments.kinds:
            n = SIZES[make := makers[kind]]
            (t0, m0, ok0), (t1, m1, ok1) = (
                pool.apply(cost, (make, size, arguments.max_seconds)) for size in (n, 10 * n)
            )
            growth = f"{t1 / t0:.1f}" if ok0 and ok1 else "refused"
            print(
                f"| {kind} | {n:,} → {10 * n:,} | {t0:.2f} → {t1:.2f} | {growth} "
                f"| {m0:.0f} → {m1:.0f} | {m1 / m0:.1f} |",
                flush=True,
            )
