"""`solve`: an hp-adaptive discontinuous Galerkin method. Read `adapt.py` first.

It starts from `meshing`'s first space. A `form` states the problem there, with `stiffness` for its
conduction and `assembly` for its matrix. The `scheme` picks an integrator for that: `steady`,
`modal` or `stepping`. The same on lower degrees gives `estimate` its error by cell, and `refine`
makes a better space of those. Each round leaves a `report`, and the last ones make the `outcome`.
The numbers that were chosen rather than derived are in `settings`.
"""

from .solve import solve

__all__ = ["solve"]
