"""What callers see of a model: its inputs, outputs and metadata."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.cleanup import normalize, prune
from layerscope._onnx.dtypes import DTYPES, declared_dims
from layerscope._onnx.folding import fold_constants
from layerscope._records import Shape, Tensor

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


def list_tensors(model: ir.Model) -> dict[str | None, ir.Value]:
    """The outputs of the main graph and of its nodes, by name."""
    values = [*(value for node in model.graph for value in node.outputs), *model.graph.outputs]
    return {value.name: value for value in values}


def set_outputs(model: ir.Model, tensors: Sequence[Tensor]) -> None:
    """Make these tensors the outputs, and remove what they don't need. All inputs stay."""
    values, declared = list_tensors(model), set(model.graph.outputs)
    model.graph.outputs[:] = [values[tensor.name] for tensor in tensors]
    model.graph.sort()
    prune(model)
    inferred = model.clone()
    normalize(inferred)
    fold_constants(inferred)
    symbols = {str(size) for port in model.graph.inputs for size in port.shape or ()}
    types = {name: number for number, name in reversed([*DTYPES.items()])}
    for port, twin, tensor in zip(
        model.graph.outputs, inferred.graph.outputs, tensors, strict=True
    ):
        if port in declared:
            continue
        # The sizes in `tensor` hold for one input only, so only its rank is used.
        sizes = e.dims(twin) or ("?",) * len(tensor.shape or ())
        port.shape = ir.Shape(s if isinstance(s, int) or s in symbols else None for s in sizes)
        port.dtype = e.dtype(twin) or ir.DataType(types[tensor.dtype or "float32"])


def name_free_axes(model: ir.Model) -> None:
    """Give an exporter's symbols, such as s77, the names batch, height, width and length."""
    wanted: dict[str, str] = {}
    for port in model.graph.inputs:
        usual = (
            ("batch", "channels", "height", "width") if len(port.shape or ()) == 4 else ("batch",)
        )
        for axis, size in enumerate(port.shape or ()):
            if re.fullmatch(r"s\d+", str(size)):
                wanted.setdefault(str(size), usual[axis] if axis < len(usual) else "length")
    taken: Counter[str] = Counter()
    for symbol, name in wanted.items():
        taken[name] += 1
        wanted[symbol] = name if taken[name] == 1 or name == "batch" else f"{name}{taken[name]}"

    def rename(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int) or size.value is None:
            return size if isinstance(size, int) else None
        return re.sub(r"\bs\d+\b", lambda found: wanted.get(found[0], found[0]), size.value)

    for value in (*model.graph.inputs, *list_tensors(model).values()):
        if value.shape is not None:
            value.shape = ir.Shape(map(rename, value.shape))
