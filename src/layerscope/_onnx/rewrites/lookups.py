"""Turns a one-hot vector times a matrix into a look-up of the matrix's rows."""

import numpy as np
import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.editing import Editor
from layerscope._onnx.folding import run_node
from layerscope._request import Array

_LOOKUP = "lookup"
"""The key in a value's `meta` of the table and the row numbers that give the value."""


def onehot_gather(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Replace a MatMul of one-hot vectors, and the element-wise operators after it, by a Gather.

    An index that is out of range has a vector of zeros, so the table gets a last row for it.
    """
    found = _start_lookup(editor, node) if e.is_op(node, "MatMul") else _extend_lookup(editor, node)
    if found is None:
        return None
    table, rows, name = found
    result = editor.op("Gather", editor.constant(table, name), rows, axis=0)
    result.meta[_LOOKUP] = found
    return result


Lookup = tuple[Array, ir.Value, str | None]
"""A table, the numbers of the rows to read, and the name of the weight that it was made of."""


def _start_lookup(editor: Editor, node: ir.Node) -> Lookup | None:
    vectors, weight = node.inputs
    if editor.opset < 11 or weight is None or len(e.dims(weight) or ()) != 2:
        return None
    encoded = vectors
    while (cast := e.producer(encoded, "Cast")) is not None:  # every type holds 0 and 1
        encoded = cast.inputs[0]
    if not e.producer(encoded, "Equal", "OneHot") or (matrix := e.constant(weight)) is None:
        return None
    if not e.used_once(weight) or not np.isfinite(matrix).all():  # 0 times infinity is NaN
        return None
    found = _match_equal(editor, encoded, len(matrix)) or _match_onehot(
        editor, encoded, len(matrix)
    )
    if found is None:
        return None
    indices, lowest = found
    indices = editor.op("Cast", indices, to=ir.DataType.INT64)
    below, end = (editor.constant(np.array(n, np.int64)) for n in (lowest - 1, len(matrix)))
    valid = editor.op("And", editor.op("Greater", indices, below), editor.op("Less", indices, end))
    # OneHot counts a negative index from the end.
    rows = editor.op("Where", valid, editor.op("Mod", indices, end) if lowest else indices, end)
    return np.concatenate([matrix, np.zeros_like(matrix[:1])]), rows, weight.name


def _match_equal(editor: Editor, value: ir.Value | None, depth: int) -> tuple[ir.Value, int] | None:
    """Match `indices[..., None] == arange(depth)`. Return the indices and the lowest valid one."""
    for indices, other in e.operand_orders(e.producer(value, "Equal")):
        numbers, sizes = e.constant(other), e.dims(indices) or ()
        if numbers is None or numbers.dtype.kind not in "iu" or sizes[-1:] != (1,):
            continue
        along_last = numbers.ndim <= len(sizes) and numbers.shape[-1:] == (depth,)
        if along_last and np.array_equal(numbers.ravel(), np.arange(depth)):
            return editor.along("Squeeze", indices, [len(sizes) - 1]), 0
    return None


def _match_onehot(
    editor: Editor, value: ir.Value | None, depth: int
) -> tuple[ir.Value, int] | None:
    node = e.producer(value, "OneHot")
    if node is None or (indices := node.inputs[0]) is None or e.attribute(node, "axis", -1) != -1:
        return None
    values, dtype = e.constant(node.inputs[2]), e.dtype(indices)
    plain = values is not None and values.tolist() == [0, 1] and e.scalar(node.inputs[1]) == depth
    return (indices, -depth) if plain and dtype and dtype.is_integer() else None


def _extend_lookup(editor: Editor, node: ir.Node) -> Lookup | None:
    """Apply an element-wise operator to the table, if its operands are constants or look-ups."""
    operands = [value for value in node.inputs if value is not None]
    lookups: list[Lookup] = [value.meta[_LOOKUP] for value in operands if _LOOKUP in value.meta]
    if (
        not lookups
        or not e.is_op(node, *e.ELEMENTWISE)
        or len({rows for _, rows, _ in lookups}) > 1
    ):
        return None
    rank = max(len(e.dims(value) or "?") for value in operands if _LOOKUP in value.meta)
    arrays: list[Array | None] = []
    for value in node.inputs:
        if value is None or _LOOKUP in value.meta:
            arrays.append(value.meta[_LOOKUP][0] if value else None)
            continue
        array = e.constant(value)
        if array is None or array.ndim > rank or any(size != 1 for size in array.shape[:-1]):
            return None
        arrays.append(array.reshape(array.shape[-1:]))
    tables = run_node(node, arrays, editor.opset)
    return (tables[0], *lookups[0][1:]) if tables else None
