"""LayerNorm as one operator, where an exporter for an old opset wrote nine."""

import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.editing import Editor


def fuse_layernorm(editor: Editor, node: ir.Node) -> ir.Value | None:
    """(x - mean) / sqrt(variance + epsilon) * gain + offset, along the last axis."""
    for scaled, offset in e.operand_orders(node if e.is_op(node, "Add") else None):
        for normal, gain in e.operand_orders(e.producer(scaled, "Mul")):
            sizes = e.dims(gain) or ()
            vectors = len(sizes) == 1 and sizes != (1,) and e.dims(offset) == sizes
            if vectors and (found := _standardized(normal)):
                x, epsilon = found
                return editor.op("LayerNormalization", x, gain, offset, axis=-1, epsilon=epsilon)
    return None


def _standardized(value: ir.Value) -> tuple[ir.Value, float] | None:
    if (division := e.producer(value, "Div")) is None:
        return None
    centred = division.inputs[0]
    difference, root = e.producer(centred, "Sub"), e.producer(division.inputs[1], "Sqrt")
    if difference is None or root is None:
        return None
    x = difference.inputs[0]
    if x is None or _averaged(difference.inputs[1]) is not x:
        return None
    for variance, epsilon in e.operand_orders(e.producer(root.inputs[0], "Add")):
        square, number = e.producer(_averaged(variance), "Pow", "Mul"), e.scalar(epsilon)
        if square is not None and square.inputs[0] is centred and number is not None:
            other = square.inputs[1]
            if other is centred if square.op_type == "Mul" else e.scalar(other) == 2:
                return x, number
    return None


def _averaged(value: ir.Value | None) -> ir.Value | None:
    """What `value` is the mean of, along the last axis."""
    node = e.producer(value, "ReduceMean")
    if node is None or node.inputs[0] is None or not e.attribute(node, "keepdims", 1):
        return None
    given = e.constant(e.operand(node, 1))
    axes = e.attribute(node, "axes") if given is None else given.tolist()
    last = len(e.dims(node.inputs[0]) or ()) - 1
    return node.inputs[0] if axes in ([-1], [last]) else None
