"""From a torch function of points to a program for the kernels.

- `recording` notes the torch calls that the function makes, at every call.
- `lowering` turns a new recording into a `graph` of linear layers and pointwise `formulas`.
- `calculus` adds Taylor-mode derivatives in the points, and the reverse sweep.
- `schedule` orders a graph into the steps that csrc/program.h defines.
- `trace` keeps the programs and runs them; `reference` runs a graph by torch instead.
- `perceptron` finds the part of a graph that the CUDA kernels for plain perceptrons can take.
"""
