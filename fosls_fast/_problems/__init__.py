"""Domains, coefficients and conditions, validated; knows no network."""
