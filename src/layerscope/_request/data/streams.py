"""Lists the samples of a Python iterable, such as a DataLoader."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from layerscope._base.errors import LayerscopeError, describe
from layerscope._request.data.arrays import Stack, to_array
from layerscope._request.data.layout import InputLayout
from layerscope._request.data.listing import Entry, Text
from layerscope._request.inputs import IMAGE_SUFFIXES, SOUND_SUFFIXES


class Stream:
    """Reads an iterable again for each pass.

    A sample is known by its content, so it keeps its number if the next pass is shuffled.
    """

    def __init__(self, name: str, start: Callable[[], object], layout: InputLayout) -> None:
        self._name, self._start, self._layout = name, start, layout
        self._numbers: dict[tuple[bytes, int], int] = {}
        self._is_complete = False

    @property
    def size(self) -> int | None:
        return len(self._numbers) if self._is_complete else None

    def peek(self) -> Entry | None:
        return next(self._entries(), None)

    def read(self, numbers: Sequence[int] | None) -> Iterator[tuple[int, Entry]]:
        wanted, seen = None if numbers is None else set(numbers), Counter[bytes]()
        left = -1 if wanted is None else len(wanted)
        if not self._is_complete:
            self._numbers.clear()
        for entry in self._entries() if left else ():
            seen[digest := _digest(entry.content)] += 1
            key = digest, seen[digest]
            if self._is_complete and key not in self._numbers:
                raise self._changed()
            number = self._numbers.setdefault(key, len(self._numbers))
            if wanted is None or number in wanted:
                yield number, entry
                if (left := left - 1) == 0:
                    return
        if wanted is None and seen.total() != len(self._numbers):
            raise self._changed()
        self._is_complete = True

    def _changed(self) -> LayerscopeError:
        return LayerscopeError(
            f"{self._name} gave other samples when it was read again. Turn off random "
            "augmentation and drop_last, fix its seed, or give a list."
        )

    def _entries(self) -> Iterator[Entry]:
        for index, item in enumerate(self._items(), 1):
            origin = f"{self._name}, item {index}"
            content, label = self._separate_label(item)
            if isinstance(content, str | os.PathLike | Image.Image):
                yield Entry(origin, _to_content(content), _to_label(label))
            elif isinstance(content, list | tuple) and {type(text) for text in content} == {str}:
                yield from _text_batch(origin, content, label)
            else:
                stack = self._to_stack(origin, content, label)
                yield from map(stack.entry, range(stack.size))

    def _items(self) -> Iterator[object]:
        try:
            items = self._start()
            if isinstance(items, Mapping) or hasattr(items, "shape") or self._is_pair(items):
                items = [items]
            yield from items  # type: ignore[misc]
        except LayerscopeError:
            raise
        except (Exception, SystemExit) as error:
            raise LayerscopeError(
                f"Reading {self._name} raised {describe(error)}. It must give samples, each as "
                "inputs or as (inputs, label)."
            ) from error

    @staticmethod
    def _is_pair(items: object) -> bool:
        """Whether this is (all the inputs, all the labels), and not two samples."""
        if not (isinstance(items, tuple) and len(items) == 2 and hasattr(items[0], "shape")):
            return False
        return np.ndim(items[1]) != len(items[0].shape)

    def _separate_label(self, item: object) -> tuple[object, object]:
        """The last member of a tuple is a label, if the model has no input left for it."""
        if not isinstance(item, tuple | list) or not item or isinstance(item[0], int | float):
            return item, None
        if len(item) == 2 and not hasattr(item[0], "shape"):
            return item[0], item[1]
        if len(item) == (len(self._layout.open_ports) or 1) + 1:
            return item[:-1], item[-1]
        return item, None

    def _to_stack(self, origin: str, content: object, label: object) -> Stack:
        if not isinstance(content, Mapping):
            several = isinstance(content, tuple | list) and all(
                hasattr(c, "shape") for c in content
            )
            members = content if several and isinstance(content, Iterable) else [content]
            content = {f"arr_{index}": member for index, member in enumerate(members)}
        try:
            return Stack(origin, content, self._layout, label)
        except (TypeError, ValueError) as error:
            raise LayerscopeError(
                f"Can't convert {origin} to arrays ({describe(error, 160)}). Give arrays or "
                "tensors, alone, in a tuple or by name."
            ) from error


def _to_content(value: "str | os.PathLike[str] | Image.Image") -> object:
    if isinstance(value, str) and not value.lower().endswith((*IMAGE_SUFFIXES, *SOUND_SUFFIXES)):
        return Text(value)
    return value if isinstance(value, Image.Image) else Path(value)


def _to_label(label: object) -> object:
    if not hasattr(label, "shape"):
        return label
    array = to_array(label)
    return array if array.ndim else array.item()


def _text_batch(origin: str, texts: Sequence[str], label: object) -> Iterator[Entry]:
    labels = [None] * len(texts) if label is None else np.atleast_1d(to_array(label)).tolist()
    if len(labels) != len(texts):
        raise LayerscopeError(
            f"{origin} holds {len(texts)} samples and {len(labels)} labels. Give one label for "
            "each sample."
        )
    for text, answer in zip(texts, labels, strict=True):
        yield Entry(origin, _to_content(text), answer)


def _digest(content: object) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for part in content.values() if isinstance(content, Mapping) else [content]:
        if isinstance(part, np.ndarray | Image.Image):
            digest.update(part.tobytes())
        else:
            digest.update(repr(part).encode())
    return digest.digest()
