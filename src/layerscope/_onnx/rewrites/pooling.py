"""Rewrites that make max-pooling, and what comes before it, cheaper."""

from itertools import pairwise

import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.editing import Editor
from layerscope._onnx.rewrites.activations import FINDERS

_VALLEYS = ("gelu", "silu", "mish", "hardswish")
"""Activations that fall to one minimum and then only rise."""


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


def pool_first(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Before a global max-pool, apply a costly activation only to the extremes of its input.

    A function with a single valley is largest at the smallest or at the largest input.
    """
    activated = e.operand(node, 0)
    last = activated.producer() if activated and e.used_once(activated) else None
    if last is None or not e.is_op(node, "GlobalMaxPool", "ReduceMax"):
        return None
    x = next(filter(None, (FINDERS[name](last) for name in _VALLEYS)), None)
    sizes = (x and e.dims(x)) or ()
    axes = e.axes(node) if node.op_type == "ReduceMax" else list(range(2, len(sizes)))
    if x is None or not sizes or not axes or all(sizes[axis] in (1, 2) for axis in axes):
        return None
    steps = _nodes_between(x, last)
    results = [step.outputs[0] for step in steps if step is not last]
    if any(value.is_graph_output() or not {*value.consumers()} <= {*steps} for value in results):
        return None
    extremes = [editor.along(op_type, x, axes) for op_type in ("ReduceMin", "ReduceMax")]
    copies: dict[ir.Value | None, ir.Value] = {x: editor.op("Concat", *extremes, axis=axes[0])}
    for step in steps:
        operands = (copies.get(value, value) for value in step.inputs)
        copies[step.outputs[0]] = editor.like(step, *operands)
    return editor.like(node, copies[activated], *node.inputs[1:])


def _nodes_between(start: ir.Value, last: ir.Node) -> list[ir.Node]:
    """The nodes that lead from `start` to `last`, in an order that can run."""
    earlier = (value.producer() for value in last.inputs if value and value is not start)
    nodes = [node for before in earlier if before for node in _nodes_between(start, before)]
    return list(dict.fromkeys([*nodes, last]))
