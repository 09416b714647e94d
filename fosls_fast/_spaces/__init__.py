"""Meshes of cells, the functions on them, and their quadrature.

A `tree` of boxes, cut by the regions of a layout, gives a `mesh` of cells. A `space` puts
polynomials and corner functions on each. `quadrature` places points in the cells and on their
faces, and a `basis` holds the functions there, orthonormal on each cell.
"""
