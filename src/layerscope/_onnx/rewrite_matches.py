"""Finds the nodes that each rewrite would change, by making the rewrites on a copy in memory."""

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from layerscope._analysis.findings.context import RewriteMatch
from layerscope._onnx import cleanup, storage
from layerscope._onnx import editing as e
from layerscope._onnx.editing import Editor
from layerscope._onnx.file import onnx_bytes
from layerscope._onnx.nodes import Names
from layerscope._onnx.rewrites import REWRITES, apply_rewrite

MAX_NODES = 20_000
MAX_BYTES = 10**9
"""A larger model is not searched, as that could take longer than profiling it."""


def match_rewrites(path: Path) -> Iterator[RewriteMatch]:
    model, names = storage.load(path), Names()
    if len(model.graph) > MAX_NODES or onnx_bytes(path) > MAX_BYTES:
        return
    for node in model.graph:  # the names that the reader gives its operators
        node.name = names.claim(node.name or node.outputs[0].name or node.op_type)
    cleanup.tidy(model)
    editor, before = Editor(model), _describe_nodes(model)
    for name, rewrite in REWRITES.items():
        if not (places := apply_rewrite(editor, name)):
            continue
        after = _describe_nodes(model)
        changed = frozenset(node for node in before if after.get(node) != before[node])
        flags = ("--runtime-ops",) if rewrite.runtime_ops else ("--apply", name)
        optional = rewrite.runtime_ops or rewrite.opset > editor.opset
        yield RewriteMatch(name, rewrite.advice, flags, changed, places, rewrite.fuses, optional)
        before = after


def _describe_nodes(model: ir.Model) -> dict[str, object]:
    """Map each node to its window. A layer that only gets new weights runs as fast as before."""
    return {node.name or "": _window(node) for node in model.graph}


def _window(node: ir.Node) -> object:
    kernel = node.inputs[1] if node.op_type in ("Conv", "ConvTranspose") else None
    if kernel is not None:
        return (e.dims(kernel) or ())[2:]
    return node.attributes.get_ints("kernel_shape") if node.op_type == "MaxPool" else ()
