"""Converts models for runtimes: capture, export to ONNX, the cache and outside tools."""
