"""One call of one Paddle operator, whether it was seen running or read from a file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from layerscope._records import Role, Shape
from layerscope._request import Array


class UnresolvedError(Exception):
    """A shape or a setting is not known without running the model."""


UNRESOLVED = (UnresolvedError, LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
"""What a rule raises on a call that it can't interpret. The call is then unknown, not an error."""


@dataclass(eq=False, slots=True)
class Value:
    """A tensor. `data` holds its values as a numpy array, where they are few and known."""

    name: str
    shape: Shape | None
    dtype: str | None
    role: Role = "activation"
    data: "Array | None" = None

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise UnresolvedError
        return self.shape


@dataclass(slots=True)
class Node:
    """`op` is the source's spelling, and `key` today's name, which the tables go by.

    `args` holds Values, lists of them and plain settings under the names in `signatures`.
    """

    name: str
    op: str
    key: str
    path: str
    args: Mapping[str, Any]
    outputs: list[Value] = field(default_factory=list)
    in_place: bool = False

    def get(self, name: str, default: object = None) -> Any:
        value = self.args.get(name)
        return default if value is None else value

    def shape(self, name: str = "x") -> Shape:
        dims: Shape = self.args[name].dims
        return dims

    def numbers(self, name: str) -> list[Any]:
        """A setting as a flat list, whether it was given as numbers or as tensors."""
        return _numbers(self.args.get(name))

    def ints(self, name: str) -> list[int]:
        return [int(number) for number in self.numbers(name)]

    def number(self, name: str, default: object = None) -> Any:
        return next(iter(self.numbers(name)), default)

    @property
    def operands(self) -> list[Value]:
        return list(values_in(list(self.args.values())))

    @property
    def channels_last(self) -> bool:
        return self.get("data_format") in ("NLC", "NWC", "NHWC", "NDHWC")


def words(text: str) -> tuple[str, ...]:
    """Long lists of operators are written as text."""
    return tuple(text.split())


def values_in(item: object) -> Iterator[Value]:
    if isinstance(item, Value):
        yield item
    elif isinstance(item, list | tuple):
        for member in item:
            yield from values_in(member)


def _numbers(item: object) -> list[Any]:
    if isinstance(item, Value):
        if item.data is None:
            raise UnresolvedError
        return list(item.data.ravel().tolist())
    if isinstance(item, list | tuple):
        return [number for member in item for number in _numbers(member)]
    return [] if item is None else [item]
