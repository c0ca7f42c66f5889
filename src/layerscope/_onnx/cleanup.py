"""layerscope's own engine. It needs nothing beyond the base install."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from layerscope._onnx import editing as e
from layerscope._onnx.editing import Editor
from layerscope._onnx.folding import fold_constants
from layerscope._onnx.rewrites import affine, convolutions

_MAX_SWEEPS = 4


def clean(model: ir.Model) -> None:
    """`tidy`, then fold BatchNorm, channel scales and padding into their convolutions."""
    tidy(model)
    editor = Editor(model)
    rules = (convolutions.fold_batchnorm, affine.fold_channelwise, convolutions.fold_padding)
    for _ in range(_MAX_SWEEPS):
        if not sum(map(editor.rewrite, rules)):
            break
    prune(model)


def tidy(model: ir.Model) -> None:
    """Fold constants, and remove nodes that are dead, repeated or do nothing.

    This brings the exporters' different spellings to the form that the rewrites look for.
    """
    normalize(model)
    for _ in range(_MAX_SWEEPS):
        changes = fold_constants(model)
        editor = Editor(model)
        changes += editor.rewrite(_merge_pair) + editor.rewrite(_skip_no_op)
        prune(model)
        passes.DeduplicateInitializersPass(size_limit=4)(model)
        if not any(map(e.is_random, model.graph)):  # two equal random nodes are two draws
            changes += passes.CommonSubexpressionEliminationPass()(model).modified
        if not changes:
            break


def normalize(model: ir.Model) -> None:
    """Inline local functions, and make every constant an initializer."""
    if model.ir_version < 4:  # which had to list every weight as an input
        passes.RemoveInitializersFromInputsPass()(model)
        model.ir_version = 4
    model.graph.sort()
    if model.functions:
        passes.InlinePass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    prune(model)


def upgrade_opset(model: ir.Model, opset: int) -> ir.Model:
    """Return a tidy copy in a newer opset. onnx's converter takes no model over 2 GB."""
    proto = onnx.version_converter.convert_version(ir.to_proto(model), opset)
    proto.ir_version = max(
        proto.ir_version, onnx.helper.find_min_ir_version_for(proto.opset_import, True)
    )
    copy = ir.from_proto(proto)
    tidy(copy)
    return copy


def prune(model: ir.Model) -> None:
    passes.RemoveUnusedNodesPass()(model)


def _skip_no_op(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Replace a node that does nothing with its input."""
    data, result = e.operand(node, 0), node.outputs[0]
    if data is None or any(v.uses() or v.is_graph_output() for v in node.outputs[1:]):
        return None
    if result.is_graph_output() and (data.producer() is None or data.is_graph_output()):
        return None  # something has to give the output its name
    return data if e.is_op(node, node.op_type) and _does_nothing(node, data) else None


def _does_nothing(node: ir.Node, data: ir.Value) -> bool:
    match node.op_type:
        case "Identity":
            return True
        case "Dropout":
            return not e.is_random(node)
        case "Cast":
            return bool(e.attribute(node, "to") == e.dtype(data))
        case "Concat":
            return len(node.inputs) == 1
        case "Transpose":
            order = e.attribute(node, "perm")
            return bool(order and order == sorted(order))
        case "Reshape" | "Expand" | "Flatten":
            return e.dims(data) is not None and e.dims(data) == e.dims(node.outputs[0])
        case "Slice":
            return _takes_everything(node, data)
        case "Mul" | "Div":  # exactly 1: anything near it is there for a reason
            return e.scalar(node.inputs[1]) == 1 and not _adds_an_axis(node, data)
    return False


def _takes_everything(node: ir.Node, data: ir.Value) -> bool:
    starts, ends, axes, steps = (e.constant(e.operand(node, index)) for index in range(1, 5))
    if starts is None or ends is None or not all(map(e.is_constant, filter(None, node.inputs[3:]))):
        return False
    sizes, indices = e.dims(data), range(ends.size) if axes is None else axes.tolist()
    lengths = [sizes[axis] if sizes else "?" for axis in indices]
    whole = [length if isinstance(length, int) else e.TO_THE_END for length in lengths]
    return not starts.any() and bool(
        np.all(ends >= whole) and (steps is None or np.all(steps == 1))
    )


def _adds_an_axis(node: ir.Node, data: ir.Value) -> bool:
    return node.inputs[1] is not None and bool(e.dims(node.inputs[1])) and not e.dims(data)


def _merge_pair(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Merge two Transposes in a row, or two Reshapes."""
    data = e.operand(node, 0)
    if data is None or not e.used_once(data):
        return None
    if e.is_op(node, "Transpose") and (first := e.producer(data, "Transpose")) is not None:
        inner, outer = e.attribute(first, "perm"), e.attribute(node, "perm")
        if inner and outer:
            return editor.like(node, first.inputs[0], perm=[inner[axis] for axis in outer])
    first = e.producer(data, "Reshape", "Flatten", "Squeeze", "Unsqueeze")
    if e.is_op(node, "Reshape") and first is not None:
        target = e.constant(e.operand(node, 1))
        if target is not None and np.all(target):  # a 0 would copy from another tensor
            return editor.like(node, first.inputs[0], node.inputs[1])
    return None
