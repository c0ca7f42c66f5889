"""Shape rules for sequences and optionals, whose members are followed one by one."""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from layerscope._onnx.nodes import Node
from layerscope._readers.onnx.shapes import RULES, Rule
from layerscope._readers.onnx.values import (
    Operands,
    Result,
    UnknownShapeError,
    Value,
    data_of,
    dtype_of,
    operand,
    shape_of,
)

MAX_MEMBERS = 4096
"""A longer sequence is not followed."""


def _items(inputs: Operands) -> list[Value]:
    sequence = operand(inputs, 0)
    if sequence is None or sequence.items is None or len(sequence.items) > MAX_MEMBERS:
        raise UnknownShapeError
    return list(sequence.items)


def _sequence(items: Operands) -> list[Result]:
    return [Result(None, dtype_of(items), items=tuple(filter(None, items)))]


def _position(inputs: Operands, slot: int, default: int) -> int:
    return int(data_of(inputs, slot).item()) if operand(inputs, slot) else default


def _insert(node: Node, inputs: Operands) -> list[Result]:
    items: list[Value | None] = [*_items(inputs)]
    items.insert(_position(inputs, 2, len(items)), inputs[1])
    return _sequence(items)


def _erase(node: Node, inputs: Operands) -> list[Result]:
    items = _items(inputs)
    del items[_position(inputs, 1, -1)]
    return _sequence(items)


def _at(node: Node, inputs: Operands) -> list[Result]:
    items, position = _items(inputs), inputs[1]
    if position and position.data is None and len({item.shape for item in items}) == 1:
        return [Result(items[0].shape, items[0].dtype)]
    item = items[_position(inputs, 1, 0)]
    return [Result(item.shape, item.dtype, item.data, base=item)]


def _split(node: Node, inputs: Operands) -> list[Result]:
    shape, whole = shape_of(inputs), inputs[0]
    axis = range(len(shape))[node.attrs.get("axis", 0)]
    sizes = data_of(inputs, 1).tolist() if operand(inputs, 1) else 1
    if isinstance(sizes, int):
        if shape[axis] > MAX_MEMBERS * sizes:
            raise UnknownShapeError
        sizes = [min(sizes, shape[axis] - start) for start in range(0, shape[axis], sizes)]
    kept = bool(operand(inputs, 1) or node.attrs.get("keepdims", 1))
    shapes = [(*shape[:axis], *[size] * kept, *shape[axis + 1 :]) for size in sizes]
    assert whole
    name = node.outputs[0]
    return _sequence(
        [Value(f"{name}[{n}]", dims, whole.dtype, whole.level) for n, dims in enumerate(shapes)]
    )


def _concat(node: Node, inputs: Operands) -> list[Result]:
    items = _items(inputs)
    if not node.attrs.get("new_axis"):
        return list(RULES["Concat"](node, items))
    shape = shape_of(items)
    axis = range(len(shape) + 1)[node.attrs["axis"]]
    return [Result((*shape[:axis], len(items), *shape[axis:]), dtype_of(items))]


def _identity(node: Node, inputs: Operands) -> list[Result]:
    if (value := operand(inputs, 0)) is None:
        raise UnknownShapeError
    return [Result(value.shape, value.dtype, value.data, value.items)]


def _length(node: Node, inputs: Operands) -> list[Result]:
    return [Result((), TensorProto.INT64, np.array(len(_items(inputs))))]


def _has_element(node: Node, inputs: Operands) -> list[Result]:
    value = operand(inputs, 0)
    known = value is None or value.resolved
    return [Result((), TensorProto.BOOL, np.array(value is not None) if known else None)]


SEQUENCE_RULES: Mapping[str, Rule] = {
    "SequenceEmpty": lambda node, inputs: _sequence(()),
    "SequenceConstruct": lambda node, inputs: _sequence(inputs),
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SequenceAt": _at,
    "SequenceLength": _length,
    "SplitToSequence": _split,
    "ConcatFromSequence": _concat,
    "Identity": _identity,
    "Optional": _identity,
    "OptionalGetElement": _identity,
    "OptionalHasElement": _has_element,
}
