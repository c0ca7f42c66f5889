"""Recognises softmax(scale Q K' + masks) V in the spellings of the exporters."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.editing import Dims

HEADS_FIRST = [0, 2, 1, 3]
_MAX_MASKS = 2  # T5 adds a bias for the positions, and then the mask


class Operand(NamedTuple):
    """A tensor of four axes, as `value` with its axes in `order` and multiplied by `scale`."""

    value: ir.Value
    order: list[int]
    scale: float


class Attention(NamedTuple):
    """The query and value have their heads first, and the key is transposed.

    `zeroes_nan` says that a query whose keys are all masked gives zeros.
    """

    query: Operand
    key: Operand
    value: Operand
    masks: tuple[ir.Value, ...]
    scale: float
    zeroes_nan: bool


def match_attention(node: ir.Node, opset: int) -> Iterator[Attention]:
    """Yield each way to read the nodes that end at this Reshape, which merges the heads."""
    swap = e.producer(node.inputs[0], "Transpose") if e.is_op(node, "Reshape") else None
    same = _sole_producer(swap.inputs[0], "Reshape") if swap else None
    mixing = swap and _sole_producer((same or swap).inputs[0], "MatMul")
    if not (swap and mixing) or e.attribute(swap, "perm") != HEADS_FIRST:
        return
    guarded = _before_nan_guard(mixing.inputs[0])
    softmax = e.producer(guarded, "Softmax") or _sole_producer(mixing.inputs[0], "Softmax")
    if not softmax or e.attribute(softmax, "axis", -1 if opset >= 13 else 1) not in (-1, 3):
        return
    for scores, masks in _split_masks(softmax.inputs[0], _MAX_MASKS):
        scores, scale = _before_scaling(scores)
        if product := _sole_producer(scores, "MatMul"):
            query, key, value = map(_match_operand, (*product.inputs, mixing.inputs[1]))
            scale *= query.scale * key.scale
            if same and not _keeps_shape(same, query):
                continue
            if value.scale == 1 and scale > 0 and e.dtype(query.value) == ir.DataType.FLOAT:
                yield Attention(query, key, value, masks, scale, guarded is not None)


def before_repeat(value: ir.Value) -> ir.Value:
    """Undo the repetition of each key or value head, with which grouped attention is exported."""
    merge = e.producer(value, "Reshape")
    repeat = merge and e.producer(merge.inputs[0], "Expand")
    widen = repeat and e.producer(repeat.inputs[0], "Unsqueeze")
    source = widen.inputs[0] if widen and e.axes(widen) == [2] else None
    if source is None or len(dims(source)) != 4:
        return value
    return source if all(map(may_be_equal, dims(source)[3:], dims(value)[3:])) else value


def may_be_equal(first: int | str, second: int | str) -> bool:
    """Sizes that could not be inferred may match. If they don't, the fused operator fails."""
    return first == second or any(str(size).startswith("?") for size in (first, second))


def dims(value: ir.Value) -> Dims:
    return e.dims(value) or ()


def _keeps_shape(reshape: ir.Node, query: Operand) -> bool:
    """Whether a Reshape of the result leaves it the batch, heads and length of the query."""
    before, after = dims(query.value), dims(reshape.outputs[0])
    if not len(before) == len(after) == 4:
        return False
    return all(may_be_equal(before[query.order[axis]], after[axis]) for axis in range(3))


def _before_nan_guard(value: ir.Value | None) -> ir.Value | None:
    """Match Where(IsNaN(x), 0, x), which PyTorch writes after the softmax."""
    choice = _sole_producer(value, "Where")
    test = choice and _sole_producer(choice.inputs[0], "IsNaN")
    if not (choice and test) or e.scalar(choice.inputs[1]) != 0:
        return None
    data = choice.inputs[2]
    is_private = data is not None and len(data.uses()) == 2 and not data.is_graph_output()
    return data if is_private and test.inputs[0] is data else None


def _split_masks(
    value: ir.Value | None, most: int
) -> Iterator[tuple[ir.Value | None, tuple[ir.Value, ...]]]:
    """List the ways to read a value as scores plus some masks."""
    yield value, ()
    for scores, mask in e.operand_orders(_sole_producer(value, "Add")) if most else ():
        for inner, masks in _split_masks(scores, most - 1):
            yield inner, (*masks, mask)


def _sole_producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """Return the node behind a value that only one node reads, apart from its shape."""
    if value is None or value.is_graph_output():
        return None
    readers = sum(not e.is_op(reader, "Shape") for reader, _ in value.uses())
    return e.producer(value, op_type) if readers == 1 else None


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


def _match_operand(value: ir.Value | None) -> Operand:
    value, scale = _before_scaling(value)
    order = [0, 1, 2, 3]
    while swap := _match_transpose(value):
        order = [swap[1][axis] for axis in order]
        value, factor = _before_scaling(swap[0])
        scale *= factor
    assert value is not None
    return Operand(value, order, scale)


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
    before, merged = dims(merge.inputs[0]), dims(merge.outputs[0])
    same = len(before) == 4 and merged[1:] == before[2:]
    swapped = dims(value) == (*before[:2], *before[:1:-1])
    return (merge.inputs[0], [0, 1, 3, 2]) if same and swapped else None
