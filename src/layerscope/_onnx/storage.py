"""ONNX files to onnx-ir models and back, at any size."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from layerscope._onnx.file import extents, read_structure, tensor_array

SINGLE_FILE_BYTES = 1_900_000_000
"""Weights beyond this go into a second file, as protobuf holds 2 GiB at most."""
_MAP_TYPE = "layerscope.map_type"


def load(path: Path) -> ir.Model:
    """Load a model. Large tensors stay on disk until they are used, so `path` must outlast it."""
    proto = read_structure(path)
    stored = {}
    for tensor, _ in extents(proto, path):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        stored[entries["location"], int(entries.get("offset") or 0), tuple(tensor.dims)] = tensor

    def lazy(tensor: ir.ExternalTensor) -> ir.LazyTensor:
        source = stored[str(tensor.location), tensor.offset or 0, tensor.shape.numpy()]
        return ir.LazyTensor(
            partial(_read, source, path), tensor.dtype, tensor.shape, name=tensor.name
        )

    model = from_proto(proto)
    for value in initializers(model):
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = lazy(value.const_value)
    for node in all_nodes(model):
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, lazy(attribute.value))
    return model


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Convert a model. onnx-ir has no map types, so they wait in metadata until `save`."""
    for port in _ports(proto):
        if port.type.HasField("map_type") or port.type.sequence_type.elem_type.HasField("map_type"):
            port.metadata_props.add(key=_MAP_TYPE, value=port.type.SerializeToString().hex())
            port.ClearField("type")
    return ir.from_proto(proto)


def _restore_map_types(path: Path) -> None:
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    for port in _ports(proto):
        for entry in [entry for entry in port.metadata_props if entry.key == _MAP_TYPE]:
            port.type.ParseFromString(bytes.fromhex(entry.value))
            port.metadata_props.remove(entry)
    path.write_bytes(proto.SerializeToString())


def _ports(proto: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    return [*proto.graph.input, *proto.graph.output, *proto.graph.value_info]


def _read(tensor: onnx.TensorProto, path: Path) -> ir.TensorProtocol:
    return ir.tensor(tensor_array(tensor, path))


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Every node, including those in branches, loops and local functions."""
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def initializers(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.initializers.values()


def is_large(model: ir.Model) -> bool:
    tensors = (value.const_value for value in initializers(model))
    return sum(tensor.nbytes for tensor in tensors if tensor is not None) > SINGLE_FILE_BYTES


def save(model: ir.Model, path: Path) -> None:
    """Save a model in one file, or with its weights in `path` plus ".data" if it is too large."""
    data = f"{path.name}.data" if is_large(model) else None
    ir.save(model, path, format="protobuf", external_data=data, size_threshold_bytes=4096)
    values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
    if any(_MAP_TYPE in value.metadata_props for value in values):
        _restore_map_types(path)
