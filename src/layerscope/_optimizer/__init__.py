"""Makes candidate files from an ONNX model, checks and times them, and chooses one."""
