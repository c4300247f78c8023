"""Finds the fastest settings of the Triton kernels that are right on a card, for the tables of `tiling`."""
