"""Builds and calls the user's own code in a child first, where a crash or a hang costs nothing."""

from contextlib import closing, suppress

from layerscope import _readers
from layerscope._base import progress
from layerscope._base.child import Child, WorkerError
from layerscope._request import Source


def try_load_in_subprocess(source: Source, timeout: float) -> None:
    """Raise RunError on a crash or a time-out. The caller meets any exception by itself."""
    if not _readers.is_code(source.model) or source.args or source.kwargs:
        return
    progress.step(f"Trying {source.model}")
    with closing(Child(timeout)) as child, suppress(WorkerError):
        child.call(_load_and_count, source)


def _load_and_count(source: Source) -> None:
    _readers.read(_readers.load(source, run=True))
