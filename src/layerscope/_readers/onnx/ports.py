"""Reads the inputs that an ONNX file declares."""

import ast
import re
from contextlib import suppress
from math import prod

import onnx

from layerscope._base.errors import LayerscopeError
from layerscope._onnx.dtypes import DTYPES, declared_dims
from layerscope._request import Port, Source
from layerscope._request.binding import CACHE_INPUT, Binding, bind_inputs, require_sizes
from layerscope._request.inputs import MAX_ELEMENTS

__all__ = [
    "CACHE_INPUT",
    "Binding",
    "Port",
    "bind",
    "declared_classes",
    "declared_ports",
    "require_sizes",
]


def bind(graph: onnx.GraphProto, source: Source) -> Binding:
    return bind_inputs(declared_ports(graph), source)


def declared_ports(graph: onnx.GraphProto) -> list[Port]:
    """List the inputs that must be fed. Old files also list their weights as inputs."""
    stored = {tensor.name for tensor in graph.initializer}
    stored.update(tensor.values.name for tensor in graph.sparse_initializer)
    return [
        _read_map(info, graph)
        if info.type.HasField("map_type")
        else _read_port(info.name, info.type)
        for info in graph.input
        if info.name not in stored
    ]


def declared_classes(model: onnx.ModelProto) -> list[str]:
    """List the characters or classes in the metadata, as PaddleOCR and Ultralytics store them."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if characters := metadata.get("character"):
        return re.split(r"\r?\n", characters.strip("\r\n"))
    with suppress(ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
        names = ast.literal_eval(metadata.get("names", ""))
        return [str(names[number]) for number in range(len(names))]
    return []


def _read_map(info: onnx.ValueInfoProto, graph: onnx.GraphProto) -> Port:
    """Give a map an entry for each key that a DictVectorizer knows, or else one entry."""
    declared, text = info.type.map_type, onnx.TensorProto.STRING
    readers = (n for n in graph.node if n.op_type == "DictVectorizer" and info.name in n.input)
    vocabularies = [attribute for node in readers for attribute in node.attribute]
    keys: list[int | str] = [key for known in vocabularies for key in known.ints]
    keys += [key.decode(errors="replace") for known in vocabularies for key in known.strings]
    keys = keys or ["a" if declared.key_type == text else 0]
    kind = declared.value_type.tensor_type.elem_type
    value = "1" if kind == text else 1 if kind == onnx.TensorProto.INT64 else 1.0
    return Port(info.name, is_tensor=False, entries=tuple((key, value) for key in keys))


def _read_port(name: str, declared: onnx.TypeProto) -> Port:
    if declared.HasField("optional_type"):
        return _read_port(name, declared.optional_type.elem_type)
    if declared.HasField("sequence_type"):
        return _read_port(name, declared.sequence_type.elem_type)._replace(is_tensor=False)
    dims, code = declared_dims(declared.tensor_type), declared.tensor_type.elem_type
    port = Port(name, dims, DTYPES.get(code), not declared.HasField("map_type"), code)
    sizes = [dim for dim in dims or () if isinstance(dim, int)]
    if min(sizes, default=0) < 0 or prod(size or 1 for size in sizes) > MAX_ELEMENTS:
        raise LayerscopeError(
            f"The model declares the input {port}, with a negative or absurdly large dimension. "
            "Export it again with the right shape."
        )
    return port
