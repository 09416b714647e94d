"""What `fit` and `surrogate` are made of: problems that depend on named parameters."""
