"""The adaptive solver: sine patches on a tree of boxes, fitted by least squares."""
