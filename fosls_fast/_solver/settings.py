"""Every constant of the solver that was chosen rather than derived, with its reason."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """Tuples hold a value for each of one, two and three dimensions."""

    # The form.
    penalty: float = 1.7  # times the least that is stable; nearer to that, the top degree rings
    least_trace: float = 0.1  # of a box's constant for a uniform Λ; a floor on measured ones
    probe_degree: tuple[int, ...] = (1, 9, 6)  # that can follow a field, for choosing the cap
    least_order: tuple[int, ...] = (14, 8, 6)  # Gauss points that see what the survey left in a box
    few_points: int = 200_000  # with more than this in all, cells are small enough to do without
    cap: float = 1e3  # the anisotropy that is factored: its root multiplies the error of the space
    straight_cap: float = 1e8  # the same for uniform Λ, which cannot lock: only rounding limits it
    saturation: float = 0.03  # a slope along the field above this share of ∇u needs a higher cap
    cap_growth: float = 100.0
    cap_accuracy: float = 2.0  # a transient is not iterated: its cap is this over its accuracy
    most_sweeps: int = 14  # of iterated penalty; slower convergence raises the cap instead
    slope_rounding: float = 3e-12  # a slope's best relative error, which a driven flux inherits

    # The first space.
    degrees_per_digit: float = 0.8  # smooth solutions gain a digit and a quarter a degree
    first_work: float = 2e4  # that the first space may spend on its degrees; see `meshing.work`
    first_growth: float = 1.3  # times what degree 2 costs, besides
    most_degree: tuple[int, ...] = (20, 18, 13)  # beyond this a split is cheaper than a degree
    grading: float = 0.3  # of one layer to the next: above the optimal 0.17, as degrees are low
    nearby: float = 0.1  # of its own size, within which a cell feels a site as if it touched
    singular: float = 0.95  # exponents above this are left to the degrees
    layers_per_digit: float = 1.3  # of tol, where the error goes as the size of a corner's cells
    cornered_cells: int = 100  # in layers, that may be spent before any estimate
    layer_gain: float = 0.01  # the error that a corner leaves with no layers round it
    most_layers: int = 14  # a corner that needs more gets corner functions, if it can
    severe: float = 0.3  # exponents below this always do: float64 holds too few layers
    most_graded: int = 200  # singular sites; more are graded only where the estimate asks
    enriched_anisotropy: float = 30.0  # above this a box is a sliver in the corner's own metric
    most_holes: int = 400  # that get multipoles
    multipole_reach: float = 1.0  # cells get them within this many of their own sizes of the centre
    multipole_degree: int = 7  # from which the decay on such a cell is believed
    most_features: int = 4  # small ones on walls, that the first space is graded to
    hair: float = 2e-3  # of tol and of the domain, within which two breaks in the data are one
    most_layered: int = 32  # walls, among which those of a quench get layers
    jolt: float = 3.0  # times tol; an earliest layer that holds less gets none
    first_layer: float = 14.0  # times that layer's width and (allowed error / jolt)^(1/4)
    layer_ratio: tuple[float, float] = (3.0, 2.2)  # of one's depth to the last's: flat, and round
    last_layer: tuple[float, ...] = (0.25, 0.4, 0.8)  # of the thickness; of the radius, in and out
    layered_work: float = 1e5  # in place of `first_work`, since such a mesh is nearly the last
    hole: float = 4.0  # the size of the first cells round a circle or sphere, in radii
    track: tuple[float, ...] = (2.2, 2.2, 2.1)  # of those that a feature moves through, in widths
    track_degrees: float = 1.67  # for each digit of tol, which such cells need
    track_work: float = 1.5e6  # that may be spent on those degrees

    # The linear solve.
    direct_flops: float = 3e9  # of a factorisation; below this, iterating could save little
    byte_flops: float = 2.5  # that take as long as reading a byte
    ordered_cells: tuple[float, ...] = (1e9, 4e5, 3e4)  # more take multigrid, with no elimination
    low_flops: float = 20.0  # of the low level's factor, for each solve and entry of the matrix
    iterations: int = 16  # of conjugate gradients, as a rule
    most_iterations: int = 150  # after which the whole matrix is factored after all
    solves: int = 10  # with one matrix of a transient, as a rule
    gap: float = 0.02  # the reduction asked of a coarse solution's error, from the fine one's
    dual: float = 0.07  # likewise of the dual problem, which only gives weights

    # The estimate.
    parity_degree: int = 5  # from here the coarse space is two lower, since symmetry may idle one
    safety: float = 2.0  # on the error that the decay of the coefficients implies
    least_factor: tuple[float, float] = (0.5, 0.15)  # of the gap, for a drop of one and two degrees
    locked_factor: float = 0.6  # the least under an anisotropy above the cap
    locking: float = 0.09  # the power of the anisotropy, up to the cap, by which safety is raised
    severity: float = 1.5  # the power of a rate below 1, at which the penalty props up both spaces
    most_factor: float = 4.0  # the same where the coefficients hardly decay
    least_flux: float = 1e-4  # of what u could drive; a smaller flux is measured against this
    expected: float = 0.3  # of the spread of given values, that u is taken to vary by until known
    peak: float = 30.0  # the error at a point, over its RMS, that is no proof of a wrong value
    ringing: float = 0.01  # of the change since t = 0; a larger gap marks an unresolved layer
    missed_heat: float = 3.0  # the weight of quadrature errors, which spoil every outflow alike
    unseen: float = 12.0  # the error from a jump on a tiny face, over its plain scaling
    thin: float = 1e-3  # of a neighbour's depth; a thinner cell has to keep up with that one
    straddling: float = 1e-3  # the quadrature error in the mean of log Λ that marks a jump
    luck: float = 6.0  # standard deviations of the quadrature errors that are allowed for
    jump_reach: float = 0.1  # of the domain; nearer to a jump, the infinite flux counts for less
    sketch: int = 8  # random mixes of a transient's snapshots, which give a norm to about 25%

    # Refinement.
    smooth: float = 0.45  # a decay from degree to degree above this may well be only a power law
    stuck: float = 0.6  # above this, a degree only shows more of what the cell cannot hold
    idle: float = 0.15  # and one below this, at a singular site, is not the singularity's
    decays: tuple[float, float] = (0.03, 0.8)  # the range in which a measured decay is believed
    unknown_decay: float = 0.3  # the least at degree 2, whose coefficients say little
    dropped: float = 0.3  # the most that is believed of the decay when a degree is to be dropped
    ring: tuple[float, float] = (0.06, 0.12)  # what a degree leaves in the layers: plane, space
    slope: float = 0.67  # degrees that a layer is worth, at an exponent of 2/3
    innermost: int = 2  # the least degree that this leaves
    aim: float = 0.25  # of the error that is allowed, since predictions are hopeful
    spare: float = 1e-3  # times that, where the work is free
    free_work: float = 6e3  # what a round costs in Python, however small
    nonlinear_effort: float = (
        20.0  # of an unknown in Newton's method, which starts best at low degree
    )
    growth: tuple[float, ...] = (8, 4, 3)  # of the work in a round, as far as predictions hold
    most_raise: tuple[int, ...] = (8, 8, 3)  # degrees in one round
    most_drop: int = 3  # likewise
    most_pieces: tuple[int, ...] = (5, 4, 3)  # along an axis in one round
    lopsided: float = 0.75  # the correlation of successive coefficients that marks a layer
    merging: float = 0.3  # of tol, that a cell may lose when a new window merges it with another
    noise: float = 1e4  # times the rounding of u, below which a stalled error is rounding too
    stall_rounds: int = 4  # without halving the error
    few_unknowns: int = 3000  # that count as spent already, for the next limit
    flux_growth: int = 8  # in unknowns, that may be spent on the flux once u has converged

    # Iterations and time.
    iteration: float = 0.02  # of tol, that any iteration may leave
    most_newton: int = 60
    least_newton: float = 0.1  # of a step; one that must be shorter points the wrong way
    picard: float = 0.3  # the damping at which Picard's method contracts for Λ up to u⁵
    retries: int = 2  # on finer meshes, before a nonlinear iteration is taken to diverge
    settling: float = 0.01  # of a window, after which its times must be right
    briefest: float = 1e-5  # of a window; the response to a shorter pulse is right only in the mean
    separation: float = 0.3  # of the accuracy, for the data's patterns: interpolation triples it
    fullest: float = 0.8  # patterns for each snapshot, beyond which some may be missing
    leverage: float = 6.0  # the weight of a snapshot that marks a time as far from all of them
    most_patterns: int = 250  # in one window; data with more are stepped through
    slab_tail: float = 30.0  # times the accuracy, in a signal's last coefficient, halves its slab
    most_halvings: int = 5  # after which the signals count as too rough
    trials: tuple[int, int] = (
        32,
        3,
    )  # times that are spread logarithmically; for each moving pattern
    shift_ratio: tuple[float, float] = (20.0, 300.0)  # between Krylov shifts: cheap, and dear
    dear_factor: float = 8.0  # solves, that a dear factorisation costs
    highest_shift: tuple[float, float] = (7.0, 3.0)  # times the shortest time: fine, and coarse
    pace: float = 0.8  # the one shift for data that move, times the width of their slabs
    reach: float = 4.5  # the ratio to a shift of the rates that it serves well
    patience: int = (
        4  # growths, and half as many as a factorisation costs solves, before a new shift
    )
    lag: float = (
        2.0  # the most that is believed of the changes to come, over the last; or its inverse
    )
    modal: float = 15.0  # times `iteration`, for the worst time; the estimate counts what is left
    onset: tuple[float, float] = (1.0, 4.0)  # times the shortest, from which that holds; if moving
    beside_space: float = 0.02  # of the highest degrees, that the modes may miss in any case
    deflation: float = 0.4  # of what is allowed, below which a change calls for no new function
    seed: float = 0.15  # of what is allowed, that the mixes taken from a coarse solution may miss
    inner: float = 3.0  # times what is allowed, that an iterated solve may leave to the next
    matrix_rounding: float = 1e-15  # of a slow rate, over the fastest rate of a cell's mean
    balance: float = 1e-9  # of the heat, that this rounding may lose
    slow: float = 3.0  # times the slowest rate, below which a second shift would add nothing
    all_modes: int = 64  # unknowns, up to which it is quicker to take every mode
    most_growths: int = 60  # of the functions of a linear transient
    most_krylov: int = 1500  # of those
    step: float = 2.5  # times `iteration`, for a time step's local error, which later ones damp
    coarse_steps: float = 4.0  # times that, on the coarse space: its error is about three times
    explained: float = 0.3  # of the gap; if the cells account for less, the steps are at fault
    order_limits: tuple[float, ...] = (1, 1, 1, 1e-2, 1e-5)  # the tol below which each order pays
    step_growth: tuple[float, ...] = (4, 2.3, 1.6, 1.4, 1.25)  # by order; BDF is unstable beyond
    stale_shift: float = 1.6  # factors serve steps within this ratio, and leave a quarter a sweep
    chord: float = 0.2  # of a step's local error, below which a correction is its last
    most_chord: int = 6  # iterations of a step before it is tried with new factors, or shorter
    windows: tuple[int, int] = (4, 16)  # even spans: of a nonlinear transient, and at the most
    window_ratio: float = 10.0  # of the times that end a nonlinear transient's early windows
    first_weight: float = 0.1  # of times below a tenth of the earliest, which tol does not cover
    first_instants: float = 1e-4  # of the earliest counted time, down to which errors are sampled

    # Limits.
    grace: float = 3.0  # seconds for a first solution, so that even a short limit has one to show
    factor_bytes: int = 3 << 30
    table_bytes: int = 3 << 30


SETTINGS = Settings()
