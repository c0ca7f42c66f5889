"""Brings an ONNX model within the opset that rknn-toolkit2 reads."""

from collections.abc import Iterator
from math import pi, sqrt

import numpy as np
import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from layerscope._base.errors import describe
from layerscope._convert.conversion import ConverterError
from layerscope._onnx.nodes import named_nodes

MAX_OPSET = 19
MAX_IR_VERSION = 9

_Step = tuple[str, str, *tuple[str | float, ...]]  # its result, its operator and the operands

# Gelu as PyTorch spells it for older opsets, which the toolkit fuses again. It does not know
# ONNX's own definition, whose Erf would be left on the CPU. A text names the result of a step.
_GELU_END: list[_Step] = [
    ("sum", "Add", "curve", 1.0),
    ("gated", "Mul", "x", "sum"),
    ("y", "Mul", "gated", 0.5),
]
_GELU: dict[bytes, list[_Step]] = {
    b"none": [("scaled", "Div", "x", sqrt(2)), ("curve", "Erf", "scaled"), *_GELU_END],
    b"tanh": [
        ("square", "Mul", "x", "x"),
        ("cube", "Mul", "x", "square"),
        ("term", "Mul", "cube", 0.044715),
        ("inner", "Add", "x", "term"),
        ("scaled", "Mul", "inner", sqrt(2 / pi)),
        ("curve", "Tanh", "scaled"),
        *_GELU_END,
    ],
}


def within_limits(model: onnx.ModelProto) -> onnx.ModelProto:
    """Changes `model`. Its nodes also get the names that they have in our reports."""
    for node in named_nodes(model.graph.node):
        node.proto.name = node.name
    opsets = [one.version for one in model.opset_import if one.domain in ("", "ai.onnx")]
    if max(opsets, default=0) > MAX_OPSET:
        nodes = [part for node in model.graph.node for part in _in_older_operators(node)]
        del model.graph.node[:]
        model.graph.node.extend(nodes)
        model = _converted(model)
    model.ir_version = min(model.ir_version, MAX_IR_VERSION)
    return model


def _converted(model: onnx.ModelProto) -> onnx.ModelProto:
    types = {node.op_type for node in model.graph.node if not node.domain}
    limit = f"the toolkit reads opset {MAX_OPSET} at most"
    if newer := sorted(op for op in types if not onnx.defs.has(op, MAX_OPSET)):
        raise ConverterError(f"{limit}, which has no {', '.join(newer)}")
    try:
        return onnx.version_converter.convert_version(model, MAX_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ConverterError(f"{limit}, and lowering failed with {describe(error, 300)}") from error


def _in_older_operators(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    if node.op_type != "Gelu" or node.domain:
        yield node
        return
    form = next((one.s for one in node.attribute if one.name == "approximate"), b"none")
    names = {"x": node.input[0], "y": node.output[0]}
    for result, op, *operands in _GELU[form]:
        name, inputs = f"{node.name}_{result}", []
        for operand in operands:
            inputs.append(names[operand] if isinstance(operand, str) else f"{name}_constant")
            if not isinstance(operand, str):
                value = numpy_helper.from_array(np.array(operand, "float32"))
                yield helper.make_node("Constant", [], inputs[-1:], value=value)
        yield helper.make_node(op, inputs, [names.setdefault(result, name)], name)
