"""What callers see of a model: its inputs, outputs and metadata."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.dtypes import declared_dims
from layerscope._onnx.folding import fold_constants
from layerscope._records import Shape

_METADATA = ("doc_string", "domain", "model_version", "producer_name", "producer_version")


def signature(model: onnx.ModelProto) -> dict[str, object]:
    """What a candidate must keep, under names that a message can quote."""
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer} if model.ir_version < 4 else set()
    inputs = [port for port in graph.input if port.name not in weights]
    return {
        "inputs": [(port.name, port.type.tensor_type.elem_type) for port in inputs],
        "outputs": [(port.name, port.type.tensor_type.elem_type) for port in graph.output],
        "dimensions": [declared_dims(p.type.tensor_type) for p in (*inputs, *graph.output)],
        "metadata": (
            [getattr(model, field) or None for field in _METADATA],
            {entry.key: entry.value for entry in model.metadata_props},
        ),
    }


def restore(model: ir.Model, original: ir.Model) -> None:
    """Restore what engines drop or change: metadata, unused inputs and output shapes."""
    for field in _METADATA:
        setattr(model, field, getattr(original, field))
    model.metadata_props.clear()
    model.metadata_props.update(original.metadata_props)
    model.graph.name, model.graph.doc_string = original.graph.name, original.graph.doc_string
    model.graph.metadata_props.update(original.graph.metadata_props)
    for index, port in enumerate(original.graph.inputs):
        known = {value.name for value in model.graph.inputs}
        if port.name not in known and not port.is_initializer():
            unused = ir.Value(name=port.name, type=port.type, shape=port.shape)
            model.graph.inputs.insert(index, unused)
    declared = {port.name: port for port in (*original.graph.inputs, *original.graph.outputs)}
    for port in (*model.graph.inputs, *model.graph.outputs):
        if twin := declared.get(port.name):
            port.doc_string = twin.doc_string
            port.metadata_props.update(twin.metadata_props)
            # Equal ones may still have lost their denotations, such as IMAGE or DATA_BATCH.
            port.type = twin.type if port.type == twin.type else port.type
            if port.is_graph_output() or port.shape == twin.shape:
                port.shape = twin.shape


def freeze(model: ir.Model) -> None:
    """Make constants of the initializers that are also inputs, so that they can be folded."""
    model.ir_version = max(model.ir_version, 4)
    for port in [port for port in model.graph.inputs if port.is_initializer()]:
        model.graph.inputs.remove(port)


def pin(model: ir.Model, shapes: Mapping[str, Shape]) -> None:
    """Fix the sizes of these inputs, and the symbols that they share with other values."""
    sizes: dict[str | None, int] = {}
    for port in model.graph.inputs:
        if port.name and port.name in shapes:
            named = zip(port.shape or (), shapes[port.name], strict=False)
            sizes |= {dim.value: size for dim, size in named if not isinstance(dim, int)}
            port.shape = ir.Shape(shapes[port.name])
    # Folding tells the outputs' sizes, where an exporter gave them symbols of their own.
    folded = model.clone()
    fold_constants(folded)
    for port, twin in zip(model.graph.outputs, folded.graph.outputs, strict=True):
        found = e.dims(twin)
        if found is not None and all(isinstance(size, int) for size in found):
            port.shape = ir.Shape(found)
    for unnamed in (None, "?", "None", "-1"):
        sizes.pop(unnamed, None)
    for value in (value for node in model.graph.all_nodes() for value in node.outputs):
        if value.shape is not None:
            dims = (d if isinstance(d, int) else sizes.get(d.value, d) for d in value.shape)
            value.shape = ir.Shape(dims)
