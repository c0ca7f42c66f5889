"""Shows the progress of long work on standard error: a spinner, or lines in a pipe or a log."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import BinaryIO

from layerscope._base import progress
from layerscope._render.blocks import printable

_QUIET_SECONDS, _QUIET_STEPS = 2, 3
"""Work is long once it has passed both. Until then no line is printed."""
_UPDATE_SECONDS = 10


@contextmanager
def progress_shown() -> Iterator[None]:
    # Its own descriptor keeps the progress going while a framework's chatter is being silenced.
    if not sys.stderr.isatty():
        with open(os.dup(2), "wb", buffering=0) as log, progress.listening(StepLog(log)):
            yield
        return
    from rich.console import Console
    from rich.text import Text

    with (
        open(os.dup(2), "w", encoding="utf-8") as screen,
        Console(file=screen).status("Starting") as status,
        progress.listening(lambda text, _: status.update(Text(printable(text)))),
    ):
        yield


class StepLog:
    """Prints a line for each step of long work, and now and then an update within a step."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._start = stream, monotonic()
        self._lines: list[str] = []
        self._printed, self._latest = 0, 0.0

    def __call__(self, message: str, is_step: bool) -> None:
        seconds = monotonic() - self._start
        if is_step or seconds > self._latest + _UPDATE_SECONDS:
            self._lines.append(f"[{seconds:3.0f} s] {printable(message)}\n")
            self._latest = seconds
        if seconds > _QUIET_SECONDS and len(self._lines) > _QUIET_STEPS:
            with suppress(OSError):  # the work goes on if nobody reads the log
                self._stream.writelines(map(str.encode, self._lines[self._printed :]))
            self._printed = len(self._lines)
