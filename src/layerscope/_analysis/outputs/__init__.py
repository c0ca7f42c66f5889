"""Compares the outputs of two models."""
