"""Loads two models so that they get the same input values wherever they can."""

import os
from contextlib import suppress
from dataclasses import replace

import numpy as np

from layerscope import _readers
from layerscope._base.errors import LayerscopeError
from layerscope._readers.samples import attach_data
from layerscope._request import Dataset, Feeds, Loaded, Source, parse_inputs
from layerscope._request.data import DataOptions


def load_pair(a: Source, b: Source) -> tuple[Loaded, Loaded]:
    """Load both models under different names. If only one declares its inputs, both use them."""
    a, b = _share_options(a, b)
    try:
        first = _load(a)
    except LayerscopeError as error:
        try:
            second = _load(b)
            first = _load_with_inputs_of(a, second)
        except LayerscopeError:
            raise error from None
    else:
        second = _load_second(b, first)
    return _name_apart(first, second, a, b)


def load_pair_to_count(a: Source, b: Source) -> tuple[Loaded, Loaded]:
    """Load both models under different names, without their weights."""
    a, b = _share_options(a, b)
    return _name_apart(_readers.load(a, run=False), _readers.load(b, run=False), a, b)


def _name_apart(first: Loaded, second: Loaded, a: Source, b: Source) -> tuple[Loaded, Loaded]:
    if first.name != second.name:
        return first, second
    names = [_given_name(source) or first.name for source in (a, b)]
    if names[0] == names[1]:
        names = [f"{first.name} ({side})" for side in "AB"]
    return replace(first, name=names[0]), replace(second, name=names[1])


def load_pair_with_data(
    a: Source, b: Source, options: DataOptions | None
) -> tuple[tuple[Loaded, Loaded], tuple[Dataset, Dataset] | None]:
    """Load two models and their data. If it fits both, the one that knows more prepares it."""
    if options is None:
        return load_pair(a, b), None
    a, b = _share_options(a, b)
    step = -1 if (_has_presets(b), _is_file(b)) > (_has_presets(a), _is_file(a)) else 1
    leader, follower = (a, b)[::step]
    led = attach_data(_readers.load(replace(leader, sample={}), run=True), options.data)
    first, second = (led, _follow(follower, *led, options))[::step]
    return _name_apart(first[0], second[0], a, b), (first[1], second[1])


def _follow(
    source: Source, leader: Loaded, dataset: Dataset, options: DataOptions
) -> tuple[Loaded, Dataset]:
    if not _has_presets(source):
        with suppress(LayerscopeError):
            loaded = _load_with_inputs_of(source, leader)
            pairs = zip(
                _readers.declared_ports(loaded) or (), read_feeds(loaded).values(), strict=False
            )
            if all(port.accepts(array.shape) for port, array in pairs):
                return loaded, dataset
    return attach_data(_readers.load(replace(source, sample={}), run=True), options.data)


def _has_presets(source: Source) -> bool:
    """Whether the model brings its own preprocessing."""
    is_zoo = _given_name(source).partition(":")[0] in _readers.ZOOS and not _is_file(source)
    return is_zoo or any(hasattr(source.model, n) for n in ("pretrained_cfg", "main_input_name"))


def _share_options(a: Source, b: Source) -> tuple[Source, Source]:
    """Keep --checkpoint and its like for the model that is built, if the other is a file."""
    if _is_file(a) == _is_file(b):
        return a, b
    return (_without_build_flags(a), b) if _is_file(a) else (a, _without_build_flags(b))


def read_feeds(loaded: Loaded) -> Feeds:
    """Return the model's inputs, or nothing for a native file that has no reader."""
    return _readers.feeds(loaded) if _readers.can_read(loaded) else {}


def same_values(a: Feeds, b: Feeds) -> bool:
    others = [b[name] for name in a] if a.keys() == b.keys() else list(b.values())
    return len(a) == len(b) and all(map(np.array_equal, a.values(), others))


def _given_name(source: Source) -> str:
    return os.fspath(source.model) if isinstance(source.model, str | os.PathLike) else ""


def _is_file(source: Source) -> bool:
    return os.path.isfile(os.path.expanduser(_given_name(source)))


def _without_build_flags(source: Source) -> Source:
    return replace(source, arg=None, checkpoint=None, pretrained=False, class_=None)


def _load(source: Source) -> Loaded:
    loaded = _readers.load(source, run=True)
    read_feeds(loaded)  # refuses inputs that are still unknown
    return loaded


def _load_second(source: Source, first: Loaded) -> Loaded:
    try:
        own = _load(source)
    except LayerscopeError:
        with suppress(LayerscopeError):
            return _load_with_inputs_of(source, first)
        raise
    if read_feeds(own) and not same_values(read_feeds(own), read_feeds(first)):
        with suppress(LayerscopeError):
            fed = _load_with_inputs_of(source, first)
            # A file refuses shapes that it can't take; a module would fail only when it runs.
            return fed if fed.format == "onnx" or _shapes(fed) == _shapes(own) else own
    return own


def _load_with_inputs_of(source: Source, other: Loaded) -> Loaded:
    """Load with the other model's input values, by name if the names fit, else by order."""
    feeds = read_feeds(other)
    if not feeds:
        raise LayerscopeError(f"{other.name} does not declare its inputs. Give them with --input.")
    bare = replace(source, args=None, kwargs=None)
    if len(feeds) > 1:
        with suppress(LayerscopeError):
            return _load(replace(bare, inputs=parse_inputs(feeds)))
    return _load(replace(bare, inputs=parse_inputs(list(feeds.values()))))


def _shapes(loaded: Loaded) -> list[object]:
    return [getattr(array, "shape", None) for array in read_feeds(loaded).values()]
