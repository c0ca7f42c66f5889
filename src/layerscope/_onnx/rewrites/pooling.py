"""Spatial pyramid pooling as a chain of small pools."""

from itertools import pairwise

import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.editing import Editor


def spp_cascade(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Pools of 5, 9 and 13 on one tensor become three of 5: the reaches of maxima add up."""
    if not _reach(node) or (data := node.inputs[0]) is None:
        return None
    pools = [(found, user) for user in data.consumers() if (found := _reach(user))]
    pools = sorted((pool for pool in pools if pool[1].graph is node.graph), key=lambda p: p[0])
    steps = [
        [b - a for a, b in zip(small, large, strict=True)]
        for (small, _), (large, _) in pairwise(pools)
    ]
    if not steps or any(min(step) < 0 or not any(step) for step in steps):
        return None
    result = None
    # The whole chain goes before the first of the pools, whatever their order in the graph.
    for step, (_, pool) in zip([pools[0][0], *steps], pools, strict=True):
        sizes = [2 * side + 1 for side in step]
        data = editor.like(pool, data, kernel_shape=sizes, pads=[*step, *step], auto_pad="NOTSET")
        if pool is node:
            result = data
        else:
            editor.replace(pool.outputs[0], data)
    return result


def _reach(node: ir.Node) -> list[int] | None:
    """How far a max-pool that keeps its input's size looks to each side."""
    if not e.is_op(node, "MaxPool") or any(value.name for value in node.outputs[1:]):
        return None
    sizes = e.attribute(node, "kernel_shape")
    reach = [size // 2 for size in sizes]
    plain = {*e.attribute(node, "strides", [1]), *e.attribute(node, "dilations", [1])} == {1}
    same = e.attribute(node, "auto_pad", "").startswith("SAME")
    centred = all(size % 2 for size in sizes) and (same or e.attribute(node, "pads") == reach * 2)
    return reach if plain and centred else None
