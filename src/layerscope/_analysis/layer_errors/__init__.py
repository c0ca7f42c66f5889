"""Finds the layers at which two models begin to differ, from the tensors inside them."""
