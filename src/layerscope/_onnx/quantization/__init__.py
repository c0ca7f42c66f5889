"""Quantises chosen layers of a model, and leaves the others in float.

`prepare` brings a model to the form that the rest needs. `operators` finds what can run in int8,
and `calibration` records the ranges of its tensors. `writer` carries out a `plan`, with the
arithmetic in `scales`. `sensitivity` measures the output error that each layer adds.
"""
