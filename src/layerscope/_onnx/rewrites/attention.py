"""Writes attention as ONNX Runtime's own MultiHeadAttention operator.

Query heads that share a key head become further rows of one head's queries, so each cached key is
read once. GroupQueryAttention is no faster on a CPU, and refuses some batches and masks.
"""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.editing import Dims, Editor
from layerscope._onnx.rewrites.attention_pattern import (
    HEADS_FIRST,
    Attention,
    Operand,
    before_repeat,
    dims,
    match_attention,
    may_be_equal,
)

_DOMAIN = "com.microsoft"
_IN_ORDER = [0, 1, 2, 3]
_MASKED = -1e30  # finite, so that a row of only such values gives no NaN


class _Heads(NamedTuple):
    """An operand with the `sizes` (batch, heads, length, size) once its axes are in `order`."""

    value: ir.Value
    order: list[int]
    sizes: Dims

    @property
    def unsplit(self) -> ir.Value | None:
        """The tensor of (batch, length, heads x size) that was split into these heads, if any."""
        split = e.producer(self.value, "Reshape") if self.order == HEADS_FIRST else None
        source = split.inputs[0] if split else None
        fits = source is not None and dims(source)[:-1] == dims(self.value)[:2]
        return source if fits else None


def fuse_attention(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Fuse softmax(scale Q K' + mask) V, up to the merging of the heads."""
    for found in match_attention(node, editor.opset):
        query = _read_heads(found.query)
        key, value = (
            _read_heads(found.key, (0, 1, 3, 2), True),
            _read_heads(found.value, repeats=True),
        )
        if query and key and value and _fits(found, query, key, value):
            return _write(editor, node, found, query, key, value)
    return None


def _read_heads(
    operand: Operand, axes: tuple[int, ...] = (0, 1, 2, 3), repeats: bool = False
) -> _Heads | None:
    order = [operand.order[axis] for axis in axes]
    value = before_repeat(operand.value) if repeats and order == _IN_ORDER else operand.value
    sizes = tuple(dims(value)[axis] for axis in order) if len(dims(value)) == 4 else ()
    return _Heads(value, order, sizes) if sizes and isinstance(sizes[1], int) else None


def _fits(found: Attention, query: _Heads, key: _Heads, value: _Heads) -> bool:
    """MatMul would broadcast a batch of 1 or a larger mask, which the fused operator does not."""
    batches = query.sizes[0], key.sizes[0], value.sizes[0]
    is_broadcast = 1 in batches and len(set(batches)) > 1
    if is_broadcast or not all(map(may_be_equal, batches, batches[1:])):
        return False
    heads, shared = int(query.sizes[1]), int(key.sizes[1])
    if heads % shared or value.sizes[1] != shared:
        return False
    for sizes in ((1,) * (4 - len(sizes)) + sizes for sizes in map(dims, found.masks)):
        if heads != shared and isinstance(sizes[1], int) and sizes[1] != 1:
            return False
        pairs = zip(sizes, query.sizes[:3], strict=False)
        if any(isinstance(size, int) and size != 1 and whole == 1 for size, whole in pairs):
            return False
    is_split = heads == shared and key.unsplit and value.unsplit
    return bool(is_split or (isinstance(key.sizes[3], int) and key.sizes[3] == value.sizes[3]))


def _write(
    editor: Editor, node: ir.Node, found: Attention, query: _Heads, key: _Heads, value: _Heads
) -> ir.Value:
    heads, shared = int(query.sizes[1]), int(key.sizes[1])
    group, reshape = heads // shared, partial(_reshape, editor)
    if group > 1:
        rows = reshape(_in_order(editor, query), 0, shared, -1, int(key.sizes[3]))
        queries = reshape(editor.op("Transpose", rows, perm=HEADS_FIRST), 0, 0, -1)
    else:
        order = [query.order[axis] for axis in HEADS_FIRST]
        queries = query.unsplit or reshape(_transpose(editor, query.value, order), 0, 0, -1)
    keys, values = key.unsplit, value.unsplit
    if not (keys and values):  # a cache, which the operator takes with its heads first
        keys, values = _in_order(editor, key), _in_order(editor, value)
    bias = [None, None, _make_bias(editor, found, query, key)] if found.masks else []
    attributes = {"num_heads": shared, "scale": found.scale}
    fused = editor.op(
        "MultiHeadAttention", queries, keys, values, *bias, domain=_DOMAIN, **attributes
    )
    if group > 1:  # from (batch, group x length, shared x size)
        rows = reshape(fused, 0, group, -1, shared, int(value.sizes[3]))
        fused = editor.op("Transpose", rows, perm=[0, 2, 3, 1, 4])
    if dims(node.outputs[0])[:-1] == (query.sizes[0], query.sizes[2]):
        return editor.like(node, fused, _integers(editor, 0, 0, -1), allowzero=None)
    return editor.like(node, reshape(fused, 0, 0, heads, -1), node.inputs[1])


def _make_bias(editor: Editor, found: Attention, query: _Heads, key: _Heads) -> ir.Value:
    """The operator broadcasts a mask only over the batch and the heads. Layers share the result."""
    group = int(query.sizes[1]) // int(key.sizes[1])
    made: dict[object, ir.Value] = found.masks[-1].meta.setdefault("biases", {})
    name = (found.masks, query.sizes[2], group, found.zeroes_nan)
    if name not in made or dims(found.masks[-1])[-1:] == (1,):
        mask = reduce(partial(editor.op, "Add"), found.masks)
        if found.zeroes_nan:
            mask = editor.op("Max", mask, editor.constant(np.array(_MASKED, np.float32)))
        lengths = [
            editor.op("Gather", editor.op("Shape", part.value), _integers(editor, part.order[2]))
            for part in (query, key)
        ]
        mask = editor.op(
            "Expand", mask, editor.op("Concat", _integers(editor, 1, 1), *lengths, axis=0)
        )
        made[name] = (
            editor.op("Tile", mask, _integers(editor, 1, 1, group, 1)) if group > 1 else mask
        )
    return made[name]


def _in_order(editor: Editor, part: _Heads) -> ir.Value:
    return _transpose(editor, part.value, part.order)


def _transpose(editor: Editor, value: ir.Value, order: list[int]) -> ir.Value:
    if order == _IN_ORDER:
        return value
    return editor.op("Transpose", value, perm=order)


def _reshape(editor: Editor, value: ir.Value, *sizes: int) -> ir.Value:
    return editor.op("Reshape", value, _integers(editor, *sizes))


def _integers(editor: Editor, *numbers: int) -> ir.Value:
    return editor.constant(np.array(numbers, np.int64))
