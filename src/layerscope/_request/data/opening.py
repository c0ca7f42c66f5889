"""Opens any form of data as a Dataset for one model."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from layerscope._base.errors import LayerscopeError
from layerscope._request.binding import CACHE_INPUT
from layerscope._request.data.audio import AudioEncoder, read_sound
from layerscope._request.data.files import list_path
from layerscope._request.data.images import ImageEncoder, read_image
from layerscope._request.data.layout import InputLayout
from layerscope._request.data.listing import Entry, Listing, Text
from layerscope._request.data.options import Data, make_repeatable
from layerscope._request.data.streams import Stream
from layerscope._request.data.text import TextEncoder
from layerscope._request.dataset import Dataset, Item
from layerscope._request.inputs import SOUND_SUFFIXES, Array
from layerscope._request.source import Source


class Encoder(Protocol):
    """Turns the content of an Entry into arrays by input name, and says how for the report."""

    def __call__(self, content: object, origin: str) -> Mapping[str, Array]: ...

    def describe(self) -> str: ...


def open_data(data: Data, name: str, layout: InputLayout, source: Source) -> Dataset:
    """Open the data and read its first sample, so that most mistakes show before any long work."""
    entries: Listing | Stream
    if isinstance(data, str | os.PathLike):
        entries = listing = list_path(data, layout)
        first = listing.entry(0) if listing.size else None
    else:
        data, listing = make_repeatable(data), Listing.of([], [])
        is_function = callable(data) and not hasattr(data, "__iter__")
        entries = Stream(name, data if is_function and callable(data) else lambda: data, layout)
        first = entries.peek()
    if first is None:
        raise LayerscopeError(f"{name} holds no samples. Give at least one.")
    reader = _Reader(entries, first, _choose_encoder(first.content, layout, source), layout)
    item = reader.encode(0, first)
    axes = dict.fromkeys(item.feeds.keys() - layout.ports.keys(), 0) | layout.batch_axes
    return Dataset(
        name,
        reader,
        labelled=first.label is not None,
        batch=layout.batch,
        batch_axes={name: axes[name] for name, a in item.feeds.items() if name in axes and a.ndim},
        files=listing.files,
        label_names=listing.label_names,
        class_names=layout.presets.class_names,
        notes=(*reader.describe(first), *listing.notes),
    )


def _kind(content: object) -> str:
    if isinstance(content, Mapping | Text):
        return "text" if isinstance(content, Text) else "arrays"
    is_sound = isinstance(content, Path) and content.suffix.lower() in SOUND_SUFFIXES
    return "sound" if is_sound else "an image"


def _choose_encoder(content: object, layout: InputLayout, source: Source) -> Encoder | None:
    kind = _kind(content)
    if kind == "arrays":
        return None
    if kind == "text":
        return TextEncoder(layout, source.tokenizer)
    if layout.presets.processor and not source.preprocess:
        return _ProcessorEncoder(layout.presets.processor, layout)
    return AudioEncoder(layout) if kind == "sound" else ImageEncoder(layout, source.preprocess)


class _ProcessorEncoder:
    """Prepares images or sound with a Hugging Face model's own processor."""

    def __init__(self, load: Callable[[], Any], layout: InputLayout) -> None:
        self._processor, self._names = load(), {*layout.parameters, *layout.ports}

    def describe(self) -> str:
        return f"The samples were prepared by the model's own {type(self._processor).__name__}."

    def __call__(self, content: object, origin: str) -> Mapping[str, Array]:
        rate = getattr(self._processor, "sampling_rate", None)
        if (_kind(content) == "sound") != bool(rate):
            raise LayerscopeError(f"{origin} is {_kind(content)}, which the model does not take.")
        if rate:
            made = self._processor(read_sound(content, origin, rate)[0], sampling_rate=rate)
        else:
            made = self._processor(read_image(content, origin))
        return {
            name: np.asarray(value[0])[None] for name, value in made.items() if name in self._names
        }


class _Reader:
    def __init__(
        self, entries: Listing | Stream, first: Entry, encoder: Encoder | None, layout: InputLayout
    ) -> None:
        self._entries, self._encoder, self._layout = entries, encoder, layout
        self._kind, self._labelled = _kind(first.content), first.label is not None

    @property
    def size(self) -> int | None:
        return self._entries.size

    def read(self, numbers: Sequence[int] | None) -> Iterator[Item]:
        return (self.encode(number, entry) for number, entry in self._entries.read(numbers))

    def encode(self, number: int, entry: Entry) -> Item:
        if _kind(entry.content) != self._kind or (entry.label is not None) != self._labelled:
            raise LayerscopeError(
                f"{entry.origin} differs from the first sample, which is {self._kind} "
                f"{'with' if self._labelled else 'without'} a label. Give samples of one kind."
            )
        feeds = self._layout.complete(self._to_arrays(entry), entry.origin)
        return Item(number, entry.origin, feeds, entry.label)

    def _to_arrays(self, entry: Entry) -> Mapping[str, Array]:
        if isinstance(entry.content, Mapping):
            return entry.content
        assert self._encoder
        return self._encoder(entry.content, entry.origin)

    def describe(self, first: Entry) -> Iterator[str]:
        if self._encoder:
            yield self._encoder.describe()
        given = self._to_arrays(first)
        open_ports = self._layout.open_ports if self._layout.fills_others else []
        filled = [port.name for port in open_ports if port.name not in given]
        if filled and not any(map(CACHE_INPUT.match, filled)):  # a decoder starts empty anyway
            more = f" and {len(filled) - 3} more" if len(filled) > 3 else ""
            yield (
                f"The data has no values for {', '.join(filled[:3])}{more}, so neutral ones were "
                "used: zeros, or ones for a mask or a scale. Give others with --input."
            )
