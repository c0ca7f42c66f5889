"""The sizes inside convolutions, products and attention, which both shapes and costs need."""

from typing import NamedTuple

from layerscope._onnx.nodes import Node
from layerscope._readers.onnx.families import CONVOLUTIONS, MATMULS, MS
from layerscope._readers.onnx.values import (
    Operands,
    RejectedError,
    data_of,
    operand,
    shape_of,
)
from layerscope._records import Shape


def broadcast(*shapes: Shape) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape != result:
            rank = max(len(shape), len(result))
            a, b = ((1,) * (rank - len(dims)) + dims for dims in (result, shape))
            if any(x != y and 1 not in (x, y) for x, y in zip(a, b, strict=True)):
                raise RejectedError("they do not broadcast")
            result = tuple(y if x == 1 else x for x, y in zip(a, b, strict=True))
    return result


def channels_last(node: Node) -> bool:
    return bool(node.attrs.get("channels_last")) or node.op.startswith(MS + "Nhwc")


def filter_shape(node: Node, inputs: Operands) -> Shape:
    """A convolution's weight, with its two channel dimensions first."""
    weight = shape_of(inputs, CONVOLUTIONS[node.op][0])
    return (weight[0], weight[-1], *weight[1:-1]) if node.op == MS + "NhwcConv" else weight


def windows(node: Node, sizes: Shape, kernel: Shape) -> Shape:
    """How many positions a sliding window takes along each axis."""
    attrs, rank = node.attrs, len(kernel)
    if len(sizes) != rank:
        raise RejectedError(f"its kernel needs an input with {rank + 2} dimensions")
    mode = attrs.get("auto_pad", "NOTSET")
    strides, dilations = (attrs.get(name) or (1,) * rank for name in ("strides", "dilations"))
    pads = (mode != "VALID" and attrs.get("pads")) or (0,) * 2 * rank
    if min(*strides, *dilations, *kernel) < 1:
        raise RejectedError("its kernel, strides and dilations must be positive")
    if mode.startswith("SAME"):
        return tuple(-(-size // stride) for size, stride in zip(sizes, strides, strict=True))
    counts = []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        room = size + pads[axis] + pads[axis + rank] - dilations[axis] * (kernel[axis] - 1) - 1
        count = room // stride + 1
        # Rounding up adds a window only if that starts before the padding at the end.
        if attrs.get("ceil_mode") and room % stride and count * stride < size + pads[axis]:
            count += 1
        if count < 1:
            raise RejectedError("the input is smaller than its kernel")
        counts.append(count)
    return tuple(counts)


def product(node: Node, inputs: Operands) -> tuple[Shape, int]:
    """The shape of a matrix product and the length that it contracts."""
    attrs, a = node.attrs, shape_of(inputs)
    if "K" in attrs:  # the second matrix is packed
        b: Shape = (attrs["K"], attrs["N"])
        b = b if attrs.get("transB", 1) else b[::-1]
    else:
        a, b = (
            _apply_transposes(node, a, "A"),
            _apply_transposes(node, shape_of(inputs, MATMULS[node.op][0]), "B"),
        )
    if not a or not b or a[-1] != b[-2:][0]:
        raise RejectedError("their inner dimensions differ")
    columns = b[-1:] if len(b) > 1 else ()
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *columns), a[-1]


def _apply_transposes(node: Node, shape: Shape, side: str) -> Shape:
    if node.attrs.get(f"transBatch{side}"):
        shape = (*shape[1:-1], shape[0], shape[-1])
    return (*shape[:-2], *shape[-2:][::-1]) if node.attrs.get(f"trans{side}") else shape


class Heads(NamedTuple):
    """Attention's sizes, under the names that the cost table reads."""

    batch: int
    heads: int
    queries: int
    keys: int
    key_width: int
    value_width: int


def _cache_length(inputs: Operands, slot: int, length_slot: int | None = None) -> int:
    """Tokens in a cache. A buffer of fixed size comes with the length that is in use."""
    if operand(inputs, slot) is None:
        return 0
    if length_slot is not None and operand(inputs, length_slot):
        return int(data_of(inputs, length_slot).item())
    return shape_of(inputs, slot)[-2]


def _standard_heads(node: Node, inputs: Operands) -> Heads:
    query, key, value = (shape_of(inputs, slot) for slot in range(3))
    keys = key[-2] + _cache_length(inputs, 4)
    if len(query) == 4:
        return Heads(query[0], query[1], query[2], keys, query[3], value[3])
    heads, shared = node.attrs["q_num_heads"], node.attrs["kv_num_heads"]
    return Heads(query[0], heads, query[1], keys, query[2] // heads, value[2] // shared)


def _projected_heads(node: Node, inputs: Operands) -> Heads:
    (batch, length, width), weight = shape_of(inputs), shape_of(inputs, 1)
    if width != weight[0]:
        raise RejectedError("the input's width differs from its weight's")
    heads = node.attrs["num_heads"]
    _, key, value = node.attrs.get("qkv_hidden_sizes") or (weight[1] // 3,) * 3
    past = _cache_length(inputs, 8) if node.op == MS + "QAttention" else _cache_length(inputs, 4, 6)
    return Heads(batch, heads, length, length + past, key // heads, value // heads)


def _multi_head(node: Node, inputs: Operands) -> Heads:
    query, heads = shape_of(inputs), node.attrs["num_heads"]
    batch, length, past = query[0], query[1], _cache_length(inputs, 6, 8)
    if len(query) == 5:  # query, key and value in one
        return Heads(batch, heads, length, length + past, query[4], query[4])
    key, width = shape_of(inputs, 1), query[2] // heads
    if len(key) == 5:  # key and value in one
        return Heads(batch, heads, length, key[1] + past, width, width)
    value = shape_of(inputs, 2)
    value_width = value[3] if len(value) == 4 else value[2] // heads
    return Heads(batch, heads, length, key[-2] + past, width, value_width)


def _grouped_heads(node: Node, inputs: Operands) -> Heads:
    (batch, length, width), heads = shape_of(inputs), node.attrs["num_heads"]
    width //= heads if operand(inputs, 1) else heads + 2 * node.attrs["kv_num_heads"]
    total = operand(inputs, 6)
    known = total is not None and total.data is not None
    keys = int(data_of(inputs, 6).item()) if known else length + _cache_length(inputs, 3)
    return Heads(batch, heads, length, keys, width, width)


ATTENTIONS = {
    "Attention": _standard_heads,
    "ai.onnx.preview.FlexAttention": _standard_heads,
    MS + "Attention": _projected_heads,
    MS + "QAttention": _projected_heads,
    MS + "MultiHeadAttention": _multi_head,
    MS + "GroupQueryAttention": _grouped_heads,
}
