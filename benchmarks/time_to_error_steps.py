"""Three integrators for M u' + K u = f(t) with u given on the fixed unknowns.

Each returns `at(probes, t)`: u at points, given as rows that evaluate it, and a time for each.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.signal
import scipy.sparse
import scipy.sparse.linalg
from numpy.polynomial import legendre, polynomial
from scipy.special import exprel


@dataclass
class System:
    stiffness: scipy.sparse.csr_matrix
    mass: scipy.sparse.csr_matrix
    free: np.ndarray
    load: Callable  # from times [T] to f [N, T]
    held: Callable  # from times to u [N, T], zero where it is free
    content: np.ndarray  # the initial state against each shape function, in place of M u
    duration: float

    def inner(self):
        return (matrix[self.free][:, self.free] for matrix in (self.stiffness, self.mass))

    def lifted(self, t):
        """With u = held + w on the free unknowns: held, M held, and the load on w."""
        held = self.held(t)
        return (
            held,
            (self.mass @ held)[self.free],
            (self.load(t) - self.stiffness @ held)[self.free],
        )


def factored(matrix):
    options = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
    return scipy.sparse.linalg.splu(matrix.tocsc(), diag_pivot_thresh=0, **options).solve


def ritz(system, count, earliest):
    """Constant data: exact in time on `count` load-dependent Ritz vectors, from one factorisation.

    After one backward Euler step to `base`, the rest of u is driven by a single vector.
    """
    (stiffness, mass), shift = system.inner(), (earliest * system.duration) ** -0.5
    held, stored, load = (part[:, 0] for part in system.lifted(np.zeros(1)))
    solve, content = factored(stiffness + shift * mass), system.content[system.free] - stored
    base = solve(load + shift * content)
    drive = content - mass @ base
    vectors, weighted = np.zeros((2, min(count, len(base)), len(base)))
    for k in range(len(vectors)):
        v = solve(weighted[k - 1] if k else drive)
        for _ in range(2):
            v -= weighted[:k] @ v @ vectors[:k]
        vectors[k] = v / np.sqrt(v @ (mass @ v))
        weighted[k] = mass @ vectors[k]
    rates, rotation = scipy.linalg.eigh(vectors @ (stiffness @ vectors.T))
    modes = vectors.T @ rotation

    def at(probes, t):
        decay, own = -rates * t[:, None], probes[:, system.free]
        amplitudes = drive @ modes * (np.exp(decay) - shift * t[:, None] * exprel(decay))
        return probes @ held + own @ base + (own @ modes * amplitudes).sum(1)

    return at


def modal(system, count):
    """Small systems: every mode, exact for data that are linear between `count` + 1 samples."""
    (stiffness, mass), step = (
        (matrix.toarray() for matrix in system.inner()),
        system.duration / count,
    )
    # Inverted, since rounding would swamp the slow modes of a graded mesh.
    periods, modes = scipy.linalg.eigh(mass, stiffness + mass / system.duration)
    periods = periods.clip(1e-16 * periods[-1])
    rates, modes = 1 / periods - 1 / system.duration, modes / np.sqrt(periods)
    held, stored, load = system.lifted(step * np.arange(count + 1))
    stored = stored.T @ modes
    drive = load.T @ modes + rates * stored  # of the amplitudes of M u

    def weights(s):
        """Of the amplitude and the drive at the start of a step, and of the drive at its end."""
        z = -rates * s
        small = abs(z) < 1e-4
        ramp = s**2 / step * np.where(small, 1 / 2 + z / 6, (exprel(z) - 1) / np.where(small, 1, z))
        return np.exp(z), s * exprel(z) - ramp, ramp

    decay, before, after = weights(step)
    kicks = np.vstack(
        [system.content[system.free] @ modes, before * drive[:-1] + after * drive[1:]]
    )
    states = [scipy.signal.lfilter([1], [1, -a], k) for a, k in zip(decay, kicks.T, strict=True)]
    states = np.transpose(states)

    def at(probes, t):
        k = (t / step).astype(int).clip(0, count - 1)
        s = (t - k * step)[:, None]
        decay, before, after = weights(s)

        def between(rows):
            return rows[k] + s / step * (rows[k + 1] - rows[k])

        amplitudes = decay * states[k] + before * drive[k] + after * drive[k + 1] - between(stored)
        lift = probes.multiply(between(held.T)).sum(1)
        return lift + (probes[:, system.free] @ modes * amplitudes).sum(1)

    return at


def radau(system, count, initial, stages=3):
    """Moving sources: `count` steps of Radau IIA from `initial` [N].

    The Butcher matrix is diagonalised, and conjugate stages share a factorisation. The fixed
    unknowns must not change.
    """
    nodes = (legendre.legroots([0] * (stages - 1) + [-1, 1]) + 1) / 2
    to_powers = np.linalg.inv(polynomial.polyvander(np.r_[0, nodes], stages))
    slopes = polynomial.polyval(nodes, polynomial.polyder(to_powers)).T[:, 1:]
    shifts, vectors = np.linalg.eig(slopes)
    (stiffness, mass), step = system.inner(), system.duration / count
    solvers = {
        k: factored(stiffness + (shift if shift.imag else shift.real) / step * mass)
        for k, shift in enumerate(shifts)
        if shift.imag >= 0
    }
    states, inverse = np.tile(initial, (stages * count + 1, 1)), np.linalg.inv(vectors)
    for n in range(count):
        u = states[stages * n]
        loads = (system.load(step * (n + nodes)).T - system.stiffness @ u)[:, system.free]
        changes = sum(
            2 * np.outer(vectors[:, k], solve(inverse[k] @ loads)).real
            if shifts[k].imag
            else np.outer(vectors[:, k].real, solve(inverse[k].real @ loads))
            for k, solve in solvers.items()
        )
        states[stages * n + 1 : stages * (n + 1) + 1, system.free] = u[system.free] + changes

    def at(probes, t):
        n = (t / step).astype(int).clip(0, count - 1)
        lagrange, entries = polynomial.polyval(t / step - n, to_powers), probes.tocoo()
        rows = stages * n[entries.row] + np.arange(stages + 1)[:, None]
        values = (lagrange[:, entries.row] * states[rows, entries.col]).sum(0)
        return np.bincount(entries.row, entries.data * values, len(t))

    return at
