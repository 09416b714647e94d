"""Training a network: the losses, their points, and the optimisers."""
