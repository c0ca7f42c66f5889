"""ShuffleNet's channel shuffle as one copy, where it takes a Transpose and then a split."""

import numpy as np
import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.editing import Editor
from layerscope._request import Array


def shuffle_gather(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Gathers the shuffled channels; where they are only sliced, each slice gathers its own."""
    if not (found := _shuffle(node)):
        return None
    data, order = found

    def gather(channels: slice) -> ir.Value:
        return editor.op("Gather", data, editor.constant(order[channels]), axis=1)

    whole, users = gather(slice(None)), node.outputs[0].consumers()
    parts = [part for user in users if user.graph is node.graph and (part := _sliced(user))]
    if len(parts) == len(users):
        for user, value in zip(users, list(map(gather, parts)), strict=True):
            editor.replace(user.outputs[0], value)
    return whole


def _shuffle(node: ir.Node) -> tuple[ir.Value, Array] | None:
    """The input and the new order of its channels: Reshape to groups, Transpose, Reshape back."""
    swap = e.producer(node.inputs[0], "Transpose") if e.is_op(node, "Reshape") else None
    split = e.producer(swap.inputs[0], "Reshape") if swap else None
    if not swap or not split or (data := split.inputs[0]) is None:
        return None
    whole, grouped = e.dims(data), e.dims(split.outputs[0])
    if not whole or not grouped or len(whole) < 2 or e.dims(node.outputs[0]) != whole:
        return None
    if (grouped[:1], grouped[3:]) != (whole[:1], whole[2:]) or len(grouped) != len(whole) + 1:
        return None
    groups, size = grouped[1:3]
    swapped = e.attribute(swap, "perm") == [0, 2, 1, *range(3, len(grouped))]
    alone = e.used_once(split.outputs[0]) and e.used_once(swap.outputs[0])
    if not (swapped and alone and isinstance(groups, int) and isinstance(size, int)):
        return None
    return data, np.arange(groups * size, dtype=np.int64).reshape(groups, size).T.ravel()


def _sliced(node: ir.Node) -> slice | None:
    if not e.is_op(node, "Slice"):
        return None
    start, end, axis = (e.constant(e.operand(node, index)) for index in (1, 2, 3))
    if start is None or end is None or axis is None or axis.tolist() != [1]:
        return None
    steps = e.operand(node, 4)
    return slice(start.item(), end.item()) if steps is None or e.scalar(steps) == 1 else None
