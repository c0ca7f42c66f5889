"""Asks a runtime for the shapes that a file does not state. Each function runs in a child process.

The child imports this file, so it imports no reader and no framework.
"""

import sys
from collections.abc import Mapping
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


def run_litert(path: str, feeds: Feeds) -> dict[tuple[int, int], Shape]:
    """Return every tensor's shape, by the numbers of its subgraph and itself."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    # A delegate would leave the shapes inside its part of the graph as they were saved.
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(path, experimental_op_resolver_type=plain)
    inputs = list(zip(interpreter.get_input_details(), feeds.values(), strict=True))
    for port, array in inputs:
        interpreter.resize_tensor_input(port["index"], array.shape)
    interpreter.allocate_tensors()
    for port, array in inputs:
        interpreter.set_tensor(port["index"], array)
    interpreter.invoke()
    return {
        (subgraph, tensor["index"]): tuple(tensor["shape"].tolist())
        for subgraph in range(interpreter.num_subgraphs())
        for tensor in interpreter.get_tensor_details(subgraph)
    }


def infer_openvino(path: str, inputs: Mapping[str, Shape]) -> dict[str, list[Shape | None]]:
    """Return the shapes of each layer's results, by the layer's name. Nothing is run."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    model = openvino.Core().read_model(path)
    shapes = [openvino.PartialShape(list(inputs[p.friendly_name])) for p in model.get_parameters()]
    try:
        for parameter, shape in zip(model.get_parameters(), shapes, strict=True):
            parameter.set_partial_shape(shape)
        model.validate_nodes_and_infer_types()
    except RuntimeError:  # reshape() can repair sizes that are written in, but it removes layers
        model = openvino.Core().read_model(path)
        model.reshape(dict(enumerate(shapes)))
    return {
        node.get_friendly_name(): [
            tuple(output.shape) if output.partial_shape.is_static else None
            for output in node.outputs()
        ]
        for node in model.get_ops()
    }
