"""One file for each runtime, with a class `Adapter`.

Import the runtime at the top of the file, so that the import is not part of the load time.
"""

from __future__ import annotations

from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Dict, Mapping, NamedTuple, Protocol

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]

Arrays = Dict[str, "Array"]
Json = Dict[str, Any]


class Spec(NamedTuple):
    files: list[str]  # the model first, then its companions
    feeds: Arrays
    device: str  # "cpu" or "cuda:N"
    threads: int | None
    options: Json
    folder: str  # for temporary files
    live: Any  # (module, args, kwargs) of a model that has no file
    with_values: Any = None  # puts a list of arrays into that model's (args, kwargs)
    parts: Mapping[str, str] = MappingProxyType({})  # the files of a generator's other phases

    @property
    def gpu(self) -> int | None:
        return int(self.device.partition(":")[2] or 0) if self.device.startswith("cuda") else None


class Adapter(Protocol):
    """Runs one model. Constructing it loads the model.

    It may also have `close()`; `reset()`, which is untimed and undoes a run's changes of state;
    `after_first_run()`, which is untimed and comes before any other
    model is opened; `after_timed_runs(count)`, which says that the latest runs were samples; and
    `trace(runs)`, which returns events for the runtime's `kernels` function.
    """

    def __init__(self, spec: Spec) -> None: ...

    def run(self) -> object:
        """Run once on the timed input. The work is finished when this returns."""

    def infer(self, feeds: Arrays) -> Arrays:
        """Run once and return the outputs by name. A model with no file may get no feeds."""

    def facts(self) -> Json:
        """Return fields of a Run: the threads and precision really used, environment and notes."""
