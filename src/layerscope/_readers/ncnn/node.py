"""A layer with the shapes that reach it, as the rules for its shapes and its cost see it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from layerscope._readers.deployed import UnresolvedError, check_shape
from layerscope._readers.ncnn.param import Layer
from layerscope._records import Shape


class MismatchError(Exception):
    """A layer can't take the shapes that reach it. The message follows the layer's name."""


class Block(NamedTuple):
    """An array in the .bin file. A `tagged` one starts with its type, and any other is float32."""

    name: str
    shape: Shape
    tagged: bool
    dtype: str


@dataclass
class Node:
    """A rule lists the layer's `blocks` first, so they are known even if its shapes are not.

    `shapes` start with the batch, which ncnn keeps apart from a blob's dimensions.
    """

    layer: Layer
    shapes: list[Shape | None]
    batch: int
    dtype: str | None
    blocks: list[Block] = field(default_factory=list)
    lists_all_blocks: bool = True

    def get(self, key: int, default: int = 0) -> int:
        return self.layer.integer(key, default)

    def per_axis(self, keys: tuple[int, ...], default: int) -> Shape:
        """Read a setting for each axis, outermost first. The first key is the others' default."""
        return tuple(self.get(key, self.get(keys[0], default)) for key in reversed(keys))

    def dims(self, slot: int = 0) -> Shape:
        if (shape := self.shapes[slot]) is None:
            raise UnresolvedError
        return shape[1:]

    def all_dims(self) -> list[Shape]:
        return [self.dims(slot) for slot in range(len(self.shapes))]

    def evaluate(self, key: int) -> list[int]:
        return self.layer.evaluate(key, [(self.batch, *dims) for dims in self.all_dims()])

    def add_block(self, name: str, *shape: int, tagged: bool = False, int8: bool = False) -> None:
        dtype = "int8" if int8 else "float32"
        self.blocks.append(Block(name, check_shape(shape, self.layer.name), tagged, dtype))


def set_axis(dims: Shape, axis: int, *sizes: int) -> Shape:
    """Return the dimensions with `sizes` in place of one axis."""
    axis = range(len(dims))[axis]
    return (*dims[:axis], *sizes, *dims[axis + 1 :])
