"""Parses a .param file, which lists an ncnn model's layers with their numbered settings."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from math import ceil, floor, trunc
from pathlib import Path
from typing import NamedTuple

from layerscope._base.files import read_text
from layerscope._readers.deployed import (
    MAX_TEXT_BYTES,
    DamageError,
    UnresolvedError,
    check_count,
    refuse_damage,
)
from layerscope._records import Shape

UNSET = -233
"""ncnn's mark for a size that is left out, or that is to be worked out."""
_ARRAY = -23300  # an array's key is this minus its number, and its first value is its length

# fmt: off
_UNARY: Mapping[str, Callable[[float], float]] = {
    "trunc": trunc, "ceil": ceil, "floor": floor, "round": round, "abs": abs, "neg": operator.neg,
}
_BINARY: Mapping[str, Callable[[float, float], float]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv,
    "//": operator.floordiv, "max": max, "min": min,
}
# fmt: on


class Layer(NamedTuple):
    """A line of the file. `bottoms` name the blobs that it reads, and `tops` those it writes."""

    type: str
    name: str
    bottoms: list[str]
    tops: list[str]
    settings: dict[int, str]

    def number(self, key: int, default: float = 0) -> float:
        return float(self.settings.get(key, default))

    def integer(self, key: int, default: int = 0) -> int:
        return int(self.number(key, default))

    def integers(self, key: int) -> list[int]:
        """Read an array. Newer files may write it under its plain number, with no length."""
        texts = self.settings.get(_ARRAY - key, "," + self.settings.get(key, "")).split(",")
        return [int(float(text)) for text in texts[1:] if text]

    def blob_dims(self, unset: int = 0) -> Shape:
        """Read the size that an Input, MemoryData or Reshape layer states, outermost axis first."""
        sizes = [self.integer(key, unset) for key in (2, 11, 1, 0)]
        return tuple(size for size in sizes if size != unset)

    def evaluate(self, key: int, shapes: Sequence[Shape]) -> list[int]:
        """Evaluate a list such as "-1,*(0h,2)". `shapes` are the inputs', with their batches."""
        stack: list[float] = []
        for token in reversed(re.findall(r'[^(),"]+', self.settings[key])):
            if token in _BINARY:
                stack.append(_BINARY[token](stack.pop(), stack.pop()))
            elif token in _UNARY:
                stack.append(_UNARY[token](stack.pop()))
            elif re.fullmatch(r"\d[whdcn]", token):
                shape = shapes[int(token[0])]
                axes = ("n", "nw", "nhw", "nchw", "ncdhw")[len(shape) - 1]
                stack.append(dict(zip(axes, shape, strict=True)).get(token[1], 1))
            elif token[0].isalpha():
                raise UnresolvedError
            else:
                stack.append(float(token))
        return [int(value) for value in reversed(stack)]


def read_layers(path: Path) -> list[Layer]:
    text = read_text(path, "model", max_bytes=MAX_TEXT_BYTES)
    with refuse_damage(path, "ncnn"):
        magic, (count, _), *lines = filter(None, map(str.split, text.splitlines()))
        if magic != ["7767517"]:
            raise DamageError("it does not start like one")
        if len(lines) < check_count(int(count)):
            raise DamageError(f"it has {len(lines)} of its {count} layers")
        layers = [_parse_layer(*words) for words in lines[: int(count)]]
        if not any(layer.type == "Input" for layer in layers):
            raise DamageError("it has no input")
        return layers


def _parse_layer(type: str, name: str, bottoms: str, tops: str, *rest: str) -> Layer:
    start, end = int(bottoms), int(bottoms) + int(tops)
    if not 0 <= start < end <= len(rest):
        raise DamageError(f"the layer {name[:80]} lacks some of its blobs")
    pairs = (word.partition("=") for word in rest[end:])
    # pnnx leaves an operator that ncnn lacks in the file, with named settings.
    settings = {int(key): value for key, _, value in pairs if key.lstrip("-").isdecimal()}
    return Layer(type, name, list(rest[:start]), list(rest[start:end]), settings)
