"""Loads, saves, edits, cleans up, rewrites and quantises ONNX models."""
