"""Converts each operator that allows it to float16, with a Cast where float32 is still read.

ONNX Runtime's converter writes invalid files for models with branches or loops, as detectors
have. Here those stay in float32, like the inputs and outputs.
"""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedOpsetsPass, ShapeInferencePass

from layerscope._onnx import cleanup
from layerscope._onnx import editing as e
from layerscope._onnx.editing import Editor
from layerscope._request import Array

# Runtimes lack float16 kernels for these, or their results need the range or the digits.
_KEPT = ("CumSum", "Range", "TopK", "RoiAlign", "Upsample", "Cast", "CastLike", "STFT", "DFT")
_HALF, _FULL = ir.DataType.FLOAT16, ir.DataType.FLOAT


def convert_to_float16(model: ir.Model) -> None:
    cleanup.normalize(model)
    ShapeInferencePass(strict_mode=False)(model)
    halves: dict[ir.Value | None, ir.Value] = {}

    def rule(editor: Editor, node: ir.Node) -> ir.Value | None:
        if not (kind := _data_parameter(node, editor.opset)):
            return None
        schema, inputs = onnx.defs.get_schema(node.op_type, editor.opset), list(node.inputs)
        for index, value in _values_of_type(kind, schema.inputs, node.inputs):
            inputs[index] = halves[value] = halves.get(value) or _to_half(editor, value)
        twin = editor.like(node, *inputs).producer()
        assert twin is not None
        twin.resize_outputs(len(node.outputs))
        for index, value in enumerate(twin.outputs[1:], 1):
            value.name = f"{twin.outputs[0].name}_{index}"
        results = list(twin.outputs)
        for old, new in zip(node.outputs, results, strict=True):
            new.meta["dtype"] = e.dtype(old)
        for index, _ in _values_of_type(kind, schema.outputs, node.outputs):
            results[index] = editor.op("Cast", results[index], to=_FULL)
            results[index].meta["dtype"] = _FULL
            halves[results[index]] = twin.outputs[index]
        for old, new in zip(node.outputs[1:], results[1:], strict=True):
            editor.replace(old, new)
        return results[0]

    Editor(model).rewrite(rule)
    cleanup.prune(model)
    RemoveUnusedOpsetsPass()(model)


def _data_parameter(node: ir.Node, opset: int) -> str | None:
    """The schema's name for the type of the node's data, if that is float32 and may be float16."""
    branches = any(attr.type == ir.AttributeType.GRAPH for attr in node.attributes.values())
    if branches or e.is_random(node) or not e.is_op(node, node.op_type) or node.op_type in _KEPT:
        return None
    index = 1 if node.op_type == "Where" else 0
    data = e.operand(node, index)
    if data is None or e.dtype(data) != _FULL or not isinstance(data.type, ir.TensorType | None):
        return None
    schema = onnx.defs.get_schema(node.op_type, opset)
    formal = schema.inputs[index]
    # A result of another parameter, such as a sequence, may follow the data's type unannounced.
    others = (out for out in schema.outputs if out.type_str != formal.type_str)
    follows = any("seq(" in name or "(float16" in name for out in others for name in out.types)
    follows = follows and node.op_type != "LayerNormalization"  # whose statistics stay float32
    return formal.type_str if "tensor(float16)" in formal.types and not follows else None


def _values_of_type(
    kind: str,
    formals: Sequence[onnx.defs.OpSchema.FormalParameter],
    values: Sequence[ir.Value | None],
) -> list[tuple[int, ir.Value]]:
    """Return the values of that type parameter, with indices. The last formal one may repeat."""
    present = ((n, value) for n, value in enumerate(values) if value is not None and value.name)
    return [(n, v) for n, v in present if formals[min(n, len(formals) - 1)].type_str == kind]


def _to_half(editor: Editor, value: ir.Value) -> ir.Value:
    if (array := e.constant(value)) is None:
        return editor.op("Cast", value, to=_HALF)
    name = value.name
    weight = editor.constant(_round_to_half(array), f"{name}_float32")
    if not value.is_graph_output():  # the new weight takes the name, which tells its layer
        ir.convenience.rename_values([value, weight], [weight.name or "", name or ""])
    return weight


def _round_to_half(array: Array) -> Array:
    """Round to float16. No finite number becomes infinite, and no epsilon becomes zero."""
    limits = np.finfo(np.float16)
    size = np.clip(np.abs(array), limits.smallest_subnormal, limits.max)
    ordinary = np.isfinite(array) & (array != 0)
    return np.where(ordinary, np.copysign(size, array), array).astype(np.float16)
