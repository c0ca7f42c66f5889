"""Assigns timed kernels to the operators of a graph."""
