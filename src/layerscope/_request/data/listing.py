"""Samples as they are stored, before they are turned into a model's inputs."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from layerscope._base.files import PathLike


class Text(NamedTuple):
    """A sentence, or a pair of them."""

    first: str
    second: str | None = None


class Entry(NamedTuple):
    """One stored sample. `content` is a file's path, a Text, a Pillow image or arrays by name."""

    origin: str
    content: object
    label: object = None


class Listing(NamedTuple):
    """Entries that can be read in any order, with the files that hold them."""

    size: int
    entry: Callable[[int], Entry]
    files: Sequence[PathLike] = ()
    label_names: Sequence[str] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, entries: Sequence[Entry], files: Sequence[PathLike]) -> "Listing":
        names = sorted({entry.label for entry in entries if isinstance(entry.label, str)})
        return cls(len(entries), entries.__getitem__, files, names)

    def read(self, numbers: Sequence[int] | None) -> Iterator[tuple[int, Entry]]:
        return ((n, self.entry(n)) for n in (range(self.size) if numbers is None else numbers))
