"""Brings a model to the form that the quantisers need."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from layerscope._onnx import cleanup, storage
from layerscope._onnx import editing as e

PER_CHANNEL_OPSET = 13
_HALF, _FULL = ir.DataType.FLOAT16, ir.DataType.FLOAT


def prepare_model(model: ir.Model) -> ir.Model:
    """Return the model in float32, with plain weights, unique names and per-channel operators."""
    cleanup.normalize(model)
    _widen_float16(model)
    for node in list(model.graph.all_nodes()):
        _fold_weight(node)
    cleanup.prune(model)
    if model.opset_imports.get("", 0) < PER_CHANNEL_OPSET and not storage.is_large(model):
        model = _upgrade(model)
    NameFixPass()(model)
    return model


def _upgrade(model: ir.Model) -> ir.Model:
    """Raise the opset without declaring more shapes, which change what ONNX Runtime fuses.

    With them it makes a SkipLayerNormalization, which is slower on a CPU than its parts.
    """
    known = {v.name for node in model.graph for v in node.outputs if v.shape is not None}
    model = cleanup.upgrade_opset(model, PER_CHANNEL_OPSET)
    for value in (value for node in model.graph for value in node.outputs):
        if value.name not in known and not value.is_graph_output():
            value.shape = value.type = None
    return model


def _widen_float16(model: ir.Model) -> None:
    """Compute in float32, the only float type that int8 operators take. The interface is kept."""
    graph = model.graph
    inputs = [value for value in graph.inputs if value.dtype == _HALF]
    outputs = [value for value in graph.outputs if value.dtype == _HALF and value.producer()]
    for value in storage.initializers(model):
        if (tensor := value.const_value) and tensor.dtype == _HALF and value not in inputs:
            value.const_value, value.dtype = _to_float32(tensor), _FULL
    for node in graph.all_nodes():
        _widen_node(node)
    for value in inputs:
        users = tuple(value.uses())
        cast = ir.node("Cast", [value], {"to": _FULL})
        graph.insert_before(graph[0], cast)
        for user, index in users:
            user.replace_input_with(index, cast.outputs[0])
    for value in outputs:
        result = ir.Value(name=value.name, type=ir.TensorType(_HALF), shape=value.shape)
        value.name = f"{value.name}_float32"
        graph.append(ir.node("Cast", [value], {"to": _HALF}, outputs=[result]))
        graph.outputs[graph.outputs.index(value)] = result


def _widen_node(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if name in ("to", "dtype") and attribute.value == _HALF:
            node.attributes[name] = ir.AttrInt64(name, _FULL)
        elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _HALF:
            node.attributes[name] = ir.AttrTensor(name, _to_float32(attribute.value))
    bodies = [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
    for value in (*node.outputs, *(value for body in bodies for value in body.inputs)):
        value.meta.pop("dtype", None)
        if value.dtype == _HALF:
            value.dtype = _FULL


def _to_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def _fold_weight(node: ir.Node) -> None:
    """Make a constant of a weight that is behind a Cast to float32, a Transpose or an Identity."""
    is_cast = e.is_op(node, "Cast") and e.attribute(node, "to") == _FULL
    if not (is_cast or e.is_op(node, "Transpose", "Identity")):
        return
    array, result = e.constant(node.inputs[0]), node.outputs[0]
    if array is None or array.dtype.kind != "f" or result.is_graph_output() or node.graph is None:
        return
    if e.is_op(node, "Transpose"):
        array = np.ascontiguousarray(array.transpose(e.attribute(node, "perm")))
    tensor = ir.tensor(array.astype(np.float32) if is_cast else array, name=result.name)
    weight = ir.Value(name=result.name, type=ir.TensorType(tensor.dtype), const_value=tensor)
    node.graph.register_initializer(weight)
    ir.convenience.replace_all_uses_with(result, weight)
