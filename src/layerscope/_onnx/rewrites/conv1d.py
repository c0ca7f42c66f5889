"""Runs 1-D convolutions as 2-D ones of height 1, for which runtimes have faster kernels.

Each convolution gets an Unsqueeze before it and a Squeeze after it. The operators between two
convolutions are moved inside too, so that a whole stretch of the model stays four-dimensional.
"""

import numpy as np
import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.editing import Editor
from layerscope._onnx.rewrites.convolutions import has_own_weights

_HEIGHT = 2
_WINDOWED = ("Conv", "ConvTranspose")
_PLANAR = "planar"
"""The key in a value's `meta` of the same value with a height of 1."""


def conv1d_as_2d(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Give a height of 1 to a 1-D convolution, or to an operator that continues its stretch."""
    if any(value.name for value in node.outputs[1:]):
        return None
    if e.is_op(node, *_WINDOWED):
        planar = _widen_conv(editor, node)
    elif any(value is not None and _PLANAR in value.meta for value in node.inputs):
        planar = _widen_other(editor, node)
    else:
        return None
    if planar is None:
        return None
    result = editor.along("Squeeze", planar, [_HEIGHT])
    result.meta[_PLANAR] = planar
    return result


def turn_column_conv(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Turn a 1-D convolution that was exported with a width of 1 into one with a height of 1."""
    data, weight = e.operand(node, 0), e.operand(node, 1)
    if not (e.is_op(node, "Conv") and data and weight and has_own_weights(node)):
        return None
    sizes, values = e.dims(data) or (), e.constant(weight)
    if len(sizes) != 4 or sizes[3] != 1 or sizes[2] == 1 or values is None or values.shape[3] != 1:
        return None
    turned = {name: e.attribute(node, name) for name in ("kernel_shape", "strides", "dilations")}
    turned = {name: pair[::-1] for name, pair in turned.items() if pair}
    if pads := e.attribute(node, "pads"):
        turned["pads"] = [pads[1], pads[0], pads[3], pads[2]]
    row = editor.op("Transpose", data, perm=[0, 1, 3, 2])
    weight = editor.weight(weight, values.swapaxes(2, 3))
    result = editor.like(node, row, weight, *node.inputs[2:], **turned)
    return editor.op("Transpose", result, perm=[0, 1, 3, 2])


def _widen_conv(editor: Editor, node: ir.Node) -> ir.Value | None:
    data, weight = node.inputs[:2]
    if not (data and weight and len(e.dims(weight) or ()) == 3 and has_own_weights(node)):
        return None
    values = e.constant(weight)
    if values is None or values.dtype.name not in ("float32", "float16"):
        return None
    # A ConvTranspose gains nothing itself, so it only continues a stretch.
    if "output_shape" in node.attributes or not (node.op_type == "Conv" or _PLANAR in data.meta):
        return None
    weight = editor.weight(weight, np.expand_dims(values, _HEIGHT))
    return editor.like(node, _planar(editor, data), weight, *node.inputs[2:], **_window(node))


def _window(node: ir.Node) -> dict[str, list[int]]:
    """A window's attributes, with those of a height of 1 added."""
    neutral = {"kernel_shape": 1, "strides": 1, "dilations": 1, "pads": 0, "output_padding": 0}
    return {
        name: [part for size in e.attribute(node, name) for part in (height, size)]
        for name, height in neutral.items()
        if name in node.attributes
    }


def _widen_other(editor: Editor, node: ir.Node) -> ir.Value | None:
    operands = [value for value in node.inputs if value is not None]
    if e.is_op(node, "BatchNormalization", "MaxPool", "AveragePool", "GlobalAveragePool"):
        return editor.like(node, _planar(editor, operands[0]), *node.inputs[1:], **_window(node))
    joins_channels = e.is_op(node, "Concat") and e.attribute(node, "axis") == 1
    if not (joins_channels or e.is_op(node, *e.ELEMENTWISE)):
        return None
    if not all(_PLANAR in v.meta or _is_number(v) or len(e.dims(v) or ()) == 3 for v in operands):
        return None
    widened = [
        value
        if value is None or (_is_number(value) and not joins_channels)
        else _planar(editor, value)
        for value in node.inputs
    ]
    return editor.like(node, *widened)


def _is_number(value: ir.Value) -> bool:
    return e.dims(value) in ((), (1,))


def _planar(editor: Editor, value: ir.Value) -> ir.Value:
    """The value with a height of 1."""
    planar: ir.Value | None = value.meta.get(_PLANAR)
    if planar is not None:
        return planar
    if (array := e.constant(value)) is not None and e.used_once(value):
        return editor.weight(value, np.expand_dims(array, _HEIGHT))
    for consumer in value.consumers():  # several convolutions of one tensor share its copy
        if consumer.meta.get(_PLANAR):
            return consumer.outputs[0]
    planar = editor.along("Unsqueeze", value, [_HEIGHT])
    node = planar.producer()
    assert node is not None
    node.meta[_PLANAR] = True
    return planar
