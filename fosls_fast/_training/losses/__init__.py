"""Losses for a user's own training script."""
