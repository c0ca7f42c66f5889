"""A model's local functions."""

from collections.abc import Iterable, Mapping

import onnx

from layerscope._base.errors import LayerscopeError
from layerscope._onnx.nodes import check_count

Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]
MAX_NESTING = 100


def local_functions(model: onnx.ModelProto) -> Functions:
    """Index the functions by domain, name and overload. Refuse any that expand without end."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    if functions:
        check_count(_expanded_size(model.graph.node, functions, {}, 0))
    return functions


def _expanded_size(
    nodes: Iterable[onnx.NodeProto],
    functions: Functions,
    sizes: dict[tuple[str, str, str], int],
    depth: int,
) -> int:
    total = 0
    for node in nodes:
        if depth > MAX_NESTING:
            raise LayerscopeError(
                f"The model's functions call each other in a cycle, or over {MAX_NESTING} deep, "
                f"at {node.op_type}. Export the model again."
            )
        key = (node.domain, node.op_type, node.overload)
        if key in functions and key not in sizes:
            sizes[key] = _expanded_size(functions[key].node, functions, sizes, depth + 1)
        total += sizes.get(key) or 1
        for attribute in node.attribute:
            if attribute.HasField("g"):
                total += _expanded_size(attribute.g.node, functions, sizes, depth + 1)
    return total


def instance(function: onnx.FunctionProto, call: onnx.NodeProto) -> onnx.GraphProto:
    """The function's body as a graph, with the call's attributes filled in."""
    graph = onnx.GraphProto(node=function.node)
    graph.input.extend(onnx.ValueInfoProto(name=name) for name in function.input)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in function.output)
    _fill_attributes(graph, {a.name: a for a in (*function.attribute_proto, *call.attribute)})
    return graph


def _fill_attributes(graph: onnx.GraphProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    for node in graph.node:
        for index, attribute in reversed(list(enumerate(node.attribute))):
            name, source = attribute.name, attribute.ref_attr_name
            if source in given:
                attribute.CopyFrom(given[source])
                attribute.name = name
            elif source:
                del node.attribute[index]
            elif attribute.HasField("g"):
                _fill_attributes(attribute.g, given)
