"""Loads two models so that they get the same input values wherever they can."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from layerscope import _readers
from layerscope._base.errors import LayerscopeError
from layerscope._request import Array, Loaded, Source, parse_inputs


def load_pair(a: Source, b: Source) -> tuple[Loaded, Loaded]:
    """One that knows no inputs gets the other's. The two names are different."""
    if _is_file(a) != _is_file(b):  # --checkpoint and its like are meant for the one that is built
        a, b = (_unbuilt(source) if _is_file(source) else source for source in (a, b))
    try:
        first = _load(a)
    except LayerscopeError as error:
        try:
            second = _load(b)
            first = _fed_like(a, second)
        except LayerscopeError:
            raise error from None
    else:
        second = _second(b, first)
    if first.name != second.name:
        return first, second
    names = [_typed(source) or first.name for source in (a, b)]
    if names[0] == names[1]:
        names = [f"{first.name} ({side})" for side in "AB"]
    return replace(first, name=names[0]), replace(second, name=names[1])


def read_feeds(loaded: Loaded) -> dict[str, Array]:
    """Nothing for a runtime's own file, which has no reader."""
    return _readers.feeds(loaded) if _readers.can_read(loaded) else {}


def same_values(a: Mapping[str, Array], b: Mapping[str, Array]) -> bool:
    others = [b[name] for name in a] if a.keys() == b.keys() else list(b.values())
    return len(a) == len(b) and all(map(np.array_equal, a.values(), others))


def _typed(source: Source) -> str:
    return os.fspath(source.model) if isinstance(source.model, str | os.PathLike) else ""


def _is_file(source: Source) -> bool:
    return os.path.isfile(os.path.expanduser(_typed(source)))


def _unbuilt(source: Source) -> Source:
    return replace(source, arg=None, checkpoint=None, pretrained=False, class_=None)


def _load(source: Source) -> Loaded:
    loaded = _readers.load(source, run=True)
    read_feeds(loaded)  # refuses inputs that are still unknown
    return loaded


def _second(source: Source, first: Loaded) -> Loaded:
    try:
        own = _load(source)
    except LayerscopeError:
        with suppress(LayerscopeError):
            return _fed_like(source, first)
        raise
    if read_feeds(own) and not same_values(read_feeds(own), read_feeds(first)):
        with suppress(LayerscopeError):
            fed = _fed_like(source, first)
            # A file refuses shapes that it can't take; a module would fail only when it runs.
            return fed if fed.format == "onnx" or _shapes(fed) == _shapes(own) else own
    return own


def _fed_like(source: Source, other: Loaded) -> Loaded:
    """By the inputs' names if there are several and those fit, else by their order."""
    feeds = read_feeds(other)
    if not feeds:
        raise LayerscopeError(f"{other.name} does not tell its inputs. Give them with --input.")
    bare = replace(source, args=None, kwargs=None)
    if len(feeds) > 1:
        with suppress(LayerscopeError):
            return _load(replace(bare, inputs=parse_inputs(feeds)))
    return _load(replace(bare, inputs=parse_inputs(list(feeds.values()))))


def _shapes(loaded: Loaded) -> list[Any]:
    return [getattr(array, "shape", None) for array in read_feeds(loaded).values()]
