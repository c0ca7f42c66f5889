"""`--outputs`: a copy of an ONNX model that ends at the given outputs, tensors or layers."""

import difflib
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from layerscope import _readers
from layerscope._analysis.adjacency import Adjacency
from layerscope._base.errors import LayerscopeError
from layerscope._onnx import interface, storage
from layerscope._records import Graph, Tensor
from layerscope._request import Loaded


def cut_model(model: Loaded, names: Sequence[str], folder: Path) -> Loaded:
    """Write the copy into `folder`. Its outputs are in the order of `names`."""
    assert model.path
    graph, copy = _readers.read(model), storage.load(model.path)
    adjacency, known = Adjacency(graph), interface.list_tensors(copy)
    ends: dict[str, Tensor] = {}
    for name in names:
        tensors = _find_tensors(name, graph, adjacency)
        if not all(tensor.name in known for tensor in tensors):
            raise LayerscopeError(
                f"{name} is inside a branch, a loop or a function of {model.name}, so the model "
                "can't end there. Give --outputs a name from the main graph."
            )
        ends |= {tensor.name: tensor for tensor in tensors}
    interface.set_outputs(copy, list(ends.values()))
    path = Path(tempfile.mkdtemp(dir=folder), "model.onnx")
    storage.save(copy, path)
    return replace(model, path=path)


def _find_tensors(name: str, graph: Graph, adjacency: Adjacency) -> list[Tensor]:
    """Find a tensor of this name, or else what the node or the layer of this name gives out."""
    tensors = {t.name: t for op in graph.ops for t in op.outputs} | {
        t.name: t for t in graph.outputs
    }
    if name in tensors:
        return [tensors[name]]
    inside = {index for index, op in enumerate(graph.ops) if op.name == name} or {
        index for index, op in enumerate(graph.ops) if f"{op.path}.".startswith(f"{name}.")
    }
    found = [
        tensor
        for index in sorted(inside)
        for tensor in graph.ops[index].outputs
        if tensor.role == "activation"
        if tensor.name in adjacency.outputs
        or not inside.issuperset(adjacency.consumers[tensor.name])
    ]
    if found:
        return found
    similar = difflib.get_close_matches(name, {*tensors, *(op.path for op in graph.ops)})
    raise LayerscopeError(
        f"{graph.name} has no output, tensor, node or layer called '{name}'. Its outputs are "
        f"{', '.join(tensor.name for tensor in graph.outputs)}, and layerscope summary lists its "
        "layers." + (f" Similar names: {', '.join(similar)}." if similar else "")
    )
