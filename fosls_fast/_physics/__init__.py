"""Residuals, scales and ansätze: the physics, free of optimisers and devices."""
