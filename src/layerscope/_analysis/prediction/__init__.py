"""Predicts a model's time from its shapes and a profile of a device, and fits such profiles."""
