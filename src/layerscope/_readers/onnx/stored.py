"""The tensors that a file holds: initializers, and the values of Constant nodes."""

from math import prod
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper

from layerscope._base.errors import LayerscopeError
from layerscope._onnx.file import tensor_array
from layerscope._onnx.nodes import Node
from layerscope._onnx.wire import LARGE_BYTES
from layerscope._readers.onnx.inference import MAX_ELEMENTS
from layerscope._readers.onnx.values import FIXED, SMALL, Value

# Sizes and indices are read at once. So are a few floats, which may be a Resize's scales.
_READ_UP_TO: dict[int, int] = {
    **dict.fromkeys((TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL), SMALL),
    **dict.fromkeys((TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16), 10),
}
_LITERALS = {"float": TensorProto.FLOAT, "int": TensorProto.INT64, "string": TensorProto.STRING}


def stored_value(name: str, tensor: TensorProto | onnx.SparseTensorProto, path: Path) -> Value:
    shape = tuple(tensor.dims[:])
    if shape and (min(shape) < 0 or prod(shape) > MAX_ELEMENTS):
        raise LayerscopeError(
            f"The tensor {name} has the impossible shape {shape}. "
            "The file is damaged: export it again."
        )
    if not isinstance(tensor, TensorProto):
        return Value(name, shape, tensor.values.data_type, FIXED, stored=tensor)
    if _lacks_data(tensor, prod(shape)):
        raise LayerscopeError(
            f"The data of the tensor {name} does not fit its shape {shape}. "
            "The file is damaged: export it again."
        )
    wanted = prod(shape) <= _READ_UP_TO.get(tensor.data_type, -1)
    data = tensor_array(tensor, path) if wanted else None
    return Value(name, shape, tensor.data_type, FIXED, data, stored=tensor)


def _lacks_data(tensor: TensorProto, elements: int) -> bool:
    """Whether inline data is too short. No encoding fits more than four values in a byte."""
    inline = elements > LARGE_BYTES and tensor.data_location != TensorProto.EXTERNAL
    return inline and elements > 4 * tensor.ByteSize()


def initializers(graph: onnx.GraphProto, path: Path) -> list[Value]:
    dense = [stored_value(t.name, t, path) for t in graph.initializer]
    return dense + [stored_value(t.values.name, t, path) for t in graph.sparse_initializer]


def constant(node: Node, path: Path) -> Value:
    form = next(iter(node.attrs), "")
    content: Any = node.attrs.get(form)
    name, literal = next(iter(node.outputs), ""), form.removeprefix("value_")
    if literal in _LITERALS:
        content = helper.make_tensor(name, _LITERALS[literal], [], [content])
    elif literal[:-1] in _LITERALS:
        content = helper.make_tensor(name, _LITERALS[literal[:-1]], [len(content)], content)
    if not isinstance(content, TensorProto | onnx.SparseTensorProto):
        raise LayerscopeError(
            f"The Constant node {node.name} has no value. The file is damaged: export it again."
        )
    return stored_value(name, content, path)
