"""Writes multi-head attention as ONNX Runtime's own MultiHeadAttention operator."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.editing import Dims, Editor

_DOMAIN = "com.microsoft"
_HEADS_FIRST, _TRANSPOSED = [0, 2, 1, 3], [0, 2, 3, 1]


class _Heads(NamedTuple):
    """A tensor of (batch, length, heads x size) that is split into heads, and scaled."""

    source: ir.Value
    heads: int
    scale: float


def fuse_attention(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Fuse softmax(scale Q K' + mask) V, from the split into heads to the merging of them."""
    swap = e.producer(node.inputs[0], "Transpose") if e.is_op(node, "Reshape") else None
    mixing = _sole_producer(swap.inputs[0], "MatMul") if swap else None
    softmax = _sole_producer(mixing.inputs[0], "Softmax") if mixing else None
    if not (swap and mixing and softmax) or e.attribute(swap, "perm") != _HEADS_FIRST:
        return None
    if e.attribute(softmax, "axis", -1 if editor.opset >= 13 else 1) not in (-1, 3):
        return None
    for scores, mask in _split_mask(softmax.inputs[0]):
        scores, scale = _before_scaling(scores)
        if (product := _sole_producer(scores, "MatMul")) is None:
            continue
        query, key = _match_heads(product.inputs[0]), _match_heads(product.inputs[1], _TRANSPOSED)
        value = _match_heads(mixing.inputs[1])
        if not (query and key and value and query.heads == key.heads == value.heads):
            continue
        sources = [part.source for part in (query, key, value)]
        scale *= query.scale * key.scale
        fits = _same_batch(sources) and (mask is None or _is_bias(mask, query))
        if value.scale == 1 and scale > 0 and fits and e.dtype(query.source) == ir.DataType.FLOAT:
            bias = [None, None, _expand_mask(editor, mask, query, key)] if mask else []
            fused = editor.op(
                "MultiHeadAttention",
                *sources,
                *bias,
                domain=_DOMAIN,
                num_heads=query.heads,
                scale=scale,
            )
            return _reshape_like(editor, node, fused, value.heads)
    return None


def _split_mask(value: ir.Value | None) -> Sequence[tuple[ir.Value | None, ir.Value | None]]:
    """List the ways to read a value as scores plus a mask, or else as scores alone."""
    if pairs := e.operand_orders(_sole_producer(value, "Add")):
        return pairs
    return [(value, None)]


def _reshape_like(editor: Editor, node: ir.Node, fused: ir.Value, heads: int) -> ir.Value:
    """Keep the last Reshape, whose target may refer to the four axes of its input."""
    split = editor.op("Reshape", fused, editor.constant(np.array([0, 0, heads, -1], np.int64)))
    return editor.like(node, split, node.inputs[1])


def _sole_producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    return e.producer(value, op_type) if value is not None and e.used_once(value) else None


def _before_scaling(value: ir.Value | None) -> tuple[ir.Value | None, float]:
    """Undo a multiplication or division by a number, and return that factor too."""
    node = e.producer(value, "Mul", "Div")
    for data, other in e.operand_orders(node):
        if node and (number := e.scalar(other)):
            if node.op_type == "Mul":
                return data, number
            if data is node.inputs[0]:
                return data, 1 / number
    return value, 1.0


def _match_heads(value: ir.Value | None, wanted: list[int] = _HEADS_FIRST) -> _Heads | None:
    value, scale = _before_scaling(value)
    order = [0, 1, 2, 3]
    while swap := _match_transpose(value):
        order = [swap[1][axis] for axis in order]
        value, factor = _before_scaling(swap[0])
        scale *= factor
    split = e.producer(value, "Reshape")
    if split is None or value is None or order != wanted or (source := split.inputs[0]) is None:
        return None
    before, after = _dims(source), _dims(value)
    if len(before) != 3 or len(after) != 4 or before[:2] != after[:2]:
        return None
    return _Heads(source, after[2], scale) if isinstance(after[2], int) else None


def _match_transpose(value: ir.Value | None) -> tuple[ir.Value | None, list[int]] | None:
    """Match a Transpose of four axes. PyTorch merges the first two of the keys around it."""
    if swap := e.producer(value, "Transpose"):
        order = e.attribute(swap, "perm", ())
        return (swap.inputs[0], order) if len(order) == 4 else None
    split = e.producer(value, "Reshape")
    swap = split and e.producer(split.inputs[0], "Transpose")
    merge = swap and e.producer(swap.inputs[0], "Reshape")
    if not (swap and merge and merge.inputs[0] and value) or e.attribute(swap, "perm") != [0, 2, 1]:
        return None
    before, merged = _dims(merge.inputs[0]), _dims(merge.outputs[0])
    same = len(before) == 4 and merged[1:] == before[2:]
    swapped = _dims(value) == (*before[:2], *before[:1:-1])
    return (merge.inputs[0], [0, 1, 3, 2]) if same and swapped else None


def _dims(value: ir.Value) -> Dims:
    return e.dims(value) or ()


def _same_batch(values: list[ir.Value]) -> bool:
    """MatMul would broadcast a batch of 1, which the fused operator does not."""
    return len({_dims(value)[0] for value in values}) == 1


def _is_bias(mask: ir.Value, query: _Heads) -> bool:
    """Whether a mask broadcasts to the scores without making them larger."""
    sizes = e.dims(mask)
    if sizes is None or len(sizes) > 4:
        return False
    scores = (_dims(query.source)[0], query.heads, _dims(query.source)[1])
    padded = (1,) * (4 - len(sizes)) + sizes
    return all(size == 1 or whole != 1 for size, whole in zip(padded, scores, strict=False))


def _expand_mask(editor: Editor, mask: ir.Value, query: _Heads, key: _Heads) -> ir.Value:
    """The operator broadcasts a mask only over the batch and the heads."""
    second = editor.constant(np.array([1], np.int64))
    lengths = [
        editor.op("Gather", editor.op("Shape", part.source), second) for part in (query, key)
    ]
    shape = editor.op("Concat", editor.constant(np.ones(2, np.int64)), *lengths, axis=0)
    return editor.op("Expand", mask, shape)
