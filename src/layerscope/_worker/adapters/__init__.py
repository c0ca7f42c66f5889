"""One file for each runtime, named after it, with a class `Adapter`.

Import the runtime at the top of the file, so that the import is not part of the load time.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Spec(NamedTuple):
    files: list[str]  # the model first, then its companions
    feeds: dict[str, NDArray[Any]]
    device: str  # "cpu" or "cuda:N"
    threads: int | None
    options: dict[str, Any]
    folder: str  # for temporary files
    live: Any  # (module, args, kwargs) of a model that has no file

    @property
    def gpu(self) -> int | None:
        return int(self.device.partition(":")[2] or 0) if self.device.startswith("cuda") else None


class Adapter(Protocol):
    """Constructing it loads the model.

    It may also have `close()`; `after_first_run()`, which is untimed and comes before any other
    model is opened; and `kernels(runs)`, whose JSON value is read by the function of the same
    name in the runtime's file under `_runtimes`.
    """

    def __init__(self, spec: Spec) -> None: ...

    def run(self) -> object:
        """One inference, finished when this returns."""

    def outputs(self) -> list[NDArray[Any]]:
        """Of one more inference, flattened in order."""

    def facts(self) -> dict[str, Any]:
        """Fields of a Run: threads and precision as really used, environment, notes."""


def flatten(value: Any, is_tensor: Any) -> list[Any]:
    """The tensors in any nesting of lists, tuples, dicts and dataclasses, in order."""
    if is_tensor(value):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    elif hasattr(value, "__dataclass_fields__"):
        value = [getattr(value, name) for name in value.__dataclass_fields__]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in flatten(item, is_tensor)]
    return []
