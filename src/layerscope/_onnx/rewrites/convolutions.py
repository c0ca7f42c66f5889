"""Rewrites that move work into a convolution's weights or attributes."""

import numpy as np
import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.editing import Editor
from layerscope._request import Array

_SMALL_BYTES = 4096  # a shared weight has to be copied to be changed, so it must be small


def fold_batchnorm(editor: Editor, node: ir.Node) -> ir.Value | None:
    if not e.is_op(node, "BatchNormalization") or any(value.name for value in node.outputs[1:]):
        return None
    if e.attribute(node, "training_mode") or not e.attribute(node, "spatial", 1):
        return None
    arrays = [array for array in map(e.constant, node.inputs[1:]) if array is not None]
    if len(arrays) < 4 or (layer := foldable_layer(node.inputs[0])) is None:
        return None
    gain, offset, mean, variance = (array.astype(np.float64) for array in arrays)
    scale = gain / np.sqrt(variance + e.attribute(node, "epsilon", 1e-5))
    return scale_outputs(editor, layer, scale, offset - mean * scale)


def foldable_layer(value: ir.Value | None) -> ir.Node | None:
    """The convolution or Gemm that makes `value` for one consumer, if its weights may change."""
    node = e.producer(value, "Conv", "ConvTranspose", "Gemm")
    return node if node and value and e.used_once(value) and has_own_weights(node) else None


def has_own_weights(layer: ir.Node) -> bool:
    """Whether a layer's weights are constants that are not shared, or small enough to copy."""
    return all(
        weight.const_value is not None
        and e.is_constant(weight)
        and (weight.const_value.nbytes <= _SMALL_BYTES or e.used_once(weight))
        for weight in layer.inputs[1:]
        if weight is not None
    )


def fits_type(weight: Array, *arrays: Array) -> bool:
    """Whether a weight is of a float type that can hold these values."""
    largest = np.max([np.abs(array).max(initial=0) for array in arrays])
    return weight.dtype.kind == "f" and bool(largest <= np.finfo(weight.dtype).max)


def write_bias(editor: Editor, weight: ir.Value, bias: ir.Value | None, values: Array) -> ir.Value:
    """Give a layer's bias new values. A new bias is named after the weight."""
    if bias is not None:
        return editor.weight(bias, values)
    assert weight.const_value is not None
    name = f"{(weight.name or '').removesuffix('.weight')}.bias"
    return editor.constant(values.astype(weight.const_value.dtype.numpy()), name)


def output_channels(layer: ir.Node) -> int:
    assert layer.inputs[1] is not None
    shape = e.dims(layer.inputs[1]) or ()
    if layer.op_type == "Conv" or e.attribute(layer, "transB"):
        return int(shape[0])
    return int(shape[1] * e.attribute(layer, "group", 1))


def scale_outputs(editor: Editor, layer: ir.Node, scale: Array, shift: Array) -> ir.Value | None:
    """The layer with each output channel scaled and then shifted."""
    data, weight, bias = (e.operand(layer, index) for index in range(3))
    values, offsets = e.constant(weight), e.constant(bias)
    assert weight is not None and values is not None
    if layer.op_type == "Conv" or e.attribute(layer, "transB"):
        scaled = values * scale.reshape(-1, *[1] * (values.ndim - 1))
    else:  # the outputs lie along the second axis, group by group
        groups = e.attribute(layer, "group", 1)
        grouped = values.reshape(groups, -1, values.shape[1], values[0, 0].size)
        scaled = (grouped * scale.reshape(groups, 1, -1, 1)).reshape(values.shape)
    if offsets is not None:
        shift = shift + offsets * scale * e.attribute(layer, "beta", 1.0)
    if not fits_type(values, scaled, shift):
        return None
    bias = write_bias(editor, weight, bias, shift)
    changed = {"beta": 1.0} if layer.op_type == "Gemm" else {}
    return editor.like(layer, data, editor.weight(weight, scaled), bias, **changed)


def fold_padding(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Move a Pad with zeros into the `pads` of the convolution after it."""
    pad = e.producer(node.inputs[0], "Pad") if e.is_op(node, "Conv") else None
    if (
        pad is None
        or not _explicit_pads(node)
        or e.attribute(pad, "mode", "constant") != "constant"
    ):
        return None
    amounts = e.constant(e.operand(pad, 1)) if editor.opset >= 11 else e.attribute(pad, "pads")
    fill = e.attribute(pad, "value", 0) if e.operand(pad, 2) is None else e.scalar(pad.inputs[2])
    if amounts is None or fill != 0 or e.operand(pad, 3) is not None:
        return None
    sides = np.reshape(amounts, (2, -1))
    if sides.min() < 0 or sides[:, :2].any():
        return None
    pads = sides[:, 2:].ravel() + e.attribute(node, "pads", 0)
    return editor.like(node, pad.inputs[0], *node.inputs[1:], pads=pads.tolist(), auto_pad="NOTSET")


def _explicit_pads(conv: ir.Node) -> bool:
    return e.attribute(conv, "auto_pad", "NOTSET") in ("NOTSET", "VALID")


def focus_conv(editor: Editor, node: ir.Node) -> ir.Value | None:
    """YOLOv5's Focus: four strided slices, a Concat and a k x k convolution, as one of 2k x 2k.

    Where no plain convolution follows, the slices become a 2x2 one of zeros and ones.
    """
    if _can_absorb_focus(node) and (found := _match_focus(e.producer(node.inputs[0], "Concat"))):
        data, corners = found
        weight, values = node.inputs[1], e.constant(node.inputs[1])
        assert weight is not None and values is not None
        spread = _interleave_weights(values, corners)
        return editor.like(
            node,
            data,
            editor.weight(weight, spread),
            *node.inputs[2:],
            kernel_shape=list(spread.shape[2:]),
            strides=[2 * step for step in e.attribute(node, "strides", [1, 1])],
            pads=[2 * side for side in e.attribute(node, "pads", [0] * 4)],
            auto_pad="NOTSET",
        )
    if not (found := _match_focus(node)) or all(
        map(_can_absorb_focus, node.outputs[0].consumers() or [node])
    ):
        return None
    data, corners = found
    sizes, dtype = e.dims(data) or (), e.dtype(data)
    if len(sizes) != 4 or not isinstance(sizes[1], int) or not dtype or dtype.numpy().kind != "f":
        return None
    picks = _interleave_weights(
        np.eye(4 * sizes[1], dtype=dtype.numpy())[:, :, None, None], corners
    )
    return editor.op("Conv", data, editor.constant(picks), kernel_shape=[2, 2], strides=[2, 2])


def _can_absorb_focus(node: ir.Node) -> bool:
    plain = e.attribute(node, "group", 1) == 1 and set(e.attribute(node, "dilations", [1])) == {1}
    return (
        e.is_op(node, "Conv") and plain and _explicit_pads(node) and e.is_constant(node.inputs[1])
    )


def _interleave_weights(weight: Array, corners: list[tuple[int, int]]) -> Array:
    outputs, inputs, height, width = weight.shape
    spread = np.zeros((outputs, inputs // 4, 2 * height, 2 * width), weight.dtype)
    for part, (row, column) in zip(np.split(weight, 4, axis=1), corners, strict=True):
        spread[:, :, row::2, column::2] = part
    return spread


def _match_focus(node: ir.Node | None) -> tuple[ir.Value, list[tuple[int, int]]] | None:
    """The image whose four corners of each 2x2 block are joined here, and their order."""
    if node is None or not e.is_op(node, "Concat") or e.attribute(node, "axis") not in (1, -3):
        return None
    parts = [part for value in node.inputs if (part := _match_corner(value))]
    corners = [corner for _, corner in parts]
    whole = len(node.inputs) == 4 and sorted(corners) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    return (parts[0][0], corners) if whole and len({data for data, _ in parts}) == 1 else None


def _match_corner(value: ir.Value | None) -> tuple[ir.Value, tuple[int, int]] | None:
    """For `x[..., row::2, column::2]`, in one Slice or several: x, the row and the column."""
    starts: dict[int, int] = {}
    while len(starts) < 2 and (node := e.producer(value, "Slice")) is not None:
        value, given = node.inputs[0], [e.constant(e.operand(node, n)) for n in range(1, 5)]
        arrays = [array.tolist() for array in given if array is not None]
        sizes = (e.dims(value) if value is not None else None) or ("?",) * 4
        if len(arrays) < 4 or len(sizes) != 4:
            return None
        for start, end, axis, step in zip(*arrays, strict=True):
            size = sizes[axis]
            if end < (size if isinstance(size, int) else e.TO_THE_END):
                return None
            if step == 2 and axis % 4 not in starts:
                starts[axis % 4] = start
            elif (start, step) != (0, 1):
                return None
    return (value, (starts[2], starts[3])) if value is not None and set(starts) == {2, 3} else None


def merge_convs(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Merge a 1x1 convolution into the convolution before it, if that needs fewer MACs."""
    first = foldable_layer(node.inputs[0]) if e.is_op(node, "Conv") else None
    if first is None or first.op_type != "Conv" or not has_own_weights(node):
        return None
    steps, pads = e.attribute(node, "strides", [1]), e.attribute(node, "pads", [0])
    if {*steps, e.attribute(first, "group", 1), e.attribute(node, "group", 1)} != {1} or any(pads):
        return None
    weight = first.inputs[1]
    inner, outer = e.constant(weight), e.constant(node.inputs[1])
    assert weight is not None and inner is not None and outer is not None
    if outer[0, 0].size != 1 or len(outer) * inner[0].size >= inner.size + outer.size:
        return None
    mixing = outer.reshape(len(outer), -1).astype(np.float64)
    merged = np.tensordot(mixing, inner, 1)
    before, after = (e.constant(e.operand(layer, 2)) for layer in (first, node))
    offsets = np.zeros(len(outer)) if before is None else mixing @ before
    offsets = offsets if after is None else offsets + after
    if not fits_type(inner, merged, offsets):
        return None
    bias = write_bias(editor, weight, e.operand(first, 2), offsets)
    return editor.like(first, first.inputs[0], editor.weight(weight, merged), bias)
