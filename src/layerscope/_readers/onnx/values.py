"""What is known of each value while a graph is walked, and the record of each node that ran."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from onnx import SparseTensorProto, TensorProto

from layerscope._base.errors import LayerscopeError
from layerscope._onnx.nodes import Node
from layerscope._records import Kind, Shape
from layerscope._request import Array

# What a value depends on. A result is at the highest level of its operands.
FIXED, SIZED, ACTIVE = range(3)  # the file alone; the inputs' shapes too; their values too

SMALL = 65536
"""The most elements of a tensor whose values are followed, in case a shape depends on them."""


@dataclass(slots=True, eq=False)
class Value:
    """A tensor, with its values in `data` if they are known, or a sequence of `items`.

    A tensor that the file holds has its proto in `stored`. A view has its owner in `base`.
    """

    name: str
    shape: Shape | None
    dtype: int
    level: int = ACTIVE
    data: "Array | None" = None
    items: "tuple[Value, ...] | None" = None
    stored: TensorProto | SparseTensorProto | None = None
    base: "Value | None" = None

    @property
    def elements(self) -> int | None:
        return None if self.shape is None else prod(self.shape)

    @property
    def resolved(self) -> bool:
        if self.items is None:
            return self.shape is not None
        return all(item.shape is not None for item in self.items)


Operands = Sequence[Value | None]
"""A node's inputs by position. One that is left out is None."""


class Scope(dict[str, Value]):
    """A graph's values by name. A subgraph also sees the values of the graphs around it."""

    def __init__(self, outer: "Scope | None" = None) -> None:
        self.outer = outer

    def __missing__(self, name: str) -> Value:
        if self.outer is None:
            raise LayerscopeError(
                f"The graph uses the value {name}, which no node, input or weight provides. "
                "The file is damaged: export it again."
            )
        return self.outer[name]


class Result(NamedTuple):
    """What a node's output will be."""

    shape: Shape | None
    dtype: int
    data: "Array | None" = None
    items: tuple[Value, ...] | None = None
    base: Value | None = None


UNKNOWN = Result(None, 0)


@dataclass(slots=True, eq=False)
class Step:
    """A node with the values that it met.

    `callers` are the nodes whose subgraphs or functions hold it, outermost first. `kind` is set
    where the walk knows better than the table of operators.
    """

    node: Node
    inputs: Operands
    outputs: Sequence[Value | None]
    opset: int
    repeat: int = 1
    callers: tuple[Node, ...] = ()
    kind: Kind | None = None


class UnknownShapeError(Exception):
    """A rule needs a shape or a value that is not known."""


class RejectedError(Exception):
    """An operator can't take the shapes that it is given."""


class DisputedError(RejectedError):
    """onnx's inference rejects the shapes. A runtime may still accept them."""


MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)
"""What a rule raises on a node whose attributes or ranks break its operator's specification."""


def operand(inputs: Operands, slot: int) -> Value | None:
    return inputs[slot] if slot < len(inputs) else None


def shape_of(inputs: Operands, slot: int = 0) -> Shape:
    value = operand(inputs, slot)
    if value is None or value.shape is None:
        raise UnknownShapeError
    return value.shape


def dtype_of(inputs: Operands, slot: int = 0) -> int:
    value = operand(inputs, slot)
    return value.dtype if value else 0


def data_of(inputs: Operands, slot: int) -> Array:
    value = operand(inputs, slot)
    if value is None or value.data is None:
        raise UnknownShapeError
    return value.data
