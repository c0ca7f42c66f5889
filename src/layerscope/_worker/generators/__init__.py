"""Adapters that generate tokens: one greedy loop, and a decoder for each runtime."""
