"""A steel plate's conductivity and its heat transfer coefficient, from two thermocouples."""

import numpy as np

import fosls_fast as ff


def plate(k, h):
    """Half of a 40 mm plate at 1100 K, quenched in oil at 320 K."""
    sides = {"xmin": ff.Neumann(0), "xmax": ff.Robin(h, 320)}
    return ff.Heat(ff.Interval(0, 0.02), k, 4.7e6, boundary=sides, initial=1100, duration=120)


# One thermocouple at the centre and one 2 mm below the face, read every 4 s to within 2 K.
x, t = (grid.ravel() for grid in np.meshgrid([0, 0.018], np.arange(4, 121, 4)))
readings = ff.solve(plate(k=28, h=1500))(x, t).numpy() + np.random.default_rng(0).normal(0, 2, 60)

result = ff.fit(plate, {"k": 100, "h": 100}, x, readings, t=t, noise=2)
print(result)
print(f"The face is at {result.solution(0.02, 10).item():.0f} K after 10 s")
