"""Optimises a model that generates: its decoder by one decoding step, and any encoder."""
