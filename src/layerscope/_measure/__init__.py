"""Measures models: latency, outputs, kernels and the peak rates of a device."""
