"""A copy of a model whose names survive a runtime's fusing and renaming."""

import re
from collections.abc import Mapping
from pathlib import Path

import onnx

from layerscope._base.files import PathLike
from layerscope._onnx.file import read_structure, write_copy
from layerscope._onnx.nodes import Node, defined_names, name_in_callers, named_nodes

STAMP = re.compile(r"__[nt]\d+__")


def write_stamped_copy(path: PathLike, folder: PathLike) -> tuple[Path, dict[str, str]]:
    """Write a runnable copy into `folder`; also return each stamp's `Op.name` or `Tensor.name`.

    Nodes become `__n<number>__`, and the main graph's internal values and initializers
    `__t<number>__`. The model's inputs and outputs keep their names.
    """
    model = read_structure(path)
    graph = model.graph
    stored = {value.name for value in graph.initializer}
    ports = ({value.name for value in graph.input} - stored) | {
        value.name for value in graph.output
    }
    internal = sorted(defined_names(graph) - ports - {""})
    renames = {name: f"__t{number}__" for number, name in enumerate(internal)}
    originals = {stamp: name for name, stamp in renames.items()}
    _stamp_nodes(graph, (), originals)
    _rename(graph, renames)
    target = Path(folder, f"stamped-{Path(path).stem[:100]}.onnx")
    write_copy(model, Path(path).expanduser(), target)
    return target, originals


def _stamp_nodes(
    graph: onnx.GraphProto, callers: tuple[Node, ...], originals: dict[str, str]
) -> None:
    for node in named_nodes(graph.node):
        node.proto.name = f"__n{len(originals)}__"
        originals[node.proto.name] = name_in_callers(node, callers)
        for inner in node.graphs:
            _stamp_nodes(inner, (*callers, node), originals)


def remove_stamps(text: str, originals: Mapping[str, str]) -> str:
    """A name that a runtime made of stamps, in the model's own words."""
    return STAMP.sub(lambda found: originals.get(found[0], ""), text)


def _rename(graph: onnx.GraphProto, renames: Mapping[str, str]) -> None:
    sparse = [value.values for value in graph.sparse_initializer]
    for named in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
        named.name = renames.get(named.name, named.name)
    for node in graph.node:
        node.input[:] = [renames.get(name, name) for name in node.input]
        node.output[:] = [renames.get(name, name) for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, renames)
