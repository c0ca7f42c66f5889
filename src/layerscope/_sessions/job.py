"""A model that is ready for a runtime, and the interface of whatever times it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from layerscope._request import Array, Loaded, Target


@dataclass(frozen=True)
class Job:
    """`files` are the model and then its companions, which must stay beside it.

    A model with no file has `live` in their place: a context that gives (module, args, kwargs)
    ready for inference, and undoes any change to them afterwards. Its argument says whether it
    may copy the weights to that end. `options` go to the adapter, as JSON. `converted` says that
    the outputs are to be checked against the source model's. `context` is whatever the runtime's
    own `kernels` function needs.
    """

    loaded: Loaded
    target: Target
    files: tuple[Path, ...] = ()
    feeds: Mapping[str, Array] = field(default_factory=dict)
    live: Callable[[bool], AbstractContextManager[Any]] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    converted: bool = False
    precision: str | None = None
    batch: int | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    context: Any = None


class Session(Protocol):
    """An open job. Any method may raise LayerscopeError; `close` is always called.

    `open` and `finish` answer with fields of a Run. The other methods are those of
    `_worker.session.Session`, with files already fetched from the device.
    """

    def open(self) -> Mapping[str, Any]: ...

    def warm_up(self, count: int | None) -> float: ...

    def sample(self, count: int, settle: bool) -> Sequence[float]: ...

    def outputs(self) -> list[Array] | None:
        """None where they can't be had, as from a vendor's binary."""

    def kernels(self, runs: int) -> Any: ...

    def finish(self) -> Mapping[str, Any]: ...

    def close(self) -> None: ...
