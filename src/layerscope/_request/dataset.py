"""What goes into a model and comes out of it: feeds, outputs and the user's samples."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol, TypeAlias

from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike
from layerscope._request.inputs import Array

Feeds: TypeAlias = Mapping[str, Array]
"""The inputs of one call by name, in the model's order."""

Outputs: TypeAlias = Mapping[str, Array]
"""The results of one call by name, in the model's order. A sequence's members are `name[0]`, ..."""


class Sample(NamedTuple):
    """One example with a batch of 1, and the right answer to it if that is known."""

    feeds: Feeds
    label: object = None


class Item(NamedTuple):
    """A sample with its number in the dataset, and its `origin` as messages name it."""

    number: int
    origin: str
    feeds: Feeds
    label: object = None


class Batch(NamedTuple):
    """The feeds of one call. Rows beyond the `items` are filler, and must not be scored."""

    feeds: Feeds
    items: Sequence[Item]


class ItemReader(Protocol):
    @property
    def size(self) -> int | None: ...

    def read(self, numbers: Sequence[int] | None) -> Iterator[Item]:
        """Read these samples, or all of them. A stream gives them in its own order."""


@dataclass(frozen=True)
class Dataset:
    """Samples that are read only when needed, and can be read again. None is ever repeated.

    `batch` is the batch that the model was loaded for, and `batch_axes` has the inputs that share
    it. `label_names` are all the labels, if they are text. `class_names` are the model's own, in
    the order of its outputs. `numbers` selects a part of the samples.
    """

    name: str
    reader: ItemReader
    labelled: bool = False
    batch: int = 1
    batch_axes: Mapping[str, int] = field(default_factory=dict)
    files: Sequence[PathLike] = ()
    label_names: Sequence[str] = ()
    class_names: Sequence[str] = ()
    notes: tuple[str, ...] = ()
    numbers: Sequence[int] | None = None

    def __iter__(self) -> Iterator[Sample]:
        return (Sample(item.feeds, item.label) for item in self.items())

    def items(self) -> Iterator[Item]:
        return self.reader.read(self.numbers)

    @property
    def size(self) -> int | None:
        """The number of samples, or None for a stream that has not been read to its end."""
        return self.reader.size if self.numbers is None else len(self.numbers)

    def count(self) -> int:
        return sum(1 for _ in self.items()) if self.size is None else self.size

    def take(self, count: int) -> "Dataset":
        return replace(self, numbers=self._list_numbers()[:count])

    def split(self, *sizes: int, seed: int = 0) -> list["Dataset"]:
        """Shuffle the samples, and return disjoint parts of these sizes and then the rest."""
        numbers = list(self._list_numbers())
        random.Random(seed).shuffle(numbers)  # folders and files are often sorted by class
        spans = pairwise([*accumulate(sizes, initial=0), len(numbers)])
        return [replace(self, numbers=numbers[start:stop]) for start, stop in spans]

    def _list_numbers(self) -> Sequence[int]:
        return range(self.count()) if self.numbers is None else self.numbers

    def feeds(self) -> Iterator[Feeds]:
        """Yield the feeds of each call, at the model's batch."""
        return (batch.feeds for batch in self.batches())

    def batches(self) -> Iterator[Batch]:
        """Group the samples into calls. A sample of another size starts a new call."""
        group: list[Item] = []
        for item in self.items():
            if group and not self._can_share_call(group[0].feeds, item.feeds):
                yield self._join(group)
                group = []
            group.append(item)
            if len(group) == self.batch:
                yield self._join(group)
                group = []
        if group:
            yield self._join(group)

    def _can_share_call(self, first: Feeds, second: Feeds) -> bool:
        return all(
            array.shape == second[name].shape
            and (name in self.batch_axes or (array == second[name]).all())
            for name, array in first.items()
        )

    def _join(self, group: Sequence[Item]) -> Batch:
        """Fill a short batch with zeros. An empty mask or a length of 0 would give NaN."""
        import numpy as np

        feeds = dict(group[0].feeds)
        for name, axis in self.batch_axes.items() if self.batch > 1 else ():
            keeps = "mask" in name.lower() or "len" in name.lower()
            filler = feeds[name] if keeps else np.zeros_like(feeds[name])
            rows = [item.feeds[name] for item in group] + [filler] * (self.batch - len(group))
            feeds[name] = np.concatenate(rows, axis)
        return Batch(feeds, group)


def adapt_feeds(feeds: Feeds, timed: Feeds) -> dict[str, Array]:
    """Give the feeds the names and types of a job's `timed` ones. Converters change them.

    A module in memory has no such feeds, and takes these as they are.
    """
    if not timed:
        return dict(feeds)
    if not timed.keys() <= feeds.keys():
        if len(feeds) != len(timed):
            raise LayerscopeError(
                f"The samples have the inputs {', '.join(feeds)}, but the model takes "
                f"{', '.join(timed)}. Give models with the same inputs."
            )
        feeds = dict(zip(timed, feeds.values(), strict=True))
    return {name: feeds[name].astype(like.dtype, copy=False) for name, like in timed.items()}
