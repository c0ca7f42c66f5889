"""Writes a rotary position embedding as ONNX Runtime's own RotaryEmbedding operator."""

import numpy as np
import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.editing import Editor
from layerscope._onnx.rewrites.attention_pattern import dims


def fuse_rotary(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Fuse x cos + (-x2, x1) sin, where x1 and x2 are the halves of each head of x."""
    is_possible = e.is_op(node, "Add") and editor.opset >= 11  # which has Range
    for direct, crossed in e.operand_orders(node if is_possible else None):
        for data, cos in e.operand_orders(e.producer(direct, "Mul")):
            for turned, sin in e.operand_orders(e.producer(crossed, "Mul")):
                if _is_turned(turned, data) and _is_table(cos, data) and _is_table(sin, data):
                    tables = _make_tables(editor, data, cos, sin)
                    return editor.op("RotaryEmbedding", data, *tables, domain="com.microsoft")
    return None


def _is_turned(value: ir.Value, data: ir.Value) -> bool:
    sizes, join = dims(data), e.producer(value, "Concat")
    if len(sizes) != 4 or not isinstance(sizes[3], int) or e.dtype(data) != ir.DataType.FLOAT:
        return False
    if not join or len(join.inputs) != 2 or e.attribute(join, "axis") not in (-1, 3):
        return False
    negation, half = e.producer(join.inputs[0], "Neg"), sizes[3] // 2
    parts = (join.inputs[1], negation.inputs[0] if negation else None)
    halves = [_find_slice(part, data) for part in parts]
    return halves == [range(half), range(half, 2 * half)]


def _find_slice(value: ir.Value | None, data: ir.Value) -> range | None:
    """Return the positions on the last axis of `data` that `value` holds."""
    node = e.producer(value, "Slice")
    if not node or node.inputs[0] is not data:
        return None
    start, end, axis, step = (e.constant(e.operand(node, index)) for index in range(1, 5))
    if start is None or end is None or axis is None or axis.tolist() not in ([3], [-1]):
        return None
    is_dense = e.operand(node, 4) is None or (step is not None and step.item() == 1)
    return range(int(dims(data)[3]))[start.item() : end.item()] if is_dense else None


def _is_table(value: ir.Value, data: ir.Value) -> bool:
    """Whether all heads share these factors, and both halves of a head do too."""
    sizes = dims(value)
    fits = len(sizes) == 4 and sizes[1] == 1 and sizes[3] == dims(data)[3]
    return fits and (sizes[2] != 1 or dims(data)[2] == 1) and _has_equal_halves(value)


def _has_equal_halves(value: ir.Value | None) -> bool:
    if (array := e.constant(value)) is not None:
        half = array.shape[-1] // 2 if array.ndim else 0
        return half > 0 and np.array_equal(array[..., :half], array[..., half:])
    node = e.producer(value, "Concat", "Cos", "Sin", "Unsqueeze", "Gather", "Mul")
    if node is None or value is None:
        return False
    if node.op_type == "Concat":
        is_last = e.attribute(node, "axis") in (-1, len(dims(value)) - 1)
        return is_last and len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
    if node.op_type == "Mul":
        return any(
            e.scalar(b) is not None and _has_equal_halves(a) for a, b in e.operand_orders(node)
        )
    source = node.inputs[0]
    keeps_last = (
        source is not None and len(dims(source)) > 1 and dims(source)[-1:] == dims(value)[-1:]
    )
    return keeps_last and not e.attribute(node, "axis") and _has_equal_halves(source)


def _make_tables(editor: Editor, data: ir.Value, cos: ir.Value, sin: ir.Value) -> list[ir.Value]:
    """Return the row for each token, and one table of rows for each factor. Layers share them."""

    def integers(*numbers: int) -> ir.Value:
        return editor.constant(np.array(numbers, np.int64))

    def sizes(value: ir.Value) -> ir.Value:
        return editor.op("Gather", editor.op("Shape", value), integers(0, 2))

    made: dict[object, list[ir.Value]] = cos.meta.setdefault("tables", {})
    name, half = (sin, dims(data)[0]), int(dims(data)[3]) // 2
    if name not in made:
        halves = (
            editor.op("Slice", t, integers(0), integers(half), integers(3)) for t in (cos, sin)
        )
        tables = [editor.op("Reshape", table, integers(-1, half)) for table in halves]
        zero, one = (editor.constant(np.array(number, np.int64)) for number in (0, 1))
        count = editor.op("Gather", editor.op("Shape", tables[0]), zero)
        rows = editor.op("Reshape", editor.op("Range", zero, count, one), sizes(cos))
        made[name] = [editor.op("Expand", rows, sizes(data)), *tables]
    return made[name]
