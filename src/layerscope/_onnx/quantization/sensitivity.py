"""Measures the output error that each layer adds when it alone is quantised.

All layers are measured in one session. Each gets an `If`, and a new input chooses the one layer
that takes its int8 branch.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from layerscope._onnx import cleanup
from layerscope._onnx.quantization.calibration import Calibration, open_local_session
from layerscope._onnx.quantization.operators import Match
from layerscope._onnx.quantization.plan import Plan
from layerscope._onnx.quantization.writer import LayerWriter, replace_result
from layerscope._request import Array
from layerscope._request.dataset import Feeds

CHOICE = "layerscope_int8_layer"
_MIN_BOXES = 64


def measure_sensitivity(
    model: ir.Model, plan: Plan, calibration: Calibration, samples: Sequence[Feeds], folder: Path
) -> dict[str, float]:
    """Return each layer's relative output error. This changes `model`."""
    writer = LayerWriter(model, plan, calibration)
    layers = [match for match in writer.matches if match.operator.name in plan.layers]
    choice = ir.val(CHOICE, ir.DataType.INT64, [])
    model.graph.inputs.append(choice)
    for index, match in enumerate(layers):
        add_switch(match, writer.write(match, share=False), choice, index)
    cleanup.prune(model)
    session = open_local_session(model, folder / "sensitivity.onnx")
    squares = np.zeros(len(layers))
    for feeds in samples:
        expected = session.run(None, {**feeds, CHOICE: np.array(-1, np.int64)})
        for index in range(len(layers)):
            actual = session.run(None, {**feeds, CHOICE: np.array(index, np.int64)})
            squares[index] += max(map(squared_error, expected, actual))
    errors = np.sqrt(squares / len(samples))
    return {match.operator.name: float(error) for match, error in zip(layers, errors, strict=True)}


def add_switch(match: Match, int8_nodes: list[ir.Node], choice: ir.Value, index: int) -> None:
    originals = dict.fromkeys((match.node, match.result.producer() or match.node))
    float_nodes: list[ir.Node] = []
    for node in originals:
        inputs = [
            float_nodes[0].outputs[0] if value is match.node.outputs[0] else value
            for value in node.inputs
        ]
        float_nodes.append(ir.node(node.op_type, inputs, node.attributes, domain=node.domain))
    branches = {
        name: ir.Graph([], nodes[-1].outputs, nodes=nodes, name=f"{name}_{index}")
        for name, nodes in (("then_branch", int8_nodes), ("else_branch", float_nodes))
    }
    number = ir.node("Constant", [], {"value_int": index})
    test = ir.node("Equal", [choice, number.outputs[0]])
    replace_result(match, [number, test, ir.node("If", test.outputs, branches)])


def squared_error(expected: object, actual: object) -> float:
    """Return the relative squared error of one output, at most 1.

    Channels that hold probabilities are also judged by themselves, or a detector's coordinates
    would hide any error in its scores.
    """
    want, got = np.asarray(expected), np.asarray(actual)
    if want.shape != got.shape:
        return 1.0
    if want.dtype.kind != "f":
        return float(np.mean(want != got)) if want.size else 0.0
    want, got = (np.nan_to_num(array, posinf=0, neginf=0) for array in (want, got))
    errors, is_probability = [_share(want, got)], (want >= 0) & (want <= 1)
    for axis in (axis for axis, size in enumerate(want.shape) if want.size >= _MIN_BOXES * size):
        scores = is_probability.all(tuple(other for other in range(want.ndim) if other != axis))
        errors.append(_share(want.compress(scores, axis), got.compress(scores, axis)))
    return max(errors)


def _share(want: Array, got: Array) -> float:
    error, size = (float(np.square(array, dtype=np.float64).sum()) for array in (want - got, want))
    return error / size if error < size else float(error != 0)
