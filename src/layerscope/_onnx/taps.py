"""Writes copies of a model whose inner tensors can be read, or read and replaced."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import onnx
from onnx import helper

from layerscope._analysis.layer_errors.taps import Taps, list_taps
from layerscope._onnx.file import read_structure, write_copy
from layerscope._onnx.nodes import Node
from layerscope._records import Graph

COMPUTED, GIVEN, USE_GIVEN = "computed ", "given ", "use given "
"""The prefixes of a tap's output, and of its two inputs in a replayable copy."""


def read_taps(path: Path, graph: Graph) -> Taps:
    """List the taps in the main graph of the file, of which `graph` was read."""
    attributes: dict[str, Mapping[str, object]] = {}
    for node in map(Node, read_structure(path).graph.node):
        plain = {k: v for k, v in node.attrs.items() if isinstance(v, int | float | str | tuple)}
        attributes |= dict.fromkeys(node.outputs, plain)
    return list_taps(graph, attributes)


def write_exposed_copy(path: Path, names: Iterable[str], target: Path) -> None:
    """Add the tensors as outputs, after the model's own."""
    model = read_structure(path)
    outputs = {port.name for port in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in outputs)
    write_copy(model, path, target)


def write_replayable_copy(path: Path, dtypes: Mapping[str, int], target: Path) -> None:
    """Put a switch after each tensor in `dtypes`, so that its readers can get a given value."""
    model = read_structure(path)
    nodes = []
    for node in model.graph.node:
        names = [name for name in node.output if name in dtypes]
        node.output[:] = [COMPUTED * (name in dtypes) + name for name in node.output]
        nodes += [node, *(_switch(name) for name in names)]
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend(nodes)
    for name, dtype in dtypes.items():
        model.graph.output.add(name=COMPUTED + name)
        model.graph.input.append(helper.make_tensor_value_info(GIVEN + name, dtype, None))
        flag = helper.make_tensor_value_info(USE_GIVEN + name, onnx.TensorProto.BOOL, [])
        model.graph.input.append(flag)
    write_copy(model, path, target)


def _switch(name: str) -> onnx.NodeProto:
    """Choose with an If, since Where would broadcast and needs opset 9."""

    def branch(source: str) -> onnx.GraphProto:
        copy = helper.make_node("Identity", [source], [f"copy of {source}"])
        return helper.make_graph([copy], source, [], [onnx.ValueInfoProto(name=copy.output[0])])

    given, computed = branch(GIVEN + name), branch(COMPUTED + name)
    return helper.make_node(
        "If", [USE_GIVEN + name], [name], then_branch=given, else_branch=computed
    )
