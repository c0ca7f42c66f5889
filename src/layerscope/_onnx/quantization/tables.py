"""Stores large embedding tables in int8. That saves memory, and changes the time very little."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.editing import Editor

MIN_ELEMENTS = 250_000


def quantize_tables(model: ir.Model, keep_float: Collection[str]) -> None:
    """Give each row its own scale, which leaves far less error than any int8 layer adds."""

    def rule(editor: Editor, node: ir.Node) -> ir.Value | None:
        if not e.is_op(node, "Gather") or e.attribute(node, "axis") or node.name in keep_float:
            return None
        source, indices = node.inputs
        is_float = source is not None and e.dtype(source) == ir.DataType.FLOAT
        table = (
            e.constant(source) if source is not None and is_float and e.used_once(source) else None
        )
        if table is None or table.ndim != 2 or table.size < MIN_ELEMENTS:
            return None
        scales = np.maximum(np.abs(table).max(1, keepdims=True) / 127, np.float32(1e-20))
        name = f"{source and source.name}_quantized"
        stored = editor.constant(np.rint(table / scales).astype(np.int8), name)
        rows = editor.op("Cast", editor.like(node, stored, indices), to=ir.DataType.FLOAT)
        return editor.op("Mul", rows, editor.op("Gather", editor.constant(scales), indices))

    Editor(model).rewrite(rule)
