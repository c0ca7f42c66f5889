"""Finds JSON arrays of objects, also where they are cut short, damaged or inside other text."""

import json
import re
from typing import Any, NamedTuple, TypeGuard

from layerscope._logs.tables import Doubt, doubt_cut, doubt_lines

JsonObject = dict[str, Any]


class Array(NamedTuple):
    objects: list[JsonObject]
    doubts: list[Doubt]


def is_figure(value: object, limit: float = 1e15) -> TypeGuard[float]:
    """Tell whether a JSON value is a number that can be a time or a count."""
    return isinstance(value, int | float) and 0 <= value < limit


def find_arrays(text: str, keys: str) -> list[Array]:
    """Find the arrays. `keys` is a pattern for the keys that an object can start with."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return _salvage(text.replace("\n", " "), keys)
    listed = document.get("traceEvents") if isinstance(document, dict) else document
    if not isinstance(listed, list):
        return _salvage(text, keys)
    return [Array([item for item in listed if isinstance(item, dict)], [])]


def _salvage(text: str, keys: str) -> list[Array]:
    before, *pieces = re.split(rf'(?=\{{\s{{0,80}}"(?:{keys})"\s{{0,80}}:)', text)
    decoder = json.JSONDecoder(strict=False)
    arrays: list[Array] = []
    objects: list[JsonObject] = []
    unread: list[str] = []
    opened = before.rstrip().endswith("[")
    for piece in pieces:
        try:
            found, end = decoder.raw_decode(piece)
        except (ValueError, RecursionError):
            unread.append(piece)
            continue
        objects.append(found)
        rest = piece[end:].strip(", \t")
        if rest.startswith("]"):
            arrays.append(_array(objects, unread, opened))
            objects, unread, opened = [], [], rest.endswith("[")
        else:
            unread.append(rest)
    return [*arrays, _array(objects, unread, whole=False)] if objects else arrays


def _array(objects: list[JsonObject], unread: list[str], whole: bool) -> Array:
    cut = [] if whole else [doubt_cut("its JSON list lacks its start or its end")]
    return Array(objects, cut + doubt_lines(unread))
