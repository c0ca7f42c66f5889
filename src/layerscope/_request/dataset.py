"""What goes into a model and comes out of it: feeds, outputs and the user's samples."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol, TypeAlias

from layerscope._request.inputs import Array

Feeds: TypeAlias = Mapping[str, Array]
"""The inputs of one call by name, in the model's order."""

Outputs: TypeAlias = Mapping[str, Array]
"""The results of one call by name, in the model's order. A sequence's members are `name[0]`, ..."""


class Sample(NamedTuple):
    """One call of the model, and the right answer to it if that is known."""

    feeds: Feeds
    label: object = None


class Dataset(Protocol):
    """Samples that are read only when needed, and can be read again. None is ever repeated."""

    def __iter__(self) -> Iterator[Sample]: ...
