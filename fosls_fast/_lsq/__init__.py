"""Least squares over rows that are affine in jets; knows no differential equation."""
