"""Asks a runtime for the shapes that a file does not state. Each function runs in a child process.

The child imports this file, so it imports no reader and no framework.
"""

from typing import NamedTuple

import numpy as np

from layerscope._records import Shape
from layerscope._request import Array, Feeds

MAX_VALUES = 64


class Observation(NamedTuple):
    """A result of a run. `values` are kept only for a few integers, and a sequence has `items`."""

    shape: Shape | None = None
    dtype: "np.dtype | None" = None
    values: "Array | None" = None
    items: "list[Observation] | None" = None


def run_onnx(path: str, feeds: Feeds) -> list[Observation]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return list(map(_observe, session.run(None, dict(feeds))))


def _observe(result: object) -> Observation:
    if isinstance(result, list) and all(isinstance(item, np.ndarray) for item in result):
        return Observation(items=list(map(_observe, result)))
    if not isinstance(result, np.ndarray):
        return Observation()
    few = result.size <= MAX_VALUES and result.dtype.kind in "biu"
    return Observation(result.shape, result.dtype, result if few else None)
