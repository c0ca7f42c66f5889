"""Folds a scale and a shift for each channel into the convolution before or after them."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.editing import Editor
from layerscope._onnx.rewrites import convolutions
from layerscope._onnx.structure import is_epsilon
from layerscope._request import Array

MAX_OFFSET = 256
"""The largest shift, in units of the input, that moves into the next convolution's bias.

It is enough for the mean of an image. After a larger one the sum could lose its last digits.
"""


class Affine(NamedTuple):
    """`source * scale + shift`, with one value in each array or one for each channel."""

    source: ir.Value
    scale: Array
    shift: Array


def fold_into_previous(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Fold a Mul, Div, Add or Sub with a constant into the convolution before it."""
    for data in node.inputs if e.is_op(node, "Mul", "Div", "Add", "Sub") else ():
        layer = convolutions.foldable_layer(data)
        if layer is None or layer.op_type == "Gemm":
            continue
        channels = convolutions.output_channels(layer)
        if step := _match_step(node, _rank(layer), channels):
            scale, shift = (np.broadcast_to(part, channels) for part in step[1:])
            return convolutions.scale_outputs(editor, layer, scale, shift)
    return None


def fold_channelwise(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Do the same only for a constant with a value for each channel, such as a bias."""
    tensors = (value.const_value for value in node.inputs if value is not None)
    vector = any(tensor is not None and tensor.size > 1 for tensor in tensors)
    return fold_into_previous(editor, node) if vector else None


def fold_into_next(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Fold the scale and shift of a convolution's input into its weights and bias.

    A shift can't pass a padded convolution, because the padding is not shifted.
    """
    data, affine = e.operand(node, 0), _match_input(node)
    if data is None or affine is None:
        return None
    if not all(_can_absorb(consumer, data, affine) for consumer in data.consumers()):
        return None
    weight, bias = node.inputs[1], e.operand(node, 2)
    values = e.constant(weight)
    assert weight is not None and values is not None
    groups = e.attribute(node, "group", 1)
    grouped = values.reshape(groups, -1, values.shape[1], values[0, 0].size)
    scale, shift = (
        np.broadcast_to(part, groups * values.shape[1]).reshape(groups, 1, -1, 1)
        for part in affine[1:]
    )
    scaled, offsets = (grouped * scale).reshape(values.shape), (grouped * shift).sum((2, 3)).ravel()
    if not convolutions.fits_type(values, scaled, offsets):
        return None
    if (before := e.constant(bias)) is not None:
        offsets = offsets + before
    bias = convolutions.write_bias(editor, weight, bias, offsets)
    return editor.like(node, affine.source, editor.weight(weight, scaled), bias)


def merge_into_batchnorm(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Write a scale and shift that can't be folded as one BatchNormalization.

    Unlike Mul and Add, it runs in the blocked layout of the convolutions around it.
    """
    result = node.outputs[0]
    conv = next((n for n in result.consumers() if e.operand(n, 0) is result and _is_conv(n)), None)
    affine = _match_input(conv) if conv else None
    if conv is None or affine is None or affine.source.producer() is None or editor.opset < 9:
        return None
    weight, channels = e.constant(conv.inputs[1]), _input_channels(conv)
    assert weight is not None
    parts = [np.broadcast_to(part, channels) for part in (*affine[1:], 0, 1)]
    if not convolutions.fits_type(weight, *parts):
        return None
    constants = (editor.constant(part.astype(weight.dtype)) for part in parts)
    return editor.op("BatchNormalization", affine.source, *constants, epsilon=0.0)


def _is_conv(node: ir.Node) -> bool:
    return e.is_op(node, "Conv") and e.is_constant(node.inputs[1])


def _weight_shape(conv: ir.Node) -> e.Dims:
    return (conv.inputs[1] and e.dims(conv.inputs[1])) or ()


def _rank(conv: ir.Node) -> int:
    return len(_weight_shape(conv))


def _input_channels(conv: ir.Node) -> int:
    return int(_weight_shape(conv)[1] * e.attribute(conv, "group", 1))


def _can_absorb(node: ir.Node, data: ir.Value, affine: Affine) -> bool:
    if not (_is_conv(node) and node.inputs[0] is data and convolutions.has_own_weights(node)):
        return False
    same = e.attribute(node, "auto_pad", "").startswith("SAME")
    padded = set(_weight_shape(node)[2:]) != {1} if same else any(e.attribute(node, "pads", ()))
    if data.is_graph_output() or (padded and affine.shift.any()):
        return False
    return bool(np.all(np.abs(affine.shift) <= MAX_OFFSET * np.abs(affine.scale)))


def _match_input(conv: ir.Node) -> Affine | None:
    """Combine the chain of scales and shifts that ends at a convolution's input."""
    if not _is_conv(conv) or (data := conv.inputs[0]) is None:
        return None
    rank, channels = _rank(conv), _input_channels(conv)
    chain = Affine(data, np.ones(1), np.zeros(1))
    while (node := e.producer(chain.source, "Mul", "Div", "Add", "Sub")) is not None:
        step = _match_step(node, rank, channels)
        if step is None or not (chain.source is data or e.used_once(chain.source)):
            break
        sizes = e.dims(step.source) or ()
        widens = len(sizes) != rank or sizes[1] != channels
        if widens and all(e.scalar(operand) is None for operand in node.inputs):
            break  # the constant could broadcast the source to more axes or channels
        chain = Affine(
            step.source, step.scale * chain.scale, step.shift * chain.scale + chain.shift
        )
    return None if chain.source is data else chain


def _match_step(node: ir.Node, rank: int, channels: int) -> Affine | None:
    """Read a node as a scale or a shift, if its constant varies only along the channels."""
    for data, other in e.operand_orders(node):
        array = e.constant(other)
        if array is None or array.dtype.kind != "f" or not np.isfinite(array).all():
            continue
        shape = (1,) * (rank - array.ndim) + array.shape
        if shape not in ((1, channels) + (1,) * (rank - 2), (1,) * rank) or is_epsilon(node, other):
            continue
        values, first = array.astype(np.float64).ravel(), node.inputs[0] is data
        one, zero = np.ones(1), np.zeros(1)
        match node.op_type:
            case "Mul":
                return Affine(data, values, zero)
            case "Add":
                return Affine(data, one, values)
            case "Sub":
                return Affine(data, one, -values) if first else Affine(data, -one, values)
            case "Div" if first and values.all():
                return Affine(data, 1 / values, zero)
    return None


def merge_gate_residual(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Compute x + x * gate as x * (1 + gate), if the gate has one value for each channel."""
    for x, gated in e.operand_orders(node if e.is_op(node, "Add") else None):
        for same, gate in e.operand_orders(
            e.producer(gated, "Mul") if e.used_once(gated) else None
        ):
            sizes = e.dims(gate) or ()
            if same is x and set(sizes[2:]) == {1} and sizes != e.dims(x) and e.dtype(x):
                return editor.op("Mul", x, editor.op("Add", gate, editor.number(1, x)))
    return None
