"""Builds and calls the user's own code in a child first, where a crash or a hang costs nothing."""

from contextlib import closing, suppress

from layerscope import _readers
from layerscope._base import progress
from layerscope._base.child import Child, WorkerError, is_child
from layerscope._base.errors import RunError
from layerscope._request import Source
from layerscope._request.target import DEFAULT_TIMEOUT_S


def try_load_in_subprocess(source: Source, timeout: float | None) -> None:
    """Raise RunError on a crash or a time-out. The caller meets any exception by itself."""
    if not _readers.is_code(source.model) or source.args or source.kwargs or is_child():
        return
    progress.step(f"Trying {source.model}")
    try:
        with closing(Child(timeout or DEFAULT_TIMEOUT_S)) as child, suppress(WorkerError):
            child.call(_load_and_count, source)
    except RunError as error:
        raise RunError(f"{source.model} failed when it was built or called. {error}") from error


def _load_and_count(source: Source) -> None:
    _readers.read(_readers.load(source, run=True))
