"""The methods that `train` runs."""
