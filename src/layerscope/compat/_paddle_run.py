"""What the two Paddle drop-ins share: their inputs, and one observed run of the layer."""

import warnings
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import TypeGuard

from layerscope import _readers
from layerscope._analysis.model import analyse
from layerscope._base.errors import LayerscopeError, require
from layerscope._records import Model, Shape
from layerscope._request import Source

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    paddle = require("paddle", "paddle")
    from paddle.nn import Layer as Layer


class ArgumentError(LayerscopeError, ValueError):
    """Callers of the originals catch ValueError."""


def is_shape(value: object) -> TypeGuard[Sequence[int]]:
    return isinstance(value, list | tuple) and all(
        size is None or isinstance(size, Integral) for size in value
    )


def fix_free_size(shape: Sequence[int | None]) -> Shape:
    """The shape with 1 for its free size, of which there may be one."""
    free = [size is None or size == -1 for size in shape]
    sizes = tuple(1 if is_free else int(s or 0) for s, is_free in zip(shape, free, strict=True))
    if sum(free) > 1 or min(sizes, default=1) < 1:
        raise ArgumentError(
            f"The input size {tuple(shape)} can't be used. Give positive sizes; "
            "only the batch may be None or -1."
        )
    return sizes


def count_with_observer(
    source: Source, observer: Callable[[str, Layer, tuple[object, ...], object], None]
) -> Model:
    """Count the model, and call `observer(path, layer, inputs, output)` after each layer."""
    from layerscope._readers.paddle import layers

    return analyse(layers.read(_readers.load(source, run=True), observer=observer))
