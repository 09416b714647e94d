"""Neural least-squares solvers for diffusion and heat conduction."""
