"""The fields in files of format version 1, with sines on each cell. Only `load` makes them."""
