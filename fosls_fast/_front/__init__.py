"""The losses and solvers that users call; they put the layers below together."""
