"""Measures the output error that each weight adds when it alone has 4 bits."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from layerscope._onnx import cleanup
from layerscope._onnx.quantization import blocks
from layerscope._onnx.quantization.calibration import open_local_session
from layerscope._onnx.quantization.operators import Match
from layerscope._onnx.quantization.sensitivity import CHOICE, add_switch, squared_error
from layerscope._request import Array, Feeds


def measure_block_errors(
    model: ir.Model, rounded: blocks.Rounded, samples: Sequence[Feeds], folder: Path
) -> dict[tuple[str, ...], float]:
    """Return an error for the layers that share each weight. This changes `model`."""
    groups = blocks.group_by_weight(blocks.find_block_layers(model).values())
    choice = ir.val(CHOICE, ir.DataType.INT64, [])
    model.graph.inputs.append(choice)
    for index, matches in enumerate(groups):
        packed = blocks.add_packed_weights(model, matches[0], 4, rounded)
        for match in matches:
            node = blocks.make_block_node(match, packed, 4)
            alone = Match(match.operator, match.node, match.inputs, match.node.outputs[0])
            add_switch(alone, [node], choice, index)
    cleanup.prune(model)
    session = open_local_session(model, folder / "sensitivity.onnx")
    names = [port.name for port in session.get_outputs()]
    squares = np.zeros(len(groups))
    for feeds in samples:
        expected = session.run(names[:1], {**feeds, CHOICE: np.array(-1, np.int64)})[0]
        error = _divergence if names[0] == "logits" else squared_error
        for index in range(len(groups)):
            actual = session.run(names[:1], {**feeds, CHOICE: np.array(index, np.int64)})[0]
            squares[index] += error(expected, actual)
    layers = (tuple(match.operator.name for match in matches) for matches in groups)
    return dict(zip(layers, np.sqrt(squares / len(samples)).tolist(), strict=True))


def _divergence(expected: Array, actual: Array) -> float:
    """Return the mean Kullback-Leibler divergence, which ignores changes to unlikely answers."""
    before, after = map(_log_softmax, (expected, actual))
    return max(float((np.exp(before) * (before - after)).sum(-1).mean()), 0.0)


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float32) - logits.max(-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return result
